"""One Decoder among threads and coroutines: batching, limits, cancelling, failing and closing."""

import asyncio
import gc
import logging
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import tiny
from support.drafting import batch_of, scripted

from specdec import runtime
from specdec.runtime.loop.request import Request
from specdec.runtime.scheduling import batcher

SOURCES = tiny.sources(9)
LONG = {"min_new_tokens": 300, "no_repeat_ngram_size": 2, "draft_length": 0}
WAYS = [
    {},
    {"draft_length": 0},
    {"draft_length": 6, "no_repeat_ngram_size": 2},
    {"beta": 40},
    {"num_beams": 3},
    {"do_sample": True, "seed": 5},
    {"target_prefix": [9, 8], "logprobs": True},
]


def way(n):
    return WAYS[n % len(WAYS)] | {"max_new_tokens": 5 + n % 20}


@pytest.fixture
def single(zoo):
    """One slot, and room for two calls to wait."""
    with runtime.Decoder(zoo.bundle("t5", "int8"), "cpu", max_batch_size=1, max_queue=2) as decoder:
        yield decoder


def test_threads_and_coroutines_with_mixed_options_get_the_serial_results(zoo):
    decoder = zoo.decoder("bart", "int8")

    def work(n):
        return decoder.generate(SOURCES[n % 9], **way(n)).token_ids

    async def together():
        return await asyncio.gather(*(decoder.agenerate(SOURCES[n % 9], **way(n)) for n in range(48)))

    serial, sizes = [work(n) for n in range(48)], []
    decoder.watch_steps(sizes.append)
    with ThreadPoolExecutor(16) as pool:
        threaded = pool.map(work, range(48))
        assert [result.token_ids for result in asyncio.run(together())] == list(threaded) == serial
    decoder.watch_steps(None)
    assert max(sizes) == 6


def test_a_lone_request_runs_on_its_own_thread(single):
    threads = set()
    single.watch_steps(lambda size: threads.add(threading.current_thread()))
    single.generate(SOURCES[0], max_new_tokens=5)
    assert threads == {threading.current_thread()}


def test_a_short_request_waits_neither_for_a_long_one_nor_for_a_whole_batch(zoo, single):
    with zoo.decoder("t5", "int8").stream(SOURCES[0], **LONG) as long:
        next(long)
        zoo.decoder("t5", "int8").generate(SOURCES[1], max_new_tokens=3)
        assert batch_of(zoo.decoder("t5", "int8")).hypotheses[0].position < 50

    steps, many = [], single.generate_iter([SOURCES[0]] * 9, max_new_tokens=3, min_new_tokens=3, draft_length=0)
    single.watch_steps(steps.append)
    single.max_batch_size = 2  # so that it reads eight ahead
    next(many)
    single.generate(SOURCES[1], max_new_tokens=1)
    assert len(steps) <= 7


@given(text=st.text("a é東🙂", min_size=1, max_size=8), length=st.integers(0, 5))
def test_no_piece_holds_a_broken_character(zoo, text, length):
    decoder = zoo.decoder("bart")
    options = {"target_prefix": text, "max_new_tokens": len(decoder.tokenizer.encode_target(text)) + 1}

    async def collect():
        return [piece async for piece in decoder.astream(SOURCES[0], draft_length=length, **options)]

    with scripted(decoder, (SOURCES[0], decoder.tokenizer.encode_target(text))):
        for pieces in (list(decoder.stream(SOURCES[0], draft_length=length, **options)), asyncio.run(collect())):
            assert "".join(pieces) == text and all(pieces)


@pytest.mark.parametrize("how", ["close", "drop", "aclose", "cancel agenerate", "cancel astream"])
def test_a_caller_that_leaves_frees_its_slot(single, how):
    started, left, steps = threading.Event(), threading.Event(), []

    def hold(size):  # so that the request cannot finish before its caller leaves
        steps.append(size)
        if len(steps) == 30:
            started.set()
            left.wait()

    async def consume():
        async for _ in single.astream(SOURCES[0], **LONG):
            pass

    async def leave():
        if how == "aclose":
            async with single.astream(SOURCES[0], **LONG) as pieces:
                return await anext(pieces)
        task = asyncio.create_task(consume() if "astream" in how else single.agenerate(SOURCES[0], **LONG))
        await asyncio.to_thread(started.wait)
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task
        return None

    single.watch_steps(hold)
    if how in ("close", "drop"):
        pieces = single.stream(SOURCES[0], **LONG)
        next(pieces)
        pieces = pieces.close() if how == "close" else None
    else:
        asyncio.run(leave())
    left.set()
    assert single.status.active == 0
    single.generate(SOURCES[1], max_new_tokens=3)
    assert len(steps) < 35


def test_a_timeout_stops_a_running_or_a_waiting_request(single, monkeypatch):
    skipped, clock = [], batcher.monotonic
    monkeypatch.setattr(batcher, "monotonic", lambda: clock() + 1000 * len(skipped))
    single.watch_steps(skipped.append)
    running = single.stream(SOURCES[0], timeout=9500, **LONG)
    with pytest.raises(runtime.RequestTimeoutError, match="2500"):
        single.generate(SOURCES[1], timeout=2500)
    assert single.status.active == 1
    with pytest.raises(TimeoutError):
        list(running)
    assert (len(skipped), single.status.active) == (10, 0)


