"""A text is split into sentences, which decode as a batch and are joined with what lay between them."""

import asyncio
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import tiny
from support.service import events, serving

from specdec import runtime
from specdec.export import export
from specdec.runtime.text import sentences
from specdec.runtime.text.sentences import split_sentences

SHORT = {"max_new_tokens": 6, "no_repeat_ngram_size": 1}
PARTS = ["The rain is near.", "Dr. Lee says so!", "A heading", "Is it the end?"]
LAYOUT = "  {}  {}\r\n\n1. {}\n---\n\t{}\n"
DOCUMENT = LAYOUT.format(*PARTS)


@pytest.fixture
def expected(zoo):
    return LAYOUT.format(*(result.text for result in zoo.decoder("t5-v1.1").generate_batch(PARTS, **SHORT)))


@pytest.mark.parametrize(
    ("language", "marked"),
    [
        ("en", 'Dr. Smith paid $3.50 at 5 p.m. on Monday.| "Why?" she asked.| "It is late.| We must go."| (So.| Yes.)'),
        ("en", "It's Tom's.| It was good.[1]| See Yahoo! (the firm) now."),
        ("en", 'An "unclosed quote.| It "must" not hide this.| Or "this".'),
        ("de", "Er kam am 3. Oktober bzw. später.| »Nein.«| „Ja.“| Gut."),
        ("fr", "Il dit : « Bonjour.| Ça va ? »| Puis il part."),
        ("zh", "你好。|“世界！”|“好吗？”|他说。"),
        ("hi", "यह पहला वाक्य है।| यह दूसरा है।"),
    ],
)
def test_sentences_end_where_a_reader_would_end_them(language, marked):
    assert split_sentences(marked.replace("|", ""), language).sentences == [each.strip() for each in marked.split("|")]


@given(st.lists(st.sampled_from([*"Aa1.?\"'()»。 \n\r\u2028\ufeff😀", "Dr. ", ". B", "[1]", "好" * 700]), max_size=30))
def test_no_character_is_lost_or_repeated(parts):
    text = "".join(parts)
    found, gaps = split_sentences(text, "en")
    assert "".join(gap + sentence for gap, sentence in zip(gaps, [*found, ""], strict=True)) == text
    assert not any(map(str.isalpha, "".join(gaps))) and all(len(each.splitlines()) == 1 for each in found)


def test_a_long_line_is_split_like_a_short_one():
    many = [f'Dr. Lee said "{"so " * (number % 9)}much."' for number in range(2000)]
    assert split_sentences(" ".join(many), "en").sentences == many


def test_every_way_to_call_gives_the_sentences_outputs_in_the_original_layout(zoo, expected):
    decoder, options = zoo.decoder("t5-v1.1"), SHORT | {"split": "sentences"}

    async def streamed():
        return [piece async for piece in decoder.astream(DOCUMENT, **options)]

    assert decoder.generate(DOCUMENT, **options).text == expected
    assert asyncio.run(decoder.agenerate(DOCUMENT, **options)).text == expected
    for call in (decoder.generate_batch, decoder.generate_iter):
        assert [result.text for result in call([DOCUMENT, "", "42\n", DOCUMENT], **options)] == [
            expected,
            "",
            "42\n",
            expected,
        ]
    for pieces in (list(decoder.stream(DOCUMENT, **options)), asyncio.run(streamed())):
        assert "".join(pieces) == expected and len(pieces) >= len(PARTS)
    assert list(decoder.stream("42", **options)) == ["42"]


def test_the_command_and_the_server_split(zoo, cli, expected):
    bundle, flags = zoo.bundle("t5-v1.1"), ("--split", "sentences", "--max-new-tokens", 6, "--no-repeat-ngram-size", 1)
    assert cli("run", bundle, DOCUMENT, *flags).out == expected + "\n"
    assert cli("run", bundle, *flags, stdin=DOCUMENT.encode()).out == expected.replace("\r", "")
    assert (
        json.loads(cli("run", bundle, "--json", *flags, stdin=json.dumps({"text": DOCUMENT}).encode()).out)["text"]
        == expected
    )
    traced = cli("run", bundle, DOCUMENT, "--trace", "--draft-length", 0, *flags).out
    assert traced == expected + "\n"
    options = SHORT | {"split": "sentences"}
    with serving(bundle) as service:
        assert service.http.post("/generate", json={"text": DOCUMENT, **options}).json()["text"] == expected
        with service.http.stream("POST", "/generate", json={"text": DOCUMENT, "stream": True, **options}) as response:
            assert "".join(event["text"] for event in events(response)) == expected
        (choice,) = service.http.post("/v1/completions", json={"prompt": DOCUMENT, "logprobs": 0, **options}).json()[
            "choices"
        ]
        assert choice["text"] == "".join(choice["logprobs"]["tokens"]) == expected


def test_the_sentences_decode_together_and_the_result_accounts_for_each(zoo):
    decoder, batches = zoo.decoder("t5-v1.1"), []
    alone = decoder.generate_batch(PARTS, logprobs=True, **SHORT)
    decoder.watch_steps(batches.append)
    result = decoder.generate(DOCUMENT, split="sentences", logprobs=True, **SHORT)
    decoder.watch_steps(None)
    assert batches[0] == len(PARTS)
    assert [(each.source, each.token_ids) for each in result.sentences] == [
        (a, b.token_ids) for a, b in zip(PARTS, alone, strict=True)
    ]
    assert all(result.text.startswith(each.text, each.start) for each in result.sentences)
    assert result.logprobs == pytest.approx([value for each in alone for value in each.logprobs], abs=1e-4)
    assert (result.finish_reason, result.stats.source_tokens) == (
        "length",
        sum(each.stats.source_tokens for each in alone),
    )


