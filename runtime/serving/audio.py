"""POST /v1/audio/transcriptions and /v1/audio/translations, in OpenAI's format. Unsupported fields are refused."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import IO, Annotated, Any, Literal

import msgspec
from msgspec import Meta
from starlette.datastructures import FormData, UploadFile
from starlette.responses import Response

from specdec.runtime import InputError, Segment, Transcript, Word
from specdec.runtime.options import SPEECH_OPTIONS, parse_options
from specdec.runtime.options.clients import from_client
from specdec.runtime.serving.generate import ModelName
from specdec.runtime.serving.handler import ApiCall
from specdec.runtime.serving.models import ServedModel
from specdec.runtime.serving.transport import json_response
from specdec.runtime.speech.formats import TextFormat, lines_of

_TEXT_FORMATS: dict[str, tuple[TextFormat, str]] = {"srt": ("srt", "text/plain"), "vtt": ("vtt", "text/vtt")}
_UNSUPPORTED = {
    "include": "Log-probabilities per token are not supported, but verbose_json has their mean",
    "keywords": "Keywords are not supported, but prompt can hold them",
    "languages": "A list of languages is not supported, but language can name one",
    **dict.fromkeys(("known_speaker_names", "known_speaker_references"), "Telling speakers apart is not supported"),
}


class AudioRequest(msgspec.Struct, kw_only=True):
    """OpenAI's speech-to-text API, for a speech model. The body is a multipart form."""

    model: ModelName = None
    response_format: Annotated[
        Literal["json", "text", "srt", "vtt", "verbose_json"], Meta(description="default: json, without timestamps")
    ] = "json"
    timestamp_granularities: Annotated[
        tuple[Literal["word", "segment"], ...],
        Meta(description='what verbose_json lists: "segment" (default), "word" or both'),
    ] = ()
    stream: Annotated[bool, Meta(description="send each segment's text as a server-sent event")] = False
    chunking_strategy: Annotated[
        Literal["auto"] | None, Meta(description="detect voice activity, unless vad_filter is false")
    ] = None


@dataclass
class AudioUsage:
    seconds: int
    type: Literal["duration"] = "duration"


@dataclass
class TranscribedText:
    text: str
    usage: AudioUsage


@dataclass
class VerboseTranscript(TranscribedText):
    """The response for verbose_json. `timestamp_granularities` chooses which of the two lists it has."""

    task: str
    language: str
    duration: float
    segments: list[dict[str, Any]] | None = None
    words: list[Word] | None = None


@dataclass
class AudioCall(ApiCall[Transcript]):
    """A call to a speech model. It always opens a stream, which reads the upload so that the file can be closed."""

    file: IO[bytes]
    fields: AudioRequest

    def start(self) -> None:
        self.stream = self.model.decoder.atranscribe_iter(self.file, **self.options)

    async def decode(self) -> list[Transcript]:
        return [await self.stream.finish()]

    def piece_event(self, piece: Segment) -> Any:
        return {"type": "transcript.text.delta", "delta": piece.text}

    def last_events(self, result: Transcript) -> list[Any]:
        done = {"type": "transcript.text.done", "text": result.text, "finish_reason": result.finish_reason}
        return [done | _skipped_field(result)]

    def response(self, results: list[Transcript]) -> Response:
        (transcript,) = results
        # OpenAI's formats have no field to say that text was cut off or sound was skipped, so headers say it.
        headers = {
            "X-Finish-Reason": transcript.finish_reason,
            "X-Skipped-Seconds": f"{sum(each.end - each.start for each in transcript.skipped):g}",
            "X-Content-Type-Options": "nosniff",
        }
        text = transcript.text.strip()
        wanted = self.fields.response_format
        if wanted == "text":
            return Response(f"{text}\n", 200, headers, "text/plain")
        if wanted in _TEXT_FORMATS:
            kind, media_type = _TEXT_FORMATS[wanted]
            cues = lines_of(transcript.segments, kind, duration=transcript.duration)
            return Response("".join(cues), 200, headers, media_type)
        content = TranscribedText(text, AudioUsage(math.ceil(transcript.duration)))
        if wanted == "verbose_json":
            content = self._with_details(content, transcript)
        return json_response(_without_nulls(content) | _skipped_field(transcript), 200, headers)

    def _with_details(self, plain: TranscribedText, transcript: Transcript) -> VerboseTranscript:
        decoder = self.model.decoder
        speech = decoder.manifest.speech
        assert speech is not None
        task = self.options["task"]
        code = "en" if task == "translate" else transcript.language  # OpenAI gives the output's
        language = next((name for name, each in speech.language_names.items() if each == code), code)
        verbose = VerboseTranscript(plain.text, plain.usage, task, language, transcript.duration)
        if "segment" in (self.fields.timestamp_granularities or ["segment"]):
            verbose.segments = [_segment(number, each) for number, each in enumerate(transcript.segments)]
        if {**decoder.defaults, **self.options}.get("word_timestamps"):
            words = (word for segment in transcript.segments for word in segment.words or ())
            verbose.words = [replace(word, word=word.word.strip()) for word in words]  # OpenAI's have no space
        return verbose


