"""Every option is declared here once, with its type, default, limits and description.

Type checkers read the TypedDicts. The checks at run time, the command line's flags and the HTTP schema all come from
the same annotations, through TEXT_OPTIONS and SPEECH_OPTIONS.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial, reduce
from itertools import chain
from operator import or_
from types import NoneType, SimpleNamespace
from typing import TYPE_CHECKING, Annotated, Any, Literal, Protocol, TypedDict, get_args, get_type_hints

from msgspec import Meta

from specdec.engines.errors import InputError
from specdec.runtime.options.advice import advice_on

MAX_TOP_LOGPROBS = 20
MAX_STOP_STRINGS = 64


class _Tensor(Protocol):
    def tolist(self) -> Any: ...


Ids = Sequence[int] | _Tensor
Count = Annotated[int, Meta(ge=0)]
SpeechTask = Literal["transcribe", "translate"]

# A caller may pass any sequence or tensor. At run time it is checked, and converted to a tuple.
if TYPE_CHECKING:
    _Ids = Ids
    _Words = Sequence[Ids]
    _Biases = Sequence[Sequence[Sequence[int] | float]] | Mapping[tuple[int, ...], float]
    _Stops = str | Sequence[str]
    _Temperatures = float | Sequence[float]
else:
    _Ids = tuple[Count, ...]
    _Word = Annotated[_Ids, Meta(min_length=1)]
    _Words = tuple[_Word, ...]
    _Biases = tuple[tuple[_Word, Annotated[float, Meta(le=1e9)]], ...]
    _Stop = Annotated[str, Meta(min_length=1, max_length=256)]
    _Stops = _Stop | tuple[_Stop, ...]
    _Temperature = Annotated[float, Meta(ge=0, le=100)]
    _Temperatures = _Temperature | Annotated[tuple[_Temperature, ...], Meta(min_length=1, max_length=16)]


class Option:
    """The declaration of one option.

    Args:
        group: The heading that it has in a command's help.
        description: Its text in that help, and in the HTTP schema.
        default: Its value if neither the bundle nor the caller sets it.
        off: The value that `None` stands for, if that is not the default.
        max_items: The longest list that a caller may pass. A bundle's own defaults may be longer.
        expected: What an error message asks for, where the type alone would read badly.
        constraints: msgspec's constraints on the value, such as `ge=0`.
    """

    name: str
    type: Any  # the annotation without None, and with the constraints

    def __init__(
        self,
        group: str,
        description: str,
        default: Any = None,
        *,
        off: Any = ...,
        max_items: int | None = None,
        expected: str | None = None,
        **constraints: Any,
    ) -> None:
        self.group = group
        self.description = description
        self.default = default
        self.off = default if off is ... else off
        self.max_items = max_items
        self.expected = expected
        self.constraints = constraints


_input = partial(Option, "input")
_output = partial(Option, "output")
_length = partial(Option, "length and stopping")
_rule = partial(Option, "logits processors")
_speculation = partial(Option, "speculation")
_beams = partial(Option, "beam search")
_sampling = partial(Option, "sampling")
_speech = partial(Option, "speech")
_stops = partial(
    _length, default=(), max_items=MAX_STOP_STRINGS, expected="a text of 1 to 256 characters, or a list of them"
)


class _TimeoutOption(TypedDict, total=False):
    timeout: Annotated[float | None, _length("fail an input after this many seconds", gt=0)]


class _DecodingOptions(_TimeoutOption, total=False):
    """The options that text and speech share."""

    draft_length: Annotated[
        Literal["auto"] | Count | None,
        _speculation(
            "auto (default), or the most tokens to draft in a step; 0 turns speculation off",
            "auto",
            expected='"auto" or a whole number from 0',
        ),
    ]
    copy_only: Annotated[bool | None, _speculation("draft only by copying, even with a neural drafter", False)]

    max_new_tokens: Annotated[int | None, _length("stop after this many tokens", ge=1)]

    no_repeat_ngram_size: Annotated[Count | None, _rule("never repeat an n-gram of this size; 0 for no rule", 0)]
    repetition_penalty: Annotated[
        float | None, _rule("penalize tokens that were already output; 1 for no penalty", 1.0, ge=1e-6, le=1e6)
    ]
    suppress_tokens: Annotated[_Ids | None, _rule("never output these ids", (), max_items=65_536)]
    begin_suppress_tokens: Annotated[_Ids | None, _rule("never begin with these ids", (), max_items=65_536)]
    bad_words_ids: Annotated[
        _Words | None,
        _rule(
            "never output these sequences of ids",
            (),
            max_items=16_384,
            expected="a list of lists of token ids, none of them empty",
        ),
    ]

    num_beams: Annotated[int | None, _beams("search with this many beams, without speculation; 1 is greedy", 1, ge=1)]
    length_penalty: Annotated[
        float | None, _beams("divide a beam's score by its length to this power", 1.0, ge=-10, le=10)
    ]
    early_stopping: Annotated[
        bool | Literal["never"] | None,
        _beams("true, false or never, as in transformers", False, expected='True, False or "never"'),
    ]

    top_k: Annotated[Count | None, _sampling("sample among this many best tokens; 0 for all", 50, off=0)]
    top_p: Annotated[
        float | None, _sampling("sample among the best tokens that add up to this probability", 1.0, ge=0, le=1)
    ]
    seed: Annotated[Count | None, _sampling("make sampling repeatable")]


class ScoreOptions(_TimeoutOption, total=False):
    """The keyword arguments of `Decoder.score`.

    Pass `None` to ignore the bundle's or the Decoder's default for an option.
    """

    prefix: Annotated[str | None, _input("put this before each text, in place of the bundle's prefix", "")]
    source_lang: Annotated[str | None, _input("the source's language code, for a multilingual model")]
    target_lang: Annotated[str | None, _input("the output's language code, for a multilingual model")]
    truncate: Annotated[bool | None, _input("cut a source that is too long", False)]
    eos_token_id: Annotated[Count | _Ids | None, _length("end at any of these ids", (), max_items=256)]
    decoder_start_token_id: Annotated[Count | None, _rule("start the decoder from this id")]
    forced_bos_token_id: Annotated[Count | None, _rule("begin the output with this id")]


class RequestOptions(ScoreOptions, _DecodingOptions, total=False):
    """The keyword arguments of `Decoder.generate` and its variants.

    Pass `None` to ignore the bundle's or the Decoder's default for an option.
    """

    split: Annotated[
        Literal["auto", "sentences", "none"] | None,
        _input(
            "sentences decodes each sentence separately, auto (default) does so for a translation, and none never does",
            "auto",
            off="none",
            expected='"auto", "sentences" or "none"',
        ),
    ]
    split_lang: Annotated[
        str | None, _input("split by the rules of this language, such as de (default: the source's, or English)")
    ]
    protect: Annotated[
        bool | Literal["auto"] | None,
        _input(
            "keep placeholders, tags, code, paths, URLs and unknown characters unchanged (default: in a translation)",
            "auto",
            off=False,
            expected='True, False or "auto"',
        ),
    ]

    target_prefix: Annotated[str | _Ids | None, _output("begin each output with this", ())]
    num_return_sequences: Annotated[int | None, _output("return this many samples or best beams", 1, ge=1)]
    logprobs: Annotated[bool | None, _output("return each token's log-probability", False)]
    top_logprobs: Annotated[
        Count | None, _output("also return this many most likely tokens at each position", 0, le=MAX_TOP_LOGPROBS)
    ]
    skip_special_tokens: Annotated[bool | None, _output("leave special tokens out of the text (default)", True)]

    max_length: Annotated[int | None, _length("like max_new_tokens, but counting the start token", ge=2)]
    min_new_tokens: Annotated[Count | None, _length("allow no end token before this many tokens")]
    min_length: Annotated[Count | None, _length("like min_new_tokens, but counting the start token", 0)]
    forced_eos_token_id: Annotated[
        Count | _Ids | None, _length("put this id last when the length runs out", (), max_items=256)
    ]
    stop_strings: Annotated[_Stops | None, _stops("end with the token that completes this text, or any of a list")]
    stop_before: Annotated[_Stops | None, _stops("end the output where this text, or any of a list, would begin")]

    sequence_bias: Annotated[
        _Biases | None,
        _rule(
            "add to the logit of a sequence's last id, as in [[[5, 6], -2.5]]",
            (),
            max_items=16_384,
            expected="pairs of token ids and a bias up to 1e9, such as [[[5, 6], -2.5]]",
        ),
    ]

    beta: Annotated[
        int | None, _speculation("accept a drafted token that is among this many best; 1 is lossless", 1, ge=1)
    ]
    tau: Annotated[
        float | None, _speculation("with beta, the largest log-probability gap to the best token", math.inf, ge=0)
    ]

    renormalize_logits: Annotated[bool | None, _beams("normalize again after the logits processors", False)]

    do_sample: Annotated[bool | None, _sampling("sample from the model's distribution", False)]
    temperature: Annotated[
        float | None,
        _sampling(
            "divide the logits by this before sampling",
            1.0,
            ge=1e-6,
            le=1e6,
            expected="a number above 0. For greedy decoding, leave do_sample off",
        ),
    ]


class TranscribeOptions(_DecodingOptions, total=False):
    """The keyword arguments of `Decoder.transcribe` and its variants.

    Pass `None` to ignore the bundle's or the Decoder's default for an option.
    """

    language: Annotated[
        str | None, _speech("the spoken language, such as en or german (default: detect it)", max_length=64)
    ]
    multilingual: Annotated[bool | None, _speech("detect the language again in each window", False)]
    task: Annotated[
        SpeechTask | None,
        _speech("transcribe (default), or translate into English", "transcribe", expected="transcribe or translate"),
    ]
    vad_filter: Annotated[
        bool | None, _speech("detect voice activity, and decode only the stretches with speech (default)", True)
    ]
    audio_track: Annotated[Count | None, _speech("the sound track to read, counted from 0 (default: the first)")]
    timestamps: Annotated[bool | None, _speech("time each segment (default), or give one segment per window", True)]
    word_timestamps: Annotated[bool | None, _speech("time each word too", False)]
    prompt: Annotated[
        str | None, _speech("text that came before the recording, to guide spelling", "", max_length=16_384)
    ]
    condition_on_prev_tokens: Annotated[bool | None, _speech("give each window the text before it", False)]
    temperature: Annotated[
        _Temperatures | None,
        _speech(
            "a temperature, or a list to try in turn when a window fails a threshold; 0 for no fallback",
            (0.0, 0.2, 0.4, 0.6, 0.8, 1.0),
        ),
    ]
    compression_ratio_threshold: Annotated[
        float | None, _speech("a window fails if zlib shrinks its text more than this (default 2.4)", 2.4, off=None)
    ]
    logprob_threshold: Annotated[
        float | None, _speech("a window fails if its mean log-probability is lower (default -1)", -1.0, off=None)
    ]
    no_speech_threshold: Annotated[
        float | None,
        _speech(
            "skip a window that fails a threshold if its no-speech probability is above this (default 0.6)",
            0.6,
            off=None,
        ),
    ]


def _declared_in(typed_dict: type) -> dict[str, Option]:
    """Collect a TypedDict's options by name, and list them in its docstring for `help()`."""
    options = {}
    for name, annotation in get_type_hints(typed_dict, include_extras=True).items():
        nullable, option = get_args(annotation)
        members = [member for member in get_args(nullable) if member is not NoneType]
        option.name = name
        option.type = Annotated[reduce(or_, members), Meta(description=option.description, **option.constraints)]
        options[name] = option
    lines = [f"        {name}: {option.description}\n" for name, option in options.items()]
    typed_dict.__doc__ = f"{str(typed_dict.__doc__).rstrip()}\n\n    Options:\n{''.join(lines)}    "
    return options


