"""The posterior moments of the log cumulative hazard, in a piecewise exponential model.

The hazard in piece k is exp(η + γₖ). Over a span with the exposure eₖ in each piece, the cumulative
hazard is H = exp(η) Σ eₖ exp(γₖ). In each component of the posterior, η and γ are jointly Gaussian,
and log H is approximated by a Gaussian. With m and C the mean and covariance of γ, c its covariance
with η, and wₖ = eₖ exp(mₖ) / Σ e exp(m) the pieces' shares of the hazard,

    E log H = E η + log Σ eₖ exp(mₖ) + (Σ wₖ Cₖₖ - wᵀ C w) / 2,
    var log H = var η + wᵀ C w + 2 wᵀ c.

These come from expanding log H about m, to the second order for the mean and to the first for the
variance. Times are converted to readings of the baseline's `Clock`, in which H is continuous.

A curve is one set of the γₖ. Each stratum has one or, if ratios vary with time, each kind of row.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from linbayes.common.arrays import (
    Array,
    Indices,
    Mask,
    Matrix,
    Vector,
)
from linbayes.core.integration.mixture import Mixture
from linbayes.core.predictive.hazards import (
    by_stratum,
)
from linbayes.core.summaries.clock import Pieces

_FEW_CURVES = 32  # up to which each takes its own product, for all its rows


@cache
def _is_before(n: int) -> Matrix:
    """Return 1 where j < k. A product with this is quicker than `cumsum` along a short axis."""
    return np.triu(np.ones((n, n)), 1)


def _sums_before(values: Array) -> Array:
    """Return the sum of the values before each, along the last axis."""
    n = values.shape[-1]
    return (values.reshape(-1, n) @ _is_before(n)).reshape(values.shape)


def _lengths(starts: Matrix) -> Matrix:
    """Return the pieces' lengths, with 0 for the last, which has no end."""
    return np.concatenate([starts[:, 1:], starts[:, -1:]], axis=1) - starts


def _each_times(vectors: Array, matrices: Array, curves: Indices) -> Array:
    """Multiply each row's vector by its curve's matrix: (..., rows, k) by (..., curves, k, k)."""
    if matrices.shape[-3] > _FEW_CURVES:
        return np.asarray(vectors[..., None, :] @ matrices[..., curves, :, :])[..., 0, :]
    products = np.empty_like(vectors)
    for curve, rows in by_stratum(curves):
        products[..., rows, :] = vectors[..., rows, :] @ matrices[..., curve, :, :]
    return products


class _RunningSums(NamedTuple):
    """Sums over the whole pieces j and l before each piece k, where hⱼ = eⱼ exp(mⱼ)."""

    starts: Matrix  # (curves, pieces): the reading at which k begins
    # By component, and by curve and piece on one axis: exp(mₖ), Cₖₖ, Σ hⱼ, Σ hⱼ Cⱼⱼ, 2 Σ hⱼ Cⱼₖ
    # and Σ hⱼ hₗ Cⱼₗ.
    of_baseline: Array
    with_eta: Array  # (components, rows, pieces): Σ hⱼ cⱼ


