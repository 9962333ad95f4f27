"""What every back end must do, checked against the torch model; and how long its steps take."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from time import perf_counter
from typing import Any

from specdec.engines.building.profiles import step_widths
from specdec.engines.bundle.manifest import Precision
from specdec.engines.verifier.contract import Row, Verifier
from specdec.engines.verifier.slots import Source
from specdec.export.model import eager
from specdec.export.model.transformer import Transformer
from specdec.export.parity import too_many_far, verifier_margins
from specdec.runtime import Decoder, Result
from specdec.runtime.options import resolve_options
from specdec.runtime.text.tasks import make_request
from specdec.tools.selftest.models import SMALL_T5, random_sources
from specdec.tools.selftest.report import expect

_TIMED_BATCHES = (1, 8, 32)
_TIMED_SOURCE = 48
_TIMED_POSITION = 30
_TIMED_STEPS = 7


class Contract:
    """A near tie may fall either way on a GPU, so a token is right if torch finds it within rounding of the best."""

    def __init__(self, decoder: Decoder, model: Transformer) -> None:
        self._decoder = decoder
        self._model = model
        self._manifest = decoder.manifest
        longest = self._manifest.limits.source_length
        self._sources = random_sources([9, longest, 1, 70, 23, 40, 5], model.vocab_size)

    def greedy(self) -> None:
        """With rules, with and without drafts, and with requests that end apart and outnumber the slots."""
        ends = range(1, SMALL_T5.vocab_size, 12)
        rules = {"no_repeat_ngram_size": 2, "repetition_penalty": 1.2, "forced_bos_token_id": 3}
        options: dict[str, Any] = {"max_new_tokens": 16, "eos_token_id": list(ends), **rules}
        lengths: list[Any] = [0, self._manifest.limits.draft_length, "auto"]
        for length in lengths:
            results = self._decoder.generate_batch(self._sources, draft_length=length, **options)
            self._require_best(self._sources, results, options)

    def longest_output(self) -> None:
        sources = self._sources[:2]
        results = self._decoder.generate_batch(sources)
        expect(len(results[0].token_ids) == self._manifest.limits.target_length, "The output stopped short.")
        self._require_best(sources, results, {})

    def threads(self) -> None:
        options: dict[str, Any] = {"max_new_tokens": 8}
        with ThreadPoolExecutor(3) as pool:
            results = list(pool.map(lambda source: self._decoder.generate(source, **options), self._sources))
        self._require_best(self._sources, results, options)

    def searches(self) -> None:
        """A beam that was given the wrong cache, or a token that was misranked, shows in the log-probabilities."""
        searches: list[dict[str, Any]] = [
            {},
            {"num_beams": 3, "no_repeat_ngram_size": 2},
            {"do_sample": True, "seed": 1},
            {"do_sample": True, "seed": 1, "top_k": 0},
        ]
        sources = self._sources[:3]
        for search in searches:
            results = self._decoder.generate_batch(sources, max_new_tokens=10, logprobs=True, **search)
            margins = [margin for pair in zip(sources, results, strict=True) for margin in self._logprob_errors(*pair)]
            expect_near(f"search with {search or 'logprobs'}", margins, self._manifest.precision)

    def _logprob_errors(self, source: list[int], result: Result) -> Iterator[float]:
        assert result.logprobs is not None
        logits = eager.score(self._model, source, [self._manifest.model.start_token, *result.token_ids[:-1]])
        expected = logits.log_softmax(dim=-1)
        for index, (token, found) in enumerate(zip(result.token_ids, result.logprobs, strict=True)):
            yield abs(float(expected[index, token]) - found) / eager.spread(logits)

    def _require_best(self, sources: list[list[int]], results: list[Result], options: dict[str, Any]) -> None:
        margins = []
        for source, result in zip(sources, results, strict=True):
            request = make_request(self._manifest, None, source, resolve_options(self._manifest, options))
            (hypothesis,) = request.search.hypotheses
            hypothesis.history += result.token_ids
            margins += verifier_margins(self._model, hypothesis)
        expect_near("verifier", margins, self._manifest.precision)


def expect_near(graph: str, margins: list[float], precision: Precision, of_drafter: bool = False) -> None:
    expect(margins, f"The {graph} gave nothing to compare.")
    far = too_many_far(margins, precision, of_drafter)
    expect(not far, f"{far} of {len(margins)} tokens of the {graph} are far from what torch gives.")


def step_milliseconds(verifier: Verifier) -> Iterator[tuple[int, int, float]]:
    """With its batch and its width."""
    for batch in _TIMED_BATCHES:
        verifier.encode([Source.of_tokens([5] * _TIMED_SOURCE) for _ in range(batch)], 0)
        for width in step_widths(verifier.slots.limits):
            rows = [Row([7] * width, _TIMED_POSITION)] * batch
            seconds = []
            for _ in range(2 + _TIMED_STEPS):
                start = perf_counter()
                verifier.verify(rows)
                seconds.append(perf_counter() - start)
            yield batch, width, round(1000 * median(seconds[2:]), 3)
