"""Turn the caller's sources and targets into token ids, or say what is wrong with them.

An input is a text, or ids in any form that a tokenizer returns: a list, a tensor, or a mapping with a mask.
A multilingual model's languages are never assumed, because a wrong language gives fluent but wrong text.
"""

import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import compress, groupby
from typing import Any, NamedTuple

from specdec.engines.bundle.manifest import Languages, Manifest
from specdec.engines.errors import InputError
from specdec.engines.verifier.slots import Source
from specdec.runtime.options import Options, token_ids
from specdec.runtime.options.schema import Ids
from specdec.runtime.text.instructions import translates
from specdec.runtime.text.tokenizer import Tokenizer

TextOrIds = str | Ids | Mapping[str, Any]  # a mapping is a tokenizer's output, or a "text" with options
Sources = Iterable[Any] | Mapping[str, Any]  # texts, rows of ids, or a tokenizer's output for a batch

# No real text averages this many characters per token. More are never tokenized, since 100 MB would take minutes.
_MAX_CHARACTERS_PER_TOKEN = 64
_MIN_CHARACTER_LIMIT = 4096
_IGNORED_LABEL = -100  # transformers pads labels with this

# Spaces, control characters, and marks that have no width.
BLANK = re.compile(r"[\s\x00-\x1f\x7f-\x9f\xad\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufeff]*+")


class _Tokens(NamedTuple):
    ids: list[int]
    leading: int  # the number of special tokens and language codes before the text; truncation keeps them
    trailing: int  # the same, after the text
    prefix_length: int = 0
    truncated: bool = False
    dropped: int = 0  # characters that the tokenizer silently dropped
    blank: bool = False


class ReadSource(NamedTuple):
    source: Source
    truncated: bool
    unknown_tokens: int
    blank: bool  # none of its tokens comes from the caller's text


def is_blank(text: str) -> bool:
    return BLANK.fullmatch(text) is not None


def starts_with_prefix(source: TextOrIds, prefix: str) -> bool:
    words = prefix.strip().lower()
    return bool(words) and isinstance(source, str) and source[: len(prefix) + 8].lstrip().lower().startswith(words)


def each_source(sources: Sources) -> Iterable[Any]:
    """Split a batch into its sources."""
    if isinstance(sources, Mapping) and "input_ids" in sources:
        rows = _to_list(sources["input_ids"])
        masks = _to_list(sources.get("attention_mask"))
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


def read_source(manifest: Manifest, tokenizer: Tokenizer | None, given: TextOrIds, options: Options) -> ReadSource:
    limit = manifest.limits.source_length
    if isinstance(given, str):
        tokens = _source_from_text(manifest, tokenizer, given, options)
    else:
        tokens = _source_from_ids(manifest, tokenizer, given, options)
    if options.truncate:
        tokens = _truncate(manifest, tokens)
    if len(tokens.ids) > limit:
        raise _source_too_long(f"{len(tokens.ids)} tokens,", manifest, options)
    ids = _handle_inner_padding(manifest, tokens.ids)
    if not ids:
        raise InputError("The source has no tokens. Give a text, or its token ids.")
    _check_ids("The source", ids, manifest.model.source_vocab_size or manifest.model.vocab_size)
    source = Source.of_tokens(ids, copy_start=tokens.leading + tokens.prefix_length)
    unknown = ids.count(tokenizer.unknown) if tokenizer and tokenizer.unknown is not None else 0
    return ReadSource(source, tokens.truncated, unknown + tokens.dropped, tokens.blank)


def _source_from_text(manifest: Manifest, tokenizer: Tokenizer | None, given: str, options: Options) -> _Tokens:
    limit = max_characters(manifest.limits.source_length)
    characters = len(options.prefix) + len(given)
    if characters > limit and not options.truncate:
        raise _source_too_long(f"{characters:,} characters, far", manifest, options)
    before, after = source_marks(manifest.languages, options.source_lang, options.target_lang)
    tokenizer = required(tokenizer)
    kept = slice(-limit, None) if _truncates_left(manifest) else slice(limit)
    given = given[kept]
    ids = tokenizer.encode((options.prefix + given)[kept])
    visible = set() if given.isascii() else {character for character in set(given) if not is_blank(character)}
    dropped = {character for character in visible if tokenizer.drops(character)}
    return _Tokens(
        [*before, *ids, *after],
        leading=len(before) + tokenizer.leading,
        trailing=tokenizer.trailing + len(after),
        prefix_length=tokenizer.prefix_length(options.prefix[:limit]) if options.prefix else 0,
        truncated=characters > limit,
        dropped=sum(character in dropped for character in given) if dropped else 0,
        blank=bool(dropped) and dropped == visible,
    )


