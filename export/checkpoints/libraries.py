"""Call transformers and huggingface_hub quietly. Only a real download shows a progress bar."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import progress_bar_states, tqdm


def download_snapshot(model: str, revision: str | None, patterns: list[str]) -> Path:
    """Call `snapshot_download`. It makes its bars even if every file is cached, so ours draw only once bytes arrive."""

    class Bar(tqdm):
        def __init__(self, *arguments: Any, **settings: Any) -> None:
            if settings.get("unit") != "B":  # the bar that counts files
                settings["disable"] = True
            super().__init__(*arguments, **settings)
            bars.callback(self.close)

        def display(self, *arguments: Any, **settings: Any) -> Any:
            return self.n > 0 and super().display(*arguments, **settings)

        def close(self) -> None:
            self.leave = self.n > 0  # or an unused bar would leave a blank line
            super().close()

    with ExitStack() as bars:
        return Path(str(snapshot_download(model, revision=revision, allow_patterns=patterns, tqdm_class=Bar)))


@contextmanager
def quiet_transformers() -> Iterator[Any]:
    """Import transformers, and hide its notices and its own bars. They concern an API that our user does not call."""
    import transformers  # takes seconds, so it waits until the cheap checks have passed

    def show_bars(own: bool) -> None:
        # transformers' switch also flips huggingface_hub's, so that one is put back.
        (transformers.logging.enable_progress_bar if own else transformers.logging.disable_progress_bar)()
        progress_bar_states.clear()
        progress_bar_states.update(hub_bars)

    verbosity = transformers.logging.get_verbosity()
    showed_bars = transformers.logging.is_progress_bar_enabled()
    hub_bars = dict(progress_bar_states)
    with warnings.catch_warnings(action="ignore"):
        transformers.logging.set_verbosity_error()
        show_bars(False)
        try:
            yield transformers
        finally:
            show_bars(showed_bars)
            transformers.logging.set_verbosity(verbosity)


def brief(error: object) -> str:
    """Shorten a library's error message to one line."""
    return " ".join(str(error).split())[:240].rstrip(".")
