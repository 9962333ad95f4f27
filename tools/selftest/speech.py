"""What every back end must do for a speech model, checked against the torch model."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from specdec.engines.bundle import Bundle
from specdec.engines.verifier.bounds import log_sum_exp
from specdec.engines.verifier.edits import apply_edits
from specdec.engines.verifier.logprobs import log_softmax
from specdec.export.model import eager
from specdec.export.model.transformer import Transformer
from specdec.export.parity import verifier_margins
from specdec.runtime import Decoder
from specdec.runtime.options import resolve_options
from specdec.runtime.scheduling.batch import Batch
from specdec.runtime.speech.transcription import first_request
from specdec.runtime.speech.window import WindowSearch
from specdec.runtime.text.sources import required
from specdec.runtime.text.tokenizer import Tokenizer
from specdec.tools.selftest.contract import expect_near
from specdec.tools.selftest.models import random_sound
from specdec.tools.selftest.report import expect

_ONE_ATTEMPT: dict[str, Any] = {"temperature": 0, "no_speech_threshold": None, "max_new_tokens": 12}
_WINDOWS = 5  # which is more than a small bundle has slots


def check_threads(decoder: Decoder, model: Transformer) -> None:
    """Whole recordings from several threads. A first window's chance of no speech shows whose sound it was given."""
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
    """Under the timestamp rules, with the language detected: greedy with and without drafts, sampled, and beams."""
    manifest = bundle.manifest
    tokenizer = required(Tokenizer.of(bundle))
    sounds = [random_sound(manifest.limits.source_length, seed) for seed in range(_WINDOWS)]

    def decode(**options: Any) -> list[WindowSearch]:
        settings = resolve_options(manifest, _ONE_ATTEMPT | options)
        requests = [request for sound in sounds if (request := first_request(manifest, tokenizer, settings, sound))]
        if options.get("num_beams"):  # which take several slots each
            for request in requests:
                batch.run([request])
        else:
            batch.run(requests)
        return [request.search for request in requests if isinstance(request.search, WindowSearch)]

    greedy = [*decode(draft_length=0), *decode(draft_length=manifest.limits.draft_length)]
    margins = [margin for search in greedy for margin in verifier_margins(model, search.hypotheses[0])]
    expect_near("verifier", margins, manifest.precision)
    searches = {
        "greedy search": greedy,
        "sampling": decode(temperature=0.7),
        "beam search": decode(num_beams=3),
    }
    for name, finished in searches.items():
        expect_near(name, [_logprob_error(model, search) for search in finished], manifest.precision)


def _logprob_error(model: Transformer, search: WindowSearch) -> float:
    """Of a window's mean log-probability, in standard deviations of the logits."""
    hypothesis = search.hypotheses[0]
    history = [*search.prompt, *search.outputs[0].token_ids]
    logits = eager.score(model, hypothesis.source.inputs, history[:-1])
    logprobs = []
    for length in range(len(search.prompt), len(history)):
        row = log_softmax(logits[length - 1].numpy())
        apply_edits(row, hypothesis.rules.edits(history[:length]))
        is_beam = len(search.hypotheses) > 1  # only beams score a token among all, and not among the allowed ones
        logprobs.append(float(row[history[length]]) - (0.0 if is_beam else log_sum_exp(row)))
    return abs(sum(logprobs) / len(logprobs) - search.confidence.avg_logprob) / eager.spread(logits)
