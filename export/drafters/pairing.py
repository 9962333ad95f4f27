"""Find the drafter that was asked for, and make sure that it belongs with the verifier."""

from collections.abc import Mapping
from pathlib import Path

from specdec.engines.bundle.manifest import Limits, NeuralDrafterInfo
from specdec.engines.errors import ExportError
from specdec.export.checkpoints.checkpoint import Checkpoint, read_checkpoint
from specdec.export.checkpoints.fairseq.file import FairseqFile, read_fairseq_file
from specdec.export.checkpoints.fairseq.models import build_block_drafter
from specdec.export.checkpoints.fairseq.text import dictionary_beside, read_dictionary
from specdec.export.drafters.block import BlockDrafter
from specdec.export.drafters.designs import Drafter
from specdec.export.drafters.file import fingerprint, read_drafter_file, restore
from specdec.export.model.transformer import Transformer

AnyDrafter = Drafter | BlockDrafter | Transformer


def load_drafter(name: str, verifier: Checkpoint) -> AnyDrafter:
    """A file that `specdec train` wrote, the SpecDec authors' drafter, or a smaller model with the same tokens."""
    path = Path(name).expanduser()
    if trained := read_drafter_file(path):
        description, tensors = trained
        if description.verifier.fingerprint != fingerprint(verifier.model):
            raise ExportError(
                f"{name} was trained for {description.verifier.name}, and the weights of {verifier.info.name} are not "
                f"the ones that it saw. Train a drafter for this model: specdec train {verifier.info.name} ..."
            )
        return restore(verifier.model, description.config, tensors, verifier.info.start_token).requires_grad_(False)
    file = read_fairseq_file(path)
    return (
        _block_drafter(file, verifier) if file and file.options["arch"] == "block" else _smaller_model(name, verifier)
    )


def describe_drafter(drafter: AnyDrafter, limits: Limits) -> NeuralDrafterInfo:
    if isinstance(drafter, Transformer):
        return NeuralDrafterInfo("autoregressive", limits.draft_length)
    if isinstance(drafter, BlockDrafter):
        return NeuralDrafterInfo("block", drafter.block, mask=drafter.mask)
    config, shortlist = drafter.config, tuple(drafter.head.shortlist.tolist())
    return NeuralDrafterInfo(config.design, min(config.block, limits.draft_length), shortlist, config.extras)


def _block_drafter(file: FairseqFile, verifier: Checkpoint) -> BlockDrafter:
    """Its file holds no tokens, so they can be compared only if a dictionary is beside it."""
    if verifier.info.family != "fairseq" or verifier.tokenizer is None:
        raise ExportError(
            f"{file.path} drafts for a fairseq model, and {verifier.info.name} is not one. Use specdec train."
        )
    drafter = build_block_drafter(file)
    _compare_sizes(str(file.path), drafter.model, verifier)
    if beside := dictionary_beside(file, "source", file.options.get("source_lang")):
        theirs = {piece: token for token, piece in enumerate(read_dictionary(beside))}
        ours = {
            piece: token for piece, token in verifier.tokenizer.tokens.items() if piece != "<mask>" or piece in theirs
        }
        _compare_tokens(str(file.path), theirs, verifier.info.name, ours)
    return drafter


def _smaller_model(name: str, verifier: Checkpoint) -> Transformer:
    drafter = read_checkpoint(name, with_generation=False)
    if drafter.tokenizer is None or verifier.tokenizer is None:
        raise ExportError(f"Both {name} and the verifier need their tokenizers, so that their tokens can be compared.")
    theirs, ours = drafter.tokenizer, verifier.tokenizer
    _compare_tokens(name, theirs.tokens, verifier.info.name, ours.tokens)
    _compare_tokens(name, theirs.target_tokens or {}, verifier.info.name, ours.target_tokens or {})
    _compare_sizes(name, drafter.model, verifier)
    return drafter.model


def _compare_tokens(name: str, theirs: Mapping[str, int], verifier: str, ours: Mapping[str, int]) -> None:
    if ours != theirs:
        token = min(piece for piece in ours.keys() | theirs.keys() if ours.get(piece) != theirs.get(piece))
        raise ExportError(
            f"{name} has other tokens than {verifier}: {token!r} is {theirs.get(token, 'absent')} there and "
            f"{ours.get(token, 'absent')} here. Choose a model with the same tokenizer, or use specdec train."
        )


def _compare_sizes(name: str, drafter: Transformer, verifier: Checkpoint) -> None:
    for theirs, ours in ((drafter.encoder, verifier.model.encoder), (drafter.decoder, verifier.model.decoder)):
        if len(theirs.tokens.weight) != len(ours.tokens.weight):
            raise ExportError(
                f"{name} has {len(theirs.tokens.weight)} embeddings and {verifier.info.name} has "
                f"{len(ours.tokens.weight)}. Choose a drafter with the same vocabulary, or use specdec train."
            )
