"""What to tell a caller who passed an option that we do not have. A name that is merely alike would mislead."""

from collections.abc import Collection
from difflib import SequenceMatcher

_CUT = "To cut long sources, pass truncate=True. Their limit is set at export, with --max-source-length."

# The names of transformers, CTranslate2 and OpenAI that people bring along.
_ELSEWHERE = {
    **dict.fromkeys(
        ("pad_token_id", "padding", "attention_mask"),
        "Leave it out: padding is dropped from sources, and outputs have none.",
    ),
    **dict.fromkeys(("max_input_length", "max_source_length", "truncation"), _CUT),
    "input_ids": "Pass the ids as the source, in place of a text.",
    **dict.fromkeys(("max_tokens", "max_decoding_length"), "Use max_new_tokens."),
    **dict.fromkeys(("min_tokens", "min_decoding_length"), "Use min_new_tokens."),
    "bos_token_id": "Use decoder_start_token_id to start the decoder, or forced_bos_token_id to begin the output.",
    "max_time": "Use timeout, which fails a request that takes longer.",
    "src_lang": "Use source_lang.",
    "tgt_lang": "Use target_lang.",
}


def advice_on(name: str, options: Collection[str]) -> str:
    if name in _ELSEWHERE:
        return _ELSEWHERE[name]
    if meant := next((option for option in options if _is_misspelt(name, option)), None):
        return f"Did you mean {meant}?"
    return f"Leave it out. The options are: {', '.join(options)}."


def _is_misspelt(name: str, option: str) -> bool:
    """Word by word, since min_p is no slip for top_p."""
    words = name.lower().replace("-", "_").split("_")
    wanted = option.split("_")
    if len(words) != len(wanted):
        return "".join(words) == "".join(wanted)
    return all(SequenceMatcher(None, word, other).ratio() >= 0.75 for word, other in zip(words, wanted, strict=True))
