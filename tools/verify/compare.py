"""Compare a bundle with transformers on the user's text, and tell rounding from faults."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import tee
from typing import Any

from specdec.engines.bundle.manifest import Manifest, Precision
from specdec.engines.errors import ExportError
from specdec.runtime import Decoder, Result
from specdec.runtime.options import merge_options, resolve_options
from specdec.runtime.records.decoding import decode_lines
from specdec.runtime.records.record import Record
from specdec.tools.verify.reference import Reference

# The largest margin, in logits, that rounding in each precision explains.
NEAR_TIE: dict[Precision, float] = {"fp32": 0.001, "fp16": 0.1, "bf16": 0.5, "int8": 1.0}


@dataclass(frozen=True)
class Comparison:
    place: str
    difference: str | None = None  # None if the outputs are the same
    margin: float = 0.0  # by how much the reference prefers its own token at the first difference


def compare_lines(
    decoder: Decoder, reference: Reference, lines: Iterable[Record], **options: Any
) -> Iterator[Comparison]:
    """A comparison for each line that is not blank. The reference follows its own generation settings."""
    manifest = decoder.manifest
    require_same_vocabulary(manifest, reference)
    resolved = resolve_options(manifest, options)
    settings = merge_options(manifest, manifest.defaults, options)
    settings["max_new_tokens"] = resolved.max_tokens(manifest.limits.target_length)
    languages = {"source_lang": resolved.source_lang, "target_lang": resolved.target_lang}
    settings |= languages | {"do_sample": resolved.do_sample, "skip_special_tokens": resolved.skip_special_tokens}
    length = manifest.truncation_length if resolved.truncate else manifest.limits.source_length
    ours, theirs = tee(lines)
    for result, line in zip(decode_lines(decoder, ours, **options), theirs, strict=True):
        if result is not None and result.token_ids:  # of nothing, transformers would invent a sentence
            source = reference.encode(resolved.prefix + line.text, length, **languages)
            if source != decoder.tokenize(line.text, **options):
                yield Comparison(line.place, "the tokenizers give different ids", math.inf)
            else:
                yield _compare(reference, source, settings, result, line.place)


def require_same_vocabulary(manifest: Manifest, reference: Reference) -> None:
    vocab_size = len(reference.model.get_output_embeddings().weight)
    if vocab_size != manifest.model.vocab_size:
        raise ExportError(
            f"The reference has {vocab_size} tokens and the bundle {manifest.model.vocab_size}, "
            f"so they are different models. The bundle was exported from {manifest.model.name}."
        )


def _compare(reference: Reference, source: list[int], settings: dict[str, Any], ours: Result, place: str) -> Comparison:
    expected, scores, total = reference.generate(source, settings)
    if total is not None and ours.score is not None and ours.token_ids != expected:
        return Comparison(place, "beam search found another output", abs(total - ours.score))
    for index, (token, wanted) in enumerate(zip(ours.token_ids, expected, strict=False)):
        if token != wanted:
            pieces = reference.tokenizer.convert_ids_to_tokens([token, wanted])
            difference = f"token {index + 1} is {pieces[0]!r}, and transformers' is {pieces[1]!r}"
            return Comparison(place, difference, float(scores[index][wanted] - scores[index][token]))
    if len(ours.token_ids) != len(expected):
        return Comparison(place, f"{len(ours.token_ids)} tokens, and transformers gives {len(expected)}", math.inf)
    if ours.text != reference.tokenizer.decode(expected, skip_special_tokens=settings["skip_special_tokens"]):
        return Comparison(place, "the same ids decode to different text", math.inf)
    return Comparison(place)
