"""Tables of figures, as text."""

from collections.abc import Sequence
from typing import NamedTuple


class FigureTable(NamedTuple):
    heads: Sequence[str]
    rows: Sequence[Sequence[object]]  # formatted already; None stands for a figure that does not apply

    def as_text(self) -> str:
        return self._render("plain")

    def as_markdown(self) -> str:
        return self._render("github")

    def _render(self, style: str) -> str:
        from tabulate import tabulate  # 15 ms that the commands without tables need not wait

        alignment = ["left", *["right"] * (len(self.heads) - 1)] if self.rows else None
        return tabulate(self.rows, self.heads, style, missingval="-", disable_numparse=True, colalign=alignment)


def figure(value: float | None, form: str, unit: str = "") -> str | None:
    """A cell."""
    return None if value is None else format(value, form) + unit
