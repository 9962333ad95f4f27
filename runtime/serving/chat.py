"""The bodies of POST /v1/chat/completions. These models hold no conversation: the last user message is the source."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta, UnsetType

from specdec.engines.bundle.manifest import Positive
from specdec.runtime import InputError, Result
from specdec.runtime.serving.generate import ApiCall, split_body
from specdec.runtime.serving.models import ServedModel
from specdec.runtime.serving.openai_calls import (
    EndReason,
    OpenAiCall,
    OpenAiRequest,
    ScoredToken,
    Usage,
    drop_neutral,
    end_reason,
    make_call,
)

_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (False, True),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "store": (False,),
    "service_tier": ("auto", "default"),
}
_BOOKKEEPING = ("metadata", "safety_identifier", "prompt_cache_key")  # OpenAI's own; no output depends on them


class ContentPart(msgspec.Struct):
    type: str
    text: str | None = None


class ChatMessage(msgspec.Struct):
    role: str
    content: str | list[ContentPart] | None = None


class ChatRequest(OpenAiRequest, kw_only=True):
    """OpenAI's chat completions, with the last user message as the source."""

    messages: Annotated[
        list[ChatMessage], Meta(description="the last whose role is user is the source; no other is read")
    ]
    max_completion_tokens: Annotated[Positive | None, Meta(description="the same as max_tokens")] = None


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


@dataclass
class ChatCompletion:
    id: str
    created: int
    model: str
    choices: list[ChatChoice]
    usage: Usage
    object: Literal["chat.completion"] = "chat.completion"


@dataclass
class _Delta:
    content: str
    role: Literal["assistant"] | UnsetType = UNSET  # once for each choice, since some clients join what they get


@dataclass
class _ChunkChoice:
    index: int
    delta: _Delta
    finish_reason: EndReason | None = None
    logprobs: ChatLogprobs | None = None
    token_ids: list[int] | UnsetType = UNSET


@dataclass
class _ChatChunk:
    id: str
    created: int
    model: str
    choices: list[_ChunkChoice]
    usage: Usage | None
    object: Literal["chat.completion.chunk"] = "chat.completion.chunk"


class _ChatCall(OpenAiCall):
    def whole_of(self, outputs: list[Result], usage: Usage) -> ChatCompletion:
        choices = [
            ChatChoice(index, Reply(each.text), end_reason(each), self._logprobs(each), each.token_ids)
            for index, each in enumerate(outputs)
        ]
        return ChatCompletion(f"chatcmpl-{self.id}", self.created, self.model.name, choices, usage)

    def opening(self) -> list[Any]:
        return [self._chunk([_ChunkChoice(index, _Delta("", "assistant"))]) for index in range(self.choices)]

    def piece(self, text: str) -> _ChatChunk:
        return self._chunk([_ChunkChoice(0, _Delta(text))])

    def last_chunk(self, index: int, text: str, output: Result) -> _ChatChunk:
        choice = _ChunkChoice(index, _Delta(text), end_reason(output), self._logprobs(output), output.token_ids)
        return self._chunk([choice])

    def usage_chunk(self, usage: Usage) -> _ChatChunk:
        return self._chunk([], usage)

    def _chunk(self, choices: list[_ChunkChoice], usage: Usage | None = None) -> _ChatChunk:
        return _ChatChunk(f"chatcmpl-{self.id}", self.created, self.model.name, choices, usage)

    def _logprobs(self, output: Result) -> ChatLogprobs | None:
        scored = self.scored_tokens(output)
        return None if scored is None else ChatLogprobs(list(map(_token_logprob, scored)))


def _token_logprob(token: ScoredToken) -> TokenLogprob:
    likeliest = [TopLogprob(text, logprob, list(text.encode())) for text, logprob in token.likeliest]
    return TokenLogprob(token.text, token.logprob, list(token.text.encode()), likeliest)


def parse_chat(body: dict[str, Any], model: ServedModel) -> ApiCall:
    """`logprobs` and `top_logprobs` mean here what our options of those names do."""
    fields, options = split_body(body, ChatRequest)
    drop_neutral(options, _NEUTRAL)
    for name in _BOOKKEEPING:
        options.pop(name, None)
    fields.max_tokens = fields.max_completion_tokens or fields.max_tokens
    return make_call(_ChatCall, model, [_source(fields.messages)], fields, options)


def _source(messages: list[ChatMessage]) -> str:
    content = next((message.content for message in reversed(messages) if message.role == "user"), None)
    if content is None:
        raise InputError('The last message with the role "user" is the source. Send one, with the text as its content.')
    if isinstance(content, str):
        return content
    texts = [part.text for part in content if part.type == "text" and part.text is not None]
    if len(texts) < len(content):
        raise InputError('These models read only text. Send only parts such as {"type": "text", "text": "..."}.')
    return "\n".join(texts)
