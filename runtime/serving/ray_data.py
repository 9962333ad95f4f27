"""Decode a Ray Data dataset of texts or recordings, with a Decoder in each actor."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, Generic, TypeVar

import msgspec
import pyarrow as pa  # Ray Data needs it too

from specdec.runtime import Decoder, InputError, Result, SpecDecError, Stats, Transcript
from specdec.runtime.options import resolve_options

R = TypeVar("R", Result, Transcript)


class _Stage(ABC, Generic[R]):
    _default_column: str
    _nothing: R  # fills the columns of a row that failed

    def __init__(
        self,
        bundle: str,
        device: str = "cpu",
        threads: int = 1,
        *,
        column: str | None = None,
        column_prefix: str = "",
        **options: Any,
    ) -> None:
        self._decoder = Decoder(bundle, device, threads)
        self._column = column or self._default_column
        self._column_prefix = column_prefix
        self._options = options
        resolve_options(self._decoder.manifest, options)  # so that a bad option fails now

    def __call__(self, batch: Any) -> Any:
        """Decode a batch of rows, and return it with the new columns added. It is an Arrow table, or NumPy arrays."""
        is_arrow = isinstance(batch, pa.Table)
        names = batch.column_names if is_arrow else list(batch)
        if self._column not in names:
            raise InputError(f"The rows have no column {self._column}. Set column to one of: {', '.join(names)}.")
        empty_row = self._row(self._nothing, "")
        added = {self._column_prefix + field: field for field in empty_row}
        if taken := [name for name in added if name in names]:
            raise InputError(
                f"The rows already have these columns, which would be overwritten: {', '.join(taken)}. "
                'Give the new columns other names, as with column_prefix="new_".'
            )
        rows = self._rows(_from_arrow(batch[self._column]) if is_arrow else batch[self._column])
        columns = {name: [row[field] for row in rows] for name, field in added.items()}
        if not is_arrow:
            return {**batch, **columns}
        for name, field in added.items():
            batch = batch.append_column(name, pa.array(columns[name], pa.scalar(empty_row[field]).type))
        return batch

    def _rows(self, inputs: Any) -> list[dict[str, Any]]:
        rows = []
        for outcome in self._decode(inputs):
            if not isinstance(outcome, SpecDecError):
                rows.append(self._row(outcome, error=""))
            elif self._decoder.status.healthy:
                rows.append(self._row(self._nothing, str(outcome)))
            else:  # the back end keeps failing, so every later row would fail too
                raise outcome
        return rows

    def _row(self, result: R, error: str) -> dict[str, Any]:
        is_blank_text = isinstance(result, Result) and not (result.token_ids or result.text)
        finish_reason = "" if error or is_blank_text else result.finish_reason
        return {"output": result.text, "finish_reason": finish_reason, "error": error, **self._details(result)}

    @abstractmethod
    def _decode(self, inputs: Any) -> Iterable[R | SpecDecError]: ...

    @abstractmethod
    def _details(self, result: R) -> dict[str, Any]: ...


def _from_arrow(column: Any) -> list[Any]:
    """Convert each row by itself, since a null in one row's list would turn every row's token ids into floats."""
    if pa.types.is_dictionary(column.type):  # or a null would become one of the dictionary's values
        column = column.cast(column.type.value_type)
    return [column.slice(row, 1).to_numpy()[0] for row in range(len(column))]


class Generate(_Stage[Result]):
    """Decodes the `text` column of a Ray Data dataset. Pass this class to `map_batches`.

    Each row gains the columns `output`, `finish_reason`, `truncated`, `unknown_tokens`, `unknown_output_tokens` and
    `error`. A row that fails gets its message in `error`, and does not stop the job. A blank text gives an empty
    output. With `batch_format="pyarrow"`, the other columns keep their exact types.

    Args:
        bundle: The bundle's folder, at the same path on every node.
        device: "cpu", "cuda" or any other device that a Decoder takes.
        threads: The number of CPU threads for each actor.
        column: The column to read, in place of `text`.
        column_prefix: Text to put before each new column's name. A column is never overwritten.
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
