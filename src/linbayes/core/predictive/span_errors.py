"""The errors of Cox's baselines under clusters, sampling weights or survey strata.

In the model, each step of a baseline has an independent error. Under such a design the errors go
together, over time and between strata. So each stratum's steps are cut into a few spans, and the
covariance of the spans' total errors is the design's. A step takes a share of its span's error, in
proportion to its own variance, and keeps the rest of its error to itself, as in a Brownian bridge.

Let u be the loadings of some sum on the steps' independent errors, and p its loadings on the spans'
totals, each divided by the model's sd of it. Its variance is then |u|² - |p|² + |p root|².
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from linbayes.common.arrays import Array, Matrix, Vector, or_one, row_squares


@dataclass(frozen=True)
class SpanErrors:
    """The covariance of the spans' errors, given the coefficients.

    Where strata are many, those whose numbers differ by `n_apart` pool their spans' errors.
    """

    edges: Matrix  # (strata, spans + 1): a baseline's `variances` at the ends of its spans
    root: Matrix  # with a row for each span of each of the first `n_apart` strata

    @staticmethod
    def none(n_strata: int) -> SpanErrors:
        """Return no spans, which leaves the steps' errors independent."""
        return SpanErrors(np.zeros((n_strata, 1)), np.zeros((0, 0)))

    @property
    def n_spans(self) -> int:
        return self.edges.shape[1] - 1

    @property
    def n_apart(self) -> int:
        return len(self.root) // self.n_spans if self.n_spans else 1

    @cached_property
    def scales(self) -> Matrix:
        """What divides the error of each stratum's spans, so that each pool has a variance of 1."""
        variances, pools = np.diff(self.edges), np.arange(len(self.edges)) % self.n_apart
        sizes = np.zeros((self.n_apart, self.n_spans))
        np.add.at(sizes, pools, variances > 0)
        return or_one(np.sqrt(variances * sizes[pools]))

    def places(self, stratum: int) -> slice:
        """Return the rows of `root` that a stratum's spans have."""
        first = stratum % self.n_apart * self.n_spans
        return slice(first, first + self.n_spans)

    def loadings(self, stratum: int, variances: Vector) -> Matrix:
        """Return p for the baseline, at the times when it has these variances: (times, spans)."""
        starts, stops = self.edges[stratum, :-1], self.edges[stratum, 1:]
        return (np.clip(variances[:, None], starts, stops) - starts) / self.scales[stratum]

    def of_normals(self, stratum: int, sds: Vector) -> Matrix:
        """Return what takes u to p, for successive runs of steps from time 0 with these sds."""
        loadings = self.loadings(stratum, np.append(0.0, np.cumsum(sds**2)))
        return np.diff(loadings, axis=0) / or_one(sds)[:, None]

    def excess(self, stratum: int, loadings: Matrix) -> Vector:
        """Return what the design adds to the variance of each row, given its p in one stratum."""
        root = self.root[self.places(stratum)]
        return np.asarray(((loadings @ (root @ root.T) - loadings) * loadings).sum(axis=1))

    def placed(self, stratum: int, loadings: Array) -> Array:
        """Put one stratum's p, on the last axis, among those of all the spans."""
        whole = np.zeros((*loadings.shape[:-1], len(self.root)))
        whole[..., self.places(stratum)] = loadings
        return whole

    def of_sum(self, stratum: int, sds: Vector, on_runs: Vector) -> Vector:
        """Return a sum's p among all the spans, given its u on such runs of one stratum."""
        return self.placed(stratum, on_runs @ self.of_normals(stratum, sds))

    def changes(self, loadings: Matrix) -> Matrix:
        """Turn rows of p and then u into loadings on errors that are independent."""
        if not self.n_spans:
            return loadings
        on_spans, on_steps = np.split(loadings, [len(self.root)], axis=1)
        left = np.maximum(1 - row_squares(on_spans) / or_one(row_squares(on_steps)), 0.0)
        return np.hstack([on_spans @ self.root, on_steps * np.sqrt(left)[:, None]])

    def moves(self, stratum: int, sds: Vector, along: Vector) -> Matrix:
        """Return how some runs' standardised errors move with a few normals, by column.

        The first is the stratum's own, and stands for all that its spans leave in the direction
        `along`, which has length 1. The others are the columns of `root`, which all strata share.
        """
        on_spans = self.of_normals(stratum, sds)
        left = max(1 - float(np.sum((along @ on_spans) ** 2)), 0.0)
        return np.column_stack([along * np.sqrt(left), on_spans @ self.root[self.places(stratum)]])
