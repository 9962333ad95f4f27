"""These names live in verifier.replay."""

from specdec.engines.verifier.replay import babble, example_source

__all__ = ["babble", "example_source"]
