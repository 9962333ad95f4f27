"""POST /v1/completions and /v1/chat/completions: OpenAI's fields become our options, and results become its choices.

A field that cannot change the output is taken, and any other that we do not support is refused. These models hold no
conversation, so a chat's source is its last user message.
"""

import time
import uuid
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta
from starlette.responses import Response

from specdec.engines.bundle.manifest import Positive
from specdec.runtime import InputError, Result
from specdec.runtime.options import TEXT_OPTIONS, merge_options
from specdec.runtime.options.clients import from_client
from specdec.runtime.options.schema import MAX_STOP_STRINGS, MAX_TOP_LOGPROBS, Count
from specdec.runtime.serving import generate
from specdec.runtime.serving.generate import MAX_OUTPUTS, ModelName, Streaming, TextCall
from specdec.runtime.serving.models import ServedModel
from specdec.runtime.serving.transport import json_response
from specdec.runtime.text.sources import TextOrIds
from specdec.runtime.text.tokenizer import Tokenizer
from specdec.runtime.trace import token_texts

EndReason = Literal["stop", "length"]
Stop = Annotated[str, Meta(max_length=256)]
Unsupported = dict[str, tuple[Any, ...]]  # a field -> the values that are accepted, because they have no effect

_UNSUPPORTED: Unsupported = {
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "logit_bias": ({},),
    "echo": (False,),
    "suffix": ("",),
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "min_p": (0,),
    "ignore_eos": (False,),
    "audio": (),
    "moderation": (),
    "web_search_options": (),
}
# No output depends on these, whatever their value.
_IGNORED = (
    *("metadata", "parallel_tool_calls", "prediction", "prompt_cache_key", "prompt_cache_options"),
    *("prompt_cache_retention", "reasoning_effort", "safety_identifier", "service_tier", "store", "cache_prompt"),
)


class OpenAiRequest(msgspec.Struct, kw_only=True):
    model: ModelName = None
    max_tokens: Annotated[int | None, Meta(description="stop after this many tokens, or at the model's limit")] = None
    temperature: Annotated[
        Annotated[float, Meta(ge=0)] | None, Meta(description="0 switches sampling off; above 0 samples, with no beams")
    ] = None
    n: Annotated[
        Annotated[int, Meta(ge=1, le=MAX_OUTPUTS)] | None,
        Meta(description="the number of choices: samples, the best beams, or copies of the greedy output"),
    ] = None
    stop: Annotated[
        Stop | Annotated[list[Stop], Meta(max_length=MAX_STOP_STRINGS)] | None,
        Meta(description="end the output just before this text, or any text of a list"),
    ] = None
    stream: Streaming = None
    stream_options: Annotated[
        dict[str, Any] | None, Meta(description='with {"include_usage": true}, the last event has the usage')
    ] = None
    user: Annotated[str | None, Meta(description="not used")] = None


class CompletionRequest(OpenAiRequest, kw_only=True):
    """OpenAI's completions API. The prompt is the model's source."""

    prompt: Annotated[
        str | list[str | Count | list[Count]], Meta(description="the source, as a text or token ids, or a list of them")
    ]
    logprobs: Annotated[
        Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)] | None,
        Meta(description="return each token's log-probability, and this many top tokens at each position"),
    ] = None


class ContentPart(msgspec.Struct):
    type: str
    text: str | None = None


class ChatMessage(msgspec.Struct):
    role: str
    content: str | list[ContentPart] | None = None


class ChatRequest(OpenAiRequest, kw_only=True):
    """OpenAI's chat completions API. The last user message is the model's source."""

    messages: Annotated[list[ChatMessage], Meta(description="only the last message with the role user is read")]
    max_completion_tokens: Annotated[Positive | None, Meta(description="the same as max_tokens")] = None


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


@dataclass
class Usage:
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


@dataclass
class Logprobs:
    tokens: list[str]
    token_logprobs: list[float]
    top_logprobs: list[dict[str, float]]
    text_offset: list[int]  # in the choice's text


