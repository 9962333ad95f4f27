"""Count the best tokens that an int8 bundle's screen misses, and measure what its estimates do to probabilities.

Every pass runs twice, with the screen and with the whole head. With --beams, the two searches' outputs are compared.
"""

import argparse
import json
from collections.abc import Sequence
from statistics import mean

from msgspec.structs import replace

from specdec import runtime
from specdec.engines.verifier.contract import Row, Verdict
from specdec.engines.verifier.native import NativeVerifier
from specdec.runtime.records.files import list_recordings, read_lines

found: list[bool] = []  # for each position, whether the screen gave the whole head's best token
errors: list[float] = []  # of the best token's log-probability, where the screen estimates the softmax


def compare_every_pass() -> None:
    verify = NativeVerifier.verify

    def verify_twice(verifier: NativeVerifier, rows: Sequence[Row]) -> list[Verdict]:
        whole = [replace(row, wants_ranks=True) for row in rows]  # ranks need every logit
        expected, verdicts = verify(verifier, whole), verify(verifier, rows)
        for row, theirs, ours in zip(rows, expected, verdicts, strict=True):
            if not row.wants_verdict or row.wants_logits:
                continue
            found.extend(a == b for a, b in zip(ours.best, theirs.best, strict=True))
            if ours.top:
                errors.append(abs(ours.top[0][2] - theirs.top[0][2]))
            else:
                errors.extend(abs(a - b) for a, b in zip(ours.best_logprobs, theirs.best_logprobs, strict=True))
        return verdicts

    NativeVerifier.verify = verify_twice


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", metavar="BUNDLE")
    parser.add_argument("-i", "--input", metavar="FILE", required=True)
    parser.add_argument("--limit", type=int, default=500)
    parser.add_argument("--characters", type=int, help="cut each text, to spend less time in the encoder")
    parser.add_argument("--beams", type=int, default=1)
    parser.add_argument("--options", type=json.loads, nargs="+", default=[{}], help="request options, in JSON")
    args = parser.parse_args()
    with runtime.Decoder(args.bundle, backend="native-cpu") as decoder:
        compare_every_pass()
        for given in args.options:
            options = {"draft_length": 0, "num_beams": args.beams} | given
            found.clear()
            errors.clear()
            if decoder.manifest.speech is not None:
                decoder.transcribe_batch([each.text for each in list_recordings(args.input)][: args.limit], **options)
            else:
                texts = [line.text[: args.characters] for line in read_lines(args.input, limit=args.limit)]
                results = decoder.generate_batch(texts, truncate=True, **options)
            report = f"{json.dumps(given)}: {found.count(False)} missed in {len(found)} positions"
            if errors:
                report += f"; log-probabilities are off by {mean(errors):.4f} on average, and {max(errors):.2f} at most"
            if args.beams > 1 and decoder.manifest.speech is None:
                exact = decoder.generate_batch(texts, truncate=True, logprobs=True, **options)
                same = sum(a.token_ids == b.token_ids for a, b in zip(results, exact, strict=True))
                report += f"; {same} of {len(texts)} outputs are those of the whole head"
            print(report, flush=True)


if __name__ == "__main__":
    main()
