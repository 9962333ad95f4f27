"""The bodies of POST /v1/completions, in OpenAI's shape."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Annotated, Any, Literal

from msgspec import Meta

from specdec.runtime import Result
from specdec.runtime.options.schema import MAX_TOP_LOGPROBS, Count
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


class CompletionRequest(OpenAiRequest, kw_only=True):
    """OpenAI's completions, with the prompt as the source."""

    prompt: Annotated[
        str | list[str | Count | list[Count]], Meta(description="the source, as a text or token ids, or a list of them")
    ]
    logprobs: Annotated[
        Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)] | None,
        Meta(description="give each token's log-probability, and those of this many of the likeliest beside it"),
    ] = None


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


@dataclass
class Completion:
    id: str
    created: int
    model: str
    choices: list[Choice]
    usage: Usage | None
    object: Literal["text_completion"] = "text_completion"


class _CompletionCall(OpenAiCall):
    def whole_of(self, outputs: list[Result], usage: Usage) -> Completion:
        return self._of([self._choice(index, each.text, each) for index, each in enumerate(outputs)], usage)

    def piece(self, text: str) -> Completion:
        return self._of([Choice(0, text)])

    def last_chunk(self, index: int, text: str, output: Result) -> Completion:
        return self._of([self._choice(index, text, output)])

    def usage_chunk(self, usage: Usage) -> Completion:
        return self._of([], usage)

    def _of(self, choices: list[Choice], usage: Usage | None = None) -> Completion:
        return Completion(f"cmpl-{self.id}", self.created, self.model.name, choices, usage)

    def _choice(self, index: int, text: str, output: Result) -> Choice:
        scored = self.scored_tokens(output)
        return Choice(index, text, end_reason(output), None if scored is None else _logprobs(scored), output.token_ids)


def _logprobs(scored: list[ScoredToken]) -> Logprobs:
    texts = [token.text for token in scored]
    offsets = list(accumulate(map(len, texts), initial=0))[:-1]
    return Logprobs(texts, [token.logprob for token in scored], list(map(_by_text, scored)), offsets)


def _by_text(token: ScoredToken) -> dict[str, float]:
    """The likeliest, and the token itself. Of two that are spelt alike, it or else the likelier stands."""
    by_text: dict[str, float] = {}
    for text, logprob in token.likeliest:
        by_text.setdefault(text, logprob)
    return by_text | {token.text: token.logprob}


def parse_completion(body: dict[str, Any], model: ServedModel) -> ApiCall:
    fields, options = split_body(body, CompletionRequest)
    drop_neutral(options, {"best_of": (1, fields.n), "echo": (False,), "suffix": ("",)})
    if fields.logprobs is not None:
        options |= {"logprobs": True, "top_logprobs": fields.logprobs}
    prompt = fields.prompt
    is_one = isinstance(prompt, str) or all(isinstance(each, int) for each in prompt)  # a text, or its token ids
    sources: Any = [prompt] if is_one else prompt
    return make_call(_CompletionCall, model, sources, fields, options)
