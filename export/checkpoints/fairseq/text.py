"""Make a bundle's tokenizer from a fairseq model's dictionaries and subword scheme."""

import logging
import re
from pathlib import Path
from typing import Any

import msgspec
import tokenizers

from specdec.engines.bundle.manifest import Scheme, TokenizerInfo
from specdec.engines.errors import ExportError, InputError, SpecDecError
from specdec.export.checkpoints.fairseq.models import END, PADDING, START, UNKNOWN, FairseqFile
from specdec.export.checkpoints.load_options import LoadOptions
from specdec.export.checkpoints.locate import small_files
from specdec.export.checkpoints.tokenizer import VOCABULARY, ShippedTokenizer
from specdec.export.model.transformer import Transformer
from specdec.runtime.text.subwords import Moses, Vocabulary

log = logging.getLogger("specdec")

_SPECIAL_PIECES = ("<s>", "<pad>", "</s>", "<unk>")
_OVERWRITE = " #fairseq:overwrite"


def fairseq_tokenizer(file: FairseqFile, model: Transformer, options: LoadOptions) -> ShippedTokenizer:
    languages = [getattr(options, f"{side}_lang") or file.options.get(f"{side}_lang") for side in ("source", "target")]
    paths = [
        _find_dictionary(file, options, side, code) for side, code in zip(("source", "target"), languages, strict=True)
    ]
    source, target = (
        _pieces_for_model(path, len(stack.tokens.weight))
        for path, stack in zip(paths, (model.encoder, model.decoder), strict=True)
    )
    scheme, content = _scheme(options)
    known, target_known = ({piece: token for token, piece in enumerate(each)} for each in (source, target))
    moses = None
    if scheme == "subword-nmt":  # the dictionary shows how the training text was tokenized
        if not all(languages):
            raise InputError("Moses tokenization needs the languages. Give --source-lang and --target-lang.")
        moses = Moses(str(languages[0]), str(languages[1]), "@-@" in known, "&quot;" in known or "&apos;" in known)
    vocabulary = Vocabulary(
        source=known,
        target=None if source == target else target_known,
        pieces=[None if token in (START, END) else piece for token, piece in enumerate(target)],
        unknown=UNKNOWN,
        models={} if content is None else dict.fromkeys(("source", "target", "output"), "subwords.model"),
        moses=moses,
    )
    files = {VOCABULARY: msgspec.json.encode(vocabulary)} | ({} if content is None else {"subwords.model": content})
    before = (START,) if file.options.get("prepend_bos") else ()
    language = moses.source_language if moses else None
    info = TokenizerInfo(VOCABULARY, scheme, before, (END,), unknown=UNKNOWN, language=language)
    shipped = ShippedTokenizer(info, files, known, vocabulary.target, pad_token=PADDING)
    if content is None:
        log.warning("No subword scheme was given, so the bundle takes text that is already split into pieces.")
    else:
        _check_on_a_sample(shipped, str(options.bpe_codes or options.sentencepiece or options.gpt2_bpe))
    return shipped


def read_dictionary(path: Path) -> list[str]:
    try:
        lines = _read(path).decode("utf-8-sig").removesuffix("\n").split("\n")
    except UnicodeError:
        raise ExportError(f"{path} is not UTF-8 text. Give the dictionary that fairseq-preprocess wrote.") from None
    pieces = list(_SPECIAL_PIECES)
    seen = set(pieces)
    for number, line in enumerate((line.rstrip("\r ") for line in lines), 1):
        piece, space, count = line.removesuffix(_OVERWRITE).rpartition(" ")
        if not space or not re.fullmatch(r"-?\d+", count):
            raise ExportError(f"{path}, line {number}: expected a piece, a space and a count. Correct the line.")
        if piece in seen and not line.endswith(_OVERWRITE):
            raise ExportError(f"{path}, line {number}: {piece!r} is there twice. If that is meant, add{_OVERWRITE}.")
        pieces.append(piece)
        seen.add(piece)
    return pieces


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ExportError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def _find_dictionary(file: FairseqFile, options: LoadOptions, side: str, language: Any) -> Path:
    if given := getattr(options, f"{side}_dict"):
        return Path(given).expanduser()
    if options.source_dict and file.options.get("share_all_embeddings"):
        return Path(options.source_dict).expanduser()
    if found := dictionary_beside(file, side, language):
        return found
    raise ExportError(
        f"There is no dict.{language or side}.txt or dict.txt beside {file.path}. Give it with --{side}-dict FILE."
    )


