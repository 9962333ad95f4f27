"""Decode with an exported bundle. Nothing here imports torch or transformers."""

from specdec.engines.errors import (
    BundleError,
    DeviceError,
    InputError,
    OverloadedError,
    RequestTimeoutError,
    SpecDecError,
)
from specdec.runtime.decoder import Decoder
from specdec.runtime.option_types import RequestOptions, ScoreOptions
from specdec.runtime.result import Alternative, Result, Score, Sentence, Stats
from specdec.runtime.scheduling.cores import SharedCores
from specdec.runtime.speech.options import TranscribeOptions
from specdec.runtime.speech.transcript import Segment, Transcript

__all__ = [
    "Alternative",
    "BundleError",
    "Decoder",
    "DeviceError",
    "InputError",
    "OverloadedError",
    "RequestOptions",
    "RequestTimeoutError",
    "Result",
    "Score",
    "ScoreOptions",
    "Segment",
    "Sentence",
    "SharedCores",
    "SpecDecError",
    "Stats",
    "TranscribeOptions",
    "Transcript",
]
