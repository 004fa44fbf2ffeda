"""Tables for terminals and notebooks. Everything that users name is escaped."""

from collections.abc import Sequence
from html import escape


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
