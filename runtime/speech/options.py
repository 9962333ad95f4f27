"""The options of a transcription: those that only speech has, and the request options that apply to it."""

import reprlib
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple, TypedDict, get_args

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from specdec.engines.bundle.manifest import Manifest, SpeechInfo
from specdec.engines.errors import InputError
from specdec.runtime.advice import advice_on
from specdec.runtime.option_text import TextForm, form_of_type, text_form
from specdec.runtime.options import Options
from specdec.runtime.resolve import resolve_options, with_defaults

SpeechTask = Literal["transcribe", "translate"]
TASKS: tuple[SpeechTask, ...] = get_args(SpeechTask)
Temperature = Annotated[float, Meta(ge=0, le=100)]

LONGEST_PROMPT = 16_384  # characters


class SpeechOptions(msgspec.Struct, frozen=True, kw_only=True):
    language: Annotated[
        Annotated[str, Meta(max_length=64)] | None,
        Meta(description="the spoken language, such as en or german (default: detected where speech begins)"),
    ] = None
    task: Annotated[SpeechTask, Meta(description="transcribe (default), or translate into English")] = "transcribe"
    timestamps: Annotated[bool, Meta(description="time each segment (default), or give one for each window")] = True
    prompt: Annotated[
        str, Meta(description="text that came before the recording, to guide spelling", max_length=LONGEST_PROMPT)
    ] = ""
    condition_on_prev_tokens: Annotated[bool, Meta(description="give each window the text before it")] = False
    temperature: Annotated[
        Temperature | Annotated[tuple[Temperature, ...], Meta(min_length=1, max_length=16)],
        Meta(description="one, or a list to try in turn on a window that fails; 0 for no fallback"),
    ] = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
    compression_ratio_threshold: Annotated[
        float | None, Meta(description="a window fails if zlib shrinks its text more than this (default 2.4)")
    ] = 2.4
    logprob_threshold: Annotated[
        float | None, Meta(description="a window fails if its mean log-probability is lower (default -1)")
    ] = -1.0
    no_speech_threshold: Annotated[
        float | None, Meta(description="skip an unlikely window if its chance of no speech is higher (default 0.6)")
    ] = 0.6

    @property
    def temperatures(self) -> tuple[float, ...]:
        return self.temperature if isinstance(self.temperature, tuple) else (self.temperature,)


SPEECH_OPTION_TYPES = {field.name: field.type for field in msgspec.structs.fields(SpeechOptions)}


class TranscribeOptions(TypedDict, total=False):
    """What `Decoder.transcribe` takes. docs/speech.md describes them."""

    language: str | None
    task: SpeechTask
    timestamps: bool
    prompt: str | None
    condition_on_prev_tokens: bool
    temperature: float | Sequence[float]
    compression_ratio_threshold: float | None
    logprob_threshold: float | None
    no_speech_threshold: float | None
    # The rest are request options.
    draft_length: Literal["auto"] | int
    copy_only: bool
    timeout: float | None
    max_new_tokens: int | None
    no_repeat_ngram_size: int | None
    repetition_penalty: float | None
    suppress_tokens: Sequence[int] | None
    begin_suppress_tokens: Sequence[int] | None
    bad_words_ids: Sequence[Sequence[int]] | None
    num_beams: int | None
    length_penalty: float | None
    early_stopping: bool | Literal["never"] | None
    top_k: int | None
    top_p: float | None
    seed: int | None


TRANSCRIBE_OPTIONS = tuple(TranscribeOptions.__annotations__)
_SAMPLING = ("top_k", "top_p")  # which apply once a window falls back


class SpeechSettings(NamedTuple):
    speech: SpeechOptions  # with the language as its code
    request: Options


def resolve_settings(manifest: Manifest, given: Mapping[str, Any]) -> SpeechSettings:
    """The bundle's defaults, overridden by the caller's. `None` switches a threshold or a language off."""
    assert manifest.speech is not None
    own, shared = split_options(given)
    speech = _parsed(manifest.speech, manifest.speech.defaults | own)
    sampling = {name: shared.pop(name) for name in _SAMPLING if name in shared}
    request = resolve_options(manifest, shared | {"do_sample": False})
    if sampling:
        sampled = resolve_options(manifest, sampling | {"do_sample": True})
        request = replace(request, top_k=sampled.top_k, top_p=sampled.top_p)
    return SpeechSettings(speech, request)


def split_options(given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those that only speech has, and the request options."""
    for name in given:
        _require_known(str(name))
    own = {name: value for name, value in given.items() if name in SPEECH_OPTION_TYPES}
    return own, {name: value for name, value in given.items() if name not in own}


def option_form(name: str) -> TextForm:
    """How any option of a transcription is typed."""
    _require_known(name)
    return form_of_type(SPEECH_OPTION_TYPES[name]) if name in SPEECH_OPTION_TYPES else text_form(name)


def _require_known(name: str) -> None:
    if name not in TRANSCRIBE_OPTIONS:
        raise InputError(
            f"A transcription has no option {name:.80}. {advice_on(name[:80], TRANSCRIBE_OPTIONS, for_speech=True)}"
        )


def with_any_defaults(manifest: Manifest, defaults: Mapping[str, Any]) -> Manifest:
    """`with_defaults`, for a bundle of text or of speech."""
    if manifest.speech is None:
        return with_defaults(manifest, defaults)
    own, shared = split_options(defaults)
    return with_defaults(replace(manifest, speech=speech_defaults(manifest.speech, own)), shared)


def speech_defaults(speech: SpeechInfo, own: Mapping[str, Any]) -> SpeechInfo:
    """With further defaults among the options that only speech has."""
    merged = {**speech.defaults, **own}
    checked = _parsed(speech, merged)
    return replace(speech, defaults={name: getattr(checked, name) for name in merged})


def _parsed(speech: SpeechInfo, values: Mapping[str, Any]) -> SpeechOptions:
    converted = {}
    for name, value in values.items():
        plain = value.tolist() if hasattr(value, "tolist") else value
        if plain is None and not name.endswith("threshold"):
            continue
        try:
            converted[name] = msgspec.convert(plain, SPEECH_OPTION_TYPES[name])
        except msgspec.ValidationError as error:
            expected = f"Expected {' or '.join(TASKS)}" if name == "task" else str(error).replace("`", "")
            raise InputError(f"Bad option {name}={reprlib.repr(value)}. {expected}.") from None
    options = SpeechOptions(**converted)
    if options.task not in (speech.tasks or ["transcribe"]):
        raise InputError(f"This model cannot {options.task}. Use a multilingual one, such as openai/whisper-base.")
    return options if options.language is None else replace(options, language=_language_code(speech, options.language))


def _language_code(speech: SpeechInfo, language: str) -> str:
    """From a code, a name, Whisper's own token, or a tag such as pt-BR."""
    known = speech.languages or ["en"]
    written = language.strip().strip("<|>")
    spelt = written.lower()
    for code in (written, speech.language_names.get(spelt), spelt.replace("_", "-").partition("-")[0]):
        if code is not None and code in known:
            return code
    raise InputError(
        f"This model does not know the language {language!r}. Leave it out, or give one of: {', '.join(known)}."
    )
