"""Decode a Ray Data dataset, with a Decoder in each actor."""

from collections.abc import Mapping
from typing import Any

from specdec.runtime import Decoder, InputError
from specdec.runtime.resolve import resolve_options


class Generate:
    """For `map_batches`: adds `output`, `finish_reason` and `error` to rows that have `text`.

    A bad row gets its message in `error`, and does not stop the job. A blank text gives an empty output.
    """

    def __init__(self, bundle: str, device: str = "cpu", threads: int = 1, **options: Any) -> None:
        self._decoder = Decoder(bundle, device, threads)
        self._options = options
        resolve_options(self._decoder.manifest, options)

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        texts = list(batch["text"])
        sources = {}  # by row, those that are to be decoded
        added = {name: [""] * len(texts) for name in ("output", "finish_reason", "error")}
        for row, text in enumerate(texts):
            try:
                if not isinstance(text, str) or text.strip():
                    self._decoder.tokenize(text, **self._options)
                    sources[row] = text
            except InputError as error:
                added["error"][row] = str(error)
        for row, result in zip(sources, self._decoder.generate_batch(sources.values(), **self._options), strict=True):
            added["output"][row] = result.text
            added["finish_reason"][row] = result.finish_reason
        return {**batch, **added}
