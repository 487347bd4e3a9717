"""A summary: text when printed, HTML in a notebook or a report."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from linbayes.common import markup
from linbayes.common.markup import element
from linbayes.display.text import show, width
from linbayes.errors import visible

_MOST_ROWS = 200


@dataclass(frozen=True)
class Table:
    """A titled table by column, of which at most the first 200 rows are shown."""

    title: str
    columns: Mapping[str, Sequence[object]]
    header: bool = True

    @staticmethod
    def of_facts(title: str, facts: Mapping[str, object]) -> Table:
        """Make a table with no header, and a row for each name and its value."""
        return Table(title, {"name": list(facts), "value": list(facts.values())}, header=False)

    def _cells(self) -> tuple[list[list[str]], list[bool], str]:
        """Return the rows as text, which columns hold words, and a note of any rows left out."""
        columns = [list(values[:_MOST_ROWS]) for values in self.columns.values()]
        rows = [[show(value) for value in row] for row in zip(*columns, strict=True)]
        hidden = max(map(len, self.columns.values())) - len(rows)
        words = [all(isinstance(value, str) for value in column) for column in columns]
        note = f"... and {hidden:,} more rows" if hidden else ""
        if self.header:
            rows = [list(map(visible, self.columns)), *rows]
        return rows, words, note

    def text(self) -> str:
        """Lay the table out for a terminal, with words to the left and numbers to the right."""
        rows, words, note = self._cells()
        widths = [max(map(width, column)) for column in zip(*rows, strict=True)]
        lines = [visible(self.title)]
        for row in rows:
            cells = []
            for cell, size, is_words in zip(row, widths, words, strict=True):
                gap = " " * (size - width(cell))
                cells.append(cell + gap if is_words else gap + cell)
            lines.append(("  " + "  ".join(cells)).rstrip())
        if note:
            lines.append(f"  {note}")
        return "\n".join(lines)

    def html(self) -> str:
        rows, words, note = self._cells()
        table = markup.table(self.title, rows, words, self.header)
        return table + element("p", note) if note else table


class Summary(str):
    """A description of a result. It is a string, and it shows as tables in a notebook.

    Examples
    --------
    >>> print(Summary("Title", ["A sentence."]))
    Title
    A sentence.
    """

    heading: str
    sentences: Sequence[str]
    tables: Sequence[Table]
    warnings: Sequence[str]

    def __new__(
        cls,
        title: str,
        sentences: Sequence[str] = (),
        tables: Sequence[Table] = (),
        warnings: Sequence[str] = (),
    ) -> Summary:
        """Lay out the text, and keep its parts for HTML and for pickling."""
        sections = [
            "\n".join([visible(title), *map(_wrap, sentences)]),
            *(table.text() for table in tables),
            *(_wrap(f"Warning: {warning}") for warning in warnings),
        ]
        summary = super().__new__(cls, "\n\n".join(sections))
        summary.heading, summary.sentences = title, sentences
        summary.tables, summary.warnings = tables, warnings
        return summary

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.heading, self.sentences, self.tables, self.warnings

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        parts = [
            element("h2", self.heading),
            *(element("p", sentence) for sentence in self.sentences),
            *(table.html() for table in self.tables),
            *(element("p", f"Warning: {warning}") for warning in self.warnings),
        ]
        return markup.for_notebook(*parts)


def _wrap(sentence: str) -> str:
    return textwrap.fill(visible(sentence), 100, break_long_words=False, break_on_hyphens=False)