SCORE_OPTIONS = _declared_in(ScoreOptions)
TEXT_OPTIONS = _declared_in(RequestOptions)
SPEECH_OPTIONS = _declared_in(TranscribeOptions)
# These include temperature, which speech declares with another type and default.
SPEECH_ONLY = [name for name, option in SPEECH_OPTIONS.items() if option is not TEXT_OPTIONS.get(name)]
ALL_OPTIONS = SPEECH_OPTIONS | TEXT_OPTIONS  # with the temperature for text
# With these, the model reads a text exactly as transformers would give it.
AS_IN_TRANSFORMERS: Mapping[str, Any] = {"split": "none", "protect": False}
_DEFAULTS = {name: option.default for name, option in ALL_OPTIONS.items()}


def find_option(name: str, for_speech: bool = False) -> Option:
    """Get an option's declaration, or raise an error that suggests what the caller may have meant."""
    known = SPEECH_OPTIONS if for_speech else TEXT_OPTIONS
    if name in known:
        return known[name]
    name = str(name)[:80]
    problem = "A transcription has no option" if for_speech else "Unknown or unsupported option"
    raise InputError(f"{problem} {name}. {advice_on(name, known, for_speech)}", name, "unknown_parameter")


class Options(SimpleNamespace):
    """The value of every option, as attributes. `resolve_options` makes one for a call. Use `replace` to vary it."""

    def __init__(self, **values: Any) -> None:
        if unknown := values.keys() - _DEFAULTS.keys():
            raise TypeError(f"No such options: {unknown}")
        super().__init__(**_DEFAULTS | values)

    @classmethod
    def of(cls, checked: Mapping[str, Any]) -> "Options":
        """Take values that `check_options` has passed, without a bundle's defaults."""
        return cls(**{name: value for name, value in checked.items() if value is not None})

    def replace(self, **changes: Any) -> "Options":
        return Options(**vars(self) | changes)

    def max_tokens(self, limit: int) -> int:
        """Get the most new tokens that the options allow, or the bundle's `limit` if they set no maximum."""
        if self.max_new_tokens is not None:
            return int(self.max_new_tokens)
        return limit if self.max_length is None else int(self.max_length - 1)

    @property
    def min_tokens(self) -> int:
        return int(self.min_length - 1 if self.min_new_tokens is None else self.min_new_tokens)


def token_ids(value: Any) -> tuple[int, ...]:
    """Get every id in an option's value, which may be None, one id, a list or a list of lists."""
    if isinstance(value, int):
        return (value,)
    if value and not isinstance(value[0], int):
        return tuple(chain.from_iterable(value))
    return tuple(value or ())
