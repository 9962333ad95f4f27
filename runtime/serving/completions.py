"""The bodies of POST /v1/completions, in OpenAI's shape. What we cannot honour is refused, never ignored."""

import time
import uuid
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from specdec.engines.bundle.manifest import Positive
from specdec.runtime import Decoder, InputError, Result
from specdec.runtime.options import Count
from specdec.runtime.serving.generate import ApiCall, convert_fields, split_body
from specdec.runtime.trace import token_texts

_MOST_PROMPTS = 256

# OpenAI's fields that we lack, each with the value at which it does nothing.
_NEUTRAL = {
    "n": 1,
    "best_of": 1,
    "echo": False,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logit_bias": {},
    "stop": [],
    "suffix": "",
}


class _StreamOptions(msgspec.Struct):
    include_usage: bool = False


class CompletionRequest(msgspec.Struct):
    prompt: Annotated[str | list[str | Count | list[Count]], Meta(examples=["Good morning."])]
    model: str | None = None  # a server has one
    max_tokens: Positive | None = None
    temperature: Annotated[float, Meta(ge=0, description="0 is greedy, as most bundles are without it")] | None = None
    logprobs: Annotated[Literal[0], Meta(description="0 gives those of the output's own tokens")] | None = None
    stream: bool | None = None
    stream_options: Annotated[dict[str, Any], Meta(examples=[{"include_usage": True}])] | None = None
    user: str | None = None


@dataclass
class Logprobs:
    tokens: list[str]
    token_logprobs: list[float]


@dataclass
class Choice:
    index: int
    text: str
    finish_reason: Literal["stop", "length"] | None = None
    logprobs: Logprobs | None = None


@dataclass
class Usage:
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


@dataclass
class Completion:
    id: str
    created: int
    model: str
    choices: list[Choice]
    usage: Usage | None
    object: Literal["text_completion"] = "text_completion"


@dataclass(kw_only=True)
class _CompletionCall(ApiCall):
    decoder: Decoder
    ends_with_usage: bool
    id: str = field(default_factory=lambda: f"cmpl-{uuid.uuid4().hex}")
    created: int = field(default_factory=lambda: int(time.time()))

    def whole(self, results: list[Result]) -> Any:
        return self._of([self._choice(index, each, each.text) for index, each in enumerate(results)], _usage(results))

    def piece(self, text: str) -> Any:
        return self._of([Choice(0, text)])

    def ending(self, result: Result) -> list[Any]:
        usage = [self._of([], _usage([result]))] if self.ends_with_usage else []
        return [self._of([self._choice(0, result, "")]), *usage, msgspec.Raw(b"[DONE]")]

    def _of(self, choices: list[Choice], usage: Usage | None = None) -> Completion:
        return Completion(self.id, self.created, self.decoder.manifest.model.name, choices, usage)

    def _choice(self, index: int, result: Result, text: str) -> Choice:
        choice = Choice(index, text, "length" if result.finish_reason == "length" else "stop")
        tokenizer = self.decoder.tokenizer
        if result.logprobs is not None:
            tokens = token_texts(tokenizer, result) if tokenizer else list(map(str, result.token_ids))
            choice.logprobs = Logprobs(tokens, result.logprobs)
        return choice


def _usage(results: list[Result]) -> Usage:
    read = sum(result.stats.source_tokens for result in results)
    written = sum(len(result.token_ids) for result in results)
    return Usage(read, written, read + written)


def parse_completion(body: dict[str, Any], decoder: Decoder) -> ApiCall:
    fields, options = split_body(body, CompletionRequest)
    for name, neutral in _NEUTRAL.items():
        if options.pop(name, None) not in (None, neutral):
            raise InputError(f"{name} is not supported. Leave it out.")
    if options.get("num_return_sequences") not in (None, 1):
        raise InputError("A completion holds one result for each prompt. For more, use /generate.")
    options["num_return_sequences"] = 1  # whatever the Decoder's default
    if fields.max_tokens is not None:
        options["max_new_tokens"] = fields.max_tokens
    if fields.logprobs is not None:
        options["logprobs"] = True
    if fields.temperature is not None:
        sampling = {"do_sample": True, "temperature": max(fields.temperature, 1e-6), "top_k": 0}
        options = (sampling if fields.temperature else {"do_sample": False}) | options
    if options.get("top_p") == 1 and not options.get("do_sample"):  # clients send it unasked
        del options["top_p"]

    prompt = fields.prompt
    is_one = isinstance(prompt, str) or all(isinstance(each, int) for each in prompt)  # a text, or its token ids
    sources: Any = [prompt] if is_one else prompt
    if len(sources) > (1 if fields.stream else _MOST_PROMPTS):
        raise InputError(f"A request takes up to {_MOST_PROMPTS} prompts, and a stream takes one. Send them apart.")
    usage = convert_fields(fields.stream_options or {}, _StreamOptions).include_usage
    return _CompletionCall(sources, options, bool(fields.stream), decoder=decoder, ends_with_usage=usage)
