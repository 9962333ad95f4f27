"""`specdec train`: distil, then learn until the time is up, saving as it goes."""

import logging
import math
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from time import monotonic
from typing import Any, get_args

import msgspec
import torch
from filelock import FileLock, Timeout

from specdec.engines.backends.choice import gpu_index
from specdec.engines.bundle.files import describe_file
from specdec.engines.errors import DeviceError, InputError
from specdec.engines.threads import default_threads
from specdec.export.checkpoints.checkpoint import Checkpoint, read_checkpoint
from specdec.export.checkpoints.load_options import Reading
from specdec.export.drafters import file as drafter_file
from specdec.export.drafters.designs import Design, DrafterConfig
from specdec.export.exporter import write_bundle
from specdec.export.limits import choose_limits
from specdec.export.training.corpus import Corpus, check_text
from specdec.export.training.learner import Learner
from specdec.runtime import Decoder
from specdec.runtime.text.files import Format

log = logging.getLogger("specdec")

_DISTILLING = 0.22  # of the time
_BATCH_TOKENS = {"cpu": 320, "cuda": 4096}
_SAVE_EVERY = 60.0  # seconds
_REPORTS = 8


def train(
    model: str | os.PathLike[str],
    texts: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    design: Design = "attached",
    minutes: float = 30.0,
    max_steps: int | None = None,
    prefix: str = "",
    data: str | os.PathLike[str] | None = None,
    device: str = "auto",
    text_format: Format = "auto",
    force: bool = False,
    **reading_options: Any,
) -> drafter_file.DrafterFile:
    """Train a drafter for `model` on the file `texts`. The same call resumes one that was stopped."""
    started, name, path, reading = monotonic(), os.fspath(model), Path(output), Reading.of(reading_options)
    if design not in get_args(Design):
        raise InputError(f"Bad design {design!r}. Expected one of: {', '.join(get_args(Design))}.")
    if not 0 < minutes < math.inf:
        raise InputError(f"Bad option minutes={minutes!r}. Expected a number above 0.")
    state_path = path.with_name(f"{path.name}.resume")
    if path.exists() and not state_path.exists() and not (force and drafter_file.read_drafter_file(path)):
        fix = (
            "Pass --force to train it anew" if drafter_file.read_drafter_file(path) else "It is not a drafter; move it"
        )
        raise InputError(f"{path} already exists. {fix}, or choose another file with -o.")
    where = _choose_device(device)

    with ExitStack() as stack:
        file = stack.enter_context(_as_file(os.fspath(texts)))
        check_text(file, text_format)
        checkpoint = read_checkpoint(name, reading)
        if checkpoint.tokenizer is None:
            raise InputError(f"{name} has no tokenizer beside it, and training reads text. Name one with --tokenizer.")
        local = Path(name).expanduser().exists()
        stored = os.path.relpath(Path(name).expanduser().absolute(), path.resolve().parent) if local else name
        verifier = drafter_file.VerifierInfo(
            stored, local, drafter_file.fingerprint(checkpoint.model), reading.stored_in(path.resolve().parent)
        )
        identity = {"model": verifier.fingerprint, "prefix": prefix, "input": describe_file(Path(file)).xxh3}
        identity |= {"set of generation rules": repr(checkpoint.generation.defaults)}

        folder = Path(data) if data else path.with_name(f"{path.name}.data")
        for needed in (folder, path.parent):
            needed.mkdir(parents=True, exist_ok=True)
        try:
            stack.enter_context(FileLock(folder / ".lock", timeout=0))
        except Timeout:
            raise InputError(
                f"Another training run is using {folder}. Wait for it, or name another with --data."
            ) from None
        corpus = Corpus(folder, identity)
        run = _Run(checkpoint, corpus, path, state_path, identity | {"design": design})
        state = None if force else run.saved_state()
        if state is None:
            earlier = min(corpus.seconds, _DISTILLING * 60 * minutes)  # data that is used again still counts
            if not corpus.complete and (corpus.seconds < _DISTILLING * 60 * minutes or not corpus.held_out):
                with _teacher(checkpoint, prefix, where) as decoder:
                    corpus.distil(decoder, file, text_format, _DISTILLING * 60 * minutes)
            learner = Learner.new(checkpoint, design, corpus, where)
            spent = lead = earlier + monotonic() - started
        else:
            learner, lead, spent = run.resumed(state, where), state["lead"], state["spent"]
        log.info("Training the %s drafter on %d texts, on %s", design, corpus.count - corpus.held_out, where)
        config = learner.drafter.config
        description = drafter_file.DrafterFile(
            verifier=verifier, config=config, prefix=prefix, minutes=0, tokens_per_step=1
        )
        return run.learn(learner, description, lead, spent, 60 * minutes, max_steps, _BATCH_TOKENS[where.type])


