"""Present a study as tables, as advice, and as one HTML file that has its plots inside it and no script."""

import io
from importlib.resources import files
from typing import Any

import jinja2
from matplotlib.figure import Figure

from specdec.tools.bench.sweeps import Study
from specdec.tools.tables import FigureTable


def tables(study: Study) -> dict[str, FigureTable]:
    draft_length = {"Draft length": "{draft_length}"}
    tokens = {"Tokens per step": "{tokens_per_step:.2f}"}
    speedup = {"Speedup": "{speedup:.2f}x"}
    latency = {"ms per text": "{ms:.0f}", "Predicted ms": "{predicted_ms:.0f}"}
    bleu = {"BLEU": "{bleu:.1f}", "Against greedy": "{bleu_against_greedy:.1f}"}
    load = {"Texts per second": "{texts_per_second:.1f}", "Median ms": "{median_ms:.0f}"}
    columns = {
        "lengths": draft_length | tokens | latency | speedup,
        "relaxations": {"beta": "{beta}", "tau": "{tau}"} | tokens | speedup | bleu,
        "batches": {"Batch": "{batch_size}"} | draft_length | load,
    }
    return {name: FigureTable.of(map(vars, getattr(study, name)), each) for name, each in columns.items()}


def advice(study: Study) -> str:
    best = study.recommended
    if best is None:
        return 'For advice on beta and tau, give references: --references FILE, or a "reference" on every JSON line.'
    choice = "beta=1, which is lossless" if best.beta == 1 else f"beta={best.beta}, tau={best.tau}"
    return f"The fastest within {study.budget:g} BLEU of greedy is {choice}: {best.speedup:.2f}x plain decoding."


def as_html(study: Study) -> str:
    source = (files(__package__) / "report.html.jinja").read_text(encoding="utf-8")
    template = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined).from_string(source)
    plots = {"lengths": _lengths_plot(study), "relaxations": _relaxations_plot(study), "batches": _batches_plot(study)}
    return template.render(study=study, tables=tables(study), advice=advice(study), plots=plots)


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


def _lengths_plot(study: Study) -> str:
    axes = _axes("Draft length", "ms per text")
    *fixed, auto = study.lengths
    lengths = [point.draft_length for point in fixed]
    axes.plot(lengths, [point.ms for point in fixed], "o-", label="measured")
    axes.plot(lengths, [point.predicted_ms for point in fixed], "x--", label="cost model")
    axes.axhline(auto.ms, color="tab:green", label="auto")
    axes.set(xticks=lengths, ylim=(0, None))
    axes.legend(frameon=False)
    return _svg(axes)


def _relaxations_plot(study: Study) -> str:
    scored = study.recommended is not None
    axes = _axes("Speedup over plain decoding", "BLEU" if scored else "BLEU against greedy")
    for point in study.relaxations:
        score = point.bleu if scored else point.bleu_against_greedy
        label = "lossless" if point.beta == 1 else f"beta {point.beta}, tau {point.tau}"
        axes.plot(point.speedup, score, "*" if point == study.recommended else "o", markersize=10, label=label)
    if scored:
        axes.axhline((study.relaxations[0].bleu or 0) - study.budget, color="grey", linestyle=":", label="budget")
    axes.legend(fontsize=8)  # with a frame, or its markers would look like points
    return _svg(axes)


def _batches_plot(study: Study) -> str:
    axes = _axes("Texts per second", "Median latency, ms")
    for length, label in ((0, "plain"), ("auto", "speculative")):
        points = [point for point in study.batches if point.draft_length == length]
        places = [(point.texts_per_second, point.median_ms) for point in points]
        axes.plot(*zip(*places, strict=True), "o-", label=label)
        if length == 0:  # one line's labels serve both
            for point, place in zip(points, places, strict=True):
                axes.annotate(point.batch_size, place, (-12, 5), textcoords="offset points")
    axes.legend(frameon=False)
    return _svg(axes)