@dataclass
class Choice:
    index: int
    text: str
    finish_reason: EndReason | None = None
    logprobs: Logprobs | None = None
    token_ids: list[int] | None = None  # of the whole output, once it is finished
    # These three are as in a Result. In a stream, only a choice's last event has them.
    truncated: bool | None = None
    unknown_tokens: int | None = None
    unknown_output_tokens: int | None = None


@dataclass
class Completion:
    id: str
    created: int
    model: str
    choices: list[Choice]
    usage: Usage | None
    object: Literal["text_completion"] = "text_completion"


@dataclass
class TopLogprob:
    token: str
    logprob: float
    bytes: list[int]


@dataclass
class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


@dataclass
class ChatLogprobs:
    content: list[TokenLogprob]


@dataclass
class Reply:
    content: str
    role: Literal["assistant"] = "assistant"


@dataclass
class ChatChoice:
    index: int
    message: Reply
    finish_reason: EndReason
    logprobs: ChatLogprobs | None
    token_ids: list[int]
    truncated: bool
    unknown_tokens: int
    unknown_output_tokens: int


@dataclass
class ChatCompletion:
    id: str
    created: int
    model: str
    choices: list[ChatChoice]
    usage: Usage
    object: Literal["chat.completion"] = "chat.completion"


@dataclass
class _OpenAiCall(TextCall):
    """A stream follows the first choice. Any other choices are sent whole at its end."""

    n: int  # choices per source
    include_usage: bool
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    created: int = field(default_factory=lambda: int(time.time()))

    @abstractmethod
    def _completion(self, outputs: list[Result], usage: Usage) -> Any:
        """Make the body of a response that is not streamed."""

    @abstractmethod
    def _chunk(self, choices: list[Any], usage: Usage | None = None) -> Any:
        """Make one event of a stream."""

    @abstractmethod
    def _chunk_choice(self, index: int, text: str, output: Result | None = None) -> Any:
        """Make an event's choice from text that has not been sent yet. A choice's last event has its `output`."""

    def response(self, results: list[Result]) -> Response:
        outputs = [output for result in results for output in self._outputs(result)]
        return json_response(self._completion(outputs, _usage(results, outputs)))

    def piece_event(self, piece: str) -> Any:
        return self._chunk([self._chunk_choice(0, piece)])

    def last_events(self, result: Result) -> list[Any]:
        outputs = self._outputs(result)
        choices = [self._chunk_choice(index, each.text if index else "", each) for index, each in enumerate(outputs)]
        events = [self._chunk([choice]) for choice in choices]
        if self.include_usage:
            events.append(self._chunk([], _usage([result], outputs)))
        return [*events, msgspec.Raw(b"[DONE]")]

    def _outputs(self, result: Result) -> list[Result]:
        """Get one output per choice. Greedy search and blank texts give only one, which is repeated."""
        outputs = [result, *(replace(result, **vars(each), sentences=[]) for each in result.alternatives)]
        return outputs + [result] * (self.n - len(outputs))

    def _token_logprobs(self, output: Result) -> list[TokenLogprob] | None:
        """Describe each token, if the request asked for log-probabilities. The tokens' texts join to the output's."""
        if output.logprobs is None:
            return None
        tokenizer = self.model.decoder.tokenizer
        ids = output.token_ids
        texts = token_texts(tokenizer, output) if tokenizer else list(map(str, ids))
        tokens = []
        for position, (text, logprob) in enumerate(zip(texts, output.logprobs, strict=True)):
            likeliest = []
            for token, value in output.top_logprobs[position] if output.top_logprobs else ():
                other = text if token == ids[position] else _token_text(tokenizer, ids[:position], token)
                likeliest.append(TopLogprob(other, value, list(other.encode())))
            tokens.append(TokenLogprob(text, logprob, list(text.encode()), likeliest))
        return tokens


