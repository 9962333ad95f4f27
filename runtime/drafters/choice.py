"""The drafters that a bundle was exported with."""

from specdec.engines.bundle.manifest import Convention, Manifest
from specdec.engines.verifier.contract import ChainingVerifier, Verifier
from specdec.runtime.drafters.block import BlockDrafter
from specdec.runtime.drafters.cached import AutoregressiveDrafter, IndependentDrafter
from specdec.runtime.drafters.copy import CopyDrafter
from specdec.runtime.drafters.graph import GraphDrafter
from specdec.runtime.drafters.states import AttachedDrafter, BehindVerifier, HeadsDrafter

CONVENTIONS: dict[Convention, type[GraphDrafter]] = {
    "attached": AttachedDrafter,
    "heads": HeadsDrafter,
    "independent": IndependentDrafter,
    "autoregressive": AutoregressiveDrafter,
    "block": BlockDrafter,
}


def open_copier(manifest: Manifest) -> CopyDrafter | None:
    return CopyDrafter() if manifest.copies else None


def open_neural(manifest: Manifest, verifier: Verifier) -> GraphDrafter | None:
    info = manifest.neural_drafter
    return None if info is None else CONVENTIONS[info.design](info, verifier, manifest.model)


def open_behind(neural: GraphDrafter | None, verifier: Verifier) -> BehindVerifier | None:
    if isinstance(neural, HeadsDrafter) and isinstance(verifier, ChainingVerifier):
        return BehindVerifier(neural, verifier)
    return None
