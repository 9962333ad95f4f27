"""A Ctrl-C at a place that a test chooses."""

import itertools


def interrupt(monkeypatch, owner, method, at):
    """In the call of that number, counted from 0."""
    original, calls = getattr(owner, method), itertools.count()

    def stopping(*arguments, **options):
        if next(calls) == at:
            raise KeyboardInterrupt
        return original(*arguments, **options)

    monkeypatch.setattr(owner, method, stopping)