class _CompletionCall(_OpenAiCall):
    def _completion(self, outputs: list[Result], usage: Usage) -> Completion:
        return self._chunk([self._chunk_choice(index, each.text, each) for index, each in enumerate(outputs)], usage)

    def _chunk(self, choices: list[Choice], usage: Usage | None = None) -> Completion:
        return Completion(f"cmpl-{self.id}", self.created, self.model.name, choices, usage)

    def _chunk_choice(self, index: int, text: str, output: Result | None = None) -> Choice:
        if output is None:
            return Choice(index, text)
        return Choice(index, text, _end_reason(output), self._logprobs(output), **_own_fields(output))

    def _logprobs(self, output: Result) -> Logprobs | None:
        if (tokens := self._token_logprobs(output)) is None:
            return None
        texts = [token.token for token in tokens]
        offsets = list(accumulate(map(len, texts), initial=0))[:-1]
        return Logprobs(texts, [token.logprob for token in tokens], list(map(_logprobs_by_text, tokens)), offsets)


class _ChatCall(_OpenAiCall):
    def first_events(self) -> list[Any]:
        """Send each choice's role only here, because some clients concatenate every field that they get."""
        role = {"delta": {"content": "", "role": "assistant"}}
        return [self._chunk([self._chunk_choice(index, "") | role]) for index in range(self.n)]

    def _completion(self, outputs: list[Result], usage: Usage) -> ChatCompletion:
        choices = [
            ChatChoice(index, Reply(each.text), _end_reason(each), self._logprobs(each), **_own_fields(each))
            for index, each in enumerate(outputs)
        ]
        return ChatCompletion(f"chatcmpl-{self.id}", self.created, self.model.name, choices, usage)

    def _chunk(self, choices: list[Any], usage: Usage | None = None) -> dict[str, Any]:
        header = {"id": f"chatcmpl-{self.id}", "created": self.created, "model": self.model.name}
        return header | {"choices": choices, "usage": usage, "object": "chat.completion.chunk"}

    def _chunk_choice(self, index: int, text: str, output: Result | None = None) -> dict[str, Any]:
        choice: dict[str, Any] = {"index": index, "delta": {"content": text}, "finish_reason": None, "logprobs": None}
        if output is not None:
            choice |= {"finish_reason": _end_reason(output), "logprobs": self._logprobs(output)}
            choice |= _own_fields(output)
        return choice

    def _logprobs(self, output: Result) -> ChatLogprobs | None:
        tokens = self._token_logprobs(output)
        return None if tokens is None else ChatLogprobs(tokens)


def _own_fields(output: Result) -> dict[str, Any]:
    """Get the fields of a choice that OpenAI's API does not have."""
    names = "token_ids", "truncated", "unknown_tokens", "unknown_output_tokens"
    return {name: getattr(output, name) for name in names}


def _end_reason(output: Result) -> EndReason:
    return "length" if output.finish_reason == "length" else "stop"


def _usage(results: list[Result], outputs: list[Result]) -> Usage:
    read = sum(result.stats.source_tokens for result in results)
    written = sum(len(output.token_ids) for output in outputs)
    return Usage(read, written, read + written)


def _token_text(tokenizer: Tokenizer | None, earlier: list[int], token: int) -> str:
    """Spell a token after the one before it, since a text's first token loses its leading space."""
    if tokenizer is None:
        return str(token)
    return tokenizer.spelling([*earlier[-1:], token]).removeprefix(tokenizer.spelling(earlier[-1:]))


def _logprobs_by_text(token: TokenLogprob) -> dict[str, float]:
    """Of several tokens with the same text, keep the chosen token's value, or else the likeliest one's."""
    by_text: dict[str, float] = {}
    for each in token.top_logprobs:
        by_text.setdefault(each.token, each.logprob)
    return by_text | {token.token: token.logprob}


def parse_completion(body: dict[str, Any], model: ServedModel) -> TextCall:
    if body.get("logprobs") is False:  # the form for a chat, which some clients send here too
        body = body | {"logprobs": None}
    fields, options = generate.split_body(body, CompletionRequest)
    if fields.logprobs is not None:
        options |= {"logprobs": True, "top_logprobs": fields.logprobs}
    prompt = fields.prompt
    is_one = isinstance(prompt, str) or all(isinstance(each, int) for each in prompt)  # a text, or its token ids
    sources: Any = [prompt] if is_one else prompt
    return _make_call(_CompletionCall, model, sources, fields, options)


