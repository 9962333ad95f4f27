"""Find the drafter that `--drafter` names."""

import shlex
from pathlib import Path

from specdec.engines.errors import ExportError
from specdec.export.checkpoints.checkpoint import Checkpoint
from specdec.export.drafters.contract import Design
from specdec.export.drafters.designs import PRETRAINED
from specdec.export.drafters.file import fingerprint, read_drafter_file, restore


def load_drafter(name: str, verifier: Checkpoint) -> Design:
    if trained := read_drafter_file(Path(name).expanduser()):
        description, tensors = trained
        if description.verifier.fingerprint != fingerprint(verifier.model):
            raise ExportError(
                f"{name} was trained for {description.verifier.name}, and the weights of {verifier.info.name} are not "
                "the ones that it saw. To adapt the drafter to a fine-tuned model, run its specdec train command with "
                f"this model, another -o, and --from {shlex.quote(name)} --minutes 5"
            )
        restored = restore(verifier.model, description.config, tensors, verifier.info.start_token)
        restored.score = description.score
        return restored.requires_grad_(False)
    for design in PRETRAINED:
        if (drafter := design.read(name, verifier)) is not None:
            return drafter
    raise ExportError(f"{name} is not a drafter. Make one with specdec train.")
