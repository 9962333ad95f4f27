"""Whether a run has paid, and what to do next."""

import logging
import shlex
from collections.abc import Sequence
from pathlib import Path

from specdec.engines.verifier.slots import Source
from specdec.export.checkpoints.checkpoint import Checkpoint
from specdec.export.drafters.batch import Pair
from specdec.export.drafters.file import DrafterFile
from specdec.export.training.state import RunState
from specdec.runtime.drafting.contract import DraftLimit
from specdec.runtime.drafting.copy import CopyDrafter
from specdec.runtime.loop.request import DraftPolicy, Hypothesis
from specdec.runtime.loop.rules import Rules
from specdec.runtime.options import Options

log = logging.getLogger("specdec")

# A drafter's own pass and the wider verification make a step about half as long again, while copying is free.
_REPAYS_ITSELF = 1.6  # times the copy drafter's tokens a step
_STILL_RISING = 1.02  # times the score at half time
_MANY_PASSES = 4  # over the same text, after which new text is worth more than time


def copy_tokens_per_step(checkpoint: Checkpoint, pairs: Sequence[Pair], length: int) -> float:
    """What the copy drafter reaches with drafts of `length` tokens, scored as a trained drafter is."""
    if checkpoint.info.source_vocab_size is not None:  # the source and the output have different tokens
        return 1.0
    copier = CopyDrafter()
    steps = 0
    for source, output in pairs:
        rules = Rules(Options(), len(output))
        hypothesis = Hypothesis(Source.of_tokens(source), rules, DraftPolicy(), [checkpoint.info.start_token])
        while left := output[hypothesis.position :]:
            (draft,) = copier.draft([hypothesis], [DraftLimit(min(length, len(left) - 1))])
            accepted = 0
            while accepted < len(draft.tokens) and draft.tokens[accepted] == left[accepted]:
                accepted += 1
            hypothesis.history += left[: accepted + 1]
            steps += 1
    return sum(len(output) for _, output in pairs) / steps


def report_outcome(output: Path, final: DrafterFile, state: RunState, passes: float, written: bool = True) -> None:
    """`passes` says how often the run went through its text, and is 0 if there was more to be had."""
    score = final.tokens_per_step
    copying = final.copy_tokens_per_step or 1.0
    if not written:
        assert state.first_score is not None
        log.warning("The run ended on %.2f tokens a step, below its start, so %s stays as it was.", score, output)
        score = state.first_score
    else:
        log.info("Wrote %s, after %.1f minutes in all.", output, final.minutes)
    log.info("Tokens a step on held-out text: %.2f, against %.2f for the copy drafter, which is free.", score, copying)
    if score < _REPAYS_ITSELF * copying:
        needed = _REPAYS_ITSELF * copying
        log.warning("At %.2f tokens a step the drafter is poor: it needs about %.1f to beat copying.", score, needed)
    log.info("%s", _advice(final, state, passes) if written else "More time on this text would add little.")
    log.info("Next: specdec-export %s -o BUNDLE --precision int8", shlex.quote(str(output)))
    log.info("Then, to time it against plain decoding and copying: specdec bench BUNDLE -i FILE")


def _advice(final: DrafterFile, state: RunState, passes: float) -> str:
    minutes = max(2 * round(final.minutes_allowed or final.minutes), round(final.minutes) + 10)
    again = f"with --minutes {minutes} (and no --force or --max-steps)"
    if passes > _MANY_PASSES:
        return (
            f"It went through its text {passes:.0f} times, so more text would help more than more time. "
            f"To add some, run the command again with another file as -i and {again}."
        )
    if state.halfway_score is None:
        return f"It had hardly any time to learn, so more would help. To go on, run the command again {again}."
    trend = f"The score went from {state.halfway_score:.2f} at half time to {final.tokens_per_step:.2f}"
    if final.tokens_per_step < _STILL_RISING * state.halfway_score:
        return f"{trend}. It has levelled off, so more time would add little."
    return f"{trend}, so more time would still help. To go on, run the command again {again}."