def _source_from_ids(manifest: Manifest, tokenizer: Tokenizer | None, given: object, options: Options) -> _Tokens:
    """Strip the padding. The ids are assumed to have the special tokens that a text would get."""
    before: list[int | None] = [*manifest.tokenizer.before] if manifest.tokenizer else []
    after: list[int | None] = [*manifest.tokenizer.after] if manifest.tokenizer else []
    if manifest.tokenizer is None:
        after.append(min(token_ids(options.eos_token_id), default=None))
    code_place = manifest.languages.source if manifest.languages else None
    if code_place == "before":
        before.insert(0, None)
    elif code_place == "after":
        after.append(None)
    ids, masked = _read_ids(given)
    if not masked:
        first = before[0] if before else None
        last = after[-1] if after else None
        ids = _strip_padding(ids, manifest.model.pad_token, first, last)
    frame = before + after  # the tokens of an empty text; None stands for a language code
    only_frame = len(ids) == len(frame) and all(each in (token, None) for token, each in zip(ids, frame, strict=True))
    return _Tokens(ids, len(before), len(after), blank=only_frame and tokenizer is not None)


def _handle_inner_padding(manifest: Manifest, ids: list[int]) -> list[int]:
    """A text may contain the padding token, to which fairseq and M2M100 give no position."""
    family = manifest.model.family
    if family not in ("fairseq", "m2m_100") or (padding := manifest.model.pad_token) not in ids:
        return ids
    if family == "fairseq":  # fairseq also masks the token, which is the same as leaving it out
        return [token for token in ids if token != padding]
    if manifest.misreads_inner_padding:
        raise InputError("The source holds the padding token, which this bundle would misread. Export it again.")
    return ids


def _truncates_left(manifest: Manifest) -> bool:
    return manifest.tokenizer is not None and manifest.tokenizer.truncation_side == "left"


def _truncate(manifest: Manifest, tokens: _Tokens) -> _Tokens:
    length = manifest.truncation_length
    ids = tokens.ids
    if len(ids) <= length:
        return tokens
    if _truncates_left(manifest):
        kept_at_start = min(tokens.leading, length)
        tokens = tokens._replace(prefix_length=0)
    else:
        kept_at_start = max(length - tokens.trailing, 0)
    return tokens._replace(ids=ids[:kept_at_start] + ids[len(ids) - (length - kept_at_start) :], truncated=True)


def read_target_prefix(manifest: Manifest, tokenizer: Tokenizer | None, options: Options) -> Sequence[int]:
    prefix = options.target_prefix
    if not prefix:
        return ()
    ids = required(tokenizer).encode_target(prefix) if isinstance(prefix, str) else prefix
    _check_ids("target_prefix", ids, manifest.model.vocab_size, param="target_prefix")
    return ids


def read_target(manifest: Manifest, tokenizer: Tokenizer | None, given: TextOrIds, options: Options) -> list[int]:
    """Get the ids of a whole output. A text gets the special tokens that transformers' labels have."""
    limit = manifest.limits.target_length
    if not isinstance(given, str):
        ids = _target_from_ids(manifest, given, options)
    elif len(given) > max_characters(limit):
        raise _target_too_long(f"{len(given):,} characters, far", limit)
    else:
        ids = required(tokenizer).encode_target(given)
        assert manifest.tokenizer is not None
        opening = token_ids(options.forced_bos_token_id) or manifest.tokenizer.before
        ids = [*opening, *ids, *(manifest.tokenizer.after or token_ids(options.eos_token_id)[:1])]
    if len(ids) > limit:
        raise _target_too_long(f"{len(ids)} tokens,", limit)
    if not ids:
        raise InputError("The target has no tokens. Give a text, or its token ids.")
    _check_ids("The target", ids, manifest.model.vocab_size)
    return ids


def _target_from_ids(manifest: Manifest, given: TextOrIds, options: Options) -> list[int]:
    """Strip padding only after the end token. Anywhere else, the model may really have written that token."""
    ids, masked = _read_ids(given, "target")
    while ids and ids[-1] == _IGNORED_LABEL:
        ids.pop()
    if masked:
        return ids
    padding = manifest.model.pad_token
    end = _unpadded_length(ids, padding)
    end_tokens = token_ids(options.eos_token_id)
    if padding in end_tokens:
        return ids[: end + 1]
    return ids[:end] if end > 0 and ids[end - 1] in end_tokens else ids


def _read_ids(source: Any, what: str = "source") -> tuple[list[int], bool]:
    """Return the ids, and whether an attention mask was there to remove their padding."""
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
            f"A {what} is a str or a list of token ids, not this {type(source).__name__}. {_advice_for(row)}."
        ) from None
    if mask is None:
        return ids, False
    visible = _row(mask)
    if not isinstance(visible, list | tuple) or len(visible) != len(ids) or any(each not in (0, 1) for each in visible):
        raise _bad_mask()
    if sum(bool(is_text) for is_text, _ in groupby(visible)) > 1:
        raise InputError("The attention_mask hides tokens inside the source. Only padding at its ends is supported.")
    return list(compress(ids, visible)), True


