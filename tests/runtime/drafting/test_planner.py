"""The choice of draft length, on costs and drafters that the tests decide."""

from types import SimpleNamespace

import pytest

from specdec.engines.verifier.packed import PackedVerifier
from specdec.engines.verifier.padded import FirstPaddedVerifier
from specdec.engines.verifier.slots import Source
from specdec.runtime.drafting import planner as planning
from specdec.runtime.drafting.contract import Draft
from specdec.runtime.drafting.costs import VerifierCosts, fastest_lengths
from specdec.runtime.drafting.planner import Planner
from specdec.runtime.loop.request import DraftPolicy, Hypothesis
from specdec.runtime.loop.rules import Rules
from specdec.runtime.options import Options


def costs_of(fixed, per_token, kind=FirstPaddedVerifier):
    backend = SimpleNamespace(round_up=lambda axis, size: size)
    return VerifierCosts(
        kind(SimpleNamespace(backend=backend, limits=SimpleNamespace(draft_length=16))), fixed, per_token
    )


def draft_of(rate, length=16, matched=None):
    return Draft([0] * length, [rate ** (index + 1) for index in range(length)], matched)


def choose(costs, *rates, length=16):
    return fastest_lengths([draft_of(rate, length) for rate in rates], [None] * len(rates), costs)


@pytest.mark.parametrize("kind", [FirstPaddedVerifier, PackedVerifier])
def test_length_rises_with_the_chance_of_acceptance_and_falls_with_the_batch(kind):
    costs = costs_of(2.0, 0.2, kind)
    by_chance = [choose(costs, rate)[0] for rate in (0.02, 0.5, 0.8, 0.99)]
    by_batch = [max(choose(costs, *[0.6] * batch)) for batch in (1, 8, 64)]
    free = 1 if kind is PackedVerifier else 0  # its narrowest pass has room for one drafted token
    assert by_chance == sorted(set(by_chance)) and (by_chance[0], by_chance[-1]) == (free, 16)
    assert by_batch == sorted(set(by_batch), reverse=True) and by_batch[-1] == 0


def test_a_packed_pass_spends_its_tokens_on_the_rows_that_will_accept_them():
    assert choose(costs_of(2.0, 0.2, PackedVerifier), 0.99, 0.02) == [16, 0]
    assert len(set(choose(costs_of(2.0, 0.2), 0.99, 0.02))) == 1


def test_speculation_backs_off_as_the_batch_grows():
    costs = costs_of(10, 1, PackedVerifier)
    assert [choose(costs, *[0.6] * batch, length=8)[0] for batch in (1, 4, 32)] == [3, 2, 0]
    assert choose(costs, *[1.0] * 16, *[0.6] * 16, length=8) == [8] * 16 + [0] * 16
    assert choose(costs, 1.0, *[0.6] * 31, length=8) == [0] * 32  # it would widen every row's attention


def test_a_padded_pass_that_a_fixed_draft_widens_is_free_for_the_others():
    assert fastest_lengths([draft_of(0.01), draft_of(0.01)], [5, None], costs_of(2.0, 0.2)) == [5, 5]


def test_measured_costs_replace_the_first_estimate():
    costs = costs_of(2.0, 0.01)
    assert choose(costs, 0.7)[0] > 6
    planner = Planner(costs, 16, copier=FakeDrafter(0.7), neural=None)
    for step in range(600):  # in truth anything wider than 4 costs double, and the sources' lengths vary
        planner.copier.rate = [0.7, 0.0][step % 2]
        width = len(planner.draft([hypothesis()])[0]) + 1
        costs.observe([width], (1 + step // 50 % 2) * (4.0 if width > 4 else 2.0))
    assert choose(costs, 0.7) == [3]
    assert costs.seconds(1, 8) / costs.seconds(1, 1) == pytest.approx(2, rel=0.25)


class FakeDrafter:
    max_length, no_copies_at_length, is_autoregressive, has_encoder = 8, None, False, False

    def __init__(self, rate, matched=None):
        self.rate, self.matched, self.limits = rate, matched, []

    def draft(self, hypotheses, limits):
        self.limits += limits
        return [draft_of(self.rate, limit.length, self.matched) for limit in limits]


def hypothesis(**settings):
    options = Options(**settings)
    return Hypothesis(Source.of_tokens([5]), Rules(options, 1000), DraftPolicy.of(options), [0])


@pytest.mark.parametrize(
    ("settings", "cheap", "dear"),
    [
        ({"draft_length": 5}, 5, 5),
        ({"beta": 2}, 6, 6),  # two tokens for each that matched
        ({}, 16, 0),
        ({"num_beams": 2}, 0, 0),
        ({"max_new_tokens": 4}, 3, 0),
    ],
)
def test_only_a_timed_request_follows_the_costs(settings, cheap, dear):
    for per_token, expected in ((1e-6, cheap), (1e6, dear)):
        planner = Planner(costs_of(1e3, per_token), 16, copier=FakeDrafter(0.9, matched=3), neural=None)
        assert len(planner.draft([hypothesis(**settings)])[0]) == expected
        assert all((each.min_prob > 0) == (cheap != dear) for each in planner.copier.limits)


def test_a_neural_drafter_that_does_not_pay_is_rested_and_tried_again():
    neural = FakeDrafter(0.0)
    planner = Planner(costs_of(1e3, 1e2), 16, copier=None, neural=neural)

    def share_of_steps_drafted(steps):
        neural.limits.clear()
        for _ in range(steps):
            planner.draft([hypothesis()])
        return len(neural.limits) / steps

    share_of_steps_drafted(512)
    assert 0 < share_of_steps_drafted(512) < 0.15
    neural.rate = 0.9
    share_of_steps_drafted(512)
    assert share_of_steps_drafted(128) == 1


def test_a_relaxed_request_never_copies_in_place_of_a_neural_draft():
    planner = Planner(costs_of(1e3, 1.0), 16, copier=FakeDrafter(1.0, matched=8), neural=FakeDrafter(0.5))
    assert len(planner.draft([hypothesis()])[0]) == 16 and not planner.neural.limits
    assert len(planner.draft([hypothesis(beta=2)])[0]) == 3  # the neural draft's probs down to a tenth


def test_sampled_requests_draft_less_in_a_large_batch():
    planner = Planner(costs_of(1e3, 1.0), 16, copier=FakeDrafter(1.0, matched=8), neural=None)
    for pairs, expected in ((4, [16, 16]), (16, [4, 16])):
        batch = [hypothesis(do_sample=sampled, draft_length=16) for _ in range(pairs) for sampled in (True, False)]
        assert list(map(len, planner.draft(batch))) == expected * pairs


def test_copies_that_do_not_pay_take_under_a_hundredth_of_the_time_and_come_back_when_they_do(monkeypatch):
    copier = FakeDrafter(0.0)
    monkeypatch.setattr(planning, "perf_counter", lambda: 0.06 * len(copier.limits))  # a look takes 6% of a step
    planner = Planner(costs_of(0.7, 0.3), 16, copier, neural=None)

    def looks_in(steps, **settings):
        before = len(copier.limits)
        for _ in range(steps):
            planner.draft([hypothesis(**settings)])
        return len(copier.limits) - before

    looks_in(100)
    assert 0 < 0.06 * looks_in(1000) / 1000 < 0.01
    assert looks_in(10, draft_length=4) == 10
    copier.rate = 0.9
    assert looks_in(120) > 100
