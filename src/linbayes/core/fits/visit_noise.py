"""The outcome of a Gaussian response that is measured at repeated visits.

The covariance stands in the place of σ, and no subject has an effect of its own. So a row of a
known subject is predicted as any other is: by its columns, with the whole of its visit's sd.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from linbayes.common.arrays import Array, Indices, Matrix, Vector
from linbayes.core.fits.fit import Columns
from linbayes.core.fits.numbers import Numbers
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.integration.mixture import Mixture
from linbayes.core.posterior.hyperparameters import (
    Hyperparameters,
    reported_hyperparameters,
    scale_values,
)
from linbayes.core.posterior.predictor import Precision
from linbayes.core.posterior.visit_covariance import VisitCovariance
from linbayes.core.predictive.protocol import Predictive
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.layout import Grouping, Layout

_FEWEST_RANKED = 1000  # draws, among which a draw's rank says its quantile


def _as_grouping(layout: Layout) -> Layout:
    """Return a layout with the one grouping whose sds and correlations are named as the visits'."""
    visits = layout.visits
    assert visits is not None
    terms = tuple(f"{visits.column}[{label}]" for label in visits.labels)
    grouping = Grouping(visits.subject, (), terms, (range(len(terms)),), np.zeros(len(terms)))
    return replace(layout, groups=(grouping,))


def sds_and_correlations(layout: Layout, roots: Array) -> Matrix:
    """Return a row for each of them, and a column for each of some roots of the covariance."""
    return np.array(scale_values(_as_grouping(layout), [roots], {}))


@dataclass(frozen=True)
class VisitNoise(Numbers):
    """Each row has the variance of its visit, and the rows of one subject are correlated."""

    covariance: VisitCovariance
    scales: Hyperparameters  # each visit's sd, and then the correlation of each pair
    n_subjects: int
    attendance: Indices  # the subjects at each visit

    @property
    def visit_noise(self) -> VisitNoise:
        return self

    def row_precisions(self, fit: RegressionFit, rows: Block) -> Precision:
        return fit.weight_precisions(rows) / self.covariance.variances(rows)

    def predictive(
        self, fit: RegressionFit, rows: Block, eta: Vector, errors: Mixture, dispersions: Array
    ) -> Predictive:
        dispersions = dispersions * np.reshape(self.covariance.variances(rows), (-1, 1))
        errors = self.covariance.with_noise_of_rows(errors, rows)
        return super().predictive(fit, rows, eta, errors, dispersions)

    def n_held_fixed(self, fit: RegressionFit) -> float:
        return math.inf  # a subject is left out whole, which takes a refit

    def statistics(
        self, fit: RegressionFit, layout: Layout, stats: dict[str, Any]
    ) -> dict[str, Any]:
        others = {name: value for name, value in stats.items() if name != "sigma"}
        return others | {"n_subjects": self.n_subjects, "n_visits": len(self.attendance)}

    def scale_table(self, layout: Layout, level: float) -> Columns:
        """Tabulate the sds and the correlations, as a grouping's are."""
        return self.scales.table(_as_grouping(layout), level)

    def tables(self, layout: Layout, level: float) -> dict[str, Columns]:
        """Return, by title, a summary's tables of the visits' sds and of their correlations."""
        assert layout.visits is not None
        labels, scales = list(layout.visits.labels), self.scale_table(layout, level)
        count = len(labels)
        sds = {"visit": labels, "subjects": self.attendance.tolist()}
        sds |= {"sd": scales["estimate"][:count], "lower": scales["lower"][:count]}
        sds |= {"upper": scales["upper"][:count]}
        above = np.zeros((count, count))
        above[np.triu_indices(count, 1)] = scales["estimate"][count:]
        correlations = (above + above.T + np.eye(count)).round(3)
        return {
            f"The noise at each {layout.visits.column}, with {100 * level:.6g}% intervals": sds,
            f"Correlations within each {layout.visits.subject}": {
                "": labels,
                **dict(zip(labels, correlations, strict=True)),
            },
        }

    def further_draws(
        self,
        fit: RegressionFit,
        layout: Layout,
        raw: Matrix,
        dispersions: Vector,
        rng: np.random.Generator,
    ) -> Columns:
        """Draw each sd and correlation from its own marginal, ranked as in an inverse Wishart."""
        count, n = len(self.attendance), max(len(raw), _FEWEST_RANKED)
        bartlett = np.tril(rng.standard_normal((n, count, count)), -1)
        squares = rng.chisquare(self.n_subjects - np.arange(count), (n, count))
        bartlett += np.sqrt(squares)[:, :, None] * np.eye(count)
        roots = np.linalg.cholesky(self.covariance.matrix) @ np.linalg.inv(bartlett).swapaxes(1, 2)
        ranks = sds_and_correlations(layout, roots).argsort().argsort()[:, : len(raw)]
        return {
            named.title: self.scales.quantiles(number, (ranks[number] + 0.5) / n)
            for number, named in enumerate(reported_hyperparameters(_as_grouping(layout)))
        }
