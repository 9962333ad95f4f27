"""Convert text to token ids and back, exactly as the model's own tokenizer does."""

import copy
import unicodedata
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Protocol

import tokenizers

from specdec.engines.bundle import Bundle
from specdec.engines.bundle.manifest import TokenizerInfo
from specdec.engines.errors import BundleError, InputError, SpecDecError

# transformers' clean_up_tokenization_spaces: in this order, each of these patterns loses its spaces.
_CLEAN_UP_PATTERNS = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
# The characters and the length that a pattern can have before its last character arrives.
_PARTIAL_CHARACTERS = frozenset(" 'nvr")
_MAX_PARTIAL_LENGTH = 4

_LONG_TEXT = 4096  # characters
# Tokenizers normalize such characters to plain ones, which changes the meaning: 10² becomes 102.
_MEANINGFUL_FORMS = ("<super>", "<sub>", "<fraction>", "<circle>")


class _Scheme(Protocol):
    def encode(self, text: str, target: bool) -> list[int]:
        """Tokenize without adding special tokens."""

    def decode(self, ids: Sequence[int], finished: bool, special_tokens: bool) -> str: ...

    def decode_marking(self, ids: Sequence[int], finished: bool, unknown: int) -> str:
        """Decode without special tokens, but with U+FFFD for each `unknown` token."""

    def id_of(self, piece: str) -> int | None: ...


class _HuggingFace:
    def __init__(self, file: Path, info: TokenizerInfo) -> None:
        self._inner = tokenizers.Tokenizer.from_str(file.read_text(encoding="utf-8"))
        self._inner.no_truncation()
        self._inner.no_padding()
        self._inner.encode_special_tokens = info.split_special_tokens

    def encode(self, text: str, target: bool) -> list[int]:
        if len(text) > _LONG_TEXT:  # the batch method releases the GIL, but is slower to start
            return list(self._inner.encode_batch_fast([text], add_special_tokens=False)[0].ids)
        return list(self._inner.encode(text, add_special_tokens=False).ids)

    def decode(self, ids: Sequence[int], finished: bool, special_tokens: bool) -> str:
        return str(self._inner.decode(list(ids), skip_special_tokens=not special_tokens))

    def decode_marking(self, ids: Sequence[int], finished: bool, unknown: int) -> str:
        spelled = (
            "\ufffd" if token == unknown else self._inner.id_to_token(token)
            for token in ids
            if token == unknown or token not in self._special
        )
        pieces = list(filter(None, spelled))
        return " ".join(pieces) if self._inner.decoder is None else str(self._inner.decoder.decode(pieces))

    @cached_property
    def _special(self) -> set[int]:
        return {token for token, added in self._inner.get_added_tokens_decoder().items() if added.special}

    def id_of(self, piece: str) -> int | None:
        token: int | None = self._inner.token_to_id(piece)
        return token