def parse_chat(body: dict[str, Any], model: ServedModel) -> TextCall:
    """Parse a chat. Its `logprobs` and `top_logprobs` mean the same as our options, so they pass through."""
    fields, options = generate.split_body(body, ChatRequest)
    fields.max_tokens = fields.max_completion_tokens or fields.max_tokens
    return _make_call(_ChatCall, model, [_last_user_message(fields.messages)], fields, options)


def _last_user_message(messages: list[ChatMessage]) -> str:
    content = next((message.content for message in reversed(messages) if message.role == "user"), None)
    if content is None:
        raise InputError(
            'The last message with the role "user" is the source. Send one, with the text as its content.', "messages"
        )
    if isinstance(content, str):
        return content
    texts = [part.text for part in content if part.type == "text" and part.text is not None]
    if len(texts) < len(content):
        raise InputError(
            'These models read only text. Send only parts such as {"type": "text", "text": "..."}.', "messages"
        )
    return "\n".join(texts)


def _drop_fields_without_effect(others: dict[str, Any], choices: int) -> None:
    if others.get("tool_choice") == "none":
        others.pop("tools", None)
    if others.get("function_call") == "none":
        others.pop("functions", None)
    for name in _IGNORED:
        others.pop(name, None)
    for name, values in (_UNSUPPORTED | {"best_of": (1, choices)}).items():
        if others.pop(name, None) not in (None, *values):
            raise InputError(f"{name} is not supported. Leave it out.", name, "unsupported_parameter")


def _make_call(
    kind: type[_OpenAiCall], model: ServedModel, sources: list[TextOrIds], fields: OpenAiRequest, others: dict[str, Any]
) -> TextCall:
    """`others` holds the body's remaining fields, which are our own request options."""
    if fields.stream and len(sources) > 1:
        raise InputError("A stream takes one prompt. Send each prompt in a request of its own.", "stream")
    if others.get("num_return_sequences") not in (None, 1):
        raise InputError(
            "On this route, num_return_sequences is n. Send n instead.", "num_return_sequences", "unsupported_parameter"
        )
    choices = fields.n or 1
    generate.check_output_count(len(sources), choices)

    _drop_fields_without_effect(others, choices)
    options = from_client(_as_options(fields, others), model.decoder.manifest)
    effective = merge_options(model.decoder.manifest, model.decoder.defaults, options)
    if options.get("top_p") == 1 and not effective.get("do_sample"):  # many clients send it by default
        del options["top_p"]
    options["num_return_sequences"] = _num_return_sequences(choices, effective)  # overrides the Decoder's default
    usage = generate.convert_fields(fields.stream_options or {}, _StreamOptions).include_usage
    return kind(model, options, bool(fields.stream), sources, choices, bool(usage))


def _as_options(fields: OpenAiRequest, others: dict[str, Any]) -> dict[str, Any]:
    """Turn the fields into request options. An unknown field that is null asks for nothing, and is dropped."""
    options = {name: value for name, value in others.items() if value is not None or name in TEXT_OPTIONS}
    if fields.max_tokens is not None:
        options["max_tokens"] = fields.max_tokens
    if fields.stop is not None:
        stops = [fields.stop] if isinstance(fields.stop, str) else fields.stop
        options["stop_before"] = [stop for stop in stops if stop]
    if fields.temperature == 0:
        options["temperature"] = 0
    elif fields.temperature is not None:
        options = {"do_sample": True, "temperature": max(fields.temperature, 1e-6), "top_k": 0} | options
    return options


def _num_return_sequences(choices: int, effective: Mapping[str, Any]) -> int:
    beams = effective.get("num_beams")
    if effective.get("do_sample"):
        return choices
    if not isinstance(beams, int) or beams <= 1:
        return 1
    if choices > beams:
        raise InputError(
            f"n={choices} needs as many beams, and num_beams is {beams}. Lower n, or send a temperature.", "n"
        )
    return choices
