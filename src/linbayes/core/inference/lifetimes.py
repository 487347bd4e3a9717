"""This module sums, over rows, a survival probability, a restricted mean time or the mean time.

Each is Σ weight × f(η, v) over some times, where v is one more number at each time. It is the log
of the baseline's cumulative hazard or, in an accelerated failure time model, log σ².
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Self

import numpy as np

from linbayes.common.arrays import Array, Indices, Matrix, Vector, capped_exp, or_one, runs
from linbayes.core.families.accelerated import Accelerated
from linbayes.core.families.links import LOG, LOGIT, Link
from linbayes.core.fits.hazards import (
    CoxBaseline,
    PiecewiseBaseline,
    cox_baseline,
    piecewise_baseline,
)
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.inference.averages import (
    LOOSE,
    Totals,
    WeightedRows,
    estimate_and_moves,
    shared_draws,
)
from linbayes.core.inference.few_draws import DrawnMeans
from linbayes.core.integration.rules import hermite
from linbayes.core.linalg.stacks import by_level
from linbayes.core.posterior.components import VarianceComponents
from linbayes.core.posterior.predictor import Predictor
from linbayes.core.predictive.span_errors import SpanErrors
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.bounds import ROUNDING
from linbayes.core.summaries.clock import Clock
from linbayes.errors import InputError

_NODES = 32  # of the integral over time of a smooth survival curve
_MOST_STEPS = 256  # of the same for Cox's step function
_WORK = 3e7  # the budget of rows × times × draws, which sets the number of draws
_STEP = 1e-5  # of central differences
_NO_SPANS = SpanErrors.none(1)


@dataclass(frozen=True)
class Horizon:
    """The function of a survival curve S that a question asks for.

    With `time` it is S(time). With `within` it is the restricted mean, the integral of S up to
    there. With neither it is the mean time.
    """

    time: float | None = None
    within: float | None = None

    def rule_for_steps(self, times: Vector) -> tuple[Vector, Vector]:
        """Return the exact `rule` for a curve that is level between these times."""
        if self.within is None:
            return np.array([self.time or 0.0]), np.ones(1)
        starts = np.append(0.0, times[(times > 0) & (times < self.within)])
        return starts, np.diff(starts, append=self.within)

    def rule(self) -> tuple[Vector, Vector]:
        """Return times and weights such that the function is Σ weight × S(time).

        The integral takes the Gauss-Legendre rule in √time. An infinite time stands for the mean.
        """
        if self.within is None:
            return np.array([self.time or math.inf]), np.ones(1)
        nodes, weights = np.polynomial.legendre.leggauss(_NODES)
        shares = (nodes + 1) / 2  # squared, as a hazard may be infinite at 0
        return self.within * shares**2, self.within * weights * shares

    def rule_by(self, clock: Clock) -> tuple[Vector, Vector]:
        """Return the same for a curve that has corners where this clock jumps or stops."""
        is_smooth = self.within is None or clock.is_plain
        return self.rule() if is_smooth else clock.quadrature(self.within or 0.0)


@dataclass(frozen=True)
class Curves:
    """The terms of Σ weight × f(η, v). Arrays have the strata and the times as their first axes."""

    function: Callable[[Array, Array], Array]  # of η and v
    weights: Matrix
    values: Matrix  # v, at the estimates
    slopes: Array | None = None  # of the values, in the dense coefficients
    errors: Array | None = None  # in a classical fit, a root of their covariance given those
    draws: Array | None = None  # in a Bayesian one, their draws, on a last axis
    # A design ties Cox's errors together. Each column of `errors` is a run of steps, with an sd.
    spans: SpanErrors = _NO_SPANS
    sds: Matrix | None = None

    def main_errors(self, stratum: int) -> Matrix:
        """Return the moves of a stratum's values, by time, that a few standard normals stand for.

        The first is the combination of `errors` that changes a sum over the times most.
        """
        assert self.errors is not None
        hazards, errors = capped_exp(self.values[stratum]), self.errors[stratum]
        along = self.weights[stratum] * hazards / (1 + hazards) @ errors
        along /= np.linalg.norm(along) or 1.0
        if self.sds is None:
            return errors @ along[:, None]
        return errors @ self.spans.moves(stratum, self.sds[stratum], along)

    def on_errors(self, stratum: int, in_values: Vector) -> Vector:
        """Return a sum's loadings on the spans and on all the `errors`, given its slopes in v."""
        assert self.errors is not None
        changes = np.zeros((len(self.errors), self.errors.shape[2]))
        changes[stratum] = in_values @ self.errors[stratum]
        if self.sds is None:
            return changes.ravel()
        return np.append(self.spans.of_sum(stratum, self.sds[stratum], changes[stratum]), changes)


