"""Turn what the caller gave into a source for the encoder, or say what is wrong with it."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from specdec.engines.bundle.manifest import Manifest
from specdec.engines.errors import InputError
from specdec.engines.verifier.slots import Source
from specdec.runtime.options import Options, token_ids
from specdec.runtime.options.schema import Ids
from specdec.runtime.text.languages import source_marks, translates
from specdec.runtime.text.tokenized import read_ids, without_padding
from specdec.runtime.text.tokenizer import Tokenizer

TextOrIds = str | Ids | Mapping[str, Any]  # the last is what a tokenizer returns, or a "text" with options

# No text averages this many characters a token. Beyond it nothing is tokenized, which for 100 MB would take minutes.
_CHARACTERS_A_TOKEN = 64
_FEWEST_CHARACTERS = 4096

# Spaces, control characters, and marks that have no width.
_BLANK = re.compile(r"[\s\x00-\x1f\x7f-\x9f\xad\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufeff]*+")


class _Tokens(NamedTuple):
    ids: list[int]
    leading: int  # special tokens and a language code before the text; they survive truncation
    trailing: int  # and after it
    prefix_length: int = 0
    truncated: bool = False
    dropped: int = 0  # characters that left no token
    blank: bool = False


class ReadSource(NamedTuple):
    source: Source
    truncated: bool
    unknown_tokens: int
    blank: bool  # nothing of the caller's text is among its tokens


def is_blank(text: str) -> bool:
    return _BLANK.fullmatch(text) is not None


def leading_blanks(text: str) -> int:
    found = _BLANK.match(text)
    assert found is not None
    return found.end()


def starts_with_prefix(source: TextOrIds, prefix: str) -> bool:
    words = prefix.strip().lower()
    return bool(words) and isinstance(source, str) and source[: len(prefix) + 8].lstrip().lower().startswith(words)


def read_source(manifest: Manifest, tokenizer: Tokenizer | None, given: TextOrIds, options: Options) -> ReadSource:
    limit = manifest.limits.source_length
    if isinstance(given, str):
        tokens = _from_text(manifest, tokenizer, given, options)
    else:
        tokens = _from_ids(manifest, tokenizer, given, options)
    if options.truncate:
        tokens = _cut(manifest, tokens)
    if len(tokens.ids) > limit:
        raise _too_long(f"{len(tokens.ids)} tokens,", manifest, options)
    ids = _with_inner_padding_settled(manifest, tokens.ids)
    if not ids:
        raise InputError("The source has no tokens. Give a text, or its token ids.")
    check_ids("The source", ids, manifest.model.source_vocab_size or manifest.model.vocab_size)
    source = Source.of_tokens(ids, copy_start=tokens.leading + tokens.prefix_length)
    unknown = ids.count(tokenizer.unknown) if tokenizer and tokenizer.unknown is not None else 0
    return ReadSource(source, tokens.truncated, unknown + tokens.dropped, tokens.blank)


def _from_text(manifest: Manifest, tokenizer: Tokenizer | None, given: str, options: Options) -> _Tokens:
    most = most_characters(manifest.limits.source_length)
    characters = len(options.prefix) + len(given)
    if characters > most and not options.truncate:
        raise _too_long(f"{characters:,} characters, far", manifest, options)
    before, after = source_marks(manifest.languages, options.source_lang, options.target_lang)
    tokenizer = required(tokenizer)
    if _cuts_the_start(manifest):
        given = given[-most:]
        text = (options.prefix + given)[-most:]
    else:
        given = given[:most]
        text = (options.prefix + given)[:most]
    ids = tokenizer.encode(text)
    visible = set() if given.isascii() else {character for character in set(given) if not is_blank(character)}
    dropped = {character for character in visible if tokenizer.drops(character)}
    return _Tokens(
        [*before, *ids, *after],
        leading=len(before) + tokenizer.leading,
        trailing=tokenizer.trailing + len(after),
        prefix_length=tokenizer.prefix_length(options.prefix[:most]) if options.prefix else 0,
        truncated=characters > most,
        dropped=sum(character in dropped for character in given) if dropped else 0,
        blank=bool(dropped) and dropped == visible,
    )


def _from_ids(manifest: Manifest, tokenizer: Tokenizer | None, given: object, options: Options) -> _Tokens:
    """Ids lose their padding, and are assumed to have the special tokens that text would get."""
    before: list[int | None] = [*manifest.tokenizer.before] if manifest.tokenizer else []
    after: list[int | None] = [*manifest.tokenizer.after] if manifest.tokenizer else []
    if manifest.tokenizer is None:
        after.append(min(token_ids(options.eos_token_id), default=None))
    code_goes = manifest.languages.source if manifest.languages else None
    if code_goes == "before":
        before.insert(0, None)
    elif code_goes == "after":
        after.append(None)
    ids, masked = read_ids(given)
    if not masked:
        first = before[0] if before else None
        last = after[-1] if after else None
        ids = without_padding(ids, manifest.model.pad_token, first, last)
    frame = before + after  # all that a tokenizer makes of an empty text; None stands for a language code
    only_frame = len(ids) == len(frame) and all(each in (token, None) for token, each in zip(ids, frame, strict=True))
    return _Tokens(ids, len(before), len(after), blank=only_frame and tokenizer is not None)


def _with_inner_padding_settled(manifest: Manifest, ids: list[int]) -> list[int]:
    """A text may spell out the padding token, and two families give that no position."""
    family = manifest.model.family
    if family not in ("fairseq", "m2m_100") or (padding := manifest.model.pad_token) not in ids:
        return ids
    if family == "fairseq":  # it hides the token from attention too, which is the same as leaving it out
        return [token for token in ids if token != padding]
    if manifest.misreads_inner_padding:
        raise InputError("The source holds the padding token, which this bundle would misread. Export it again.")
    return ids


def _cuts_the_start(manifest: Manifest) -> bool:
    return manifest.tokenizer is not None and manifest.tokenizer.truncation_side == "left"


def _cut(manifest: Manifest, tokens: _Tokens) -> _Tokens:
    length = manifest.truncation_length
    ids = tokens.ids
    if len(ids) <= length:
        return tokens
    if _cuts_the_start(manifest):
        kept_at_start = min(tokens.leading, length)
        tokens = tokens._replace(prefix_length=0)
    else:
        kept_at_start = max(length - tokens.trailing, 0)
    return tokens._replace(ids=ids[:kept_at_start] + ids[len(ids) - (length - kept_at_start) :], truncated=True)


def most_characters(tokens: int) -> int:
    return max(_CHARACTERS_A_TOKEN * tokens, _FEWEST_CHARACTERS)


def required(tokenizer: Tokenizer | None) -> Tokenizer:
    if tokenizer is None:
        raise InputError("This bundle has no tokenizer. Pass token ids, or export it again with --tokenizer NAME.")
    return tokenizer


def _too_long(size: str, manifest: Manifest, options: Options) -> InputError:
    fix = "Shorten it, or let it be cut with truncate=True (--truncate)."
    if options.split == "none" and translates(manifest, options.prefix):
        fix += ' To translate all of a long text, pass split="sentences" (--split sentences).'
    limit = manifest.limits.source_length
    return InputError(f"The source has {size} over this bundle's limit of {limit} tokens. {fix}")


def check_ids(what: str, ids: Sequence[int], vocab_size: int) -> None:
    if ids and (min(ids) < 0 or max(ids) >= vocab_size):
        bad = min(ids) if min(ids) < 0 else max(ids)
        raise InputError(f"{what} holds token id {bad}, and this model knows only 0 to {vocab_size - 1}. Remove it.")
