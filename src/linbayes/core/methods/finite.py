"""Telling an estimate that is infinite from one whose column has a few far rows.

Towards an infinite maximum the information vanishes, so the standard error for one sd of the
column is vast. It is vast too where a few far rows set that sd and the rest give the effect.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from linbayes.core.linalg.arrays import Mask, Matrix, Vector, row_squares
from linbayes.core.solvers.problem import Problem
from linbayes.core.summaries.blocks import Source
from linbayes.core.summaries.bulk import SKEWED, spread_over_bulk
from linbayes.core.summaries.layout import labelled
from linbayes.errors import SeparationError, listing

UNBOUNDED = 300.0  # a standard error, for one sd of a column and in the unit of η
_UNBOUNDED_IN_BULK = 30.0  # the same, for one sd of the bulk of its rows
_LEAST_INFORMATION = 1e-11  # for each row, in a standardised slope; less may be rounding


@dataclass(frozen=True, kw_only=True)
class FlatDesign(Problem):
    """The plain columns of a classical fit, with their rows."""

    source: Source

    def _errors(self, root: Matrix, unit: float) -> Vector:
        """Return the standard error of each standardised slope."""
        sds = self.column_moments[1]
        return np.sqrt(row_squares(root[1 : len(sds) + 1])) * sds / unit

    def _skews(self, chosen: Mask) -> Vector:
        """Return each chosen column's sd over that of its bulk."""
        places, width = np.flatnonzero(chosen), self.source.layout.n_slopes
        slopes = (np.arange(width)[:, None] == places).astype(float)
        centre = np.pad(self.column_moments[0], (0, width - len(chosen)))
        return spread_over_bulk(self.source, centre, slopes)

    def unbounded(self, root: Matrix, unit: float, *, converged: bool = True) -> Mask:
        """Mark the slopes that have no finite estimate, given a root of their covariance."""
        errors = self._errors(root, unit)
        loose = ~(errors < UNBOUNDED)
        doubtful = loose & (errors < 1 / math.sqrt(_LEAST_INFORMATION * self.moments.weight))
        if converged and doubtful.any():
            loose[doubtful] = errors[doubtful] > _UNBOUNDED_IN_BULK * self._skews(doubtful)
        return loose

    def has_unbounded_intercept(self, root: Matrix) -> bool:
        """Say so of the intercept, allowing for a centre that is up to an sd from the bulk."""
        of_slopes = self._errors(root, 1.0)[~self.unbounded(root, 1.0)].sum()
        return bool(math.sqrt(root[0] @ root[0]) > UNBOUNDED + of_slopes)

    def require_finite(
        self, name: str, root: Matrix, unit: float, label: str = "", *, converged: bool = True
    ) -> None:
        if not (loose := self.unbounded(root, unit, converged=converged)).any():
            return
        layout = self.layout
        twin = "bayes-hazard" if layout.relative and layout.censored else "a Bayesian model"
        names = np.array([labelled(label, column) for column in layout.names])[loose]
        text = (
            f"The {name} model has no finite estimate for {listing(names.tolist())}: the rows are "
            f"fitted ever better as it grows, or say nothing of it. Drop it, or use {twin}."
        )
        if far := names[self._skews(loose) > SKEWED].tolist():
            text += (
                f" Or else a few values of {listing(far)} lie too far from the rest for its "
                "estimate to be computed: check those rows, or take a logarithm."
            )
        raise SeparationError(text)
