"""Ctrl-C, forks and pickling."""

import asyncio
import copy
import itertools
import os
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from support.service import eventually

from specdec import runtime

SOURCE = [5, 6, 7, 1]
BRIEF = {"min_new_tokens": 2, "max_new_tokens": 2, "draft_length": 0}
LASTING = {"min_new_tokens": 120, "max_new_tokens": 120, "draft_length": 0, "no_repeat_ngram_size": 2}

CALLS = {
    "generate": lambda decoder: decoder.generate(SOURCE, **BRIEF),
    "generate_iter": lambda decoder: list(decoder.generate_iter([SOURCE] * 2, **BRIEF)),
    "stream": lambda decoder: list(decoder.stream(SOURCE, **BRIEF)),
}


def interrupt(call, point):
    """Python raises a signal's exception as a function starts or a built-in one returns. This picks one of those.

    Returns whether the call came so far.
    """
    points = itertools.count()

    def profile(frame, event, _):
        if event in ("call", "c_return") and next(points) == point:
            raise KeyboardInterrupt

    with suppress(KeyboardInterrupt):
        sys.setprofile(profile)  # which an exception from it undoes
        call()
        sys.setprofile(None)
    return next(points) > point


def interrupt_everywhere(call, afterwards):
    """Returns how many points there were."""
    point = 0
    while interrupt(call, point):
        afterwards()
        point += 1
    return point


@pytest.fixture
def decoder(zoo):
    with runtime.Decoder(zoo.bundle("t5-v1.1", "int8"), "cpu", threads=1) as opened:
        yield opened


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("call", CALLS)
def test_wherever_ctrl_c_lands_the_decoder_goes_on_for_any_thread(decoder, call):
    expected = decoder.generate(SOURCE, **BRIEF).token_ids

    def still_works():
        assert other.submit(decoder.generate, SOURCE, **BRIEF).result(120).token_ids == expected
        assert decoder.status == (0, 0, True)

    with ThreadPoolExecutor(1) as other:
        assert interrupt_everywhere(lambda: CALLS[call](decoder), still_works) > 500


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_wherever_ctrl_c_lands_other_requests_are_unharmed(decoder):
    expected = decoder.generate(SOURCE, **LASTING).token_ids
    streams = []

    def keep_one_running():
        if not decoder.status.active:
            streams.append(decoder.stream(SOURCE, **LASTING))
            next(streams[-1])

    keep_one_running()
    assert interrupt_everywhere(lambda: CALLS["generate"](decoder), keep_one_running) > 200
    for stream in streams:
        list(stream)
        assert stream.result.token_ids == expected


@pytest.mark.skipif(os.name == "nt", reason="no pthread_kill")
def test_a_real_signal_ends_the_main_threads_request_alone(decoder):
    expected = decoder.generate(SOURCE, **LASTING).token_ids
    others, interrupted = [], threading.Event()

    def on_step(size):
        if not others:
            others.append(pool.submit(decoder.generate, SOURCE, **LASTING))
            eventually(lambda: decoder.status.queued)
        elif size == 2 and not interrupted.is_set():
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            interrupted.wait(120)

    decoder.watch_steps(on_step)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with ThreadPoolExecutor(1) as pool:
        try:
            with pytest.raises(KeyboardInterrupt):
                decoder.generate(SOURCE, **LASTING)
        finally:
            signal.signal(signal.SIGINT, previous)
            interrupted.set()
        assert others[0].result().token_ids == expected


def test_an_exit_on_the_background_thread_reaches_its_caller_and_wedges_nothing(decoder):
    async def exit_status():
        try:
            await decoder.agenerate(SOURCE, **BRIEF)
        except SystemExit as stop:
            return stop.code

    decoder.watch_steps(lambda size: sys.exit(7))
    assert asyncio.run(exit_status()) == 7
    decoder.watch_steps(None)
    assert asyncio.run(exit_status()) is None


FORKING = """
import asyncio, gc, os, sys
from specdec import runtime

def opened():
    decoder = runtime.Decoder(sys.argv[1], threads=2, backend=sys.argv[2])
    print(asyncio.run(decoder.agenerate([5, 6, 1], max_new_tokens=4)).token_ids, flush=True)
    return decoder

decoder = opened()
for drops in (True, False):
    if os.fork() == 0:
        if drops:
            decoder.close()
            del decoder
            gc.collect()
        own = opened()
        sys.exit()
    assert os.wait()[1] == 0
print(decoder.generate([5, 6, 1], max_new_tokens=4).token_ids)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
@pytest.mark.parametrize("backend", ["onnxruntime-cpu", "auto"])
def test_a_child_drops_or_keeps_an_inherited_decoder_opens_its_own_and_exits(zoo, backend):
    command = [sys.executable, "-P", "-c", FORKING, zoo.bundle("t5", "int8"), backend]
    first, *others = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.splitlines()
    assert others == [first] * 3


@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.deepcopy])
def test_pickling_says_what_to_do_instead(decoder, duplicate):
    with pytest.raises(runtime.SpecDecError, match="open a Decoder in each process") as raised:
        duplicate(decoder)
    assert isinstance(raised.value, TypeError)
