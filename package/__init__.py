"""Speculative decoding for sequence-to-sequence models.

    import specdec

    with specdec.Decoder("bundle") as decoder:
        print(decoder.generate("A text.").text)

`import specdec` is quick, because `Decoder` and `runtime` are imported only when they are first used.
"""

import importlib
from typing import TYPE_CHECKING

__all__ = ["Decoder", "__version__", "runtime"]

__version__ = "0.2.0"

if TYPE_CHECKING:
    from specdec import runtime
    from specdec.runtime import Decoder
else:

    def __getattr__(name: str) -> object:
        if name == "runtime":
            return importlib.import_module("specdec.runtime")
        if name == "Decoder":
            return importlib.import_module("specdec.runtime").Decoder
        raise AttributeError(f"module 'specdec' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
