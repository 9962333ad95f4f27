"""The learning phase of a run: its clock, its reports, and the state that lets it resume."""

import logging
from itertools import islice
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

import msgspec
import torch

from specdec.engines.errors import InputError
from specdec.export.checkpoints.checkpoint import Checkpoint
from specdec.export.drafters import file as drafter_file
from specdec.export.drafters.file import DrafterFile
from specdec.export.drafters.trained import DrafterConfig
from specdec.export.training.corpus import Corpus
from specdec.export.training.learner import Learner

log = logging.getLogger("specdec")

_BATCH_TOKENS = {"cpu": 320, "cuda": 4096}
_SAVE_EVERY = 60.0  # seconds
_REPORTS = 8


class TimeSpent(NamedTuple):
    """In seconds, over all the calls that make up one run."""

    preparing: float  # before the first update, distillation included
    in_all: float


def resume_path(output: Path) -> Path:
    """Where the state that resuming needs is saved, until the run ends."""
    return output.with_name(f"{output.name}.resume")


class TrainingRun:
    def __init__(self, checkpoint: Checkpoint, corpus: Corpus, output: Path, identity: dict[str, str]) -> None:
        """`identity` holds what must be the same for a later call to resume this run."""
        self._checkpoint = checkpoint
        self._corpus = corpus
        self._output = output
        self._state_path = resume_path(output)
        self._identity = identity

    def resume(self, device: torch.device) -> tuple[Learner, TimeSpent] | None:
        """None if no run was stopped here."""
        if not self._state_path.exists():
            return None
        try:
            state: dict[str, Any] = torch.load(self._state_path, map_location="cpu", weights_only=True)
            other = [name for name, value in self._identity.items() if state["identity"][name] != value]
        except Exception as error:
            raise InputError(f"{self._state_path} is damaged. Pass --force to start again.") from error
        if other or not self._corpus.held_out:
            cause = f"had another {other[0]}" if other else "kept its data elsewhere"
            raise InputError(f"The unfinished run at {self._output} {cause}. Repeat its command, or pass --force.")

        spent = TimeSpent(preparing=state["lead"], in_all=state["spent"])
        log.info("Resuming after %.1f minutes", spent.in_all / 60)
        model = self._checkpoint.model
        config = msgspec.convert(state["config"], DrafterConfig)
        drafter = drafter_file.restore(model, config, state["tensors"], self._checkpoint.info.start_token)
        model.to(device)
        learner = Learner(self._checkpoint, drafter.to(device), device, {})
        learner.resume(state)
        return learner, spent

    def learn(
        self, learner: Learner, description: DrafterFile, spent: TimeSpent, budget: float, max_steps: int | None
    ) -> DrafterFile:
        """Train until the run has taken `budget` seconds in all, or `max_steps` updates."""
        began = monotonic() - spent.in_all  # as if the run had never stopped

        def elapsed() -> float:
            return monotonic() - began

        held_out = list(islice(self._corpus, self._corpus.held_out))
        score = learner.tokens_per_step(held_out)
        scoring_seconds = elapsed() - spent.in_all
        end = max(budget - 2 * scoring_seconds, spent.preparing + 1.0)  # leaves time to score and save

        def progress() -> float:
            if max_steps:
                return learner.steps / max_steps
            return (elapsed() - spent.preparing) / (end - spent.preparing)

        def save() -> DrafterFile:
            return self._save(learner, description, spent._replace(in_all=elapsed()), score)

        last_save = elapsed()
        reports = int(progress() * _REPORTS)
        try:
            for pairs in islice(self._corpus.batches(_BATCH_TOKENS[learner.device.type]), learner.steps, None):
                if progress() >= 1 or elapsed() >= end:
                    break
                learner.step(pairs, progress())
                due = int(progress() * _REPORTS)
                if reports < due < _REPORTS:  # the last comes after the loop
                    reports = due
                    score = learner.tokens_per_step(held_out)
                    log.info("%5.1f minutes, step %d: %.2f tokens a step", elapsed() / 60, learner.steps, score)
                if elapsed() - last_save > _SAVE_EVERY:
                    save()
                    last_save = elapsed()
        except (KeyboardInterrupt, SystemExit):
            save()
            log.warning("Saved %s as it stands. Run the same command to resume.", self._output)
            raise
        score = learner.tokens_per_step(held_out)
        final = save()
        self._state_path.unlink()
        log.info("Wrote %s: %.2f tokens a step on held-out text, in %.1f minutes", self._output, score, final.minutes)
        return final

    def _save(self, learner: Learner, description: DrafterFile, spent: TimeSpent, score: float) -> DrafterFile:
        state = {
            "identity": self._identity,
            "lead": spent.preparing,
            "spent": spent.in_all,
            "config": msgspec.to_builtins(description.config),
            "tensors": drafter_file.own_tensors(learner.drafter),
            **learner.state(),
        }
        drafter_file.save_tensors(self._state_path, state)
        minutes = round(spent.in_all / 60, 2)
        current = msgspec.structs.replace(description, minutes=minutes, tokens_per_step=round(score, 3))
        drafter_file.save_drafter(self._output, current, learner.drafter)
        return current
