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
from specdec.runtime.loop.request import Output
from specdec.runtime.search.greedy import GreedySearch
from specdec.runtime.text import sentences
from specdec.runtime.text.sentences import split_sentences, split_where_doubtful

SHORT = {"max_new_tokens": 6, "no_repeat_ngram_size": 1}
TRANSLATE = "translate English to German: "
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
        ("en", "The box weighs max. 5 kg incl. packaging.| Add 2 tbsp. of sugar.| See Fig. 3 and No. 5."),
        ("en", "See https://example.org/find?Name=Tea today.| Call System.Console.WriteLine or ASP.NET.| Fine."),
        ("en", "Ms. Lee met Gov. Brown, Mx. Kay and J. K. Rowling at the U.S. Senate.| It suits me.| It was May.| Go."),
        ("en", 'He lives in the U.S.| They do not.| "Stop!" Tom shouted.| "Is it late?" I asked.| "No!"| The end.'),
        ("en", "It ended in 2013.| 25 people came.| iPhones were new.| Open the app.| Click Save."),
        ("en", "Go to Dept. B now.| See Fig. A and Vol. II for more.| Thanks."),
        ("en", "It has been shipped 🎉| Track it in the app :)| We ❤️ New York in spring."),
        ("en", "Welcome to our help\t|Keep your password safe.| It is\there."),
        ("de", "Er ist der 1000. Besucher."),
        (
            "de",
            "Sie wurde im 19. Jahrhundert gebaut.| Es waren 25.| Das kostet z. B. 5 Euro inkl. Versand.",
        ),
        ("es", "La Dra. López vive en EE. UU. desde 2010.| ¿Vienes?| ¡Sí!"),
        ("fi", "Se on esim. Helsinki ja Tampere.| Hän syntyi 5. toukokuuta."),
        ("ru", "А. С. Пушкин жил на ул. Ленина, т. е. рядом.| «Кто там?» — спросил он.| Да."),
        ("el", "Τι κάνεις;| Είμαι καλά."),
        ("zh", "你好。|“世界！”|“好吗？”他问。|他说。"),
        ("ja", "「本当ですか？」と彼女は聞いた。|彼は「行きます。」と言った。|「はい。」|「いいえ。」"),
        ("ko", '"정말요?"라고 그녀가 물었다.| 네.| 나는 간다.'),
        ("km", "ថ្ងៃនេះអាកាសធាតុល្អ។| យើងទៅផ្សារ។"),
        ("my", "ဒီနေ့ ရာသီဥတု ကောင်းတယ်။| ဈေးသွားမယ်။"),
        ("th", "วันนี้อากาศดีมากและท้องฟ้าแจ่มใส| เราจะไปซื้อผักที่ตลาดกันตอนเช้า| พรุ่งนี้ฝนอาจจะตกหนักทั้งวัน"),
        ("th", "ดร. สมชาย เกิดเมื่อ พ.ศ. 2500 ที่กรุงเทพฯ และเติบโตที่นั่น"),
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


@pytest.mark.parametrize(
    "marked",
    ["Thanks for your order.|Never share it.", "It is at 12 Main St.| Keep it safe.", "See a.org/find?Name=Tea now."],
)
def test_a_doubtful_boundary_is_found_but_not_cut(marked):
    text = marked.replace("|", "")
    assert split_sentences(text, "en").sentences == [text]
    assert split_where_doubtful(text, "en").sentences == [each.strip() for each in marked.split("|")]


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
    decoder, task = zoo.decoder("t5-v1.1"), TRANSLATE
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
    assert (count("t5", prefix="translate German to English: "), count("t5", prefix=TRANSLATE)) == (1, 2)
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
        ("Hi there. So.", {"prefix": "So " * 400}, "Sentence 1: .* limit of 350"),
        ("Hi. \ud800", {}, "lone surrogate"),
        ([5, 1], {}, "Only a text can be split"),
        ("Hi.", {"split_lang": "german"}, "Unknown split_lang"),
    ]:
        with pytest.raises(runtime.InputError, match=message):
            decoder.generate(source, split="sentences", **options)


