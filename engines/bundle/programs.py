"""The schema of a native program's file. The extension checks each instruction's fields as it loads them."""

from msgspec import Struct

# Its field "op" names the operation. The others are sizes, offsets into the weights file, and names of values and
# tensors.
Instruction = dict[str, int | float | str]


class Program(Struct, frozen=True, forbid_unknown_fields=True):
    """Its first three fields name the tensors that say how the tokens of a pass form rows."""

    tokens: str  # has an entry for each token; if empty, the widths say how many there are
    widths: str  # if empty, all rows are equally wide
    positions: str  # of each row's first token; if empty, all start at 0
    instructions: list[Instruction]
