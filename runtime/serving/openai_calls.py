"""What OpenAI's two routes share: their fields as our options, and a result as their choices.

A field that we cannot honour is refused, never ignored.
"""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta

from specdec.engines.bundle.manifest import Positive
from specdec.runtime import InputError, Result
from specdec.runtime.options import TEXT_OPTIONS, merge_options
from specdec.runtime.options.schema import MAX_STOP_STRINGS
from specdec.runtime.serving.generate import (
    MOST_OUTPUTS,
    ApiCall,
    ModelName,
    Streaming,
    check_output_count,
    convert_fields,
)
from specdec.runtime.serving.models import ServedModel
from specdec.runtime.text.sources import TextOrIds
from specdec.runtime.text.tokenizer import Tokenizer
from specdec.runtime.trace import token_texts

EndReason = Literal["stop", "length"]
Stop = Annotated[str, Meta(max_length=256)]

# Fields that we lack, each with the values at which it does nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {"frequency_penalty": (0,), "presence_penalty": (0,), "logit_bias": ({},)}


class OpenAiRequest(msgspec.Struct, kw_only=True):
    model: ModelName = None
    max_tokens: Annotated[Positive | None, Meta(description="stop after this many tokens")] = None
    temperature: Annotated[
        Annotated[float, Meta(ge=0)] | None, Meta(description="0 is greedy; above 0 samples, without beams")
    ] = None
    n: Annotated[
        Annotated[int, Meta(ge=1, le=MOST_OUTPUTS)] | None,
        Meta(description="give this many choices: samples, the best beams, or copies of the greedy output"),
    ] = None
    stop: Annotated[
        Stop | Annotated[list[Stop], Meta(max_length=MAX_STOP_STRINGS)] | None,
        Meta(description="end the output where this text, or any of a list, would begin"),
    ] = None
    stream: Streaming = None
    stream_options: Annotated[
        dict[str, Any] | None, Meta(description='with {"include_usage": true}, the last event has the usage')
    ] = None
    user: Annotated[str | None, Meta(description="not used")] = None


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


@dataclass
class Usage:
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class ScoredToken(NamedTuple):
    text: str
    logprob: float
    likeliest: list[tuple[str, float]]  # at its position


@dataclass(kw_only=True)
class OpenAiCall(ApiCall, ABC):
    """A stream follows the first choice. Any others come whole, at its end."""

    choices: int  # for each source
    ends_with_usage: bool
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    created: int = field(default_factory=lambda: int(time.time()))

    @abstractmethod
    def whole_of(self, outputs: list[Result], usage: Usage) -> Any: ...

    @abstractmethod
    def last_chunk(self, index: int, text: str, output: Result) -> Any:
        """Of one choice, with the `text` that has not been sent."""

    @abstractmethod
    def usage_chunk(self, usage: Usage) -> Any: ...

    def whole(self, results: list[Result]) -> Any:
        outputs = [output for result in results for output in self._outputs(result)]
        return self.whole_of(outputs, _usage(results, outputs))

    def ending(self, result: Result) -> list[Any]:
        outputs = self._outputs(result)
        events = [self.last_chunk(index, output.text if index else "", output) for index, output in enumerate(outputs)]
        if self.ends_with_usage:
            events.append(self.usage_chunk(_usage([result], outputs)))
        return [*events, msgspec.Raw(b"[DONE]")]

    def scored_tokens(self, output: Result) -> list[ScoredToken] | None:
        """If the request asked for log-probabilities. Their texts join to the output's."""
        if output.logprobs is None:
            return None
        tokenizer = self.model.decoder.tokenizer
        ids = output.token_ids
        texts = token_texts(tokenizer, output) if tokenizer else list(map(str, ids))
        scored = []
        for position, (text, logprob) in enumerate(zip(texts, output.logprobs, strict=True)):
            likeliest = [
                (text if token == ids[position] else _text_after(tokenizer, ids[:position], token), value)
                for token, value in (output.top_logprobs[position] if output.top_logprobs else ())
            ]
            scored.append(ScoredToken(text, logprob, likeliest))
        return scored

    def _outputs(self, result: Result) -> list[Result]:
        """One for each choice. Greedy search, and any search of a blank text, has one output to repeat."""
        outputs = [result, *(replace(result, **vars(each)) for each in result.alternatives)]
        return outputs + [result] * (self.choices - len(outputs))


def end_reason(output: Result) -> EndReason:
    return "length" if output.finish_reason == "length" else "stop"


def _usage(results: list[Result], outputs: list[Result]) -> Usage:
    read = sum(result.stats.source_tokens for result in results)
    written = sum(len(output.token_ids) for output in outputs)
    return Usage(read, written, read + written)


def _text_after(tokenizer: Tokenizer | None, earlier: list[int], token: int) -> str:
    """One token before it is enough to keep its space."""
    if tokenizer is None:
        return str(token)
    return tokenizer.spelling([*earlier[-1:], token]).removeprefix(tokenizer.spelling(earlier[-1:]))


def drop_neutral(options: dict[str, Any], route_neutral: Mapping[str, tuple[Any, ...]]) -> None:
    for name, values in (_NEUTRAL | dict(route_neutral)).items():
        if options.pop(name, None) not in (None, *values):
            raise InputError(f"{name} is not supported. Leave it out.")


def make_call(
    kind: type[OpenAiCall], model: ServedModel, sources: list[TextOrIds], fields: OpenAiRequest, others: dict[str, Any]
) -> OpenAiCall:
    """`others` are the body's fields that the route does not have itself."""
    if fields.stream and len(sources) > 1:
        raise InputError("A stream takes one prompt. Send them apart.")
    if others.get("num_return_sequences") not in (None, 1):
        raise InputError("On this route, num_return_sequences is n. Send that.")
    choices = fields.n or 1
    check_output_count(len(sources), choices)

    options = _as_options(fields, others)
    in_force = merge_options(model.decoder.manifest, model.decoder.defaults, options)
    if options.get("top_p") == 1 and not in_force.get("do_sample"):  # clients send it unasked
        del options["top_p"]
    options["num_return_sequences"] = _outputs_to_search_for(choices, in_force)  # whatever the Decoder's default
    usage = convert_fields(fields.stream_options or {}, _StreamOptions).include_usage
    return kind(model, sources, options, bool(fields.stream), choices=choices, ends_with_usage=bool(usage))


def _as_options(fields: OpenAiRequest, others: dict[str, Any]) -> dict[str, Any]:
    """A field of OpenAI's that is null asks for nothing, even if we do not know it."""
    options = {name: value for name, value in others.items() if value is not None or name in TEXT_OPTIONS}
    if fields.max_tokens is not None:
        options["max_new_tokens"] = fields.max_tokens
    if fields.stop is not None:
        stops = [fields.stop] if isinstance(fields.stop, str) else fields.stop
        options["stop_before"] = [stop for stop in stops if stop]
    if fields.temperature is not None:
        sampling = {"do_sample": True, "temperature": max(fields.temperature, 1e-6), "top_k": 0}
        options = (sampling if fields.temperature else {"do_sample": False}) | options
    return options


def _outputs_to_search_for(choices: int, in_force: Mapping[str, Any]) -> int:
    beams = in_force.get("num_beams")
    if in_force.get("do_sample"):
        return choices
    if not isinstance(beams, int) or beams <= 1:
        return 1
    if choices > beams:
        raise InputError(f"n={choices} needs as many beams, and num_beams is {beams}. Lower n, or send a temperature.")
    return choices
