"""Kalman's filter and smoother, over a span of many levels at a time.

Each level's readings f have the information S Sᵀ, as if h = Sᵀf + standard normal noise were seen.
The filter is the Cholesky factor C of M, the prior covariance of all the h. Taking a span of levels
at once replaces the cube of the states at every level by a few large products. The notation follows
Durbin and Koopman (2012), chapter 4: a and P are a state's filtered mean and covariance, and r and
N the gradient and the information that later spans have for it.

Values by level have the shape (nodes, levels, readings, any). Those by span have the spans second.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dpotrf, dtrtri

from linbayes.common.arrays import Array, Indices, Matrix
from linbayes.core.factors.kalman.spans import Spans
from linbayes.core.linalg.factor import triangularise
from linbayes.core.linalg.shared_blocks import by_kind

# The readings in a span. With more, its Cholesky factor costs more than the states' products save.
SPAN = 32


class Moves(NamedTuple):
    """A state-space prior: T and V for each distinct gap, and which of them each level has."""

    steps: Array  # (nodes, gaps, states, states)
    noise: Array
    gaps: Indices


class Division(NamedTuple):
    """The levels, divided among spans of one length. Places that no level fills change nothing."""

    length: int
    places: Indices  # of each level, counted through all the spans
    lasts: Indices  # the span in which each run of levels ends

    @staticmethod
    def of(ends: Indices, n_readings: int) -> Division:
        """Divide the runs that end at these sorted levels, of which the last is the last of all."""
        sizes = np.diff(ends, prepend=-1)
        length = 2 ** int(np.log2(max(min(SPAN / n_readings, sizes.mean()), 1)))
        counts = -(-sizes // length)
        lasts = np.cumsum(counts) - 1
        shifts = (lasts + 1 - counts) * length - (ends + 1 - sizes)
        return Division(length, np.arange(ends[-1] + 1) + np.repeat(shifts, sizes), lasts)

    @property
    def n_spans(self) -> int:
        return int(self.lasts[-1]) + 1

    def by_span(self, values: Array) -> Array:
        """Reshape values by level to (nodes, spans, readings in a span, any)."""
        filled = np.zeros((len(values), self.n_spans * self.length, *values.shape[2:]))
        filled[:, self.places], size = values, self.length * values.shape[2]
        return filled.reshape(len(values), self.n_spans, size, values.shape[3])

    def by_level(self, values: Array) -> Array:
        shape = (len(values), self.n_spans * self.length, values.shape[2] // self.length)
        return values.reshape(*shape, values.shape[3])[:, self.places]


class Smoothed(NamedTuple):
    """What the filter and the smoother make of some columns h, by span."""

    innovations: Array  # C⁻¹h
    means: Array  # a, at the end of each span
    scores: Array  # r


@dataclass(frozen=True)
class KalmanFilter:
    """The factor C, span by span.

    With a for the mean before a span, its innovations are e = whiteners @ h - seen @ a. The mean
    after it is steps @ a + gainsᵀ @ whiteners @ h.
    """

    division: Division
    spans: Spans
    kinds: Indices  # of each span
    scales: Array  # S, by span
    whiteners: Array  # the inverse of C's block on the diagonal
    gains: Array  # the covariance of the innovations with the span's last state
    seen: Array
    steps: Array
    covariances: Array  # P, at the end of each span

    @staticmethod
    def of(moves: Moves, reading: Matrix, scales: Array, ends: Indices) -> KalmanFilter:
        """Run the filter, with a span ending at each of some levels. `scales` is S, by level."""
        n_nodes, n_gaps, n_states, _ = moves.steps.shape
        division = Division.of(ends, len(reading))
        # An unfilled place takes one more gap, over which nothing moves.
        gaps = np.full((division.n_spans, division.length), n_gaps)
        gaps.flat[division.places] = moves.gaps
        still = np.broadcast_to(np.eye(n_states), (n_nodes, 1, n_states, n_states))
        spans, kinds = Spans.of(
            np.concatenate([moves.steps, still], axis=1),
            np.concatenate([moves.noise, 0 * still], axis=1),
            reading,
            gaps,
        )
        scales, size = division.by_span(scales), spans.n_readings
        whiteners, gains, seen, steps, covariances = (
            np.empty((n_nodes, len(kinds), *shape))
            for shape in [(size, size), *2 * [(size, n_states)], *2 * [(n_states, n_states)]]
        )
        covariance, identity = np.zeros((n_nodes, n_states, n_states)), np.eye(size)
        for span, kind in enumerate(kinds):
            means, scale = spans.means[:, kind], scales[:, span]
            joint = means @ covariance @ means.swapaxes(1, 2)
            joint += spans.covariances[:, kind]
            with_all = _scaled(scale, joint[:, :size])
            whitener = _inverse_choleskys(
                _scaled(scale, with_all[:, :, :size].swapaxes(1, 2)) + identity
            )
            gain = whitener @ with_all[:, :, size:]
            covariance = joint[:, size:, size:] - gain.swapaxes(1, 2) @ gain
            covariance = (covariance + covariance.swapaxes(1, 2)) / 2
            whiteners[:, span], gains[:, span], covariances[:, span] = whitener, gain, covariance
            seen[:, span] = whitener @ _scaled(scale, means[:, :size])
            steps[:, span] = means[:, size:] - gain.swapaxes(1, 2) @ seen[:, span]
        return KalmanFilter(
            division, spans, kinds, scales, whiteners, gains, seen, steps, covariances
        )

    @property
    def log_determinant(self) -> Array:
        """The value of log |M|, by node."""
        return np.asarray(-2 * np.log(np.einsum("nsii->nsi", self.whiteners)).sum(axis=(1, 2)))

    def filtered(self, values: Array) -> tuple[Array, Array]:
        """Return the innovations and the filtered means of some columns h, given by level."""
        innovations = self.whiteners @ self.division.by_span(values)
        means = self.gains.swapaxes(2, 3) @ innovations
        for span in range(1, len(self.kinds)):
            means[:, span] += self.steps[:, span] @ means[:, span - 1]
        innovations[:, 1:] -= self.seen[:, 1:] @ means[:, :-1]
        return innovations, means

    def smoothed(self, values: Array) -> Smoothed:
        innovations, means = self.filtered(values)
        scores = np.zeros_like(means)
        scores[:, :-1] = self.seen[:, 1:].swapaxes(2, 3) @ innovations[:, 1:]
        for span in range(len(self.kinds) - 2, 0, -1):
            scores[:, span - 1] += self.steps[:, span].swapaxes(1, 2) @ scores[:, span]
        return Smoothed(innovations, means, scores)

    def _residuals(self, smoothed: Smoothed) -> Array:
        left = smoothed.innovations - self.gains @ smoothed.scores
        return self.whiteners.swapaxes(2, 3) @ left

    def residuals(self, values: Array) -> Array:
        """Return M⁻¹h by level, which is h less the posterior mean of Sᵀf."""
        return self.division.by_level(self._residuals(self.smoothed(values)))

    def last_states(self, smoothed: Smoothed) -> Array:
        """Return the posterior mean of each span's last state."""
        return smoothed.means + self.covariances @ smoothed.scores

    @cached_property
    def informations(self) -> Array:
        """N, at the end of each span."""
        informations = np.zeros_like(self.covariances)
        informations[:, :-1] = self.seen[:, 1:].swapaxes(2, 3) @ self.seen[:, 1:]
        for span in range(len(self.kinds) - 2, 0, -1):
            step = self.steps[:, span]
            informations[:, span - 1] += step.swapaxes(1, 2) @ informations[:, span] @ step
        return informations

    def level_precisions(self) -> Array:
        """Return each level's block on the diagonal of M⁻¹."""
        onward = self.gains.swapaxes(2, 3) @ self.whiteners

        def products(left: Array, right: Array) -> Array:
            shape = (*left.shape[:3], self.division.length, -1)
            return np.einsum("nsalj,nsalk->nsljk", left.reshape(shape), right.reshape(shape))

        blocks = products(self.whiteners, self.whiteners)
        blocks += products(onward, self.informations @ onward)
        return self.division.by_level(blocks.reshape(*blocks.shape[:2], -1, blocks.shape[4]))

    def state_covariances(self) -> tuple[Array, Array]:
        """Return the posterior covariance of the state at the end of each run of levels.

        The second result is its covariance with the state at the end of the run before.
        """
        lasts = self.division.lasts
        filtered = self.covariances[:, lasts]
        left = np.eye(filtered.shape[2]) - filtered @ self.informations[:, lasts]
        carried = np.zeros_like(filtered)
        carried[:, 1:] = self.steps[:, lasts[:-1] + 1] @ filtered[:, :-1]
        for run in np.flatnonzero(np.diff(lasts) > 1) + 1:
            for span in range(lasts[run - 1] + 2, lasts[run] + 1):
                carried[:, run] = self.steps[:, span] @ carried[:, run]
        return left @ filtered, left @ carried

    def gradients(self, columns: Array) -> tuple[Array, Array]:
        """Return the gradient of -(log |M| + Σ hᵀM⁻¹h) / 2 in each gap's T and V.

        The sum is over these columns. With r and N now for a span's readings and last state
        together, the gradient in Ω is (r rᵀ - N) / 2. That in Y is r x̂ᵀ - N Y P, where x̂ and P are
        of the state before the span.
        """
        smoothed, information = self.smoothed(columns), self.informations
        pulls = _scaled(self.scales, self._residuals(smoothed), transposed=False)
        scores = np.concatenate([pulls, smoothed.scores], axis=2)
        # How the innovations, and what they leave of the last state, depend on those variables.
        within = _scaled(self.scales, self.whiteners.swapaxes(2, 3), transposed=False)
        identity = np.broadcast_to(np.eye(information.shape[2]), information.shape)
        onward = np.concatenate([-within @ self.gains, identity], axis=2)
        later, size = onward @ information, within.shape[2]

        in_covariances = scores @ scores.swapaxes(2, 3) - later @ onward.swapaxes(2, 3)
        in_covariances[:, :, :size, :size] -= within @ within.swapaxes(2, 3)
        of_entry = later @ self.steps
        of_entry[:, :, :size] += within @ self.seen
        in_means = np.zeros_like(of_entry)
        in_means[:, 1:] = scores[:, 1:] @ self.last_states(smoothed)[:, :-1].swapaxes(2, 3)
        in_means[:, 1:] -= of_entry[:, 1:] @ self.covariances[:, :-1]
        n_kinds = self.spans.means.shape[1]
        in_steps, in_noise = self.spans.gradients(
            by_kind(self.kinds, n_kinds, in_means), by_kind(self.kinds, n_kinds, in_covariances / 2)
        )
        return in_steps[:, :-1], in_noise[:, :-1]


