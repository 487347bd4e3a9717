"""Telling an estimate that is infinite from one whose column has a few far rows.

Towards an infinite maximum the information vanishes, so the standard error for one sd of the
column is vast. It is vast too where a few far rows set that sd and the rest give the effect. So a
doubtful slope is judged again by the sd of the bulk of its column, which leaves the far rows out.

Throughout, root @ root.T is the covariance of [value at the centre, slopes], and `unit` is the
natural size of the linear predictor η.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from linbayes.common.arrays import Mask, Matrix, Vector, row_squares
from linbayes.core.solvers.problem import LeastSquaresProblem
from linbayes.core.summaries.blocks import Source
from linbayes.core.summaries.bulk import SKEWED, spread_over_bulk
from linbayes.core.summaries.layout import labelled
from linbayes.errors import SeparationError, listing

UNBOUNDED = 300.0  # a standard error that is vast, for one sd of a column and in units of η
_UNBOUNDED_IN_BULK = 30.0  # the same, for one sd of the bulk of its rows
_LEAST_INFORMATION = 1e-11  # for each row, in a standardised slope; less may be rounding


@dataclass(frozen=True, kw_only=True)
class FlatDesign(LeastSquaresProblem):
    """The columns of a classical fit that have no prior, as a summary and as rows."""

    source: Source

    def _standard_errors(self, root: Matrix, unit: float) -> Vector:
        """Return the standard error of each standardised slope."""
        sds = self.column_moments[1]
        return np.sqrt(row_squares(root[1 : len(sds) + 1])) * sds / unit

    def _sd_over_bulk(self, chosen: Mask) -> Vector:
        """Return each chosen column's sd over that of its bulk."""
        width = self.source.layout.n_slopes
        selector = (np.arange(width)[:, None] == np.flatnonzero(chosen)).astype(float)
        centre = np.pad(self.column_moments[0], (0, width - len(chosen)))
        return spread_over_bulk(self.source, centre, selector)

    def unbounded(self, root: Matrix, unit: float, *, converged: bool = True) -> Mask:
        """Mark the slopes that have no finite estimate.

        Far rows can excuse a vast error only if the fit converged, with more information than
        rounding could give.
        """
        errors = self._standard_errors(root, unit)
        is_unbounded = ~(errors < UNBOUNDED)  # which NaN is too
        doubtful = is_unbounded & (errors < 1 / math.sqrt(_LEAST_INFORMATION * self.moments.weight))
        if converged and doubtful.any():
            allowed = _UNBOUNDED_IN_BULK * self._sd_over_bulk(doubtful)
            is_unbounded[doubtful] = errors[doubtful] > allowed
        return is_unbounded

    def has_unbounded_intercept(self, root: Matrix) -> bool:
        """Say whether the value at the centre has no finite estimate, for a `unit` of 1.

        The centre may be up to an sd from the bulk of each column, so the errors of the finite
        standardised slopes are allowed for.
        """
        of_slopes = self._standard_errors(root, 1.0)[~self.unbounded(root, 1.0)].sum()
        return bool(math.sqrt(root[0] @ root[0]) > UNBOUNDED + of_slopes)

    def require_finite(
        self, name: str, root: Matrix, unit: float, label: str = "", *, converged: bool = True
    ) -> None:
        """Raise a `SeparationError` that names the model and any slopes that are unbounded."""
        is_unbounded = self.unbounded(root, unit, converged=converged)
        if not is_unbounded.any():
            return
        layout = self.layout
        instead = "bayes-hazard" if layout.relative and layout.censored else "a Bayesian model"
        names = np.array([labelled(label, column) for column in layout.names])[is_unbounded]
        text = (
            f"The {name} model has no finite estimate for {listing(names.tolist())}: the rows are "
            f"fitted ever better as it grows, or say nothing of it. Drop it, or use {instead}."
        )
        if far := names[self._sd_over_bulk(is_unbounded) > SKEWED].tolist():
            text += (
                f" Or else a few values of {listing(far)} lie too far from the rest for its "
                "estimate to be computed: check those rows, or take a logarithm."
            )
        raise SeparationError(text)
