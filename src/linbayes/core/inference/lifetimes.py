"""Averages over rows of a chance to last, of the time lived within a span, or of the mean time.

Each is a weighted sum over some times of a function of η and of one more number at each time: the
log of the baseline's cumulative hazard, or the log of σ².
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial, reduce

import numpy as np

from linbayes.core.families.accelerated import Accelerated
from linbayes.core.families.links import LOG, LOGIT, Link
from linbayes.core.fits.hazards import CoxBaseline, cox_baseline, piecewise_baseline
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.inference.averages import MeanResponse, Part, Totals
from linbayes.core.integration.rules import hermite
from linbayes.core.linalg.arrays import Array, Matrix, Vector, capped_exp, or_one, runs
from linbayes.core.linalg.stacks import by_level
from linbayes.core.posterior.components import VarianceComponents
from linbayes.core.posterior.predictor import Predictor
from linbayes.core.summaries.bounds import ROUNDING
from linbayes.errors import InputError

_NODES, _MOST_STEPS = 32, 256  # of an integral over time, for a smooth curve and for one in steps
_DRAWN_CELLS, _STEP = 3e7, 1e-5


@dataclass(frozen=True)
class Horizon:
    """One of the two, or neither for the mean time."""

    time: float | None = None
    within: float | None = None

    def rule(self) -> tuple[Vector, Vector]:
        if self.within is None:
            return np.array([self.time or math.inf]), np.ones(1)
        nodes, weights = np.polynomial.legendre.leggauss(_NODES)
        shares = (nodes + 1) / 2  # squared, as a hazard may be infinite at 0
        return self.within * shares**2, self.within * weights * shares


@dataclass(frozen=True)
class Curves:
    """Arrays are by stratum and time. The function takes η and that further number."""

    function: Callable[[Array, Array], Array]
    weights: Matrix
    values: Matrix
    slopes: Array | None = None  # of the values, in the dense coefficients
    errors: Array | None = None  # in a classical fit, their independent moves beside those
    draws: Array | None = None  # in a Bayesian one, on a last axis

    @cached_property
    def main_errors(self) -> Matrix:
        """The one move of those errors that changes a sum over the times most."""
        assert self.errors is not None
        hazards = capped_exp(self.values)
        along = np.einsum("st,ste->se", self.weights * hazards / (1 + hazards), self.errors)
        along /= or_one(np.linalg.norm(along, axis=1, keepdims=True))
        return np.einsum("ste,se->st", self.errors, along)


def _log(values: Array) -> Array:
    return np.log(np.maximum(values, 1e-300))


def _proportional(eta: Array, log_hazard: Array) -> Array:
    return np.exp(-capped_exp(eta + log_hazard))


def _accelerated(family: Accelerated, times: Vector, eta: Array, log_dispersion: Array) -> Array:
    family = family.at(np.exp(log_dispersion))
    if math.isinf(times[0]):
        return capped_exp(eta + family.mean_shift())
    return family.survival(times[:, None], eta)


def _of_cox(fit: RegressionFit, cox: CoxBaseline, horizon: Horizon) -> Curves:
    """Where it has very many steps, neighbours are taken together."""
    size = 1 if horizon.within is None else _MOST_STEPS
    shape = len(cox.baselines), size
    weights, hazards, variances = np.zeros((3, *shape))
    slopes = np.zeros((*shape, len(fit.centre) + 1))
    for at, own in enumerate(cox.baselines):
        starts, lengths = np.array([horizon.time or 0.0]), np.ones(1)
        if horizon.within is not None:
            starts = np.append(0.0, own.times[(own.times > 0) & (own.times < horizon.within)])
            lengths = np.diff(starts, append=horizon.within)
        runs_of = np.arange(len(starts)) * min(size, len(starts)) // len(starts)
        weights[at] = np.bincount(runs_of, lengths, size)
        shares = lengths / weights[at, runs_of]
        hazard, variance, own_slopes = own.at(starts)
        sums = by_level(runs_of, size, np.vstack([hazard, variance, own_slopes.T]) * shares)
        hazards[at], variances[at], slopes[at, :, 1:] = sums[0], sums[1], -sums[2:].T
    steps = np.sqrt(np.maximum(np.diff(variances, axis=1, prepend=0.0), 0.0))
    errors, scale = np.tri(size) * steps[:, None], or_one(hazards)[:, :, None]
    return Curves(_proportional, weights, _log(hazards), slopes / scale, errors / scale)


def _curves(
    fit: RegressionFit,
    predictor: Predictor,
    horizon: Horizon,
    draws: Matrix | None,
    dispersions: Vector,
) -> Curves:
    if (cox := cox_baseline(fit)) is not None:
        return _of_cox(fit, cox, horizon)
    times, weights = horizon.rule()
    if (baseline := piecewise_baseline(fit)) is not None:
        places = baseline.places(fit)
        assert draws is not None
        if horizon.within is not None and not baseline.clock.is_plain:
            times, weights = baseline.clock.quadrature(horizon.within)
        mean = predictor.mean[places]
        strata = np.repeat(np.arange(len(mean)), len(times))
        readings = baseline.clock.read(np.tile(times, len(mean)), strata)
        shape = len(mean), len(times), -1
        spent = baseline.pieces.exposures(0 * readings, readings, strata).reshape(shape)
        drawn = _log(spent @ capped_exp(mean[:, :, None] + draws[places]))
        parts = np.exp(mean)[:, None] * spent
        totals = parts.sum(axis=2)
        by_piece = (parts / or_one(totals)[:, :, None]) @ np.eye(predictor.centred.size)[places]
        return Curves(
            _proportional, np.tile(weights, (len(mean), 1)), _log(totals), by_piece, draws=drawn
        )
    assert isinstance(predictor.family, Accelerated)
    function = partial(_accelerated, predictor.family, times)
    values = np.full((1, len(times)), math.log(predictor.family.dispersion))
    if fit.dispersion_root is None:
        return Curves(function, weights[None], values, draws=np.log(dispersions)[None, None])
    slopes = np.linalg.lstsq(
        predictor.root.T[: len(fit.dispersion_root)], fit.dispersion_root, rcond=None
    )[0]
    rest = np.linalg.norm(
        fit.dispersion_root - slopes @ predictor.root[:, : len(fit.dispersion_root)]
    )
    ones = np.ones((1, len(times), 1))
    return Curves(function, weights[None], values, ones * slopes, ones * rest)


@dataclass(frozen=True, kw_only=True)
class MeanLifetime(MeanResponse):
    curves: Curves
    curves_at: Callable[[Matrix, Vector], Curves]  # other draws and their dispersions
    population: bool
    last_times: Vector | None  # by stratum, in a hazard model
    reach: float

    aligned = False

    @staticmethod
    def asked(
        fit: RegressionFit, predictor: Predictor, horizon: Horizon, n_rows: int, *, population: bool
    ) -> MeanLifetime:
        assert predictor.posterior is not None
        link: Link = LOG if horizon.time is None else LOGIT
        draws, components = None, predictor.posterior.estimated_components().take(slice(1))
        if not predictor.classical:
            work = n_rows * len(horizon.rule()[0]) * (7 if population else 1)
            count = int(np.clip(_DRAWN_CELLS / work, 512, 16_384))
            count = max(min(count, 2**24 // len(predictor.mean)), 128)
            draws, components = predictor.draws_in_batches(count, np.random.default_rng(0))
        plain_mean = horizon == Horizon()
        return MeanLifetime(
            predictor,
            link,
            False,
            draws,
            components.median() if plain_mean else None,  # a mean of its own may be infinite
            components,
            curves=_curves(fit, predictor, horizon, draws, components.dispersions),
            curves_at=partial(_curves, fit, predictor, horizon),
            population=population,
            last_times=fit.last_times,
            reach=horizon.time or horizon.within or 0.0,
        )

    def summed(self, parts: Sequence[Part]) -> Totals:
        width = self.curves.weights.shape[1] * (1 if self.draws is None else self.draws.shape[1])
        each = []
        for part in parts:
            self._require_watched(part)
            for stratum in np.unique(part.rows.stratum):
                rows = np.flatnonzero(part.rows.stratum == stratum)
                each += [
                    self._of_stratum(part.take(at), stratum) for at in runs(rows, 2**18 // width)
                ]
        return reduce(operator.add, each)

    def _require_watched(self, part: Part) -> None:
        if self.last_times is None:
            return
        if (last := self.last_times[part.rows.stratum].min()) * (1 + ROUNDING) < self.reach:
            raise InputError(
                f"No row{' of some stratum' if len(self.last_times) > 1 else ''} was watched "
                f"for longer than {max(last, 0):g}, so nothing is known at {self.reach:g}."
            )

    @property
    def n_further(self) -> int:
        """In a classical fit, one for each stratum's curve."""
        return 0 if self.curves.errors is None else len(self.curves.errors)

    @property
    def follows_eta(self) -> bool:
        return False

    @property
    def effort(self) -> int:
        return 2 * self.curves.weights.shape[1] * (11 if self.population else 1)

    def moved(self, part: Part, offsets: Matrix, components: VarianceComponents) -> Matrix:
        self._require_watched(part)
        predictor, curves = self.predictor, self.curves
        coefficients, further = np.split(offsets, [len(predictor.mean)])
        if curves.slopes is None or curves.errors is None:
            values = self.curves_at(coefficients, components.dispersions).draws
        else:
            values = curves.values[:, :, None] + curves.main_errors[:, :, None] * further[:, None]
            values += curves.slopes @ coefficients[: predictor.centred.size]
        assert values is not None
        eta, variances = predictor.eta_at(part.rows, offsets)[0], self._variances(part, components)
        found = np.empty_like(eta)
        for stratum in np.unique(part.rows.stratum):
            rows = np.flatnonzero(part.rows.stratum == stratum)
            for at in runs(rows, 2**18 // (eta.shape[1] * curves.weights.shape[1])):
                own = np.asarray(variances)[at], self._of_each_row(values[stratum], part.take(at))
                found[at] = curves.weights[stratum] @ self._averaged(eta[at], *own)
        return found

    def _of_each_row(self, values: Matrix, part: Part) -> Array:
        """Return the further numbers for these rows, whose precisions divide their σ²."""
        precision = self.predictor.precision(part.rows)
        return values - np.log(
            np.reshape(precision, (-1, 1, 1)) if np.ndim(precision) else precision
        )

    def _averaged(self, eta: Matrix, variances: Matrix | float, values: Matrix) -> Array:
        """Over the population's groups: shape (rows, times, draws)."""
        nodes, weights = hermite(11 if np.any(variances) else 1)
        if np.any(variances) and not self.reach:
            return self.curves.function((eta + variances / 2)[:, None], values)
        sd = np.sqrt(variances)
        each = (
            w * self.curves.function((eta + z * sd)[:, None], values)
            for z, w in zip(nodes, weights, strict=True)
        )
        return reduce(operator.add, each)

    def _of_stratum(self, part: Part, stratum: int) -> Totals:
        assert self.others is not None
        predictor, curves, weight = self.predictor, self.curves, part.weight
        eta, values, weights = (
            predictor.eta(part.rows).T,
            self._of_each_row(curves.values[stratum][:, None], part),
            curves.weights[stratum],
        )
        variances = self._variances(part, self.others)
        typical = np.median(variances, axis=1, keepdims=True)

        def at(move: float, other: float) -> Matrix:
            return self._averaged(eta + move, typical, values + other)[:, :, 0] * weights

        value = weight @ at(0, 0).sum(axis=1)
        slopes = (at(_STEP, 0) - at(-_STEP, 0)).sum(axis=1) / (2 * _STEP)
        gradient = predictor.gradient_of(part.rows, (slopes * weight)[None, None])
        by_time = weight @ (at(0, _STEP) - at(0, -_STEP)) / (2 * _STEP)
        if curves.slopes is not None:
            gradient += predictor.padded(by_time[None] @ curves.slopes[stratum])
        if self.draws is not None and curves.draws is not None:
            moved = eta + predictor.times(part.rows, self.draws)[0]
            each = self._averaged(moved, variances, self._of_each_row(curves.draws[stratum], part))
            drawn = weights @ np.tensordot(weight, each, 1)
            return Totals(np.array([value]), gradient, drawn - value - gradient @ self.draws)
        assert curves.errors is not None
        rest = np.zeros((len(curves.errors), curves.errors.shape[2]))
        rest[stratum] = by_time @ curves.errors[stratum]
        return Totals(np.array([value]), gradient, rest.reshape(1, -1))
