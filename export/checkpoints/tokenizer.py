"""Find a checkpoint's tokenizer, and convert it to a form that the runtime can load without transformers."""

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
from specdec.export.checkpoints.libraries import brief, quiet_transformers
from specdec.export.checkpoints.load_options import LoadOptions
from specdec.export.checkpoints.locate import TOKENIZER_FILES, Location, small_files
from specdec.runtime.text.sources import source_marks
from specdec.runtime.text.subwords import Added, Vocabulary
from specdec.runtime.text.tokenizer import Tokenizer

VOCABULARY = "vocabulary.json"

_PROBES = ("", "Hello, it 's  me .\tIsn't it?", " 東京 🙂 naïve\u00a0café ", "a </s> b", "ÉTÉ 2024\nПривет, ﬁne")
_SPACED = "a . a , a ? a ! a ' a 's a n't"  # text that clean_up_tokenization_spaces changes
_RANDOM_OUTPUTS = 40
_NO_LIMIT = 10**9  # transformers writes a far larger model_max_length when there is no limit
_LANGUAGE_CODE = re.compile(r"[a-z]{2,3}_([A-Z]{2}|[A-Z][a-z]{3})")  # as in mBART and NLLB


@dataclass(frozen=True)
class ShippedTokenizer:
    """A tokenizer in the form that a bundle stores."""

    info: TokenizerInfo
    files: Mapping[str, bytes]
    tokens: Mapping[str, int] = field(default_factory=dict)  # the source vocabulary, to compare with a drafter's
    target_tokens: Mapping[str, int] | None = None  # the output vocabulary, if it differs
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


def find_tokenizer(location: Location, options: LoadOptions, config: Any) -> Any | None:
    """Load the tokenizer that the user named, or else the one beside the adapter, the weights or the config."""
    if options.tokenizer:
        folder = small_files(options.tokenizer)
        has_config = (folder / "config.json").is_file()
        if (tokenizer := _load(folder, None if has_config else config)) is None:
            raise ExportError(f"{options.tokenizer} holds no tokenizer. Give the name or folder of the model's own.")
        return tokenizer
    near = [location.adapter, location.root] if location.adapter else []
    near += [location.weights.parent, location.folder, location.root]
    folders = [folder for folder in dict.fromkeys(near) if folder is not None and _has_files(folder)]
    for folder in folders or [location.folder]:  # the config may name a class that needs no files, as ByT5's does
        if (tokenizer := _load(folder, config)) is not None:
            return tokenizer
    return None


def has_vocabulary(tokenizer: Any) -> bool:
    """Check that the tokenizer is real. Without files, transformers makes one of special tokens and a space."""
    special = {*tokenizer.get_added_vocab(), *tokenizer.all_special_tokens}
    return len(tokenizer.get_vocab().keys() - special) > 1


def _has_files(folder: Path) -> bool:
    return any(file.is_file() for pattern in TOKENIZER_FILES for file in folder.glob(pattern))


def _load(folder: Path, config: Any) -> Any | None:
    with quiet_transformers() as transformers:
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                folder, config=config, trust_remote_code=False, local_files_only=True
            )
        except Exception as error:
            if not _has_files(folder):
                return None
            raise ExportError(
                f"Cannot load the tokenizer in {folder} ({brief(error)}). Check its files and its tokenizer_class, "
                "or name another with --tokenizer."
            ) from error
    return tokenizer if has_vocabulary(tokenizer) else None


def ship_tokenizer(original: Any, vocab_size: int) -> ShippedTokenizer:
    """Convert the tokenizer that transformers has loaded, which may differ from what the model's files say."""
    kind = type(original).__name__
    if getattr(original, "sp_model_kwargs", {}).keys() & {"enable_sampling", "add_bos", "add_eos", "reverse"}:
        raise ExportError(f"The tokenizer's sp_model_kwargs={original.sp_model_kwargs} are not supported. Remove them.")
    languages = _languages(original)
    before, after = _special_tokens(original, languages)
    scheme: Scheme = "tokenizers"
    if kind in _CONVERTERS:
        scheme, describe = _CONVERTERS[kind]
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
    max_length = int(original.model_max_length) if 0 < original.model_max_length < _NO_LIMIT else None
    target = getattr(original, "target_encoder", None)
    shipped = ShippedTokenizer(info, files, original.get_vocab(), target, languages, original.pad_token_id, max_length)
    # Whisper's tokenizer drops timestamps and prompts from its text. We do that elsewhere, so compare only text tokens.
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
    """Find the language codes. transformers accepts any token as a code, so every added token counts as one."""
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


def _special_tokens(original: Any, languages: Languages | None) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Find the special tokens that go before and after a text, without any language code."""
    whole = original("a")["input_ids"]
    text = original("a", add_special_tokens=False)["input_ids"]
    start = next((at for at in range(len(whole)) if whole[at : at + len(text)] == text), 0)
    before, after = whole[:start], whole[start + len(text) :]
    code_position = languages.source if languages else None
    if code_position == "before":
        before = before[1:]
    elif code_position == "after":
        after = after[:-1]
    return tuple(before), tuple(after)


def _compare(shipped: ShippedTokenizer, original: Any, vocab_size: int) -> None:
    """Compare both tokenizers on samples, to catch any setting that we do not know about."""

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


_CONVERTERS: dict[str, tuple[Scheme, Callable[[Any], Details]]] = {
    "MarianTokenizer": ("sentencepiece", _marian),
    "M2M100Tokenizer": ("sentencepiece", _m2m100),
    "ByT5Tokenizer": ("bytes", _byt5),
}
