"""The stages of gpu_trial.py, which runs this file once for each: gpu_stages.py STAGE SETTINGS

A stage saves its results as it goes, and plans its work to end before its time is up. Each makes the bundle that it
needs if no earlier stage has, so that one failure does not spread.
"""

from time import perf_counter

STARTED = perf_counter()  # before the imports, which take seconds of a stage's time

import json
import logging
import signal
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from typing import Any

import msgspec

from specdec.engines.backends.choice import first_working, gpu_index
from specdec.engines.backends.gpu.backend import GpuBackend
from specdec.engines.backends.gpu.opening import GPU_RUNNERS, TORCH
from specdec.engines.building.build import build_engines
from specdec.engines.building.profiles import step_widths
from specdec.engines.building.targets import KINDS, choose_target, is_installed
from specdec.engines.bundle import Bundle
from specdec.engines.errors import SpecDecError, pip_command
from specdec.engines.storage import replacing
from specdec.engines.verifier.contract import Row
from specdec.export import export
from specdec.export.checkpoints.load_options import LoadOptions
from specdec.export.checkpoints.locate import locate
from specdec.export.training.train import train
from specdec.runtime import Decoder
from specdec.runtime.opening import open_batch
from specdec.runtime.options import resolve_options
from specdec.runtime.records.files import read_with_references
from specdec.runtime.records.record import Record
from specdec.runtime.scheduling.batch import Batch
from specdec.runtime.text.tasks import make_request
from specdec.runtime.text.tokenizer import Tokenizer
from specdec.tools.bench.peers import Measurement, Setup, System, compare_in_rounds
from specdec.tools.selftest.report import Check, expect
from specdec.tools.selftest.run import selftest
from specdec.tools.verify.compare import NEAR_TIE, compare
from specdec.tools.verify.reference import Reference

log = logging.getLogger("specdec")

T5_PREFIX = "translate English to German: "
# "Ours, strict" starts alone, because its draft lengths depend on timings taken at load. "Ours, plain" is its baseline,
# and so starts in the same way.
SYSTEMS = [
    System("transformers, 5 beams", "transformers", {"num_beams": 5}, starts_alone=False),
    System("transformers, greedy", "transformers", {}, starts_alone=False),
    System("Ours, plain", "specdec", {"draft_length": 0}),
    System("Ours, strict", "specdec", {}),
    System("Ours, relaxed", "specdec", {"beta": 3, "tau": 1.0}, starts_alone=False),
]
BATCHES_PER_TURN = 8
TIMED_BATCHES = (1, 8, 32)
SECONDS_TO_END = 5  # that a stage keeps for saving its results and closing the device


@dataclass
class Stage:
    model: str
    data: str
    device: str
    small: bool
    work: str  # the folder that the stages share
    seconds: float
    saved: str  # the file for this stage's results
    results: dict[str, Any] = field(default_factory=dict)

    @property
    def seconds_left(self) -> float:
        return STARTED + self.seconds - SECONDS_TO_END - perf_counter()

    @property
    def backend(self) -> str:
        """On a CPU, "auto" would take a back end that no GPU uses."""
        return TORCH if self.device == "cpu" else "auto"

    @property
    def drafter(self) -> Path:
        return Path(self.work, "drafter.pt")

    @property
    def prefix(self) -> str:
        config = locate(self.model, LoadOptions(), with_weights=False).read_config()
        return T5_PREFIX if "t5" in config.get("model_type", "") else ""

    def save(self, **results: Any) -> None:
        self.results |= results
        with replacing(Path(self.saved)) as file:
            file.write(msgspec.json.encode(self.results))

    def sentences(self, count: int) -> list[Record]:
        source, target = (f"{self.data}/wmt14-dev.{language}" for language in ("en", "de"))
        return read_with_references(source, "text", count, target)

    def bundle(self) -> Bundle:
        """Get an fp16 bundle. It has the trained drafter if that can be exported, and otherwise the copy drafter."""
        if self.drafter.exists():
            try:
                return self._bundle_with("trained", self.drafter)
            except SpecDecError as error:
                log.warning("The trained drafter could not be exported, so it is left out. %s", error)
                self.drafter.unlink()
        return self._bundle_with("copy", "copy")

    def _bundle_with(self, name: str, drafter: Path | str) -> Bundle:
        path = Path(self.work, name)
        if not path.exists():
            limits = {"max_target_length": 16} if self.small else {}
            export(self.model, path, drafter=drafter, precision="fp16", prefix=self.prefix, engines="none", **limits)
            if self.device != "cpu" and any(map(is_installed, KINDS)):
                self._add_engines(Bundle.open(path))
        self.save(drafter=name)
        return Bundle.open(path)

    def _add_engines(self, bundle: Bundle) -> None:
        try:
            with time_limit(self.seconds_left / 2):
                build_engines(bundle, choose_target("auto", "fp16", index=gpu_index(self.device)))
        except SpecDecError as error:
            log.warning("TensorRT is installed, and no engines were built. %s", error)


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    def stop(*_: object) -> None:
        raise SpecDecError(f"It was stopped after {seconds:.0f} s. For more, pass --minutes.")

    signal.signal(signal.SIGALRM, stop)
    signal.alarm(max(int(seconds), 1))
    try:
        yield
    finally:
        signal.alarm(0)


