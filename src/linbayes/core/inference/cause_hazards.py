"""One cause's hazard in each cell of time, for some rows of one stratum, with its errors.

This is all that an incidence needs of a fit. In cell k a row's cumulative hazard gains exp(η) bₖ,
where bₖ is the baseline's gain, times any ratios that vary with time. The error of the log of that
is η's, plus a sum of some dense coefficients' errors, plus noise of its own in Cox's model.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np

from linbayes.common.arrays import (
    Array,
    Indices,
    Mask,
    Matrix,
    Vector,
    capped_exp,
    or_one,
    row_squares,
)
from linbayes.core.fits.hazards import (
    PiecewiseBaseline,
    cox_baseline,
    piecewise_baseline,
    varying_of,
)
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.integration.rules import hermite
from linbayes.core.predictive.cox import CoxPredictive
from linbayes.core.predictive.incidence import BEFORE_START, Cells
from linbayes.core.predictive.span_errors import SpanErrors
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.bounds import ROUNDING

_MOST_SINGLE_STEPS = 256  # of Cox's baselines, up to which each step is a cell
# The rise in the log of the baselines over a cell. Cox's steps come in an irregular order, which a
# cell forgets: this moves an incidence by about a hundredth of its standard error. Pieces have no
# such order, and only their posterior average bends within a cell.
_RISE_OF_STEPS, _RISE_OF_PIECES, _RISE_FOR_AREAS = 0.03, 0.15, 0.04
_LEAST_DIVIDED = 2e-3  # the share of a piecewise baseline below which only its breaks divide it
_SMOOTH_GRID = np.union1d(np.geomspace(1e-6, 1, 300), np.linspace(0, 1, 300))  # of the last time
_SHORT_PERIOD = 0.02  # of the last time, up to which a first step stands for the time before it
_MOST_LOG, _MOST_VARIANCE = 299.0, 1e3  # of a row's log hazard, past which they are capped
_LOOSE = 0.1  # the variance of a row's η, above which its average takes the larger rule
_FEW_NODES, _MANY_NODES = 5, 16


def cells_of(fits: Sequence[RegressionFit], stratum: int, *, for_areas: bool = False) -> Cells:
    """Return the cells of one stratum, which are fine enough for every cause."""
    last = max(float(cast(Vector, fits[0].last_times)[stratum]), 0.0)
    if steps := [cox.baselines[stratum] for cox in map(cox_baseline, fits) if cox]:
        periods = [varying.breaks for varying in map(varying_of, fits) if varying]
        times = _grid([*periods, *(baseline.times for baseline in steps)], last)
        baselines = np.array([np.append(0.0, own.hazards)[own.passed(times)] for own in steps])
        firsts = np.array([own.hazards[0] if len(own.times) else 1.0 for own in steps])
        is_edge = _rises(baselines, firsts, _RISE_OF_STEPS) | (len(times) <= _MOST_SINGLE_STEPS)
        is_edge |= np.isin(times, np.concatenate([[], *periods]))
        return Cells(times, baselines, np.flatnonzero(is_edge), continuous=False)
    pieces = [cast(PiecewiseBaseline, piecewise_baseline(fit)) for fit in fits]
    breaks = np.concatenate([own.breaks for own in pieces])
    jumps = np.concatenate([own.clock.steps for own in pieces])
    corners = [breaks, jumps]
    if continuous := any(own.clock.continuous for own in pieces):
        unwatched = (own.clock.unwatched[:, 1:].ravel() for own in pieces)
        corners += [jumps * (1 - 4 * ROUNDING), last * _SMOOTH_GRID, *unwatched]
    times = _grid(corners, last)
    baselines = np.array([_piecewise_baseline(fit, stratum, times) for fit in fits])
    rise = _RISE_FOR_AREAS if for_areas else _RISE_OF_PIECES
    is_edge = _rises(baselines, _LEAST_DIVIDED * baselines[:, -1], rise) | np.isin(times, breaks)
    # A short period's events came within it, so a cause that has a finer clock gets no head start.
    begun = (baselines > 0).argmax(axis=1)
    if times[begun.max()] <= _SHORT_PERIOD * last and begun.min() < begun.max():
        is_edge[max(begun.min(), 1) : begun.max()] = False
        is_edge[begun.max()] = True
    return Cells(times, baselines, np.flatnonzero(is_edge), continuous)


def _grid(corners: list[Vector], last: float) -> Vector:
    times = np.unique(np.concatenate([[0.0, last], *corners]))
    return np.append(BEFORE_START, times[(times >= 0) & (times <= last)])


def _rises(baselines: Matrix, floors: Vector, rise: float) -> Mask:
    """Mark times between which the log baselines rise by about so much, and each larger jump."""
    heights = np.log(np.maximum(baselines / or_one(floors)[:, None], 1.0)).mean(axis=0) / rise
    # The shift is no round number, so that rounding moves no edge.
    is_edge = np.diff(np.floor(heights + 0.382), append=np.inf) > 0
    return np.asarray(is_edge | (np.diff(heights, prepend=-np.inf) > 1))


def _rates_and_readings(fit: RegressionFit, stratum: int, times: Vector) -> tuple[Vector, Vector]:
    """Return a piecewise baseline's estimated rate in each piece, and its clock at some times."""
    baseline = cast(PiecewiseBaseline, piecewise_baseline(fit))
    rates = capped_exp(fit.responses[0].centred[baseline.places(fit)[stratum]])
    return rates, baseline.clock.read(times, np.full(len(times), stratum))


