"""The sources of a bundle's stored examples. A speech model's are too large to store, and are computed."""

import numpy as np

from specdec.engines.backends.contract import Array
from specdec.engines.bundle.manifest import Example, Manifest
from specdec.engines.verifier.slots import FRAMES_A_POSITION, Source

_SILENCE = -0.7  # where a recording's features usually bottom out


def example_source(manifest: Manifest, example: Example) -> Source:
    if manifest.speech is None:
        return Source.of_tokens(example.source)
    (number,) = example.source
    return Source.of_features(babble(number, manifest.limits.source_length, manifest.speech.bins))


def babble(number: int, positions: int, bins: int) -> Array:
    """A window of log-mel features with the look of speech: syllables of moving formants, and pauses.

    Stored examples depend on these very values, so a change here is a change of the bundle's format.
    """
    seconds = np.arange(FRAMES_A_POSITION * positions)[:, None] / 100
    height = np.arange(bins) / bins

    def wander(rate: float) -> Array:
        """From -1 to 1, about `rate` times a second, and never quite the same."""
        turns = 2 * np.pi * rate * (seconds + 7.3 * number)
        return np.asarray(np.sin(turns + 2 * np.sin(0.37 * turns) + np.sin(0.113 * turns)))

    def formant(centre: Array, width: float) -> Array:
        return np.asarray(np.exp(-(((height - centre) / width) ** 2)))

    vowel = 0.5 * formant(0.16 + 0.07 * wander(2.1), 0.09) + 0.4 * formant(0.45 + 0.15 * wander(1.7), 0.07)
    vowel += 0.3 * formant(0.68 + 0.04 * wander(1.3), 0.06) + 0.95 - 0.6 * height
    harmonics = 0.16 * np.cos(2 * np.pi * height / (0.05 + 0.008 * wander(0.6))) * np.exp(-3 * height)
    hiss = 0.25 + 0.65 * height
    voiced = np.clip(0.7 + 1.5 * wander(4.0), 0, 1)
    loudness = np.clip(2.5 + 3 * wander(0.3), 0, 1) * (0.8 + 0.2 * wander(2.9))
    sound = voiced * (vowel + harmonics) + (1 - voiced) * hiss * np.clip(0.4 + wander(1.1), 0, 1)
    grain = 0.08 * np.sin(1237.7 * seconds**2 * (1 + height) + 9001.3 * height**2)
    features: Array = np.maximum(_SILENCE + 0.1 + 1.1 * loudness * sound + grain, _SILENCE)
    features[len(features) // (number + 1) :] = _SILENCE  # as in a short clip
    return features.astype(np.float32)
