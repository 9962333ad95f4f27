"""The autoregressive design: a smaller model with the verifier's vocabulary, which drafts one token in each pass."""

import logging
from collections.abc import Sequence
from typing import Self

from torch import nn

from specdec.engines.bundle.manifest import Limits, NeuralDrafterInfo
from specdec.engines.errors import ExportError
from specdec.engines.verifier.slots import Inputs
from specdec.export.checkpoints.checkpoint import Checkpoint, read_checkpoint
from specdec.export.drafters.contract import PretrainedDesign, require_same_sizes, require_same_tokens
from specdec.export.model import eager
from specdec.export.model.step import DraftStep
from specdec.export.model.transformer import Ops, T, Transformer

log = logging.getLogger("specdec")


class AutoregressiveDesign(PretrainedDesign):
    convention = "autoregressive"
    shares_encoder = False  # `model.encoder` is the verifier's own, as for distil-whisper

    def forward(self, ops: Ops[T], step: DraftStep[T]) -> T:
        decoder = self.model.decoder
        return step.decode(decoder, decoder.embed(ops, step.input("ids"), step.positions("ids")))

    @classmethod
    def read(cls, name: str, verifier: Checkpoint) -> Self:
        """Load any checkpoint as a drafter. This never returns None."""
        drafter = read_checkpoint(name, with_generation=False)
        theirs, ours = drafter.tokenizer, verifier.tokenizer
        if theirs is None or ours is None:
            raise ExportError(f"Both {name} and the model need a tokenizer, so that their tokens can be compared.")
        require_same_tokens(name, theirs.tokens, verifier.info.name, ours.tokens)
        require_same_tokens(name, theirs.target_tokens or {}, verifier.info.name, ours.target_tokens or {})
        require_same_sizes(name, drafter.model, verifier)
        design = cls(drafter.model)
        if _are_equal(drafter.model.encoder, verifier.model.encoder):
            log.info("%s has the same encoder as the model, so the bundle stores and runs it only once", name)
            design.model.encoder = verifier.model.encoder
            design.shares_encoder = True
        return design

    def describe(self, limits: Limits) -> NeuralDrafterInfo:
        return NeuralDrafterInfo(self.convention, limits.draft_length, shares_encoder=self.shares_encoder)

    def run_sample(self, verifier: Transformer, source: Inputs, history: Sequence[int], ops: eager.TorchOps) -> None:
        eager.score(self.model, source, history[:-1], ops)

    def margins(
        self, verifier: Transformer, source: Inputs, history: Sequence[int], draft: Sequence[int]
    ) -> list[float]:
        logits = eager.score(self.model, source, [*history, *draft[:-1]])
        return eager.margins(logits[-len(draft) :], draft)


def _are_equal(first: nn.Module, second: nn.Module) -> bool:
    """Tell whether two modules have the same structure, settings and weights, whatever types the weights are in."""
    if _structure(first) != _structure(second):
        return False
    ours, theirs = first.state_dict(), second.state_dict()
    return ours.keys() == theirs.keys() and all(ours[name].float().equal(theirs[name].float()) for name in ours)


def _structure(root: nn.Module) -> list[object]:
    """List each module's path, class and plain attributes, such as its number of heads or its activation."""
    return [
        (path, type(module), {name: value for name, value in vars(module).items() if not name.startswith("_")})
        for path, module in root.named_modules(remove_duplicate=False)
    ]