def _piecewise_baseline(fit: RegressionFit, stratum: int, times: Vector) -> Vector:
    """Return the estimate of a cumulative baseline at some rising times."""
    rates, readings = _rates_and_readings(fit, stratum, times)
    edges = cast(PiecewiseBaseline, piecewise_baseline(fit)).pieces.edges(stratum)
    edges = np.minimum(edges, readings[-1])
    return np.interp(readings, edges, np.append(0.0, (rates * np.diff(edges)).cumsum()))


class Scatter(NamedTuple):
    """The variance of each row's η, as a mixture: `variances` is (rows, components)."""

    weights: Vector
    variances: Matrix

    def two_points(self, rows: Indices) -> tuple[Matrix, Matrix]:
        """Return the variances and weights, each (2, rows), of Gauss's rule in the sd."""
        sds = np.sqrt(self.variances[rows])
        mean = sds @ self.weights
        gaps = sds - mean[:, None]
        spread = np.maximum(np.sqrt(gaps**2 @ self.weights), 1e-9)
        half_skew = (gaps / spread[:, None]) ** 3 @ self.weights / 2
        points = half_skew + np.outer([-1, 1], np.sqrt(1 + half_skew**2))
        return (mean + spread * points) ** 2, np.abs(points[::-1]) / (points[1] - points[0])


class Averaged(NamedTuple):
    """H = -log E exp(-hazard) at each cell's end, with two derivatives: each is (rows, cells)."""

    hazards: Matrix
    in_log: Matrix  # in the mean of the log hazard
    in_variance: Matrix  # in its variance


