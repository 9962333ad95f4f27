"""What a drafter's forward pass reads besides its own weights: its inputs, and the KV caches.

A design is written once, against `Ops` for the arithmetic and `DraftStep` for the rest. `TorchStep` runs it in torch,
and each target's `GraphWriter` turns it into a graph.
"""

from collections.abc import Sequence
from typing import Protocol

from specdec.export.model.transformer import Attend, Attention, Stack, T, Transformer


class DraftStep(Protocol[T]):
    """One pass of a drafter. It has a row for each hypothesis, and a token's *offset* says which mask it is."""

    def input(self, name: str) -> T:
        """Get an input by its name in engines/bundle/signatures.py, such as "ids", "offsets" or "last_ids"."""

    def positions(self, name: str) -> T:
        """Get the position of each token of the input "ids", "draft_ids" or "source_ids"."""

    def verifier_state(self, width: int, layer: int | None = None) -> T:
        """Get the verifier's final state that produced each row's last token.

        With `layer`, which must be the design's `states_layer`, get the state that entered that layer instead.
        """

    def spread(self, x: T) -> T:
        """Repeat each row's vector for every token of the row."""

    def spread_parts(self, x: T, parts: int, width: int) -> T:
        """Split each row's vector into `parts` vectors of `width`, and give part i to the token at offset i."""

    def encode(self, model: Transformer) -> None:
        """Run the encoder, and cache the keys and values for the cross-attention of every decoder layer."""

    def cache_source(self, index: int, attention: Attention, keys_values: Sequence[T]) -> None:
        """Cache the source's keys and values for layer `index`."""

    def attend_source(self, index: int, attention: Attention, q: T) -> T:
        """Attend to the source's keys and values of layer `index`."""

    def decode(self, decoder: Stack, x: T, verifier_layer: int | None = None) -> T:
        """Run a causal decoder's layers over its own KV caches, or over the verifier's from `verifier_layer` on."""

    # The rest is for a bidirectional decoder, whose rows hold the whole output and then a block of masks.

    def attend_all(self, block: int) -> Attend[T]:
        """Make a self-attention in which each token sees its whole row, and nothing is cached."""

    def replace(self, x: T, replacement: T, ids: T, token: int) -> T:
        """Take `replacement` where `ids` holds `token`, and `x` elsewhere."""

    def mask_states(self, x: T, width: int) -> T:
        """Pick the states of each row's masks, in a pass that has called `attend_all`."""
