"""The limits on options, and the advice on those that we do not have."""

import pytest
from support import tiny
from support.drafting import request_for

from specdec import runtime
from specdec.runtime.text import tasks


@pytest.mark.parametrize(
    ("name", "of_size", "limit"),
    [
        ("eos_token_id", lambda size: [1] * size, 256),
        ("forced_eos_token_id", lambda size: [1] * size, 256),
        ("suppress_tokens", lambda size: [5] * size, 65_536),
        ("begin_suppress_tokens", lambda size: [5] * size, 65_536),
        ("bad_words_ids", lambda size: [[5, 6]] * size, 16_384),
        ("bad_words_ids", lambda size: [[5] * size], 64),
        ("prefix", lambda size: " " * size, 16 * 350),
        ("target_prefix", lambda size: " " * size, 16 * 340),
        ("no_repeat_ngram_size", lambda bits: 2**bits - 1, 64),
        ("top_k", lambda bits: 2**bits - 1, 64),
        ("seed", lambda bits: 2**bits - 1, 256),
    ],
)
def test_an_option_works_at_its_limit_and_is_refused_beyond_it(zoo, name, of_size, limit):
    options = {"max_new_tokens": 3, "do_sample": True}
    assert zoo.decoder("t5").generate("a", **options, **{name: of_size(limit)}).token_ids
    with pytest.raises(runtime.InputError, match=f"{name} .*over the limit of (2\\*\\*)?{limit:,}"):
        zoo.decoder("t5").generate("a", **options, **{name: of_size(limit + 1)})


def test_a_batch_works_out_its_rules_once(zoo, monkeypatch):
    made, rules = [], tasks.Rules
    monkeypatch.setattr(tasks, "Rules", lambda *arguments: made.append(1) or rules(*arguments))
    zoo.decoder("t5").generate_batch(["a"] * 20, bad_words_ids=[[5, 6]], max_new_tokens=1)
    assert len(made) == 1


def test_beams_and_end_tokens_add_up_and_do_not_multiply(zoo):
    ends = list(range(100, 200))
    search = request_for(zoo.decoder("t5-v1.1"), "a", num_beams=5, eos_token_id=ends).search
    assert search.row(search.hypotheses[0], []).top.tokens == 105
    options = {"num_beams": 5, "eos_token_id": ends, "max_new_tokens": 8, "min_new_tokens": 3}
    for source in tiny.sources(3):
        expected = tiny.greedy(zoo.model("t5-v1.1"), source, **options)
        assert zoo.decoder("t5-v1.1").generate(source, **options).token_ids == expected


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("pad_token_id", "Leave it out: padding is dropped"),
        ("max_input_length", "To cut long sources, pass truncate=True"),
        ("attention_mask", "Leave it out: padding is dropped"),
        ("tgt_lang", "Use target_lang"),
        ("num_beam", "Did you mean num_beams"),
        ("maxNewTokens", "Did you mean max_new_tokens"),
        ("min_p", "Leave it out. The options are"),
        ("encoder_no_repeat_ngram_size", "Leave it out. The options are"),
        ("num_beam_groups", "Leave it out. The options are"),
    ],
)
def test_an_option_that_is_merely_alike_is_never_advised(zoo, name, advice):
    with pytest.raises(runtime.InputError, match=f"option {name}. {advice}"):
        zoo.decoder("t5").generate("a", **{name: 1})
