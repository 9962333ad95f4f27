"""Measure the word error rates of speech bundles on English recordings, with the default options.

FILE is JSON Lines with "audio" and "reference". Records with a "language" other than en are left out.
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

import jiwer
from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

from specdec.runtime import Decoder


def word_error_rate(references: Sequence[str], texts: Sequence[str]) -> float:
    """Compute the rate in percent, after Whisper's own normalization of case, punctuation and numbers."""
    normalize = EnglishTextNormalizer({})
    return 100 * jiwer.wer(list(map(normalize, references)), list(map(normalize, texts)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundles", nargs="+", metavar="BUNDLE")
    parser.add_argument("-i", "--input", metavar="FILE", type=Path, required=True)
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    records = map(json.loads, args.input.read_text(encoding="utf-8").splitlines())
    english = [record for record in records if record.get("language", "en") == "en"]
    for bundle in args.bundles:
        with Decoder(bundle, threads=args.threads) as decoder:
            texts = [decoder.transcribe(args.input.parent / record["audio"]).text for record in english]
        rate = word_error_rate([record["reference"] for record in english], texts)
        print(f"{bundle}: {rate:.2f}% on {len(english)} recordings", flush=True)


if __name__ == "__main__":
    main()
