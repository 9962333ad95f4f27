"""Score outputs against references, with the usual measures for translations and for summaries."""

import re
from collections.abc import Sequence
from statistics import fmean
from types import SimpleNamespace

import sacrebleu
from rouge_score.rouge_scorer import RougeScorer

_WORDS = SimpleNamespace(tokenize=lambda text: re.findall(r"\w+", text.lower()))  # ROUGE's own keeps only a to z


def quality(texts: Sequence[str], references: Sequence[str]) -> dict[str, float]:
    """Get BLEU and ROUGE-L, each from 0 to 100."""
    scorer = RougeScorer(["rougeL"], tokenizer=_WORDS)
    rouge = [scorer.score(wanted, text)["rougeL"].fmeasure for text, wanted in zip(texts, references, strict=True)]
    return {"bleu": sacrebleu.corpus_bleu(list(texts), [list(references)]).score, "rouge_l": 100 * fmean(rouge)}