@dataclass(frozen=True, kw_only=True)
class CauseHazard:
    """The increments of one cause's cumulative hazard, for some rows of one stratum."""

    rows: Block
    eta: Vector
    eta_variances: Vector
    baseline: Matrix  # (1 or rows, cells): bₖ, at the estimates
    places: Indices  # of the dense coefficients that bₖ depends on, in rising order
    slopes: Array  # (1 or rows, cells, those coefficients): the derivatives of log bₖ
    covariance: Matrix  # of those coefficients
    with_eta: Matrix  # (rows, those coefficients): their covariances with η
    noise: Vector  # the variance of log bₖ, given the coefficients
    on_spans: Matrix  # (cells, spans): the loadings of log bₖ on any `spans`
    scatter: Scatter | None = None  # what a Bayesian fit's chances are averaged over
    spans: SpanErrors | None = None  # how a sampling design ties the cells' noise together

    @staticmethod
    def of(fit: RegressionFit, rows: Block, cells: Cells, cause: int) -> CauseHazard:
        """Return the hazard of the cause with this number among those that the cells are for."""
        times = cells.times[cells.edges]
        of_baseline = _of_steps if cox_baseline(fit) else _of_pieces
        hazard = of_baseline(fit, rows, times, cells.increments[cause])
        if (varying := varying_of(fit)) is None:
            return hazard
        periods = varying.period_of(times[1:])
        shifts = varying.shifts(rows.x, fit.responses[0].centred)[:, periods]
        slopes = np.repeat(hazard.slopes, len(rows), axis=0)
        first = int(np.searchsorted(hazard.places, varying.places.start))
        of_curves = varying.z(rows.x)[:, None, varying.owners] * varying.basis[periods]
        slopes[:, :, first : first + len(varying.owners)] += of_curves
        return replace(hazard, baseline=hazard.baseline * capped_exp(shifts), slopes=slopes)

    @cached_property
    def _log_moments(self) -> tuple[Matrix, Matrix]:
        """The exponential of the mean of log H at each cell's end, and its variance less η's.

        They are those of `PiecewisePredictive`, for the whole posterior and not each component.
        """
        totals = self.baseline.cumsum(axis=1)
        divisors = or_one(totals)
        slopes = (self.baseline[:, :, None] * self.slopes).cumsum(axis=1) / divisors[:, :, None]
        of_cells, variances = (
            ((s @ self.covariance) * s).sum(axis=2) for s in (self.slopes, slopes)
        )
        second_order = ((self.baseline * of_cells).cumsum(axis=1) / divisors - variances) / 2
        medians = totals * capped_exp(self.eta[:, None] + second_order)
        return medians, variances + 2 * _times(self.with_eta, slopes.swapaxes(1, 2))

    @cached_property
    def typical(self) -> Matrix:
        """The increments at a classical estimate, or of the posterior median: (rows, cells)."""
        if self.scatter is None:
            return capped_exp(self.eta)[:, None] * self.baseline
        return increments_of(self._log_moments[0])

    @property
    def is_capped(self) -> Mask:
        """Mark the rows that are so far out that their hazard is beyond floating point."""
        largest = np.maximum(self.baseline.max(axis=1), self.typical.sum(axis=1))
        is_wide = (self.eta_variances > _MOST_VARIANCE) & (self.scatter is not None)
        return np.asarray((np.abs(self.eta) > _MOST_LOG) | (largest > np.exp(_MOST_LOG)) | is_wide)

    def log_moments_by(self, cell: int, population: Scatter | None) -> tuple[Vector, Vector]:
        """Return the mean and the variance of each row's log H at the end of a cell."""
        medians, further = self._log_moments
        variances = self.eta_variances + further[:, cell]
        if population is not None:
            variances = variances + population.variances @ population.weights
        return np.log(np.maximum(medians[:, cell], 1e-300)), np.maximum(variances, 1e-12)

    def expected(self) -> Matrix:
        """Return the increments that give the predicted chances."""
        return self.typical if self.scatter is None else increments_of(self.averaged().hazards)

    def averaged(self, population: Scatter | None = None) -> Averaged:
        """Average the survival over the posterior, and over the effects of a `population`."""
        if self.scatter is None:
            hazards = self.typical.cumsum(axis=1)
            return Averaged(hazards, hazards, np.zeros_like(hazards))
        scatter = self.scatter
        if population is not None:
            variances = population.variances + self.eta_variances[:, None]
            scatter = population._replace(variances=variances)
        medians, further = self._log_moments
        overall = scatter.variances @ scatter.weights
        results = np.empty((3, *medians.shape))
        if len(rows := np.flatnonzero(~(overall > _LOOSE))):
            rule = overall[None, rows], np.ones((1, len(rows)))
            results[:, rows] = _over_gaussians(medians[rows], further[rows], *rule, _FEW_NODES)
        if len(rows := np.flatnonzero(overall > _LOOSE)):
            rule = scatter.two_points(rows)
            results[:, rows] = _over_gaussians(medians[rows], further[rows], *rule, _MANY_NODES)
        return Averaged(*results)

    def on_coefficients(self, weights: Matrix) -> Matrix:
        """Return the gradient of each row's Σ weight × log bₖ in the coefficients at `places`."""
        return _times(weights, self.slopes)

    def variances(self, weights: Matrix, window: Matrix) -> Vector:
        """Return the variance of each row's Σ weight × log increment, within a window's cells."""
        on_eta, on_others = weights.sum(axis=1), self.on_coefficients(weights)
        mixed = on_others @ self.covariance + 2 * on_eta[:, None] * self.with_eta
        variances = on_eta**2 * self.eta_variances + (mixed * on_others).sum(axis=1)
        if self.noise.any():
            variances += weights**2 / or_one(window) @ self.noise
        if self.spans is not None:
            variances += self.spans.excess(self.rows.stratum[0], weights @ self.on_spans)
        return np.maximum(variances, 0.0)


def _times(vectors: Matrix, matrices: Array) -> Matrix:
    """Multiply each row's vector by its own matrix, or by the one that all share."""
    return vectors @ matrices[0] if len(matrices) == 1 else (vectors[:, None] @ matrices)[:, 0]