def require_watched(last_times: Vector, strata: Indices, time: float) -> None:
    """Refuse a time past the last one that these strata's baseline hazards were estimated for."""
    if (last := last_times[strata].min()) * (1 + ROUNDING) < time:
        raise InputError(
            f"No row{' of some stratum' if len(last_times) > 1 else ''} was watched for longer "
            f"than {max(last, 0):g}, so nothing is known at {time:g}."
        )


def _log(values: Array) -> Array:
    return np.log(np.maximum(values, 1e-300))


def _proportional(eta: Array, log_hazard: Array) -> Array:
    """Return the survival probability exp(-H exp η), given the baseline's log H."""
    return np.exp(-capped_exp(eta + log_hazard))


def _accelerated(family: Accelerated, times: Vector, eta: Array, log_dispersion: Array) -> Array:
    """Return an accelerated model's survival at each time, or its mean if the time is infinite."""
    family = family.at(np.exp(log_dispersion))
    if math.isinf(times[0]):
        return capped_exp(eta + family.mean_shift())
    return family.survival(times[:, None], eta)


def _cox_curves(fit: RegressionFit, cox: CoxBaseline, horizon: Horizon) -> Curves:
    """Return the curves of Cox's baselines, whose integral is a sum over their steps.

    Where there are very many steps, runs of neighbours are averaged, weighted by their lengths.
    """
    size = 1 if horizon.within is None else _MOST_STEPS
    shape = len(cox.baselines), size
    weights, hazards, variances = np.zeros((3, *shape))
    slopes = np.zeros((*shape, len(fit.centre) + 1))
    for stratum, baseline in enumerate(cox.baselines):
        starts, lengths = horizon.rule_for_steps(baseline.times)
        run_of_step = np.arange(len(starts)) * min(size, len(starts)) // len(starts)
        weights[stratum] = np.bincount(run_of_step, lengths, size)
        shares = lengths / weights[stratum, run_of_step]
        hazard, variance, step_slopes = baseline.at(starts)
        means = by_level(run_of_step, size, np.vstack([hazard, variance, step_slopes.T]) * shares)
        hazards[stratum], variances[stratum] = means[:2]
        slopes[stratum, :, 1:] = -means[2:].T
    # Apart from the design's spans, the cumulative hazard's errors have independent increments.
    increment_sds = np.sqrt(np.maximum(np.diff(variances, axis=1, prepend=0.0), 0.0))
    errors = np.tri(size) * increment_sds[:, None]
    divisor = or_one(hazards)[:, :, None]  # which makes derivatives those of the log
    curves = Curves(_proportional, weights, _log(hazards), slopes / divisor, errors / divisor)
    return replace(curves, spans=cox.spans, sds=increment_sds)


def _piecewise_curves(
    baseline: PiecewiseBaseline,
    places: Indices,
    predictor: Predictor,
    horizon: Horizon,
    draws: Matrix,
) -> Curves:
    """Return the curves of a baseline whose log hazards are the coefficients at `places`."""
    times, weights = horizon.rule_by(baseline.clock)
    log_rates = predictor.mean[places]  # by stratum and piece
    n_strata = len(log_rates)
    strata = np.repeat(np.arange(n_strata), len(times))
    readings = baseline.clock.read(np.tile(times, n_strata), strata)
    exposures = baseline.pieces.exposures(0 * readings, readings, strata)
    exposures = exposures.reshape(n_strata, len(times), -1)
    drawn = _log(exposures @ capped_exp(log_rates[:, :, None] + draws[places]))
    by_piece = np.exp(log_rates)[:, None] * exposures
    hazards = by_piece.sum(axis=2)
    slopes = (by_piece / or_one(hazards)[:, :, None]) @ np.eye(predictor.centred.size)[places]
    return Curves(
        _proportional, np.tile(weights, (n_strata, 1)), _log(hazards), slopes, draws=drawn
    )


def _accelerated_curves(
    predictor: Predictor, horizon: Horizon, dispersions: Vector, dispersion_root: Vector | None
) -> Curves:
    """Return the curves of an accelerated model, given draws of σ² or the error of its log."""
    assert isinstance(predictor.family, Accelerated)
    times, weights = horizon.rule()
    function = partial(_accelerated, predictor.family, times)
    values = np.full((1, len(times)), math.log(predictor.family.dispersion))
    if dispersion_root is None:
        return Curves(function, weights[None], values, draws=np.log(dispersions)[None, None])
    # The error of log σ² is its regression on the coefficients' errors, and an independent part.
    root = predictor.root[:, : len(dispersion_root)]
    slopes = np.linalg.lstsq(root.T, dispersion_root, rcond=None)[0]
    residual_sd = np.linalg.norm(dispersion_root - slopes @ root)
    ones = np.ones((1, len(times), 1))
    return Curves(function, weights[None], values, ones * slopes, ones * residual_sd)


