"""The request options. The command line's flags, their help and the HTTP schema all come from here."""

import math
import reprlib
from collections.abc import Mapping
from itertools import chain
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from specdec.engines.bundle.manifest import Positive
from specdec.engines.errors import InputError
from specdec.runtime.advice import advice_on

Count = Annotated[int, Meta(ge=0)]
TokenIds = tuple[Count, ...]
Word = Annotated[TokenIds, Meta(min_length=1)]
StopString = Annotated[str, Meta(min_length=1, max_length=256)]

MOST_TOP_LOGPROBS = 20
_LOWEST_BIAS = -1e30  # in place of minus infinity, which JSON cannot hold


def _about(description: str, **constraints: Any) -> Meta:
    return Meta(description=description, **constraints)


class Options(msgspec.Struct, frozen=True, kw_only=True):
    draft_length: Annotated[
        Literal["auto"] | Count, _about("auto (default), or the most tokens to draft in a step; 0 for none")
    ] = "auto"
    copy_only: Annotated[bool, _about("draft only by copying, even if the bundle has a neural drafter")] = False
    beta: Annotated[Positive, _about("accept a drafted token among this many best; 1 (default) is lossless")] = 1
    tau: Annotated[float, _about("with beta, it must also be this near the best in log-probability", ge=0)] = math.inf

    prefix: Annotated[str, _about("put this before each text, in place of the bundle's prefix")] = ""
    target_prefix: Annotated[str | TokenIds, _about("begin each output with this")] = ()
    source_lang: Annotated[str | None, _about("the source's language code, for a multilingual model")] = None
    target_lang: Annotated[str | None, _about("the output's language code, for a multilingual model")] = None
    split: Annotated[
        Literal["none", "sentences"], _about("none (default), or sentences: decode each apart, and join them")
    ] = "none"
    split_lang: Annotated[
        str | None, _about("split by the rules of this language, such as de (default: the source's, or English)")
    ] = None
    stop_before: Annotated[
        StopString | tuple[StopString, ...], _about("end the output where this text, or any of a list, would begin")
    ] = ()
    truncate: Annotated[bool, _about("cut a source that is too long")] = False
    logprobs: Annotated[bool, _about("give each token's log-probability")] = False
    top_logprobs: Annotated[
        int, _about("give this many of the likeliest tokens at each position, and logprobs", ge=0, le=MOST_TOP_LOGPROBS)
    ] = 0
    timeout: Annotated[
        Annotated[float, Meta(gt=0)] | None, _about("fail a text that takes more seconds than this, waiting included")
    ] = None

    # The rest are as in transformers.
    max_new_tokens: Annotated[Positive | None, _about("stop after this many tokens")] = None
    max_length: Annotated[Annotated[int, Meta(ge=2)] | None, _about("the same, counting the start token")] = None
    min_new_tokens: Annotated[Count | None, _about("allow no end token before this many tokens")] = None
    min_length: Annotated[Count, _about("the same, counting the start token")] = 0
    eos_token_id: Annotated[Count | TokenIds, _about("end at any of these ids")] = ()
    decoder_start_token_id: Annotated[Count | None, _about("start the decoder from this id")] = None
    forced_bos_token_id: Annotated[Count | None, _about("begin with this id")] = None
    forced_eos_token_id: Annotated[Count | TokenIds, _about("put this id last when the length runs out")] = ()
    no_repeat_ngram_size: Annotated[Count, _about("never repeat this many tokens in a row; 0 for no rule")] = 0
    repetition_penalty: Annotated[
        float, _about("penalize tokens that were already output; 1 for no rule", ge=1e-6, le=1e6)
    ] = 1.0
    suppress_tokens: Annotated[TokenIds, _about("never output these ids")] = ()
    begin_suppress_tokens: Annotated[TokenIds, _about("never begin with these ids")] = ()
    bad_words_ids: Annotated[tuple[Word, ...], _about("never output these sequences of ids")] = ()
    sequence_bias: Annotated[
        tuple[tuple[Word, Annotated[float, Meta(le=1e9)]], ...],
        _about("add to the logit of a sequence's last id, as in [[[5, 6], -2.5]]"),
    ] = ()
    stop_strings: Annotated[
        StopString | tuple[StopString, ...], _about("end with the token that completes this text, or any of a list")
    ] = ()
    skip_special_tokens: Annotated[bool, _about("leave special tokens out of the text (default)")] = True

    num_beams: Annotated[Positive, _about("search with this many beams, without speculation; 1 is greedy")] = 1
    num_return_sequences: Annotated[Positive, _about("give this many samples, or of the best beams")] = 1
    length_penalty: Annotated[
        float, _about("with beams, divide a score by its length to this power", ge=-10, le=10)
    ] = 1.0
    early_stopping: Annotated[bool | Literal["never"], _about("with beams: true, false or never")] = False
    renormalize_logits: Annotated[bool, _about("with beams, normalize again after the rules")] = False

    do_sample: Annotated[bool, _about("sample from the model's distribution")] = False
    temperature: Annotated[float, _about("when sampling, divide the logits by this", ge=1e-6, le=1e6)] = 1.0
    top_k: Annotated[Count, _about("when sampling, draw among this many best; 0 for all")] = 50
    top_p: Annotated[float, _about("when sampling, draw among the best that have this probability", ge=0, le=1)] = 1.0
    seed: Annotated[Count | None, _about("make sampling repeatable")] = None

    def max_tokens(self, limit: int) -> int:
        """New tokens, by whichever option is set, and otherwise the bundle's `limit`."""
        if self.max_new_tokens is not None:
            return self.max_new_tokens
        return limit if self.max_length is None else self.max_length - 1

    @property
    def min_tokens(self) -> int:
        return self.min_length - 1 if self.min_new_tokens is None else self.min_new_tokens


