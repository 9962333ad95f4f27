"""Turn a call's inputs into tasks, which yield the requests to decode. Warn about common mistakes on the way."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, TypeVar

from specdec.engines.bundle import Bundle
from specdec.engines.bundle.manifest import Manifest
from specdec.engines.errors import InputError
from specdec.runtime.calls import Inputs, StreamedTask
from specdec.runtime.options import TEXT_OPTIONS, Options, merge_options, resolve_options
from specdec.runtime.options.resolve import HOW_TO_GAIN_A_DETECTOR, Given
from specdec.runtime.options.schema import SCORE_OPTIONS
from specdec.runtime.result import Result, Score
from specdec.runtime.speech.audio import Audio, is_one_recording
from specdec.runtime.speech.detector import VoiceDetector
from specdec.runtime.speech.transcription import Batching, Transcription
from specdec.runtime.text.sources import Sources, TextOrIds, each_source, required, starts_with_prefix
from specdec.runtime.text.splitting import text_task
from specdec.runtime.text.tasks import OneTimeWarnings, ScoreTask, TextTaskBuilder
from specdec.runtime.text.tokenizer import Tokenizer

T = TypeVar("T")

_PREFIX_TWICE = (
    "A text already starts with the prefix, so the model reads it twice. "
    'Leave it out of your texts, or pass prefix="" (--prefix "").'
)
_NO_DETECTOR = (
    "This bundle has no voice detector, so the model may invent text for silence and music. "
    f"{HOW_TO_GAIN_A_DETECTOR}. To go on without one, pass vad_filter=False (--no-vad-filter)."
)
_TURBO_CANNOT_TRANSLATE = (
    "Whisper's turbo model was not trained to translate, and would write the spoken language. Use another, such as "
    "openai/whisper-large-v3. If yours was fine-tuned to translate, export it with --default task=translate."
)
_TURBO_PARAMETERS = range(800_000_000, 820_000_000)


class TaskFactory:
    """Makes one Decoder's tasks. A call's options are checked immediately, and each input when it is read."""

    def __init__(
        self, bundle: Bundle, tokenizer: Tokenizer | None, defaults: Given, slots: int, batching: Batching
    ) -> None:
        self._manifest = manifest = bundle.manifest
        detector_file = manifest.speech.voice_detector if manifest.speech else None
        self._detector = VoiceDetector(bundle.checked(detector_file)) if detector_file else None
        self._tokenizer = tokenizer
        self._defaults = defaults
        self._slots = slots
        self._batching = batching
        self._warnings = OneTimeWarnings()
        self._default_builder: TextTaskBuilder | None = None  # for calls without options

    def options(self, given: Given) -> Options:
        """Resolve a call's options against the Decoder's defaults."""
        options = resolve_options(self._manifest, given, self._defaults)
        if options.num_beams > self._slots:
            raise InputError(
                f"num_beams={options.num_beams} needs a slot for each beam, and this Decoder has {self._slots}. "
                "Lower it, or raise max_batch_size.",
                "num_beams",
            )
        if options.num_beams > 1:
            self._warnings.warn(
                "Beam search runs without speculation, so it is slower than greedy decoding (num_beams=1)."
            )
        return options

    def text_task(self, source: TextOrIds, given: Given) -> StreamedTask[Result, str]:
        return self._text_task(self.builder(given), given, source)

    def text_tasks(self, sources: Sources, given: Given) -> Inputs[Result]:
        return _one_by_one(partial(self._text_task, self.builder(given), given), each_source(sources))

    def score_task(self, source: TextOrIds, target: TextOrIds, given: Given) -> ScoreTask:
        return self._score_task(self._score_builder(given), given, (source, target))

    def score_tasks(self, sources: Sources, targets: Sources, given: Given) -> Inputs[Score]:
        new_task = partial(self._score_task, self._score_builder(given), given)
        all_sources = list(each_source(sources))
        all_targets = list(each_source(targets))
        if len(all_sources) != len(all_targets):
            raise InputError(f"There are {len(all_sources)} sources and {len(all_targets)} targets. Give one for each.")
        return _one_by_one(new_task, zip(all_sources, all_targets, strict=True))

    def transcriber(self, given: Given, is_stream: bool = False) -> Callable[[Audio], Transcription]:
        """Check the options now. The function that is returned makes a recording's task, without reading it."""
        manifest = self._manifest
        if manifest.speech is None:
            raise InputError(f"{manifest.model.name} reads text. To transcribe, export a Whisper model.", "model")
        options = self.options(given)
        if options.task == "translate" and _is_turbo(manifest) and manifest.speech.defaults.get("task") != "translate":
            raise InputError(_TURBO_CANNOT_TRANSLATE, "task")
        if options.vad_filter and self._detector is None:
            self._warnings.warn(_NO_DETECTOR)
        max_windows = min(self._batching.max_windows, self._slots // options.num_beams)
        batching = Batching(max_windows, self._batching.per_encoding, self._batching.starts_alone and is_stream)
        return partial(Transcription, manifest, required(self._tokenizer), self._detector, options, batching)

    def transcription_tasks(self, recordings: Iterable[Audio], given: Given) -> Iterator[Callable[[], Transcription]]:
        """Get a maker of each recording's task, which is not read yet."""
        transcriber = self.transcriber(given)
        if is_one_recording(recordings):
            kind = type(recordings).__name__
            raise InputError(f"Expected a list of recordings, not a {kind}. For one recording, use transcribe.")
        return _one_by_one(transcriber, recordings)

    def tokenize(self, item: TextOrIds, given: Given) -> list[int]:
        source, own = self._split_off_options(item, given)
        return list(self.builder(own or given).read(source).source.inputs)

    def builder(self, given: Given) -> TextTaskBuilder:
        """Get the builder of text tasks for a call's options. The one for calls without options is cached."""
        if not given and self._default_builder is not None:
            return self._default_builder
        if self._manifest.speech is not None:
            raise InputError(
                f"{self._manifest.model.name} reads audio, and not text. "
                "Use transcribe, specdec transcribe or /v1/audio/transcriptions.",
                "model",
            )
        builder = TextTaskBuilder(self._manifest, self._tokenizer, self.options(given), self._warnings)
        if not given:
            self._default_builder = builder
        return builder

    def _text_task(self, builder: TextTaskBuilder, given: Given, item: TextOrIds) -> StreamedTask[Result, str]:
        source, own = self._split_off_options(item, given)
        if own is not None:
            builder = self.builder(own)
        if starts_with_prefix(source, builder.options.prefix):
            self._warnings.warn(_PREFIX_TWICE)
        return text_task(builder, source)

    def _score_task(self, builder: TextTaskBuilder, given: Given, pair: tuple[TextOrIds, TextOrIds]) -> ScoreTask:
        item, target = pair
        source, own = self._split_off_options(item, given)
        if own is not None:
            builder = self._score_builder(own)
        if starts_with_prefix(source, builder.options.prefix):
            self._warnings.warn(_PREFIX_TWICE)
        return builder.scoring_task(source, target)

    def _score_builder(self, given: Given) -> TextTaskBuilder:
        for name in given:
            if name in TEXT_OPTIONS and name not in SCORE_OPTIONS:
                usable = ", ".join(SCORE_OPTIONS)
                raise InputError(f"{name} has no effect on a score, so leave it out. The options are: {usable}.")
        return self.builder({**given, "num_beams": 1, "num_return_sequences": 1})  # whatever the defaults say

    def _split_off_options(self, item: TextOrIds, given: Given) -> tuple[TextOrIds, Given | None]:
        """Unpack a source such as {"text": ..., "num_beams": 4}, and merge its own options into the call's."""
        if not isinstance(item, Mapping) or "text" not in item:
            return item, None
        own = {name: value for name, value in item.items() if name != "text"}
        return item["text"], merge_options(self._manifest, given, own) if own else None


def _is_turbo(manifest: Manifest) -> bool:
    """Know large-v3-turbo by its name or, under another name, by its size. No other Whisper is near that size."""
    words = re.findall("[a-z]+", manifest.model.name.lower())
    return "turbo" in words or manifest.model.parameters in _TURBO_PARAMETERS


def _one_by_one(new_task: Callable[[Any], T], items: Iterable[Any]) -> Iterator[Callable[[], T]]:
    """Get a task maker for each item. Unlike a generator, `map` can go on after reading one item has raised."""
    return map(lambda item: partial(new_task, item), items)  # noqa: C417
