"""The drafter that a bundle was exported with."""

from specdec.engines.bundle.manifest import Manifest
from specdec.engines.verifier.contract import Verifier
from specdec.runtime.drafters.blend import BlendedDrafter
from specdec.runtime.drafters.contract import Drafter
from specdec.runtime.drafters.copy import CopyDrafter
from specdec.runtime.drafters.neural import NeuralDrafter
from specdec.runtime.loop.planner import StepCosts


def open_drafter(manifest: Manifest, verifier: Verifier, costs: StepCosts) -> Drafter | None:
    can_copy = manifest.model.source_vocab_size is None
    if manifest.neural_drafter is not None:
        return BlendedDrafter(NeuralDrafter(manifest.neural_drafter, verifier, manifest.model), costs, can_copy)
    return CopyDrafter() if manifest.drafter == "copy" else None
