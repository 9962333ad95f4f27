"""The request options as editors and type checkers see them. They read no class that is made at run time.

options.py describes and checks each option, and a test keeps the two in step. `None` switches a default off.
"""

from collections.abc import Mapping, Sequence
from typing import Literal, TypedDict

from specdec.runtime.text.tokenized import Ids


class ScoreOptions(TypedDict, total=False):
    """Those that bear on how a source and a target are read."""

    prefix: str | None
    source_lang: str | None
    target_lang: str | None
    truncate: bool | None
    timeout: float | None
    eos_token_id: int | Ids | None
    decoder_start_token_id: int | None
    forced_bos_token_id: int | None


class RequestOptions(ScoreOptions, total=False):
    draft_length: Literal["auto"] | int | None
    copy_only: bool | None
    beta: int | None
    tau: float | None

    target_prefix: str | Ids | None
    split: Literal["none", "sentences"] | None
    split_lang: str | None
    stop_before: str | Sequence[str] | None
    logprobs: bool | None
    top_logprobs: int | None

    max_new_tokens: int | None
    max_length: int | None
    min_new_tokens: int | None
    min_length: int | None
    forced_eos_token_id: int | Ids | None
    no_repeat_ngram_size: int | None
    repetition_penalty: float | None
    suppress_tokens: Ids | None
    begin_suppress_tokens: Ids | None
    bad_words_ids: Sequence[Ids] | None
    sequence_bias: Sequence[Sequence[Sequence[int] | float]] | Mapping[tuple[int, ...], float] | None
    stop_strings: str | Sequence[str] | None
    skip_special_tokens: bool | None

    num_beams: int | None
    num_return_sequences: int | None
    length_penalty: float | None
    early_stopping: bool | Literal["never"] | None
    renormalize_logits: bool | None

    do_sample: bool | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    seed: int | None
