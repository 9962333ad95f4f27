"""A study's three plots, each as an SVG element."""

import io
from typing import Any

from matplotlib.figure import Figure

from specdec.tools.bench.sweeps import Study


def _axes(x: str, y: str) -> Any:
    axes = Figure((5.2, 3.3), layout="constrained").subplots()
    axes.set(xlabel=x, ylabel=y)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.margins(0.12)
    return axes


def _svg(axes: Any) -> str:
    text = io.StringIO()
    axes.figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]


def lengths_plot(study: Study) -> str:
    axes = _axes("Draft length", "ms a text")
    *fixed, auto = study.lengths
    lengths = [point.draft_length for point in fixed]
    axes.plot(lengths, [point.ms for point in fixed], "o-", label="measured")
    axes.plot(lengths, [point.predicted_ms for point in fixed], "x--", label="cost model")
    axes.axhline(auto.ms, color="tab:green", label="auto")
    axes.set(xticks=lengths, ylim=(0, None))
    axes.legend(frameon=False)
    return _svg(axes)


def relaxations_plot(study: Study) -> str:
    scored = study.recommended is not None
    axes = _axes("Speed-up over plain decoding", "BLEU" if scored else "BLEU against greedy")
    for point in study.relaxations:
        score = point.bleu if scored else point.bleu_against_greedy
        axes.plot(
            point.speedup,
            score,
            "*" if point == study.recommended else "o",
            markersize=10,
            label="lossless" if point.beta == 1 else f"beta {point.beta}, tau {point.tau}",
        )
    if scored:
        axes.axhline((study.relaxations[0].bleu or 0) - study.budget, color="grey", linestyle=":", label="budget")
    axes.legend(fontsize=8)  # framed, or its markers would pass for points
    return _svg(axes)


def batches_plot(study: Study) -> str:
    axes = _axes("Texts a second", "Median latency, ms")
    for length, label in ((0, "plain"), ("auto", "speculative")):
        points = [point for point in study.batches if point.draft_length == length]
        axes.plot(
            [point.texts_per_second for point in points], [point.median_ms for point in points], "o-", label=label
        )
        if length != 0:
            continue
        for point in points:  # one line's labels serve both
            axes.annotate(
                point.batch_size, (point.texts_per_second, point.median_ms), (-12, 5), textcoords="offset points"
            )
    axes.legend(frameon=False)
    return _svg(axes)
