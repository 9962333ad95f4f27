"""Sample sources and outputs, on which export calibrates a model and checks its graphs."""

import random

from specdec.engines.bundle.manifest import Limits
from specdec.engines.verifier.replay import babble
from specdec.engines.verifier.slots import Inputs
from specdec.export.checkpoints.checkpoint import Checkpoint
from specdec.runtime.text.sources import english, source_marks

_WINDOWS = 2
_TEXTS = (
    "The ferry to the island leaves at nine, and it returns before dark.",
    "translate English to German: Our library will stay closed on Monday because the roof is being repaired.",
    "summarize: The town council voted on Tuesday to replace the old footbridge over the river, which has been shut "
    "since a flood in March. Engineers found that two of its five piers had shifted. The new bridge will cost 4.2 "
    "million, will be wide enough for bicycles, and should open within eighteen months. Until then, a free bus will "
    "run between the two banks every twenty minutes.",
)


def sample_output(checkpoint: Checkpoint, source: Inputs) -> list[int]:
    """Make an output for calibration. Any fluent text shows which channels are large, so a text is its own output."""
    speech = checkpoint.speech
    if speech is None:
        return [token % checkpoint.info.vocab_size for token in source]
    assert checkpoint.tokenizer is not None
    output = [*list(speech.languages.values())[:1], *list(speech.tasks.values())[-1:]]
    times = [token for token in speech.timestamps if token < checkpoint.info.vocab_size]
    sentences = _TEXTS[-1].removeprefix("summarize: ").removesuffix(".").split(". ")
    for index, sentence in enumerate(sentences):
        start, end = (times[(len(times) - 1) * edge // len(sentences)] for edge in (index, index + 1))
        output += [start, *checkpoint.tokenizer.loaded.encode_target(f" {sentence}."), end]
    return [token for token in output if token < checkpoint.info.vocab_size]


def sample_sources(checkpoint: Checkpoint, limits: Limits, prefix: str = "") -> list[Inputs]:
    """Make sources, shortest first: real text, random ids if text cannot be tokenized, or synthetic speech."""
    if checkpoint.speech is not None:
        return [babble(number, limits.source_length, checkpoint.speech.bins) for number in range(_WINDOWS)]
    vocab_size = checkpoint.info.source_vocab_size or checkpoint.info.vocab_size
    draw = random.Random(0)
    if checkpoint.tokenizer is None:
        sources = [[draw.randrange(vocab_size) for _ in range(length)] for length in (9, 23, 70)]
    elif checkpoint.tokenizer.info.scheme == "pieces":  # no subword model. Prefer low ids, which are the most common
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
