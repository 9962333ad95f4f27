"""The sizes that a bundle is built for."""

from collections.abc import Sequence

from specdec.engines.bundle.manifest import Limits
from specdec.engines.errors import ExportError, InputError
from specdec.export.checkpoints.checkpoint import Checkpoint
from specdec.runtime.options import parse_options

_DEFAULT_TARGET_LENGTH = 256
_LONGEST_DRAFT = 64
_SPARE_EDITS = 1024  # for tokens that a request bans beyond the checkpoint's


def check_sizes(draft_lengths: Sequence[int], **sizes: int | None) -> None:
    for name, size in sizes.items():
        if size is not None and (type(size) is not int or size < 1):
            raise InputError(f"Bad option {name}={size!r}. Expected a whole number from 1.")
    if not draft_lengths or not all(type(n) is int and 1 <= n <= _LONGEST_DRAFT for n in draft_lengths):
        raise InputError(f"Bad draft lengths {list(draft_lengths)}. Expected numbers from 1 to {_LONGEST_DRAFT}.")


def choose_limits(
    checkpoint: Checkpoint, source: int | None, target: int | None, batch: int, draft_lengths: Sequence[int]
) -> Limits:
    model = checkpoint.model
    options = parse_options(checkpoint.generation.defaults)
    for flag, asked, most in (
        ("source", source, model.encoder.max_length),
        ("target", target, model.decoder.max_length),
    ):
        if asked and most and asked > most:
            raise ExportError(f"--max-{flag}-length {asked} is more than this model's {most} positions. Lower it.")
    if target is None:
        target = max(_DEFAULT_TARGET_LENGTH, options.max_new_tokens or options.max_length or 0)
        target = min(target, model.decoder.max_length or target)
    banned = len(options.suppress_tokens) + len(options.begin_suppress_tokens) + len(options.bad_words_ids)
    edits = min(model.vocab_size, target + banned + _SPARE_EDITS)
    return Limits(source or checkpoint.source_length, target, batch, tuple(sorted(set(draft_lengths))), edits)