@pytest.mark.parametrize(
    ("kind", "before", "options", "is_split"),
    [
        ("marian", "", {}, True),
        ("nllb", "", {"source_lang": "eng_Latn", "target_lang": "fra_Latn"}, True),
        ("mbart50", "", {"source_lang": "en_XX", "target_lang": "de_DE"}, True),
        ("mbart50", "", {"source_lang": "en_XX", "target_lang": "en_XX"}, False),
        ("t5", "", {"prefix": "translate English to German: "}, True),
        ("t5", "", {"prefix": "Übersetze ins Deutsche: "}, True),
        ("t5", "translate English to German: ", {}, True),
        ("t5", "Please translate the following text into French:\n", {}, True),
        ("t5", "<2de> ", {}, True),
        ("t5", "", {"prefix": "Translate this summary: "}, True),
        ("t5", "", {}, False),
        ("t5", "", {"prefix": "summarize the translation: "}, False),
        ("t5", "translate English to German: ", {"prefix": "summarize: "}, False),
        ("bart", "", {}, False),
        ("marian", "", {"split": "none"}, False),
        ("marian", "", {"split": None}, False),
    ],
)
def test_by_default_only_a_translation_is_split(zoo, kind, before, options, is_split):
    decoder, parts = zoo.decoder(kind), ["The rain is near.", "We stay at home."]
    options = options | {"protect": False}  # some of these vocabularies have no capitals
    pieces = parts if is_split else [" ".join(parts)]
    ids = [decoder.tokenize(before + piece, **options) for piece in pieces]
    expected = [token for result in decoder.generate_batch(ids, **options, **SHORT) for token in result.token_ids]
    text = before + " ".join(parts)
    for result in (decoder.generate(text, **options, **SHORT), decoder.generate({"text": text, **options}, **SHORT)):
        assert result.token_ids == expected
        assert [sentence.source for sentence in result.sentences] == (parts if is_split else [])


def test_a_single_sentence_gives_the_ids_of_transformers(zoo):
    tokenizer = tiny.make_tokenizer("t5-v1.1")
    for text in ("The rain is near.", "  Dr. Lee met the U.S. Senate ", "no stop\n"):
        expected = tiny.greedy(zoo.model("t5-v1.1"), tokenizer(TRANSLATE + text)["input_ids"], **SHORT)
        result = zoo.decoder("t5-v1.1").generate(text, prefix=TRANSLATE, **SHORT)
        assert (result.token_ids, result.text, result.sentences) == (expected, tiny.text_of("t5-v1.1", expected), [])


def test_export_says_how_to_mark_a_model_whose_task_is_unknown(zoo, tmp_path, caplog):
    export(zoo.folder("bart"), tmp_path / "unknown")
    assert "--default split=sentences --default protect=true" in caplog.text
    caplog.clear()
    export(zoo.folder("bart"), tmp_path / "marked", defaults={"split": "sentences", "protect": True})
    export(zoo.folder("t5"), tmp_path / "summaries", prefix="summarize: ")
    export(zoo.folder("bart"), tmp_path / "long", defaults={"min_length": 12})
    assert "whether this model translates" not in caplog.text


@pytest.mark.parametrize("search", [{"num_beams": 3}, {"do_sample": True, "seed": 1}])
def test_each_alternative_of_a_split_text_joins_those_of_its_sentences(zoo, search):
    decoder, options = zoo.decoder("t5-v1.1"), SHORT | search | {"prefix": TRANSLATE, "num_return_sequences": 3}
    first, second = ([each, *each.alternatives] for each in decoder.generate_batch(PARTS[:2], **options))
    stream = decoder.stream(" ".join(PARTS[:2]), **options)
    assert "".join(stream) == stream.result.text
    joined = [stream.result, *stream.result.alternatives]
    assert [each.text for each in joined] == [f"{a.text} {b.text}" for a, b in zip(first, second, strict=True)]


def test_a_stop_ends_the_whole_text_and_a_minimum_length_pads_no_sentence(zoo):
    decoder, options = zoo.decoder("t5-v1.1"), SHORT | {"prefix": TRANSLATE}
    whole = decoder.generate(DOCUMENT, **options)
    for stop in (whole.sentences[1].text[1:-1], "---"):  # one that the model writes, and one that is copied
        stream = decoder.stream(DOCUMENT, stop_before=stop, **options)
        assert "".join(stream) == stream.result.text == whole.text.partition(stop)[0]
    stream = decoder.stream(DOCUMENT, stop_strings="\n", **options)
    pieces = list(stream)
    assert "".join(pieces) == stream.result.text == whole.text.splitlines(keepends=True)[0] and len(pieces) > 2
    early = options | {"eos_token_id": [sentence.token_ids[1] for sentence in whole.sentences]}
    assert decoder.generate(DOCUMENT, min_new_tokens=6, **early).text == decoder.generate(DOCUMENT, **early).text


