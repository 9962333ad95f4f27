"""Turn an output that the caller gave, or its start, into token ids."""

from collections.abc import Sequence

from specdec.engines.bundle.manifest import Manifest
from specdec.engines.errors import InputError
from specdec.runtime.options import Options, token_ids
from specdec.runtime.text.sources import TextOrIds, check_ids, most_characters, required
from specdec.runtime.text.tokenized import read_ids
from specdec.runtime.text.tokenizer import Tokenizer

_IGNORED_LABEL = -100  # what transformers pads labels with


def read_target_prefix(manifest: Manifest, tokenizer: Tokenizer | None, options: Options) -> Sequence[int]:
    prefix = options.target_prefix
    if not prefix:
        return ()
    ids = required(tokenizer).encode_target(prefix) if isinstance(prefix, str) else prefix
    check_ids("target_prefix", ids, manifest.model.vocab_size)
    return ids


def read_target(manifest: Manifest, tokenizer: Tokenizer | None, given: TextOrIds, options: Options) -> list[int]:
    """The ids of a whole output. A text gets the special tokens that transformers' labels have."""
    limit = manifest.limits.target_length
    if not isinstance(given, str):
        ids = _from_ids(manifest, given, options)
    elif len(given) > most_characters(limit):
        raise _too_long(f"{len(given):,} characters, far", limit)
    else:
        ids = _from_text(manifest, required(tokenizer), given, options)
    if len(ids) > limit:
        raise _too_long(f"{len(ids)} tokens,", limit)
    if not ids:
        raise InputError("The target has no tokens. Give a text, or its token ids.")
    check_ids("The target", ids, manifest.model.vocab_size)
    return ids


def _from_text(manifest: Manifest, tokenizer: Tokenizer, text: str, options: Options) -> list[int]:
    assert manifest.tokenizer is not None
    opening = token_ids(options.forced_bos_token_id) or manifest.tokenizer.before
    end = manifest.tokenizer.after or token_ids(options.eos_token_id)[:1]
    return [*opening, *tokenizer.encode_target(text), *end]


def _from_ids(manifest: Manifest, given: TextOrIds, options: Options) -> list[int]:
    """Padding is dropped after the end token. Anywhere else it may be a token that the model wrote."""
    ids, masked = read_ids(given, "target")
    while ids and ids[-1] == _IGNORED_LABEL:
        ids.pop()
    if masked:
        return ids
    padding = manifest.model.pad_token
    end = len(ids)
    while end > 0 and ids[end - 1] == padding:
        end -= 1
    end_tokens = token_ids(options.eos_token_id)
    if padding in end_tokens:
        return ids[: end + 1]
    return ids[:end] if end > 0 and ids[end - 1] in end_tokens else ids


def _too_long(size: str, limit: int) -> InputError:
    return InputError(
        f"The target has {size} over this bundle's limit of {limit} tokens. "
        "Shorten it, or export again with a larger --max-target-length."
    )
