"""What every back end must do, for text and for speech, checked against the torch model.

A near tie may fall either way on a GPU, so a token is right if torch finds it within rounding of the best.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np

from specdec.engines.building.profiles import step_widths
from specdec.engines.bundle import Bundle
from specdec.engines.bundle.manifest import Precision
from specdec.engines.verifier.contract import Row, Verifier
from specdec.engines.verifier.logits import apply_edits, log_softmax, log_sum_exp
from specdec.engines.verifier.slots import Source
from specdec.export.model import eager
from specdec.export.model.transformer import Transformer
from specdec.export.parity import alignment_errors, too_many_far, verifier_margins
from specdec.runtime import Decoder, Result
from specdec.runtime.options import resolve_options
from specdec.runtime.scheduling.batch import Batch
from specdec.runtime.speech.transcription import first_request
from specdec.runtime.speech.window import WindowSearch
from specdec.runtime.text.sources import required
from specdec.runtime.text.tasks import make_request
from specdec.runtime.text.tokenizer import Tokenizer
from specdec.tools.selftest.models import SMALL_T5, random_sound, random_sources
from specdec.tools.selftest.report import expect

_TIMED_BATCHES = (1, 8, 32)
_TIMED_SOURCE = 48
_TIMED_POSITION = 30
_TIMED_STEPS = 7
_ONE_ATTEMPT: dict[str, Any] = {
    "temperature": 0,
    "no_speech_threshold": None,
    "vad_filter": False,
    "max_new_tokens": 12,
}
_WINDOWS = 5  # more than a small bundle's slots


class TextChecks:
    def __init__(self, decoder: Decoder, model: Transformer) -> None:
        self._decoder = decoder
        self._model = model
        self._manifest = decoder.manifest
        longest = self._manifest.limits.source_length
        self._sources = random_sources([9, longest, 1, 70, 23, 40, 5], model.vocab_size)

    def greedy(self) -> None:
        """Use logits processors, several draft lengths, and more requests than slots, which end at different steps."""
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
        """Check the log-probabilities, which reveal a beam with the wrong KV cache or a wrongly ranked token."""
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
    """Time the verifier. Yield each batch size and width with its median milliseconds."""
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


def check_transcription_threads(decoder: Decoder, model: Transformer) -> None:
    """Transcribe from several threads. The first window's no-speech probability reveals a mix-up of recordings."""
    manifest = decoder.manifest
    assert manifest.speech is not None
    sounds = [random_sound(manifest.limits.source_length * 3 // 2, seed) for seed in range(3)]
    options: dict[str, Any] = _ONE_ATTEMPT | {"timestamps": False}
    with ThreadPoolExecutor(len(sounds)) as pool:
        transcripts = list(pool.map(lambda sound: decoder.transcribe(sound, **options), sounds))
    errors = []
    for sound, transcript in zip(sounds, transcripts, strict=True):
        expect(len({segment.seek for segment in transcript.segments}) > 1, "A recording's later windows gave no text.")
        request = first_request(manifest, required(decoder.tokenizer), resolve_options(manifest, options), sound)
        assert request is not None
        logits = eager.score(model, request.source.inputs, [manifest.model.start_token])
        expected = float(logits[0].log_softmax(dim=0)[manifest.speech.no_speech])
        errors.append(abs(np.log(transcript.segments[0].no_speech_prob) - expected) / eager.spread(logits))
    expect_near("speech model", errors, manifest.precision)


def check_windows(bundle: Bundle, batch: Batch, model: Transformer) -> None:
    """Check greedy decoding with and without drafts, sampling and beams, timestamps, languages and word times."""
    manifest = bundle.manifest
    tokenizer = required(Tokenizer.of(bundle))
    sounds = [random_sound(manifest.limits.source_length, seed) for seed in range(_WINDOWS)]

    def decode(**options: Any) -> list[WindowSearch]:
        settings = resolve_options(manifest, _ONE_ATTEMPT | options)
        requests = [request for sound in sounds if (request := first_request(manifest, tokenizer, settings, sound))]
        for group in [[each] for each in requests] if "num_beams" in options else [requests]:  # beams fill the slots
            batch.run(group)
        return [request.search for request in requests if isinstance(request.search, WindowSearch)]

    greedy = [*decode(draft_length=0), *decode(draft_length=manifest.limits.draft_length)]
    margins = [margin for search in greedy for margin in verifier_margins(model, search.hypotheses[0])]
    expect_near("verifier", margins, manifest.precision)
    searches = {"greedy search": greedy, "sampling": decode(temperature=0.7), "beam search": decode(num_beams=3)}
    for name, finished in searches.items():
        expect_near(name, [_logprob_error(model, search) for search in finished], manifest.precision)
    errors = alignment_errors(model, batch.verifier, [search.hypotheses[0] for search in greedy[:2]])
    expect_near("alignment heads", errors, manifest.precision)


def _logprob_error(model: Transformer, search: WindowSearch) -> float:
    """Measure the error in a window's mean log-probability, in standard deviations of the logits."""
    hypothesis = search.hypotheses[0]
    history = [*search.prompt, *search.outputs[0].token_ids]
    logits = eager.score(model, hypothesis.source.inputs, history[:-1])
    logprobs = []
    for length in range(len(search.prompt), len(history)):
        row = log_softmax(logits[length - 1].numpy())
        apply_edits(row, hypothesis.rules.edits(history[:length]))
        logprobs.append(float(row[history[length]]) - log_sum_exp(row))
    return abs(sum(logprobs) / len(logprobs) - search.confidence.avg_logprob) / eager.spread(logits)
