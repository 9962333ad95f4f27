"""A study as tables and advice, and as one HTML file with its plots inside it and no script."""

from importlib.resources import files
from typing import NamedTuple

import jinja2

from specdec.tools.bench import plots
from specdec.tools.bench.sweeps import Study
from specdec.tools.tables import FigureTable, figure


class StudyTables(NamedTuple):
    lengths: FigureTable
    relaxations: FigureTable
    batches: FigureTable


def tables(study: Study) -> StudyTables:
    lengths = [
        (
            point.draft_length,
            figure(point.tokens_per_step, ".2f"),
            figure(point.ms, ".0f"),
            figure(point.predicted_ms, ".0f"),
            figure(point.speedup, ".2f", "x"),
        )
        for point in study.lengths
    ]
    relaxations = [
        (
            point.beta,
            point.tau,
            figure(point.tokens_per_step, ".2f"),
            figure(point.speedup, ".2f", "x"),
            figure(point.bleu, ".1f"),
            figure(point.bleu_against_greedy, ".1f"),
        )
        for point in study.relaxations
    ]
    batches = [
        (point.batch_size, point.draft_length, figure(point.texts_per_second, ".1f"), figure(point.median_ms, ".0f"))
        for point in study.batches
    ]
    return StudyTables(
        FigureTable(("Draft length", "Tokens a step", "ms a text", "Predicted ms", "Speed-up"), lengths),
        FigureTable(("beta", "tau", "Tokens a step", "Speed-up", "BLEU", "Against greedy"), relaxations),
        FigureTable(("Batch", "Draft length", "Texts a second", "Median ms"), batches),
    )


def advice(study: Study) -> str:
    best = study.recommended
    if best is None:
        return 'For advice on beta and tau, give references: --references FILE, or a "reference" on every JSON line.'
    choice = "beta=1, which is lossless" if best.beta == 1 else f"beta={best.beta}, tau={best.tau}"
    return f"The fastest within {study.budget:g} BLEU of greedy is {choice}: {best.speedup:.2f}x plain decoding."


def as_html(study: Study) -> str:
    source = (files(__package__) / "report.html.jinja").read_text(encoding="utf-8")
    template = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined).from_string(source)
    return template.render(study=study, tables=tables(study), advice=advice(study), plots=plots)
