"""The recordings that a command's input names: a folder of them, JSON Lines with "audio", or just one."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from specdec.engines.errors import InputError
from specdec.runtime.records.files import open_lines

_SUFFIXES = {
    *(".wav", ".flac", ".mp3", ".m4a", ".m4b", ".aac", ".ogg", ".oga", ".opus", ".aif", ".aiff", ".wma", ".amr"),
    *(".au", ".caf", ".sph", ".mka", ".mpga", ".mp4", ".mkv", ".mov", ".webm", ".avi", ".mpeg", ".3gp"),
}


class Recording(NamedTuple):
    path: Path
    reference: str | None = None


def list_recordings(name: str, field: str | None = None) -> list[Recording]:
    """A folder's are found at any depth, by their suffixes. Paths in JSON Lines start from that file's folder."""
    path = Path(name)
    if path.is_dir():
        recordings = [Recording(file) for file in sorted(path.rglob("*")) if _is_audio(file.relative_to(path))]
    elif path.suffix.lower() in _SUFFIXES:
        recordings = [Recording(path)]
    else:
        recordings = list(_listed_in(path, field or "audio"))
    if not recordings:
        raise InputError(f'{name} holds no recordings. Give a folder of audio files, or JSON Lines with "audio".')
    if missing := next((each.path for each in recordings if not each.path.is_file()), None):
        raise InputError(f"There is no file at {missing!s:.300}. Correct the path.")
    return recordings


def _is_audio(file: Path) -> bool:
    """Hidden files are not, such as the ._NAME.wav that macOS leaves."""
    return file.suffix.lower() in _SUFFIXES and not any(part.startswith(".") for part in file.parts)


def _listed_in(path: Path, field: str) -> Iterator[Recording]:
    with open_lines(str(path), "jsonl", field) as lines:
        for line in lines:
            if line.text:
                yield Recording(path.parent / line.text, line.reference)
