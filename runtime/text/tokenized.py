"""Token ids in whatever form a tokenizer returned them: lists, tensors of any library, or a mapping with a mask."""

import operator
from collections.abc import Iterable, Mapping
from itertools import compress, groupby
from typing import Any, NamedTuple

from specdec.engines.errors import InputError

Sources = Iterable[Any] | Mapping[str, Any]  # texts, rows of ids, or a tokenizer's output for a batch


class GivenIds(NamedTuple):
    ids: list[int]
    masked: bool  # a mask has taken out the padding


def each_source(sources: Sources) -> Iterable[Any]:
    if isinstance(sources, Mapping) and "input_ids" in sources:
        rows = _plain(sources["input_ids"])
        masks = _plain(sources.get("attention_mask"))
        if not isinstance(rows, list | tuple) or (rows and isinstance(rows[0], int)):  # one text was tokenized
            return [sources]
        if masks is None:
            return rows
        if not isinstance(masks, list | tuple) or len(masks) != len(rows):
            raise _bad_mask()
        return [{"input_ids": row, "attention_mask": mask} for row, mask in zip(rows, masks, strict=True)]
    has_options = isinstance(sources, Mapping) and "text" in sources
    if has_options or isinstance(sources, str | bytes) or not isinstance(sources, Iterable):
        raise InputError(f"Expected a list of sources, not a {type(sources).__name__}. For one source, use generate.")
    return sources


def read_ids(source: Any, what: str = "source") -> GivenIds:
    given, mask = source, None
    if isinstance(source, Mapping) and "input_ids" in source:
        given, mask = source["input_ids"], source.get("attention_mask")
    elif hasattr(source, "ids") and hasattr(source, "attention_mask"):  # an Encoding of the tokenizers library
        given, mask = source.ids, source.attention_mask
    row = _row(given)
    try:
        if not isinstance(row, list | tuple) or bool in set(map(type, row)):
            raise TypeError
        ids = list(map(operator.index, row))
    except TypeError:
        raise InputError(
            f"A {what} is a str or a list of token ids, not this {type(source).__name__}. {_fix_for(row)}."
        ) from None
    if mask is None:
        return GivenIds(ids, masked=False)
    visible = _row(mask)
    if not isinstance(visible, list | tuple) or len(visible) != len(ids) or any(each not in (0, 1) for each in visible):
        raise _bad_mask()
    if sum(bool(is_text) for is_text, _ in groupby(visible)) > 1:
        raise InputError("The attention_mask hides tokens inside the source. Only padding at its ends is supported.")
    return GivenIds(list(compress(ids, visible)), masked=True)


def _fix_for(row: Any) -> str:
    if isinstance(row, int):
        return "For one source's ids, use generate"
    if isinstance(row, Mapping):
        return 'One with options of its own is like {"text": "...", "num_beams": 4}'
    if isinstance(row, list | tuple) and row and isinstance(row[0], str):
        return "For several, use generate_batch. In place of CTranslate2's tokens, pass the text itself"
    return "For several, use generate_batch"


def without_padding(ids: list[int], padding: int | None, first: int | None, last: int | None) -> list[int]:
    """`first` and `last` are the special tokens at a source's ends. Some tokenizers pad with one of them."""
    end = len(ids)
    while end > 0 and ids[end - 1] == padding:
        end -= 1
    if padding == last:
        end = min(end + 1, len(ids))
    start = 0
    while start < end - 1 and ids[start] == padding:
        start += 1
    if padding == first:
        start = max(start - 1, 0)
    return ids[start:end]


def _plain(value: Any) -> Any:
    """A tensor as lists."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return value.numpy().tolist() if hasattr(value, "numpy") else value  # TensorFlow's


def _row(value: Any) -> Any:
    """With return_tensors, a tokenizer gives one text as a batch of one."""
    row = _plain(value)
    if isinstance(row, list | tuple) and len(row) == 1 and isinstance(inner := _plain(row[0]), list | tuple):
        return inner
    return row


def _bad_mask() -> InputError:
    return InputError("The attention_mask must hold a 0 or 1 for each of input_ids. Pass it as the tokenizer gave it.")
