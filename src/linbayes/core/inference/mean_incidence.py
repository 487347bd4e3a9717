"""This module sums, over rows, each cause's incidence by a time, or the time lost to it.

The errors are the delta method's. They rest on several fits, and so on no one vector of
coefficients: `Totals.remainder` holds a sum's change with each independent error of each fit.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence, Sized
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import NamedTuple, cast

import numpy as np

from linbayes.common.arrays import Array, Indices, Matrix, Vector, or_one, row_squares
from linbayes.core.families.links import LOG, LOGIT
from linbayes.core.fits.causes import CompetingFit
from linbayes.core.fits.hazards import cox_baseline
from linbayes.core.inference.averages import MeanResponse, Totals, WeightedRows, shared_draws
from linbayes.core.inference.cause_coupling import covariances
from linbayes.core.inference.cause_hazards import Averaged, CauseHazard, Scatter, increments_of
from linbayes.core.inference.first_cell import FirstCell
from linbayes.core.inference.incidences import CompetingHazards, Incidences
from linbayes.core.inference.lifetimes import Horizon, require_watched
from linbayes.core.posterior.components import VarianceComponents
from linbayes.core.posterior.predictor import Predictor
from linbayes.core.predictive.incidence import BEFORE_START, Endings
from linbayes.core.predictive.span_errors import SpanErrors
from linbayes.errors import InputError

_DRAWS = 4096  # which give a standard error to about 1%


class _Errors(NamedTuple):
    """One cause's coefficients, with a root of their covariance.

    With groups the root's columns are draws, each of which has its variance components.
    """

    predictor: Predictor
    root: Matrix
    components: VarianceComponents | None = None  # the distinct values
    of_draw: Indices | None = None

    @staticmethod
    def of(predictor: Predictor) -> _Errors:
        if not predictor.level_means:
            return _Errors(predictor, predictor.root)
        draws, components = shared_draws(predictor, _DRAWS)
        return _Errors(predictor, draws / math.sqrt(draws.shape[1]), *components.distinct())


@dataclass(frozen=True, kw_only=True)
class MeanIncidence(MeanResponse):
    """Each cause's incidence at `horizon.time`, or its integral up to `horizon.within`.

    Its `predictor` is the first cause's, and says only what kind of interval a quantity takes.
    """

    competing: CompetingHazards
    horizon: Horizon
    errors: tuple[_Errors, ...]
    n_new: tuple[int, ...]  # the levels of each grouping that the fits never saw

    aligned = False

    @staticmethod
    def asked(
        fit: CompetingFit, horizon: Horizon, new: Sequence[Sized], levels: Sequence[Indices]
    ) -> MeanIncidence:
        """Return the mean for rows that have these `new` levels and these known ones."""
        errors = tuple(_Errors.of(own.predictors()[0].expecting(new, levels)) for own in fit.fits)
        return MeanIncidence(
            errors[0].predictor,
            LOG if horizon.time is None else LOGIT,
            logged=False,
            competing=CompetingHazards(fit, for_areas=horizon.time is None),
            horizon=horizon,
            errors=errors,
            n_new=tuple(map(len, new)),
        )

    @property
    def _end(self) -> float:
        return cast(float, self.horizon.time or self.horizon.within)

    @cached_property
    def _noise_starts(self) -> Indices:
        """Where each stratum's cells begin among those with noise of their own, as Cox's have."""
        fit = self.competing.fit
        strata = range(len(cast(Vector, fit.last_times)))
        sizes = [len(self.competing.cells(stratum)) if fit.classical else 0 for stratum in strata]
        return np.cumsum([0, *sizes])

    def summed(self, parts: Sequence[WeightedRows]) -> Totals:
        """Return Σ weight × incidence for each cause, over all the parts' rows."""
        return reduce(operator.add, (totals for part in parts for totals in self._by_tile(part)))

    def _by_tile(self, part: WeightedRows) -> Iterator[Totals]:
        require_watched(cast(Vector, self.competing.fit.last_times), part.rows.stratum, self._end)
        # An average numbers new levels as if they were known, and a posterior must be told of them.
        pairs = zip(part.rows.groups, self.n_new, strict=True)
        groups = tuple(replace(group, new=group.new or ("",) * count) for group, count in pairs)
        for chosen, incidences in self.competing.tiles(replace(part.rows, groups=groups)):
            yield self._sum_tile_of(part.take(chosen), incidences)

    def _population(self, part: WeightedRows, errors: _Errors) -> Scatter | None:
        """Return the variance of the group effects that the rows are averaged over, if any."""
        if not part.population or errors.of_draw is None:
            return None
        weights = np.bincount(errors.of_draw) / len(errors.of_draw)
        return Scatter(weights, np.asarray(self.averaged_variances(part, errors.components)))

    def _sum_tile_of(self, part: WeightedRows, incidences: Incidences) -> Totals:
        """Sum a few rows of one stratum."""
        cells, hazards = incidences.cells, incidences.hazards
        if incidences.is_capped.any():
            raise InputError(
                "Some rows are so far outside the training rows that their causes' hazards can't "
                "be compared. Correct those rows, or ask at values nearer to the training rows."
            )
        populations = [self._population(part, errors) for errors in self.errors]
        averaged = list(map(CauseHazard.averaged, hazards, populations))
        increments = np.array([increments_of(own.hazards) for own in averaged])
        window = cells.window(np.array([BEFORE_START]), np.array([self._end]))
        payoffs = np.ones_like(window) if self.horizon.time else cells.time_left(self._end)
        first = FirstCell.of(cells, hazards, increments, window, populations)
        endings = Endings(cells.with_ties(increments, first.raced(increments)) * window)
        raced, counts = (slice(None), first.rows, first.cell), part.weight[first.rows]
        later = (payoffs * endings.by_cell[:, first.rows])[:, :, first.cell + 1 :].sum(axis=2)
        displaced = endings.displaced(payoffs)
        changes, on_features = [], []
        for cause, hazard in enumerate(hazards):
            slopes = -displaced  # of every cause's sum, in this cause's increments
            slopes[cause] += payoffs[cause] * endings.at_risk
            slopes *= part.weight[:, None] * endings.increments[cause] / or_one(increments[cause])
            slopes[raced] = -later * counts  # and what changes within that cell is added below
            at_ends = -np.diff(slopes, append=0.0)  # in its cumulative hazard at each cell's end
            weights = _on_log_increments(at_ends, hazard, averaged[cause])
            if len(first.rows):
                weights[raced] += payoffs[:, :, first.cell] * first.slopes(cause) * counts
            of_fit = _of_coefficients(self.errors[cause], hazard, weights)
            if (population := populations[cause]) is not None:
                in_variance = (at_ends * averaged[cause].in_variance).sum(axis=2)
                of_fit += _of_components(self.errors[cause], population, in_variance)
            changes += [of_fit, self._of_noise(hazard, weights, window[cause, 0])]
            if incidences.features is not None:
                on_features.append(incidences.features.gradients(weights).sum(axis=1))
        value = (payoffs * endings.by_cell).sum(axis=2) @ part.weight
        no_gradient = np.zeros((len(value), len(self.predictor.mean)))
        return Totals(value, no_gradient, np.hstack([*changes, *on_features]))

    def _of_noise(self, hazard: CauseHazard, weights: Array, window: Vector) -> Matrix:
        """Return the change in Σ weight × log increment with all strata's spans and cells."""
        starts, stratum = self._noise_starts, hazard.rows.stratum[0]
        changes = np.zeros((len(weights), starts[-1]))
        if starts[-1]:
            sds = np.sqrt(np.maximum(hazard.noise, 0.0) / or_one(window))
            changes[:, starts[stratum] : starts[stratum + 1]] = weights.sum(axis=1) * sds
        if hazard.spans is None:
            return changes
        on_spans = hazard.spans.placed(stratum, weights.sum(axis=1) @ hazard.on_spans)
        return np.hstack([on_spans, changes])

    def changes(self, remainder: Matrix) -> Matrix:
        """Give the changes the variance that they have under a design, which couples the causes."""
        fit, by_cause, on_features = self.competing.fit, [], remainder
        for errors, cox in zip(self.errors, map(cox_baseline, fit.fits), strict=True):
            spans = SpanErrors.none(1) if cox is None else cox.spans
            ends = np.cumsum([errors.root.shape[1], len(spans.root) + self._noise_starts[-1]])
            of_fit, of_noise, on_features = np.split(on_features, ends, axis=1)
            by_cause.append(np.hstack([of_fit, spans.changes(of_noise)]))
        if (coupling := fit.coupling) is None:
            return np.hstack(by_cause)
        variances = np.array(list(map(row_squares, by_cause)))
        gradients = np.array(np.split(on_features, len(by_cause), axis=1))
        coupled = np.maximum(covariances(variances, gradients, coupling).sum(axis=(1, 2)), 0.0)
        return np.hstack(by_cause) * np.sqrt(coupled / or_one(variances.sum(axis=0)))[:, None]


