"""Who joins the batch when. Everything is counted in steps and encodings, and nothing in seconds."""

import asyncio
from collections import deque
from itertools import groupby

import pytest
from support import tiny
from support.drafting import batch_of

from specdec import runtime
from specdec.runtime.scheduling import batcher

SHORT = [5, 6, 1]
LONG = [*range(5, 205), *range(5, 150), 1]


def lasting(steps):
    return {"min_new_tokens": steps, "max_new_tokens": steps, "draft_length": 0, "no_repeat_ngram_size": 2}


@pytest.fixture
def decoder(zoo):
    """It has six slots."""
    with runtime.Decoder(zoo.bundle("t5-v1.1", "int8"), "cpu") as opened:
        yield opened


@pytest.fixture
def work(decoder, monkeypatch):
    """In order: "step" for each step, and its length for each source that is encoded."""
    done, verifier = [], batch_of(decoder).verifier
    encode = verifier.encode

    def spy(sources, first_slot):
        done.extend(source.encoded_length for source in sources)
        encode(sources, first_slot)

    monkeypatch.setattr(verifier, "encode", spy)
    decoder.watch_steps(lambda size: done.append("step"))
    return done


def most_in_a_row(work, length):
    return max(len(list(run)) for kind, run in groupby(work) if kind == length)


def test_long_sources_are_encoded_one_at_a_time_while_another_request_runs(decoder, work):
    with decoder.stream(SHORT, **lasting(340)) as running:
        next(running)
        decoder.generate_batch([LONG] * 2, max_new_tokens=1)
    assert (work.count(len(LONG)), most_in_a_row(work, len(LONG))) == (2, 1)


def test_a_call_that_is_alone_fills_the_batch_in_a_few_turns_and_then_steps(decoder, work):
    decoder.generate_batch([SHORT] * 6, **lasting(2))
    assert work == [3] * 6 + ["step"] * 2
    decoder.generate_batch([LONG] * 12, **lasting(2))
    assert most_in_a_row(work, len(LONG)) == 4


def test_a_short_source_does_not_wait_for_the_long_ones_before_it(decoder, work):
    long = [decoder.stream(LONG, **lasting(2)) for _ in range(20)]
    decoder.generate(SHORT, **lasting(2))
    assert work.count(len(LONG)) <= 2
    assert all(list(stream) for stream in long)


def test_a_deadline_holds_between_encodings(decoder, work, monkeypatch):
    clock = batcher.monotonic
    monkeypatch.setattr(batcher, "monotonic", lambda: clock() + 1000 * len(work))
    with pytest.raises(runtime.RequestTimeoutError):
        decoder.generate_batch([LONG] * 6, timeout=1500)
    assert work == [len(LONG)] * 2


def test_cancelling_holds_between_encodings(decoder, work, monkeypatch):
    streams = [decoder.stream(LONG, **lasting(5)) for _ in range(6)]
    decoder.watch_steps(lambda size: [stream.close() for stream in streams[1:]])
    list(streams[0])
    assert work == [len(LONG)]


def test_a_batch_in_every_slot_lends_one_and_its_outputs_stay_the_same(zoo, decoder, work):
    sources = tiny.sources(7)
    expected = zoo.decoder("t5-v1.1", "int8").generate_batch(sources[1:], **lasting(60))
    batch = decoder.generate_iter(["", *sources[1:]], **lasting(60))
    next(batch)  # the blank one, so that the others are queued
    decoder.generate(SHORT, **lasting(2))
    assert decoder.status.active >= 5
    decoder.generate(SHORT, **lasting(2))
    decoder.generate(SHORT, **lasting(2))
    assert work.count("step") <= 12
    assert [result.token_ids for result in batch] == [result.token_ids for result in expected]


def test_small_requests_overtake_beams_that_wait(decoder, work):
    with decoder.stream(SHORT, **lasting(300)) as running:
        next(running)
        with decoder.stream(SHORT, num_beams=6):
            before = work.count("step")
            for _ in range(5):
                decoder.generate(SHORT, **lasting(3))
            assert work.count("step") - before < 60 and decoder.status.queued == 1


def test_endless_small_requests_do_not_starve_beams(decoder, work):
    small = deque(decoder.stream(SHORT, **lasting(steps)) for steps in (3, 6, 9))
    beams = decoder.stream(LONG, num_beams=6, max_new_tokens=3)
    while len(LONG) not in work and len(work) < 300:
        small.append(decoder.stream(SHORT, **lasting(9)))
        list(small.popleft())
    assert len(LONG) in work and work[: work.index(len(LONG))].count("step") < 30
    assert list(beams)


def test_a_full_queue_refuses_before_anything_is_tokenized_or_parsed(zoo, monkeypatch):
    with (
        runtime.Decoder(zoo.bundle("t5", "int8"), "cpu", max_batch_size=1, max_queue=0) as decoder,
        decoder.stream("a"),
    ):
        monkeypatch.setattr(decoder.tokenizer, "encode", None)
        for call in (
            decoder.generate_batch,
            lambda *given, **more: asyncio.run(decoder.agenerate_batch(*given, **more)),
        ):
            with pytest.raises(runtime.OverloadedError):
                call(["a"], beta=0)
