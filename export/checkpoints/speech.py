"""Read a Whisper checkpoint's speech settings: its special tokens, its prompt and its audio features."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args

from msgspec.structs import replace

from specdec.engines.bundle.manifest import SpeechInfo
from specdec.engines.errors import ExportError, InputError
from specdec.export.checkpoints.generation import Generation
from specdec.export.checkpoints.locate import read_json
from specdec.export.checkpoints.tokenizer import ShippedTokenizer
from specdec.export.model.transformer import SpeechEncoder, Transformer
from specdec.export.voice_detector import VOICE_DETECTOR
from specdec.runtime.options import check_options
from specdec.runtime.options.schema import SpeechTask
from specdec.runtime.speech.features import FRAME_LENGTH, HOP, SAMPLE_RATE

log = logging.getLogger("specdec")

# These generation settings become default options for transcription.
_OPTIONS = ("language", "task", "condition_on_prev_tokens", "logprob_threshold", "no_speech_threshold")
SPEECH_SETTINGS = frozenset(
    {
        *_OPTIONS,
        *("forced_decoder_ids", "is_multilingual", "lang_to_id", "task_to_id"),
        *("max_initial_timestamp_index", "no_timestamps_token_id", "prev_sot_token_id"),
        "alignment_heads",
        "return_timestamps",  # accepted and ignored
        "compression_ratio_threshold",  # refused
    }
)
_ONLY_FOR_TEXT = ("forced_bos_token_id", "min_new_tokens", "sequence_bias", "stop_strings")
_MIN_MULTILINGUAL_VOCAB_SIZE = 51865
_TIMESTAMP = re.compile(r"<\|\d+\.\d\d\|>")


def read_speech(
    folder: Path, model: Transformer, generation: Generation, tokenizer: ShippedTokenizer | None
) -> SpeechInfo:
    """Read the speech settings. Older fine-tunes lack some special tokens, which then come from the tokenizer."""
    from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

    encoder = model.encoder
    assert isinstance(encoder, SpeechEncoder)
    vocab_size = model.vocab_size
    _check_features(folder, encoder.bins)
    if tokenizer is None:
        raise ExportError("This speech model has no tokenizer. Name one, as in --tokenizer openai/whisper-base.")
    if name := next((name for name in _ONLY_FOR_TEXT if generation.defaults.get(name) not in (None, [])), None):
        raise ExportError(f"The checkpoint sets {name}, which is only for text. Pass --drop-setting {name}.")
    settings = generation.family_settings
    if "compression_ratio_threshold" in settings:
        raise ExportError(
            "The checkpoint sets compression_ratio_threshold, which transformers measures on token ids, and the bundle "
            "on text. Pass --drop-setting compression_ratio_threshold, and set your own with --default if you need it."
        )
    tokens = tokenizer.tokens
    no_timestamps = tokens.get("<|notimestamps|>")
    if no_timestamps is None or no_timestamps != settings.get("no_timestamps_token_id", no_timestamps):
        raise ExportError("The tokenizer's <|notimestamps|> is not this model's. Name its own with --tokenizer.")

    languages: dict[str, int] = {}
    tasks: dict[str, int] = {}
    if settings.get("is_multilingual", vocab_size >= _MIN_MULTILINGUAL_VOCAB_SIZE):
        usual = {f"<|{code}|>": tokens[f"<|{code}|>"] for code in LANGUAGES if f"<|{code}|>" in tokens}
        languages = {piece.strip("<|>"): token for piece, token in _token_map(settings, "lang_to_id", usual).items()}
        tasks = _token_map(settings, "task_to_id", {task: tokens.get(f"<|{task}|>") for task in get_args(SpeechTask)})
    names = {name: code for code, name in LANGUAGES.items()} | TO_LANGUAGE_CODE
    latest_start = settings.get("max_initial_timestamp_index")
    speech = SpeechInfo(
        bins=encoder.bins,
        languages=languages,
        language_names={name: code for name, code in names.items() if code in (languages or ["en"])},
        tasks=tasks,
        previous=settings.get("prev_sot_token_id", no_timestamps - 2),
        no_speech=no_timestamps - 1,
        no_timestamps=no_timestamps,
        latest_start=latest_start,
        voice_detector=VOICE_DETECTOR,
        alignment_heads=alignment_heads(model, settings.get("alignment_heads")),
    )
    if count := sum(bool(_TIMESTAMP.fullmatch(piece)) for piece in tokens):  # older tokenizers do not spell them
        speech = replace(speech, timestamp_count=count)
    ids = [speech.previous, speech.timestamps.start, latest_start or 0, *languages.values(), *tasks.values()]
    if not all(type(token) is int and 0 <= token < vocab_size for token in ids):
        raise ExportError("The checkpoint's special tokens are outside its vocabulary. Correct generation_config.json.")
    try:
        return replace(speech, defaults=check_options(_options(settings, speech), speech))
    except InputError as error:
        raise ExportError(f"The checkpoint's generation settings are not valid. {error}") from None


def alignment_heads(model: Transformer, named: object = None) -> tuple[tuple[int, int], ...]:
    """Get the heads that the checkpoint names, or as OpenAI does, all heads of the upper half of the layers."""
    heads = model.cross_attention_heads()
    if isinstance(named, list) and named and all(each in map(list, heads) for each in named):
        return tuple(head for head in heads if list(head) in named)
    if named:  # a distilled model may have kept its teacher's
        log.warning("The checkpoint's alignment_heads are not heads of this model, so its upper layers time the words.")
    return tuple((layer, head) for layer, head in heads if layer >= len(model.decoder.layers) // 2)


def _token_map(settings: Mapping[str, Any], name: str, usual: dict[str, Any]) -> dict[str, Any]:
    found = settings.get(name, usual)
    if not isinstance(found, dict) or not found:
        raise ExportError(f"The checkpoint's {name} names no tokens. Correct it, or pass --drop-setting {name}.")
    return found


def _options(settings: Mapping[str, Any], speech: SpeechInfo) -> dict[str, Any]:
    """Get the default options. As in transformers, `forced_decoder_ids` counts only without a language or a task."""
    options = {name: settings[name] for name in _OPTIONS if name in settings}
    if "language" in options or "task" in options:
        return options
    meanings = {token: ("language", code) for code, token in speech.languages.items()}
    meanings |= {token: ("task", task) for task, token in speech.tasks.items()}
    for forced in settings.get("forced_decoder_ids") or ():
        match forced:
            case [int(), int(token)] if token in meanings:
                options.update([meanings[token]])
            case [int(), None | speech.no_timestamps]:
                pass
            case _:
                raise InputError(
                    f"forced_decoder_ids holds {forced!r:.40}, which is no language or task. "
                    "To decode without it, export with --drop-setting forced_decoder_ids."
                )
    return options


def _check_features(folder: Path, bins: int) -> None:
    """As in transformers, a feature extractor in processor_config.json comes before preprocessor_config.json."""
    file = folder / "processor_config.json"
    processor = read_json(file) if file.is_file() else {}
    saved = processor.get("feature_extractor", processor.get("audio_processor"))
    if not isinstance(saved, dict):
        file = folder / "preprocessor_config.json"
        saved = read_json(file) if file.is_file() else {}
    ours = {"feature_size": bins, "sampling_rate": SAMPLE_RATE, "n_fft": FRAME_LENGTH, "hop_length": HOP}
    ours |= {"dither": 0, "padding_value": 0}
    for name, value in ours.items():
        if saved.get(name, value) != value:
            raise ExportError(
                f"The model's {file.name} sets {name}={saved[name]!r:.40}, but the bundle would compute features "
                f"with {value}. If the file is another model's, replace it. Otherwise this model is not supported."
            )
