"""Run a bundle's verifier directly, without the decoding loop."""

import numpy as np

from specdec.engines.backends.cpu import CpuBackend
from specdec.engines.backends.gpu.opening import open_on_host
from specdec.engines.bundle import Bundle
from specdec.engines.verifier import open_verifier
from specdec.engines.verifier.contract import Row
from specdec.engines.verifier.slots import Source


def encode(verifier, sources, first_slot=0):
    verifier.encode([Source.of_tokens(source) for source in sources], first_slot)


def verifier_for(path, portable=False):
    bundle = Bundle.open(path)
    backend = open_on_host(bundle, "emulated") if portable else CpuBackend(bundle, 2)
    return open_verifier(backend, bundle.manifest.limits)


def feed(verifier, sources, targets, widths):
    """Return the logits for each whole target. In each step, row i reads `widths[i]` more tokens of its target."""
    encode(verifier, sources)
    found = [[] for _ in sources]
    while any(len(rows) < len(target) for rows, target in zip(found, targets, strict=True)):
        starts = [min(len(rows), len(target) - 1) for rows, target in zip(found, targets, strict=True)]
        step = [Row(t[at : at + n], at, wants_logits=True) for t, at, n in zip(targets, starts, widths, strict=True)]
        for rows, at, verdict in zip(found, starts, verifier.verify(step), strict=True):
            rows[at:] = verdict.logits
    return [np.stack(rows) for rows in found]
