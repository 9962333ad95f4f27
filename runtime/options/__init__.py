"""The options of a call, for text and for speech. schema.py declares them, and resolve.py applies defaults to them."""

from specdec.runtime.options.parsing import parse_options
from specdec.runtime.options.resolve import bundle_defaults, check_options, merge_options, resolve_options
from specdec.runtime.options.schema import SPEECH_OPTIONS, TEXT_OPTIONS, Options, token_ids

__all__ = [
    "SPEECH_OPTIONS",
    "TEXT_OPTIONS",
    "Options",
    "bundle_defaults",
    "check_options",
    "merge_options",
    "parse_options",
    "resolve_options",
    "token_ids",
]