@dataclass(frozen=True)
class PieceMoments:
    """The posterior of some rows' η and log hazards, and what follows for their log H."""

    eta: Vector
    last: Vector  # the longest time that was watched, by row
    eta_mixture: Mixture  # the posterior of η about `eta`
    pieces: Pieces
    strata: Indices  # by row
    piece_means: Array  # m: (components, curves, pieces)
    piece_covariances: Array  # C: (components, curves, pieces, pieces)
    cross_covariances: Array  # c: (components, rows, pieces)
    own_curves: Indices | None = None  # by row, unless the curves are the strata's

    @property
    def curves(self) -> Indices:
        return self.strata if self.own_curves is None else self.own_curves

    def _moments(self, start: Vector, stop: Vector, rows: Indices) -> tuple[Matrix, Matrix, Array]:
        """Return the mean and variance of log H between two readings, as (components, rows).

        The third result, with a last axis of pieces, is the covariance of log H with η + γₖ.
        """
        curves = self.curves[rows]
        exposures = np.ascontiguousarray(self.pieces.exposures(start, stop, self.strata[rows]))
        shares = np.exp(self.piece_means)[:, curves] * exposures
        totals = np.maximum(shares.sum(axis=2), 1e-300)
        shares /= totals[:, :, None]

        def weighted_mean(by_piece: Array) -> Matrix:
            return np.einsum("nrk,nrk->nr", shares, by_piece)

        with_pieces = _each_times(shares, self.piece_covariances, curves)
        baseline_variance = weighted_mean(with_pieces)
        piece_variances = np.einsum("nskk->nsk", self.piece_covariances)[:, curves]
        second_order = (weighted_mean(piece_variances) - baseline_variance) / 2
        means = self.eta[rows] + self.eta_mixture.offsets[rows].T + np.log(totals) + second_order

        eta_variance = self.eta_mixture.squares[rows].T
        cross_covariances = self.cross_covariances[:, rows]
        with_eta = weighted_mean(cross_covariances)
        with_pieces += cross_covariances + (eta_variance + with_eta)[:, :, None]
        return means, np.maximum(eta_variance + baseline_variance + 2 * with_eta, 0.0), with_pieces

    @cached_property
    def _running_sums(self) -> _RunningSums:
        """The sums with which `_moments_from_zero` needs no pass over the pieces."""
        starts = np.zeros(self.piece_means.shape[1:])
        for stratum, rows in by_stratum(self.strata):
            starts[self.curves[rows]] = self.pieces.edges(stratum)[:-1]
        rates = np.exp(self.piece_means)
        variances = np.einsum("nskk->nsk", self.piece_covariances)
        hazards = rates * _lengths(starts)
        earlier = self.piece_covariances * _is_before(self.piece_means.shape[2])
        with_earlier = 2 * (hazards[:, :, None] @ earlier)[:, :, 0]
        factors = [np.ones_like(rates), variances, with_earlier + hazards * variances]
        totals, of_variances, quadratic_forms = _sums_before(hazards * np.array(factors))
        by_piece = np.array([rates, variances, totals, of_variances, with_earlier, quadratic_forms])
        of_rows = hazards if len(starts) == 1 else hazards[:, self.curves]
        with_eta = _sums_before(of_rows * self.cross_covariances)
        return _RunningSums(starts, by_piece.reshape(6, len(rates), -1), with_eta)

    @staticmethod
    def _piece_of(starts: Matrix, curves: Indices, values: Vector) -> Indices:
        """Return the piece that holds each value, given each curve's values at their starts."""
        if len(starts) == 1:
            return starts[0, 1:].searchsorted(values)
        return np.asarray((starts[curves, 1:] < values[:, None]).sum(axis=1))

    @cached_property
    def _estimate(self) -> tuple[Matrix, Matrix]:
        """The baseline's estimated rate in each piece, and H₀ at its start: (curves, pieces)."""
        rates = np.exp(np.einsum("n,nsk->sk", self.eta_mixture.weights, self.piece_means))
        starts = self._running_sums.starts
        return rates, _sums_before(rates * _lengths(starts))

    def _baseline_at(self, reading: Vector, curves: Indices) -> Vector:
        """Return the estimate of H₀ at each reading."""
        starts, (rates, hazards) = self._running_sums.starts, self._estimate
        place = curves, self._piece_of(starts, curves, reading)
        return hazards[place] + rates[place] * (reading - starts[place])

    def _reading_at(self, hazard: Vector, curves: Indices) -> Vector:
        """Return the reading at which the estimate of H₀ reaches each value."""
        starts, (rates, hazards) = self._running_sums.starts, self._estimate
        place = curves, self._piece_of(hazards, curves, hazard)
        return starts[place] + (hazard - hazards[place]) / rates[place]

    def _moments_from_zero(self, stop: Vector, rows: Indices) -> tuple[Matrix, Matrix]:
        """Return the mean and variance of log H from 0 to a reading, as `_moments` would.

        Each sum is that over the whole pieces before the reading, plus a part of the last piece.
        """
        sums, curves = self._running_sums, self.curves[rows]
        piece = self._piece_of(sums.starts, curves, stop)
        n_pieces = sums.starts.shape[1]
        in_curve, in_row = curves * n_pieces + piece, rows * n_pieces + piece
        by_piece = sums.of_baseline.take(in_curve, axis=2)
        rates, piece_variances, hazards, weighted_variances, with_earlier, quadratic_forms = (
            by_piece
        )
        part = rates * (stop - sums.starts.take(in_curve))
        part_variance = part * piece_variances
        total = np.maximum(hazards + part, 1e-300)

        baseline_variance = (
            (quadratic_forms + part * (with_earlier + part_variance)) / total / total
        )
        mean_variance = (weighted_variances + part_variance) / total
        second_order = (mean_variance - baseline_variance) / 2
        before, within = (
            values.reshape(len(total), -1).take(in_row, axis=1)
            for values in (sums.with_eta, self.cross_covariances)
        )
        eta_means, eta_variances = self._eta_moments.take(rows, axis=2)
        variances = eta_variances + baseline_variance + 2 * (before + part * within) / total
        return eta_means + np.log(total) + second_order, np.maximum(variances, 0.0)

    @cached_property
    def _eta_moments(self) -> Array:
        """The mean and the variance of η, with shape (2, components, rows)."""
        moments = [self.eta + self.eta_mixture.offsets.T, self.eta_mixture.squares.T]
        return np.array(moments, order="C")

    @cached_property
    def _mean_cross_covariances(self) -> Matrix:
        """The components' mean of c, with shape (rows, pieces)."""
        return np.asarray(self.eta_mixture.weights @ self.cross_covariances.swapaxes(0, 1))

    @cached_property
    def _merged(self) -> tuple[Matrix, Array, Array]:
        """The mean of m, each component's deviation from it, and the whole covariance, by curve."""
        weights = self.eta_mixture.weights
        means = np.tensordot(weights, self.piece_means, 1)
        deviations = (self.piece_means - means).swapaxes(0, 1)
        between = (deviations.swapaxes(1, 2) * weights) @ deviations
        return means, deviations, np.tensordot(weights, self.piece_covariances, 1) + between

    def _falls(self, edges: Vector, start: Vector, z: float, rows: Indices) -> Mask:
        """Say, by row and piece, whether an end of E log H ± z sd falls as the piece begins.

        It does if z times the sd changes faster than the mean rises. The rates of change are in
        the log of Σ eₖ exp(mₖ), with the posterior's components merged into one Gaussian.
        """
        weights, offsets = self.eta_mixture.weights, self.eta_mixture.offsets[rows]
        curves, (means, deviations, covariances) = self.curves[rows], self._merged
        own = curves[0] if self.own_curves is None else curves
        cross_covariances = self._mean_cross_covariances[rows]
        cross_covariances += ((offsets * weights)[:, None] @ deviations[own])[:, 0]
        eta_variance = ((self.eta_mixture.squares[rows] + offsets**2) @ weights)[:, None]
        variances = np.einsum("ckk->ck", covariances)[own]

        exposures = np.maximum(edges[1:] - np.maximum(edges[:-1], start[:, None]), 0.0)
        hazards = np.exp(means[own]) * exposures
        totals = _sums_before(hazards)
        can_fall = (totals > 0) & (hazards > 0)
        totals = np.maximum(totals, 1e-150)

        with_earlier = _each_times(hazards, covariances * _is_before(len(edges) - 1), curves)
        quadratic_forms = _sums_before(hazards * (2 * with_earlier + hazards * variances))
        baseline_variance = quadratic_forms / totals**2
        with_eta = _sums_before(hazards * cross_covariances) / totals
        sd = np.sqrt(np.maximum(eta_variance + baseline_variance + 2 * with_eta, 1e-150))

        # These two are half the slopes of wᵀ C w and of var log H.
        baseline_slope = with_earlier / totals - baseline_variance
        variance_slope = baseline_slope + cross_covariances - with_eta
        mean_variance = _sums_before(hazards * variances) / totals
        mean_slope = 1 + (variances - mean_variance) / 2 - baseline_slope
        return np.asarray(can_fall & (z * np.abs(variance_slope) > sd * mean_slope))

    def _moments_between(self, start: Vector, stop: Vector, rows: Indices) -> tuple[Matrix, Matrix]:
        """Return the mean and variance of log H between two readings, by the quicker route."""
        if start.any():
            return self._moments(start, stop, rows)[:2]
        return self._moments_from_zero(stop, rows)
