"""Time a token with ten times the lines, and with a 512-token output against a 50-token one.

The bundle needs --max-target-length 512.
"""

import argparse
from time import perf_counter
from typing import Any

from specdec import runtime
from specdec.runtime.records.files import read_lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("-i", "--input", required=True)
    parser.add_argument("--lines", type=int, default=16, help="of the smaller file; the larger repeats it ten times")
    args = parser.parse_args()
    texts = [line.text for line in read_lines(args.input, limit=args.lines)]

    with runtime.Decoder(args.bundle, "cpu", 2, max_batch_size=1) as decoder:

        def ms_a_token(sources: list[str], **options: Any) -> float:
            start = perf_counter()
            tokens = sum(len(result.token_ids) for result in decoder.generate_iter(sources, **options))
            return 1000 * (perf_counter() - start) / tokens

        ms_a_token(texts[:2])
        before = ms_a_token(texts)
        many = ms_a_token(10 * texts)
        after = ms_a_token(texts)
        print(f"Ten times the lines: {2 * many / (before + after):.2f}x the time a token")
        # Without drafts: an output that is forced to go on repeats itself, which would flatter any drafter.
        totals = dict.fromkeys((50, 512), 0.0)
        for text in texts[:4]:
            for length in totals:
                totals[length] += ms_a_token(
                    [text] * (200 // length or 1), draft_length=0, min_new_tokens=length, max_new_tokens=length
                )
        print(f"512 tokens against 50: {totals[512] / totals[50]:.2f}x the time a token")


if __name__ == "__main__":
    main()