OPTION_TYPES = {field.name: field.type for field in msgspec.structs.fields(Options)}

# For the options whose type alone would make a poor message.
_EXPECTED = {
    "draft_length": '"auto" or a whole number from 0',
    "temperature": "a number above 0. For greedy decoding, leave do_sample off",
    "early_stopping": 'True, False or "never"',
    "bad_words_ids": "a list of lists of token ids, none of them empty",
    "sequence_bias": "pairs of token ids and a bias up to 1e9, such as [[[5, 6], -2.5]]",
    **dict.fromkeys(("stop_strings", "stop_before"), "a text of 1 to 256 characters, or a list of them"),
    "split": '"none" or "sentences"',
}


def parse_options(values: Mapping[str, Any]) -> Options:
    """Check each value against its type. One that is None is left at its default."""
    return Options(**{name: value for name, value in plain_options(values).items() if value is not None})


def plain_options(values: Mapping[str, Any]) -> dict[str, Any]:
    """The same options, checked, as values that JSON can hold and that their giver cannot change."""
    for name in values.keys() - OPTION_TYPES.keys():
        raise unknown_option(str(name))
    return {name: None if value is None else _convert(name, value) for name, value in values.items()}


def unknown_option(name: str) -> InputError:
    return InputError(f"Unknown or unsupported option {name:.80}. {advice_on(name[:80], OPTION_TYPES)}")


def _convert(name: str, value: Any) -> Any:
    plain = value.tolist() if hasattr(value, "tolist") else value  # a tensor or a scalar of any library
    if name == "sequence_bias" and isinstance(plain, Mapping):  # transformers' older form
        plain = list(plain.items())
    try:
        converted = msgspec.convert(plain, OPTION_TYPES[name])
    except msgspec.ValidationError as error:
        expected = f"Expected {_EXPECTED[name]}" if name in _EXPECTED else str(error).replace("`", "")
        raise InputError(f"Bad option {name}={reprlib.repr(value)}. {expected}.") from None
    if name == "sequence_bias":
        return tuple((word, max(bias, _LOWEST_BIAS)) for word, bias in converted)
    return converted


def token_ids(value: Any) -> tuple[int, ...]:
    """Every id in an option that holds none, one, a list or lists."""
    if isinstance(value, int):
        return (value,)
    if value and not isinstance(value[0], int):
        return tuple(chain.from_iterable(value))
    return tuple(value or ())
