"""Turn what the caller gave into a source for the encoder, or say what is wrong with it."""

from collections.abc import Sequence
from numbers import Integral
from typing import NamedTuple

import numpy as np

from specdec.engines.bundle.manifest import Manifest
from specdec.engines.errors import InputError
from specdec.engines.verifier.slots import Source
from specdec.runtime.options import Options
from specdec.runtime.text.languages import source_marks
from specdec.runtime.text.tokenizer import Tokenizer

TextOrIds = str | Sequence[int]

# No text averages this many characters a token. Beyond it nothing is tokenized, which for 100 MB would take minutes.
_CHARACTERS_A_TOKEN = 64
_FEWEST_CHARACTERS = 4096


class _Tokens(NamedTuple):
    ids: list[int]
    leading: int  # how many come before the text itself: special tokens, a language code and the prefix
    trailing: int  # and after it. These survive truncation
    truncated: bool = False


def read_source(
    manifest: Manifest, tokenizer: Tokenizer | None, given: TextOrIds, options: Options
) -> tuple[Source, bool]:
    """The source, and whether it was cut."""
    limit = manifest.limits.source_length
    if isinstance(given, str):
        ids, leading, trailing, truncated = _from_text(manifest, tokenizer, given, options)
    else:
        ids, leading, trailing, truncated = _from_ids(manifest, tokenizer, given, options)
    if not ids:
        raise InputError("The source has no tokens. Give some text, or at least the end token.")
    if len(ids) > limit:
        if not options.truncate:
            raise _too_long(f"{len(ids)} tokens,", limit)
        kept_at_end = min(trailing, limit)
        ids = ids[: limit - kept_at_end] + ids[len(ids) - kept_at_end :]
        truncated = True
    _check_ids("The source", ids, manifest.model.source_vocab_size or manifest.model.vocab_size)
    return Source.of_tokens(ids, copy_start=leading), truncated


def _from_text(manifest: Manifest, tokenizer: Tokenizer | None, given: str, options: Options) -> _Tokens:
    limit = manifest.limits.source_length
    most = _most_characters(limit)
    characters = len(options.prefix) + len(given)
    if characters > most and not options.truncate:
        raise _too_long(f"{characters:,} characters, far", limit)
    before, after = source_marks(manifest.languages, options.source_lang, options.target_lang)
    tokenizer = _required(tokenizer)
    text = (options.prefix + given[:most])[:most]
    leading = len(before) + tokenizer.leading
    if options.prefix:
        leading += tokenizer.prefix_length(options.prefix[:most])
    ids = [*before, *tokenizer.encode(text), *after]
    return _Tokens(ids, leading, tokenizer.trailing + len(after), truncated=characters > most)


def _from_ids(manifest: Manifest, tokenizer: Tokenizer | None, given: Sequence[int], options: Options) -> _Tokens:
    """Ids are taken as they are, and assumed to have the special tokens that text would get."""
    leading, trailing = (tokenizer.leading, tokenizer.trailing) if tokenizer else (0, 1)
    code_goes = manifest.languages.source if manifest.languages else None
    if code_goes == "before":
        leading += 1
    elif code_goes == "after":
        trailing += 1
    return _Tokens(_as_ids(given, manifest.limits.source_length, trailing, options.truncate), leading, trailing)


def read_target_prefix(manifest: Manifest, tokenizer: Tokenizer | None, options: Options) -> Sequence[int]:
    prefix = options.target_prefix
    limit = manifest.limits.target_length
    if not prefix:
        return ()
    if len(prefix) > _most_characters(limit):
        raise InputError(f"target_prefix is far over this bundle's limit of {limit} new tokens. Shorten it.")
    ids = _required(tokenizer).encode_target(prefix) if isinstance(prefix, str) else prefix
    _check_ids("target_prefix", ids, manifest.model.vocab_size)
    return ids


def _most_characters(tokens: int) -> int:
    return max(_CHARACTERS_A_TOKEN * tokens, _FEWEST_CHARACTERS)


def _required(tokenizer: Tokenizer | None) -> Tokenizer:
    if tokenizer is None:
        raise InputError("This bundle has no tokenizer. Pass token ids, or export it again with --tokenizer NAME.")
    return tokenizer


def _too_long(size: str, limit: int) -> InputError:
    return InputError(
        f"The source has {size} over this bundle's limit of {limit} tokens. Shorten it, or let it be cut with "
        "truncate=True (--truncate)."
    )


def _check_ids(what: str, ids: Sequence[int], vocab_size: int) -> None:
    if ids and (min(ids) < 0 or max(ids) >= vocab_size):
        bad = min(ids) if min(ids) < 0 else max(ids)
        raise InputError(f"{what} holds token id {bad}, and this model knows only 0 to {vocab_size - 1}. Remove it.")


def _as_ids(source: object, limit: int, trailing: int, truncate: bool) -> list[int]:
    """The ids, less those of a long source that cutting it would drop unread."""
    if isinstance(source, list | tuple) or (isinstance(source, np.ndarray) and source.ndim == 1):
        long = len(source) > limit + trailing + 1
        if long and not truncate and isinstance(source[0], Integral):
            raise _too_long(f"{len(source)} tokens,", limit)
        items = [*source[: limit + 1], *source[len(source) - trailing :]] if long else source
        if all(isinstance(item, Integral) and not isinstance(item, bool) for item in items):
            return [int(item) for item in items]
    raise InputError(
        f"A source is a str or a list of token ids, not this {type(source).__name__}. "
        "For several sources, use generate_batch."
    )
