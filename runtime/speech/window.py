"""The search for one window of a recording.

It detects the language if necessary, feeds the prompt in wide passes, and then lets an ordinary search decode. If the
output fails its checks, it falls back to a higher temperature. All attempts share one run of the encoder, and so
does the pass that times the words.
The checks are OpenAI's, with a stricter one for a window that the voice detector doubts.
"""

import dataclasses
import math
import random
import zlib
from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple

import numpy as np

from specdec.engines.bundle.manifest import Manifest
from specdec.engines.verifier.contract import Row, Verdict, verdict_from_logits
from specdec.engines.verifier.logits import TopToken, log_softmax
from specdec.engines.verifier.slots import Source
from specdec.runtime.loop.request import NO_DRAFTS, DraftPolicy, Fork, Hypothesis, Output, Search
from specdec.runtime.loop.rules import Rules
from specdec.runtime.loop.step import overflow_error
from specdec.runtime.options import Options
from specdec.runtime.result import Confidence, Stats
from specdec.runtime.search.beams import BeamSearch
from specdec.runtime.search.greedy import GreedySearch
from specdec.runtime.search.sampling import SamplingSearch
from specdec.runtime.speech.alignment import TimedToken, aligning_rows
from specdec.runtime.speech.rules import SpeechRules

_NO_SPEECH_IF_DOUBTFUL = 0.5


class Language(NamedTuple):
    code: str
    probability: float = 1.0


class WindowPlan(NamedTuple):
    manifest: Manifest
    options: Options
    text_of: Callable[[Sequence[int]], str]
    source: Source
    language: Language | None  # None to detect it
    earlier: Sequence[int] = ()  # the text that the model is given as what came before
    frames: range = range(0)  # of the recording, which the window holds before any padding
    is_doubtful: bool = False  # the voice detector is not sure that it holds speech
    last_word: int = 0  # if the window ends in a pause, the last of its frames at which a word can start
    bans_specials: bool = False  # such as a language's token, in the output


