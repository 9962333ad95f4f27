"""Drafters whose drafts a test decides."""

from contextlib import contextmanager

from specdec.runtime.drafters.contract import Draft


class Scripted:
    """Drafts from a script for each source, wherever the output stands. With the true output, it is perfect."""

    def __init__(self, scripts):
        self.scripts = {tuple(source): script for source, script in scripts}

    def draft(self, requests, lengths):
        drafts = [self.scripts[tuple(r.source)][r.position :][:n] for r, n in zip(requests, lengths, strict=True)]
        return [Draft(tokens, [0.9] * len(tokens), len(tokens)) for tokens in drafts]


def loop_of(decoder):
    return decoder._scheduler.loop


@contextmanager
def scripted(decoder, *scripts):
    loop = loop_of(decoder)
    original, loop.drafter = loop.drafter, Scripted(scripts)
    try:
        yield
    finally:
        loop.drafter = original