def test_a_full_queue_refuses_at_once_and_recovers(single):
    accepted = [single.stream(SOURCES[0], max_new_tokens=4) for _ in range(3)]
    for call in (single.generate, single.stream, single.astream, lambda source: single.generate_batch([source])):
        with pytest.raises(runtime.OverloadedError, match="max_queue"):
            call(SOURCES[0])
    accepted.pop().close()
    assert len(single.generate_batch(SOURCES * 3, max_new_tokens=2)) == 27  # one call takes one place
    assert [len(list(stream)) <= 4 and stream.result.stats.steps > 0 for stream in accepted] == [True, True]


@pytest.mark.parametrize("failure", [RuntimeError("the kernel broke"), runtime.DeviceError("the kernel broke")])
def test_a_failing_back_end_fails_every_caller_and_logs_no_text(zoo, monkeypatch, caplog, failure):
    def fail(*arguments):
        raise failure

    def attempt(call):
        with pytest.raises(runtime.DeviceError, match="the kernel broke"):
            call("a private " + "text")

    with runtime.Decoder(zoo.bundle("t5"), "cpu") as decoder, caplog.at_level(logging.DEBUG, "specdec"):
        calls = [decoder.generate, lambda s: list(decoder.stream(s)), lambda s: asyncio.run(decoder.agenerate(s))]
        with monkeypatch.context() as patch, ThreadPoolExecutor(9) as pool:
            patch.setattr(batch_of(decoder).verifier, "verify", fail)
            list(pool.map(attempt, calls * 3))
            list(map(attempt, calls))
            assert not decoder.status.healthy
        assert decoder.generate(SOURCES[0], max_new_tokens=5).token_ids == tiny.greedy(
            zoo.model("t5"), SOURCES[0], max_new_tokens=5
        )
        assert decoder.status.healthy
    assert "the kernel broke" in caplog.text and "private text" not in caplog.text


@pytest.mark.parametrize("inside_a_step", [False, True])
def test_close_finishes_what_was_accepted_and_refuses_the_rest(zoo, single, inside_a_step):
    expected = zoo.decoder("t5", "int8").generate(SOURCES[0], max_new_tokens=20).text
    streams = [single.stream(SOURCES[0], max_new_tokens=20) for _ in range(3)]
    if inside_a_step:  # as a signal handler would
        single.watch_steps(lambda size: single.close())
    else:
        single.close()
    assert ["".join(stream) for stream in streams] == [expected] * 3
    with pytest.raises(runtime.SpecDecError, match="closed"):
        single.generate("a")


def test_a_huge_source_is_never_tokenized_whole(single, monkeypatch):
    seen, encode = [], single.tokenizer.encode
    monkeypatch.setattr(single.tokenizer, "encode", lambda text: seen.append(len(text)) or encode(text))
    huge = "the rain " * 12_000_000
    with pytest.raises(runtime.InputError, match=r"108,000,000 characters.*limit of 350"):
        single.generate(huge)
    with pytest.raises(runtime.InputError, match="1000000 tokens"):
        single.generate([5] * 10**6)
    assert not seen
    assert single.tokenize(huge, truncate=True) == single.tokenize(huge[:9000], truncate=True)
    assert single.tokenize([*range(5, 205)] * 5000 + [1], truncate=True) == [*range(5, 205), *range(5, 154), 1]
    assert max(seen) < 30_000


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
def test_use_after_a_fork_raises_and_leaves_the_parent_sound(single):
    if (child := os.fork()) == 0:
        try:
            single.generate(SOURCES[0])
        except runtime.DeviceError as error:
            os._exit(7 if "fork" in str(error) else 1)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    assert single.generate(SOURCES[0], max_new_tokens=2).token_ids


def test_mixed_bad_and_cancelled_requests_leave_nothing_behind(zoo):
    """benchmarks/soak.py measures resident memory over many more."""

    async def one(decoder, draw):
        options = way(draw.randrange(100)) | draw.choice([{}, {}, {"timeout": 1e-6}, {"beta": 0}])
        with suppress(runtime.SpecDecError, TimeoutError):
            await asyncio.wait_for(decoder.agenerate(draw.choice(SOURCES), **options), draw.choice([0.001, 60]))

    async def many(decoder, draw):
        for _ in range(20):
            await asyncio.gather(*(one(decoder, draw) for _ in range(10)))

    def alive():
        gc.collect()
        return sum(type(each) is Request for each in gc.get_objects())

    before = alive()
    with runtime.Decoder(zoo.bundle("t5", "int8"), "cpu", max_queue=2) as decoder:
        asyncio.run(many(decoder, random.Random(0)))
        decoder.generate(SOURCES[0], max_new_tokens=1)
        assert decoder.status == (0, 0, True)
        assert alive() <= before + 6