def run_selftest(stage: Stage) -> None:
    """Check the driver and each installed back end, with small random models."""
    checks: list[Check] = []

    def show(check: Check) -> None:
        checks.append(check)
        stage.save(checks=checks)

    only = [TORCH] if stage.device == "cpu" else []
    path = Path(stage.work, "evidence.json")
    evidence = selftest(stage.device, path, stage.seconds_left / 60, full_sized=False, show=show, only=only)
    stage.save(machine=evidence.machine)
    failed = sum(check.status == "failed" for check in checks)
    expect(not failed, f"{failed} checks failed.")
    passed = [check.name for check in checks if check.status == "passed" and check.subject in GPU_RUNNERS]
    for kind, ending in (("a text model", ": greedy"), ("Whisper", ": timestamps, beams, sampling")):
        decoded = any(name.endswith(ending) for name in passed)
        expect(decoded, f"No back end has decoded {kind}. The checks that were not run say why.")


def check_accuracy(stage: Stage) -> None:
    """Compare real sentences in fp16 with the ids that transformers gives in fp32 on the CPU."""
    bundle = stage.bundle()
    reference = Reference(stage.model)
    differences = []
    with Decoder(bundle.path, stage.device, backend=stage.backend) as decoder:
        stage.save(backend=decoder.backend, near_tie=NEAR_TIE["fp16"])
        comparisons = compare(decoder, reference, stage.sentences(4 if stage.small else 100), truncate=True)
        for count, comparison in enumerate(comparisons, 1):
            if comparison.difference is not None:
                differences.append(comparison)
            stage.save(sentences=count, differences=differences)
            if stage.seconds_left < 0:
                break
    wrong = sum(not each.margin <= NEAR_TIE["fp16"] for each in differences)
    expect(not wrong, f"{wrong} outputs differ from transformers' by more than rounding explains.")


def train_drafter(stage: Stage) -> None:
    settings = {"prefix": stage.prefix, "device": stage.device, "max_steps": 8 if stage.small else None}
    texts = Path(stage.data, "news-train.en")
    if stage.small:
        first_lines = islice(texts.read_bytes().splitlines(keepends=True), 240)
        texts = Path(stage.work, texts.name)
        texts.write_bytes(b"".join(first_lines))
    trained = train(stage.model, texts, stage.drafter, minutes=0.95 * stage.seconds_left / 60, **settings)
    names = "minutes", "updates", "texts_seen", "tokens_per_step", "copy_tokens_per_step"
    stage.save(**{name: getattr(trained, name) for name in names})


def time_systems(stage: Stage, batch_size: int) -> None:
    """Measure the paper's table. Each system has its own process, and they take turns on the same sentences."""
    expect(find_spec("sacrebleu"), f"BLEU needs sacrebleu: {pip_command('install')} sacrebleu")
    bundle = stage.bundle()
    with Decoder(bundle.path, stage.device, backend=stage.backend, max_batch_size=1) as decoder:
        backend = decoder.backend
    if batch_size == 1:
        lines = stage.sentences(2 if stage.small else 200)
    else:  # transformers does best on batches of like length, so the sentences of each turn are sorted
        given = stage.sentences(batch_size if stage.small else 1280)
        size = BATCHES_PER_TURN * batch_size
        turns = [given[start : start + size] for start in range(0, len(given), size)]
        lines = [line for turn in turns for line in sorted(turn, key=lambda line: len(line.text))]
    setup = Setup(stage.device, 1, batch_size, backend)
    rounds = compare_in_rounds(bundle, stage.model, SYSTEMS, [line.text for line in lines], setup, BATCHES_PER_TURN)
    with closing(rounds):
        for count, measured in enumerate(rounds, 1):
            references = [line.reference for line in lines[: len(measured[0].texts)]]
            stage.save(backend=backend, sentences=len(references), systems=table_rows(measured, references))
            seconds_a_round = sum(row.seconds for row in measured) / count
            if stage.seconds_left < seconds_a_round:
                break


