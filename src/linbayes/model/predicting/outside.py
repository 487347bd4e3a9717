"""Noticing rows that lie far outside those that a model was fitted on."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta

import numpy as np

from linbayes.core.common.columns import Chunk
from linbayes.core.common.labels import sorted_labels
from linbayes.core.common.notices import Notice
from linbayes.errors import counted, listing, quoted
from linbayes.formula.terms.group import ABSENT
from linbayes.model.rows import merge_levels
from linbayes.model.state import State

_CHANCE = 3.0  # far rows that a long tail may bring, for each training set's worth of new rows
_VERY_FAR = 4.0


@dataclass(frozen=True)
class Outside:
    n_rows: int = 0
    n_far: int = 0
    worst: float = 0.0
    columns: frozenset[str] = frozenset()
    new: dict[str, frozenset[str]] = field(default_factory=dict)  # levels, by grouping

    @staticmethod
    def of(state: State, rows: Chunk) -> Outside:
        new = state.design.new_groups(state.design.new_levels(rows))
        return replace(Outside.far(state, rows), new=new)

    @staticmethod
    def far(state: State, rows: Chunk) -> Outside:
        """By their numbers alone."""
        excess, columns = np.zeros(len(rows)), frozenset[str]()
        far, smoothed = np.zeros(len(rows), dtype=bool), state.design.smoothed
        for name, reach in state.reach.items() if len(rows) else ():
            values = np.asarray(rows.columns[name])
            # A smooth knows nothing at all beyond its range.
            low, high = (
                (reach.low, reach.high) if name in smoothed else (reach.far_below, reach.far_above)
            )
            if np.fmin.reduce(values) < low or np.fmax.reduce(values) > high:
                excess, columns = np.fmax(excess, reach.excess(values)), columns | {name}
                far |= (values < low) | (values > high)
        return Outside(len(rows), int(far.sum()), excess.max(initial=0.0), columns)

    def merge(self, other: Outside) -> Outside:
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
        """Many new rows reach further into a tail than the training rows did, which is no fault."""
        ratio = self.n_rows / (state.fit.n_rows + 1)
        smoothed = state.design.smoothed
        chance = self.n_far <= _CHANCE * ratio * (math.sqrt(len(state.reach)) + 2 * len(smoothed))
        if chance and self.worst <= _VERY_FAR * math.sqrt(max(ratio, 1.0)):
            return []

        def shown(name: str, value: float) -> str:
            if state.design.kinds[name] == "date":
                return f"{datetime(1970, 1, 1) + timedelta(value):%Y-%m-%d}"
            return f"{value:.6g}"

        ranges = (
            f"{name} ran from {shown(name, reach.low)} to {shown(name, reach.high)}"
            for name, reach in state.reach.items()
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
    def finding(name: str, levels: frozenset[str]) -> str:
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
