"""Write format_7.tar.xz and format_7.json: the files that release 2e3d8b4 stores, and the output that it gave.

They hold bundles of format 7, drafters of format 2 with their distilled data, and stopped jobs with their journals.
This script records how they were made, and runs only on that release. In a checkout of it, with this file copied in:

    PYTHONPATH=tests python tests/release/make_format_7.py
"""

import csv
import gzip
import json
import shlex
import tarfile
import tempfile
import wave
from contextlib import chdir, contextmanager, suppress
from itertools import count
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from make_format_1 import ANY, GREEDY, HERE, LIMITS, SOURCES, TEXTS
from msgspec.structs import replace
from support import speech

from specdec import runtime
from specdec.cli.main import main as specdec
from specdec.export import export
from specdec.export.training import learner
from specdec.export.training.train import train
from specdec.tools.jobs import destination

PERIODS = [80, 20, 5]  # of three tones, in samples
RECORDING = "recordings/0.wav"
SPEECH_CASES = [*GREEDY, {"timestamps": False, "language": "de"}]

# A journal has a checksum of each flag's value, so these jobs set flags of every type.
JOBS = {
    "table.csv": "bundles/attached -i rows.csv --field words --output-field count --on-error skip --no-formula-guard "
    "--option-field max_new_tokens=limit --split sentences --split-lang en --truncate --timeout 600 --draft-length 4 "
    "--beta 2 --tau 0.5 --suppress-tokens 5,6 --begin-suppress-tokens 7 --bad-words-ids [[8,9],[10]] "
    "--sequence-bias [[[11],-1.5]] --stop-strings zz --stop-before yy --eos-token-id 1,2 --min-new-tokens 3 "
    "--no-repeat-ngram-size 3 --repetition-penalty 1.1",
    "beams.txt": "bundles/attached -i lines.txt --num-beams 2 --length-penalty 2 --early-stopping never "
    "--max-length 12 --renormalize-logits --forced-eos-token-id 1 --no-skip-special-tokens",
    "samples.txt": "bundles/attached -i lines.txt --format text --do-sample --temperature 2 --top-k 9 --top-p 0.9 "
    "--seed 1 --copy-only --target-prefix V --prefix 'go:'",
    "lines.txt.gz": "bundles/int8 -i lines.txt --backend native-cpu",
}


@contextmanager
def interrupted(owner, method, after):
    """Raise KeyboardInterrupt once the method has been called `after` times."""
    original, calls = getattr(owner, method), count()

    def stopping(*arguments):
        if next(calls) == after:
            raise KeyboardInterrupt
        return original(*arguments)

    with mock.patch.object(owner, method, stopping), suppress(KeyboardInterrupt):
        yield


def tone(period, loudness):
    """One second, which is the toy model's window."""
    return np.tile(loudness * np.sin(2 * np.pi * np.arange(period) / period), speech.RATE // period).astype(np.float32)


def write_recordings():
    Path("recordings").mkdir()
    for number in range(8):
        samples = np.concatenate([tone(period, 0.2 + 0.02 * number) for period in PERIODS])
        with wave.open(f"recordings/{number}.wav", "wb") as file:
            file.setparams((1, 2, speech.RATE, 0, "NONE", ""))
            file.writeframes((32767 * samples).astype("<i2").tobytes())


def toy_whisper(folder):
    """A Whisper that spells ten letters of the alphabet, from one that the pitch decides."""
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 16, "decoder_ffn_dim": 32}
    model = speech.make_model(**sizes, decoder_attention_heads=2, max_source_positions=50, max_target_positions=32)
    settings = model.generation_config
    settings.max_length = 32
    prompt = [settings.lang_to_id["<|de|>"], settings.task_to_id["transcribe"]]
    no_timestamps, end = settings.no_timestamps_token_id, settings.eos_token_id
    features, labels = [], []
    for index, period in enumerate(PERIODS):
        letters = list(range(64 + 8 * index, 74 + 8 * index))
        for target in ([no_timestamps + 1, *letters, no_timestamps + 51, end], [no_timestamps, *letters, end, -100]):
            features.append(speech.features(model, tone(period, 0.25)))
            labels.append(prompt + target)
    features, labels = torch.cat(features), torch.tensor(labels)
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    for _ in range(800):
        optimizer.zero_grad()
        model(features + 0.3 * torch.randn_like(features), labels=labels).loss.backward()
        optimizer.step()
    speech.save(model, "small", folder)