def test_a_stream_takes_nothing_back_when_its_sentences_lose_their_slots(zoo):
    decoder, text = zoo.decoder("t5-v1.1"), " ".join(f"Sentence {'a' * number}b is here." for number in range(14))
    options = {"split": "sentences", "max_new_tokens": 30, "no_repeat_ngram_size": 1}
    pieces = []
    for piece in decoder.stream(text, **options):
        pieces.append(piece)
        decoder.generate("a", max_new_tokens=1, num_beams=3)
    assert "".join(pieces) == decoder.generate(text, **options).text


def test_an_instruction_in_the_text_goes_before_every_sentence_and_a_target_prefix_before_the_first(zoo):
    decoder, task = zoo.decoder("t5-v1.1"), "translate English to German: "
    result = decoder.generate(f"{task}It rains. We stay.", split="sentences", target_prefix="x", **SHORT)
    first = decoder.generate("It rains.", prefix=task, target_prefix="x", **SHORT)
    assert result.text == f"{first.text} {decoder.generate('We stay.', prefix=task, **SHORT).text}"


def test_outputs_get_a_space_where_their_script_needs_one_and_the_source_had_none(zoo):
    decoder, options = zoo.decoder("t5-v1.1"), {"split": "sentences", "max_new_tokens": 1}
    for letter, text in (("a", "a a"), ("東", "東東")):
        first = tiny.make_tokenizer("t5").convert_tokens_to_ids(letter)
        assert decoder.generate("東京。東京。", forced_bos_token_id=first, **options).text == text


def test_the_rules_are_those_of_the_sources_language(zoo):
    def count(kind, **options):
        text = "Er kam am 3. Oktober zu uns."
        return len(zoo.decoder(kind).generate(text, split="sentences", max_new_tokens=2, **options).sentences)

    assert (count("t5"), count("t5", split_lang="de")) == (2, 1)
    assert count("nllb", source_lang="deu_Latn", target_lang="eng_Latn") == 1
    assert count("mbart50", source_lang="de_DE", target_lang="en_XX") == 1
    assert zoo.decoder("marian").manifest.tokenizer.language == "en"


def test_what_cannot_be_split_is_refused_by_name(zoo, monkeypatch):
    monkeypatch.setattr(sentences, "MAX_SENTENCES", 3)
    decoder = zoo.decoder("t5")
    assert decoder.generate("Hi." + " " * 999_997, split="sentences", **SHORT).text.endswith(" " * 999_997)
    for source, options, message in [
        ("Hi." + " " * 999_998, {}, "over the limit of 1,000,000"),
        ("Go on. " * 4, {}, "more sentences than the limit of 3"),
        ("Hi there. " + "So " * 400, {}, "Sentence 2: .* limit of 350"),
        ("Hi. \ud800", {}, "lone surrogate"),
        ([5, 1], {}, "Only a text can be split"),
        ("Hi.", {"num_beams": 2, "num_return_sequences": 2}, "has one result"),
        ("Hi.", {"split_lang": "german"}, "Unknown split_lang"),
    ]:
        with pytest.raises(runtime.InputError, match=message):
            decoder.generate(source, split="sentences", **options)


def test_a_translation_that_lost_sentences_is_pointed_out_once(zoo, tmp_path, caplog):
    paragraph, translate = "The rain is near. We stay at home. It is the end.", "translate English to German: "

    def hints(bundle, *calls):
        caplog.clear()
        with runtime.Decoder(bundle, "cpu") as decoder:
            for text, options in calls:
                decoder.generate(text, **{"max_new_tokens": 4} | options)
        return caplog.text.count('split="sentences"')

    bundle = export(zoo.folder("t5"), tmp_path / "bundle", prefix=translate)
    assert hints(bundle, (paragraph, {}), (paragraph, {})) == 1 and "rain" not in caplog.text
    assert hints(zoo.bundle("marian"), (paragraph, {})) == hints(zoo.bundle("t5"), (translate + paragraph, {})) == 1
    whole = {"min_new_tokens": 60, "max_new_tokens": 60}
    quiet = (paragraph, {"prefix": "summarize: "}), (paragraph, {"split": "sentences"}), (paragraph, whole)
    assert hints(bundle, *quiet, (paragraph.replace(".", ","), {})) == 0


def test_wrapped_text_is_pointed_out_and_a_list_is_not(zoo, caplog):
    with runtime.Decoder(zoo.bundle("t5"), "cpu", defaults={"split": "sentences", "max_new_tokens": 1}) as decoder:
        decoder.generate("These are the things that we still need:\napples\npears")
        assert "wrapped" not in caplog.text
        decoder.generate("The committee has decided that the new\nbridge will be built next year.")
        assert "wrapped" in caplog.text


@pytest.mark.hub
def test_t5_small_loses_sentences_unless_they_are_split(t5_small, caplog):
    parts = [
        "The town is small.",
        "It has a harbour.",
        '"We like it here.',
        'We will stay."',
        "The ferry leaves at nine.",
    ]
    parts += ["Nobody knows why the lighthouse was built so far from the shore.", "Winters are long.", "Come in May."]
    with runtime.Decoder(t5_small, "cpu") as decoder:
        one_by_one = [result.text for result in decoder.generate_batch(parts)]
        assert decoder.generate(" ".join(parts), split="sentences").text == " ".join(one_by_one)
        assert "split=" not in caplog.text
        whole = decoder.generate(" ".join(parts[5:] + parts[:5]))
        assert whole.finish_reason == "eos" and len(whole.text) < len(" ".join(one_by_one)) / 2
        assert caplog.text.count('split="sentences"') == 1
