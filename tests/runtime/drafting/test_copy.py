"""The copy drafter."""

import pytest

from specdec.engines.verifier.slots import Source
from specdec.runtime.drafting.contract import DraftLimit
from specdec.runtime.drafting.copy import CopyDrafter
from specdec.runtime.loop.request import DraftPolicy, Hypothesis
from specdec.runtime.loop.rules import Rules
from specdec.runtime.options import Options


def copy(source, output, length=4, drafter=None, prefix_length=0, **settings):
    options = Options(eos_token_id=1, **settings)
    source = Source.of_tokens(source, prefix_length)
    hypothesis = Hypothesis(source, Rules(options, 1000), DraftPolicy.of(options), [0, *output])
    return (drafter or CopyDrafter()).draft([hypothesis], [DraftLimit(length)])[0]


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
    assert (draft.tokens, draft.probs[0]) == ([9, 5, 6], 1.0)


def test_chances_follow_experience():
    source = list(range(10, 200))
    copying, translating = CopyDrafter(), CopyDrafter()
    copy(source, source[:150], drafter=copying)
    copy(source, source[:150][::-1], drafter=translating)
    assert copy(source, source[20:40], drafter=copying).probs[-1] > 0.9
    assert copy(source, source[20:40][::-1], drafter=translating).probs[0] < 0.05


def test_beside_a_neural_drafter_only_a_match_of_two_tokens_is_copied():
    drafter, options = CopyDrafter(), Options(eos_token_id=1)
    hypothesis = Hypothesis(Source.of_tokens([4, 5, 6, 7, 8]), Rules(options, 1000), DraftPolicy.of(options), [0])
    drafts = []
    for token in (9, 5, 6):
        hypothesis.history.append(token)
        drafts += drafter.draft([hypothesis], [DraftLimit(2, only_matches=True)])
    assert [draft.tokens for draft in drafts] == [[], [], [7, 8]] and drafts[-1].matched == 2