def _advice_for(row: Any) -> str:
    if isinstance(row, int):
        return "For one source's ids, use generate"
    if isinstance(row, Mapping):
        return 'A source with its own options looks like {"text": "...", "num_beams": 4}'
    if isinstance(row, list | tuple) and row and isinstance(row[0], str):
        return "For several sources, use generate_batch. In place of CTranslate2's tokens, pass the text itself"
    return "For several sources, use generate_batch"


def _strip_padding(ids: list[int], padding: int | None, first: int | None, last: int | None) -> list[int]:
    """Keep `first` and `last`, the special tokens at a source's ends, even if the tokenizer also pads with them."""
    end = _unpadded_length(ids, padding)
    if padding == last:
        end = min(end + 1, len(ids))
    start = 0
    while start < end - 1 and ids[start] == padding:
        start += 1
    if padding == first:
        start = max(start - 1, 0)
    return ids[start:end]


def _unpadded_length(ids: list[int], padding: int | None) -> int:
    end = len(ids)
    while end > 0 and ids[end - 1] == padding:
        end -= 1
    return end


def _to_list(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    return value.numpy().tolist() if hasattr(value, "numpy") else value  # a TensorFlow tensor


def _row(value: Any) -> Any:
    """Convert one source to a list. With return_tensors, a tokenizer returns one text as a batch of one."""
    row = _to_list(value)
    if isinstance(row, list | tuple) and len(row) == 1 and isinstance(inner := _to_list(row[0]), list | tuple):
        return inner
    return row


def _bad_mask() -> InputError:
    return InputError("The attention_mask must hold a 0 or 1 for each of input_ids. Pass it as the tokenizer gave it.")


def source_marks(languages: Languages | None, source: str | None, target: str | None) -> tuple[list[int], list[int]]:
    """Get the language codes that go before and after a tokenized text."""
    if languages is None:
        return [], []
    if languages.source is None:
        return ([], []) if target is None else ([languages.codes[target]], [])
    if source is None:
        raise _missing_language(languages, "source_lang")
    return ([languages.codes[source]], []) if languages.source == "before" else ([], [languages.codes[source]])


def start_token(manifest: Manifest, options: Options) -> int:
    """Get the decoder's start token. Raise InputError if a multilingual model would not know its target language."""
    languages = manifest.languages
    given: int | None = options.decoder_start_token_id
    start = manifest.model.start_token if given is None else given
    if languages is None or languages.target == "before source":
        return start
    if languages.target == "start token" and given is not None:
        return given
    if options.forced_bos_token_id is None and start not in languages.codes.values():
        raise _missing_language(languages, "target_lang")
    return start


def any_languages(manifest: Manifest) -> dict[str, str]:
    """Get language options that the bundle accepts, for checks in which the languages do not matter."""
    if manifest.languages is None or manifest.languages.source is None:
        return {}
    return {name: manifest.generation.get(name, english(manifest.languages)) for name in ("source_lang", "target_lang")}


def english(languages: Languages) -> str:
    """Get the model's code for English, or any code if it has none."""
    return min(languages.codes, key=lambda code: not code.startswith("en"))


def _missing_language(languages: Languages, option: str) -> InputError:
    return InputError(
        f"This model is multilingual, and needs {option} (--{option.replace('_', '-')}): a code such as "
        f"{next(iter(languages.codes))}. Give it with the request, or at export as the default.",
        option,
        "missing_required_parameter",
    )


def max_characters(tokens: int) -> int:
    return max(_MAX_CHARACTERS_PER_TOKEN * tokens, _MIN_CHARACTER_LIMIT)


def required(tokenizer: Tokenizer | None) -> Tokenizer:
    if tokenizer is None:
        raise InputError("This bundle has no tokenizer. Pass token ids, or export it again with --tokenizer NAME.")
    return tokenizer


def _source_too_long(size: str, manifest: Manifest, options: Options) -> InputError:
    fix = "Shorten it, or let it be cut with truncate=True (--truncate)."
    if options.split == "none" and translates(manifest, options):
        fix += ' To translate all of a long text, pass split="auto" (--split auto).'
    limit = manifest.limits.source_length
    message = f"The source has {size} over this bundle's limit of {limit} tokens. {fix}"
    return InputError(message, code="context_length_exceeded")


def _target_too_long(size: str, limit: int) -> InputError:
    return InputError(
        f"The target has {size} over this bundle's limit of {limit} tokens. "
        "Shorten it, or export again with a larger --max-target-length."
    )


def _check_ids(what: str, ids: Sequence[int], vocab_size: int, param: str | None = None) -> None:
    if ids and (min(ids) < 0 or max(ids) >= vocab_size):
        bad = min(ids) if min(ids) < 0 else max(ids)
        raise InputError(
            f"{what} holds token id {bad}, and this model knows only 0 to {vocab_size - 1}. Remove it.", param
        )
