"""Sources as people pass them: a tokenizer's output, blank text, and characters that the vocabulary lacks."""

import asyncio

import numpy as np
import pytest
import torch
from support import tiny

from specdec import runtime

TEXTS = ["a", "the rain is near, and the night is long", "then sing"]
SHORT = {"max_new_tokens": 6, "no_repeat_ngram_size": 1}
BLANK = ["", " ", "\t\r\n", "\u00a0\u3000", "\ufeff\u200b"]

FORMS = {
    "lists": lambda batch: batch.input_ids,
    "the mapping": lambda batch: batch,
    "a plain dict without its mask": lambda batch: {"input_ids": batch.input_ids},
    "torch": lambda batch: torch.tensor(batch.input_ids),
    "torch rows": lambda batch: list(torch.tensor(batch.input_ids, dtype=torch.int32)),
    "lists of torch scalars": lambda batch: [list(row) for row in torch.tensor(batch.input_ids)],
    "numpy": lambda batch: np.array(batch.input_ids, dtype=np.uint16),
    "a mapping of tensors": lambda batch: {name: torch.tensor(value) for name, value in batch.items()},
    "encodings": lambda batch: batch.encodings or batch,
}


def ids(results):
    return [result.token_ids for result in results]


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("kind", ["t5-v1.1", "bart", "marian"])
def test_a_padded_batch_in_any_form_gives_each_texts_own_output(zoo, kind, side):
    decoder, tokenizer = zoo.decoder(kind), tiny.make_tokenizer(kind)
    expected = [tiny.greedy(zoo.model(kind), tokenizer(text).input_ids, **SHORT) for text in TEXTS]
    batch = tokenizer(TEXTS, padding=True, padding_side=side)
    for name, form in FORMS.items():
        assert ids(decoder.generate_batch(form(batch), **SHORT)) == expected, name
    assert ids(decoder.generate_iter(batch, **SHORT)) == expected
    assert ids(asyncio.run(decoder.agenerate_batch(batch, **SHORT))) == expected


@pytest.mark.parametrize("tensors", [None, "pt", "np"])
def test_one_text_may_be_padded_beyond_the_bundles_limit(zoo, tensors):
    decoder, tokenizer = zoo.decoder("bart"), tiny.make_tokenizer("bart")
    one = tokenizer(TEXTS[1], padding="max_length", max_length=512, return_tensors=tensors)
    assert decoder.tokenize(one) == decoder.tokenize(one.input_ids) == tokenizer(TEXTS[1]).input_ids
    assert len(decoder.generate_batch(one, **SHORT)) == 1


def test_a_mask_decides_which_tokens_are_padding(zoo):
    assert zoo.decoder("t5").tokenize({"input_ids": [0, 5, 1, 9, 9], "attention_mask": [1, 1, 1, 0, 0]}) == [0, 5, 1]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (torch.tensor([5.0, 1.0]), "list of token ids"),
        (torch.ones(2, 3, dtype=torch.long), "use generate_batch"),
        ([True, False], "list of token ids"),
        ({"input_ids": [5, 6, 1], "attention_mask": [1, 0, 1]}, "hides tokens inside"),
        ({"input_ids": [5, 6, 1], "attention_mask": [1]}, "a 0 or 1 for each"),
    ],
)
def test_what_is_no_tokenizers_output_is_refused(zoo, source, message):
    with pytest.raises(runtime.InputError, match=message):
        zoo.decoder("t5").generate(source)


@pytest.mark.parametrize("options", [{}, {"prefix": "do: ", "min_new_tokens": 5}, {"num_beams": 2}])
def test_blank_text_gives_an_empty_result_by_every_method(zoo, options):
    decoder = zoo.decoder("bart")

    async def by_coroutines(text):
        assert [piece async for piece in decoder.astream(text, **options)] == []
        return await decoder.agenerate(text, **options)

    for text in BLANK:
        stream = decoder.stream(text, **options)
        assert list(stream) == []
        for result in (decoder.generate(text, **options), stream.result, asyncio.run(by_coroutines(text))):
            assert (result.text, result.token_ids, result.finish_reason) == ("", [], "eos")
    for method in (decoder.generate_batch, decoder.generate_iter):
        assert [bool(each) for each in ids(method(["", "a", " "], **options | SHORT))] == [False, True, False]


@pytest.mark.parametrize(("kind", "count"), [("t5", 2), ("marian", 2), ("bart", 0), ("byt5", 0)])
def test_what_the_vocabulary_lacks_is_counted(zoo, kind, count):
    tokenizer, text = tiny.make_tokenizer(kind), "a Ж b 🙂"
    assert tokenizer(text).input_ids.count(tokenizer.unk_token_id) == count
    results = zoo.decoder(kind).generate_batch([text, "a b"], max_new_tokens=1)
    assert [result.unknown_tokens for result in results] == [count, 0]


def test_a_text_that_starts_with_the_prefix_is_warned_of_once(zoo, caplog):
    with runtime.Decoder(zoo.bundle("t5"), "cpu") as decoder:
        decoder.generate("say it", prefix="do: ", max_new_tokens=1)
        assert not caplog.text
        decoder.generate_batch(["do: secret", "Do:secret"], prefix="do: ", max_new_tokens=1)
    assert caplog.text.count("already starts with the prefix") == 1 and "secret" not in caplog.text


def test_with_return_exceptions_a_bad_source_yields_its_error_and_the_rest_go_on(zoo):
    first, bad, last = zoo.decoder("t5").generate_iter(["a", [], "a"], return_exceptions=True, **SHORT)
    assert isinstance(bad, runtime.InputError) and first.token_ids == last.token_ids


@pytest.mark.parametrize("kind", ["t5", "bart", "nllb"])
def test_the_ids_of_an_empty_text_give_an_empty_result(zoo, kind):
    languages = {"target_lang": "fra_Latn"} if kind == "nllb" else {}
    results = zoo.decoder(kind).generate_batch(tiny.make_tokenizer(kind)(["a", ""], padding=True), **SHORT, **languages)
    assert [bool(each) for each in ids(results)] == [True, False]


def test_characters_that_the_tokenizer_drops_are_counted_too(zoo):
    """SentencePiece's normalizer removes the mark that stands for badly decoded bytes."""
    assert tiny.make_tokenizer("marian")("a \ufffd b").input_ids == tiny.make_tokenizer("marian")("a b").input_ids
    options = SHORT | {"prefix": "a ", "split": "none", "protect": False}
    some, only = zoo.decoder("marian").generate_batch(["é \ufffd b\ufffd\u200b", " \ufffd"], **options)
    assert (some.unknown_tokens, only.unknown_tokens) == (2, 1)
    assert some.token_ids and not only.token_ids


def test_a_batch_that_is_one_sources_ids_is_sent_to_generate(zoo):
    with pytest.raises(runtime.InputError, match=r"not this int.*use generate\."):
        zoo.decoder("t5").generate_batch([5, 6, 1])