def table_rows(measured: list[Measurement], references: list[str | None]) -> list[dict[str, Any]]:
    import sacrebleu

    beams, _, plain, *_ = measured

    def figures(row: Measurement) -> dict[str, Any]:
        return {
            "system": row.system,
            "sentences_a_second": len(row.texts) / row.seconds,
            "against_beams": beams.seconds / row.seconds,
            "against_plain": plain.seconds / row.seconds,
            "tokens_a_step": row.tokens / row.steps if row.steps else None,
            "bleu": sacrebleu.corpus_bleu(row.texts, [references]).score,
            "same_as_plain": sum(ours == theirs for ours, theirs in zip(row.texts, plain.texts, strict=True)),
            "first_outputs": row.texts[:3],
        }

    return list(map(figures, measured))


class StreamTimer:
    """Splits the time of a call in two: what the device's stream took, by events, and the rest, which is the host's."""

    def __init__(self, backend: GpuBackend) -> None:
        device = self._device = backend._device
        with device.current():
            self._events = device.new_event(), device.new_event()
        self._is_busy = False
        self._device_seconds = 0.0
        # Whatever a step has the device do begins with an upload, and ends with a wait.
        self._upload, device.upload = device.upload, self._timed_upload
        self._synchronize, device.synchronize = device.synchronize, self._timed_synchronize

    def milliseconds(self, call: Callable[[], object]) -> tuple[float, float]:
        """Return the host's time and the device's time."""
        self._device_seconds = 0.0
        start = perf_counter()
        call()
        return 1000 * (perf_counter() - start - self._device_seconds), 1000 * self._device_seconds

    def _timed_upload(self, *arguments: int) -> None:
        if not self._is_busy:
            self._is_busy = True
            self._device.record(self._events[0])
        self._upload(*arguments)

    def _timed_synchronize(self) -> None:
        if not self._is_busy:
            self._synchronize()
            return
        self._is_busy = False
        self._device.record(self._events[1])
        self._synchronize()
        self._device_seconds += self._device.seconds_between(*self._events)


def time_steps(stage: Stage) -> None:
    """Time the verifier's pass alone, and whole steps with the drafter, at each batch size and width."""
    bundle = stage.bundle()
    manifest = bundle.manifest
    tokenizer = Tokenizer.of(bundle)
    texts = [line.text for line in stage.sentences(max(TIMED_BATCHES))]
    repeats = 1 if stage.small else 20
    longest_draft = manifest.neural_drafter.block if manifest.neural_drafter else 0
    steps = []

    def time_shape(running: Batch, timer: StreamTimer, batch: int, width: int) -> dict[str, Any]:
        options = resolve_options(manifest, {"draft_length": width - 1, "eos_token_id": None, "truncate": True})
        running.join([make_request(manifest, tokenizer, text, options) for text in islice(cycle(texts), batch)])
        times = defaultdict(list)
        # The first two steps prepare their shapes, and the first draft has no pass to run behind.
        while width - 1 <= longest_draft and len(running.requests) == batch and len(times["step"]) < 2 + repeats:
            times["step"].append(timer.milliseconds(running.step))
        running.abandon()
        rows = [Row([7] * width, min(30, manifest.limits.target_length - 1))] * batch
        times["verifier"] = [timer.milliseconds(partial(running.verifier.verify, rows)) for _ in range(2 + repeats)]
        found: dict[str, Any] = {"batch": batch, "width": width}
        for name, pairs in times.items():
            for index, side in enumerate(("host", "device")):
                found[f"{name}_{side}_ms"] = median(pair[index] for pair in pairs[2:] or pairs)
        return found

    with closing(
        first_working(bundle, stage.device, stage.backend, None, None, partial(open_batch, bundle))
    ) as running:
        backend = running.verifier.slots.backend
        assert isinstance(backend, GpuBackend)
        timer = StreamTimer(backend)
        with backend.replaying_at_once():
            for batch in TIMED_BATCHES:
                for width in step_widths(manifest.limits):
                    steps.append(time_shape(running, timer, batch, width))
                    stage.save(backend=backend.name, steps=steps)


STAGES: dict[str, Callable[[Stage], None]] = {
    "selftest": run_selftest,
    "accuracy": check_accuracy,
    "training": train_drafter,
    "batch_1": partial(time_systems, batch_size=1),
    "batch_32": partial(time_systems, batch_size=32),
    "steps": time_steps,
}


def main() -> None:
    name, settings = sys.argv[1:]
    logging.basicConfig(format="%(relativeCreated)7d ms  %(message)s")
    log.setLevel(logging.INFO)
    stage = Stage(**json.loads(settings))

    def note_warning(record: logging.LogRecord) -> bool:
        """So that the report shows a lost CUDA graph, or a faster back end that was passed over."""
        if record.levelno >= logging.WARNING:
            stage.save(warnings=list(dict.fromkeys([*stage.results.get("warnings", []), record.getMessage()])))
        return True

    log.addFilter(note_warning)
    try:
        STAGES[name](stage)
    except Exception as error:
        stage.save(error=str(error) if isinstance(error, SpecDecError) else repr(error))
        raise


if __name__ == "__main__":
    main()
