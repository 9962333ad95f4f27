"""Tokenizers that consist of a subword scheme and a dictionary: Marian's, M2M100's, ByT5's and fairseq's."""

import importlib
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import sentencepiece
import tokenizers

from specdec.engines.bundle.manifest import Scheme, TokenizerInfo
from specdec.engines.errors import MissingExtraError


class Added(msgspec.Struct, frozen=True, array_like=True):
    """An added token, which is matched in the text before subwords are split."""

    id: int
    strips_left: bool
    strips_right: bool


class Moses(msgspec.Struct, frozen=True):
    source_language: str
    target_language: str
    splits_dashes: bool
    escapes: bool


class Vocabulary(msgspec.Struct, frozen=True, kw_only=True):
    """A bundle's vocabulary.json."""

    source: dict[str, int]
    pieces: list[str | None]  # by output id; None for a special token that decoded text leaves out
    unknown: int
    target: dict[str, int] | None = None  # if the output has its own vocabulary
    added: dict[str, Added] = {}
    models: dict[str, str] = {}  # the scheme's files, for "source", "target" and "output"
    marian: bool = False
    moses: Moses | None = None


FindFile = Callable[[str], Path]


class _Pieces:
    """The base scheme: the text is already split into pieces, with "@@" where a word continues."""

    def __init__(self, vocabulary: Vocabulary, path: FindFile) -> None:
        self.vocabulary = vocabulary

    def split(self, text: str, target: bool) -> list[str]:
        return text.split()

    def join(self, pieces: list[str], finished: bool) -> str:
        text = " ".join(pieces).replace("@@ ", "")
        return text if finished else text.rstrip("@")

    def join_with_special(self, pieces: list[str], special: list[bool], finished: bool) -> str:
        """`special` marks the special tokens among the pieces."""
        return self.join(pieces, finished)


class _SubwordNmt(_Pieces):
    def __init__(self, vocabulary: Vocabulary, path: FindFile) -> None:
        super().__init__(vocabulary, path)
        try:
            moses, bpe = importlib.import_module("sacremoses"), importlib.import_module("subword_nmt.apply_bpe")
        except ModuleNotFoundError as error:
            raise MissingExtraError("Text in BPE codes with Moses tokenization", "fairseq") from error
        assert vocabulary.moses is not None
        self._moses = vocabulary.moses
        self._words = [
            moses.MosesTokenizer(each) for each in (self._moses.source_language, self._moses.target_language)
        ]
        self._sentence = moses.MosesDetokenizer(self._moses.target_language)
        with path(vocabulary.models["source"]).open(encoding="utf-8") as codes:
            self._bpe: Any = bpe.BPE(codes)

    def split(self, text: str, target: bool) -> list[str]:
        words = self._words[target].tokenize(text, self._moses.splits_dashes, escape=self._moses.escapes)
        if len(self._bpe.cache) > 100_000:  # the cache would grow without limit
            self._bpe.cache = {}
        return list(self._bpe.segment_tokens(words))

    def join(self, pieces: list[str], finished: bool) -> str:
        words = super().join(pieces, True).removesuffix("@@").split()
        if not finished:  # a word's spacing depends on the next word, and the last word may be incomplete
            words = words[:-2]
            while words and words[-1] == "@-@":
                words.pop()
        return str(self._sentence.detokenize(words))


class _SentencePiece(_Pieces):
    def __init__(self, vocabulary: Vocabulary, path: FindFile) -> None:
        super().__init__(vocabulary, path)
        files = vocabulary.models
        loaded = {
            name: sentencepiece.SentencePieceProcessor(model_proto=path(name).read_bytes())
            for name in {*files.values()}
        }
        self._models = {role: loaded[name] for role, name in files.items()}

    def split(self, text: str, target: bool) -> list[str]:
        code = re.match(r">>.*?<<", text, re.DOTALL) if self.vocabulary.marian else None
        model = self._models["target" if target else "source"]
        return [code[0], *model.encode(text[code.end() :], out_type=str)] if code else model.encode(text, out_type=str)

    def join(self, pieces: list[str], finished: bool) -> str:
        return self._spelled(pieces).strip()

    def join_with_special(self, pieces: list[str], special: list[bool], finished: bool) -> str:
        """SentencePiece would drop or rewrite the special tokens, so it gets only the runs between them."""
        space = " " if self.vocabulary.marian else ""
        text = ""
        run: list[str] = []
        for piece, is_special in zip(pieces, special, strict=True):
            if is_special:
                text += self._spelled(run) + piece + space
                run = []
            else:
                run.append(piece)
        return (text + self._spelled(run)).strip()

    def _spelled(self, pieces: list[str]) -> str:
        text = str(self._models["output"].decode_pieces(pieces) if pieces else "")
        # SentencePiece returns a piece that it does not know unchanged, including its space marker.
        return text.replace("\u2581", " ") if self.vocabulary.marian else text


