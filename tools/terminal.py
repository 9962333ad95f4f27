"""Keep a model's output from commanding a terminal, which obeys the control characters that it is sent."""

import re
from typing import BinaryIO

# Every control character, apart from tabs and line endings.
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]|\r(?!\n)")


def for_terminal(text: str) -> str:
    """Show each control character as an escape such as \\u001b, which means the same in JSON."""
    return _CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def write_safely(content: bytes, stream: BinaryIO) -> None:
    """Write UTF-8 text. A file or a pipe gets it unchanged."""
    stream.write(for_terminal(content.decode()).encode() if stream.isatty() else content)