class WindowSearch:
    """A `Search` whose `outputs` leave out the prompt. Its other attributes describe the attempt that was kept."""

    def __init__(self, plan: WindowPlan, stats: Stats) -> None:
        assert plan.manifest.speech is not None
        self.outputs: list[Output] = []
        self.language = plan.language
        self.prompt: list[int] = []
        self.tokens: list[int] = []  # the output without its end token
        self.times: dict[int, TimedToken] = {}  # for `word_timestamps`: of each token of text, by its index in `tokens`
        self.confidence = Confidence()
        self.is_speech = True
        self.hottest = 0.0  # the highest temperature that was tried
        self._plan = plan
        self._speech = plan.manifest.speech
        self._stats = stats
        self._start_token = plan.manifest.model.start_token
        no_rules = Rules(Options(), plan.manifest.limits.target_length)
        self._first = Hypothesis(plan.source, no_rules, NO_DRAFTS, history=[self._start_token])
        self.hypotheses = [self._first]
        self.hypotheses += [dataclasses.replace(self._first) for _ in range(plan.options.num_beams - 1)]
        temperature = plan.options.temperature
        self._temperatures = list(temperature) if isinstance(temperature, tuple) else [temperature]  # not yet tried
        self._attempt: Search | None = None
        self._failed: list[tuple[Confidence, Output]] = []
        self._logprob = 0.0  # of the attempt's tokens so far
        self._kept: Output | None = None
        self._feed(self._prompt_rows())

    def row(self, hypothesis: Hypothesis, draft: list[int]) -> Row:
        if self._attempt is not None and hypothesis in self._attempt.hypotheses:
            return self._attempt.row(hypothesis, draft)
        if hypothesis is self._first:
            return self._fed_row
        return Row([self._start_token], 0, wants_verdict=False)  # a beam that only holds its slot

    def accept(self, rows: Sequence[Row], verdicts: Sequence[Verdict]) -> Sequence[Fork]:
        verdict = verdicts[self._first.slot]
        if self._attempt is None:
            try:
                self._fed_row = self._feeding.send(verdict)
            except StopIteration:
                if self._kept is None:
                    return self._start_attempt()
                self.outputs = [self._kept]
            return ()
        length = len(self._first.history)
        forks = self._attempt.accept(rows, verdicts)
        if not isinstance(self._attempt, BeamSearch):
            if self._first.rules.has_biases:  # the search chose on the host, so the graph's scores are not its own
                assert verdict.logits is not None
                verdict = verdict_from_logits(verdict.logits.copy(), rows[self._first.slot], verdict.state_row)
            self._logprob += self._logprob_of(self._first.history[length:], verdict)
        return self._check_attempt(self._attempt.outputs[0]) if self._attempt.outputs else forks

    def settled_ids(self) -> list[int]:
        """Nothing is settled before the end, since any attempt may be thrown away."""
        return []

    def _feed(self, rows: Generator[Row, Verdict, None]) -> None:
        """Have the next steps run these rows, in place of a search."""
        self._attempt = None
        self._first.policy = NO_DRAFTS
        self._feeding = rows
        self._fed_row = next(rows)

    def _prompt_rows(self) -> Generator[Row, Verdict, None]:
        """Yield the rows that detect the language and feed the prompt. The history is one token ahead of the cache."""
        if self.language is None:
            verdict = yield Row([self._start_token], 0, wants_logits=True)
            self.language = self._likeliest_language(verdict)
        earlier = [self._speech.previous, *self._plan.earlier] if self._plan.earlier else []
        instruction = self._instruction(self._plan.options.timestamps)
        self.prompt = earlier + instruction
        widest = self._plan.manifest.limits.draft_length + 1
        for position in range(0, len(earlier), widest):
            self._first.history = self.prompt[: position + 1]
            yield Row(earlier[position : position + widest], position, wants_verdict=False)
        # The start token's logits give the no-speech probability. The search itself feeds the prompt's last token.
        no_speech = self._speech.no_speech
        fed = instruction[:-1] or instruction
        for start in range(0, len(fed), widest):
            self._first.history = self.prompt[: len(earlier) + start + 1]
            tokens = fed[start : start + widest]
            verdict = yield Row(tokens, self._first.position, wants_logits=True, forced={0: no_speech}, ranking_size=1)
            self._first.state_row = verdict.state_row + len(tokens) - 1
            if start == 0:
                self.confidence = Confidence(no_speech_prob=math.exp(verdict.logprobs([no_speech])[0]))

    def _likeliest_language(self, verdict: Verdict) -> Language:
        assert verdict.logits is not None
        languages = self._speech.languages
        logits = verdict.logits[0, list(languages.values())]
        if not np.isfinite(logits).all():
            raise overflow_error()
        best = int(logits.argmax())
        return Language(list(languages)[best], math.exp(log_softmax(logits)[best]))

    def _instruction(self, timestamps: bool) -> list[int]:
        """Get the part of the prompt that names the language and the task."""
        assert self.language is not None
        speech = self._speech
        instruction = [self._start_token]
        if speech.languages:
            instruction += [speech.languages[self.language.code], speech.tasks[self._plan.options.task]]
        return instruction if timestamps else [*instruction, speech.no_timestamps]

    def _aligning_rows(self, indices: list[int]) -> Generator[Row, Verdict, None]:
        """Yield the rows that time these tokens. They overwrite the output in the KV cache."""
        instruction = self._instruction(timestamps=False)
        text = [self.tokens[index] for index in indices]
        end_token = min(self._first.rules.end_tokens, default=self._start_token - 1)
        rows = aligning_rows(self._plan.manifest, instruction, text, end_token, len(self._plan.frames))
        try:
            row = next(rows)
            while True:
                self._first.history = [*instruction, *text][: row.position + 1]
                self._forget_drafted()
                row = rows.send((yield row))
        except StopIteration as end:
            self.times = dict(zip(indices, end.value, strict=True))

    def _forget_drafted(self) -> None:
        """Keep a neural drafter's own KV cache within the history, which has become shorter."""
        if (drafter := self._first.neural_state) is not None:
            drafter.cached = min(drafter.cached, self._first.position)

    def _start_attempt(self) -> list[Fork]:
        """Start a search at the next temperature. The first hypothesis's KV cache still holds the prompt."""
        plan = self._plan
        temperature = self._temperatures.pop(0)
        options = plan.options.replace(max_new_tokens=self._max_tokens())
        if temperature > 0:
            seed = random.Random(f"{options.seed or 0} {plan.frames.start} {len(self._temperatures)}").getrandbits(64)
            options = options.replace(do_sample=True, temperature=max(temperature, 1e-6), num_beams=1, seed=seed)
        self.hottest = max(self.hottest, temperature)
        rules = SpeechRules(
            options, plan.manifest, self.prompt, plan.options.timestamps, plan.last_word, plan.bans_specials
        )
        for hypothesis in self.hypotheses:
            hypothesis.history = self.prompt.copy()
            hypothesis.logprobs = []
            hypothesis.rules = rules
            hypothesis.copy_state = None
        self._forget_drafted()
        self._first.policy = DraftPolicy.of(options)
        can_only_copy = plan.manifest.neural_drafter is None or options.copy_only
        if options.draft_length == "auto" and can_only_copy and not options.prompt:
            self._first.policy.max_length = 0  # speech seldom repeats itself, so looking for a match costs more
        if rules.has_added_words and options.draft_length != 0:
            self._first.policy.takes_best = False
        self.confidence = dataclasses.replace(self.confidence, temperature=temperature)
        self._logprob = 0.0
        if options.num_beams > 1:
            self._attempt = _WindowBeams(self._first, options, self._stats, self.hypotheses)
            return [Fork(self._first, beam) for beam in self.hypotheses[1:]]
        self._attempt = (SamplingSearch if options.do_sample else GreedySearch)(self._first, options, self._stats)
        return []

    def _max_tokens(self) -> int:
        """Get the limit on tokens after the start token. The caller's limit counts from the end of the prompt."""
        limit = self._plan.manifest.limits.target_length
        options = self._plan.options
        wanted = options.max_new_tokens or options.max_length or limit
        return min(len(self.prompt) - 1 + wanted, limit - 1)

    def _logprob_of(self, tokens: list[int], verdict: Verdict) -> float:
        """Sum the tokens' log-probabilities, normalized over the allowed tokens and without temperature."""
        total = sum(verdict.best_logprobs[: len(tokens)])
        if tokens != (best := verdict.best[: len(tokens)]):
            total += sum(verdict.logprobs(tokens)) - sum(verdict.logprobs(best))
        return total

    def _check_attempt(self, output: Output) -> list[Fork]:
        """Keep an attempt's output, or start the next."""
        options = self._plan.options
        tokens = output.token_ids[len(self.prompt) - 1 :]
        if output.score is not None:  # from beam search, whose statistics would count the prompt
            self._stats.tokens_by_step = [1] * len(tokens) + [0] * (self._stats.steps - len(tokens))
            self._logprob = sum(output.logprobs or ())
        text = self._plan.text_of(tokens).strip().encode()
        found = self.confidence = dataclasses.replace(
            self.confidence,
            avg_logprob=self._logprob / len(tokens),
            compression_ratio=len(text) / len(zlib.compress(text)),
        )
        output = Output(tokens, output.finish_reason, logprobs=None)
        has_failed = _exceeds(options.logprob_threshold, found.avg_logprob) or self._is_repetitive(found)
        if self._holds_no_speech(found, has_failed):
            self.is_speech = False
        elif has_failed:
            self._failed.append((found, output))
            if self._temperatures:
                return self._start_attempt()
            self.confidence, output = max(
                self._failed, key=lambda failed: (not self._is_repetitive(failed[0]), failed[0].avg_logprob)
            )
        self._keep(output)
        return []

    def _keep(self, output: Output) -> None:
        """Finish with this output, once its words are timed if they are wanted."""
        self.tokens = output.token_ids[:-1] if output.finish_reason == "eos" else output.token_ids
        times = range(self._speech.no_timestamps, self._speech.timestamps.stop)
        text = [index for index, token in enumerate(self.tokens) if token not in times]
        if self._plan.options.word_timestamps and self.is_speech and text:
            self._kept = output
            self._feed(self._aligning_rows(text))
        else:
            self.outputs = [output]

    def _holds_no_speech(self, found: Confidence, has_failed: bool) -> bool:
        options = self._plan.options
        if options.no_speech_threshold is None:
            return False
        if self._plan.is_doubtful and (has_failed or found.no_speech_prob > _NO_SPEECH_IF_DOUBTFUL):
            return True
        if found.no_speech_prob <= options.no_speech_threshold:
            return False
        # The model suspects silence. Only a likely text overrules that, and not one that every fallback repeats.
        is_likely = options.logprob_threshold is not None and found.avg_logprob >= options.logprob_threshold
        was_last_fallback = bool(self._failed) and not self._temperatures
        return not is_likely or (has_failed and was_last_fallback)

    def _is_repetitive(self, found: Confidence) -> bool:
        return _exceeds(found.compression_ratio, self._plan.options.compression_ratio_threshold)


