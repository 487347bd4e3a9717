"""Repeated visits, reduced to cross-products by pattern. A pattern is a set of visits.

A subject is a matrix W, with a row of [columns, response] for each visit. Under any covariance of
the visits, the likelihood needs only Σ Wᵀ K W, where K is the inverse of the part of that
covariance which the subject's pattern has. So all the subjects of a pattern can give way to a few
stand-ins with the same cross-products, usually about one for each covariate and each visit.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import lapack

from linbayes.common.arrays import Array, Indices, Mask, Matrix, Vector, or_one
from linbayes.core.summaries.visits import VisitRows, Visits
from linbayes.errors import InputError, quoted

_WIDEST_TO_REDUCE = 10  # numbers in a subject for each subject, past which reducing gains nothing


@dataclass(frozen=True)
class PatternSums:
    """The stand-ins for the subjects of each pattern, with zeros at the visits that it lacks."""

    seen: Mask  # (patterns, visits)
    counts: Vector  # of the subjects in each pattern
    stand_ins: Array  # (stand-ins, visits, columns and then the response), in order of pattern
    pattern_of: Indices

    @staticmethod
    def of(visits: Visits, parts: Sequence[tuple[VisitRows, Matrix]]) -> PatternSums:
        """Reduce some blocks of [columns, response]. A subject's rows may lie in any of them."""
        places = places_of_rows(visits, [rows for rows, _ in parts])
        values = np.vstack([values for _, values in parts])
        bits = (places >= 0) @ (1 << np.arange(len(visits.labels)))
        order = np.argsort(bits, kind="stable")
        _, starts, counts = np.unique(bits[order], return_index=True, return_counts=True)
        seen = places[order[starts]] >= 0
        by_pattern = []
        for has, members in zip(seen, np.split(order, starts[1:]), strict=True):
            reduced = _reduced(values[places[members][:, has]].reshape(len(members), -1))
            stand_ins = np.zeros((len(reduced), len(has), values.shape[1]))
            stand_ins[:, has] = reduced.reshape(len(reduced), has.sum(), -1)
            by_pattern.append(stand_ins)
        pattern_of = np.repeat(np.arange(len(seen)), list(map(len, by_pattern)))
        return PatternSums(seen, counts.astype(float), np.concatenate(by_pattern), pattern_of)

    @cached_property
    def together(self) -> Matrix:
        """The number of subjects who have both of each two visits."""
        return (self.seen.T * self.counts) @ self.seen

    @property
    def attendance(self) -> Vector:
        """The number of subjects at each visit."""
        return self.together.diagonal()

    @cached_property
    def _pairs(self) -> Mask:
        return self.seen[:, :, None] & self.seen[:, None]

    def precisions(self, covariances: Array) -> tuple[Array, Vector]:
        """Return each pattern's K, padded with zeros, and Σ log |K⁻¹| over the subjects.

        `covariances` is (nodes, visits, visits), and the first result has the patterns second.
        """
        padded = np.where(self._pairs, covariances[:, None], np.eye(self.seen.shape[1]))
        return np.linalg.inv(padded) * self._pairs, np.linalg.slogdet(padded)[1] @ self.counts

    def products(self, precisions: Array) -> Array:
        """Return Σ Wᵀ K W at each node, for any symmetric K by node and pattern."""
        stand_ins, width = self.stand_ins, self.stand_ins.shape[2]
        weighted = precisions[:, self.pattern_of] @ stand_ins
        return np.asarray(
            stand_ins.reshape(-1, width).T @ weighted.reshape(len(weighted), -1, width)
        )

    def gradients(self, precisions: Array, residual_roots: Array) -> Array:
        """Return the log likelihood's gradient in the covariance, Σ (K E[r rᵀ] K - K) / 2.

        A subject's residuals are r = W b, where b is minus the coefficients and then 1. With a root
        of E[b bᵀ] under the posterior at each node, this is the evidence's, by Fisher's identity.
        """
        stand_ins = self.stand_ins
        residuals = stand_ins.reshape(-1, stand_ins.shape[2]) @ residual_roots
        residuals = residuals.reshape(len(residual_roots), *stand_ins.shape[:2], -1)
        starts = np.searchsorted(self.pattern_of, np.arange(len(self.counts)))
        scatters = np.add.reduceat(residuals @ residuals.swapaxes(2, 3), starts, axis=1)
        by_pattern = precisions @ scatters @ precisions - self.counts[:, None, None] * precisions
        return np.asarray(by_pattern.sum(axis=1) / 2)


def places_of_rows(visits: Visits, parts: Sequence[VisitRows]) -> Indices:
    """Return each subject's row at each visit, or -1. Subjects are in the order of their labels."""
    present = sorted(set().union(*(rows.subjects.present() for rows in parts)))
    numbers = {label: number for number, label in enumerate(present)}
    by_part = []
    for rows in parts:
        codes, inverse = np.unique(rows.subjects.codes, return_inverse=True)
        subjects = np.array([numbers[rows.subjects.labels[code]] for code in codes], np.intp)
        by_part.append(subjects[inverse] * len(visits.labels) + rows.visits)
    cells = np.concatenate(by_part)
    repeats = np.bincount(cells, minlength=len(present) * len(visits.labels))
    if repeats.max() > 1:
        subject, visit = divmod(int(repeats.argmax()), len(visits.labels))
        raise InputError(
            f"The {visits.subject} {quoted(present[subject])} has {repeats.max()} rows at the "
            f"{visits.column} {quoted(visits.labels[visit])}, and {visits.name} takes one row for "
            "each subject and visit. Drop or average the repeats. If subjects are numbered afresh "
            f"at each site, write us({visits.column} | site:{visits.subject})."
        )
    places = np.full(len(repeats), -1)
    places[cells] = np.arange(len(cells))
    return places.reshape(len(present), -1)


def _reduced(subjects: Matrix) -> Matrix:
    """Return as few rows as will give the same cross-products, by a pivoted Cholesky factor."""
    if subjects.shape[1] > _WIDEST_TO_REDUCE * len(subjects) or len(subjects) == 1:
        return subjects
    gram = subjects.T @ subjects
    sizes = or_one(np.sqrt(gram.diagonal()))
    factor, pivots, rank, _ = lapack.dpstrf(gram / np.outer(sizes, sizes))
    if rank >= len(subjects):
        return subjects
    return np.asarray(np.triu(factor[:rank])[:, np.argsort(pivots)] * sizes)