def _curves(
    fit: RegressionFit,
    predictor: Predictor,
    horizon: Horizon,
    draws: Matrix | None,
    dispersions: Vector,
) -> Curves:
    """Return a fit's curves, with a Bayesian one's at these draws and their dispersions."""
    if (cox := cox_baseline(fit)) is not None:
        return _cox_curves(fit, cox, horizon)
    if (baseline := piecewise_baseline(fit)) is not None:
        assert draws is not None
        return _piecewise_curves(baseline, baseline.places(fit), predictor, horizon, draws)
    return _accelerated_curves(predictor, horizon, dispersions, fit.dispersion_root)


@dataclass(frozen=True, kw_only=True)
class MeanLifetime(DrawnMeans):
    """The mean response of a time to an event, as a `Horizon` defines it."""

    curves: Curves
    curves_at: Callable[[Matrix, Vector], Curves]  # the same at other draws and their dispersions
    population: bool
    estimate: VarianceComponents  # or their posterior median
    last_times: Vector | None  # by stratum, in a hazard model
    last_asked: float  # the latest time that the horizon needs, or 0 for the mean time
    strata: Indices | None = None  # in order, if `moved` will be asked about these alone
    moves: VarianceComponents | None = None  # of a classical estimate, for a population's mean

    @staticmethod
    def asked(
        fit: RegressionFit, predictor: Predictor, horizon: Horizon, n_rows: int, *, population: bool
    ) -> MeanLifetime:
        """Return the mean for a question about so many rows, marginal over groups or not."""
        link: Link = LOG if horizon.time is None else LOGIT
        moves = None
        if predictor.classical:
            draws = None
            components, moves = estimate_and_moves(predictor)
        else:
            work = n_rows * len(horizon.rule()[0]) * (7 if population else 1)
            draws, components = shared_draws(predictor, np.clip(_WORK / work, 512, 16_384))
        return MeanLifetime(
            predictor,
            link,
            logged=False,
            draws=draws,
            # Only the mean time is marked as resting on them, as its posterior mean may diverge.
            typical=components.median() if horizon == Horizon() else None,
            varied=components,
            curves=_curves(fit, predictor, horizon, draws, components.dispersions),
            curves_at=partial(_curves, fit, predictor, horizon),
            population=population,
            estimate=components.median(),
            last_times=fit.last_times,
            last_asked=horizon.time or horizon.within or 0.0,
            n_rows=n_rows,
            moves=moves if population else None,
        )

    @property
    def aligned(self) -> bool:
        return self.moves is not None

    def with_draws(self, chosen: Indices) -> Self:
        assert self.curves.draws is not None
        curves = replace(self.curves, draws=self.curves.draws[..., chosen])
        return replace(super().with_draws(chosen), curves=curves)

    @property
    def grows_exponentially(self) -> bool:
        return not self.last_asked

    @property
    def is_loose(self) -> bool:
        """Whether v is poorly known in some stratum, on average over the times."""
        weights, draws = self.curves.weights, self.curves.draws
        assert draws is not None
        return bool(((weights * draws.var(axis=2)).sum(axis=1) > LOOSE * weights.sum(axis=1)).any())

    def at_every_draw(self, parts: Sequence[WeightedRows]) -> Totals:
        """Return Σ weight × mean over all the parts' rows."""
        width = self.curves.weights.shape[1] * (1 if self.draws is None else self.draws.shape[1])
        by_run = []
        for part in parts:
            self._require_watched(part)
            for stratum in np.unique(part.rows.stratum):
                rows = np.flatnonzero(part.rows.stratum == stratum)
                by_run += [
                    self._sum_stratum(part.take(run), stratum) for run in runs(rows, 2**18 // width)
                ]
        return reduce(operator.add, by_run)

    def _require_watched(self, part: WeightedRows) -> None:
        if self.last_times is not None:
            require_watched(self.last_times, part.rows.stratum, self.last_asked)

    @property
    def n_further(self) -> int:
        """The number of normals for a classical fit's curves: one for each stratum and span."""
        if self.curves.errors is None:
            return 0
        n_strata = len(self.curves.errors if self.strata is None else self.strata)
        return n_strata + self.curves.spans.root.shape[1]

    def _normals_of(self, stratum: int, offsets: Matrix) -> Matrix:
        """Pick a stratum's own normal from some columns of offsets, and then those of the spans."""
        place = stratum if self.strata is None else np.searchsorted(self.strata, stratum)
        shared = offsets[len(offsets) - self.curves.spans.root.shape[1] :]
        return np.vstack([offsets[len(self.predictor.mean) + place], shared])

    def changes(self, remainder: Matrix) -> Matrix:
        return self.curves.spans.changes(remainder)

    def for_rows(self, rows: Block) -> Self:
        return replace(self, strata=np.unique(rows.stratum))

    @property
    def follows_eta(self) -> bool:
        return False

    @property
    def effort(self) -> int:
        return 2 * self.curves.weights.shape[1] * (11 if self.population else 1)

    def moved(self, part: WeightedRows, offsets: Matrix, components: VarianceComponents) -> Matrix:
        """Return each row's mean at each column of offsets: shape (rows, columns).

        A column holds the coefficients' offsets, and then `n_further` normals.
        """
        self._require_watched(part)
        predictor, curves = self.predictor, self.curves
        coefficients = offsets[: len(predictor.mean)]
        drawn = None
        if curves.slopes is None or curves.errors is None:
            drawn = self.curves_at(coefficients, components.dispersions).draws

        def values_in(stratum: int) -> Matrix:
            """Return v by time and column."""
            if drawn is not None:
                return np.asarray(drawn[stratum])
            assert curves.slopes is not None
            errors = curves.main_errors(stratum) @ self._normals_of(stratum, offsets)
            errors += curves.slopes[stratum] @ coefficients[: predictor.centred.size]
            return np.asarray(curves.values[stratum, :, None] + errors)

        eta = predictor.eta_at(part.rows, offsets)[0]
        variances = self.averaged_variances(part, components)
        means = np.empty_like(eta)
        for stratum in np.unique(part.rows.stratum):
            rows, values = np.flatnonzero(part.rows.stratum == stratum), values_in(stratum)
            for run in runs(rows, 2**18 // (eta.shape[1] * curves.weights.shape[1])):
                row_values = self._values_by_row(values, part.take(run))
                by_time = self._averaged(eta[run], np.asarray(variances)[run], row_values)
                means[run] = curves.weights[stratum] @ by_time
        return means

    def _values_by_row(self, values: Matrix, part: WeightedRows) -> Array:
        """Return v for these rows, whose precisions divide their σ²."""
        precision = self.predictor.precision(part.rows)
        if np.ndim(precision):
            precision = np.reshape(precision, (-1, 1, 1))
        return values - np.log(precision)

    def _averaged(self, eta: Matrix, variances: Matrix | float, values: Matrix) -> Array:
        """Return f(η, v), averaged over Gaussian group effects with these variances.

        The shape is (rows, times, draws).
        """
        nodes, weights = hermite(11 if np.any(variances) else 1)
        if np.any(variances) and not self.last_asked:  # the mean time is proportional to exp(η)
            return self.curves.function((eta + variances / 2)[:, None], values)
        sd = np.sqrt(variances)
        by_node = (
            weight * self.curves.function((eta + z * sd)[:, None], values)
            for z, weight in zip(nodes, weights, strict=True)
        )
        return reduce(operator.add, by_node)

    def _sum_stratum(self, part: WeightedRows, stratum: int) -> Totals:
        """Sum the means of some rows of one stratum. The gradient is by central differences."""
        predictor, curves, weight = self.predictor, self.curves, part.weight
        eta = predictor.eta(part.rows).T
        values = self._values_by_row(curves.values[stratum][:, None], part)
        time_weights = curves.weights[stratum]
        variances = self.averaged_variances(part, self.varied)
        typical = self.averaged_variances(part, self.estimate)

        def terms(eta_step: float, value_step: float) -> Matrix:
            averaged = self._averaged(eta + eta_step, typical, values + value_step)
            return averaged[:, :, 0] * time_weights

        total = np.array([weight @ terms(0, 0).sum(axis=1)])
        in_eta = (terms(_STEP, 0) - terms(-_STEP, 0)).sum(axis=1) / (2 * _STEP)
        gradient = predictor.gradient_of(part.rows, (in_eta * weight)[None, None])
        in_values = weight @ (terms(0, _STEP) - terms(0, -_STEP)) / (2 * _STEP)
        if curves.slopes is not None:
            gradient += predictor.padded(in_values[None] @ curves.slopes[stratum])
        if self.draws is not None and curves.draws is not None:
            drawn_eta = eta + predictor.times(part.rows, self.draws)[0]
            drawn_values = self._values_by_row(curves.draws[stratum], part)
            by_row = self._averaged(drawn_eta, variances, drawn_values)
            at_draws = time_weights @ np.tensordot(weight, by_row, 1)
            return Totals.of_draws(total, gradient, self.draws, at_draws)
        remainder = curves.on_errors(stratum, in_values)
        if self.moves is not None:
            near = self.averaged_variances(part, self.estimate.towards(self.moves, _STEP))
            moved = time_weights @ np.tensordot(weight, self._averaged(eta, near, values), 1)
            remainder = np.append(remainder, (moved - total) / _STEP * np.ones(len(self.moves)))
        return Totals(total, gradient, remainder[None])
