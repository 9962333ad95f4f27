""" "auto" against every fixed length, for drafters whose costs and accuracy a test decides, on a simulated clock."""

import random
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from specdec.engines.verifier.native import NativeVerifier
from specdec.engines.verifier.slots import Source
from specdec.runtime.drafting import planner as planning
from specdec.runtime.drafting.contract import Calibration, Draft
from specdec.runtime.drafting.costs import VerifierCosts
from specdec.runtime.drafting.speedup import SpeedupModel
from specdec.runtime.drafting.standalone import _wants_more
from specdec.runtime.loop.request import DraftPolicy, Hypothesis
from specdec.runtime.loop.rules import Rules
from specdec.runtime.options import Options

RIGHT, WRONG = 1, 2
SOURCE_TOKENS = OUTPUT_TOKENS = 30


@dataclass
class Simulated:
    """Its times are in plain steps of the verifier."""

    accuracy: float
    confidence: float
    a_pass: float
    encoder: float = 0.0
    is_autoregressive: bool = False
    crowding: float = 1.0  # how much slower the verifier is in a step in which it ran
    now: float = 0.0
    max_length, no_copies_at_length = 8, None

    def __post_init__(self):
        self.has_encoder = self.encoder > 0
        self.draw = random.Random(0)

    def encode(self, hypotheses):
        (hypothesis,) = hypotheses
        if hypothesis.neural_state is not None:
            return 0
        hypothesis.neural_state = SimpleNamespace(first_position=hypothesis.position, cached=0)
        self.now += self.encoder
        return SOURCE_TOKENS

    def draft(self, hypotheses, limits):
        (hypothesis,), (limit,) = hypotheses, limits
        self.encode(hypotheses)
        if self.has_encoder:  # it catches up
            self.now += 0.1 * self.a_pass * (hypothesis.position - hypothesis.neural_state.cached)
            hypothesis.neural_state.cached = hypothesis.position
        draft = Draft()
        while len(draft.tokens) < limit.length:
            draft.tokens.append(RIGHT if self.draw.random() < self.accuracy else WRONG)
            draft.probs.append(self.confidence ** len(draft.tokens))
            if self.is_autoregressive and not _wants_more(draft, limit):
                break
        self.now += self.a_pass * (len(draft.tokens) if self.is_autoregressive else 0.9 + 0.1 * len(draft.tokens))
        return [draft]


def time_to_decode(monkeypatch, settings, draft_length, texts=100):
    drafter = Simulated(**settings)
    monkeypatch.setattr(planning, "perf_counter", lambda: drafter.now)
    costs = VerifierCosts(NativeVerifier(SimpleNamespace(limits=SimpleNamespace(draft_length=8))), 0.92, 0.08)
    planner = planning.Planner(costs, 8, copier=None, neural=drafter)
    options = Options(draft_length=draft_length)
    for _ in range(texts):
        source = Source.of_tokens([5] * SOURCE_TOKENS)
        hypothesis = Hypothesis(source, Rules(options, OUTPUT_TOKENS), DraftPolicy.of(options), [0])
        while hypothesis.position < OUTPUT_TOKENS:
            before = drafter.now
            (draft,) = planner.draft([hypothesis])
            drafter.now += costs.seconds(1, 1 + len(draft)) * (drafter.crowding if drafter.now > before else 1)
            hypothesis.history += [RIGHT] * ([*draft, WRONG].index(WRONG) + 1)
        planner.observe_end(hypothesis)
    return drafter.now


DRAFTERS = {
    "attached": {"accuracy": 0.75, "confidence": 0.75, "a_pass": 0.3},
    "crowds the verifier": {"accuracy": 0.5, "confidence": 0.5, "a_pass": 0.3, "crowding": 1.5},
    "useless but sure": {"accuracy": 0.05, "confidence": 0.95, "a_pass": 0.3},
    "weak, with an encoder": {"accuracy": 0.3, "confidence": 0.3, "a_pass": 0.3, "encoder": 4},
    "good, but for its encoder": {"accuracy": 0.6, "confidence": 0.6, "a_pass": 0.2, "encoder": 20},
    "good, with an encoder": {"accuracy": 0.7, "confidence": 0.7, "a_pass": 0.2, "encoder": 4},
    "a smaller model": {"accuracy": 0.8, "confidence": 0.6, "a_pass": 0.25, "encoder": 1, "is_autoregressive": True},
    "a slow one": {"accuracy": 0.8, "confidence": 0.9, "a_pass": 0.9, "encoder": 3, "is_autoregressive": True},
}


@pytest.mark.parametrize("kind", DRAFTERS)
def test_auto_is_within_a_twentieth_of_the_best_fixed_length(monkeypatch, kind):
    best = min(time_to_decode(monkeypatch, DRAFTERS[kind], length) for length in range(9))
    assert time_to_decode(monkeypatch, DRAFTERS[kind], "auto") < 1.05 * best


@pytest.mark.parametrize(
    ("first_chance", "later_chance", "drafts"), [(0.9, 0.36, True), (0.36, 0.36, False), (0.9, 0.2, False)]
)
def test_a_gain_too_slight_to_pass_a_trial_keeps_a_proven_drafter_going(first_chance, later_chance, drafts):
    """A step with one drafted token takes 1.28 plain ones, so a chance of 0.36 gains 6%."""
    costs = VerifierCosts(NativeVerifier(SimpleNamespace(limits=SimpleNamespace(draft_length=1))), 0.92, 0.08)
    speedup = SpeedupModel(costs, SimpleNamespace(max_length=1, is_autoregressive=False))
    for chance in (first_chance, later_chance):
        for _ in range(1000):
            speedup.observe_draft([chance])
        lengths = [speedup.plan(1).length for _ in range(50)]
    assert (lengths[-1] > 0) == drafts


def test_chances_come_to_match_outcomes_and_certainty_stays_certain():
    calibration, draw = Calibration(), random.Random(0)
    for _ in range(2000):
        output = [RIGHT if draw.random() < rate else WRONG for rate in (0.8, 0.3)]
        calibration.learn([RIGHT, RIGHT], [0.45, 0.45 * 0.95], output)
    assert calibration.corrected([1.0, 0.45, 0.45 * 0.95]) == pytest.approx([1.0, 0.8, 0.8 * 0.3], abs=0.05)
