"""From trtexec's timings to a speed-up, by the paper's cost model."""

from collections.abc import Mapping
from dataclasses import dataclass

from specdec.tools.profile import trtexec
from specdec.tools.profile.recording import Plan


@dataclass(frozen=True)
class Prediction:
    draft_length: int
    verify_ms: float
    draft_ms: float
    tokens_per_step: float
    decode_speedup: float
    speedup: float  # with the encoder


def predict(plan: Plan, timings: Mapping[str, trtexec.EngineTiming]) -> list[Prediction]:
    """Decoding L tokens at Tok tokens a step takes L / Tok * (t_d + t_v), and the encoder comes on top."""

    def milliseconds(graph: str, width: int | None = None) -> float:
        found = (case for case in plan.cases if case.graph == graph and case.axes.get("width") == width)
        return sum(timings[case.name].milliseconds for case in found)

    encoder = milliseconds("encoder")
    plain = plan.tokens * milliseconds("verifier", 1)
    predictions = []
    for length, steps in sorted(plan.steps.items()):
        verify = milliseconds("verifier", length + 1)
        draft = milliseconds("drafter", length + 1)
        decoding = steps * (draft + verify)
        speedup = (encoder + plain) / (encoder + decoding)
        predictions.append(Prediction(length, verify, draft, plan.tokens / steps, plain / decoding, speedup))
    return predictions
