"""Refusing a fit that would be too large, before it allocates anything."""

from __future__ import annotations

from typing import Any

from linbayes.core.methods.method import Method
from linbayes.core.summaries.layout import Layout
from linbayes.core.summaries.moments import MAX_COLUMNS
from linbayes.errors import InputError, listing

MOST_CELLS = MAX_COLUMNS**2  # in any one array, which is 800 MB
MOST_CELLS_FOR_FEW_ROWS = 6000**2  # with fewer rows than columns, the data can't be worth more


def require_room(method: Method[Any], layout: Layout, n_rows: int | None) -> None:
    """Raise an `InputError` if the fit's largest array would be too large, and suggest a remedy.

    `n_rows` is None where no pass has counted the rows yet.
    """
    has_few_rows = n_rows is not None and n_rows < layout.n_slopes
    limit = MOST_CELLS_FOR_FEW_ROWS if has_few_rows else MOST_CELLS
    cells = method.largest_array(layout, n_rows)
    if cells <= limit:
        return
    widest = sorted(layout.owners, key=lambda term: -len(term.columns))[:3]
    culprits = [
        f"{term.name} ({len(term.columns):,})"
        for term in widest
        if 10 * len(term.columns) > layout.n_slopes
    ]
    cause = f", most of them from {listing(culprits)}" if culprits else ""
    is_classifier = layout.response not in layout.outcomes
    remedy = "penalised logistic regression" if is_classifier else "ridge or lasso"
    categories = [term.name for term in widest if len(term.columns) > 1 and not term.basis]
    if culprits and categories:
        remedy = f"a group term such as (1 | {categories[0]}) in a bayes- model, or {remedy}"
    raise InputError(
        f"This {method.name} fit needs an array of {8e-6 * cells:,.0f} MB, and the limit is "
        f"{8e-6 * limit:,.0f} MB{' with fewer rows than columns' if has_few_rows else ''}. It has "
        f"{layout.n_slopes:,} columns{cause}. Use fewer, or {remedy}."
    )