class _Run:
    """The state that resuming needs is saved beside the drafter, and removed at the end."""

    def __init__(self, checkpoint: Checkpoint, corpus: Corpus, path: Path, state_path: Path, identity: dict[str, str]):
        self._checkpoint, self._corpus, self._identity = checkpoint, corpus, identity
        self._path, self._state_path = path, state_path

    def saved_state(self) -> dict[str, Any] | None:
        if not self._state_path.exists():
            return None
        try:
            state: dict[str, Any] = torch.load(self._state_path, map_location="cpu", weights_only=True)
            other = [name for name, value in self._identity.items() if state["identity"][name] != value]
        except Exception as error:
            raise InputError(f"{self._state_path} is damaged. Pass --force to start again.") from error
        if other or not self._corpus.held_out:
            cause = f"had another {other[0]}" if other else "kept its data elsewhere"
            raise InputError(f"The unfinished run at {self._path} {cause}. Repeat its command, or pass --force.")
        return state

    def resumed(self, state: dict[str, Any], device: torch.device) -> Learner:
        log.info("Resuming after %.1f minutes", state["spent"] / 60)
        model, config = self._checkpoint.model, msgspec.convert(state["config"], DrafterConfig)
        drafter = drafter_file.restore(model, config, state["tensors"], self._checkpoint.info.start_token)
        model.to(device)
        learner = Learner(self._checkpoint, drafter.to(device), device, {})
        learner.resume(state)
        return learner

    def learn(
        self,
        learner: Learner,
        description: drafter_file.DrafterFile,
        lead: float,
        spent: float,
        budget: float,
        max_steps: int | None,
        batch_tokens: int,
    ) -> drafter_file.DrafterFile:
        """`lead` seconds of the `budget` went before the first step, and `spent` before this call."""
        origin, held_out = monotonic() - spent, list(islice(self._corpus, self._corpus.held_out))
        score = learner.tokens_per_step(held_out)
        end = max(budget - 2 * (monotonic() - origin - spent), lead + 1.0)  # leaves time to score and save

        def progress() -> float:
            return learner.steps / max_steps if max_steps else (monotonic() - origin - lead) / (end - lead)

        def save() -> drafter_file.DrafterFile:
            now = monotonic() - origin
            state = {"identity": self._identity, "lead": lead, "spent": now, **learner.state()}
            state |= {
                "config": msgspec.to_builtins(description.config),
                "tensors": drafter_file.own_tensors(learner.drafter),
            }
            drafter_file.save_atomically(state, self._state_path)
            current = msgspec.structs.replace(description, minutes=round(now / 60, 2), tokens_per_step=round(score, 3))
            drafter_file.save_drafter(self._path, current, learner.drafter)
            return current

        saved, reports = monotonic(), int(progress() * _REPORTS)
        try:
            for pairs in islice(self._corpus.batches(batch_tokens), learner.steps, None):
                if progress() >= 1 or monotonic() - origin >= end:
                    break
                learner.step(pairs, progress())
                if reports + 1 <= progress() * _REPORTS < _REPORTS:
                    reports, score = int(progress() * _REPORTS), learner.tokens_per_step(held_out)
                    log.info(
                        "%5.1f minutes, step %d: %.2f tokens a step", (monotonic() - origin) / 60, learner.steps, score
                    )
                if monotonic() - saved > _SAVE_EVERY:
                    save()
                    saved = monotonic()
        except (KeyboardInterrupt, SystemExit):
            save()
            log.warning("Saved %s as it stands. Run the same command to resume.", self._path)
            raise
        score = learner.tokens_per_step(held_out)
        final = save()
        self._state_path.unlink()
        log.info("Wrote %s: %.2f tokens a step on held-out text, in %.1f minutes", self._path, score, final.minutes)
        return final


def _choose_device(device: str) -> torch.device:
    index = gpu_index(device)
    if device != "cpu" and index < torch.cuda.device_count():
        return torch.device("cuda", index)
    if device.startswith("cuda"):
        raise DeviceError(
            f"torch {torch.__version__} has no {device}. Install a CUDA build of it, or use --device cpu."
        )
    torch.set_num_threads(min(torch.get_num_threads(), default_threads()))
    return torch.device("cpu")


@contextmanager
def _as_file(name: str) -> Iterator[str]:
    """The input is read more than once, so a pipe is copied to disk first."""
    if name != "-" and not Path(name).is_fifo():
        yield name
        return
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        with Path(scratch, "input").open("wb") as copy:
            shutil.copyfileobj(sys.stdin.buffer if name == "-" else stack.enter_context(Path(name).open("rb")), copy)
        yield copy.name


@contextmanager
def _teacher(checkpoint: Checkpoint, prefix: str, device: torch.device) -> Iterator[Decoder]:
    """The verifier in int8: several times faster than torch, and under the very rules that its bundle will have."""
    with tempfile.TemporaryDirectory() as scratch:
        write_bundle(checkpoint, "copy", "int8", choose_limits(checkpoint, None, None, 32, [16]), prefix, Path(scratch))
        with Decoder(scratch, "auto" if device.type == "cuda" else "cpu") as decoder:
            yield decoder
