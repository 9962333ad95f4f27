"""Sources to try a model on at export."""

import random

from specdec.engines.bundle.manifest import Limits
from specdec.export.checkpoints.checkpoint import Checkpoint
from specdec.runtime.text.languages import english, source_marks

_TEXTS = (
    "The ferry to the island leaves at nine, and it returns before dark.",
    "translate English to German: Our library will stay closed on Monday because the roof is being repaired.",
    "summarize: The town council voted on Tuesday to replace the old footbridge over the river, which has been shut "
    "since a flood in March. Engineers found that two of its five piers had shifted. The new bridge will cost 4.2 "
    "million, will be wide enough for bicycles, and should open within eighteen months. Until then, a free bus will "
    "run between the two banks every twenty minutes.",
)


def sample_sources(checkpoint: Checkpoint, limits: Limits, prefix: str = "") -> list[list[int]]:
    """Real text, shortest first. For a model without a tokenizer, seeded random ids."""
    vocab_size = checkpoint.info.source_vocab_size or checkpoint.info.vocab_size
    if checkpoint.tokenizer is None:
        draw = random.Random(0)
        sources = [[draw.randrange(vocab_size) for _ in range(length)] for length in (9, 23, 70)]
    elif checkpoint.tokenizer.info.scheme == "pieces":  # we cannot split text, but the commonest pieces come first
        draw = random.Random(0)
        sources = [[int(4 * (vocab_size / 4) ** draw.random()) for _ in range(length)] for length in (9, 23, 70)]
        sources = [[*source, *checkpoint.tokenizer.info.after] for source in sources]
    else:
        languages = checkpoint.languages
        defaults = checkpoint.generation.defaults
        code = defaults.get("source_lang") or (english(languages) if languages else None)
        before, after = source_marks(languages, code, defaults.get("target_lang"))
        texts = [prefix + text.split(": ", 1)[-1] if prefix else text for text in _TEXTS]
        encoded = ([*before, *checkpoint.tokenizer.loaded.encode(text), *after] for text in texts)
        sources = [[token for token in ids if token < vocab_size] for ids in encoded]
    return [source[: limits.source_length] for source in sources if source]
