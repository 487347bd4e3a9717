"""Noticing rows that lie far outside those that a model was fitted on."""

from __future__ import annotations

import math
from dataclasses import dataclass
from datetime import datetime, timedelta

import numpy as np

from linbayes.core.common.columns import Chunk
from linbayes.core.common.notices import Notice
from linbayes.errors import counted, listing
from linbayes.model.state import State

_CHANCE = 3.0  # far rows that a long tail may bring, for each training set's worth of new rows
_VERY_FAR = 4.0


@dataclass(frozen=True)
class Outside:
    n_rows: int = 0
    n_far: int = 0
    worst: float = 0.0
    columns: frozenset[str] = frozenset()

    @staticmethod
    def of(state: State, rows: Chunk) -> Outside:
        excess, columns = np.zeros(len(rows)), frozenset[str]()
        for name, reach in state.reach.items() if len(rows) else ():
            values = np.asarray(rows.columns[name])
            if values.min() < reach.far_below or values.max() > reach.far_above:
                excess, columns = np.maximum(excess, reach.excess(values)), columns | {name}
        return Outside(len(rows), int((excess > 1).sum()), excess.max(initial=0.0), columns)

    def merge(self, other: Outside) -> Outside:
        return Outside(
            self.n_rows + other.n_rows,
            self.n_far + other.n_far,
            max(self.worst, other.worst),
            self.columns | other.columns,
        )

    def notices(self, state: State) -> list[Notice]:
        """Many new rows reach further into a tail than the training rows did, which is no fault."""
        ratio = self.n_rows / (state.fit.n_rows + 1)
        chance = self.n_far <= _CHANCE * ratio * math.sqrt(len(state.reach))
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
        return [Notice("data", text)]
