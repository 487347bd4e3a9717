"""A fitted logistic model, and what it says about new rows."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import expit, log_expit, ndtr, ndtri

from linbayes.core import checks
from linbayes.core.arrays import (
    Array,
    Indices,
    Matrix,
    Rows,
    Vector,
    affine,
    log_softmax,
    log_sum_exp,
    row_squares,
)
from linbayes.core.blocks import map_rows
from linbayes.core.layout import Layout
from linbayes.core.logistic.quadrature import log_mean_sigmoid
from linbayes.core.logistic.scores import score_covariances, score_draws
from linbayes.core.logistic.solvers import History
from linbayes.core.notices import Notice
from linbayes.errors import InputError

_POINTS = 4096


@dataclass(frozen=True)
class Gaussian:
    """Flattened coefficients = mean + root @ z, with z standard normal."""

    mean: Vector
    root: Matrix


@dataclass(frozen=True)
class LogisticFit:
    centre: Vector
    coding: Matrix
    centred: Matrix  # for each free score: its value at the centre, then its slopes
    root: Matrix | None  # of the covariance of `centred`, flattened
    unknown: Indices  # the coefficients that the data can't tell apart
    predictive: str
    n_rows: int
    class_weights: Vector
    stats: dict[str, float]
    history: History
    converged: bool
    method: str
    notices: tuple[Notice, ...] = ()
    no_intervals: str | None = None
    prior: Gaussian | None = None  # the first one, in a Bayesian fit

    @property
    def class_priors(self) -> Vector:
        return self.class_weights / self.class_weights.sum()

    def require_root(self) -> Matrix:
        if self.root is None:
            raise InputError(self.no_intervals or "This fit has no intervals.")
        return self.root

    def scores(self, x: Rows) -> Matrix:
        """Class scores at the mean coefficients."""
        return map_rows(lambda tile: affine(tile, self.centre, self.centred.T), x) @ self.coding.T

    def log_proba(self, x: Rows) -> Matrix:
        if self.predictive != "plugin" and self.root is not None:
            return map_rows(self._averaged, x, width=self.root.size // self.centred.shape[1] + 32)
        scores = self.scores(x)
        return _two_sided(scores[:, 1]) if len(self.coding) == 2 else log_softmax(scores)

    def _score_moments(self, x: Rows) -> tuple[Matrix, Array]:
        covariances = score_covariances(x, self.centre, self.require_root())
        return affine(x, self.centre, self.centred.T), covariances

    def _averaged(self, x: Rows) -> Matrix:
        means, covariances = self._score_moments(x)
        if len(self.coding) > 2:
            log_p = np.empty((len(means), len(self.coding)))
            for rows, draws in score_draws(means, covariances, self.coding, _POINTS):
                log_p[rows] = log_softmax(log_sum_exp(log_softmax(draws, axis=1)))
            return log_p
        mean, variance = means[:, 0], covariances[:, 0, 0]
        if self.predictive == "probit":
            return _two_sided(mean / np.sqrt(1 + math.pi * variance / 8))
        rare = log_mean_sigmoid(-np.abs(mean), variance)[0]
        return _two_sided(np.sign(mean) * (np.log1p(-np.exp(rare)) - rare))

    def proba_interval(self, x: Rows, level: float) -> Array:
        """Equal-tailed intervals for each class probability: shape (rows, classes, 2)."""
        tail = (1 - checks.interval_level(level)) / 2

        def of_tile(tile: Rows) -> Array:
            means, covariances = self._score_moments(tile)
            if len(self.coding) == 2:
                ends = means + np.sqrt(covariances[:, 0]) * ndtri([tail, 1 - tail])
                return np.stack([expit(-ends[:, ::-1]), expit(ends)], axis=1)
            found = np.empty((len(means), len(self.coding), 2))
            for rows, draws in score_draws(means, covariances, self.coding, _POINTS, few=False):
                quantiles = np.quantile(log_softmax(draws, axis=1), [tail, 1 - tail], axis=2)
                found[rows] = np.exp(quantiles).transpose(1, 2, 0)
            return found

        return map_rows(of_tile, x, width=self.require_root().size // self.centred.shape[1] + 1)

    def contrasts(self, *, baseline: bool) -> Matrix:
        """Reported scores from free ones: against the first class, or summing to zero."""
        n_classes, n_scores = self.coding.shape
        if n_classes == 2 or (baseline and n_scores < n_classes):
            return self.coding[1:] - self.coding[0]
        return self.coding

    def coefficients(self, layout: Layout, *, baseline: bool) -> Matrix:
        """Raw coefficients, one row for each reported score, intercept first."""
        return layout.raw((self.contrasts(baseline=baseline) @ self.centred).T, self.centre).T

    def raw_root(self, layout: Layout, *, baseline: bool) -> Array:
        """Shape (reported scores, coefficients, z)."""
        root = self.require_root()
        by_score = root.reshape(*self.centred.shape, root.shape[1])
        reported = np.tensordot(self.contrasts(baseline=baseline), by_score, axes=1)
        raw = np.stack([layout.raw(part, self.centre) for part in reported])
        raw[:, self.unknown] = np.nan
        return raw

    def coefficient_table(
        self, layout: Layout, level: float, *, baseline: bool = True
    ) -> dict[str, Array]:
        """Columns of shape (reported scores, terms)."""
        z = -ndtri((1 - checks.interval_level(level)) / 2)
        estimate = self.coefficients(layout, baseline=baseline)
        error = np.full_like(estimate, np.nan)
        if self.root is not None:
            error = np.sqrt(row_squares(self.raw_root(layout, baseline=baseline)))
            error[error == 0] = np.nan
        lower, upper = estimate - z * error, estimate + z * error
        table = {"estimate": estimate, "std_error": error, "lower": lower, "upper": upper}
        if self.method == "maximum likelihood":
            table["z_value"] = estimate / error
            table["p_value"] = 2 * ndtr(-np.abs(table["z_value"]))
        with np.errstate(over="ignore"):
            table["odds_ratio"] = np.exp(estimate)
            table["odds_ratio_lower"], table["odds_ratio_upper"] = np.exp(lower), np.exp(upper)
        return {name: column[:, layout.reported] for name, column in table.items()}

    def sample(self, layout: Layout, n: int, rng: np.random.Generator, *, baseline: bool) -> Array:
        """Raw coefficients of shape (n, reported scores, terms)."""
        root = self.raw_root(layout, baseline=baseline)
        offsets = np.tensordot(rng.standard_normal((n, root.shape[2])), root, axes=(1, 2))
        return (self.coefficients(layout, baseline=baseline) + offsets)[:, :, layout.reported]


def _two_sided(log_odds: Vector) -> Matrix:
    return np.column_stack([log_expit(-log_odds), log_expit(log_odds)])


def convergence_notices(history: History, converged: bool) -> list[Notice]:
    if converged:
        return []
    text = (
        f"The solver did not converge in {len(history.objective) - 1} iterations (its relative "
        f"decrement is {history.decrement[-1]:.1e}), so these are not the best coefficients. "
        'Raise max_iter, or use solver="auto".'
    )
    return [Notice("convergence", text)]


def too_wide(n_coefficients: int) -> str:
    return (
        f"With {n_coefficients:,} coefficients the fit was found without a covariance matrix, "
        "which would be too large. It has point estimates, but no intervals."
    )
