"""Decode a Ray Data dataset of texts or recordings, with a Decoder in each actor."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, Generic, TypeVar

import msgspec

from specdec.runtime import Decoder, InputError, Result, SpecDecError, Stats, Transcript
from specdec.runtime.options import resolve_options

R = TypeVar("R", Result, Transcript)


class _Stage(ABC, Generic[R]):
    _default_column: str
    _nothing: R  # fills the columns of a row that failed

    def __init__(
        self, bundle: str, device: str = "cpu", threads: int = 1, *, column: str | None = None, **options: Any
    ) -> None:
        self._decoder = Decoder(bundle, device, threads)
        self._column = column or self._default_column
        self._options = options
        resolve_options(self._decoder.manifest, options)  # so that a bad option fails now

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """Decode a batch of rows, and return its columns with the new ones added."""
        if self._column not in batch:
            raise InputError(f"The rows have no column {self._column}. Set column to one of: {', '.join(batch)}.")
        rows = []
        for outcome in self._decode(batch[self._column]):
            if not isinstance(outcome, SpecDecError):
                rows.append(self._row(outcome, error=""))
            elif self._decoder.status.healthy:
                rows.append(self._row(self._nothing, str(outcome)))
            else:  # the back end keeps failing, so every later row would fail too
                raise outcome
        return {**batch, **{name: [row[name] for row in rows] for name in self._row(self._nothing, "")}}

    def _row(self, result: R, error: str) -> dict[str, Any]:
        is_blank_text = isinstance(result, Result) and not (result.token_ids or result.text)
        finish_reason = "" if error or is_blank_text else result.finish_reason
        return {"output": result.text, "finish_reason": finish_reason, "error": error, **self._details(result)}

    @abstractmethod
    def _decode(self, inputs: Any) -> Iterable[R | SpecDecError]: ...

    @abstractmethod
    def _details(self, result: R) -> dict[str, Any]: ...


class Generate(_Stage[Result]):
    """Decodes the `text` column of a Ray Data dataset. Pass this class to `map_batches`.

    Each row gains the columns `output`, `finish_reason`, `truncated`, `unknown_tokens`, `unknown_output_tokens` and
    `error`. A row that fails gets its message in `error`, and does not stop the job. A blank text gives an empty
    output.

    Args:
        bundle: The bundle's folder, at the same path on every node.
        device: "cpu", "cuda" or any other device that a Decoder takes.
        threads: The number of CPU threads for each actor.
        column: The column to read, in place of `text`.
        options: Request options for every row. `help(specdec.runtime.RequestOptions)` lists them.
    """

    _default_column = "text"
    _nothing = Result("", [], "eos", False, Stats())

    def _decode(self, inputs: Any) -> Iterable[Result | SpecDecError]:
        return self._decoder.generate_iter(inputs, return_exceptions=True, **self._options)

    def _details(self, result: Result) -> dict[str, Any]:
        return {
            "truncated": result.truncated,
            "unknown_tokens": result.unknown_tokens,
            "unknown_output_tokens": result.unknown_output_tokens,
        }


class Transcribe(_Stage[Transcript]):
    """Transcribes the `audio` column of a Ray Data dataset. Pass this class to `map_batches`.

    The column holds files' bytes, paths, or float samples at 16 kHz. Each row gains the columns `output`,
    `finish_reason`, `language`, `duration`, `segments`, `skipped` and `error`. A row that fails gets its message in
    `error`, and does not stop the job. The arguments are those of `Generate`, and
    `help(specdec.runtime.TranscribeOptions)` lists the options.
    """

    _default_column = "audio"
    _nothing = Transcript("", "", 0.0, 0.0, [], Stats())

    def _decode(self, inputs: Any) -> Iterable[Transcript | SpecDecError]:
        # The Decoder would take the column's own array for the samples of one recording.
        return self._decoder.transcribe_batch(iter(inputs), return_exceptions=True, **self._options)

    def _details(self, result: Transcript) -> dict[str, Any]:
        # The lists are JSON text, because Arrow would give a block whose lists are all empty another type.
        return {
            "language": result.language,
            "duration": result.duration,
            "segments": msgspec.json.encode(result.segments).decode(),
            "skipped": msgspec.json.encode(result.skipped).decode(),
        }
