"""What a run does before its first update."""

import logging
from pathlib import Path

import torch

from specdec.engines.errors import InputError
from specdec.export.checkpoints.checkpoint import Checkpoint
from specdec.export.drafters.trained import TrainedDesign
from specdec.export.training.corpus import Corpus
from specdec.export.training.feed import Place
from specdec.export.training.learner import Learner
from specdec.export.training.run import MOST_DISTILLING
from specdec.export.training.start import Start
from specdec.export.training.state import RunState, Stopped, unfinished_run_error
from specdec.export.training.teacher import Distiller

log = logging.getLogger("specdec")

# Before learning, enough is distilled to choose the shortlist from: so many texts, or for this share of the time.
_FIRST_TEXTS = 16_384
_FIRST_SHARE = 0.12
_FORMAT_1_UPDATES = 25  # what a minute of training is worth, for a file that does not count its updates


def resume(
    stopped: Stopped, output: Path, checkpoint: Checkpoint, drafter: TrainedDesign, corpus: Corpus, device: torch.device
) -> tuple[Learner, RunState]:
    state = stopped.state
    if len(corpus) < max(state.place.fresh, 1):
        raise unfinished_run_error(output, "kept its data elsewhere")
    log.info("Resuming after %.1f minutes", state.spent / 60)
    learner = Learner.after(checkpoint, drafter, corpus, device, relist=False)
    if stopped.optimizer is not None:
        learner.resume(stopped.optimizer)
    return learner, state


def training_before(start: Start) -> tuple[float, int]:
    """The seconds that count towards this run's, and the updates that its first weights have had."""
    saved = start.finished or start.related
    if saved is None:
        return 0.0, 0
    description = saved.description
    updates = description.updates or round(_FORMAT_1_UPDATES * description.minutes)
    if start.related is not None:
        log.info("Starting from %s, the drafter of %s", saved.path, description.verifier.name)
        return 0.0, updates
    log.info("Continuing %s after its %.1f minutes", saved.path, description.minutes)
    return 60 * description.minutes, updates


def first_place(start: Start, corpus: Corpus) -> Place:
    """A finished drafter goes on to text that it has not had. Format 1 had learnt from all its data."""
    if start.finished is None:
        return Place()
    return Place(fresh=min(start.finished.description.texts_seen or len(corpus), len(corpus)))


def distil_first(teacher: Distiller, corpus: Corpus, start: Start, seconds: float) -> float:
    """For a run that has `seconds`. Returns those that it owes for data that was already there."""
    if start.finished is not None:
        reused = 0.0
        teacher.distil(_FIRST_TEXTS, _FIRST_SHARE * seconds)
    else:
        reused = min(corpus.seconds, MOST_DISTILLING * seconds)
        teacher.distil(_FIRST_TEXTS - len(corpus), _FIRST_SHARE * seconds - reused)
    if not corpus.held_out() or not corpus.sample():
        raise InputError(
            f"The texts give only {len(corpus)} different sequences of tokens, so once some are held out, none is left "
            "to learn from. Check that the model's vocabulary has their script, and that the prefix leaves room."
        )
    return reused
