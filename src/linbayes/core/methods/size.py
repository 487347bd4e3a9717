"""Refusing a fit that would be too large, before it allocates anything."""

from __future__ import annotations

from typing import Any

from linbayes.core.methods.method import Method
from linbayes.core.summaries.layout import Layout
from linbayes.core.summaries.moments import MAX_COLUMNS
from linbayes.errors import InputError, listing

MOST_CELLS = MAX_COLUMNS**2
MOST_CELLS_FOR_FEW_ROWS = 6000**2  # with fewer rows than columns, the data can't be worth more


def require_room(method: Method[Any], layout: Layout, n_rows: int | None) -> None:
    """`n_rows` is None where no pass has counted them yet."""
    few = n_rows is not None and n_rows < layout.n_slopes
    limit, cells = (
        MOST_CELLS_FOR_FEW_ROWS if few else MOST_CELLS,
        method.largest_array(layout, n_rows),
    )
    if cells <= limit:
        return
    owners = sorted(layout.owners, key=lambda owner: -len(owner.columns))[:3]
    named = [
        f"{o.name} ({len(o.columns):,})" for o in owners if 10 * len(o.columns) > layout.n_slopes
    ]
    cause = f", most of them from {listing(named)}" if named else ""
    grouped = next((o.name for o in owners if len(o.columns) > 1 and not o.basis), "")
    instead = (
        "penalised logistic regression"
        if layout.response not in layout.outcomes
        else "ridge or lasso"
    )
    remedy = (
        f"a group term such as (1 | {grouped}) in a bayes- model, or " if named and grouped else ""
    )
    raise InputError(
        f"This {method.name} fit needs an array of {8e-6 * cells:,.0f} MB, and the limit is "
        f"{8e-6 * limit:,.0f} MB{' with fewer rows than columns' if few else ''}. It has "
        f"{layout.n_slopes:,} "
        f"columns{cause}. Use fewer, or {remedy}{instead}."
    )
