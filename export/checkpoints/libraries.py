"""Calling transformers and PEFT on a user's files."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def quiet_transformers() -> Iterator[Any]:
    """Its notices are about its own API, which our users are not calling."""
    import transformers  # takes seconds, so not before the cheap checks have passed

    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield transformers
    finally:
        transformers.logging.set_verbosity(verbosity)


def brief(error: object) -> str:
    return " ".join(str(error).split())[:240].rstrip(".")
