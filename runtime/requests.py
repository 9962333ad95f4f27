"""Turn a call's inputs into tasks, which yield the requests to decode. Warn about common mistakes on the way."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial

from specdec.engines.bundle.manifest import Manifest
from specdec.engines.errors import InputError
from specdec.runtime.calls import Inputs
from specdec.runtime.options import TEXT_OPTIONS, Options, merge_options, resolve_options
from specdec.runtime.options.resolve import Given
from specdec.runtime.options.schema import SCORE_OPTIONS
from specdec.runtime.result import Result, Score, Transcript
from specdec.runtime.speech.audio import Audio, is_one_recording
from specdec.runtime.speech.transcription import Transcription
from specdec.runtime.text.sentences import seems_wrapped
from specdec.runtime.text.sources import Sources, TextOrIds, each_source, required, starts_with_prefix
from specdec.runtime.text.tasks import OneTimeWarnings, ScoreTask, TextTask, TextTaskMaker
from specdec.runtime.text.tokenizer import Tokenizer

_WRAPPED = (
    "A text seems to be wrapped to a width. A line break ends a sentence, so its sentences are decoded in pieces. "
    "Join the lines of each paragraph first."
)
_PREFIX_TWICE = (
    "A text already starts with the prefix, so the model reads it twice. "
    'Leave it out of your texts, or pass prefix="" (--prefix "").'
)


class TaskFactory:
    """Makes one Decoder's tasks. Methods for several inputs check the options at once, and each input in its turn."""

    def __init__(self, manifest: Manifest, tokenizer: Tokenizer | None, defaults: Given, slots: int) -> None:
        self._manifest = manifest
        self._tokenizer = tokenizer
        self._defaults = defaults
        self._slots = slots
        self._warnings = OneTimeWarnings()
        self._default_maker: TextTaskMaker | None = None  # for calls without options

    def options(self, given: Given) -> Options:
        """Resolve a call's options against the Decoder's defaults."""
        options = resolve_options(self._manifest, given, self._defaults)
        if options.num_beams > self._slots:
            raise InputError(
                f"num_beams={options.num_beams} needs a slot for each beam, and this Decoder has {self._slots}. "
                "Lower it, or raise max_batch_size."
            )
        if options.num_beams > 1:
            self._warnings.warn("Beam search runs without speculation, so it is slower than greedy decoding.")
        return options

    def generation(self, item: TextOrIds, given: Given, shared: TextTaskMaker | None = None) -> TextTask:
        """Make the task for one source. `shared` is the maker for `given`, if the caller already has it."""
        source, own = self._split_off_options(item, given)
        maker = shared if shared and own is given else self.maker(own)
        if starts_with_prefix(source, maker.options.prefix):
            self._warnings.warn(_PREFIX_TWICE)
        if maker.options.split != "none" and isinstance(source, str) and seems_wrapped(source):
            self._warnings.warn(_WRAPPED)
        return maker.task(source)

    def generations(self, sources: Sources, given: Given) -> Inputs[Result]:
        shared = self.maker(given)
        # A generator would end at the first error in reading `sources`. `map` can go on after it.
        return map(lambda item: partial(self.generation, item, given, shared), each_source(sources))  # noqa: C417

    def scoring(
        self, item: TextOrIds, target: TextOrIds, given: Given, shared: TextTaskMaker | None = None
    ) -> ScoreTask:
        source, own = self._split_off_options(item, given)
        maker = shared if shared and own is given else self._scoring_maker(own)
        if starts_with_prefix(source, maker.options.prefix):
            self._warnings.warn(_PREFIX_TWICE)
        return maker.scoring_task(source, target)

    def scorings(self, sources: Sources, targets: Sources, given: Given) -> Inputs[Score]:
        shared = self._scoring_maker(given)
        all_sources = list(each_source(sources))
        all_targets = list(each_source(targets))
        if len(all_sources) != len(all_targets):
            raise InputError(f"There are {len(all_sources)} sources and {len(all_targets)} targets. Give one for each.")
        pairs = zip(all_sources, all_targets, strict=True)
        return (partial(self.scoring, source, target, given, shared) for source, target in pairs)

    def transcriber(self, given: Given) -> Callable[[Audio], Transcription]:
        """Check the options now. The function that is returned reads a recording."""
        if self._manifest.speech is None:
            raise InputError(f"{self._manifest.model.name} reads text. To transcribe, export a Whisper model.")
        return partial(Transcription, self._manifest, required(self._tokenizer), self.options(given))

    def transcriptions(self, recordings: Iterable[Audio], given: Given) -> Inputs[Transcript]:
        transcriber = self.transcriber(given)
        if is_one_recording(recordings):
            kind = type(recordings).__name__
            raise InputError(f"Expected a list of recordings, not a {kind}. For one recording, use transcribe.")
        return (partial(transcriber, audio) for audio in recordings)

    def tokenize(self, item: TextOrIds, given: Given) -> list[int]:
        source, own = self._split_off_options(item, given)
        return list(self.maker(own).read(source).source.inputs)

    def maker(self, given: Given) -> TextTaskMaker:
        if not given and self._default_maker is not None:
            return self._default_maker
        if self._manifest.speech is not None:
            raise InputError(
                f"{self._manifest.model.name} reads audio, and not text. "
                "Use transcribe, specdec transcribe or /v1/audio/transcriptions."
            )
        maker = TextTaskMaker(self._manifest, self._tokenizer, self.options(given), self._warnings)
        if not given:
            self._default_maker = maker
        return maker

    def _scoring_maker(self, given: Given) -> TextTaskMaker:
        for name in given:
            if name in TEXT_OPTIONS and name not in SCORE_OPTIONS:
                usable = ", ".join(SCORE_OPTIONS)
                raise InputError(f"{name} has no bearing on a score. Leave it out. These do: {usable}.")
        return self.maker({**given, "num_beams": 1, "num_return_sequences": 1})  # whatever the defaults say

    def _split_off_options(self, item: TextOrIds, given: Given) -> tuple[TextOrIds, Given]:
        """Return the source and its options. A source such as {"text": ..., "num_beams": 4} adds to the call's."""
        if not isinstance(item, Mapping) or "text" not in item:
            return item, given
        own = {name: value for name, value in item.items() if name != "text"}
        return item["text"], merge_options(self._manifest, given, own) if own else given