def _on_log_increments(at_ends: Array, hazard: CauseHazard, averaged: Averaged) -> Array:
    """Turn derivatives in the averaged cumulative hazard into those in each log increment."""
    on_totals = at_ends * (averaged.in_log / or_one(hazard.typical.cumsum(axis=1)))
    return np.asarray(hazard.typical * on_totals[:, :, ::-1].cumsum(axis=2)[:, :, ::-1])


def _of_coefficients(errors: _Errors, hazard: CauseHazard, weights: Array) -> Matrix:
    """Return the change in Σ weight × log increment with each of the coefficients' errors."""
    gradient = errors.predictor.gradient_of(hazard.rows, weights.sum(axis=2)[:, None])
    gradient[:, hazard.places] += [hazard.on_coefficients(own).sum(axis=0) for own in weights]
    return gradient @ errors.root


def _of_components(errors: _Errors, population: Scatter, in_variance: Matrix) -> Matrix:
    """Return what each draw's variance components add to some sums, to go with `errors.root`.

    A sum is taken to be straight in the groups' sd, which has a shorter tail than their variance.
    """
    assert errors.of_draw is not None
    sds = np.sqrt(population.variances)
    mean = (sds @ population.weights)[:, None]
    by_value = in_variance @ (2 * mean * (sds - mean))
    return by_value[:, errors.of_draw] / math.sqrt(len(errors.of_draw))