class Tokenizer:
    """A bundle's tokenizer. It wraps either the tokenizers library or a scheme from subwords.py."""

    def __init__(self, info: TokenizerInfo, path: Callable[[str], Path]) -> None:
        """`path` finds a file of the bundle by its name."""
        if info.scheme == "tokenizers":
            scheme: _Scheme = _HuggingFace(path(info.file), info)
        else:
            from specdec.runtime.text.subwords import Subwords  # other tokenizers need not load SentencePiece

            scheme = Subwords(info, path)
        self._info = info
        self._scheme = scheme
        self._special_tokens = False
        self._marked: int | None = None  # the token that `decode` shows as U+FFFD
        self.leading = len(info.before)  # the numbers of special tokens before and after a source
        self.trailing = len(info.after)
        self.unknown = self.first_known("<unk>", "[UNK]") if info.unknown is None else info.unknown
        self._unknown_output = None if self.unknown in info.after else self.unknown  # GPT-2's is also its end token
        self.prefix_length = lru_cache(maxsize=16)(lambda prefix: len(scheme.encode(prefix.rstrip(), target=False)))
        nothing = [scheme.encode(blank, target=False) for blank in ("", " ")]
        # Whether a character gives no token at all, not even the unknown token.
        self.drops = lru_cache(maxsize=1 << 14)(
            lambda character: scheme.encode(checked_text(character), False) in nothing
        )
        # Whether the model would not get to see a character, or a cluster of them such as a letter with its accent.
        self.lacks = lru_cache(maxsize=1 << 14)(partial(_lacks, scheme, self.unknown, nothing))

    @classmethod
    def of(cls, bundle: Bundle) -> "Tokenizer | None":
        info = bundle.manifest.tokenizer
        try:
            return None if info is None else cls(info, bundle.checked)
        except SpecDecError:
            raise
        except Exception as error:  # the libraries raise plain Exception
            fix = 'pip install --upgrade "tokenizers<1"'
            raise BundleError(f"Cannot load the tokenizer of {bundle.path}: {error}. Run: {fix}") from error

    @cached_property
    def with_special_tokens(self) -> "Tokenizer":
        """A copy that keeps special tokens when it decodes."""
        other = copy.copy(self)
        other._special_tokens = True
        return other

    @cached_property
    def marking_unknown(self) -> "Tokenizer":
        """A copy that shows the unknown token as U+FFFD when it decodes. transformers leaves that token out."""
        other = copy.copy(self)
        other._marked = self._unknown_output
        return other

    def count_unknown_output(self, ids: list[int]) -> int:
        return 0 if self._unknown_output is None else ids.count(self._unknown_output)

    def first_known(self, *pieces: str) -> int | None:
        """Get the id of the first of `pieces` that is in the source vocabulary."""
        return next((token for piece in pieces if (token := self._scheme.id_of(piece)) is not None), None)

    def encode(self, text: str) -> list[int]:
        info = self._info
        ids = self._scheme.encode(checked_text(text), target=False)
        ended = info.scheme == "bytes" and tuple(ids[-1:]) == info.after  # ByT5 never repeats its end token
        return [*info.before, *ids, *(() if ended else info.after)]

    def encode_target(self, text: str) -> list[int]:
        """Tokenize output text, without special tokens."""
        return self._scheme.encode(checked_text(text), target=True)

    def decode(self, ids: Sequence[int], finished: bool = True) -> str:
        if self._marked is not None and self._marked in ids:
            text = self._scheme.decode_marking(ids, finished, self._marked)
        else:
            text = self._scheme.decode(ids, finished, self._special_tokens)
        if self._info.clean_up_spaces:
            for spaced in _CLEAN_UP_PATTERNS:
                text = text.replace(spaced, spaced.strip())
        return text

    def spelling(self, ids: Sequence[int]) -> str:
        """Decode with the special tokens, and without cleaning up spaces."""
        return self._scheme.decode(ids, finished=True, special_tokens=True)

    def texts_by_token(self, ids: Sequence[int]) -> list[str]:
        """Get the text that each token adds. The texts join to `decode(ids)`."""
        ends = accumulate((len(self.settled(ids[:count])) for count in range(len(ids))), max)
        text = self.decode(ids)
        return [text[start:end] for start, end in pairwise([*ends, len(text)])]

    def settled(self, ids: Sequence[int]) -> str:
        """Get the start of `decode(ids)` that no later token can change."""
        text = self.decode(ids, finished=False).rstrip("\ufffd")  # a character with bytes still to come
        if not self._info.clean_up_spaces:
            return text
        # Hold back a space that may yet become part of a pattern. Repeat, since one clean-up can enable another.
        end = len(text)
        while True:
            space = text.rfind(" ", max(end - _MAX_PARTIAL_LENGTH, 0), end)
            if space < 0 or not set(text[space:end]) <= _PARTIAL_CHARACTERS:
                return text[:end]
            end = space


def _lacks(scheme: _Scheme, unknown: int | None, nothing: list[list[int]], characters: str) -> bool:
    ids = scheme.encode(characters, target=False)
    if unknown in ids or ids in nothing:
        return True
    if characters.isalpha() or not unicodedata.decomposition(characters[0]).startswith(_MEANINGFUL_FORMS):
        return False
    return ids == scheme.encode(unicodedata.normalize("NFKC", characters), target=False)


def checked_text(text: str) -> str:
    try:
        text.encode()
    except UnicodeError:
        raise InputError(
            "The text holds a lone surrogate, which is not a valid character. Check how it was decoded."
        ) from None
    return text
