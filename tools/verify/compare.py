"""Compare a bundle's output with transformers', for text or speech, and measure how far apart the two are."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby, tee, zip_longest
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

from specdec.engines.bundle.manifest import Precision
from specdec.engines.errors import ExportError, InputError
from specdec.export.checkpoints.generation import HONOURED
from specdec.export.checkpoints.libraries import brief, quiet_transformers
from specdec.runtime import Decoder, Result, Transcript
from specdec.runtime.options import Options, merge_options, resolve_options
from specdec.runtime.options.schema import AS_IN_TRANSFORMERS
from specdec.runtime.records.decoding import decode_lines
from specdec.runtime.records.record import Record
from specdec.runtime.speech.audio import read_samples
from specdec.runtime.speech.features import HOP, SAMPLE_RATE
from specdec.runtime.text.sources import required
from specdec.runtime.text.tokenizer import Tokenizer
from specdec.tools.verify.reference import Reference

# The largest margin, in logits, that rounding in each precision explains.
NEAR_TIE: dict[Precision, float] = {"fp32": 0.001, "fp16": 0.1, "bf16": 0.5, "int8": 1.0}
# Temperature fallback is random, so it is off on both sides. So are the checks that skip a window.
_ONE_ATTEMPT: dict[str, Any] = {"temperature": 0, "no_speech_threshold": None, "vad_filter": False}


@dataclass(frozen=True)
class Comparison:
    place: str
    difference: str | None = None  # None if the outputs are the same
    margin: float = 0.0  # by how much the reference prefers its own token at the first difference


def compare(decoder: Decoder, reference: Reference, inputs: Iterable[Record], **options: Any) -> Iterator[Comparison]:
    """Compare each text that is not blank, or each recording. The reference follows its own generation settings."""
    manifest = decoder.manifest
    vocab_size = len(reference.model.get_output_embeddings().weight)
    if vocab_size != manifest.model.vocab_size:
        raise ExportError(
            f"The reference has {vocab_size} tokens and the bundle {manifest.model.vocab_size}, "
            f"so they are different models. The bundle was exported from {manifest.model.name}."
        )
    return (_compare_texts if manifest.speech is None else _compare_recordings)(decoder, reference, inputs, options)


def _compare_texts(
    decoder: Decoder, reference: Reference, lines: Iterable[Record], options: dict[str, Any]
) -> Iterator[Comparison]:
    manifest = decoder.manifest
    options = {**options, **AS_IN_TRANSFORMERS}
    resolved = resolve_options(manifest, options)
    settings = merge_options(manifest, manifest.defaults, options)
    settings["max_new_tokens"] = resolved.max_tokens(manifest.limits.target_length)
    settings["num_beams"] = resolved.num_beams
    languages = {"source_lang": resolved.source_lang, "target_lang": resolved.target_lang}
    settings |= languages | {"do_sample": resolved.do_sample, "skip_special_tokens": resolved.skip_special_tokens}
    length = manifest.truncation_length if resolved.truncate else manifest.limits.source_length
    ours, theirs = tee(lines)
    for result, line in zip(decode_lines(decoder, ours, **options), theirs, strict=True):
        if result is not None and result.token_ids:  # for a blank text, transformers would invent a sentence
            source = reference.encode(resolved.prefix + line.text, length, **languages)
            if source != decoder.tokenize(line.text, **options):
                yield Comparison(line.place, "the tokenizers give different ids", math.inf)
            else:
                yield _compare_ids(reference, decoder.tokenizer, source, settings, result, line.place)


def _compare_ids(
    reference: Reference, tokenizer: Tokenizer | None, source: list[int], settings: Any, ours: Result, place: str
) -> Comparison:
    expected, scores, total = reference.generate(source, settings)
    if total is not None and ours.score is not None and ours.token_ids != expected:
        return Comparison(place, "beam search found another output", abs(total - ours.score))
    for index, (token, wanted) in enumerate(zip(ours.token_ids, expected, strict=False)):
        if token != wanted:
            difference = _describe(reference.tokenizer, f"token {index + 1}", token, wanted)
            return Comparison(place, difference, float(scores[index][wanted] - scores[index][token]))
    if len(ours.token_ids) != len(expected):
        return Comparison(place, f"{len(ours.token_ids)} tokens, and transformers gives {len(expected)}", math.inf)
    skips_special = settings["skip_special_tokens"]
    # transformers leaves out the unknown token, where our text has a mark.
    text = required(tokenizer).decode(ours.token_ids) if ours.unknown_output_tokens and skips_special else ours.text
    if text != reference.tokenizer.decode(expected, skip_special_tokens=skips_special):
        return Comparison(place, "the same ids decode to different text", math.inf)
    return Comparison(place)


def _describe(tokenizer: Any, what: str, ours: int, theirs: int) -> str:
    pieces = tokenizer.convert_ids_to_tokens([ours, theirs])
    return f"{what} is {pieces[0] or ours!r}, and transformers' is {pieces[1] or theirs!r}"


class _Decoded(NamedTuple):
    """transformers' result for one window of audio."""

    prompt: list[int]
    output: list[int]
    kept: list[int]  # the start of `output` that ended up in segments


