"""The drafter designs. A new one is a file in this folder and a line here."""

from specdec.export.drafters.attached import AttachedDesign
from specdec.export.drafters.autoregressive import AutoregressiveDesign
from specdec.export.drafters.block import BlockDesign
from specdec.export.drafters.contract import PretrainedDesign
from specdec.export.drafters.heads import HeadsDesign
from specdec.export.drafters.independent import IndependentDesign
from specdec.export.drafters.trained import TrainedDesign

# The choices of `specdec train --design`.
TRAINED: dict[str, type[TrainedDesign]] = {
    "attached": AttachedDesign,
    "independent": IndependentDesign,
    "heads": HeadsDesign,
}

# Drafters that were trained elsewhere. The first design that can read a `--drafter` gets it.
PRETRAINED: list[type[PretrainedDesign]] = [
    BlockDesign,
    AutoregressiveDesign,
]
