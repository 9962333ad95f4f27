"""Tell a caller who passed an unknown option what to use instead."""

from collections.abc import Collection
from difflib import SequenceMatcher

_CUT = "To cut long sources, pass truncate=True. The length limit is set at export, with --max-source-length."
_SAMPLE = "Use do_sample=True, with {}."

# The options of transformers, CTranslate2 and OpenAI that have another name here. See also docs/porting.md.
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
    "beam_size": "Use num_beams.",
    **dict.fromkeys(("num_hypotheses", "n"), "Use num_return_sequences, with as many num_beams or do_sample=True."),
    "sampling_topk": _SAMPLE.format("top_k"),
    "sampling_topp": _SAMPLE.format("top_p"),
    "sampling_temperature": _SAMPLE.format("temperature"),
    "suppress_sequences": "Use bad_words_ids, which takes token ids.",
    "disable_unk": "Use suppress_tokens, with the id in decoder.tokenizer.unknown.",
    "end_token": "Use eos_token_id, or stop_strings.",
    "return_end_token": "Leave it out: token_ids always holds the end token.",
    **dict.fromkeys(
        ("return_scores", "return_log_prob", "output_scores"),
        "Use logprobs=True. With beams, a result has its score too.",
    ),
    "return_dict_in_generate": "Leave it out: every call gives a Result.",
    "use_cache": "Leave it out: the cache is always used.",
    "tokenizer": "Leave it out: the bundle's own tokenizer is used.",
    **dict.fromkeys(
        ("max_batch_size", "batch_size", "batch_type"),
        "Leave it out: batches form by themselves, up to Decoder(..., max_batch_size=N) or --batch-size.",
    ),
    "asynchronous": "Use agenerate or agenerate_batch.",
    **dict.fromkeys(("callback", "streamer"), "Use stream or astream."),
    "compute_type": "Choose it at export, with --precision.",
    **dict.fromkeys(("intra_threads", "inter_threads"), "Use Decoder(..., threads=N) or --threads."),
    "assistant_model": "Choose the drafter at export, with --drafter.",
    "stop": "Use stop_before, or stop_strings to keep the text that stops it.",
    "logit_bias": "Use sequence_bias.",
}

# The same for transcription, with faster-whisper's names too.
_ELSEWHERE_IN_SPEECH = {
    "return_token_timestamps": "Use word_timestamps.",
    "vad_parameters": "Leave it out: voice detection has no settings. vad_filter=False switches it off.",
    **dict.fromkeys(("without_timestamps", "return_timestamps"), "Use timestamps."),
    **dict.fromkeys(("initial_prompt", "hotwords", "prompt_ids", "prefix"), "Use prompt, which takes text."),
    **dict.fromkeys(("source_lang", "target_lang"), 'Use language, and task="translate" for English.'),
    "condition_on_previous_text": "Use condition_on_prev_tokens.",
    "log_prob_threshold": "Use logprob_threshold.",
    "do_sample": "Use a temperature above 0.",
    "sampling_rate": "Leave it out: a file has its own, and samples must be at 16 kHz.",
    **{name: _ELSEWHERE[name] for name in ("beam_size", "batch_size", "compute_type", "assistant_model", "max_tokens")},
}


def advice_on_foreign(name: str, for_speech: bool) -> str | None:
    """Get the advice for another library's option, or None if the name is not one."""
    return (_ELSEWHERE_IN_SPEECH if for_speech else _ELSEWHERE).get(name)


def advice_on(name: str, options: Collection[str], for_speech: bool = False) -> str:
    if advice := advice_on_foreign(name, for_speech):
        return advice
    if meant := next((option for option in options if _is_misspelt(name, option)), None):
        return f"Did you mean {meant}?"
    return f"Leave it out. The options are: {', '.join(sorted(options))}."


def _is_misspelt(name: str, option: str) -> bool:
    """Compare word by word, so that min_p is not taken for a typo of top_p."""
    words = name.lower().replace("-", "_").split("_")
    wanted = option.split("_")
    if len(words) != len(wanted):
        return "".join(words) == "".join(wanted)
    return all(SequenceMatcher(None, word, other).ratio() >= 0.75 for word, other in zip(words, wanted, strict=True))