def dictionary_beside(file: FairseqFile, side: str, language: Any) -> Path | None:
    names = f"dict.{language}.txt", f"dict.{side}.txt", f"dict.{'src' if side == 'source' else 'tgt'}.txt", "dict.txt"
    return next((path for name in names if "/" not in name and (path := file.path.with_name(name)).is_file()), None)


def _pieces_for_model(path: Path, rows: int) -> list[str]:
    pieces = read_dictionary(path)
    if len(pieces) + 1 == rows and "madeupword0000" in pieces:  # BART's pretraining adds a row
        pieces.append("<mask>")
    if len(pieces) != rows:
        raise ExportError(
            f"{path} makes {len(pieces)} tokens, and the model has {rows}. Give the dictionaries that it was trained "
            "with: --source-dict FILE --target-dict FILE."
        )
    return pieces


def _scheme(options: LoadOptions) -> tuple[Scheme, bytes | None]:
    if sum(map(bool, (options.bpe_codes, options.sentencepiece, options.gpt2_bpe))) > 1:
        raise InputError("Give only one of --bpe-codes, --sentencepiece and --gpt2-bpe.")
    if options.bpe_codes:
        return "subword-nmt", _checked_codes(Path(options.bpe_codes).expanduser())
    if options.sentencepiece:
        return "sentencepiece", _read(Path(options.sentencepiece).expanduser())
    if options.gpt2_bpe:
        return "gpt2", _gpt2(small_files(options.gpt2_bpe))
    return "pieces", None


def _checked_codes(path: Path) -> bytes:
    """Read BPE codes and check each line, because subword-nmt would exit the process at a bad one."""
    lines = _read(path).removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n").rstrip(b"\n").split(b"\n")
    for number, line in enumerate(lines, 1):
        if len(line.strip(b" ").split(b" ")) != 2:
            raise ExportError(f"{path}, line {number}: expected two pieces. Give the codes that subword-nmt wrote.")
    return b"\n".join(lines) + b"\n"


def _gpt2(folder: Path) -> bytes:
    for names in (("encoder.json", "vocab.bpe"), ("vocab.json", "merges.txt")):
        if all((folder / name).is_file() for name in names):
            try:
                bpe = tokenizers.ByteLevelBPETokenizer.from_file(*(str(folder / name) for name in names))
            except Exception as error:
                raise ExportError(f"Cannot read GPT-2's BPE in {folder} ({error}). Download it again.") from error
            if bpe.token_to_id("<s>") is not None:  # as in facebook/bart-base, whose ids are the dictionary's
                raise ExportError(f"{folder} holds renumbered tokens. Give GPT-2's own encoder.json and vocab.bpe.")
            return str(bpe.to_str()).encode()
    raise ExportError(f"{folder} holds no encoder.json with vocab.bpe. Give the folder with GPT-2's two files.")


def _check_on_a_sample(shipped: ShippedTokenizer, name: str) -> None:
    try:
        ids = shipped.loaded.encode("the rain on a green hill is in no haste")
    except SpecDecError:
        raise
    except Exception as error:
        raise ExportError(f"Cannot read {name} ({error!s:.100}). Give the file that was used in training.") from error
    if ids.count(UNKNOWN) > len(ids) / 2:
        log.warning("%s splits English into pieces that are mostly not in the dictionary. Is it the model's own?", name)
