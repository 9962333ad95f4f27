"""`score` gives transformers' log-probabilities, on every back end and beside any other request."""

import math

import pytest
import torch
from support import tiny, toy

from specdec import runtime

SOURCES = tiny.sources(5, seed=1)
TARGETS = [[4 + (length * 7 + n * 13) % 200 for n in range(length)] for length in (1, 16, 17, 18, 60)]
LANGUAGES = {
    "nllb": ("eng_Latn", "deu_Latn"),
    "m2m100": ("en", "de"),
    "mbart": ("en_XX", "de_DE"),
    "mbart50": ("en_XX", "de_DE"),
}


def expected_logprobs(model, source, target):
    start = model.generation_config.decoder_start_token_id
    logprobs = tiny.logits(model, source, [start, *target[:-1]]).log_softmax(-1)
    return [float(logprobs[index, token]) for index, token in enumerate(target)]


@pytest.mark.parametrize("kind", ["t5", "byt5", "bart", "marian", "marian-apart", "pegasus", *LANGUAGES])
def test_a_text_is_scored_as_transformers_scores_its_labels(zoo, kind):
    tokenizer, options = tiny.make_tokenizer(kind), {}
    if kind in LANGUAGES:
        tokenizer.src_lang, tokenizer.tgt_lang = options["source_lang"], options["target_lang"] = LANGUAGES[kind]
    source, target = "the rain is near", "it was the driest year that anyone there could remember"
    batch = tokenizer(source, text_target=target, return_tensors="pt")
    labels = batch["labels"][0]
    with torch.no_grad():
        logprobs = zoo.model(kind)(**batch).logits[0].log_softmax(-1)[range(len(labels)), labels]
    count = len(labels) - (kind == "mbart")  # its labels end with the language, which the decoder starts from
    score = zoo.decoder(kind).score(source, target, **options)
    assert score.token_ids == labels[:count].tolist()
    assert score.logprobs == pytest.approx(logprobs[:count].tolist(), abs=2e-4)


def test_every_back_end_scores_in_its_widest_passes(zoo, open_decoder):
    scores = open_decoder(zoo.bundle("t5-v1.1"), max_batch_size=3).score_batch(SOURCES, TARGETS)
    for score, source, target in zip(scores, SOURCES, TARGETS, strict=True):
        assert score.token_ids == target
        assert score.logprobs == pytest.approx(expected_logprobs(zoo.model("t5-v1.1"), source, target), abs=2e-4)
        assert score.stats.steps == math.ceil(len(target) / 17)


def test_in_int8_a_score_is_what_decoding_token_by_token_gives(zoo, open_decoder):
    decoder = open_decoder(zoo.bundle("t5-v1.1", "int8"))
    results = decoder.generate_batch(SOURCES, draft_length=0, do_sample=True, seed=0, max_new_tokens=40, logprobs=True)
    scores = decoder.score_batch(SOURCES, [result.token_ids for result in results])
    rounding = 1e-5 if decoder.backend.endswith("-cpu") else 0.1  # the others compute in fp16
    for score, result in zip(scores, results, strict=True):
        assert score.logprobs == pytest.approx(result.logprobs, abs=rounding)


@pytest.mark.parametrize("design", [*toy.DESIGNS, "autoregressive"])
def test_scoring_and_drafting_share_a_batch(designs, open_decoder, design):
    decoder = open_decoder(designs(design, "fp32"))
    options = {"draft_length": 3, "max_new_tokens": 24, "logprobs": True}
    alone = decoder.generate_batch(toy.UNSEEN[:2], **options)
    streams = [decoder.stream(text, **options) for text in toy.UNSEEN[:2]]
    next(streams[0])
    scores = decoder.score_batch(toy.UNSEEN[:2], [result.token_ids for result in alone])
    for stream, result, score in zip(streams, alone, scores, strict=True):
        list(stream)
        assert stream.result.token_ids == result.token_ids
        assert score.logprobs == pytest.approx(result.logprobs, abs=2e-4)


def test_padded_labels_are_scored_without_their_padding(zoo):
    decoder, tokenizer = zoo.decoder("t5"), tiny.make_tokenizer("t5")
    sources, targets = ["a", "the rain"], ["one more", ""]
    labels = tokenizer(targets, padding=True, return_tensors="pt")
    ignored = labels["input_ids"].masked_fill(labels["attention_mask"] == 0, -100)
    expected = [tokenizer(target)["input_ids"] for target in targets]
    for given in (targets, labels, labels["input_ids"], ignored):
        assert [score.token_ids for score in decoder.score_batch(sources, given)] == expected
    assert decoder.score("a", [5, 0]).token_ids == [5, 0]  # an output that the length limit ended at a <pad>


def test_a_bad_pair_is_named_and_may_fail_alone(zoo):
    decoder = zoo.decoder("t5")
    assert len(decoder.score("a", [5] * 340).logprobs) == 340
    for target, message in (
        [[5] * 341, "limit of 340"],
        ["a" * 10**6, "characters"],
        [[], "no tokens"],
        [[999], "id 999"],
    ):
        with pytest.raises(runtime.InputError, match=f"Source 1: The target .*{message}"):
            decoder.score_batch(["a", "b"], ["c", target])
    bad, good = decoder.score_batch(["a", {"text": "b", "prefix": "do "}], [[], "c"], return_exceptions=True)
    assert isinstance(bad, runtime.InputError) and good.logprobs == decoder.score("do b", "c").logprobs
    with pytest.raises(runtime.InputError, match="2 sources and 1 targets"):
        decoder.score_batch(["a", "b"], ["c"])
    with pytest.raises(runtime.InputError, match="num_beams has no effect on a score"):
        decoder.score("a", "b", num_beams=2)
