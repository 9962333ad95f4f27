"""A study as one HTML file, with its plots inside it and no script."""

import io
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

from matplotlib.figure import Figure

from specdec.tools.bench.sweeps import Study

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2430; max-width: 66rem; margin: 2rem auto; padding: 0 1rem }
section > div { display: flex; flex-wrap: wrap; gap: 1rem 2rem; align-items: center }
svg { width: 30rem; max-width: 100%; height: auto }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums }
th, td { padding: .2rem .6rem; text-align: right; border-bottom: 1px solid #d8dde4 }
blockquote { margin: 1rem 0; padding-left: 1rem; border-left: 3px solid #d8dde4; overflow-wrap: anywhere }
small { display: block; color: #5a6575 } mark { background: #c9f0d2 }
"""

Table = tuple[Sequence[str], Iterable[Sequence[object]]]


def tables(study: Study) -> dict[str, Table]:
    def bleu(score: float | None) -> str:
        return "-" if score is None else f"{score:.1f}"

    return {
        "Draft length": (
            ("Draft length", "Tokens a step", "ms a text", "Predicted ms", "Speed-up"),
            [
                (
                    p.draft_length,
                    f"{p.tokens_per_step:.2f}",
                    f"{p.ms:.0f}",
                    f"{p.predicted_ms:.0f}",
                    f"{p.speedup:.2f}x",
                )
                for p in study.lengths
            ],
        ),
        "Relaxed acceptance": (
            ("beta", "tau", "Tokens a step", "Speed-up", "BLEU", "Against greedy"),
            [
                (
                    p.beta,
                    p.tau,
                    f"{p.tokens_per_step:.2f}",
                    f"{p.speedup:.2f}x",
                    bleu(p.bleu),
                    bleu(p.bleu_against_greedy),
                )
                for p in study.relaxations
            ],
        ),
        "Batch size": (
            ("Batch", "Draft length", "Texts a second", "Median ms"),
            [(p.batch_size, p.draft_length, f"{p.texts_per_second:.1f}", f"{p.median_ms:.0f}") for p in study.batches],
        ),
    }


def advice(study: Study) -> str:
    best = study.recommended
    if best is None:
        return 'For advice on beta and tau, give references: --references FILE, or a "reference" on every JSON line.'
    choice = "beta=1, which is lossless" if best.beta == 1 else f"beta={best.beta}, tau={best.tau}"
    return f"The fastest within {study.budget:g} BLEU of greedy is {choice}: {best.speedup:.2f}x plain decoding."


def as_markdown(table: Table) -> str:
    heads, rows = table
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (heads, ["---"] * len(heads), *rows))


def as_html(study: Study) -> str:
    notes = (
        "Lossless, at batch 1, against plain decoding. The prediction is L / Tok * (t_d + t_v) plus the encoder.",
        f"{advice(study)} Any beta above 1 changes the output, and BLEU on few texts is noisy.",
        "Each client sends its next text when it has its last result.",
    )
    sections = [
        f"<section><h2>{title}</h2><p>{escape(note)}</p><div>{plot(study)}{_table(table)}</div></section>"
        for (title, table), note, plot in zip(
            tables(study).items(), notes, (_lengths, _relaxations, _batches), strict=True
        )
    ]
    samples = [
        f"<blockquote><small>{escape(source[:400])}{'…' * (len(source) > 400)}</small>"
        + "".join(f"<mark>{escape(span.text)}</mark>" if span.drafted else escape(span.text) for span in spans)
        + "</blockquote>"
        for source, spans in study.samples
    ]
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
        f"<title>specdec bench</title><style>{_STYLE}</style><h1>specdec bench</h1><p>{escape(study.setting)}</p>"
        f"{''.join(sections)}<h2>Samples</h2><p><mark>Marked</mark> text is accepted drafts.</p>{''.join(samples)}"
    )


def _table(table: Table) -> str:
    heads, rows = table
    cells = "".join(f"<tr>{''.join(f'<td>{escape(str(cell))}</td>' for cell in row)}</tr>" for row in rows)
    return f"<table><tr>{''.join(f'<th>{head}</th>' for head in heads)}</tr>{cells}</table>"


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


def _lengths(study: Study) -> str:
    axes, (*fixed, auto) = _axes("Draft length", "ms a text"), study.lengths
    lengths = [point.draft_length for point in fixed]
    axes.plot(lengths, [point.ms for point in fixed], "o-", label="measured")
    axes.plot(lengths, [point.predicted_ms for point in fixed], "x--", label="cost model")
    axes.axhline(auto.ms, color="tab:green", label="auto")
    axes.set(xticks=lengths, ylim=(0, None))
    axes.legend(frameon=False)
    return _svg(axes)


def _relaxations(study: Study) -> str:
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


def _batches(study: Study) -> str:
    axes = _axes("Texts a second", "Median latency, ms")
    for length, label in ((0, "plain"), ("auto", "speculative")):
        points = [point for point in study.batches if point.draft_length == length]
        axes.plot(
            [point.texts_per_second for point in points], [point.median_ms for point in points], "o-", label=label
        )
        for point in points if length == 0 else ():
            axes.annotate(
                point.batch_size, (point.texts_per_second, point.median_ms), (-12, 5), textcoords="offset points"
            )
    axes.legend(frameon=False)
    return _svg(axes)
