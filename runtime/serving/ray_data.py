"""Decode a Ray Data dataset, with a Decoder in each actor."""

from collections.abc import Mapping
from typing import Any

from specdec.runtime import Decoder, Result, Stats
from specdec.runtime.options import resolve_options

_NOTHING = Result("", [], "eos", False, Stats())


class Generate:
    """Decodes the `text` column of a Ray Data dataset. Pass this class to `map_batches`.

    Each row gains the columns `output`, `finish_reason`, `truncated`, `unknown_tokens`, `unknown_output_tokens` and
    `error`. A row that fails gets its message in `error`, and does not stop the job. A blank text gives an empty
    output.

    Args:
        bundle: The bundle's folder, at the same path on every node.
        device: "cpu", "cuda" or any other device that a Decoder takes.
        threads: The number of CPU threads for each actor.
        options: Request options for every row. `help(specdec.runtime.RequestOptions)` lists them.
    """

    def __init__(self, bundle: str, device: str = "cpu", threads: int = 1, **options: Any) -> None:
        self._decoder = Decoder(bundle, device, threads)
        self._options = options
        resolve_options(self._decoder.manifest, options)  # so that a bad option fails now

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """Decode a batch of rows, and return its columns with the new ones added."""
        rows = []
        for outcome in self._decoder.generate_iter(batch["text"], return_exceptions=True, **self._options):
            if isinstance(outcome, Result):
                rows.append(_columns(outcome, error=""))
            elif self._decoder.status.healthy:
                rows.append(_columns(_NOTHING, str(outcome)))
            else:  # the back end keeps failing, so every later row would fail too
                raise outcome
        return {**batch, **{name: [row[name] for row in rows] for name in _columns(_NOTHING, "")}}


def _columns(result: Result, error: str) -> dict[str, Any]:
    return {
        "output": result.text,
        "finish_reason": result.finish_reason if result.token_ids or result.text else "",
        "error": error,
        "truncated": result.truncated,
        "unknown_tokens": result.unknown_tokens,
        "unknown_output_tokens": result.unknown_output_tokens,
    }
