"""Decode with an exported bundle. It needs no transformers, and only the torch and emulated back ends load PyTorch."""

from specdec.engines.errors import (
    BundleError,
    DeviceError,
    InputError,
    MissingExtraError,
    OverloadedError,
    RequestTimeoutError,
    SpecDecError,
)
from specdec.runtime.decoder import Decoder
from specdec.runtime.options.schema import RequestOptions, ScoreOptions, TranscribeOptions
from specdec.runtime.result import (
    Alternative,
    Result,
    Score,
    Segment,
    Sentence,
    Skipped,
    Stats,
    Transcript,
    TranscriptUpdate,
    Word,
)
from specdec.runtime.scheduling.cores import SharedCores

__all__ = [
    "Alternative",
    "BundleError",
    "Decoder",
    "DeviceError",
    "InputError",
    "MissingExtraError",
    "OverloadedError",
    "RequestOptions",
    "RequestTimeoutError",
    "Result",
    "Score",
    "ScoreOptions",
    "Segment",
    "Sentence",
    "SharedCores",
    "Skipped",
    "SpecDecError",
    "Stats",
    "TranscribeOptions",
    "Transcript",
    "TranscriptUpdate",
    "Word",
]