def _compare_recordings(
    decoder: Decoder, reference: Reference, recordings: Iterable[Record], options: dict[str, Any]
) -> Iterator[Comparison]:
    if options.get("temperature"):
        raise InputError("Sampling cannot be compared with transformers. Leave out the temperature.")
    speech = resolve_options(decoder.manifest, options)
    shared = {name: value for name, value in (decoder.manifest.defaults | options).items() if name in HONOURED}
    theirs = _SpeechReference(reference, speech, shared | {"num_beams": speech.num_beams})
    for recording in recordings:
        samples = np.concatenate([np.zeros(0, np.float32), *read_samples(recording.text)])
        if len(samples):
            ours = decoder.transcribe(samples, **options | _ONE_ATTEMPT)
            with quiet_transformers(), torch.inference_mode():
                comparison = theirs.compare(samples, ours, recording.place)
            yield comparison


class _SpeechReference:
    def __init__(self, reference: Reference, options: Options, settings: dict[str, Any]) -> None:
        self._model = model = reference.model
        model.generation_config.logprob_threshold = model.generation_config.no_speech_threshold = None
        self._tokenizer = reference.tokenizer
        self._options = options
        self._frames = 2 * model.config.max_source_positions
        self._extractor = transformers.WhisperFeatureExtractor(model.config.num_mel_bins)
        self._first_timestamp = self._tokenizer.convert_tokens_to_ids("<|notimestamps|>") + 1
        self._settings = settings | {"temperature": 0.0, "return_timestamps": options.timestamps}
        self._settings["condition_on_prev_tokens"] = options.condition_on_prev_tokens
        if getattr(model.generation_config, "is_multilingual", False):
            self._settings |= {"language": options.language, "task": options.task}
        if options.prompt.strip():
            self._settings["prompt_ids"] = self._tokenizer.get_prompt_ids(options.prompt, return_tensors="pt")

    def compare(self, samples: Any, ours: Transcript, place: str) -> Comparison:
        length = max(len(samples), self._frames * HOP)
        features = self._extractor(samples, sampling_rate=SAMPLE_RATE, max_length=length, return_tensors="pt")
        features = features["input_features"]
        by_window = groupby(ours.segments, lambda segment: segment.seek)
        windows = [(seek, [token for each in segments for token in each.token_ids]) for seek, segments in by_window]
        theirs = [window for window in self._decode(features, ours.language) if window.kept]
        for own, other in zip_longest(windows, theirs):
            if own is None or other is None:
                counts = f"{len(windows)} windows have text, and {len(theirs)} in transformers"
                return Comparison(place, counts, math.inf)
            seek, tokens = own
            if tokens != other.kept:
                window = torch.nn.functional.pad(features, (0, self._frames))[:, :, seek : seek + self._frames]
                difference, margin = self._first_difference(window, tokens, other, ours.language)
                return Comparison(place, f"in the window at {seek * HOP / SAMPLE_RATE:g} s, {difference}", margin)
        if ours.text.replace("\ufffd", "") != "".join(map(self._text, theirs)).replace("\ufffd", ""):
            return Comparison(place, "the same ids decode to different text", math.inf)
        return Comparison(place)

    def _text(self, window: _Decoded) -> str:
        tokens = [token for token in window.kept if token < self._first_timestamp]
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))

    def _decode(self, features: torch.Tensor, language: str) -> Iterator[_Decoded]:
        """Decode a recording. Without timestamps, transformers takes only one window at a time."""
        parts = [features] if self._options.timestamps else features.split(self._frames, dim=-1)
        if len(parts) > 1 and self._options.condition_on_prev_tokens:
            raise InputError("transformers conditions on earlier text only with timestamps. Change one of the two.")
        settings = self._settings
        for part in parts:
            padded = torch.nn.functional.pad(part, (0, max(self._frames - part.shape[-1], 0)))
            try:
                (segments,) = self._model.generate(padded, **settings, return_segments=True)["segments"]
            except ValueError as error:
                raise ExportError(f"transformers refuses to decode ({brief(error)}). Check its settings.") from error
            for _, group in groupby(segments, lambda segment: segment["result"].data_ptr()):
                first, *others = group
                sequence, start = first["result"].tolist(), first["idxs"][0]
                kept = [token for each in (first, *others) for token in each["tokens"].tolist()]
                yield _Decoded(sequence[:start], sequence[start:], kept)
            if "language" in settings:  # detect the language only once
                settings = settings | {"language": language}

    def _first_difference(
        self, features: torch.Tensor, ours: list[int], theirs: _Decoded, language: str
    ) -> tuple[str, float]:
        end = self._tokenizer.eos_token_id
        if "language" in self._settings:
            token = self._tokenizer.convert_tokens_to_ids(f"<|{language}|>")
            start = theirs.prompt.index(self._model.generation_config.decoder_start_token_id)
            if (wanted := theirs.prompt[start + 1]) != token:
                logits = self._model(features, decoder_input_ids=torch.tensor([[theirs.prompt[start]]])).logits[0, 0]
                return _describe(self._tokenizer, "the language", token, wanted), float(logits[wanted] - logits[token])
        scores = self._scores(features, theirs.prompt, theirs.output)
        if self._settings["num_beams"] > 1:
            own = self._scores(features, theirs.prompt, ours)[range(len(ours)), ours]
            other = scores[range(len(theirs.kept)), theirs.kept]
            return "beam search found another output", abs(float(own.mean() - other.mean()))
        pairs = zip([*ours, end], theirs.output, strict=False)
        index = next((index for index, (token, wanted) in enumerate(pairs) if token != wanted), len(scores) - 1)
        token = [*ours, end][min(index, len(ours))]
        margin = self._margin(scores[index], token)
        if index >= len(ours):  # our output may have continued with text that the window's end cut off
            runners_up = scores[index:].topk(2).indices[:, 1].tolist()
            margin = min(margin, *map(self._margin, scores[index:], runners_up))
        return _describe(self._tokenizer, f"token {index + 1}", token, theirs.output[index]), margin

    def _scores(self, features: torch.Tensor, prompt: list[int], output: list[int]) -> torch.Tensor:
        """Compute the log-probabilities at each position, with suppressed tokens and the timestamp rules applied."""
        config = self._model.generation_config
        ids = torch.tensor([prompt + output[:-1]])
        scores: torch.Tensor = self._model(features, decoder_input_ids=ids).logits[0, len(prompt) - 1 :].log_softmax(-1)
        scores[:, self._settings.get("suppress_tokens", config.suppress_tokens) or []] = -math.inf
        scores[0, self._settings.get("begin_suppress_tokens", config.begin_suppress_tokens) or []] = -math.inf
        if self._options.timestamps:
            rules = transformers.WhisperTimeStampLogitsProcessor(config, len(prompt), False)
            for index in range(len(scores)):
                scores[index] = rules(ids[:, : len(prompt) + index], scores[index][None])[0]
        return scores

    def _margin(self, scores: torch.Tensor, token: int) -> float:
        """Measure how far the scores would have to move for `token` to be chosen."""
        if not self._options.timestamps:
            return float(scores.max() - scores[token])
        text, timestamps = scores[: self._first_timestamp], scores[self._first_timestamp :]
        together = timestamps.logsumexp(dim=0)
        if token < self._first_timestamp:
            return float(max(text.max(), together) - scores[token])
        return float(max(timestamps.max() - scores[token], text.max() - together))
