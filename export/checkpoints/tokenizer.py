"""Put transformers' tokenizer in the form that the runtime loads without transformers."""

import random
import re
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from specdec.engines.bundle.manifest import Languages, Scheme, TokenizerInfo
from specdec.engines.errors import ExportError
from specdec.runtime.text.languages import source_marks
from specdec.runtime.text.subwords import Added, Vocabulary
from specdec.runtime.text.tokenizer import Tokenizer

VOCABULARY = "vocabulary.json"

_PROBES = ("", "Hello, it 's  me .\tIsn't it?", " 東京 🙂 naïve\u00a0café ", "a </s> b", "ÉTÉ 2024\nПривет, ﬁne")
_SPACED = "a . a , a ? a ! a ' a 's a n't"  # what cleaning up would change
_RANDOM_OUTPUTS = 40
_NO_LIMIT = 10**9  # transformers writes a far larger model_max_length for none
_LANGUAGE_CODE = re.compile(r"[a-z]{2,3}_([A-Z]{2}|[A-Z][a-z]{3})")  # mBART's and NLLB's own


@dataclass(frozen=True)
class ShippedTokenizer:
    """A tokenizer as a bundle holds it."""

    info: TokenizerInfo
    files: Mapping[str, bytes]
    tokens: Mapping[str, int] = field(default_factory=dict)  # the source's, to compare with a drafter's
    target_tokens: Mapping[str, int] | None = None  # if the output has others
    languages: Languages | None = None
    pad_token: int | None = None
    model_max_length: int | None = None  # where transformers cuts a source

    def write(self, folder: Path) -> TokenizerInfo:
        for name, content in self.files.items():
            (folder / name).write_bytes(content)
        return self.info

    @cached_property
    def loaded(self) -> Tokenizer:
        with tempfile.TemporaryDirectory() as scratch:
            return Tokenizer(self.write(Path(scratch)), Path(scratch).joinpath)


def ship_tokenizer(original: Any, vocab_size: int) -> ShippedTokenizer:
    """The tokenizer as transformers has assembled it, which may differ from what the model's files say."""
    kind = type(original).__name__
    if getattr(original, "sp_model_kwargs", {}).keys() & {"enable_sampling", "add_bos", "add_eos", "reverse"}:
        raise ExportError(f"The tokenizer's sp_model_kwargs={original.sp_model_kwargs} are not supported. Remove them.")
    languages = _languages(original)
    before, after = _around(original, languages)
    scheme: Scheme = "tokenizers"
    if kind in _DICTIONARIES:
        scheme, describe = _DICTIONARIES[kind]
        details, files = describe(original)
        name = VOCABULARY
        cleans_up = bool(original.clean_up_tokenization_spaces)
        files[name] = msgspec.json.encode(_vocabulary(original, vocab_size, details))
    elif hasattr(original, "backend_tokenizer"):
        name = "tokenizer.json"
        files = {name: original.backend_tokenizer.to_str().encode()}
        # Whether transformers cleans up spaces depends on its version and the tokenizer's kind, so ask it.
        spaced = original(_SPACED)["input_ids"]
        decoded = original.decode(spaced, skip_special_tokens=True)
        cleans_up = decoded != original.backend_tokenizer.decode(spaced, skip_special_tokens=True)
    else:
        raise ExportError(f"{kind} is not supported. Name another tokenizer with --tokenizer.")

    info = TokenizerInfo(
        name,
        scheme,
        before,
        after,
        cleans_up,
        bool(original.split_special_tokens),
        unknown=original.unk_token_id,
        truncation_side=original.truncation_side,
        language=original.source_lang if kind == "MarianTokenizer" else None,
    )
    longest = int(original.model_max_length) if 0 < original.model_max_length < _NO_LIMIT else None
    target = getattr(original, "target_encoder", None)
    shipped = ShippedTokenizer(info, files, original.get_vocab(), target, languages, original.pad_token_id, longest)
    # Whisper's hides timestamps and prompts from its text, which for us is a transcription's job.
    _compare(shipped, original, original.eos_token_id if kind.startswith("Whisper") else vocab_size)
    return shipped


def _languages(original: Any) -> Languages | None:
    if type(original).__name__ == "MarianTokenizer":
        codes = {piece[2:-2]: token for piece, token in original.get_vocab().items() if re.fullmatch(">>.+<<", piece)}
        return Languages(codes, None, "before source") if codes else None
    if not hasattr(original, "src_lang"):
        return None
    if not (codes := _language_codes(original)):
        return None
    if original.src_lang not in codes:
        original.src_lang = min(codes)
    leads = original("a")["input_ids"][0] == codes[original.src_lang]
    starts = type(original).__name__ == "MBartTokenizer"
    return Languages(
        dict(sorted(codes.items())), "before" if leads else "after", "start token" if starts else "first token"
    )


