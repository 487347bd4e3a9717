"""Fits of a hazard that is a baseline times exp(η)."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.families.family import Law
from linbayes.core.families.hazard_laws import CoxLaw, PiecewiseLaw, StepBaseline
from linbayes.core.families.piecewise import Hazard, event_terms, survived
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.fits.scaled import ScaledFit
from linbayes.core.linalg.arrays import Array, Indices, Matrix, Vector, capped_exp, dense, or_one
from linbayes.core.posterior.shared_basis import SharedBasis
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.bounds import is_exact
from linbayes.core.summaries.clock import Clock, Pieces
from linbayes.core.summaries.risk_sets import RowGradients


def _steps(baseline: StepBaseline, gap: Vector) -> Vector:
    """Its cumulative hazards, had the slopes been off by so much."""
    return baseline.hazards * np.exp(-(baseline.slopes @ gap) / or_one(baseline.hazards))


@dataclass(frozen=True, kw_only=True)
class CoxFit(RegressionFit):
    baselines: tuple[StepBaseline, ...]  # by stratum
    family: Any = field(default_factory=Hazard)
    # What clustered errors need. It is not saved, as they are found at once.
    row_gradients: RowGradients | None = field(default=None, compare=False)

    @property
    def last_times(self) -> Vector:
        return np.array([own.last for own in self.baselines])

    def baseline_over(self, rows: Block, coefficients: Vector) -> Vector:
        """The cumulative hazard where η is 0, over the time that each row was watched."""
        assert rows.bounds is not None
        found, gap = np.zeros(len(rows)), (coefficients - self.responses[0].centred)[1:]
        for stratum in np.unique(rows.stratum):
            own, at = self.baselines[stratum], rows.stratum == stratum
            steps = np.append(0.0, _steps(own, gap))
            entry, end = (own.passed(rows.bounds[key][at]) for key in ("entry", "low"))
            found[at] = np.maximum(steps[end] - steps[entry], 0.0)
        return found

    def log_likelihood(self, rows: Block, eta: Matrix, coefficients: Matrix) -> Matrix:
        """Return each row's log likelihood by draw, without the baseline at its event."""
        assert rows.bounds is not None
        baselines = np.column_stack([self.baseline_over(rows, draw) for draw in coefficients])
        return is_exact(rows.bounds)[:, None] * eta - baselines * capped_exp(eta)

    def times_at(self, strata: Indices, hazards: Matrix, coefficients: Matrix) -> Matrix:
        """By row and draw: when the baseline's cumulative hazard reaches these. NaN if never."""
        found, gaps = np.empty_like(hazards), coefficients[:, 1:] - self.responses[0].centred[1:]
        for stratum in np.unique(strata):
            own, at = self.baselines[stratum], strata == stratum
            for draw, gap in enumerate(gaps):
                steps = np.maximum.accumulate(_steps(own, gap))
                places = np.searchsorted(steps, hazards[at, draw])
                found[at, draw] = np.append(own.times, np.nan)[places]
        return found

    def laws(self, rows: Block, *, pooled: bool = False) -> list[Law]:
        posterior, eta = self.responses[0].posterior, self.linear_predictor(rows, 0)
        assert isinstance(posterior, SharedBasis)
        if posterior.null_space is not None:
            eta = np.where(
                np.isnan(posterior.of_rows(rows, self.centre).squares[:, 0]), np.nan, eta
            )
        x, root = (
            dense(rows.x) - self.centre,
            posterior.root(classical=True)[1:, : posterior.basis.shape[1]],
        )
        return [
            CoxLaw(
                eta,
                self.last_times[rows.stratum],
                self.baselines,
                rows.stratum,
                x,
                root,
                posterior.dof,
            )
        ]

    def predict(self, rows: Block) -> Matrix:
        return self.linear_predictor(rows, 0)[:, None]


