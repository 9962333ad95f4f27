"""Time a speech bundle against faster-whisper in int8 on one recording, and score both transcripts.

Run nothing else meanwhile. With --times, it measures our peak memory for the recording, and for that many copies of
it joined end to end. With --openvino, it also times OpenVINO GenAI: see openvino_whisper.py.
"""

import argparse
import tempfile
import wave
from dataclasses import replace
from pathlib import Path

import numpy as np
from wer import word_error_rate

from specdec.engines.bundle import Bundle
from specdec.runtime.speech.audio import read_samples
from specdec.runtime.speech.features import SAMPLE_RATE
from specdec.tools.bench.peers import Setup, System, compare, peer_settings
from specdec.tools.tables import FigureTable

COLUMNS = {
    "": "{system}",
    "s": "{seconds:.2f}",
    "speed": "{speed:.2f}x",
    "encoder s": "{encoder:.2f}",
    "rest s": "{rest:.2f}",
    "tokens per step": "{per_step:.2f}",
    "peak MB": "{peak_mb:.0f}",
    "WER": "{wer:.2f}",
    "same as ours": "{same}",
}


def speed(bundle: Bundle, args: argparse.Namespace) -> None:
    options = {name: vars(args)[name] for name in ("num_beams", "condition_on_prev_tokens", "word_timestamps")}
    setup = Setup("cpu", args.threads)
    settings = peer_settings(bundle, "faster-whisper", options, setup, args.rounds)
    systems = [replace(each, precision="int8") for each in settings]
    if args.openvino:
        python, model = args.openvino
        command = [python, str(Path(__file__).with_name("openvino_whisper.py")), model]
        systems.append(System("OpenVINO GenAI", "openvino", options, command=command))
    peers = len(systems)
    if args.num_beams == 1:
        systems.append(System("plain", "specdec", options | {"draft_length": 0}))
    if args.num_beams == 1 and bundle.manifest.neural_drafter is not None:
        systems.append(System("copying", "specdec", options | {"copy_only": True}))
    systems.append(System("default", "specdec", options))
    rows = compare(bundle, args.against, systems, [str(args.recording)] * args.rounds, setup)
    reference = args.recording.with_suffix(".txt").read_text(encoding="utf-8")
    figures = [
        {
            "system": row.system,
            "seconds": row.seconds / args.rounds,
            "speed": min(peer.seconds for peer in rows[:peers]) / row.seconds,
            "encoder": row.encode_seconds and row.encode_seconds / args.rounds,
            "rest": row.encode_seconds and (row.seconds - row.encode_seconds) / args.rounds,
            "per_step": row.steps and row.tokens / row.steps,
            "peak_mb": row.peak_mb,
            "wer": word_error_rate([reference], row.texts[:1]),
            "same": set(row.texts) == set(rows[-1].texts),
        }
        for row in rows
    ]
    print(FigureTable.of(figures, COLUMNS).as_text())


def memory(bundle: Bundle, args: argparse.Namespace) -> None:
    samples = (np.concatenate(list(read_samples(args.recording))).clip(-1, 1) * 32767).astype("<i2").tobytes()
    for times in (1, args.times):
        with tempfile.TemporaryDirectory() as scratch:
            path = str(Path(scratch, "recording.wav"))
            with wave.open(path, "wb") as file:
                file.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
                for _ in range(times):
                    file.writeframes(samples)
            (row,) = compare(bundle, args.against, [System("ours", "specdec", {})], [path], Setup("cpu", args.threads))
        print(f"{times} times: {row.tokens} tokens, peak {row.peak_mb:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", metavar="BUNDLE")
    parser.add_argument("recording", metavar="RECORDING", type=Path, help="with its words in a .txt file beside it")
    parser.add_argument("--against", metavar="MODEL", required=True)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--num-beams", type=int, default=1)
    parser.add_argument("--condition-on-prev-tokens", action="store_true")
    parser.add_argument("--word-timestamps", action="store_true")
    parser.add_argument("--openvino", nargs=2, metavar=("PYTHON", "MODEL"))
    parser.add_argument("--times", type=int)
    args = parser.parse_args()
    (memory if args.times else speed)(Bundle.open(args.bundle), args)


if __name__ == "__main__":
    main()