def _without_nulls(content: object) -> dict[str, Any]:
    return {name: value for name, value in vars(content).items() if value is not None}


def _skipped_field(transcript: Transcript) -> dict[str, Any]:
    return {"skipped": transcript.skipped} if transcript.skipped else {}


def _segment(number: int, segment: Segment) -> dict[str, Any]:
    fields = {"id": number, **vars(segment)}
    del fields["words"]  # OpenAI lists them apart from the segments
    fields["tokens"] = fields.pop("token_ids")
    return fields


def _text_fields(form: FormData) -> Iterator[tuple[str, str]]:
    """Yield the fields that are not empty. A list arrives as one NAME[] per item, and is joined with commas."""
    for key in form:
        name = key.partition("[")[0]
        values = [value for value in form.getlist(key) if isinstance(value, str) and value]
        if name in _UNSUPPORTED:
            raise InputError(f"{_UNSUPPORTED[name]}. Leave out {name}.", name, "unsupported_parameter")
        if name == "chunking_strategy" and values and (key, values) != (name, ["auto"]):
            raise InputError('Voice detection has no settings. Leave out chunking_strategy, or send "auto".', name)
        if key != f"{name}[]" and (key != name or (len(values) > 1 and name != "timestamp_granularities")):
            raise InputError(
                f"{name:.80} is nested, or given twice. Send it once, and a list of lists as JSON text.",
                name[:80],
                "invalid_value" if name in (*SPEECH_OPTIONS, *AudioRequest.__struct_fields__) else "unknown_parameter",
            )
        if values:
            yield name, ",".join(values)


def parse_audio(form: FormData, model: ServedModel, task: str) -> AudioCall:
    upload = form.get("file")
    if not isinstance(upload, UploadFile):
        raise InputError(
            'Send the recording as the form\'s "file", with a file name. With curl: -F file=@talk.mp3',
            "file",
            "missing_required_parameter",
        )
    own: dict[str, Any] = {}
    options: dict[str, Any] = {"task": task}
    for name, value in _text_fields(form):
        if name == "timestamp_granularities":
            own[name] = value.split(",")
            if not set(own[name]) <= {"word", "segment"}:
                raise InputError(f'Bad timestamp_granularities {value!r:.80}. Send "word", "segment" or both.', name)
        elif name in AudioRequest.__struct_fields__:
            own[name] = value
        else:
            options |= parse_options({name: value}, for_speech=True)
    # At OpenAI, a temperature of 0 is the start of the usual fallback. Only the list [0] means that there is none.
    if options.get("temperature") == [0] and "[" not in str(form.get("temperature", "[]")):
        options["temperature"] = None
    try:
        fields = msgspec.convert(own, AudioRequest, strict=False)
    except msgspec.ValidationError as error:
        formats = "json, text, srt, vtt or verbose_json"
        message = f"{error!s:.120}. response_format is {formats}, and stream is true or false."
        raise InputError(message, "stream" if str(error).endswith("`$.stream`") else "response_format") from None
    if fields.chunking_strategy:
        options.setdefault("vad_filter", True)
    if fields.stream and fields.response_format not in ("json", "text"):
        raise InputError(f"A stream has only text. For {fields.response_format}, leave out stream.", "stream")
    if _needs_words(fields, options, model):
        options["word_timestamps"] = True
    return AudioCall(model, from_client(options, model.decoder.manifest), fields.stream, upload.file, fields)


def _needs_words(fields: AudioRequest, options: dict[str, Any], model: ServedModel) -> bool:
    """Words are timed if the request asks for them. Subtitles get them by default, since their cues break at words."""
    if "word" in fields.timestamp_granularities:
        if fields.response_format != "verbose_json":
            raise InputError(
                'Only verbose_json lists words. With timestamp_granularities "word", send that response_format.',
                "timestamp_granularities",
            )
        if options.get("word_timestamps", True) is not True:
            raise InputError(
                'timestamp_granularities "word" contradicts word_timestamps. Leave out word_timestamps.',
                "word_timestamps",
            )
        return True
    speech = model.decoder.manifest.speech
    is_chosen = "word_timestamps" in options or "word_timestamps" in model.decoder.defaults
    return fields.response_format in _TEXT_FORMATS and not is_chosen and bool(speech and speech.alignment_heads)
