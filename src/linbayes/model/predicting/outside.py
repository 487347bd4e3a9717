"""Noticing rows that lie far outside those that a model was fitted on."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta

import numpy as np

from linbayes.common.columns import Chunk
from linbayes.common.labels import sorted_labels
from linbayes.common.notices import Notice
from linbayes.errors import counted, listing, quoted
from linbayes.formula.terms.group import ABSENT
from linbayes.model.data.complete_rows import merge_levels
from linbayes.model.state import State

_CHANCE = 3.0  # far rows that a long tail may bring, for each training set's worth of new rows
_VERY_FAR = 4.0  # the `excess` at which even one row is worth a warning


@dataclass(frozen=True)
class Outside:
    """A summary, which merges, of the ways in which some new rows are unlike the training rows."""

    n_rows: int = 0
    n_far: int = 0
    worst: float = 0.0  # the largest `excess` of any row
    columns: frozenset[str] = frozenset()  # those in which a row is far
    new: dict[str, frozenset[str]] = field(default_factory=dict)  # levels, by grouping

    @staticmethod
    def of(state: State, rows: Chunk) -> Outside:
        far, new = Outside.far(state, rows), state.design.new_levels(rows)
        return replace(far, new=state.design.new_groups(new)) if new else far

    @staticmethod
    def far(state: State, rows: Chunk) -> Outside:
        """Summarise the rows by their numbers alone, with no look at their groups."""
        if not len(rows):
            return Outside()
        excess, far = np.zeros(len(rows)), np.zeros(len(rows), dtype=bool)
        columns = frozenset[str]()
        for name, training_range in state.training_ranges.items():
            values = np.asarray(rows.columns[name])
            low, high = training_range.far_below, training_range.far_above
            if name in state.design.smoothed:  # a smooth knows nothing at all beyond its range
                low, high = training_range.low, training_range.high
            if np.fmin.reduce(values) < low or np.fmax.reduce(values) > high:
                excess = np.fmax(excess, training_range.excess(values))
                columns |= {name}
                far |= (values < low) | (values > high)
        if not columns:
            return Outside(len(rows))
        return Outside(len(rows), int(far.sum()), excess.max(initial=0.0), columns)

    def merge(self, other: Outside) -> Outside:
        """Return the summary of both sets of rows."""
        return Outside(
            self.n_rows + other.n_rows,
            self.n_far + other.n_far,
            max(self.worst, other.worst),
            self.columns | other.columns,
            merge_levels(self.new, other.new),
        )

    def notices(self, state: State) -> list[Notice]:
        return [*self._far(state), *new_groups(self.new)]

    def _far(self, state: State) -> list[Notice]:
        """Warn of far rows, unless so many new rows would reach that far into a tail by chance."""
        if not self.n_far:
            return []
        ratio = self.n_rows / (state.fit.n_rows + 1)
        smoothed = state.design.smoothed
        by_chance = _CHANCE * ratio * (math.sqrt(len(state.training_ranges)) + 2 * len(smoothed))
        if self.n_far <= by_chance and self.worst <= _VERY_FAR * math.sqrt(max(ratio, 1.0)):
            return []

        def shown(name: str, value: float) -> str:
            if state.design.kinds[name] == "date":
                return f"{datetime(1970, 1, 1) + timedelta(value):%Y-%m-%d}"
            return f"{value:.6g}"

        ranges = (
            f"{name} ran from {shown(name, trained.low)} to {shown(name, trained.high)}"
            for name, trained in state.training_ranges.items()
            if name in self.columns
        )
        text = (
            f"Far outside the training rows, where {listing(ranges)}: "
            f"{counted(self.n_far, 'row')} of {self.n_rows:,}. Predictions there rest on the "
            "formula's shape alone, and their intervals don't allow for its being wrong."
        )
        if smoothed & self.columns:
            text += " Beyond its range, a smooth goes on as a line."
        return [Notice("data", text)]


def new_groups(new: Mapping[str, frozenset[str]]) -> list[Notice]:
    """Name each grouping's levels that the model never saw."""

    def finding(name: str, levels: frozenset[str]) -> str:
        """Tell new levels apart from the rows' lacking the grouping's column."""
        if ABSENT in levels:
            return f"These rows have no column for {name}, so they are taken as one new group"
        if min(levels).startswith(ABSENT):
            return (
                f"These rows lack a column of {name}, so they are taken as "
                f"{counted(len(levels), 'new group')}"
            )
        named = listing(map(quoted, sorted_labels(levels)), most=6)
        return f"{name} has {counted(len(levels), 'new level')}: {named}"

    ending = "For a new group, the spread between groups enters the prediction."
    return [Notice("data", f"{finding(name, levels)}. {ending}") for name, levels in new.items()]
