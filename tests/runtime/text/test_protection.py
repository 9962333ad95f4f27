"""Placeholders, tags, code, paths, URLs and unknown characters come through a translation unchanged."""

import asyncio
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import tiny

from specdec import runtime
from specdec.runtime.text import spans as spans_module
from specdec.runtime.text.spans import ANY_MARK, Spans
from specdec.runtime.text.stand_ins import STYLES, StandIns
from specdec.runtime.trace import token_texts

OPTIONS = {"prefix": "translate English to German: ", "max_new_tokens": 4, "no_repeat_ngram_size": 1}
NUMBERED = STYLES[2]
SPANS = [
    *("{name}", "{{ user.name }}", "{0:.2f}", "{}", "${total}", "%s", "%1$d", "%(owner)s", "%@", "$HOME", "%PATH%"),
    *("{% if x %}", "{n, plural, one {# file} other {# files}}", "<br/>", '<img src="a.png" alt="A. B > c">', "&amp;"),
    *("`git push. Now`", "<code>a. B</code>", "<!-- Note. Two -->", "C:\\Program Files\\App\\run.exe", "\\\\host\\d"),
    *("/etc/app.d/x.conf", "~/notes", "../up.txt", "src/main.py", "https://example.org/a_(b)?Q=1&r=2#Top"),
    *("www.example.org", "example.org/a/b", "a.B@example.org", "\U000f0001"),
    *("{user name}", "%zu", "%1$tY", "example.com", "notes.txt", "Documents/Reports/2024"),
]
UNKNOWN = ["µm", "±2", "≤", "Österreich", "🙂", "👩‍👩‍👧", "m²", "1½"]


@pytest.fixture
def tokenizer(zoo):
    return zoo.decoder("t5").tokenizer


def found_in(text, tokenizer):
    spans = Spans(text, tokenizer)
    marked, _ = spans.mark_unknown(spans.marked)
    assert spans.restore(marked) == text
    return list(map(spans.restore, ANY_MARK.findall(marked)))


@pytest.mark.parametrize("span", SPANS + UNKNOWN)
def test_a_span_is_found_whole_and_without_the_punctuation_around_it(tokenizer, span):
    for text in (f"See {span} now.", f"See {span}.", f"See ({span}), or not?"):
        assert found_in(text, tokenizer) == [span]


@pytest.mark.parametrize(
    "text",
    [
        "It is 50% sure, or 5%e.",
        "Yes and/or no at 5 km/h on 1/2/2020.",
        "If a < b and c > d.",
        "$5 at AT&T, é.",
        "Say yes/no/maybe.",
        "Set x<y in it. Then check that a>b.",
        "Press ` now. Press ` again.",
        "It rains.it snows.",
    ],
)
def test_ordinary_text_has_no_span(tokenizer, text):
    assert found_in(text, tokenizer) == []


@pytest.mark.parametrize(
    ("text", "style", "source", "output", "expected"),
    [
        ("Hi {a}, see {b}.", NUMBERED, "Hi X1, see X2.", "X2 sieht X1.", "{b} sieht {a}."),
        ("Hi {a}, see {b}.", NUMBERED, "Hi X1, see X2.", "Hallo X1.", None),
        ("Hi {a}.", NUMBERED, "Hi X1.", "X1 und X1.", None),
        ("Hi {a}.", NUMBERED, "Hi X1.", "X1 und X2.", None),
        ("Hi {a}.", NUMBERED, "Hi X1.", "Hallo X12.", None),
        ("Hi %s, see %s.", NUMBERED, "Hi X1, see X2.", "X2 sieht X1.", None),
        ("It is {n}px or %d.", STYLES[0], "It is 731 px or 732.", "Es ist 731 px oder 732.", "Es ist {n}px oder %d."),
        ("A <b>key</b> here.", STYLES[0], "A [ key] here.", "Ein [ Wort] hier.", "Ein <b>Wort</b> hier."),
        ("At <b>-5</b> now.", STYLES[0], "At [ -5] now.", "Bei [-5] jetzt.", "Bei <b>-5</b> jetzt."),
        ("A <b>key</b> here.", NUMBERED, "A X1 key X2 here.", "Ein X1-Wort X2 hier.", "Ein <b>Wort</b> hier."),
        ("A <b>key</b> here.", NUMBERED, "A X1 key X2 here.", "Ein X2 Wort X1 hier.", None),
        ("A <b>key</b> here.", NUMBERED, "A X1 key X2 here.", "Ein X1 X2 Wort hier.", None),
        ("<b>a</b> or <i>b</i>", NUMBERED, "X1 a X2 or X3 b X4", "X3 b X4 o X1 a X2", "<i>b</i> o <b>a</b>"),
        ("<b>a</b> or <i>b</i>", NUMBERED, "X1 a X2 or X3 b X4", "X1 a X3 o X2 b X4", None),
        ("A [link](/a.b) here.", STYLES[0], "A [ link] here.", "Ein [Link] hier.", "Ein [Link](/a.b) hier."),
        ("点<b>存</b>吧", NUMBERED, "点 X1 存 X2 吧", "Click X1 Save X2 now", "Click <b>Save</b> now"),
    ],
)
def test_an_output_is_accepted_only_with_each_stand_in_once_and_in_order(
    tokenizer, text, style, source, output, expected
):
    spans = Spans(text, tokenizer)
    stand_ins = StandIns(spans.marked, spans, style)
    assert (stand_ins.source, stand_ins.restore(output)) == (source, expected)


