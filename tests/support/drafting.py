"""Drafters whose drafts a test decides, and ways to watch the real ones."""

from contextlib import contextmanager

from specdec.runtime.drafting.contract import Draft
from specdec.runtime.drafting.neural import NeuralDrafter


class Scripted:
    """Drafts from a script for each source, wherever the output stands. With the true output, it is perfect."""

    def __init__(self, scripts):
        self.scripts = {tuple(source): script for source, script in scripts}

    def draft(self, hypotheses, limits):
        drafts = []
        for hypothesis, limit in zip(hypotheses, limits, strict=True):
            tokens = self.scripts[tuple(hypothesis.source.inputs)][hypothesis.position :][: limit.length]
            drafts.append(Draft(tokens, [0.9] * len(tokens)))
        return drafts


def batch_of(decoder):
    return decoder._batch


def request_for(decoder, source, **options):
    return decoder._tasks.builder(options).request(source)


@contextmanager
def scripted(decoder, *scripts):
    planner = batch_of(decoder).planner
    originals = planner.copier, planner.neural
    planner.copier, planner.neural = Scripted(scripts), None
    try:
        yield
    finally:
        planner.copier, planner.neural = originals


def record_guesses(monkeypatch):
    """What the graph drafts for each source and position, before the rules and the copy drafter have their say."""
    seen, guess = {}, NeuralDrafter.guess

    def spy(drafter, hypotheses, limits):
        rows = guess(drafter, hypotheses, limits)
        for hypothesis, guesses in zip(hypotheses, rows, strict=True):
            seen[tuple(hypothesis.source.inputs), hypothesis.position] = list(guesses.tokens)
        return rows

    monkeypatch.setattr(NeuralDrafter, "guess", spy)
    return seen


def poison_inputs(decoder, monkeypatch):
    """Fill a graph's inputs with nonsense whenever it is bound, so that one which the runtime leaves alone shows."""
    backend = batch_of(decoder).verifier.slots.backend
    bind = backend.bind

    def poisoned(graph, axes, first_slot=0):
        call = bind(graph, axes, first_slot)
        for spec in backend.graphs[graph].inputs:
            if spec.role == "host":
                call.host[spec.name].fill(-(10**6))
        return call

    monkeypatch.setattr(backend, "bind", poisoned)


def fix_costs(monkeypatch, planner, seconds):
    """Have every verifier pass seem to take `seconds(width)`, whatever it really takes."""
    monkeypatch.setattr(planner.costs, "seconds", lambda batch, width: seconds(width))
    monkeypatch.setattr(planner.costs, "single_row_seconds", lambda widest: list(map(seconds, range(1, widest + 1))))
