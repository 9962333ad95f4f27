"""`specdec train`: distil, then learn until the time is up, saving as it goes."""

import logging
import math
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from time import monotonic
from typing import Any

import torch
from filelock import FileLock, Timeout

from specdec.engines.backends.choice import gpu_index
from specdec.engines.bundle.files import describe_file
from specdec.engines.errors import DeviceError, InputError
from specdec.engines.scratch import scratch_folder
from specdec.engines.threads import default_threads
from specdec.export.checkpoints.checkpoint import Checkpoint, read_checkpoint
from specdec.export.checkpoints.load_options import LoadOptions
from specdec.export.drafters import file as drafter_file
from specdec.export.drafters.designs import TRAINED
from specdec.export.exporter import write_bundle
from specdec.export.graphs.targets import TARGETS
from specdec.export.graphs.targets.cpu import CpuTarget
from specdec.export.graphs.targets.native import NativeTarget
from specdec.export.limits import choose_limits
from specdec.export.training.corpus import Corpus, check_text
from specdec.export.training.learner import Learner
from specdec.export.training.run import TimeSpent, TrainingRun, resume_path
from specdec.runtime import Decoder
from specdec.runtime.text.files import Format, standard_input

log = logging.getLogger("specdec")

_DISTILLING = 0.22  # of the time


def train(
    model: str | os.PathLike[str],
    texts: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    design: str = "attached",
    minutes: float = 30.0,
    max_steps: int | None = None,
    prefix: str = "",
    data: str | os.PathLike[str] | None = None,
    device: str = "auto",
    text_format: Format = "auto",
    force: bool = False,
    **load_options: Any,
) -> drafter_file.DrafterFile:
    """Train a drafter for `model` on the file `texts`. The same call resumes one that was stopped."""
    started = monotonic()
    path = Path(output)
    options = LoadOptions.of(load_options)
    if design not in TRAINED:
        raise InputError(f"Bad design {design!r}. Expected one of: {', '.join(TRAINED)}.")
    if not 0 < minutes < math.inf:
        raise InputError(f"Bad option minutes={minutes!r}. Expected a number above 0.")
    _check_output(path, force)
    where = _choose_device(device)
    budget = 60 * minutes

    with ExitStack() as stack:
        file = stack.enter_context(_as_file(os.fspath(texts)))
        check_text(file, text_format)
        name, options = drafter_file.follow_drafter(os.fspath(model), options)
        checkpoint = read_checkpoint(name, options)
        if checkpoint.tokenizer is None:
            raise InputError(f"{name} has no tokenizer beside it, and training reads text. Name one with --tokenizer.")
        verifier = _describe_verifier(name, options, checkpoint, path.resolve().parent)
        identity = {  # the keys are stored, and are the words of the message if one differs
            "model": verifier.fingerprint,
            "prefix": prefix,
            "input": describe_file(Path(file)).xxh3,
            "set of generation rules": repr(checkpoint.generation.defaults),
        }

        path.parent.mkdir(parents=True, exist_ok=True)
        folder = Path(data) if data else path.with_name(f"{path.name}.data")
        stack.enter_context(_locked(folder))
        corpus = Corpus(folder, identity)
        run = TrainingRun(checkpoint, corpus, path, identity | {"design": design})
        resumed = None if force else run.resume(where)
        if resumed is not None:
            learner, spent = resumed
        else:
            distilling = _DISTILLING * budget
            earlier = min(corpus.seconds, distilling)  # data that is used again still counts
            if not corpus.complete and (corpus.seconds < distilling or not corpus.held_out):
                with _teacher(checkpoint, prefix, where) as decoder:
                    corpus.distil(decoder, file, text_format, distilling)
            learner = Learner.new(checkpoint, design, corpus, where)
            preparing = earlier + monotonic() - started
            spent = TimeSpent(preparing, in_all=preparing)

        log.info("Training the %s drafter on %d texts, on %s", design, corpus.count - corpus.held_out, where)
        description = drafter_file.DrafterFile(
            verifier=verifier, config=learner.drafter.config, prefix=prefix, minutes=0, tokens_per_step=1
        )
        return run.learn(learner, description, spent, budget, max_steps)


def _check_output(path: Path, force: bool) -> None:
    """Only an unfinished run is replaced without `force`, and never a file that is not a drafter."""
    if not path.exists() or resume_path(path).exists():
        return
    is_drafter = drafter_file.read_drafter_file(path) is not None
    if not (is_drafter and force):
        fix = "Pass --force to train it anew" if is_drafter else "It is not a drafter; move it"
        raise InputError(f"{path} already exists. {fix}, or choose another file with -o.")


def _describe_verifier(
    name: str, options: LoadOptions, checkpoint: Checkpoint, folder: Path
) -> drafter_file.VerifierInfo:
    """With paths from the drafter's `folder`, so that the two may be moved together."""
    path = Path(name).expanduser()
    stored = os.path.relpath(path.absolute(), folder) if path.exists() else name
    fingerprint = drafter_file.fingerprint(checkpoint.model)
    return drafter_file.VerifierInfo(stored, path.exists(), fingerprint, options.stored_in(folder))


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / ".lock", timeout=0).acquire()
    except Timeout:
        raise InputError(f"Another training run is using {folder}. Wait for it, or name another with --data.") from None
    with held:
        yield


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
    with scratch_folder() as scratch, ExitStack() as stack:
        with (scratch / "input").open("wb") as copy:
            shutil.copyfileobj(standard_input() if name == "-" else stack.enter_context(Path(name).open("rb")), copy)
        yield copy.name


@contextmanager
def _teacher(checkpoint: Checkpoint, prefix: str, device: torch.device) -> Iterator[Decoder]:
    """The verifier in int8: several times faster than torch, and under the very rules that its bundle will have."""
    on_gpu = device.type == "cuda"
    limits = choose_limits(checkpoint, source=None, target=None, batch=32, draft_lengths=[16])
    with scratch_folder() as scratch:
        targets = TARGETS if on_gpu else [CpuTarget(), NativeTarget()]
        write_bundle(checkpoint, scratch, "int8", limits, prefix, targets=targets)
        with Decoder(scratch, "auto" if on_gpu else "cpu") as decoder:
            yield decoder
