"""The sizes that a bundle is built for."""

from collections.abc import Mapping, Sequence
from typing import Any

from specdec.engines.bundle.manifest import Limits
from specdec.engines.errors import ExportError, InputError
from specdec.export.checkpoints.checkpoint import Checkpoint
from specdec.runtime.options import Options

_DEFAULT_TARGET_LENGTH = 256
_SHORTEST_SPEECH_TARGET = 16
_LONGEST_DRAFT = 64
_SPARE_EDITS = 1024  # for tokens that a request bans beyond the checkpoint's


def check_sizes(draft_lengths: Sequence[int], **sizes: int | None) -> None:
    for name, size in sizes.items():
        if size is not None and (type(size) is not int or size < 1):
            raise InputError(f"Bad option {name}={size!r}. Expected a whole number from 1.")
    if not draft_lengths or not all(type(n) is int and 1 <= n <= _LONGEST_DRAFT for n in draft_lengths):
        raise InputError(f"Bad draft lengths {list(draft_lengths)}. Expected numbers from 1 to {_LONGEST_DRAFT}.")


def choose_limits(
    checkpoint: Checkpoint,
    source: int | None,
    target: int | None,
    batch: int,
    draft_lengths: Sequence[int],
    defaults: Mapping[str, Any] | None = None,
) -> Limits:
    """With room for what the checkpoint's settings ask, and for what the bundle's own `defaults` do."""
    model = checkpoint.model
    settings = [Options.of(checkpoint.generation.defaults), Options.of(defaults or {})]
    for flag, asked, most in (
        ("source", source, model.encoder.max_length),
        ("target", target, model.decoder.max_length),
    ):
        if asked and most and asked > most:
            raise ExportError(f"--max-{flag}-length {asked} is more than this model's {most} positions. Lower it.")
    if checkpoint.speech is not None:
        if source not in (None, checkpoint.source_length):
            raise ExportError("A speech model always reads a whole window. Leave out --max-source-length.")
        if target is not None and target < _SHORTEST_SPEECH_TARGET:
            raise ExportError(
                f"A speech model's prompt needs room. Raise --max-target-length to {_SHORTEST_SPEECH_TARGET}."
            )
        target = target or model.decoder.max_length
    if target is None:
        target = max(_DEFAULT_TARGET_LENGTH, *(each.max_new_tokens or each.max_length or 0 for each in settings))
        target = min(target, model.decoder.max_length or target)
    banned = sum(len([*each.suppress_tokens, *each.begin_suppress_tokens, *each.bad_words_ids]) for each in settings)
    edits = min(model.vocab_size, target + banned + _SPARE_EDITS)
    source = source or checkpoint.source_length
    shortest_source = 1 if checkpoint.speech is None else source
    return Limits(source, target, batch, tuple(sorted(set(draft_lengths))), edits, shortest_source)
