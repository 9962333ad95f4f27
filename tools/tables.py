"""Tables of figures, as text."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple


class FigureTable(NamedTuple):
    heads: Sequence[str]
    rows: Sequence[Sequence[object]]  # already formatted; None is a figure that does not apply

    @classmethod
    def of(cls, rows: Iterable[Mapping[str, Any]], columns: Mapping[str, str]) -> "FigureTable":
        """Format rows of named values. `columns` maps each heading to a template, such as "{speedup:.2f}x"."""
        return cls(list(columns), [[_cell(template, row) for template in columns.values()] for row in rows])

    def as_text(self) -> str:
        return self._render("plain")

    def as_markdown(self) -> str:
        return self._render("github")

    def _render(self, style: str) -> str:
        from tabulate import tabulate  # takes 15 ms, which commands without tables should not pay

        alignment = ["left", *["right"] * (len(self.heads) - 1)] if self.rows else None
        return tabulate(self.rows, self.heads, style, missingval="-", disable_numparse=True, colalign=alignment)


def _cell(template: str, row: Mapping[str, Any]) -> str | None:
    try:
        return template.format_map(row)
    except TypeError:  # the figure is None
        return None
