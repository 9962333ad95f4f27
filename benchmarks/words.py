"""Compare a speech bundle's word times with those of faster-whisper in the same precision.

Words are matched by their spelling, without case and punctuation. Each input is a recording, or a JSON Lines file with
"audio" fields.
"""

import argparse
import json
import re
from collections.abc import Iterator
from difflib import SequenceMatcher
from pathlib import Path

import numpy as np

from specdec.engines.bundle import Bundle
from specdec.tools.bench.peers import Measurement, Setup, System, compare
from specdec.tools.tables import FigureTable

TOLERANCE = 0.0805  # seconds, with room for rounding
COLUMNS = {
    "": "{pair}",
    "words": "{words}",
    "matched": "{matched}",
    "both within 80 ms": "{both:.1%}",
    "start": "{start:.1%}",
    "end": "{end:.1%}",
    "over 0.5 s": "{far:.1%}",
}


def differences(first: Measurement, second: Measurement) -> Iterator[tuple[float, float]]:
    """Yield how far apart each matched word's starts and ends are."""
    for ours, theirs in zip(first.words, second.words, strict=True):
        spellings = ([re.sub(r"\W", "", word.casefold()) for word, _, _ in words] for words in (ours, theirs))
        for left, right, count in SequenceMatcher(None, *spellings, autojunk=False).get_matching_blocks():
            for one, other in zip(ours[left : left + count], theirs[right : right + count], strict=True):
                yield abs(one[1] - other[1]), abs(one[2] - other[2])


def agreement(first: Measurement, second: Measurement) -> dict[str, object]:
    apart = np.array(list(differences(first, second)))
    is_close = apart < TOLERANCE
    return {
        "pair": f"{first.system} / {second.system}",
        "words": sum(map(len, first.words)),
        "matched": len(apart),
        "both": is_close.all(axis=1).mean(),
        "start": is_close[:, 0].mean(),
        "end": is_close[:, 1].mean(),
        "far": (apart.max(axis=1) > 0.5).mean(),
    }


def recordings(path: Path) -> list[str]:
    if path.suffix != ".jsonl":
        return [str(path)]
    return [str(path.parent / json.loads(line)["audio"]) for line in path.read_text(encoding="utf-8").splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", metavar="BUNDLE")
    parser.add_argument("inputs", nargs="+", metavar="INPUT", type=Path)
    parser.add_argument("--against", metavar="MODEL", required=True)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    options = {"word_timestamps": True}
    systems = [
        System("ours", "specdec", options),
        System("faster-whisper", "faster-whisper", options),
        System("its batched pipeline", "faster-whisper", options | {"timestamps": False}, window_batch=8),
    ]
    bundle, setup = Bundle.open(args.bundle), Setup("cpu", args.threads)
    for path in args.inputs:
        ours, plain, batched = compare(bundle, args.against, systems, recordings(path), setup)
        print(path.name)
        figures = [agreement(ours, plain), agreement(ours, batched), agreement(plain, batched)]
        print(FigureTable.of(figures, COLUMNS).as_text(), flush=True)


if __name__ == "__main__":
    main()
