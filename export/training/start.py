"""What a run starts from: nothing, a stopped run, its own finished drafter, or a related model's."""

import logging
import math
from pathlib import Path
from typing import NamedTuple

import torch

from specdec.engines.errors import ExportError, InputError, SpecDecError
from specdec.export.checkpoints.checkpoint import Checkpoint, read_checkpoint
from specdec.export.checkpoints.load_options import LoadOptions
from specdec.export.drafters import file as drafter_file
from specdec.export.drafters.file import DrafterFile
from specdec.export.drafters.trained import TrainedDesign
from specdec.export.training.corpus import Corpus, UnusableDataError
from specdec.export.training.state import Stopped, read_state, resume_path, unfinished_run_error

log = logging.getLogger("specdec")

_LEAST_MORE = 1.02  # times the minutes that a drafter has had; a run ends a little before its time is up


class Saved(NamedTuple):
    path: Path
    description: DrafterFile
    tensors: dict[str, torch.Tensor]


class Start(NamedTuple):
    """At most one is set."""

    stopped: Stopped | None = None
    finished: Saved | None = None
    related: Saved | None = None

    @property
    def goes_on(self) -> bool:
        """With the drafter at the output, and so with its data."""
        return self.stopped is not None or self.finished is not None


def find_start(output: Path, start_from: Path | None, minutes: float, force: bool) -> Start:
    """All that can be refused before the model is read. A file that is not a drafter is never replaced."""
    found = drafter_file.read_drafter_file(output)
    if output.exists() and found is None and not resume_path(output).exists():
        raise InputError(f"{output} already exists. It is not a drafter; move it, or choose another file with -o.")
    if not force and (stopped := read_state(output)):
        state = stopped.state
        if minutes < state.minutes_allowed and 60 * minutes <= state.spent:
            raise unfinished_run_error(output, f"is past {minutes:g} minutes, of the {state.minutes_allowed:g} it has")
        return Start(stopped=stopped)
    if not force and found is not None:
        description, tensors = found
        if minutes == description.minutes_allowed or minutes <= _LEAST_MORE * description.minutes:
            more = math.ceil(2 * max(minutes, description.minutes))
            raise InputError(
                f"{output} already exists, and has had {description.minutes:.1f} minutes. To train it further pass "
                f"more in all, such as --minutes {more}. Or pass --force to train it anew, or choose another -o."
            )
        if start_from is not None:
            log.warning("%s exists, so it is continued and --from goes unused. --force would start anew.", output)
        return Start(finished=Saved(output, description, tensors))
    if start_from is None:
        return Start()
    related = drafter_file.read_drafter_file(start_from)
    if related is None:
        cause = "is not a drafter" if start_from.exists() else "does not exist"
        raise InputError(f"--from {start_from} {cause}. Give a file that specdec train wrote.")
    return Start(related=Saved(start_from, *related))


def earlier_drafter(start: Start, output: Path, checkpoint: Checkpoint, run: dict[str, str]) -> TrainedDesign | None:
    """The weights to start from, if they suit this `run`, which is its model's fingerprint, its prefix and so on."""
    if start.stopped is not None:
        state, tensors, _ = start.stopped
        if other := [name for name, value in run.items() if state.identity.get(name) != value]:
            raise unfinished_run_error(output, f"had another {other[0]}")
        return drafter_file.restore(checkpoint.model, state.config, tensors, checkpoint.info.start_token)

    saved = start.finished or start.related
    if saved is None:
        return None
    path, description, tensors = saved
    if description.config.design != run["design"]:
        design = description.config.design
        anew = "pass --force to start anew" if start.finished else "leave out --from"
        raise InputError(f"{path} has the {design!r:.40} design. Pass that as --design, or {anew}.")
    if start.related:
        return _related_drafter(saved, checkpoint, run["prefix"])
    _require_same_task(saved, run)
    return drafter_file.restore(checkpoint.model, description.config, tensors, checkpoint.info.start_token)


def _require_same_task(finished: Saved, run: dict[str, str]) -> None:
    path, description, _ = finished
    instead = f"To start from it, pass --from {path} and another file as -o. To replace it, pass --force."
    if description.verifier.fingerprint != run["model"]:
        raise InputError(f"{path} was trained for other weights, those of {description.verifier.name}. {instead}")
    if description.prefix != run["prefix"]:
        raise InputError(f"{path} was trained with the prefix {description.prefix!r}. Pass that as --prefix. {instead}")


def _related_drafter(related: Saved, checkpoint: Checkpoint, prefix: str) -> TrainedDesign:
    path, description, tensors = related
    pair = f"{path} was trained for {description.verifier.name}, and {checkpoint.info.name} has"
    fix = "Give the drafter of a model that differs only in its weights, or leave out --from."
    assert checkpoint.tokenizer is not None
    tokens = description.verifier.tokens or _tokens_of_verifier(path)
    if tokens is not None and tokens != drafter_file.tokens_fingerprint(checkpoint.tokenizer):
        raise InputError(f"{pair} another token map. {fix}")
    try:
        drafter = drafter_file.restore(checkpoint.model, description.config, tensors, checkpoint.info.start_token)
    except ExportError:
        raise InputError(f"{pair} other shapes, unless the file is damaged. {fix}") from None
    if description.prefix != prefix:
        log.warning("%s was trained with the prefix %r, and this run has %r.", path, description.prefix, prefix)
    return drafter


def _tokens_of_verifier(drafter: Path) -> str | None:
    """Format 1 does not record them. A drafter cannot change an output, so it is safe to go on without knowing."""
    try:
        tokenizer = read_checkpoint(*drafter_file.follow_drafter(str(drafter), LoadOptions())).tokenizer
    except SpecDecError:
        tokenizer = None
    if tokenizer is None:
        log.warning("The model that %s was trained for cannot be read, so its token map goes unchecked.", drafter)
        return None
    return drafter_file.tokens_fingerprint(tokenizer)


def own_data(output: Path) -> Path:
    return output.with_name(f"{output.name}.data")


def open_corpus(
    output: Path, shared: Path | None, identity: dict[str, str], checksum: str, start: Start, force: bool
) -> Corpus:
    """The run's data. With `force`, data that does not suit it is removed.

    Other runs may need what a `shared` folder holds, so there this run gets a folder of its own inside.
    """
    own = (shared or output.parent) / own_data(output).name
    folder = shared if shared is not None and not own.is_dir() else own
    try:
        corpus = Corpus(folder, identity)
        has_other_text = bool(corpus.inputs - {checksum})
        if has_other_text and not start.goes_on and (force or checksum not in corpus.inputs):
            raise UnusableDataError(f"{folder} holds data for another input.")
    except UnusableDataError as error:
        if not force:
            fix = "Name another folder with --data, or pass --force to start anew."
            if start.stopped:
                fix = f"Repeat the stopped run's command, or remove {resume_path(output)} and name another --data."
            raise InputError(f"{error} {fix}") from None
        own.mkdir(exist_ok=True)
        Corpus.remove(own)
        return Corpus(own, identity)
    return corpus
