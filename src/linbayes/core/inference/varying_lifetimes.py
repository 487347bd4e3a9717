"""Sums over rows of a survival probability or a restricted mean, where ratios vary with time.

Time is cut into cells, each within one period. A row's cumulative hazard is exp(η) Σ r h over the
cells so far, where h is the baseline's hazard in a cell, and r the row's ratio in its period.
"""

from __future__ import annotations

from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np

from linbayes.common.arrays import Array, Indices, Matrix, Vector, capped_exp, or_one, runs
from linbayes.core.fits.hazards import Baseline, PiecewiseBaseline, varying_of
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.inference.averages import Totals, WeightedRows
from linbayes.core.inference.lifetimes import Horizon, MeanLifetime
from linbayes.core.linalg.stacks import by_level
from linbayes.core.posterior.components import VarianceComponents
from linbayes.core.posterior.predictor import Predictor
from linbayes.core.predictive.cox import StepBaseline
from linbayes.core.summaries.varying import VaryingRatios

_MOST_RUNS = 96  # of the steps of Cox's baseline, before the breaks cut them further
_COST_OF_PERIODS = 4  # the factor by which they add to a row's work, which spares draws
_CELLS_AT_ONCE = 2**18  # rows times cells times draws
_STEP = 1e-5  # of central differences


@dataclass(frozen=True)
class _Cells:
    """One stratum's cells, and the times of a sum Σ weight × S(time)."""

    weights: Vector  # by time
    passed: Matrix  # (times, cells): how much of each cell has passed by then
    periods: Indices  # by cell, as are the rest
    hazards: Vector  # of the baseline
    slopes: Matrix  # of those, in the dense coefficients
    sds: Vector  # of Cox's, given the coefficients. Only `spans` tie them together.


def _cox_cells(baseline: StepBaseline, varying: VaryingRatios, horizon: Horizon) -> _Cells:
    """Return cells that end with each period, and at the mean over each run of the steps."""
    starts, lengths = horizon.rule_for_steps(baseline.times)
    of_steps = varying.period_of(starts)
    keys = of_steps + np.arange(len(starts)) * min(_MOST_RUNS, len(starts)) // len(starts)
    _, firsts, run_of_step = np.unique(keys, return_index=True, return_inverse=True)
    weights = np.asarray(np.bincount(run_of_step, lengths), float)
    at_steps = np.column_stack(baseline.at(starts)).T * lengths / weights[run_of_step]
    at_breaks = np.column_stack(baseline.at(varying.breaks[: of_steps[-1]]))

    periods = np.append(of_steps[firsts], np.arange(len(at_breaks)))
    order = np.argsort(periods, kind="stable")
    totals = np.vstack([by_level(run_of_step, len(weights), at_steps).T, at_breaks])[order]
    steps = np.diff(totals, axis=0, prepend=0.0)
    passed = np.tri(len(order))[np.argsort(order)[: len(weights)]]
    hazards, variances = np.maximum(steps[:, :2], 0.0).T
    slopes = np.pad(-steps[:, 2:], ((0, 0), (1, 0)))
    return _Cells(weights, passed, periods[order], hazards, slopes, np.sqrt(variances))


def _piece_cells(
    baseline: PiecewiseBaseline, stratum: int, places: Indices, mean: Vector, horizon: Horizon
) -> _Cells:
    """Return a cell for each piece that has begun. `places` are of the stratum's log hazards."""
    times, weights = horizon.rule_by(baseline.clock)
    strata = np.full(len(times), stratum)
    readings = baseline.clock.read(times, strata)
    exposures = baseline.pieces.exposures(0 * readings, readings, strata)
    periods = np.flatnonzero(exposures.any(axis=0))
    rates = capped_exp(mean[places[periods]])
    slopes = rates[:, None] * (places[periods, None] == np.arange(len(mean)))
    return _Cells(weights, exposures[:, periods], periods, rates, slopes, np.zeros(0))


