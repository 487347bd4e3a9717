"""The effects of one grouping's levels: a caterpillar plot, or a meta-analysis's forest plot."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import ndtri

from linbayes.common.arrays import Indices, Matrix, Vector
from linbayes.common.columns import resolve_name
from linbayes.core.fits.fit import grouped
from linbayes.core.inference.studies import pooled_and_new
from linbayes.core.summaries.blocks import Block, LevelRows
from linbayes.core.summaries.layout import INTERCEPT, Layout
from linbayes.display.results import as_frame
from linbayes.model.state import State

_MOST_STUDIES = 120
_MOST_DRAWN = 400


@dataclass(frozen=True)
class Intervals:
    """Some estimates, with the ends of their intervals."""

    estimate: Vector
    lower: Vector
    upper: Vector


@dataclass(frozen=True)
class RankedLevels:
    """One term's effects in rising order. Of many levels, it has some at evenly spaced ranks."""

    grouping: str
    term: str
    n_levels: int
    ranks: Indices  # from 0
    names: list[str]
    effects: Intervals


@dataclass(frozen=True, kw_only=True)
class Forest:
    """The studies of a meta-analysis, in the model's order, and what they say together."""

    grouping: str
    response: str
    names: tuple[str, ...]
    precisions: Vector
    published: Intervals
    shrunk: Intervals  # given all the studies
    pooled_and_new: Intervals  # the mean of all studies, and then a new study's true effect
    has_moderators: bool  # those two are then at the average columns


def level_effects(
    state: State, group: str | None, term: str | None, level: float
) -> RankedLevels | Forest:
    """Return the effects on one term, by default the first. Known errors make it a forest."""
    table = as_frame(grouped(state.fit, state.layout).group_effects(state.layout, level))
    for column, name in (("group", group), ("term", term)):
        known = dict.fromkeys(table[column])
        chosen = table[column][0] if name is None else resolve_name(name, known, f" as a {column}")
        table = table.filter(table[column] == chosen)
    n_levels = table.height
    if state.fit.known_errors and table["term"][0] == INTERCEPT and n_levels <= _MOST_STUDIES:
        return _forest(state, table["group"][0], level)
    ranks = np.unique(np.linspace(0, n_levels - 1, _MOST_DRAWN).round()).astype(np.intp)
    table = table.sort("estimate")[ranks]
    effects = Intervals(*(table[name].to_numpy() for name in ("estimate", "lower", "upper")))
    return RankedLevels(
        table["group"][0], table["term"][0], n_levels, ranks, table["level"].to_list(), effects
    )


def _row_for_each_level(layout: Layout, grouping: int, means: Matrix) -> Block:
    """Return each level's mean row, placed in the groupings that the level lies within.

    A row of `means` has the level's total weight, its mean columns and its mean response.
    """
    n_levels = len(means)
    outer_levels = layout.nesting()
    groups = []
    for other, group in enumerate(layout.groups):
        codes = np.arange(n_levels) if other == grouping else outer_levels.get((grouping, other))
        z = np.zeros((n_levels, len(group.terms)))
        if codes is None:
            codes = np.zeros(n_levels, np.intp)
        elif group.is_intercept(0):
            z[:, 0] = 1.0
        groups.append(LevelRows(codes, z))
    rows = Block.of(means[:, 1:-1])
    return replace(rows, y=means[:, -1], weight=means[:, 0], groups=tuple(groups))


def _forest(state: State, name: str, level: float) -> Forest:
    """Return a meta-analysis's forest plot: each study as published and shrunk, and the pool."""
    fit: Any = state.fit  # one with known errors keeps its sums by level
    layout = state.layout
    grouping = [group.name for group in layout.groups].index(name)
    rows = _row_for_each_level(layout, grouping, fit.sums.of_levels(grouping))
    assert rows.weight is not None and state.average is not None
    (true_effects,) = fit.predictives(replace(rows, weight=None))
    half_width = ndtri((1 + level) / 2) / np.sqrt(rows.weight)
    overall = pooled_and_new(fit, layout, state.average, level)
    return Forest(
        grouping=name,
        response=layout.outcomes[0],
        names=layout.groups[grouping].levels,
        precisions=rows.weight,
        published=Intervals(rows.y, rows.y - half_width, rows.y + half_width),
        shrunk=Intervals(true_effects.mean, *true_effects.interval(level)),
        pooled_and_new=Intervals(overall["estimate"], overall["lower"], overall["upper"]),
        has_moderators=layout.n_slopes > 0,
    )
