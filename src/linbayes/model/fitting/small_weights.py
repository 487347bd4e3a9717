"""Weights that add up to next to no rows, as shares do. They break a fit in many ways."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from linbayes.core.common.columns import Chunk
from linbayes.core.common.notices import Notice
from linbayes.core.fits.fit import Fit
from linbayes.core.summaries.blocks import add_each
from linbayes.errors import InputError, SeparationError, counted
from linbayes.formula.design import Design
from linbayes.model.rows import UsableRows

_OPENING = "Weights are counts"


def _finding(design: Design, weight: float, n_rows: int) -> str | None:
    layout = design.layout
    needed = max(len(layout.terms), 3, *(group.n_levels for group in layout.groups))
    if weight > needed or weight > n_rows / 2:
        return None
    return (
        f"{_OPENING}, and these total {counted(weight, 'row')}: too few for inference. Scale them "
        "to add up to the number of observations or, if they are no counts, set "
        'weight_type="sampling" or weight_type="precision" (--weight-type).'
    )


@contextmanager
def blaming_small_weights(design: Design, rows: UsableRows) -> Iterator[None]:
    def sizes(chunk: Chunk) -> tuple[float, int]:
        counts = design.row_counts(rows.weights)(chunk)
        return float(np.sum(len(chunk) if counts is None else counts)), len(chunk)

    try:
        yield
    except InputError as error:
        found = rows.parts.fold(sizes, add_each)
        if found is None or (text := _finding(design, *found)) is None:
            raise
        if isinstance(error, SeparationError):  # which may be true all the same
            raise SeparationError(f"{text} {error}") from error
        raise InputError(text) from error


def with_small_weights_said(design: Design, fit: Fit) -> Fit:
    """In place of what they make the fit itself say of exact fits and convergence."""
    text = _finding(design, fit.weight, fit.n_rows)
    if text is None or any(notice.text.startswith(_OPENING) for notice in fit.notices):
        return fit
    kept = (notice for notice in fit.notices if notice.text != fit.no_intervals)
    notices = Notice("data", text), *(n for n in kept if n.kind != "convergence")
    return replace(fit, notices=notices, no_intervals=fit.no_intervals and text)
