"""Watch the commands' progress bars."""

import sys

from specdec.cli import arguments


def watch_bars(monkeypatch):
    """Make stderr pass for a terminal, and draw every update. Return a list that gets each position and total."""
    drawn, create = [], arguments._ProgressBar

    class Watched(create):
        def __init__(self, **settings):
            super().__init__(mininterval=0, miniters=0, ncols=100, **settings)

        def display(self, msg=None, *rest, **more):
            if msg is None:
                drawn.append((self.n, self.total))
            return super().display(msg, *rest, **more)

    monkeypatch.setattr(type(sys.stderr), "isatty", lambda stream: stream is sys.stderr)
    monkeypatch.setattr(arguments, "_ProgressBar", Watched)
    return drawn
