"""`specdec train`: distil and learn until the time is up, saving as it goes."""

import logging
import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from time import monotonic
from typing import Any

import torch
from filelock import FileLock, Timeout

from specdec.engines.backends.choice import gpu_index
from specdec.engines.errors import DeviceError, InputError
from specdec.engines.threads import default_threads
from specdec.export.checkpoints.checkpoint import Checkpoint, is_speech_model, read_checkpoint
from specdec.export.checkpoints.load_options import LoadOptions
from specdec.export.drafters import file as drafter_file
from specdec.export.drafters.designs import TRAINED
from specdec.export.training.learner import Learner
from specdec.export.training.listener import Listener, Recordings
from specdec.export.training.outcome import copy_tokens_per_step, report_outcome
from specdec.export.training.prepare import distil_first, first_place, resume, training_before
from specdec.export.training.run import TrainingRun
from specdec.export.training.start import earlier_drafter, find_start, open_corpus, own_data
from specdec.export.training.state import RunState, resume_path
from specdec.export.training.teacher import Distiller, Teacher, Texts
from specdec.runtime.records.files import Format

log = logging.getLogger("specdec")

_MOST_THREADS = 1024


def train(
    model: str | os.PathLike[str],
    texts: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    design: str = "attached",
    minutes: float = 30.0,
    max_steps: int | None = None,
    prefix: str = "",
    start_from: str | os.PathLike[str] | None = None,
    data: str | os.PathLike[str] | None = None,
    device: str = "auto",
    threads: int | None = None,
    text_format: Format = "auto",
    field: str | None = None,
    force: bool = False,
    **load_options: Any,
) -> drafter_file.DrafterFile:
    """Train a drafter for `model` on the file `texts`, or for a speech model on the recordings that it names.

    The same call resumes one that was stopped, and with more `minutes` continues one that has finished.
    """
    started = monotonic()
    path = Path(output)
    options = LoadOptions.of(load_options)
    _check_settings(design, minutes, threads)
    start = find_start(path, Path(start_from).expanduser() if start_from else None, minutes, force)
    where = _choose_device(device)
    if os.fspath(texts) != "-" and not Path(texts).exists():  # before the model, which says what kind of input it is
        raise InputError(f"Cannot read {texts}: No such file or directory. Check the path.")

    with ExitStack() as stack:
        stack.enter_context(_using_threads(threads))
        name, options = drafter_file.follow_drafter(os.fspath(model), options)
        given: Texts | Recordings
        if is_speech_model(name, options):
            _check_for_speech(design, prefix)
            given = Recordings(os.fspath(texts), field)
        else:
            given = Texts(os.fspath(texts), text_format, field, stack)
        checkpoint = read_checkpoint(name, options)
        verifier = _describe_verifier(name, options, checkpoint, path.resolve().parent)
        identity = {  # the keys are stored, and are the words of the message if one differs
            "model": verifier.fingerprint,
            "prefix": prefix,
            "set of generation rules": repr(checkpoint.generation.defaults),
        }
        run_identity = identity | {"design": design}
        earlier = earlier_drafter(start, path, checkpoint, run_identity)

        path.parent.mkdir(parents=True, exist_ok=True)
        shared = Path(data) if data else None
        stack.enter_context(_locked(shared or own_data(path)))
        corpus = open_corpus(path, shared, identity, given.checksum, start, force)
        if force:
            resume_path(path).unlink(missing_ok=True)
        teacher: Distiller
        if isinstance(given, Texts):
            teacher = Teacher(checkpoint, prefix, given, corpus, stack)
        else:
            teacher = Listener(checkpoint, given, corpus, stack)
        teacher.open(where)

        if start.stopped is not None:
            assert earlier is not None
            learner, state = resume(start.stopped, path, checkpoint, earlier, corpus, where)
        else:
            seconds_before, earlier_steps = training_before(start)
            place = first_place(start, corpus)
            reused = distil_first(teacher, corpus, start, seconds=60 * minutes - seconds_before)
            if earlier is None:
                learner = Learner.new(checkpoint, design, corpus, where)
            else:
                learner = Learner.after(checkpoint, earlier, corpus, where, relist=True)
            spent = seconds_before + reused + monotonic() - started
            state = RunState(
                identity=run_identity,
                config=learner.drafter.config,
                preparing=spent,
                spent=spent,
                place=place,
                continues=start.finished is not None,
                earlier_steps=earlier_steps,
            )

        log.info("Training the %s drafter on %s, with %s texts distilled so far", design, where, f"{len(corpus):,}")
        copying = copy_tokens_per_step(checkpoint, corpus.held_out(), state.config.block)
        description = drafter_file.DrafterFile(
            verifier=verifier,
            config=state.config,
            prefix=prefix,
            minutes=0,
            tokens_per_step=1,
            copy_tokens_per_step=round(copying, 3),
        )
        state.minutes_allowed = minutes
        final, replaced = TrainingRun(learner, teacher, corpus, state, max_steps).learn(path, description)
        passes = 0 if teacher.has_more else state.place.texts / len(corpus)
        report_outcome(path, final, state, passes, replaced)
    written = drafter_file.read_drafter_file(path)
    assert written is not None
    return written[0]


def _check_settings(design: str, minutes: float, threads: int | None) -> None:
    if design not in TRAINED:
        raise InputError(f"Bad design {design!r}. Expected one of: {', '.join(TRAINED)}.")
    if not 0 < minutes < math.inf:
        raise InputError(f"Bad option minutes={minutes!r}. Expected a number above 0.")
    if threads is not None and not (isinstance(threads, int) and 1 <= threads <= _MOST_THREADS):
        raise InputError(f"Bad option threads={threads!r}. Expected a whole number from 1 to {_MOST_THREADS}.")


def _check_for_speech(design: str, prefix: str) -> None:
    if design == "independent":
        raise InputError("The independent design would run a speech model's encoder twice. Leave out --design.")
    if prefix:
        raise InputError("A speech model takes no prefix. Leave out --prefix.")


def _describe_verifier(
    name: str, options: LoadOptions, checkpoint: Checkpoint, folder: Path
) -> drafter_file.VerifierInfo:
    """With paths from the drafter's `folder`, so that the two may be moved together."""
    if checkpoint.tokenizer is None:
        raise InputError(f"{name} has no tokenizer beside it, and training reads text. Name one with --tokenizer.")
    path = Path(name).expanduser()
    stored = os.path.relpath(path.absolute(), folder) if path.exists() else name
    weights = drafter_file.fingerprint(checkpoint.model)
    tokens = drafter_file.tokens_fingerprint(checkpoint.tokenizer)
    return drafter_file.VerifierInfo(stored, path.exists(), weights, options.stored_in(folder), tokens)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / ".lock", timeout=0).acquire()
    except Timeout:
        raise InputError(f"Another training run is using {folder}. Wait for it, or name another with --data.") from None
    with held:
        yield


@contextmanager
def _using_threads(threads: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(threads or min(before, default_threads()))
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _choose_device(device: str) -> torch.device:
    index = gpu_index(device)
    if device != "cpu" and index < torch.cuda.device_count():
        return torch.device("cuda", index)
    if device.startswith("cuda"):
        raise DeviceError(
            f"torch {torch.__version__} has no {device}. Install a CUDA build of it, or use --device cpu."
        )
    return torch.device("cpu")
