"""Formatting of results as tables, in plain text for a terminal and in HTML for a notebook."""

from collections.abc import Sequence
from html import escape
from typing import NamedTuple


class TextTable(NamedTuple):
    """A table of preformatted cells."""

    title: str  # The line above the table, or "" for none.
    header: Sequence[str] = ()  # The column headings.
    rows: Sequence[Sequence[str]] = ()  # The cells of each row.
    align: str = ""  # "<" or ">" for each column. Any remaining columns are left-aligned.

    def to_text(self) -> str:
        """Return the table with each column padded to one width."""
        rows = [list(map(escape_control_characters, row)) for row in (self.header, *self.rows) if row]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [escape_control_characters(self.title)]
        for row in rows:
            cells = (
                f"{cell:{self._get_alignment(column)}{widths[column]}}" for column, cell in enumerate(row)
            )
            lines.append("  ".join(cells).rstrip())
        return "\n".join(filter(None, lines))

    def to_html(self) -> str:
        """Return the table as an HTML fragment, with all text escaped."""
        header = self._format_html_row("th", self.header)
        body = "".join(self._format_html_row("td", row) for row in self.rows)
        title = f"<p>{_escape_html(self.title)}</p>" if self.title else ""
        # These classes stop notebooks from rendering text between dollar signs as a formula.
        return f'<div class="tex2jax_ignore mathjax_ignore">{title}<table>{header}{body}</table></div>'

    def _format_html_row(self, tag: str, cells: Sequence[str]) -> str:
        elements = []
        for column, cell in enumerate(cells):
            alignment = "right" if self._get_alignment(column) == ">" else "left"
            elements.append(f'<{tag} style="text-align:{alignment}">{_escape_html(cell)}</{tag}>')
        return f"<tr>{''.join(elements)}</tr>" if elements else ""

    def _get_alignment(self, column: int) -> str:
        return self.align[column : column + 1] or "<"


class TableDisplayMixin:
    """Displays a result as the tables that `_build_tables` returns. A dataclass needs `repr=False`."""

    def _build_tables(self) -> list[TextTable]:
        """Return the tables to display, in order."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return "\n\n".join(table.to_text() for table in self._build_tables())

    def _repr_html_(self) -> str:
        return "".join(table.to_html() for table in self._build_tables())


def escape_control_characters(text: str) -> str:
    """Return `text` on one line, with each unprintable character as its Python escape sequence."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def format_truncation_note(
    n_shown: int, n_total: int, item_name: str, advice: str = "Take a slice to see them."
) -> list[TextTable]:
    """Return a one-line table that counts the omitted items, or no table if all are shown."""
    if n_shown >= n_total:
        return []
    return [TextTable(f"... and {n_total - n_shown:,} more {item_name}. {advice}")]


def _escape_html(text: str) -> str:
    return escape(escape_control_characters(text))
