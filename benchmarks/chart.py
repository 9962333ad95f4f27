"""Draw the README's chart from docs/benchmarks.md: the int8 rows of its first table, and the first row on speech."""

import re
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"


def first_table(markdown: str) -> list[dict[str, str]]:
    """Its rows, each as the cells by column head."""
    table = re.findall(r"(?:^\|.*\n)+", markdown, re.MULTILINE)[0]
    heads, _, *rows = ([cell.strip(" *") for cell in line.split("|")[1:-1]] for line in table.splitlines())
    return [dict(zip(heads, row, strict=True)) for row in rows]


def main() -> None:
    page = (DOCS / "benchmarks.md").read_text(encoding="utf-8")
    rows = [row for row in first_table(page) if row["Precision"] == "int8"]
    speech = first_table(page.partition("## Speech")[2])[0]
    rows.append(speech | {"Work": f"{speech['Work']}\n(against faster-whisper, on a Zen 4)"})
    axes = Figure((8, 0.6 * len(rows) + 1), layout="constrained").subplots()
    for column, shift, colour in (("Plain", -0.19, "#9db4cc"), ("Speculative", 0.19, "#1f6fc0")):
        ratios = [float(row[column].removesuffix("x")) for row in rows]
        bars = axes.barh([at + shift for at in range(len(rows))], ratios, 0.36, color=colour, label=column)
        axes.bar_label(bars, fmt="%.2fx", padding=3)
    axes.axvline(1, color="#444", linestyle="--", linewidth=1, label="CTranslate2")
    axes.set_yticks(range(len(rows)), [row["Work"] for row in rows])
    axes.set_xlabel("Speed against CTranslate2: int8, lossless, 2 threads of a Zen 3")
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="center right", bbox_to_anchor=(1, 0.35))
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):
        axes.figure.savefig(DOCS / "speed.svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))


if __name__ == "__main__":
    main()