@dataclass(frozen=True, kw_only=True)
class VaryingLifetime(MeanLifetime):
    """The mean response of a hazard model, in which each row has a baseline curve of its own."""

    fit: RegressionFit
    varying: VaryingRatios
    horizon: Horizon

    @staticmethod
    def asked(
        fit: RegressionFit, predictor: Predictor, horizon: Horizon, n_rows: int, *, population: bool
    ) -> VaryingLifetime:
        n_rows *= _COST_OF_PERIODS
        plain = MeanLifetime.asked(fit, predictor, horizon, n_rows, population=population)
        varying = varying_of(fit)
        assert varying is not None
        shared = {part.name: getattr(plain, part.name) for part in fields(plain)}
        return VaryingLifetime(**shared, fit=fit, varying=varying, horizon=horizon)

    @property
    def is_loose(self) -> bool:
        """A ratio is poorly known at some times, however well η is."""
        return True

    @property
    def _baseline(self) -> Baseline:
        assert self.fit.outcome.baseline is not None
        return self.fit.outcome.baseline

    @property
    def _mean(self) -> Vector:
        return self.predictor.centred.ravel()

    @cached_property
    def _known_cells(self) -> dict[int, _Cells]:
        return {}

    def _cells(self, stratum: int) -> _Cells:
        if stratum not in self._known_cells:
            if (pieces := self._baseline.piecewise) is not None:
                places = pieces.places(self.fit)[stratum]
                cells = _piece_cells(pieces, stratum, places, self._mean, self.horizon)
            else:
                assert self._baseline.steps is not None
                steps = self._baseline.steps.baselines[stratum]
                cells = _cox_cells(steps, self.varying, self.horizon)
            self._known_cells[stratum] = cells
        return self._known_cells[stratum]

    def _ratios(self, cells: _Cells, z: Matrix) -> Matrix:
        """Return each row's ratio in each cell, at the estimates."""
        curves = self.varying.curves(self._mean[self.varying.places])
        return capped_exp(z @ curves[:, cells.periods])

    def _moves(self, cells: _Cells, offsets: Matrix) -> tuple[Array, Matrix]:
        """Return how columns of offsets move the curves and the hazards, by cell and column."""
        curves = self.varying.curves(offsets[self.varying.places].T)[:, :, cells.periods]
        moves = np.ascontiguousarray(np.moveaxis(curves, 0, 2))
        return moves, cells.slopes @ offsets[: len(self._mean)]

    @cached_property
    def _known_moves(self) -> dict[int, tuple[Array, Matrix]]:
        """The `_moves` at the shared draws, for the last stratum that was summed."""
        return {}

    def _log_hazards(self, cells: _Cells, z: Matrix, of_curves: Array, of_hazards: Matrix) -> Array:
        """Return log Σ r h after some `_moves`: shape (rows, times, columns).

        In Cox's model it is linear in them, as the delta method takes it to be.
        """
        distinct, of_row = np.unique(z, axis=0, return_inverse=True)
        hazards, by_run = cells.hazards[:, None], []
        for run in runs(distinct, _CELLS_AT_ONCE // max(of_hazards.size, 1)):
            ratios, shifts = self._ratios(cells, run)[:, :, None], np.tensordot(run, of_curves, 1)
            if self.predictor.classical:
                totals = cells.passed @ (ratios * hazards)
                moves = cells.passed @ (ratios * (of_hazards + hazards * shifts)) / or_one(totals)
            else:
                shifts += of_hazards / hazards
                totals, moves = cells.passed @ (ratios * hazards * capped_exp(shifts)), np.zeros(1)
            by_run.append(np.log(np.maximum(totals, 1e-300)) + moves)
        return np.concatenate(by_run)[of_row.ravel()]

    def moved(self, part: WeightedRows, offsets: Matrix, components: VarianceComponents) -> Matrix:
        self._require_watched(part)
        eta = self.predictor.eta_at(part.rows, offsets)[0]
        variances = np.asarray(self.averaged_variances(part, components))
        z, means = self.varying.z(part.rows.x), np.empty_like(eta)
        for stratum in np.unique(part.rows.stratum):
            cells = self._cells(stratum)
            of_curves, of_hazards = self._moves(cells, offsets)
            if self.n_further:
                # One normal stands for the errors that change a sum over the times most.
                along = cells.weights / (1 + cells.passed @ cells.hazards) @ cells.passed
                along = along * cells.sds / (np.linalg.norm(along * cells.sds) or 1.0)
                moves = cells.sds[:, None] * self.curves.spans.moves(stratum, cells.sds, along)
                of_hazards += moves @ self._normals_of(stratum, offsets)
            rows = np.flatnonzero(part.rows.stratum == stratum)
            for run in runs(rows, _CELLS_AT_ONCE // (eta.shape[1] * len(cells.weights))):
                values = self._log_hazards(cells, z[run], of_curves, of_hazards)
                means[run] = cells.weights @ self._averaged(eta[run], variances[run], values)
        return means

    def _sum_stratum(self, part: WeightedRows, stratum: int) -> Totals:
        predictor, varying, cells = self.predictor, self.varying, self._cells(stratum)
        eta, z = predictor.eta(part.rows).T, varying.z(part.rows.x)
        ratios = self._ratios(cells, z)
        hazards = (ratios * cells.hazards) @ cells.passed.T
        values = np.log(np.maximum(hazards, 1e-300))[:, :, None]
        typical = self.averaged_variances(part, self.estimate)

        def terms(step: float) -> Matrix:
            averaged = self._averaged(eta + step, typical, values)[:, :, 0]
            return part.weight[:, None] * averaged * cells.weights

        total = np.array([terms(0.0).sum()])
        in_logs = (terms(_STEP) - terms(-_STEP)) / (2 * _STEP)
        in_hazards = (in_logs / or_one(hazards)) @ cells.passed * ratios
        in_shifts = (in_hazards * cells.hazards) @ np.eye(varying.n_periods)[cells.periods]
        gradient = predictor.gradient_of(part.rows, in_logs.sum(axis=1)[None, None])
        gradient[0, : len(self._mean)] += in_hazards.sum(axis=0) @ cells.slopes
        gradient[0, varying.places] += varying.summed(z, in_shifts).sum(axis=0)
        if self.draws is None:
            changes = np.zeros((len(self._baseline.last_times), _MOST_RUNS + 2 * varying.n_periods))
            changes[stratum, : len(cells.sds)] = on_cells = in_hazards.sum(axis=0) * cells.sds
            on_spans = self.curves.spans.of_sum(stratum, cells.sds, on_cells)
            return Totals(total, gradient, np.append(on_spans, changes)[None])
        if (moves := self._known_moves.get(stratum)) is None:
            self._known_moves.clear()
            moves = self._known_moves[stratum] = self._moves(cells, self.draws)
        drawn_eta = eta + predictor.times(part.rows, self.draws)[0]
        by_row = self._averaged(
            drawn_eta,
            self.averaged_variances(part, self.varied),
            self._log_hazards(cells, z, *moves),
        )
        at_draws = cells.weights @ np.tensordot(part.weight, by_row, 1)
        return Totals.of_draws(total, gradient, self.draws, at_draws)
