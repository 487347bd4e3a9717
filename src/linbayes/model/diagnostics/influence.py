"""The check for single rows that move the fit, by Cook's distance."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from linbayes.common.arrays import Indices, Vector
from linbayes.errors import listing
from linbayes.model.diagnostics.examination import Examination
from linbayes.model.diagnostics.findings import Finding
from linbayes.model.diagnostics.remedies import Remedy
from linbayes.model.diagnostics.scatter import STUDENT, is_skewed

_MOST_LEVERAGE = 0.999  # beyond which a row has a coefficient to itself, and no residual


@dataclass(frozen=True)
class CooksDistances:
    """What some rows give towards Cook's distance, t² h / (1 - h) / Σh. Summaries of rows merge.

    Here t is a row's studentised residual and h its leverage. A row's `shift` is that distance
    before the division, since Σh is over all the rows.
    """

    total_leverage: float
    largest_shift: float
    outliers: Indices  # the numbers of the rows whose residuals are large and whose shifts pass 1
    shifts: Vector  # of those rows

    @staticmethod
    def of(exam: Examination, residual_scale: float) -> CooksDistances | None:
        """Summarise the examined rows, or return None if the model has no such distances."""
        # A series follows every row, and that moves nothing else.
        if exam.leverage is None or exam.response.is_censored or exam.state.layout.paths:
            return None
        leverage = np.minimum(exam.leverage, _MOST_LEVERAGE)
        t = exam.studentise(exam.raw_residuals.z / residual_scale)
        shifts = np.where(leverage < _MOST_LEVERAGE, t**2 * leverage / (1 - leverage), 0.0)
        # With few rows an outlier inflates the noise that it is judged by, so the bar is low.
        is_outlier = (shifts > 1) & (np.abs(t) > (2.5 if exam.in_units else 3.5))
        return CooksDistances(
            total_leverage=float(exam.counts @ leverage),
            largest_shift=float(shifts.max()),
            outliers=exam.rows.numbers[is_outlier],
            shifts=shifts[is_outlier],
        )

    def merge(self, other: CooksDistances) -> CooksDistances:
        return CooksDistances(
            self.total_leverage + other.total_leverage,
            max(self.largest_shift, other.largest_shift),
            np.concatenate([self.outliers, other.outliers]),
            np.concatenate([self.shifts, other.shifts]),
        )


def influence(exam: Examination, cooks: CooksDistances | None) -> Finding | None:
    """Find the rows whose Cook's distance is over 1. The statistic is the largest distance."""
    if cooks is None:
        return None
    n_coefficients = max(cooks.total_leverage, 1.0)
    largest = cooks.largest_shift / n_coefficients
    measure = f"(The largest Cook's distance is {largest:,.2f}.)"
    worst_first = np.argsort(-cooks.shifts, kind="stable")
    influential = cooks.outliers[worst_first][cooks.shifts[worst_first] > n_coefficients]
    if not len(influential):
        verdict = "The fit doesn't turn on any one outlying row."
        return Finding("influence", "clear", f"{verdict} {measure}", statistic=largest)
    names = listing(influential, most=5)
    rows, it = (f"row {names}", "it") if len(influential) == 1 else (f"rows {names}", "any one")
    text = (
        f"The fit turns on {rows}: without {it}, the coefficients move by more than their errors."
    )
    remedy = Remedy(advice=f"Check {rows}.")
    if exam.has_plain_noise and exam.family.log_concave and not is_skewed(exam):
        text += " Student noise follows the median, and so sets such rows aside."
        remedy = STUDENT
    return Finding("influence", "fault", f"{text} {measure}", remedy, largest)