@dataclass(frozen=True, kw_only=True)
class PiecewiseFit(ScaledFit):
    """The last of its dense coefficients are the pieces' constants, stratum by stratum."""

    breaks: Vector
    last_times: Vector  # by stratum
    clock: Clock = field(default_factory=Clock)
    # It says how fine the pieces must be. It is not saved, as they are settled at once.
    risk_drift: float = field(default=0.0, compare=False)
    family: Any = field(default_factory=Hazard)

    @property
    def pieces(self) -> Pieces:
        return Pieces(self.breaks, self.clock)

    @property
    def width(self) -> int:
        return len(self.posterior.weights) * (len(self.breaks) + 1)

    @property
    def places(self) -> Indices:
        """Of the constants among the dense coefficients, by stratum and piece."""
        size, count = len(self.centre) + 1, len(self.last_times) * (len(self.breaks) + 1)
        return np.arange(size - count, size).reshape(len(self.last_times), -1)

    def log_likelihood(self, rows: Block, eta: Matrix, coefficients: Matrix) -> Matrix:
        """Return each row's log likelihood by draw."""
        assert rows.bounds is not None
        pieces, strata = self.pieces, rows.stratum
        start, stop, lengths = survived(pieces, rows.bounds, strata)
        spent, baselines = pieces.exposures(start, stop, strata), np.empty_like(eta)
        for stratum in np.unique(strata):
            rates = capped_exp(coefficients[:, self.places[stratum]])
            baselines[strata == stratum] = spent[strata == stratum] @ rates.T
        places = self.places[strata, pieces.of_events(rows.bounds["low"])]
        at_event = event_terms(eta + coefficients[:, places].T, lengths[:, None])[0]
        return is_exact(rows.bounds)[:, None] * at_event - baselines * capped_exp(eta)

    def laws(self, rows: Block, *, pooled: bool = False) -> list[Law]:
        posterior, places, strata = self.posterior, self.places, rows.stratum
        nodes = posterior.gaussians
        roots, loadings = (
            nodes.plain_root(places),
            nodes.loadings(posterior.arranged(rows, self.centre), slice(None))[0],
        )
        mixed = np.empty((len(roots), len(rows), places.shape[1]))
        for stratum in np.unique(strata):
            mixed[:, strata == stratum] = loadings[:, strata == stratum] @ roots[
                :, stratum
            ].swapaxes(1, 2)
        parts = nodes.mean.plain(places), roots @ roots.swapaxes(2, 3), mixed
        eta, spread = self.linear_predictor(rows, 0), posterior.of_rows(rows, self.centre)
        return [PiecewiseLaw(eta, self.last_times[strata], spread, self.pieces, strata, *parts)]

    def predict(self, rows: Block) -> Matrix:
        return self.linear_predictor(rows, 0)[:, None]

    def _typical(self, eta: Matrix, rows: Block, effects: Coefficients, nodes: Indices) -> Array:
        """Medians."""
        return self.times_at(
            rows.stratum,
            np.log(2) * capped_exp(-eta),
            effects.plain(self.posterior.structure.n_columns),
        )

    def times_at(self, strata: Indices, hazards: Matrix, coefficients: Matrix) -> Matrix:
        pieces, times = self.pieces, np.empty_like(hazards)
        for stratum in np.unique(strata):
            last = self.clock.read(self.last_times[[stratum]], np.array([stratum]))
            edges, at = np.minimum(pieces.edges(stratum), last), strata == stratum
            rates = capped_exp(coefficients[:, self.places[stratum]])
            totals = np.pad((rates * np.diff(edges)).cumsum(axis=1), ((0, 0), (1, 0)))
            for draw, wanted in enumerate(hazards[at].T):
                times[at, draw] = np.interp(wanted, totals[draw], edges, right=np.nan)
        by_draw = np.repeat(strata, times.shape[1])
        return self.clock.time_at(times.ravel(), by_draw).reshape(times.shape)
