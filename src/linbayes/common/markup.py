"""Small pieces of HTML, in which users' text is escaped so that it can't become markup."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape

from linbayes.errors import visible


def element(tag: str, text: str) -> str:
    """Return one HTML element that holds this text."""
    return f"<{tag}>{escape(visible(text))}</{tag}>"


def table(
    title: str, rows: Sequence[Sequence[str]], words: Sequence[bool], header: bool = True
) -> str:
    """Return a heading and an HTML table, whose first row names the columns if `header` is set.

    `words` marks the columns of text, which are aligned left. Numbers are aligned right.
    """
    lines = []
    for row_number, row in enumerate(rows):
        tag = "th" if header and row_number == 0 else "td"
        cells = (
            f'<{tag} style="text-align:{"left" if left else "right"}">{cell}</{tag}>'
            for cell, left in zip(map(escape, map(visible, row)), words, strict=True)
        )
        lines.append(f"<tr>{''.join(cells)}</tr>")
    body = f"<table>{''.join(lines)}</table>"
    return f'{element("h3", title)}<div class="table" style="overflow-x:auto">{body}</div>'


def for_notebook(*parts: str) -> str:
    """Join pieces of HTML for display in a notebook."""
    # The classes stop notebooks from reading a label with two dollar signs as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'