class _WindowBeams(BeamSearch):
    """Chooses the beams that transformers chooses, and gives their log-probabilities as OpenAI does.

    Those are normalized over the allowed tokens, as in greedy search, and so the same thresholds hold for both.
    """

    def __init__(self, first: Hypothesis, options: Options, stats: Stats, beams: list[Hypothesis]) -> None:
        super().__init__(first, options.replace(renormalize_logits=True, logprobs=True), stats, beams)
        self._ranks_normalized = options.renormalize_logits
        self._is_exact = False  # as in greedy search, the log-probabilities only give a window's confidence

    def _next_tokens(self, beam: Hypothesis, verdict: Verdict) -> Sequence[TopToken]:
        is_forced = self._rules.forced(beam.position) is not None
        penalties = self._rules.edits(beam.history) if self._options.repetition_penalty != 1 else {}
        tokens = []
        for token, normalized, raw in super()._next_tokens(beam, verdict):
            if normalized > -math.inf:
                gain = normalized if self._ranks_normalized or is_forced else raw * penalties.get(token, 1)
                tokens.append((token, gain, normalized))
        return tokens


def _exceeds(value: float | None, other: float | None) -> bool:
    """Compare a value with a threshold. A threshold of None is never exceeded."""
    return value is not None and other is not None and value > other
