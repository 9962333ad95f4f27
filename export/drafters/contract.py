"""What export asks of a drafter design."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Self

from torch import nn

from specdec.engines.bundle.manifest import Convention, Limits, NeuralDrafterInfo
from specdec.engines.verifier.slots import Inputs
from specdec.export.checkpoints.checkpoint import Checkpoint
from specdec.export.graphs.calibration import Overflows
from specdec.export.graphs.native.ops import NativeOps
from specdec.export.graphs.ops import OnnxOps
from specdec.export.graphs.targets.contract import GraphTarget
from specdec.export.model.eager import TorchOps
from specdec.export.model.transformer import Transformer


class Design(nn.Module, ABC):
    """A neural drafter in torch. In every method, `history` is the decoder's start token and then the output."""

    convention: Convention  # which decides its graphs' signatures, and the runtime class that calls them
    states_layer: int | None = None  # if it reads the verifier's states: the layer that the middle ones enter
    draft_lengths: tuple[int, ...] = ()  # that the bundle must be built for, besides those that were asked for

    @abstractmethod
    def describe(self, limits: Limits) -> NeuralDrafterInfo: ...

    @abstractmethod
    def write_graph(self, target: GraphTarget, ops: OnnxOps, limits: Limits) -> None: ...

    def write_encoder(self, target: GraphTarget, ops: OnnxOps, limits: Limits) -> None:
        """Called only if its convention has an encoder."""
        raise NotImplementedError

    @abstractmethod
    def write_program(self, ops: NativeOps, limits: Limits) -> None:
        """`write_graph`, for the native target."""

    def write_encoder_program(self, ops: NativeOps) -> None:
        """`write_encoder`, likewise."""
        raise NotImplementedError

    @abstractmethod
    def run_sample(self, verifier: Transformer, source: Inputs, history: Sequence[int], ops: TorchOps) -> None:
        """Run every layer through `ops`, so that calibration sees its activations."""

    def adjust_overflows(self, overflows: Overflows, verifier: Transformer) -> Overflows:
        """Which layers are computed in float32, if this design has a say beyond their activations."""
        return overflows

    @abstractmethod
    def margins(
        self, verifier: Transformer, source: Inputs, history: Sequence[int], draft: Sequence[int]
    ) -> list[float]:
        """How far each token of a draft is below torch's own choice there, in standard deviations of the logits."""


class PretrainedDesign(Design):
    @classmethod
    @abstractmethod
    def read(cls, name: str, verifier: Checkpoint) -> Self | None:
        """None if `name` is not of this design. One that does not suit the verifier raises."""