def _scaled(scales: Array, values: Array, *, transposed: bool = True) -> Array:
    """Multiply each level's rows of a span's values by its Sᵀ, or by its S."""
    size = scales.shape[-1]
    if size == 1:
        return scales * values
    blocks = scales.reshape(*scales.shape[:-2], -1, size, size)
    blocks = blocks.swapaxes(-1, -2) if transposed else blocks
    by_level = values.reshape(*values.shape[:-2], *blocks.shape[-3:-1], values.shape[-1])
    scaled = blocks @ by_level
    return scaled.reshape(len(scaled), *values.shape[1:])


def _inverse_choleskys(matrices: Array) -> Array:
    """Return the inverse of the lower Cholesky factor of each of some matrices, which are ⪰ I.

    Under a huge prior sd, rounding may take that from one. Its eigenvalues are then raised to 1.
    """
    inverses = np.array(matrices, order="C")
    for inverse, matrix in zip(inverses, matrices, strict=True):
        upper = inverse.T  # which LAPACK can overwrite
        if dpotrf(upper, overwrite_a=True)[1]:
            if not np.isfinite(matrix).all():
                raise FloatingPointError("the curvature is not finite")
            values, axes = np.linalg.eigh(matrix)
            upper[:] = triangularise(np.sqrt(np.maximum(values, 1.0))[:, None] * axes.T)
        dtrtri(upper, overwrite_c=True)
    return inverses
