"""Decoders that share their cores."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

from support import tiny
from support.drafting import batch_of

from specdec import runtime
from specdec.runtime.scheduling import cores

SOURCES = tiny.sources(4)
OPTIONS = {"min_new_tokens": 40, "max_new_tokens": 40, "draft_length": 0}


def test_their_passes_never_overlap_and_their_outputs_stay_the_same(zoo, monkeypatch):
    shared, running, overlaps, order = runtime.SharedCores(), set(), [], []
    kinds = "t5-v1.1", "bart"

    def decode(kind):
        with runtime.Decoder(zoo.bundle(kind, "int8"), "cpu", cores=shared) as decoder:
            verify = batch_of(decoder).verifier.verify

            def watched(rows):
                overlaps.extend(running)
                running.add(kind)
                order.append(kind)
                time.sleep(0.002)
                running.remove(kind)
                return verify(rows)

            monkeypatch.setattr(batch_of(decoder).verifier, "verify", watched)
            together.wait()
            return [result.token_ids for result in decoder.generate_batch(SOURCES, **OPTIONS)]

    expected = [
        [each.token_ids for each in zoo.decoder(kind, "int8").generate_batch(SOURCES, **OPTIONS)] for kind in kinds
    ]
    together = threading.Barrier(2)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(decode, kinds)) == expected
    assert not overlaps and set(order) == set(kinds)


def test_the_time_is_shared_equally_however_long_a_step_is(monkeypatch):
    shared, clock, order, together = runtime.SharedCores(), [0.0], [], threading.Barrier(2)
    monkeypatch.setattr(cores, "perf_counter", lambda: clock[0])

    def work(seconds):
        def step():
            order.append(seconds)
            clock[0] += seconds

        with shared.taking_turns(seconds, step) as step_in_turn:
            together.wait()
            for _ in range(40 // seconds):
                step_in_turn()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, (1, 10)))
    for count in range(len(order)):
        assert abs(order[:count].count(1) - 10 * order[:count].count(10)) <= 10
