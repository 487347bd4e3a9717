"""A hazard of exp(η + γ) in each piece of time, which is a Poisson likelihood by row and piece."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from linbayes.core.families.family import Family, RowTerms
from linbayes.core.families.links import LOG_HAZARD
from linbayes.core.families.response import EVENT_TIME
from linbayes.core.linalg.arrays import Array, Indices, Matrix, Vector, capped_exp
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.bounds import is_exact


def exposures(breaks: Vector, start: Vector, stop: Vector) -> Matrix:
    """The time that each span has in each piece: shape (rows, pieces)."""
    edges = np.concatenate([[0.0], breaks, [np.inf]])
    return np.maximum(
        np.minimum(stop[:, None], edges[1:]) - np.maximum(start[:, None], edges[:-1]), 0.0
    )


@dataclass(frozen=True)
class Hazard(Family):
    """What every model of a hazard ratio shares. It has a linear predictor for each piece."""

    breaks: tuple[float, ...] = ()
    rate: float = 1.0  # to start from

    response, link, of_times = EVENT_TIME, LOG_HAZARD, True

    @property
    def n_predictors(self) -> int:
        return len(self.breaks) + 1

    def prepared(self, rows: Block) -> Matrix:
        """By row: its exposures, the piece of its event or -1, and its stratum."""
        assert rows.bounds is not None
        breaks, stop = np.array(self.breaks), rows.bounds["low"]
        piece = np.where(is_exact(rows.bounds), np.searchsorted(breaks, stop), -1)
        spent = exposures(breaks, rows.bounds["entry"], stop)
        return np.asfortranarray(np.column_stack([spent, piece, rows.stratum]))

    def constants_of(self, y: Matrix) -> Indices:
        pieces = np.arange(self.n_predictors)[:, None]
        return pieces + self.n_predictors * y[:, -1].astype(np.intp) if y[:, -1].any() else pieces

    def starting_eta(self, y: Any) -> Array:
        return np.full((self.n_predictors, len(y)), math.log(self.rate))

    def link_variance(self, eta: Array) -> float:
        return math.pi**2 / 6

    def _expected(self, y: Matrix, eta: Array) -> Array:
        return capped_exp(eta) * y.T[:-2, None]

    def terms(self, y: Matrix, eta: Array, hessian: bool) -> RowTerms:
        expected, rows = self._expected(y, eta), np.flatnonzero(y[:, -2] >= 0)
        events = y[rows, -2].astype(np.intp), slice(None), rows
        loss, gradient = expected.sum(axis=0), expected.copy()
        loss[:, rows] -= eta[events].T - math.log(self.rate)
        gradient[events] -= 1.0
        return loss, gradient, expected

    def log_saturated(self, y: Matrix) -> Vector:
        return np.where(y[:, -2] >= 0, math.log(self.rate), 0.0)

    def skew(self, y: Matrix, eta: Array, covariances: Array) -> Array:
        return self._expected(y, eta) * np.moveaxis(covariances[..., 0], -1, 0)
