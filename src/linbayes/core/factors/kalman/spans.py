"""What a state-space prior says of a span of consecutive levels, given the state before it.

A level has a few readings f = Z x of its state x. Those of a whole span, and then its last state,
are Gaussian with the mean Y @ (the state before the span) and the covariance Ω. Spans are built by
doubling, and only once for each distinct run of gaps.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from linbayes.common.arrays import Array, Indices, Matrix
from linbayes.core.linalg.shared_blocks import Pairs, by_kind


@dataclass(frozen=True)
class Spans:
    """The distinct spans of one length, on the second axis of its arrays."""

    means: Array  # Y: (nodes, kinds, readings + states, states)
    covariances: Array  # Ω
    reading: Matrix  # Z
    halves: tuple[Spans, Pairs] | None = None  # unless each is one level

    @staticmethod
    def of(steps: Array, noise: Array, reading: Matrix, gaps: Indices) -> tuple[Spans, Indices]:
        """Return the spans that the rows of `gaps` describe, and the kind of each row.

        A row numbers its levels' gaps, and its length is a power of 2. `steps` and `noise` are T
        and V for each gap.
        """
        read = np.vstack([reading, np.eye(reading.shape[1])])
        spans = Spans(read @ steps, read @ noise @ read.T, reading)
        while gaps.shape[1] > 1:
            pairs = Pairs.of(gaps[:, ::2], gaps[:, 1::2])
            spans, gaps = spans._doubled(pairs), pairs.kinds
        return spans, gaps[:, 0]

    @property
    def n_readings(self) -> int:
        return self.means.shape[2] - self.means.shape[3]

    def _doubled(self, pairs: Pairs) -> Spans:
        """Join pairs of spans. Y is Ψ Y₁ and Ω is Ψ Ω₁ Ψᵀ + Ω₂, for Ψ = diag(I, Y₂)."""
        second, size = self.means[:, pairs.seconds], self.n_readings
        half = _carried(second, self.covariances[:, pairs.firsts])
        covariances = _carried(second, half.swapaxes(2, 3))
        covariances[:, :, size:, size:] += self.covariances[:, pairs.seconds]
        means = _carried(second, self.means[:, pairs.firsts])
        return Spans(means, covariances, self.reading, (self, pairs))

    def gradients(self, in_means: Array, in_covariances: Array) -> tuple[Array, Array]:
        """Turn a function's gradients in Y and Ω, by kind, into those in T and V, by gap."""
        if self.halves is None:
            read = np.hstack([self.reading.T, np.eye(self.reading.shape[1])])
            return read @ in_means, read @ in_covariances @ read.T
        halves, pairs = self.halves
        size, n_kinds = halves.n_readings, halves.means.shape[1]
        first, second = halves.means[:, pairs.firsts], halves.means[:, pairs.seconds]
        with_state = _carried(second, halves.covariances[:, pairs.firsts, :, size:])
        in_second = in_means[:, :, size:] @ first[:, :, size:].swapaxes(2, 3)
        in_second += 2 * in_covariances[:, :, size:] @ with_state
        in_first = _carried_back(second, in_means)
        in_first_noise = _carried_back(second, _carried_back(second, in_covariances).swapaxes(2, 3))

        def summed(of_first: Array, of_second: Array) -> Array:
            of_both = np.concatenate([of_first, of_second], axis=1)
            return by_kind(np.append(pairs.firsts, pairs.seconds), n_kinds, of_both)

        return halves.gradients(
            summed(in_first, in_second), summed(in_first_noise, in_covariances[:, :, size:, size:])
        )


def _carried(second: Array, values: Array) -> Array:
    """Multiply by Ψ, which keeps the first span's readings and takes its state through a second."""
    size = second.shape[2] - second.shape[3]
    return np.concatenate([values[:, :, :size], second @ values[:, :, size:]], axis=2)


def _carried_back(second: Array, values: Array) -> Array:
    """Multiply by Ψᵀ."""
    size = second.shape[2] - second.shape[3]
    through = second.swapaxes(2, 3) @ values[:, :, size:]
    return np.concatenate([values[:, :, :size], through], axis=2)