def test_a_style_is_not_used_for_a_sentence_that_has_its_stand_ins(tokenizer):
    spans = Spans("The X5 of {a} is [new] and <b>red</b> too.", tokenizer)
    assert [StandIns(spans.marked, spans, style).is_usable for style in STYLES] == [False, False, False, True, True]


@given(st.lists(st.sampled_from([*SPANS[:8], *UNKNOWN, "<b>so</b>", "<p>", "rain", "near.", "Go", "\n"]), max_size=9))
def test_a_model_that_copies_nothing_still_keeps_every_span_in_order(zoo, parts):
    decoder, text = zoo.decoder("t5-v1.1"), " ".join(parts)
    stream = decoder.stream(text, **OPTIONS)
    streamed = "".join(stream)
    assert streamed == stream.result.text == decoder.generate(text, **OPTIONS).text
    kept = [each for part in parts for each in part.split("so") if each not in ("rain", "near.", "Go", "\n")]
    assert re.search(".*".join(map(re.escape, kept)), streamed, re.DOTALL)
    assert not stream.result.token_ids or "".join(token_texts(decoder.tokenizer, stream.result)) == streamed


def test_every_way_to_call_gives_the_same_protected_text(zoo):
    decoder, texts = (
        zoo.decoder("t5-v1.1"),
        [f"Go {{n{number}}} now. We stay.\nIt is <b>so</b> near." for number in range(9)],
    )
    expected = [decoder.generate(text, **OPTIONS).text for text in texts]

    async def streamed():
        return "".join([piece async for piece in decoder.astream(texts[0], **OPTIONS)])

    assert asyncio.run(streamed()) == asyncio.run(decoder.agenerate(texts[0], **OPTIONS)).text == expected[0]
    for results in (
        decoder.generate_batch(texts, **OPTIONS),
        decoder.generate_iter(texts, **OPTIONS),
        asyncio.run(decoder.agenerate_batch(texts, **OPTIONS)),
    ):
        assert [result.text for result in results] == expected
    assert decoder.status[:2] == (0, 0)


def test_a_protected_text_that_times_out_fails_alone(zoo):
    decoder, late = zoo.decoder("t5-v1.1"), {"text": "Go {a} now. Stay {b} here.", "timeout": 1e-9}
    failed, done = decoder.generate_batch([late, "Go {a} now."], return_exceptions=True, **OPTIONS)
    assert isinstance(failed, runtime.RequestTimeoutError) and "{a}" in done.text
    with pytest.raises(runtime.RequestTimeoutError):
        list(decoder.stream(late, **OPTIONS))


def test_markup_on_its_own_is_no_sentence(zoo):
    decoder = zoo.decoder("t5-v1.1")
    layout = '<ul class="a. B">\n<li>{}</li><li><i>{}</i> <img src="x"></li>\n</ul>\n    ```\n    run. Now\n    ```\n'
    parts = ["The rain is near", "We stay."]
    result = decoder.generate(layout.format(*parts), **OPTIONS)
    assert result.text == layout.format(*(each.text for each in decoder.generate_batch(parts, **OPTIONS)))
    assert [sentence.source for sentence in result.sentences] == parts
    for gap in ("&nbsp;", "\\n", "&quot; "):
        assert decoder.generate(f"We stay.{gap}We stay.", **OPTIONS).text == gap.join([result.sentences[1].text] * 2)
    assert decoder.generate("<br>{a}", **OPTIONS).text == "<br>{a}"