@pytest.mark.parametrize("truncate", [False, True])
def test_a_sentence_over_the_limit_is_cut_at_its_clauses(zoo, truncate):
    clauses = [f"and then {'the rain is near ' * 3}on day {number}," for number in range(20)]
    result = zoo.decoder("t5").generate(" ".join(clauses), prefix=TRANSLATE, truncate=truncate, **SHORT)
    sources = [sentence.source for sentence in result.sentences]
    assert len(sources) > 3 and all(source.endswith(",") for source in sources)
    assert " ".join(sources) == " ".join(clauses) and not result.truncated


def test_a_wrapped_translation_is_joined_into_its_sentences(zoo):
    text = (
        "A heading\nThe committee has decided that the new\nbridge will be built, and so has Mayor\nLee. Good.\n- One"
    )
    result = zoo.decoder("t5").generate(text, prefix=TRANSLATE, **SHORT)
    whole = "The committee has decided that the new bridge will be built, and so has Mayor Lee."
    assert [sentence.source for sentence in result.sentences] == ["A heading", whole, "Good.", "One"]
    assert f"\n- {result.sentences[-1].text}" in result.text


@pytest.mark.parametrize(
    "text",
    [
        "Error: could not connect to the server\nwarning: the disk is almost full\ninfo: the backup has finished",
        "The committee has decided that the new  \nbridge will be built next year.",
    ],
)
def test_lines_that_are_not_one_sentence_keep_their_breaks(zoo, text):
    result = zoo.decoder("t5").generate(text, prefix=TRANSLATE, **SHORT)
    assert [sentence.source for sentence in result.sentences] == [line.strip() for line in text.splitlines()]


def test_wrapped_text_is_pointed_out_and_a_list_is_not(zoo, caplog):
    with runtime.Decoder(zoo.bundle("t5"), "cpu", defaults={"split": "sentences", "max_new_tokens": 1}) as decoder:
        decoder.generate("These are the things that we still need:\napples\npears")
        assert "wrapped" not in caplog.text
        decoder.generate("The committee has decided that the new\nbridge will be built next year.")
        assert "wrapped" in caplog.text


@pytest.mark.hub
def test_t5_small_loses_sentences_unless_they_are_split(t5_small):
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
        assert decoder.generate(" ".join(parts)).text == " ".join(one_by_one)
        whole = decoder.generate(" ".join(parts[5:] + parts[:5]), split="none")
        assert whole.finish_reason == "eos" and len(whole.text) < len(" ".join(one_by_one)) / 2


@pytest.mark.hub
def test_a_doubtful_boundary_is_cut_only_if_the_translation_lacks_one_side(t5_small):
    lost, kept = "your order has shipped. thank you.", "The box weighs 5 kg incl. packaging."
    with runtime.Decoder(t5_small, "cpu") as decoder:
        assert "ank" not in decoder.generate(lost, split="none").text
        stream = decoder.stream(lost)
        assert "".join(stream) == stream.result.text and "ank" in stream.result.text
        assert "Passwort" in decoder.generate("Our office is at 12 Main St. Keep your password safe.").text
        assert " ...Halten Sie" in decoder.generate("Change it every month. ...Keep your password safe.").text
        assert decoder.generate(kept).token_ids == decoder.generate(kept, split="none").token_ids


@pytest.mark.parametrize("reason", ["length", "eos"])
def test_a_long_sentence_that_ends_early_is_decoded_again_by_clauses(zoo, monkeypatch, reason):
    """A scripted model, which copies at most 150 tokens of its source."""
    decoder = zoo.decoder("t5")
    text = ", ".join(["the rain is near"] * 20) + "."

    def copy_source(search, rows, verdicts):
        (hypothesis,) = search.hypotheses
        ids = list(hypothesis.source.inputs[hypothesis.source.copy_start :])
        search.outputs = [Output(ids[:150], reason if len(ids) > 150 else "eos", None)]
        return ()

    monkeypatch.setattr(GreedySearch, "accept", copy_source)
    assert decoder.generate(text, prefix=TRANSLATE, max_new_tokens=150, split="none").text != text
    result = decoder.generate(text, prefix=TRANSLATE, max_new_tokens=150)
    assert (result.text, result.finish_reason) == (text, "eos")
