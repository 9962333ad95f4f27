"""What a target provides: a writer for its graphs, and a back end that can run them on this machine."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from specdec.engines.backends.contract import Backend
from specdec.engines.bundle import Bundle
from specdec.engines.bundle.manifest import GraphSpec, Limits
from specdec.engines.bundle.signatures import Layout, Signature
from specdec.export.graphs.calibration import Overflows
from specdec.export.graphs.screen import Screen
from specdec.export.graphs.weights import WeightFile
from specdec.export.model.step import DraftStep
from specdec.export.model.transformer import Ops, T, Table, Transformer


class BundleParts(NamedTuple):
    """What all the graphs of a bundle share."""

    modules: nn.Module  # the verifier and the drafter. A module's path in it names the module's nodes
    limits: Limits
    weights: WeightFile
    overflows: Overflows
    int8_weights: WeightFile | None = None  # if given, the graph's matrices are stored here, whatever the precision
    screen: Screen | None = None  # of the verifier's head, in int8


class GraphWriter(DraftStep[T]):
    """Writes one graph. engines/bundle/signatures.py describes the inputs and outputs of each kind of graph."""

    ops: Ops[T]

    def __init__(self, signature: Signature, parts: BundleParts) -> None:
        self.limits = parts.limits
        # Says whose caches are read and written. An encoder that fills both kinds starts with the verifier's.
        is_drafters = "drafter_cross" in signature.caches and "cross" not in signature.caches
        self.cache_prefix = "drafter_" if is_drafters else ""

    def encode(self, model: Transformer, drafter: Transformer | None = None) -> None:
        """Run the encoder, and fill the model's cross-attention KV caches and those of a `drafter` that shares it."""
        states = self.encoder_states(model)
        self._cache_states(model, states)
        if drafter is not None:
            self.cache_prefix = "drafter_"
            self._cache_states(drafter, states)

    def _cache_states(self, model: Transformer, states: T) -> None:
        for index, attention, keys_values in model.source_keys_values(self.ops, states):
            self.cache_source(index, attention, keys_values)

    @abstractmethod
    def encoder_states(self, model: Transformer) -> T:
        """Run the encoder on the graph's source."""

    @abstractmethod
    def input(self, name: str, *sizes: int) -> T:
        """Get an input. `sizes` fill in the signature's FIXED axes."""

    @abstractmethod
    def write_verifier(self, model: Transformer, states_layer: int | None) -> None:
        """Write the verifier. With `states_layer` it also outputs its final states and those that enter that layer."""

    def write_ranking(self, vocab_size: int) -> None:
        """Write the ranking graph, if the target's layout has one."""
        raise NotImplementedError

    @abstractmethod
    def append_extras(self, logits: T, states: T, rows: T, extras: int, bias: Tensor) -> T:
        """Append to a shortlist's logits those of each row's extra tokens: states @ rows.T + bias."""

    @abstractmethod
    def write_candidates(self, logits: T, count: int, shortlist: Tensor | None = None, extras: int = 0) -> None:
        """Output the `count` likeliest tokens. The columns are the vocabulary, or a shortlist and then the extras."""

    @abstractmethod
    def write_link(self, context: T, previous: Table, following: Table, count: int, max_score: float) -> None:
        """Rescore the candidates, given each candidate before them: relu(context + previous[a]) @ following[b]."""

    @abstractmethod
    def save(self, folder: Path, name: str) -> GraphSpec: ...


class Target(ABC):
    name: str  # the key of its graphs in the manifest
    suffix: str  # in the names of its files
    layout: Layout
    writer: type[GraphWriter[Any]]
    quantizes_drafters = False  # whether it runs a drafter in int8 in every precision

    def why_not_here(self) -> str | None:
        """Say why this machine cannot run the target's graphs. Return None if it can."""
        return None

    @abstractmethod
    def open_backend(self, bundle: Bundle, slots: int) -> Backend:
        """Open a back end that runs the graphs without a GPU, so that export can compare them with torch."""