def test_only_a_translation_is_protected_unless_protect_says_otherwise(zoo):
    decoder, text = zoo.decoder("t5-v1.1"), "Go {a} to Ж."
    for options in (OPTIONS | {"protect": False}, OPTIONS | {"prefix": "summarize: "}):
        source = tiny.make_tokenizer("t5-v1.1")(options["prefix"] + text)["input_ids"]
        expected = tiny.greedy(zoo.model("t5-v1.1"), source, max_new_tokens=4, no_repeat_ngram_size=1)
        assert decoder.generate(text, **options).token_ids == expected
    result = decoder.generate(text, **OPTIONS | {"prefix": "", "protect": True})
    assert "{a}" in result.text and "Ж" in result.text and result.unknown_tokens == 1


def test_too_many_different_spans_are_refused(zoo):
    text = " ".join(f"{{n{number}}}" for number in range(spans_module.MAX_SPANS + 1))
    with pytest.raises(runtime.InputError, match="over 20,000 different"):
        zoo.decoder("t5-v1.1").generate(text, **OPTIONS)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("Hello {name}, your order has shipped.", r"Hallo \{name\}, Ihre Bestellung .*"),
        ("You have %d new messages.", r"Sie haben %d neue Nachrichten\."),
        ('Never share your <a href="/p">password</a> with anyone.', r'.* Ihr <a href="/p">Passwort</a> mit .*'),
        ("Your order has been <b>cancelled</b>.", r"Ihre Bestellung wurde <b>storniert</b>\."),
        ("<i>Where is my ticket?</i> 🎉", r"<i>Wo ist mein Ticket\?</i> 🎉"),
        ("The filter removes particles down to 5 µm.", r"Der Filter entfernt .* 5 µm\."),
        ("The room has 10² seats and 12 m².", r".* 10² .* 12 m²\."),
        ("Run `git push` in C:\\Users\\Public.", r".* Sie `git push` in C:\\Users\\Public.*"),
    ],
)
def test_t5_small_keeps_a_span_inside_its_sentence(t5_small, source, expected):
    with runtime.Decoder(t5_small, "cpu") as decoder:
        result = decoder.generate(source)
        assert re.fullmatch(expected, result.text), result.text
        assert result.token_ids.count(1) == 1  # one end token, so it was not translated in pieces
        assert "".join(token_texts(decoder.tokenizer, result)) == result.text
        beams = decoder.generate(source, num_beams=3, num_return_sequences=3)
        kept = re.findall(r"\{name\}|%d|</?\w|µm|²|`git push`", source)
        assert [all(span in each.text for span in kept) for each in beams.alternatives] == [True, True]


@pytest.mark.hub
def test_stops_and_a_target_prefix_see_the_spans_and_not_their_stand_ins(t5_small):
    text = "Hello {name}, how are you?"
    with runtime.Decoder(t5_small, "cpu") as decoder:
        whole = decoder.generate(text).text
        for split in ("auto", "sentences"):
            assert decoder.generate(text, stop_before=["X", "1"], split=split).text == whole
            before = decoder.generate(text, stop_before="{name}", split=split)
            assert (before.text, before.finish_reason) == ("Hallo ", "stop")
            assert decoder.generate(text, stop_strings="{name}", split=split).text == "Hallo {name}"
        started = decoder.generate(text, target_prefix="Guten Tag {name},").text
        assert started.startswith("Guten Tag {name}, ") and started.count("name") == 1


@pytest.mark.hub
def test_a_bare_name_gets_a_stand_in_only_if_the_model_changes_it(t5_small):
    copied, changed = "She works for Amazon.com.", "Visit example.com for more information."
    with runtime.Decoder(t5_small, "cpu") as decoder:
        assert decoder.generate(copied).token_ids == decoder.generate(copied, protect=False).token_ids
        assert "example.com" not in decoder.generate(changed, protect=False).text
        assert "example.com" in decoder.generate(changed).text
