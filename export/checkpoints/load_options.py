"""What a user says about a checkpoint besides its name. docs/models.md describes each as a flag."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from specdec.engines.errors import InputError

FAIRSEQ_ONLY = ("source_dict", "target_dict", "bpe_codes", "sentencepiece", "gpt2_bpe")
_PLACES = ("tokenizer", "config", "base", *FAIRSEQ_ONLY)  # each is a path, or for some a name on Hugging Face


class LoadOptions(msgspec.Struct, frozen=True, omit_defaults=True):
    tokenizer: str | None = None
    config: str | None = None
    base: str | None = None  # of an adapter
    revision: str | None = None  # on Hugging Face
    subfolder: str | None = None
    drop_settings: tuple[str, ...] = ()
    source_lang: str | None = None
    target_lang: str | None = None
    source_dict: str | None = None
    target_dict: str | None = None
    bpe_codes: str | None = None
    sentencepiece: str | None = None
    gpt2_bpe: str | None = None

    @classmethod
    def of(cls, given: dict[str, Any]) -> "LoadOptions":
        if unknown := sorted(given.keys() - set(cls.__struct_fields__)):
            raise InputError(f"Unknown option {unknown[0]}. For reading a model: {', '.join(cls.__struct_fields__)}.")
        values: dict[str, Any] = {}
        for name, value in given.items():
            if value:
                values[name] = tuple(value) if name == "drop_settings" else os.fspath(value)
        return cls(**values)

    def over(self, other: "LoadOptions") -> "LoadOptions":
        """These options where they are set, and otherwise `other`'s."""
        given = {name: value for name, value in msgspec.structs.asdict(self).items() if value}
        return msgspec.structs.replace(other, **given)

    def stored_in(self, folder: Path) -> "LoadOptions":
        """With paths from `folder`, so that they hold wherever the folder is opened from."""

        def stored(place: str) -> str:
            path = Path(place).expanduser()
            return f"./{os.path.relpath(path.absolute(), folder)}" if path.exists() else place

        return self._with_places(stored)

    def found_in(self, folder: Path) -> "LoadOptions":
        return self._with_places(lambda place: os.path.normpath(folder / place) if place.startswith("./") else place)

    def _with_places(self, change: Callable[[str], str]) -> "LoadOptions":
        places = {name: change(place) for name in _PLACES if (place := getattr(self, name))}
        return msgspec.structs.replace(self, **places)
