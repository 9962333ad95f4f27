"""What a Decoder does before and after decoding: a call's sources become tasks, and its likely mistakes get a word."""

import logging
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any

from specdec.engines.bundle.manifest import Manifest
from specdec.engines.errors import InputError
from specdec.runtime.option_types import ScoreOptions
from specdec.runtime.options import OPTION_TYPES, Options
from specdec.runtime.request_maker import RequestMaker
from specdec.runtime.resolve import overridden, resolve_options
from specdec.runtime.result import Result
from specdec.runtime.speech.audio import Audio
from specdec.runtime.speech.options import resolve_settings
from specdec.runtime.speech.transcription import Transcription
from specdec.runtime.tasks import Task
from specdec.runtime.text.sentences import has_several_sentences, seems_wrapped
from specdec.runtime.text.sources import TextOrIds, required, starts_with_prefix
from specdec.runtime.text.tokenized import Sources, each_source
from specdec.runtime.text.tokenizer import Tokenizer

log = logging.getLogger("specdec")

_FAR_SHORTER = 0.65  # of the source's tokens; a whole translation seldom has fewer, and one sentence of two often
_LOST_SENTENCES = (
    "A source of several sentences gave a far shorter output. Translation models often drop all but one sentence: "
    'pass split="sentences" (--split sentences).'
)
_WRAPPED = (
    "A text seems to be wrapped to a width. A line break ends a sentence, so its sentences are decoded in pieces. "
    "Join the lines of each paragraph first."
)

Given = Mapping[str, Any]  # options, as the caller wrote them


class Intake:
    def __init__(self, manifest: Manifest, tokenizer: Tokenizer | None, slots: int) -> None:
        """The manifest holds the Decoder's own defaults too."""
        self._manifest = manifest
        self._tokenizer = tokenizer
        self._slots = slots
        self._warned: set[str] = set()

    def to_generate(self, sources: Sources, given: Given) -> Iterator[Task]:
        """Each is made when it is asked for. A bad source raises InputError, and the next may still be asked for."""
        shared = self.maker(given)

        def task(item: TextOrIds) -> Task:
            source, own = self._with_options(item, given)
            maker = shared if own is None else self.maker(own)
            self._check_prefix(source, maker)
            if maker.options.split != "none" and isinstance(source, str) and seems_wrapped(source):
                self._warn_once(_WRAPPED)
            return maker.task(source)

        return map(task, each_source(sources))  # a generator would end at its first error

    def to_score(self, sources: Sources, targets: Sources, given: Given) -> Iterator[Task]:
        """As `to_generate`."""
        shared = self._scoring_maker(given)
        all_sources = list(each_source(sources))
        all_targets = list(each_source(targets))
        if len(all_sources) != len(all_targets):
            raise InputError(f"There are {len(all_sources)} sources and {len(all_targets)} targets. Give one for each.")

        def task(item: TextOrIds, target: TextOrIds) -> Task:
            source, own = self._with_options(item, given)
            maker = shared if own is None else self._scoring_maker(own)
            self._check_prefix(source, maker)
            return maker.scoring_task(source, target)

        return map(task, all_sources, all_targets)

    def tokenize(self, item: TextOrIds, given: Given) -> list[int]:
        source, own = self._with_options(item, given)
        return list(self.maker(own or given).read(source).source.inputs)

    def to_transcribe(self, audio: Audio, given: Given) -> Callable[[], Transcription]:
        """The options are checked now, and the recording is read by the call that this returns."""
        if self._manifest.speech is None:
            raise InputError(f"{self._manifest.model.name} reads text. To transcribe, export a Whisper model.")
        settings = resolve_settings(self._manifest, given)
        self._check_beams(settings.request.num_beams)
        return partial(Transcription, self._manifest, required(self._tokenizer), settings, audio)

    def check_defaults(self) -> None:
        self._check_beams(resolve_options(self._manifest, {}).num_beams)

    def result(self, task: Task) -> Result:
        result = task.result()
        if _LOST_SENTENCES not in self._warned and _may_have_lost_sentences(task, result):
            self._warn_once(_LOST_SENTENCES)
        return result

    def maker(self, given: Given) -> RequestMaker:
        return self._new_maker(given) if given else self._default_maker

    @cached_property
    def _default_maker(self) -> RequestMaker:
        return self._new_maker({})

    def _new_maker(self, given: Given) -> RequestMaker:
        options = self._text_options(given)
        self._check_beams(options.num_beams)
        return RequestMaker(self._manifest, self._tokenizer, options)

    def _text_options(self, given: Given) -> Options:
        if self._manifest.speech is not None:
            raise InputError(
                f"{self._manifest.model.name} reads audio, and not text. "
                "Use transcribe, specdec transcribe or /v1/audio/transcriptions."
            )
        return resolve_options(self._manifest, given)

    def _check_beams(self, beams: int) -> None:
        if beams > self._slots:
            raise InputError(
                f"num_beams={beams} needs a slot for each, and this Decoder has {self._slots}. "
                "Lower it, or raise max_batch_size."
            )
        if beams > 1:
            self._warn_once("Beam search runs without speculation, so it is slower than greedy decoding.")

    def _scoring_maker(self, given: Given) -> RequestMaker:
        usable = ScoreOptions.__annotations__
        for name in given:
            if name in OPTION_TYPES and name not in usable:
                raise InputError(f"{name} has no bearing on a score. Leave it out. These do: {', '.join(usable)}.")
        return RequestMaker(self._manifest, self._tokenizer, self._text_options(given))

    def _with_options(self, item: TextOrIds, given: Given) -> tuple[TextOrIds, Given | None]:
        """The source itself. If it carries options, also those together with the call's."""
        if not isinstance(item, Mapping) or "text" not in item:
            return item, None
        own = {name: value for name, value in item.items() if name != "text"}
        return item["text"], overridden(self._manifest, given, own) if own else None

    def _check_prefix(self, source: TextOrIds, maker: RequestMaker) -> None:
        if starts_with_prefix(source, maker.options.prefix):
            self._warn_once(
                "A text already starts with the prefix, so the model reads it twice. "
                'Leave it out of your texts, or pass prefix="" (--prefix "").'
            )

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning(message)


def _may_have_lost_sentences(task: Task, result: Result) -> bool:
    if task.translated is None or result.finish_reason == "stop":
        return False
    source = task.requests[0].source
    if len(result.token_ids) >= _FAR_SHORTER * (source.encoded_length - source.copy_start):
        return False
    return has_several_sentences(task.translated)
