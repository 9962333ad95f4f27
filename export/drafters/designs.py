"""The drafter designs. A new one is a file in this folder and a line here."""

from specdec.export.drafters.attached import AttachedDesign
from specdec.export.drafters.autoregressive import AutoregressiveDesign
from specdec.export.drafters.block import BlockDesign
from specdec.export.drafters.contract import PretrainedDesign
from specdec.export.drafters.heads import HeadsDesign
from specdec.export.drafters.independent import IndependentDesign
from specdec.export.drafters.trained import TrainedDesign

# Those that `specdec train --design` makes.
TRAINED: dict[str, type[TrainedDesign]] = {
    "attached": AttachedDesign,
    "independent": IndependentDesign,
    "heads": HeadsDesign,
}

# Those that others have trained, in the order in which a `--drafter` is offered to them.
PRETRAINED: list[type[PretrainedDesign]] = [
    BlockDesign,
    AutoregressiveDesign,
]
