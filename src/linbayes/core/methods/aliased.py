"""Naming the columns that the rows can't tell apart, in a fit whose prior or penalty hides them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from linbayes.core.common.notices import Notice, dependent_columns
from linbayes.core.solvers.absorbed import Absorbed
from linbayes.core.solvers.problem import Problem
from linbayes.core.summaries.blocks import Block, Source
from linbayes.core.summaries.layout import Layout, labelled
from linbayes.core.summaries.level_sums import ColumnSummary
from linbayes.core.summaries.levels import LevelMoments
from linbayes.core.summaries.moments import Moments


def aliased_columns(moments: Moments, layout: Layout, label: str = "") -> list[Notice]:
    """Name the dependent plain columns, unless there are too few rows for any to be otherwise."""
    if not layout.n_plain or max(moments.weight, moments.n_rows) <= layout.n_plain:
        return []
    return _named(Problem(moments, layout.plain), label)


def aliased_with_levels(levels: LevelMoments, layout: Layout) -> list[Notice]:
    """Name the other columns that are dependent within the levels of a large category."""
    assert layout.large is not None
    within = Absorbed(levels, layout, layout.large, False).within
    return _named(within, "") if layout.large.rest.n_slopes else []


def aliased_in_fit(fit: Any, source: Source) -> Iterator[Notice]:
    """Name them from the summary that a fit of numbers keeps, and in its further formulas."""
    layout, sums = source.layout, getattr(fit, "sums", None)
    if getattr(fit, "levels", None) is not None:
        yield from aliased_with_levels(fit.levels, layout)
    elif moments := sums.column_summary.moments if sums else getattr(fit, "moments", None):
        yield from aliased_columns(moments, layout)
    elif layout.formulas:
        yield from aliased_columns(_moments(source, layout), layout)
    for at, (label, own) in enumerate(layout.formulas.items()):
        yield from aliased_columns(_moments(source.map(partial(further_rows, at)), own), own, label)


def further_rows(at: int, block: Block) -> Block:
    """Return the rows in the design of one of the further formulas."""
    return replace(block.further[at], y=np.zeros(len(block)), weight=block.weight)


def _moments(source: Source, layout: Layout) -> Moments:
    return source.fold(partial(ColumnSummary.of, layout), ColumnSummary.merge).moments


def _named(design: Problem, label: str) -> list[Notice]:
    names = np.array(design.layout.names)[design.span.dependent]
    if not len(names):
        return []
    return [dependent_columns([labelled(label, str(name)) for name in names], settled=True)]
