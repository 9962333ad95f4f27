"""Run the encoder and the verifier on tokens, over any back end. Each layout of graphs has a verifier class."""

from collections.abc import Callable

from specdec.engines.backends.contract import Backend
from specdec.engines.bundle.manifest import Limits
from specdec.engines.bundle.signatures import FIRST_PADDED, NATIVE, PACKED, PADDED, Layout
from specdec.engines.verifier.contract import Verifier
from specdec.engines.verifier.native import NativeVerifier
from specdec.engines.verifier.packed import PackedVerifier
from specdec.engines.verifier.padded import FirstPaddedVerifier, PaddedVerifier
from specdec.engines.verifier.slots import Slots

_VERIFIERS: dict[Layout, Callable[[Slots], Verifier]] = {
    FIRST_PADDED: FirstPaddedVerifier,
    NATIVE: NativeVerifier,
    PACKED: PackedVerifier,
    PADDED: PaddedVerifier,
}


def open_verifier(backend: Backend, limits: Limits) -> Verifier:
    """Return the verifier for the layout of this back end's graphs."""
    return _VERIFIERS[backend.layout](Slots(backend, limits))