def _language_codes(original: Any) -> dict[str, int]:
    """transformers takes any token for a code, so a user's own are among the tokens that were added."""
    roles = {original.bos_token, original.eos_token, original.unk_token, original.pad_token}
    roles |= {original.mask_token, original.sep_token, original.cls_token}
    added = {piece: token for piece, token in original.get_added_vocab().items() if piece not in roles}
    if hasattr(original, "get_lang_id"):  # M2M100, which spells "en" as "__en__"
        own = {piece[2:-2]: token for piece, token in added.items() if re.fullmatch("__.+__", piece)}
        return own | dict(original.lang_code_to_id)
    named = {original.src_lang, original.tgt_lang}
    usual = {
        piece: token
        for piece, token in original.get_vocab().items()
        if _LANGUAGE_CODE.fullmatch(piece) or piece in named
    }
    return usual | added


def _around(original: Any, languages: Languages | None) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The special tokens before and after a text, less any language code."""
    whole = original("a")["input_ids"]
    text = original("a", add_special_tokens=False)["input_ids"]
    start = next((at for at in range(len(whole)) if whole[at : at + len(text)] == text), 0)
    before, after = whole[:start], whole[start + len(text) :]
    code_goes = languages.source if languages else None
    if code_goes == "before":
        before = before[1:]
    elif code_goes == "after":
        after = after[:-1]
    return tuple(before), tuple(after)


def _compare(shipped: ShippedTokenizer, original: Any, vocab_size: int) -> None:
    """Whatever setting of the tokenizer's we do not know should show here."""

    def differs(what: str) -> ExportError:
        return ExportError(
            f"{type(original).__name__} {what} in a way that a bundle cannot reproduce. "
            "Check its tokenizer_config.json, or name another tokenizer with --tokenizer."
        )

    before, after = source_marks(shipped.languages, getattr(original, "src_lang", None), None)
    outputs = []
    for text in (*_PROBES, _SPACED, " ".join(original.all_special_tokens[:20])):
        ids = original(text)["input_ids"]
        if [*before, *shipped.loaded.encode(text), *after] != ids:
            raise differs(f"reads {text!r:.80}")
        outputs.append(original(text_target=text)["input_ids"] if shipped.target_tokens else ids)
    draw = random.Random(0)
    known = range(min(vocab_size, len(shipped.target_tokens or original)))
    outputs += [draw.choices(known, k=8) for _ in range(_RANDOM_OUTPUTS)]
    for ids in outputs:
        written = [token for token in ids if token < vocab_size]
        if shipped.loaded.decode(written) != (text := original.decode(written, skip_special_tokens=True)):
            raise differs(f"writes {text!r:.80}")


def _vocabulary(original: Any, vocab_size: int, details: dict[str, Any]) -> Vocabulary:
    hidden = set(original.all_special_tokens)

    def piece(token: int) -> str | None:
        try:
            found: str = original.convert_ids_to_tokens(token)
        except IndexError:  # a row that pads the model's matrix
            return None
        return None if found in hidden else found

    added = original.added_tokens_decoder
    if any(each.single_word for each in added.values()):
        raise ExportError("Added tokens with single_word are not supported. Add them to the tokenizer without it.")
    size = min(vocab_size, len(original)) if "models" not in details else vocab_size
    return Vocabulary(
        pieces=[piece(token) for token in range(size)],
        unknown=original.unk_token_id,
        added={each.content: Added(token, each.lstrip, each.rstrip) for token, each in added.items()},
        **details,
    )


Details = tuple[dict[str, Any], dict[str, bytes]]  # fields of a Vocabulary, and the files that they name


def _marian(original: Any) -> Details:
    output = "target.spm" if original.separate_vocabs else "source.spm"
    models = {"source": "source.spm", "target": "target.spm", "output": output}
    files = {f"{side}.spm": getattr(original, f"spm_{side}").serialized_model_proto() for side in ("source", "target")}
    target = getattr(original, "target_encoder", None)
    return {"source": original.encoder, "target": target, "models": models, "marian": True}, files


def _m2m100(original: Any) -> Details:
    models = dict.fromkeys(("source", "target", "output"), "source.spm")
    files = {"source.spm": original.sp_model.serialized_model_proto()}
    return {"source": original.encoder | original.lang_token_to_id, "models": models}, files


def _byt5(original: Any) -> Details:
    return {"source": {chr(byte): byte + original.offset for byte in range(256)}}, {}


_DICTIONARIES: dict[str, tuple[Scheme, Callable[[Any], Details]]] = {
    "MarianTokenizer": ("sentencepiece", _marian),
    "M2M100Tokenizer": ("sentencepiece", _m2m100),
    "ByT5Tokenizer": ("bytes", _byt5),
}
