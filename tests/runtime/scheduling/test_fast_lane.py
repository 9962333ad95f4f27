"""Short requests step alone beside a slow batch, and no output changes."""

import random

import pytest
from support import toy
from support.drafting import batch_of, request_for

from specdec import runtime
from specdec.runtime.scheduling import batcher

LONG = [*range(5, 205), 1]
SHORT = [5, 6, 1]
RELAXED = {"beta": 200, "draft_length": 4}  # its output is nearly whatever was drafted


def lasting(steps):
    return {"min_new_tokens": steps, "max_new_tokens": steps, "draft_length": 0, "no_repeat_ngram_size": 2}


def seem_to_take(monkeypatch, decoder, seconds):
    """Have every step seem to take `seconds(batch)`. Returns the batch of each, as they come."""
    sizes, verifier = [], batch_of(decoder).verifier
    verify = verifier.verify
    monkeypatch.setattr(verifier, "verify", lambda rows: sizes.append(len(rows)) or verify(rows))
    monkeypatch.setattr(batcher, "perf_counter", lambda: sum(map(seconds, sizes)))
    monkeypatch.setattr(batch_of(decoder).planner.costs, "seconds", lambda batch, width: seconds(batch))
    return sizes


@pytest.mark.parametrize(("whole_step", "is_far_slower"), [(10, True), (4, False)])
def test_a_short_request_steps_alone_only_if_the_batch_is_far_slower(zoo, monkeypatch, whole_step, is_far_slower):
    with runtime.Decoder(zoo.bundle("t5-v1.1", "int8"), "cpu") as decoder:
        alone = [decoder.generate(source, **lasting(steps)).token_ids for source, steps in ((SHORT, 15), (LONG, 40))]
        sizes = seem_to_take(monkeypatch, decoder, lambda batch: 1 if batch == 1 else whole_step)
        streams = [decoder.stream(LONG, **lasting(40)) for _ in range(4)]
        next(streams[-1])
        before = len(sizes)
        assert decoder.generate(SHORT, **lasting(15)).token_ids == alone[0]
        alone_steps = sizes[before : before + 15].count(1)
        if is_far_slower:  # most of its steps are its own, and the others still get some
            assert 10 <= alone_steps < 15
        else:
            assert alone_steps == 0
        for stream in streams:
            list(stream)
            assert stream.result.token_ids == alone[1]


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("design", toy.DESIGNS)
def test_however_requests_join_rest_and_leave_their_outputs_stay_the_same(lab, design, precision):
    draw = random.Random(0)
    with runtime.Decoder(lab.bundle("bart", design, precision), "cpu") as decoder:
        running, started = batch_of(decoder), []
        for _ in range(150):
            length = draw.randint(1, 24)
            options = draw.choice([{"draft_length": 3}, {"draft_length": 0}, {"num_beams": 2}, RELAXED, RELAXED])
            call = draw.choice(toy.UNSEEN), options | {"max_new_tokens": length, "min_new_tokens": length}
            request = request_for(decoder, call[0], **call[1])
            if request.slots_needed <= running.free_slots:
                in_front = request.slots_needed == 1 and draw.random() < 0.5
                (running.join_fast_lane if in_front else running.join)([request])
                started.append((request, call))
            (running.step_fast_lane if running.fast_slots > 0 and draw.random() < 0.5 else running.step)()
        running.run([])
        assert len(started) > 30 and running.fast_slots == 0
        for request, (text, options) in started:
            assert request.search.outputs[0].token_ids == decoder.generate(text, **options).token_ids


def test_an_emulated_gpu_has_no_lane(lab, monkeypatch):
    with runtime.Decoder(lab.bundle("bart", "attached", "fp32"), backend="emulated") as decoder:
        sizes = seem_to_take(monkeypatch, decoder, lambda batch: 1 if batch == 1 else 100)
        batch = decoder.generate_iter(["", *["a b " * 15] * 3], draft_length=1)
        next(batch)
        decoder.generate("a?", **lasting(3))
        assert min(sizes) > 1
