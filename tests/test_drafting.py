"""The copy drafter, and the choice of draft length."""

from types import SimpleNamespace

import pytest

from specdec.runtime.drafters.contract import Draft
from specdec.runtime.drafters.copy import CopyDrafter
from specdec.runtime.loop.planner import LengthPolicy, StepCosts
from specdec.runtime.loop.request import Request
from specdec.runtime.loop.rules import Rules
from specdec.runtime.options import Options


def copy(source, output, length=4, drafter=None, prefix_length=0, **settings):
    options = Options(**{"draft_length": length, "eos_token_id": 1} | settings)
    request = Request(source, options, Rules(options, 1000), [0, *output], prefix_length=prefix_length)
    return (drafter or CopyDrafter()).draft([request], [length])[0]


def test_the_longest_match_is_continued():
    assert copy([5, 6, 20, 21, 4, 5, 6, 30, 31, 32, 33, 34], [4, 5, 6]).tokens == [30, 31, 32, 33]


def test_among_equal_matches_the_next_in_reading_order_wins():
    assert copy([5, 20, 7, 8, 9, 5, 30, 5, 40], [7, 8, 5], length=1).tokens == [30]


def test_copying_starts_after_the_prefix_and_resumes_after_a_replaced_token():
    assert copy([90, 91, 5, 6, 7, 8, 1], [], prefix_length=2).tokens == [5, 6, 7, 8]
    assert copy([90, 91, 5, 6, 7, 8, 1], [5, 66], prefix_length=2).tokens == [7, 8, 1]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [6, 7, 8, 1]),
        ({"no_repeat_ngram_size": 2}, [6, 7]),
        ({"min_new_tokens": 20}, [6, 7, 8]),
        ({"suppress_tokens": (7,)}, [6]),
        ({"bad_words_ids": ((5, 6),)}, []),
    ],
)
def test_nothing_that_the_rules_ban_is_drafted(settings, expected):
    assert copy([5, 6, 7, 8, 1], [7, 8, 50, 5], **settings).tokens == expected


def test_a_forced_first_token_is_drafted_as_certain():
    draft = copy([5, 6, 7], [], length=3, forced_bos_token_id=9)
    assert (draft.tokens, draft.chances[0]) == ([9, 5, 6], 1.0)


def test_chances_follow_experience():
    source = list(range(10, 200))
    copying, translating = CopyDrafter(), CopyDrafter()
    copy(source, source[:150], drafter=copying)
    copy(source, source[:150][::-1], drafter=translating)
    assert copy(source, source[20:40], drafter=copying).chances[-1] > 0.9
    assert copy(source, source[20:40][::-1], drafter=translating).chances[0] < 0.05


def policy_for(fixed, per_token, packed=False):
    backend, limits = SimpleNamespace(round_up=lambda axis, size: size), SimpleNamespace(draft_length=16)
    return LengthPolicy(StepCosts(SimpleNamespace(backend=backend, limits=limits, packed=packed), fixed, per_token))


def choose(policy, *rates):
    drafts = [Draft([0] * 16, [rate ** (index + 1) for index in range(16)]) for rate in rates]
    return policy.choose(drafts, [None] * len(drafts))


@pytest.mark.parametrize("packed", [False, True])
def test_length_rises_with_the_chance_of_acceptance_and_falls_with_the_batch(packed):
    policy = policy_for(2.0, 0.2, packed)
    by_chance = [choose(policy, rate)[0] for rate in (0.02, 0.5, 0.8, 0.99)]
    by_batch = [max(choose(policy, *[0.6] * batch)) for batch in (1, 8, 64)]
    assert by_chance == sorted(set(by_chance)) and (by_chance[0], by_chance[-1]) == (0, 16)
    assert by_batch == sorted(set(by_batch), reverse=True) and by_batch[-1] == 0


def test_a_packed_pass_spends_its_tokens_on_the_rows_that_will_accept_them():
    assert choose(policy_for(2.0, 0.2, packed=True), 0.99, 0.02) == [16, 0]
    assert len(set(choose(policy_for(2.0, 0.2), 0.99, 0.02))) == 1


def test_measured_costs_replace_the_first_estimate():
    policy = policy_for(2.0, 0.01)
    assert choose(policy, 0.7)[0] > 6
    for step in range(600):  # in truth anything wider than 4 costs double, and the sources' lengths vary
        width = choose(policy, [0.7, 0.0][step % 2])[0] + 1
        policy.costs.observe([width], (1 + step // 50 % 2) * (4.0 if width > 4 else 2.0))
    assert choose(policy, 0.7) == [3]
    assert policy.costs.seconds(1, 8) / policy.costs.seconds(1, 1) == pytest.approx(2, rel=0.25)
