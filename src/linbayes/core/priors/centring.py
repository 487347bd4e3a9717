"""A term as the product of its centred factors, written in the design's own columns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from linbayes.core.linalg.arrays import Indices, Matrix, Vector, kronecker, or_one
from linbayes.core.summaries.layout import Effects, NumericFactor, TermPrior


@dataclass(frozen=True)
class Columns:
    """The design's columns, as far as a default prior reads them."""

    root: Matrix  # of their covariance
    mean: Vector
    rounding: Vector  # how much of each one's sd may be rounding

    def combined(self, places: Indices, combinations: Matrix) -> Columns:
        """Return these combinations of the columns at `places`."""
        return Columns(
            self.root[:, places] @ combinations,
            self.mean[places] @ combinations,
            self.rounding[places] @ np.abs(combinations),
        )

    def about_zero(self) -> Columns:
        """Return them with a root of their second moments, as a model with no intercept needs."""
        return Columns(np.vstack([self.mean, self.root]), self.mean, self.rounding)


def centre_of(factor: NumericFactor, columns: Columns) -> Vector:
    """Return the mean of each of a factor's columns.

    Where the design holds z only within x:z, this is its mean under the weights x².
    """
    assert factor.product is not None
    product = columns.combined(factor.product.columns, factor.product.numeric)
    if factor.others is None:
        return product.mean
    others = columns.combined(factor.others.columns, factor.others.numeric).about_zero().root
    by_column = product.about_zero().root.reshape(len(others), factor.width, -1)
    centre: Vector = np.einsum("rij,rj->i", by_column, others) / or_one((others**2).sum())
    return centre


def centred_effects(terms: Sequence[TermPrior], columns: Columns) -> Effects:
    """Return the centred products of terms that have the same categories, side by side.

    (x - a)(z - b) = xz - bx - az + ab, in each cell.
    """
    touched = [part.columns for term in terms for part in term.expansion.values()]
    places, each = np.unique(np.concatenate(touched)), []
    for term in terms:
        _, width, n_cells = term.expansion[frozenset()].cells.shape
        numeric, cells = np.zeros((len(places), width)), np.zeros((len(places), width, n_cells))
        for left_out, part in term.expansion.items():
            if not len(part.columns):  # the intercept, which is taken at the centre anyway
                continue
            by_factor = [
                -centre_of(factor, columns)[None] if at in left_out else np.eye(factor.width)
                for at, factor in enumerate(term.factors)
            ]
            weights, rows = kronecker(by_factor), places.searchsorted(part.columns)
            numeric[rows] += part.numeric @ weights
            cells[rows] += np.einsum("ikc,kj->ijc", part.cells, weights)
        each.append((numeric, cells))
    return Effects(places, *(np.concatenate(parts, axis=1) for parts in zip(*each, strict=True)))
