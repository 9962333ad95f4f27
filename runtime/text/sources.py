"""Turn what the caller gave into a request, or say what is wrong with it."""

from collections.abc import Sequence
from numbers import Integral

import numpy as np

from specdec.engines.bundle.manifest import Manifest
from specdec.engines.errors import InputError
from specdec.runtime.loop.request import Request
from specdec.runtime.loop.rules import Rules
from specdec.runtime.options import Options
from specdec.runtime.result import Stats
from specdec.runtime.text.languages import source_marks, start_token
from specdec.runtime.text.tokenizer import Tokenizer

Source = str | Sequence[int]

# No text averages this many characters a token. Beyond it nothing is tokenized, which for 100 MB would take minutes.
_CHARACTERS_A_TOKEN = 64
_FEWEST_CHARACTERS = 4096


def make_request(manifest: Manifest, tokenizer: Tokenizer | None, source: Source, options: Options) -> Request:
    """Token ids are taken as they are: the prefix, language codes and special tokens are added only to text."""
    limit = manifest.limits.source_length
    if isinstance(source, str):
        text, most = options.prefix + source[: _most_characters(limit) + 1], _most_characters(limit)
        if len(text) > most and not options.truncate:
            raise _too_long(f"{len(options.prefix) + len(source):,} characters, far", limit)
        before, after = source_marks(manifest.languages, options.source_lang, options.target_lang)
        tokenizer = _required(tokenizer)
        ids, truncated = [*before, *tokenizer.encode(text[:most]), *after], len(text) > most
        leading, trailing = len(before) + tokenizer.leading, tokenizer.trailing + len(after)
        if options.prefix:
            leading += tokenizer.prefix_length(options.prefix[:most])
    else:
        leading, trailing = (tokenizer.leading, tokenizer.trailing) if tokenizer else (0, 1)
        if manifest.languages is not None:
            leading += manifest.languages.source == "before"
            trailing += manifest.languages.source == "after"
        ids, truncated = _as_ids(source, limit, trailing, options.truncate), False
    if not ids:
        raise InputError("The source has no tokens. Give some text, or at least the end token.")
    if len(ids) > limit:
        if not options.truncate:
            raise _too_long(f"{len(ids)} tokens,", limit)
        ids, truncated = (ids[: max(limit - trailing, 0)] + ids[len(ids) - trailing :])[-limit:], True
    _check_ids("The source", ids, manifest.model.source_vocab_size or manifest.model.vocab_size)

    start = start_token(manifest, options.target_lang, options.forced_bos_token_id)
    rules = Rules(options, manifest.limits.target_length, _target_prefix(manifest, tokenizer, options))
    if rules.prompt_length + (rules.forced_last is not None) > rules.most_tokens:
        raise InputError(f"target_prefix does not fit in {rules.most_tokens} new tokens. Shorten it, or allow more.")
    return Request(ids, options, rules, [start], truncated, leading, Stats(source_tokens=len(ids)))


def _target_prefix(manifest: Manifest, tokenizer: Tokenizer | None, options: Options) -> Sequence[int]:
    prefix, limit = options.target_prefix, manifest.limits.target_length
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
