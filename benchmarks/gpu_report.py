"""The report of gpu_trial.py as Markdown. A stage that ended early may have only some of its results."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from specdec.tools.tables import FigureTable

Results = dict[str, Any]

LOSSLESS_AIM = 3.0  # times our own plain decoding
PAPERS_AIM = 5.0  # times transformers' beam search


def as_markdown(report: Results) -> str:
    parts = [f"# A trial of specdec-export {report['version']}", f"{text(report['model'])} on {report['hardware']}."]
    if report["device"] == "cpu":
        parts.append("**No GPU was used.** This is a rehearsal, and its times say nothing of any GPU.")
    if report["small"]:
        parts.append("With `--small`, each stage does too little for its figures to mean much.")
    for name, (title, describe) in SECTIONS.items():
        stage = report["stages"][name]
        took = f" in {stage['seconds']:.0f} s" if "seconds" in stage else ""
        parts += [f"## {title}", f"**{stage['status'].capitalize()}**{took}. {text(stage.get('error') or '')}".rstrip()]
        parts += [f"Warning: {text(warning)}" for warning in stage.get("warnings", [])]
        if "backend" in stage:
            is_tensorrt = stage["backend"].startswith("tensorrt")
            parts.append(f"The back end is `{stage['backend']}`{'' if is_tensorrt else ', and not TensorRT'}.")
        parts += describe(stage)
    return "\n\n".join(parts)


def text(given: str) -> str:
    """Put a value on one line, and escape the characters that Markdown would act on."""
    return re.sub(r"([\\`*_\[\]<>|&])", r"\\\1", " ".join(given.split()))


def selftest(stage: Results) -> Iterator[str]:
    checks = stage.get("checks", [])
    counts = Counter((check["subject"], check["status"]) for check in checks)
    statuses = "passed", "failed", "not run"
    subjects = dict.fromkeys(check["subject"] for check in checks)
    if rows := [[subject, *(counts[subject, status] for status in statuses)] for subject in subjects]:
        yield FigureTable(["Checks of", *statuses], rows).as_markdown()
    others = [check for check in checks if check["status"] != "passed"]
    if others:
        yield "\n".join(text("- {subject}, {name}: {status}. {detail}".format(**check)) for check in others)


def accuracy(stage: Results) -> Iterator[str]:
    if "sentences" not in stage:
        return
    differences = stage["differences"]
    yield (
        f"{stage['sentences'] - len(differences)} of {stage['sentences']} sentences have the ids that transformers "
        f"gives in fp32. Rounding to fp16 explains a margin of up to {stage['near_tie']} in the logits."
    )
    rows = [each | {"place": text(each["place"]), "difference": text(each["difference"])} for each in differences]
    if rows:
        columns = {"Sentence": "{place}", "First difference": "{difference}", "Margin": "{margin:.4f}"}
        yield FigureTable.of(rows, columns).as_markdown()


def training(stage: Results) -> Iterator[str]:
    if "updates" in stage:
        yield (
            "{minutes:.1f} minutes, distilling included: {updates:,} updates on {texts_seen:,} sentences. On held-out "
            "text it gives {tokens_per_step:.2f} tokens per step, and copying {copy_tokens_per_step:.2f}."
        ).format(**stage)


def systems(stage: Results) -> Iterator[str]:
    if "systems" not in stage:
        return
    yield f"{stage['sentences']} sentences in fp16, with the {stage['drafter']} drafter. Relaxed is not lossless."
    columns = {
        "System": "{system}",
        "Sentences per second": "{sentences_a_second:.1f}",
        "Against 5 beams": "{against_beams:.2f}x",
        "Against plain": "{against_plain:.2f}x",
        "Tokens per step": "{tokens_a_step:.2f}",
        "BLEU": "{bleu:.1f}",
        "Same as plain": "{same_as_plain}",
    }
    yield FigureTable.of(stage["systems"], columns).as_markdown()


def lone_requests(stage: Results) -> Iterator[str]:
    yield from systems(stage)
    if "systems" in stage:
        *_, strict, relaxed = stage["systems"]
        yield (
            f"Strict is {strict['against_plain']:.2f}x our plain decoding; the aim on a GPU is {LOSSLESS_AIM:g}x. "
            f"Relaxed is {relaxed['against_beams']:.2f}x transformers' beam search; the aim is {PAPERS_AIM:g}x."
        )


def steps(stage: Results) -> Iterator[str]:
    if "steps" not in stage:
        return
    yield (
        "Medians, in milliseconds. The device's time runs from a pass's upload to its download, and the host's is the "
        "rest. A whole step includes the drafter, and is timed at the widths that it can fill."
    )
    columns = {
        "Batch": "{batch}",
        "Width": "{width}",
        "Verifier, host": "{verifier_host_ms:.3f}",
        "Verifier, device": "{verifier_device_ms:.3f}",
        "Whole step, host": "{step_host_ms:.3f}",
        "Whole step, device": "{step_device_ms:.3f}",
    }
    not_timed = {"step_host_ms": None, "step_device_ms": None}  # at a width that the drafter cannot fill
    yield FigureTable.of([not_timed | row for row in stage["steps"]], columns).as_markdown()


SECTIONS = {
    "selftest": ("The driver and the contract", selftest),
    "accuracy": ("Real sentences against transformers", accuracy),
    "training": ("Training a drafter", training),
    "batch_1": ("One sentence at a time", lone_requests),
    "batch_32": ("Batches of 32", systems),
    "steps": ("A step's time", steps),
}
