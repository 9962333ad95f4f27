"""Make sure that a drafter which others have trained has the verifier's tokens."""

from collections.abc import Mapping

from specdec.engines.errors import ExportError
from specdec.export.checkpoints.checkpoint import Checkpoint
from specdec.export.model.transformer import SpeechEncoder, Stack, Transformer


def require_same_tokens(name: str, theirs: Mapping[str, int], verifier: str, ours: Mapping[str, int]) -> None:
    if ours != theirs:
        token = min(piece for piece in ours.keys() | theirs.keys() if ours.get(piece) != theirs.get(piece))
        raise ExportError(
            f"{name} has other tokens than {verifier}: {token!r} is {theirs.get(token, 'absent')} there and "
            f"{ours.get(token, 'absent')} here. Choose a model with the same tokenizer, or use specdec train."
        )


def require_same_sizes(name: str, drafter: Transformer, verifier: Checkpoint) -> None:
    if (theirs_read := _reads(drafter.encoder)) != (ours_read := _reads(verifier.model.encoder)):
        raise ExportError(
            f"{name} reads {theirs_read}, and {verifier.info.name} reads {ours_read}. "
            "Choose a drafter that reads the same, or use specdec train."
        )
    for theirs, ours in ((drafter.encoder, verifier.model.encoder), (drafter.decoder, verifier.model.decoder)):
        if len(theirs.tokens.weight) != len(ours.tokens.weight):
            raise ExportError(
                f"{name} has {len(theirs.tokens.weight)} embeddings and {verifier.info.name} has "
                f"{len(ours.tokens.weight)}. Choose a drafter with the same vocabulary, or use specdec train."
            )


def _reads(encoder: Stack) -> str:
    return f"{encoder.frames} frames of {encoder.bins} mel bins" if isinstance(encoder, SpeechEncoder) else "text"
