"""Read a checkpoint into our Transformer, with its tokenizer and its generation settings."""

from dataclasses import dataclass, replace
from pathlib import Path

from specdec.engines.bundle.manifest import Languages, ModelInfo
from specdec.engines.errors import ExportError, InputError
from specdec.export.checkpoints.fairseq.file import END, FairseqFile, read_fairseq_file
from specdec.export.checkpoints.fairseq.models import build_verifier
from specdec.export.checkpoints.fairseq.text import fairseq_tokenizer
from specdec.export.checkpoints.families import family_of
from specdec.export.checkpoints.generation import Generation, read_generation
from specdec.export.checkpoints.load_options import FAIRSEQ_ONLY, LoadOptions
from specdec.export.checkpoints.locate import Location, locate
from specdec.export.checkpoints.tensors import Tensors, read_tensors
from specdec.export.checkpoints.tokenizer import ShippedTokenizer, find_tokenizer, ship_tokenizer
from specdec.export.model.transformer import Transformer
from specdec.runtime.text.languages import language_token

_FAIRSEQ_LENGTH = 200  # new tokens, as in fairseq's own decoding


@dataclass(frozen=True)
class Checkpoint:
    info: ModelInfo
    model: Transformer
    generation: Generation
    tokenizer: ShippedTokenizer | None
    source_length: int  # the longest that the model was made for

    @property
    def languages(self) -> Languages | None:
        return self.tokenizer.languages if self.tokenizer else None


def read_checkpoint(name: str, options: LoadOptions | None = None, with_generation: bool = True) -> Checkpoint:
    """A model that only drafts follows its verifier's generation settings, and is read without its own."""
    options = options or LoadOptions()
    location = locate(name, options)
    if Path(name).expanduser().is_file() and (file := read_fairseq_file(location.weights)):
        return _from_fairseq(location, file, options)
    if flag := next((flag for flag in FAIRSEQ_ONLY if getattr(options, flag)), None):
        raise InputError(f"--{flag.replace('_', '-')} is for fairseq checkpoints, and {name} is not one. Leave it out.")

    config = location.read_config()
    family = family_of(config)
    if "quantization_config" in config:
        raise ExportError(f"{name} is already quantized. Export the original weights with --precision int8.")
    generation = Generation(0, {})
    if with_generation:
        generation = read_generation(location.folder, config, family, frozenset(options.drop_settings))
    if location.adapter is None:
        tensors = Tensors(read_tensors(location.weights))
    else:
        from specdec.export.checkpoints.pretrained import merged_tensors  # it imports transformers, which takes seconds

        tensors = Tensors(merged_tensors(location))
    model = family.build(config, tensors)
    tensors.require_all_used(family.ignored)
    if not 0 <= generation.start_token < model.vocab_size:
        raise ExportError(f"decoder_start_token_id={generation.start_token} is outside the vocabulary. Correct it.")

    original = find_tokenizer(location, options)
    tokenizer = None if original is None else ship_tokenizer(original, model.vocab_size)
    generation = _with_languages(generation, tokenizer.languages if tokenizer else None, options)
    return _assemble(location, config["model_type"], model, generation, tokenizer, config.get("n_positions") or 512)


def _from_fairseq(location: Location, file: FairseqFile, options: LoadOptions) -> Checkpoint:
    if flag := next((flag for flag in ("tokenizer", "config", "drop_settings") if getattr(options, flag)), None):
        raise InputError(
            f"A fairseq checkpoint takes no {flag}. Its text is set by --bpe-codes, --sentencepiece or --gpt2-bpe."
        )
    model = build_verifier(file)
    length = min(_FAIRSEQ_LENGTH, model.decoder.max_length or _FAIRSEQ_LENGTH)
    generation = Generation(END, {"eos_token_id": END, "max_new_tokens": length})
    return _assemble(location, "fairseq", model, generation, fairseq_tokenizer(file, model, options), 1024)


def _with_languages(generation: Generation, languages: Languages | None, options: LoadOptions) -> Generation:
    """The languages that were given become the defaults of requests."""
    language_token(languages, "source_lang", options.source_lang)
    target = language_token(languages, "target_lang", options.target_lang)
    given = {name: code for name in ("source_lang", "target_lang") if (code := getattr(options, name))}
    if languages is not None and languages.target == "start token" and target is not None:
        generation = replace(generation, start_token=target)
    return replace(generation, defaults=generation.defaults | given)


def _assemble(
    location: Location,
    family: str,
    model: Transformer,
    generation: Generation,
    tokenizer: ShippedTokenizer | None,
    usual_length: int,
) -> Checkpoint:
    source_vocab_size = len(model.encoder.tokens.weight)
    has_target_tokens = tokenizer is not None and tokenizer.target_tokens is not None
    shares_tokens = source_vocab_size == model.vocab_size and not has_target_tokens
    info = ModelInfo(
        name=location.name,
        family=family,
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        vocab_size=model.vocab_size,
        start_token=generation.start_token,
        source_vocab_size=None if shares_tokens else source_vocab_size,
    )
    return Checkpoint(info, model, generation, tokenizer, model.encoder.max_length or usual_length)
