"""What a stopped run leaves beside its drafter, so that the same command resumes it."""

from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch

from specdec.engines.errors import InputError
from specdec.export.drafters import file as drafter_file
from specdec.export.drafters.trained import DrafterConfig
from specdec.export.training.feed import Place
from specdec.export.training.learner import Learner


class RunState(msgspec.Struct, kw_only=True):
    """Times are in seconds, over all the commands that have trained this drafter."""

    identity: dict[str, str]  # what must be the same to resume. Its keys are the words of the message if one differs
    config: DrafterConfig
    preparing: float = msgspec.field(name="lead")  # when this run made its first update
    spent: float
    steps: int = 0
    # From format 2 on:
    place: Place = msgspec.field(default_factory=Place)
    minutes_allowed: float = 0.0
    continues: bool = False  # a finished drafter, which is at the output
    earlier_steps: int = 0  # the updates of the drafter that it started from, whichever model that was for
    first_score: float | None = None  # tokens a step before the first update
    halfway_score: float | None = None


class Stopped(NamedTuple):
    state: RunState
    tensors: dict[str, torch.Tensor]
    optimizer: dict[str, Any] | None  # format 1 had another, whose state is of no use


def resume_path(output: Path) -> Path:
    return output.with_name(f"{output.name}.resume")


def unfinished_run_error(output: Path, cause: str) -> InputError:
    return InputError(
        f"The unfinished run at {output} {cause}. Repeat its command, or give it up by removing {resume_path(output)}."
    )


def save_state(output: Path, state: RunState, learner: Learner) -> None:
    large = {"tensors": drafter_file.own_tensors(learner.drafter), "optimizer": learner.state()}
    version = {"format_version": drafter_file.FORMAT_VERSION}
    drafter_file.save_tensors(resume_path(output), version | msgspec.to_builtins(state) | large)


def read_state(output: Path) -> Stopped | None:
    """None if no run was stopped here."""
    path = resume_path(output)
    if not path.exists():
        return None
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
        optimizer = content["optimizer"] if content.get("format_version") == drafter_file.FORMAT_VERSION else None
        return Stopped(msgspec.convert(content, RunState), dict(content["tensors"]), optimizer)
    except Exception as error:
        raise InputError(f"{path} is damaged. Remove it, to go on from {output} as it is.") from error
