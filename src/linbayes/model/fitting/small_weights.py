"""Naming counts that add up to next to no rows, as shares do. They break a fit in many ways."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from linbayes.common.columns import Chunk
from linbayes.common.notices import Notice
from linbayes.core.fits.fit import Fit
from linbayes.core.summaries.blocks import add_each
from linbayes.errors import InputError, SeparationError, counted
from linbayes.formula.design import Design
from linbayes.formula.knots import Counts
from linbayes.model.data.complete_rows import UsableRows


def _finding(design: Design, weight: float, n_rows: int) -> str | None:
    """Say that the weights total too little, if they are well short of the rows and the terms."""
    layout = design.layout
    needed = max(len(layout.terms), 3, *(group.n_levels for group in layout.groups))
    if weight > needed or weight > n_rows / 2:
        return None
    return (
        f"Weights are counts, and these total {counted(weight, 'row')}: too few for inference. "
        "Scale them to add up to the number of observations or, if they are no counts, set "
        'weight_type="sampling" or weight_type="precision" (--weight-type).'
    )


def _weight_and_rows(row_counts: Counts, chunk: Chunk) -> tuple[float, int]:
    counts = row_counts(chunk)
    return float(len(chunk) if counts is None else counts.sum()), len(chunk)


@contextmanager
def blaming_small_weights(design: Design, rows: UsableRows) -> Iterator[None]:
    """Turn a fit's refusal into one that names the weights, if those total too little."""
    try:
        yield
    except InputError as error:
        work = partial(_weight_and_rows, design.row_counts(rows.weights))
        totals = rows.parts.fold(work, add_each)
        if totals is None or (text := _finding(design, *totals)) is None:
            raise
        if isinstance(error, SeparationError):  # which may be true all the same
            raise SeparationError(f"{text} {error}") from error
        raise InputError(text) from error


def with_small_weights_said(design: Design, fit: Fit) -> Fit:
    """Warn of small weights, in place of what they make a fit say of noise and convergence."""
    text = _finding(design, fit.weight, fit.n_rows)
    if text is None or any(notice.topic == "small weights" for notice in fit.notices):
        return fit
    unrelated = (
        notice
        for notice in fit.notices
        if notice.text != fit.no_intervals and notice.kind != "convergence"
    )
    return replace(
        fit,
        notices=(Notice("data", text, "small weights"), *unrelated),
        no_intervals=text if fit.no_intervals else fit.no_intervals,
    )
