"""What export needs from a drafter design."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Self

from torch import nn

from specdec.engines.bundle.manifest import Convention, Limits, NeuralDrafterInfo
from specdec.engines.errors import ExportError
from specdec.engines.verifier.slots import Inputs
from specdec.export.checkpoints.checkpoint import Checkpoint
from specdec.export.graphs.calibration import Overflows
from specdec.export.graphs.targets.contract import GraphWriter
from specdec.export.model.eager import TorchOps
from specdec.export.model.step import DraftStep
from specdec.export.model.transformer import Ops, SpeechEncoder, Stack, T, Transformer


class Design(nn.Module, ABC):
    """A neural drafter. In every method, `history` is the decoder's start token and then the output so far."""

    convention: Convention  # decides the signatures of its graphs, and the runtime class that calls them
    states_layer: int | None = None  # if it reads the verifier's states: the layer whose input is "states.middle"
    draft_lengths: tuple[int, ...] = ()  # that the bundle must support, besides those that the user asks for
    may_be_quantized = True  # to int8 in a bundle of any precision, since a draft cannot change a lossless output

    def encode(self, ops: Ops[T], step: DraftStep[T]) -> None:
        """Fill the drafter's own cross-attention caches, if its convention has an encoder."""

    @abstractmethod
    def forward(self, ops: Ops[T], step: DraftStep[T]) -> T:
        """Compute the state from which the head predicts each draft position's token."""

    @abstractmethod
    def write_head(self, writer: GraphWriter[T], states: T) -> None:
        """End the drafter's graph: turn the result of `forward` into candidate tokens."""

    @abstractmethod
    def describe(self, limits: Limits) -> NeuralDrafterInfo: ...

    @abstractmethod
    def run_sample(self, verifier: Transformer, source: Inputs, history: Sequence[int], ops: TorchOps) -> None:
        """Run every layer through `ops`, so that calibration sees its activations."""

    def adjust_overflows(self, overflows: Overflows, verifier: Transformer) -> Overflows:
        """Change which modules are computed in float32, if that depends on more than their own activations."""
        return overflows

    @abstractmethod
    def margins(
        self, verifier: Transformer, source: Inputs, history: Sequence[int], draft: Sequence[int]
    ) -> list[float]:
        """Measure how far each drafted token is below torch's own choice, in standard deviations of the logits."""


class PretrainedDesign(Design):
    """A whole Transformer that was trained elsewhere. It scores the whole vocabulary."""

    def __init__(self, model: Transformer) -> None:
        super().__init__()
        self.model = model

    @classmethod
    @abstractmethod
    def read(cls, name: str, verifier: Checkpoint) -> Self | None:
        """Load a drafter. Return None if `name` is of another design, and raise if it does not suit the verifier."""

    def encode(self, ops: Ops[T], step: DraftStep[T]) -> None:
        step.encode(self.model)

    def write_head(self, writer: GraphWriter[T], states: T) -> None:
        writer.write_candidates(writer.ops.linear(self.model.head, states), count=1)


def require_same_tokens(name: str, theirs: Mapping[str, int], verifier: str, ours: Mapping[str, int]) -> None:
    if ours != theirs:
        token = min(piece for piece in ours.keys() | theirs.keys() if ours.get(piece) != theirs.get(piece))
        raise ExportError(
            f"{name} has other tokens than {verifier}: {token!r} is {theirs.get(token, 'absent')} in the drafter and "
            f"{ours.get(token, 'absent')} in the model. Choose a drafter with the same tokenizer, or use specdec train."
        )


def require_same_sizes(name: str, drafter: Transformer, verifier: Checkpoint) -> None:
    if (their_input := _input_kind(drafter.encoder)) != (our_input := _input_kind(verifier.model.encoder)):
        raise ExportError(
            f"{name} reads {their_input}, and {verifier.info.name} reads {our_input}. "
            "Choose a drafter that reads the same input, or use specdec train."
        )
    for theirs, ours in ((drafter.encoder, verifier.model.encoder), (drafter.decoder, verifier.model.decoder)):
        if len(theirs.tokens.weight) != len(ours.tokens.weight):
            raise ExportError(
                f"{name} has {len(theirs.tokens.weight)} embeddings and {verifier.info.name} has "
                f"{len(ours.tokens.weight)}. Choose a drafter with the same vocabulary, or use specdec train."
            )


def _input_kind(encoder: Stack) -> str:
    return f"{encoder.frames} frames of {encoder.bins} mel bins" if isinstance(encoder, SpeechEncoder) else "text"