def increments_of(hazards: Matrix) -> Matrix:
    """Return what each cell adds to cumulative hazards, which are first kept from falling."""
    return np.diff(np.maximum.accumulate(hazards, axis=1), axis=1, prepend=0.0)


def _over_gaussians(
    medians: Matrix, further: Matrix, variances: Matrix, shares: Matrix, n_nodes: int
) -> Averaged:
    """Average exp(-H) over a mixture of Gaussians for log H, by Gauss-Hermite quadrature.

    `variances` and `shares` are (components, rows), and `further` adds to each variance.
    """
    nodes, node_weights = hermite(n_nodes)
    sds = np.sqrt(np.clip(variances[:, :, None] + further, 0.0, _MOST_VARIANCE))
    medians = np.minimum(medians, 1e30)  # which keeps every node's square finite
    least = medians * np.exp(nodes.min() * sds.max(axis=0))  # taken out, so that no sum is 0
    ended, first, second = np.zeros((3, *medians.shape))
    for sd, share in zip(sds, shares, strict=True):
        for node, node_weight in zip(nodes, node_weights, strict=True):
            hazards, weight = medians * np.exp(node * sd), node_weight * share[:, None]
            change = weight * np.expm1(least - hazards)
            ended += change
            lasting = (weight + change) * hazards
            first += lasting
            second += lasting * hazards
    ended = np.maximum(ended, 1e-15 - 1)
    return Averaged(
        least - np.log1p(ended), first / (1 + ended), (first - second) / (2 + 2 * ended)
    )


def _of_steps(fit: RegressionFit, rows: Block, times: Vector, increments: Vector) -> CauseHazard:
    """Return the hazard of a Cox model, given its cells' edges and its baseline's increments."""
    predictive = cast(CoxPredictive, fit.predictives(rows)[0])
    _, variances, slopes = predictive.baselines[rows.stratum[0]].at(times)
    loadings, divisors = predictive.x @ predictive.root, or_one(increments)
    on_spans = predictive.spans.loadings(rows.stratum[0], variances)
    return CauseHazard(
        rows=rows,
        eta=predictive.eta,
        eta_variances=row_squares(loadings),
        baseline=increments[None],
        places=1 + np.arange(len(predictive.root)),
        slopes=-np.diff(slopes, axis=0)[None] / divisors[:, None],
        covariance=predictive.root @ predictive.root.T,
        with_eta=loadings @ predictive.root.T,
        noise=np.diff(variances) / divisors / divisors,
        spans=predictive.spans if predictive.spans.n_spans else None,
        on_spans=np.diff(on_spans, axis=0) / divisors[:, None],
    )


def _of_pieces(fit: RegressionFit, rows: Block, times: Vector, increments: Vector) -> CauseHazard:
    """Return the same for pieces. The components' covariances and means add to the posterior's."""
    baseline, stratum = cast(PiecewiseBaseline, piecewise_baseline(fit)), int(rows.stratum[0])
    rates, readings = _rates_and_readings(fit, stratum, times)
    strata = np.full(len(increments), stratum)
    by_piece = baseline.pieces.exposures(readings[:-1], readings[1:], strata) * rates
    shares = by_piece / or_one(by_piece.sum(axis=1, keepdims=True))
    places = baseline.places(fit)[stratum]
    if baseline.varying is not None:
        places = np.r_[baseline.varying.places, places]

    posterior = fit.posterior
    weights, nodes = posterior.weights, posterior.gaussians
    roots, means = nodes.plain_root(places), nodes.mean.plain(places)
    gaps = means - weights @ means
    between = weights[:, None] * gaps
    arranged = posterior.arranged(rows, fit.centre)
    loadings, unshared = nodes.loadings(arranged, slice(None))
    offsets = posterior.offsets_of(arranged)
    variances = (row_squares(loadings) + unshared + posterior.new_variances(rows) + offsets**2).T
    return CauseHazard(
        rows=rows,
        eta=fit.linear_predictor(rows, 0),
        eta_variances=variances @ weights,
        baseline=increments[None],
        places=places,
        slopes=np.pad(shares, ((0, 0), (len(places) - len(rates), 0)))[None],
        covariance=np.tensordot(weights, roots @ roots.swapaxes(1, 2), 1) + gaps.T @ between,
        with_eta=np.tensordot(weights, loadings @ roots.swapaxes(1, 2), 1) + offsets.T @ between,
        noise=np.zeros(len(increments)),
        on_spans=np.zeros((len(increments), 0)),
        scatter=Scatter(weights, variances),
    )
