"""This module writes a term as the product of its centred factors, in the design's own columns.

The default prior is on that product, so a main effect's prior holds at the other factors' means.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from linbayes.common.arrays import Indices, Matrix, Vector, kronecker, or_one
from linbayes.core.summaries.layout import NumericFactor, TermEffects, TermPrior


@dataclass(frozen=True)
class Columns:
    """The moments of some columns, which are all that a default prior reads of them."""

    root: Matrix  # (any number of rows, columns), and root.T @ root is their covariance
    mean: Vector
    rounding: Vector  # how much of each one's sd may be rounding

    def combined(self, places: Indices, combinations: Matrix) -> Columns:
        """Return the moments of the new columns `x[:, places] @ combinations`."""
        return Columns(
            self.root[:, places] @ combinations,
            self.mean[places] @ combinations,
            self.rounding[places] @ np.abs(combinations),
        )

    def about_zero(self) -> Columns:
        """Return the columns with a root of their moments about zero, as for no intercept."""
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


def centred_effects(terms: Sequence[TermPrior], columns: Columns) -> TermEffects:
    """Return the centred products of terms that have the same categories, side by side.

    In each cell, (x - a)(z - b) = xz - bx - az + ab. So each lower term enters times minus the
    centre of every factor that it leaves out.
    """
    touched = [lower.columns for term in terms for lower in term.expansion.values()]
    places = np.unique(np.concatenate(touched))
    numeric_by_term, cells_by_term = [], []
    for term in terms:
        _, width, n_cells = term.expansion[frozenset()].cells.shape
        numeric, cells = np.zeros((len(places), width)), np.zeros((len(places), width, n_cells))
        for left_out, lower in term.expansion.items():
            if not len(lower.columns):  # the intercept, which is taken at the centre anyway
                continue
            by_factor = [
                -centre_of(factor, columns)[None] if number in left_out else np.eye(factor.width)
                for number, factor in enumerate(term.factors)
            ]
            weights = kronecker(by_factor)
            rows = places.searchsorted(lower.columns)
            numeric[rows] += lower.numeric @ weights
            cells[rows] += np.einsum("ikc,kj->ijc", lower.cells, weights)
        numeric_by_term.append(numeric)
        cells_by_term.append(cells)
    return TermEffects(
        places, np.concatenate(numeric_by_term, axis=1), np.concatenate(cells_by_term, axis=1)
    )
