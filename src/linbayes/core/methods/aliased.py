"""Notices of aliased columns, which are constant or linearly dependent.

A prior or a penalty gives such columns an answer all the same, so the fit itself doesn't show them.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from linbayes.common.notices import Notice, dependent_columns
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.solvers.absorbed import Absorbed
from linbayes.core.solvers.problem import LeastSquaresProblem
from linbayes.core.summaries.blocks import Block, Source
from linbayes.core.summaries.layout import Layout, labelled
from linbayes.core.summaries.level_sums import ColumnSummary
from linbayes.core.summaries.levels import LevelMoments
from linbayes.core.summaries.moments import Moments


def aliased_columns(moments: Moments, layout: Layout, label: str = "") -> list[Notice]:
    """Name the aliased columns outside smooths, unless there are no more rows than columns.

    With so few rows they are bound to be dependent. `label` names a further formula, as "noise".
    """
    if not layout.n_plain or max(moments.weight, moments.n_rows) <= layout.n_plain:
        return []
    return _notices(LeastSquaresProblem(moments, layout.plain), label)


def aliased_with_levels(levels: LevelMoments, layout: Layout) -> list[Notice]:
    """Name the other columns that are dependent within the levels of a large category."""
    assert layout.large is not None
    within = Absorbed(levels, layout, layout.large, precisions=False).within
    return _notices(within, "") if layout.large.rest.n_slopes else []


def aliased_in_fit(fit: RegressionFit, source: Source) -> Iterator[Notice]:
    """Name the aliased columns of a regression's main formula, and of each further formula.

    The main formula is judged from whichever summary the fit keeps. One that keeps none is judged
    by a new pass over the rows, but only if further formulas need such passes anyway.
    """
    layout = source.layout
    if fit.levels is not None:
        yield from aliased_with_levels(fit.levels, layout)
    elif fit.sums is not None:
        yield from aliased_columns(fit.sums.column_summary.moments, layout)
    elif fit.moments is not None:
        yield from aliased_columns(fit.moments, layout)
    elif layout.formulas:
        yield from aliased_columns(_moments(source, layout), layout)
    for number, (label, further_layout) in enumerate(layout.formulas.items()):
        rows = source.map(partial(further_rows, number))
        yield from aliased_columns(_moments(rows, further_layout), further_layout, label)


def further_rows(number: int, block: Block) -> Block:
    """Return the rows in the design of one of the further formulas, with a response of zeros."""
    return replace(block.further[number], y=np.zeros(len(block)), weight=block.weight)


def _moments(source: Source, layout: Layout) -> Moments:
    return source.fold(partial(ColumnSummary.of, layout), ColumnSummary.merge).moments


def _notices(design: LeastSquaresProblem, label: str) -> list[Notice]:
    """Return one notice that names the design's dependent columns, or none at full rank."""
    names = np.array(design.layout.names)[design.span.dependent]
    if not len(names):
        return []
    return [dependent_columns([labelled(label, str(name)) for name in names], settled=True)]