class _Bytes(_Pieces):
    def split(self, text: str, target: bool) -> list[str]:
        return list(text.encode().decode("latin-1"))

    def join(self, pieces: list[str], finished: bool) -> str:
        whole = {*self.vocabulary.added, "\ufffd"}  # every other piece stands for one byte
        encoded = (piece.encode("utf-8" if piece in whole else "latin-1") for piece in pieces)
        return b"".join(encoded).decode(errors="ignore")


class _Gpt2(_Pieces):
    """The dictionary's pieces are GPT-2's token ids, written in digits."""

    def __init__(self, vocabulary: Vocabulary, path: FindFile) -> None:
        super().__init__(vocabulary, path)
        self._inner = tokenizers.Tokenizer.from_str(path(vocabulary.models["source"]).read_text(encoding="utf-8"))

    def split(self, text: str, target: bool) -> list[str]:
        return [str(token) for token in self._inner.encode(text).ids]

    def join(self, pieces: list[str], finished: bool) -> str:
        tokens = [self._inner.id_to_token(int(piece)) if piece.isdecimal() else None for piece in pieces]
        return str(self._inner.decoder.decode([token or piece for token, piece in zip(tokens, pieces, strict=True)]))


_SCHEMES: dict[Scheme, type[_Pieces]] = {
    "pieces": _Pieces,
    "subword-nmt": _SubwordNmt,
    "sentencepiece": _SentencePiece,
    "bytes": _Bytes,
    "gpt2": _Gpt2,
}


class Subwords:
    def __init__(self, info: TokenizerInfo, path: FindFile) -> None:
        self._vocabulary = msgspec.json.decode(path(info.file).read_bytes(), type=Vocabulary)
        self._scheme = _SCHEMES[info.scheme](self._vocabulary, path)
        added = sorted(() if info.split_special_tokens else self._vocabulary.added, key=len, reverse=True)
        self._added = re.compile(f"({'|'.join(map(re.escape, added))})") if added else None

    def encode(self, text: str, target: bool) -> list[int]:
        vocabulary = self._vocabulary
        known = vocabulary.target if target and vocabulary.target else vocabulary.source
        parts = self._added.split(text) if self._added else [text]  # plain text and added tokens, in turn
        ids = []
        added = [None, *(vocabulary.added[token] for token in parts[1::2]), None]
        for part, before, after in zip(parts[::2], added, added[1:], strict=False):
            part = part.lstrip() if before and before.strips_right else part
            part = part.rstrip() if after and after.strips_left else part
            ids += [known.get(piece, vocabulary.unknown) for piece in self._scheme.split(part, target)]
            ids += [after.id] if after else []
        return ids

    def decode(self, ids: Sequence[int], finished: bool, special_tokens: bool) -> str:
        ordinary = self._vocabulary.pieces
        ids = [token for token in ids if token < len(ordinary)]
        if not special_tokens:
            return self._scheme.join([piece for token in ids if (piece := ordinary[token]) is not None], finished)
        ids = [token for token in ids if ordinary[token] is not None or token in self._special]
        pieces = [ordinary[token] or self._special.get(token, "") for token in ids]
        return self._scheme.join_with_special(pieces, [token in self._special for token in ids], finished)

    def decode_marking(self, ids: Sequence[int], finished: bool, unknown: int) -> str:
        ordinary = self._vocabulary.pieces
        pieces = ("\ufffd" if token == unknown else ordinary[token] for token in ids if token < len(ordinary))
        return self._scheme.join([piece for piece in pieces if piece is not None], finished)

    @cached_property
    def _special(self) -> dict[int, str]:
        """The output's special tokens, by id."""
        vocabulary = self._vocabulary
        named = {added.id: piece for piece, added in vocabulary.added.items()}
        named |= {token: piece for piece, token in (vocabulary.target or vocabulary.source).items()}
        return {token: named[token] for token, piece in enumerate(vocabulary.pieces) if not piece and token in named}

    def id_of(self, piece: str) -> int | None:
        added = self._vocabulary.added.get(piece)
        return self._vocabulary.source.get(piece) if added is None else added.id
