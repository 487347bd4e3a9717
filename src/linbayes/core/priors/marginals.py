"""This module holds each coefficient's marginal prior, as a mean and an sd in the user's units."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from linbayes.common.arrays import Array, Matrix, Vector, row_squares
from linbayes.core.summaries.layout import Layout


@dataclass(frozen=True)
class MarginalPriors:
    """The prior mean and sd of each raw coefficient, intercept first. A flat one's sd is inf."""

    mean: Vector
    sd: Vector

    @staticmethod
    def of(
        layout: Layout, centre: Vector, mean: Vector, root: Matrix, flat: Matrix | None = None
    ) -> MarginalPriors:
        """Return those of [value at the centre, slopes] = mean + root @ z + flat @ u.

        z is standard normal, and u has a flat prior.
        """
        sd = np.sqrt(row_squares(layout.raw(root, centre)))
        if flat is not None:
            sd[layout.raw(flat, centre).any(axis=1)] = np.inf
        return MarginalPriors(layout.raw(mean, centre), sd)

    @staticmethod
    def of_slopes(layout: Layout, centre: Vector, root: Array) -> MarginalPriors:
        """Return those of slopes = root @ z, beside a flat intercept if there is any.

        A vector stands for a diagonal root, which no layout recodes.
        """
        if root.ndim == 2:
            root = np.sqrt(row_squares(layout.raw(np.pad(root, ((1, 0), (0, 0))), centre)))[1:]
        sd = np.append(np.inf if layout.intercept else 0.0, root)
        return MarginalPriors(np.zeros(len(sd)), sd)

    @staticmethod
    def of_precision(
        layout: Layout, mean: Vector, precision_rows: Matrix, unit: float
    ) -> MarginalPriors:
        """Return those of the reported coefficients N(mean, unit² (PᵀP)⁻¹), for these rows P.

        P has independent rows. A coefficient that is no combination of them is flat.
        """
        sizes = np.sqrt(row_squares(precision_rows.T))
        sizes[sizes == 0] = 1.0
        _, values, axes = np.linalg.svd(precision_rows / sizes, full_matrices=False)
        sd = unit * np.sqrt(row_squares(axes.T / values)) / sizes
        sd[row_squares(axes.T) < 1 - 1e-10] = np.inf
        padding = (0 if layout.intercept else 1, 0)
        return MarginalPriors(np.pad(mean, padding), np.pad(sd, padding))

    def with_levels(self, columns: range, level_sd: float) -> MarginalPriors:
        """Add a category whose levels have independent effects, as contrasts with the first level.

        `columns` are the places of those contrasts among the slopes.
        """
        sd = np.insert(self.sd, columns.start + 1, np.full(len(columns), np.sqrt(2) * level_sd))
        sd[0] = np.hypot(sd[0], level_sd)
        return MarginalPriors(np.insert(self.mean, columns.start + 1, np.zeros(len(columns))), sd)
