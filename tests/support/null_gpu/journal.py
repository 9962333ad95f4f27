"""For a process that has loaded the null libraries: open a Decoder on them, and read the calls that it made."""

import ctypes
import json
import os
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from support.manifests import write_with_checksum

from specdec import runtime


class Entry(NamedTuple):
    captured: bool  # made while a CUDA graph was being recorded
    name: str
    first: int  # a size, an address or a handle
    second: int  # an allocation's size, or the stream
    kernel: str


def library():
    return ctypes.CDLL("libnull.so")


def take():
    """Return the calls that were made since the last `take`."""
    read = library().take_journal
    read.restype = ctypes.c_char_p
    rows = map(str.split, read().decode().splitlines())
    return [Entry(captured == "1", name, int(a), int(b), kernel) for captured, name, a, b, kernel in rows]


def named(entries, *names):
    return [entry for entry in entries if entry.name in names]


def held(entries):
    """Return the kind and size of everything that was made and not freed, by address or handle."""
    live = {}
    for entry in entries:
        if entry.name.startswith(("allocate", "create_")):
            live[entry.first] = entry.name, entry.second
        elif entry.name in ("free", "free_pinned", "destroy"):
            live.pop(entry.first, None)
    return live


@contextmanager
def open_decoder(bundle, backend="onnxruntime-cuda", **options):
    """Open a copy of the bundle without its stored examples, which a GPU that computes nothing cannot reproduce."""
    bundle = Path(bundle)
    manifest = json.loads((bundle / "manifest.json").read_text()) | {"examples": [], "engines": []}
    manifest["files"] = {name: file for name, file in manifest["files"].items() if not name.startswith("engines/")}
    with tempfile.TemporaryDirectory(dir=bundle.parent) as copy:
        for name in manifest["files"]:
            os.link(bundle / name, Path(copy, name))
        write_with_checksum(Path(copy), manifest)
        with runtime.Decoder(copy, "cuda", backend=backend, **options) as decoder:
            yield decoder
