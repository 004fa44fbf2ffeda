"""Tables and arrays for terminals and notebooks. Everything that users name is escaped."""

from collections.abc import Callable, Sequence
from html import escape

import numpy as np

_MOST_VALUES = 200


class Table:
    """Rows of text that print in a terminal and display in a notebook.

    A subclass gives the ``_cells``. Its first ``_left`` columns are aligned left, the rest right.
    """

    _left = 1

    def _cells(self) -> tuple[Sequence[Sequence[str]], str]:
        """The rows, headings first, and a closing remark."""
        raise NotImplementedError

    def __repr__(self) -> str:
        rows, remark = self._cells()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join(
                cell.ljust(width) if j < self._left else cell.rjust(width)
                for j, (cell, width) in enumerate(zip(row, widths, strict=True))
            ).rstrip()
            for row in rows
        ]
        return "\n".join([*lines, remark]).rstrip()

    def _repr_html_(self) -> str:
        rows, remark = self._cells()
        lines = []
        for i, row in enumerate(rows):
            tag = "td" if i else "th"
            cells = (
                f'<{tag} style="text-align:{"left" if j < self._left else "right"};'
                f'white-space:pre">{escape(cell)}</{tag}>'
                for j, cell in enumerate(row)
            )
            lines.append(f"<tr>{''.join(cells)}</tr>")
        return f"<table>{''.join(lines)}</table><p>{escape(remark)}</p>"


def array_html(name: str, facts: Sequence[str], read: Callable[[], np.ndarray]) -> str:
    """A line that says what an array is, then its values, or why they cannot be read."""
    try:
        values = np.array2string(read(), separator=", ", threshold=_MOST_VALUES)
    except ValueError as error:
        values = str(error)
    return f"<div><b>{escape(name)}</b> {escape(', '.join(facts))}<pre>{escape(values)}</pre></div>"
