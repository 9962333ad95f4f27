"""A call holds requests only for the work in progress, and a timeout does not count the work of others."""

import asyncio
import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import tiny
from support.drafting import batch_of

from specdec import runtime
from specdec.runtime import calls
from specdec.runtime.loop.request import Request
from specdec.runtime.scheduling import batcher

SLOTS = 3
SHORT = {"split": "sentences", "max_new_tokens": 2, "draft_length": 0}
LINES = [f"the rain {'near ' * (number % 7)}" + "{name}" * (number % 5 == 0) for number in range(150)]


@pytest.fixture
def decoder(zoo):
    with runtime.Decoder(zoo.bundle("t5-v1.1", "int8"), "cpu", max_batch_size=SLOTS) as opened:
        yield opened


@pytest.fixture
def alive(monkeypatch):
    """A witness for each request that is still in memory. A request itself can have no weak reference."""
    witnesses, restart = weakref.WeakSet(), Request.restart

    class Witness:
        pass

    def watched(request):
        restart(request)
        request.stats.witness = witness = Witness()
        witnesses.add(witness)

    monkeypatch.setattr(Request, "restart", watched)
    return witnesses


def consume(stream):
    return "".join(stream), stream.result.text


async def consume_async(decoder, text, options):
    async with decoder.astream(text, **options) as stream:
        return "".join([piece async for piece in stream]), stream.result.text


WAYS = {
    "astream": lambda decoder, text, **options: asyncio.run(consume_async(decoder, text, options)),
    "agenerate_batch": lambda decoder, text, **options: [
        each.text for each in asyncio.run(decoder.agenerate_batch([text] * 3, **options))
    ],
    "generate": lambda decoder, text, **options: [decoder.generate(text, **options).text],
    "agenerate": lambda decoder, text, **options: [asyncio.run(decoder.agenerate(text, **options)).text],
    "stream": lambda decoder, text, **options: consume(decoder.stream(text, **options)),
    "batch": lambda decoder, text, **options: [each.text for each in decoder.generate_batch([text] * 3, **options)],
    "iterator": lambda decoder, text, **options: [each.text for each in decoder.generate_iter([text] * 3, **options)],
}


@pytest.mark.parametrize("way", WAYS)
def test_a_long_text_makes_its_requests_as_they_are_needed_and_keeps_the_batch_full(decoder, alive, way):
    options = SHORT | {"protect": True}
    expected = "\n".join(decoder.generate(line, **options).text for line in LINES)
    counts, sizes = [], []
    decoder.watch_steps(lambda size: (counts.append(len(alive)), sizes.append(size)))
    assert set(WAYS[way](decoder, "\n".join(LINES), **options)) == {expected}
    assert max(counts) < len(LINES) / 2
    if not way.startswith("a"):  # a coroutine refills the queue while the steps go on, and a tiny model's may outrun it
        assert sum(sizes) / len(sizes) > 0.9 * SLOTS


def test_finished_requests_are_freed_while_an_earlier_call_goes_on(decoder, alive):
    async def beside_a_document():
        document = asyncio.create_task(decoder.agenerate("a\n" * 5000, **SHORT | {"max_new_tokens": 300}))
        while not decoder.status.active:
            await asyncio.sleep(0.01)
        for _ in range(100):
            await decoder.agenerate("the rain", max_new_tokens=1)
        gc.collect()
        assert len(alive) < 50 and not document.done()
        document.cancel()

    asyncio.run(beside_a_document())


def test_a_text_with_too_many_spans_is_refused_before_any_sentence_is_decoded(decoder, monkeypatch):
    monkeypatch.setattr("specdec.runtime.text.spans.MAX_SPANS", 3)
    with pytest.raises(runtime.InputError, match="unknown words"):
        decoder.stream("the rain\n" * 50 + "a Жа Жб Жв Жг", protect=True, **SHORT)


def test_a_closed_decoder_finishes_a_long_text_and_is_freed_after_it(decoder, monkeypatch):
    text = "\n".join(["Ж Ж", *LINES])  # its first sentence needs no request
    options = SHORT | {"protect": True}
    expected = decoder.generate(text, **options).text
    batch, freed = batch_of(decoder), []
    monkeypatch.setattr(batch, "close", lambda close=batch.close: (freed.append(True), close()))
    stream, endless = decoder.stream(text, **options), decoder.generate_iter(iter(lambda: "a", None), max_new_tokens=1)
    next(endless)
    decoder.close()
    assert not freed and "".join(stream) == expected and freed
    with pytest.raises(runtime.SpecDecError, match="closed"):
        list(endless)


@pytest.mark.parametrize("way", ["generate", "agenerate", "batch", "agenerate_batch"])
def test_closing_waits_for_a_long_call_on_another_thread(decoder, way):
    steps, has_begun = [], threading.Event()
    decoder.watch_steps(lambda size: (steps.append(size), has_begun.set()))
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(WAYS[way], decoder, "\n".join(LINES), **SHORT)
        has_begun.wait()
        decoder.close()
        steps_until_closed = len(steps)
        assert call.result()[0].count("\n") == len(LINES) - 1 and len(steps) == steps_until_closed


def test_an_iterators_timeout_counts_only_a_sources_own_share_of_the_decoding(decoder, monkeypatch):
    """On this clock a step takes a second, and reading a source or using a result takes an hour."""
    clock = [time.monotonic()]

    def wait(seconds):
        clock[0] += seconds

    def sources():
        for number, source in enumerate(tiny.sources(30)):
            wait(3600)
            length = 40 if number == 7 else 4
            yield {"text": source, "min_new_tokens": length, "max_new_tokens": length}

    for module, name in ((batcher, "perf_counter"), (batcher, "monotonic"), (calls, "monotonic")):
        monkeypatch.setattr(module, name, lambda: clock[0])
    batch = batch_of(decoder)
    monkeypatch.setattr(batch, "step", lambda step=batch.step: (step(), wait(1)))
    failed = []
    for outcome in decoder.generate_iter(sources(), return_exceptions=True, timeout=4.5, draft_length=0):
        wait(3600)
        failed.append(isinstance(outcome, runtime.RequestTimeoutError))
    assert failed == [number == 7 for number in range(30)]