def write_drafters():
    """One of each design, the data that they share, a run that was stopped at its sixth step, and one for speech."""
    make_learner = learner.Learner._of.__func__

    def small(cls, checkpoint, config, *others):  # to keep the files small
        config = replace(config, hidden=32, link_rank=8)
        return make_learner(cls, checkpoint, config, *others)

    settings = {"prefix": "go: ", "data": "distilled", "device": "cpu"}
    with mock.patch.object(learner.Learner, "_of", classmethod(small)):
        for design in ("attached", "independent", "heads"):
            train("model", "texts", f"{design}.pt", design=design, max_steps=300, **settings)
        with interrupted(learner.Learner, "step", after=5):
            train("model", "texts", "stopped.pt", max_steps=10, **settings)
        train("whisper", "recordings", "speech.pt", max_steps=300, device="cpu")


def write_bundles():
    int8 = {"precision": "int8"}
    for name, model, settings in (
        ("int8", "model", {"defaults": {"truncate": True, "max_new_tokens": 18}, **int8}),
        ("attached", "attached.pt", {}),
        ("attached-int8", "attached.pt", int8),
        ("independent-int8", "independent.pt", int8),
        ("heads-int8", "heads.pt", int8),
        ("autoregressive-int8", "model", {"drafter": "model", **int8}),
    ):
        yield export(model, Path("bundles", name), engines="none", prefix="go: ", **LIMITS, **settings)
    limits = {"max_batch_size": 3, "draft_lengths": [4]}
    yield export("whisper", "bundles/speech", engines="none", **limits)
    yield export("speech.pt", "bundles/speech-attached-int8", engines="none", **limits, **int8)


def record(bundle):
    with runtime.Decoder(bundle, backend="onnxruntime-cpu") as decoder:
        is_speech = bundle.name.startswith("speech")
        for options in SPEECH_CASES if is_speech else GREEDY if "int8" in bundle.name else ANY:
            if is_speech:
                results = decoder.transcribe(RECORDING, **options).segments
            else:
                results = decoder.generate_batch(SOURCES, **options)
            yield {"options": options, "ids": [r.token_ids for r in results], "texts": [r.text for r in results]}


def write_jobs(scratch):
    """Stop each job after five rows. Yields its command, and the output of an unbroken run."""
    Path("lines.txt").write_text("\n".join(TEXTS[:12]))
    rows = [(f"{TEXTS[n]}\n{TEXTS[n + 12]}", n + 4) for n in range(12)]
    rows[2] = TEXTS[2], "many"  # a bad row, before the stop, since later releases may word its error differently
    with Path("rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("words", "limit"), *rows])
    for output, flags in JOBS.items():
        command = ["run", *shlex.split(flags), "--device", "cpu"]
        assert specdec([*command, "-o", str(scratch / output)]) == 0
        whole = (scratch / output).read_bytes()
        with interrupted(destination._RowFile, "add", after=5):
            specdec([*command, "-o", output])
        text = (gzip.decompress(whole) if output.endswith(".gz") else whole).decode()
        yield {"output": output, "command": command, "text": text}


def main():
    with tempfile.TemporaryDirectory() as stored, tempfile.TemporaryDirectory() as scratch, chdir(stored):
        with tarfile.open(HERE / "format_1.tar.xz") as earlier:  # for its toy T5
            earlier.extractall(members=[m for m in earlier if m.name.startswith(("model", "texts"))], filter="data")
        toy_whisper("whisper")
        write_recordings()
        write_drafters()
        cases = [{"bundle": bundle.name, **case} for bundle in write_bundles() for case in record(bundle)]
        cases, jobs = (",\n".join(map(json.dumps, entries)) for entries in (cases, write_jobs(Path(scratch))))
        recorded = f'{{"sources": {json.dumps(SOURCES)}, "cases": [\n{cases}\n], "jobs": [\n{jobs}\n]}}\n'
        (HERE / "format_7.json").write_text(recorded)
        with tarfile.open(HERE / "format_7.tar.xz", "w:xz", preset=9) as archive:
            for path in sorted(Path().iterdir()):
                archive.add(path)


if __name__ == "__main__":
    main()
