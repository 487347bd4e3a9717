"""The predictive distributions of hazard models in which some ratios vary with time."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from linbayes.common.arrays import Array, Indices, Matrix, Vector, capped_exp
from linbayes.core.predictive.cox import CoxPredictive, Cumulative
from linbayes.core.predictive.hazards import by_stratum
from linbayes.core.summaries.varying import VaryingRatios, in_baseline


@dataclass(frozen=True)
class VaryingCoxPredictive(CoxPredictive):
    """A Cox model's prediction, in which each row has a factor on each period's baseline."""

    varying: VaryingRatios
    z: Matrix
    ratios: Matrix  # (rows, periods): those factors

    @cached_property
    def _edges(self) -> Vector:
        """A time before any event, and those at which the periods end."""
        return np.concatenate([[-1.0], self.varying.breaks, [np.inf]])

    def _cumulative(self, stratum: int, rows: Indices, times: Vector) -> Cumulative:
        varying = self.varying
        hazards, variances, slopes, on_spans = super()._cumulative(stratum, rows, self._edges)
        hazard, variance, slope, on_span = super()._cumulative(stratum, rows, times)
        periods, each = varying.period_of(times), np.arange(len(rows))
        of_whole = self.ratios[rows] * (np.arange(varying.n_periods) < periods[:, None])
        of_last = self.ratios[rows, periods]

        by_period = of_whole * np.diff(hazards)
        by_period[each, periods] = of_last * (hazard - hazards[periods])
        variance = of_whole**2 @ np.diff(variances) + of_last**2 * (variance - variances[periods])
        slope, on_span = (
            of_whole @ np.diff(at_edges, axis=0) + of_last[:, None] * (own - at_edges[periods])
            for at_edges, own in ((slopes, slope), (on_spans, on_span))
        )
        slope[:, varying.columns] -= varying.summed(self.z[rows], by_period)
        return Cumulative(by_period.sum(axis=1), variance, slope, on_span)

    def _in_baseline(self, stratum: int, rows: Indices, hazards: Vector) -> Vector:
        return in_baseline(hazards, self.ratios[rows], self.baselines[stratum].at(self._edges)[0])

    @property
    def _corners(self) -> Vector:
        return self.varying.breaks

    def _areas(self, amount: Vector) -> Matrix:
        areas = np.empty((2, len(amount)))
        for stratum, rows in by_stratum(self.strata):
            baseline = self.baselines[stratum]
            risks = capped_exp(self.eta[rows, None]) * self.ratios[rows]
            areas[:, rows] = baseline.stepped.varying_areas(
                self.varying.breaks, baseline.at(self._edges)[0], risks, amount[rows]
            )
        return areas


def piece_moments(
    varying: VaryingRatios,
    z: Matrix,
    strata: Indices,
    of_gamma: Array,
    of_theta: Array,
    loadings: Array,
) -> tuple[Indices, Array, Array, Array]:
    """Return the posterior of the log hazards γₖ + z βₖ, which rows share if z and the stratum do.

    The last axis of `of_gamma`, which is (nodes, strata, pieces, ·), and of `of_theta`, which is
    (nodes, θ, ·), holds a mean and then the loadings on some normals. `loadings` are those of the
    rows' η. The results are each row's curve, and the three moments that `PiecewisePredictive` has.
    """
    distinct, curves = np.unique(np.column_stack([strata, z]), axis=0, return_inverse=True)
    curves, n_nodes, n_pieces = curves.ravel(), len(of_theta), varying.n_periods
    of_ratios = np.moveaxis(varying.curves(of_theta.swapaxes(1, 2)), 1, 3)
    means = np.empty((n_nodes, len(distinct), n_pieces))
    covariances = np.empty((*means.shape, n_pieces))
    with_eta = np.empty((n_nodes, len(z), n_pieces))
    for stratum, chosen in by_stratum(distinct[:, 0].astype(np.intp)):
        both = np.concatenate([of_gamma[:, [stratum]], of_ratios], axis=1)
        factors = np.column_stack([np.ones(len(chosen)), distinct[chosen, 1:]])
        size = factors.shape[1]
        means[:, chosen] = factors @ both[..., 0]

        roots = both[..., 1:].reshape(n_nodes, size * n_pieces, -1)
        products = (roots @ roots.swapaxes(1, 2)).reshape(n_nodes, size, n_pieces, size, n_pieces)
        products = products.swapaxes(2, 3).reshape(n_nodes, size**2, -1)
        pairs = (factors[:, :, None] * factors[:, None]).reshape(len(chosen), -1)
        covariances[:, chosen] = (pairs @ products).reshape(n_nodes, -1, n_pieces, n_pieces)

        rows = np.flatnonzero(strata == stratum)
        by_factor = (loadings[:, rows] @ roots.swapaxes(1, 2)).reshape(n_nodes, len(rows), size, -1)
        with_eta[:, rows] = by_factor[:, :, 0] + np.einsum(
            "nrak,ra->nrk", by_factor[:, :, 1:], z[rows]
        )
    return curves, means, covariances, with_eta
