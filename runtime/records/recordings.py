"""The recordings that a command's input names: a folder of them, JSON Lines with "audio", or just one."""

import os
from pathlib import Path

from specdec.engines.errors import InputError
from specdec.runtime.records.files import open_lines
from specdec.runtime.records.record import Record

_SUFFIXES = {
    *(".wav", ".flac", ".mp3", ".m4a", ".m4b", ".aac", ".ogg", ".oga", ".opus", ".aif", ".aiff", ".wma", ".amr"),
    *(".au", ".caf", ".sph", ".mka", ".mpga", ".mp4", ".mkv", ".mov", ".webm", ".avi", ".mpeg", ".3gp"),
}


def list_recordings(name: str, field: str | None = None) -> list[Record]:
    """Each record's text is a path. A folder is searched at any depth, and a list's paths start from its folder."""
    path = Path(name)
    if path.is_dir():
        files = [file for file in sorted(path.rglob("*")) if _is_audio(file.relative_to(path)) and not file.is_dir()]
        recordings = [Record(str(file), str(file)) for file in files]
    elif path.suffix.lower() in _SUFFIXES:
        recordings = [Record(name, name)]
    else:
        with open_lines(name, "auto", field or "audio") as lines:
            recordings = [line._replace(text=str(path.parent / line.text)) for line in lines if line.text]
    if not recordings:
        raise InputError(f'{name} holds no recordings. Give a folder of audio files, or JSON Lines with "audio".')
    for recording in recordings:
        if not os.path.isfile(recording.text):  # noqa: PTH113 (which is false for any bad name, where Path may raise)
            raise InputError(f"{recording.place}: there is no file at {recording.text:.300}. Correct the path.")
    return recordings


def _is_audio(file: Path) -> bool:
    """Hidden files are not, such as the ._NAME.wav that macOS leaves."""
    return file.suffix.lower() in _SUFFIXES and not any(part.startswith(".") for part in file.parts)
