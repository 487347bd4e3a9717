"""A fitted logistic model, and what it says about new rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, cast

import numpy as np
from scipy.special import expit, log_expit, ndtri

from linbayes.core.common import checks
from linbayes.core.decision.loss import prior_shifts, reweight
from linbayes.core.families.binomial import Binomial
from linbayes.core.families.softmax import FEW_POINTS_BELOW, Softmax, eta_draws, log_mean_softmax
from linbayes.core.fits.fit import Columns, Fit, drawn, stacked, with_constant
from linbayes.core.fits.history import History
from linbayes.core.integration.mixture import Mixture, t_quantile
from linbayes.core.integration.sigmoid import log_mean_sigmoid_alone
from linbayes.core.linalg.arrays import (
    Array,
    Indices,
    Matrix,
    Vector,
    affine,
    log_softmax,
    row_squares,
)
from linbayes.core.posterior.imputations import Imputations
from linbayes.core.posterior.levels import LevelSpread, own_variances, whole_root
from linbayes.core.posterior.posterior import Posterior, estimate_table
from linbayes.core.posterior.predictor import Predictor
from linbayes.core.posterior.several import eta_covariances
from linbayes.core.posterior.shared_basis import NullSpace, SharedBasis
from linbayes.core.summaries.blocks import Block, map_rows
from linbayes.core.summaries.layout import Layout
from linbayes.errors import InputError

_POINTS = 4096


@dataclass(frozen=True)
class Normal:
    """Flattened coefficients = mean + root @ z + own * ζ, with z and ζ standard normal."""

    mean: Vector
    root: Matrix
    own: Vector | None = None

    def whole(self) -> Normal:
        return Normal(self.mean, whole_root(self.root, self.own))


@dataclass(frozen=True)
class LogisticFit(Fit):
    centre: Vector
    coding: Matrix
    centred: Matrix  # for each free predictor: its value at the centre, then its slopes
    root: Matrix | None  # of the covariance of `centred`, flattened
    class_weights: Vector
    stats: dict[str, float]
    history: History
    converged: bool
    method: str
    predictive: str = "plugin"
    # The raw coefficients, and the directions, that the data leaves undetermined.
    unknown: Indices = field(default_factory=lambda: np.zeros(0, np.intp))
    null_space: NullSpace | None = None
    dof: float = math.inf  # finite with clustered errors; after imputation, the least of any
    imputations: Imputations | None = None
    prior: Normal | None = None  # the first one, in a Bayesian fit
    own: Vector | None = None  # sds apart from the root, which a large category's levels have
    few_points_below: float = FEW_POINTS_BELOW  # kept, so that a saved model's answers stay

    def statistics(self, layout: Layout) -> list[dict[str, Any]]:
        event = {"event": layout.outcomes[1]} if len(layout.outcomes) == 2 else {}
        return [{**self.stats, "converged": self.converged, "method": self.method, **event}]

    def with_trials(self, doubled: int, log_ways: float) -> Self:
        return replace(
            self, n_rows=self.n_rows - doubled, stats=with_constant(self.stats, log_ways)
        )

    @property
    def tested(self) -> bool:
        """Whether its coefficients have tests: there is neither a prior nor a penalty."""
        return self.classical and not math.isnan(self.stats["lr_df"])

    def require_root(self) -> Matrix:
        if self.root is None:
            raise InputError(self.no_intervals or "This fit has no intervals.")
        return whole_root(self.root, self.own)

    def _posterior(self) -> Posterior | None:
        if self.root is None:
            return None
        if self.own is None:
            single = SharedBasis.single(self.root, 1.0, self.dof)
            return replace(single, imputations=self.imputations)
        return LevelSpread.single(self.root, self.own)

    @property
    def _row_width(self) -> int:
        root = self.require_root() if self.root is None else self.root
        return root.size // self.centred.shape[1]

    def predictors(self) -> list[Predictor]:
        family = Binomial() if len(self.coding) == 2 else Softmax(self.coding)
        null_space, size = self.null_space, len(self.centre)
        if null_space is None and len(
            self.unknown
        ):  # format 1 kept only which coefficients they are
            null_space = NullSpace(
                np.ones(size), np.delete(np.eye(size + 1), [0, *self.unknown], 1)[1:], None
            )
        parts = self.centre, self.centred, self._posterior(), self.classical
        return [Predictor(family, *parts, self.contrasts(baseline=True), null_space)]

    def with_root(self, at: int, root: Matrix, dof: float | None) -> Self:
        return replace(self, root=root, own=None, dof=dof or self.dof)

    def with_statistics(self, each: Sequence[dict[str, float]]) -> Self:
        return replace(self, stats=self.stats | each[0])

    def _eta(self, rows: Block) -> Matrix:
        return rows.plus_offset(affine(rows.x, self.centre, self.centred.T))

    def predict(self, rows: Block) -> Matrix:
        if self.predictive != "plugin" and self.root is not None:
            return map_rows(self._averaged, rows, width=self._row_width + 32)
        eta = map_rows(self._eta, rows)
        return _two_sided(eta[:, 0]) if len(self.coding) == 2 else log_softmax(eta @ self.coding.T)

    def log_proba(self, rows: Block, priors: Vector | None = None) -> Matrix:
        found = self.predict(rows)
        return found if priors is None else reweight(found, priors, self.class_weights)

    def curves(self, rows: Block, at: int, n: int, rng: np.random.Generator) -> Matrix:
        if self.prior is None or self.root is None or len(self.coding) > 2:
            return super().curves(rows, at, n, rng)
        (predictor,) = self.predictors()
        return expit(predictor.eta_at(rows, predictor.draws(n, rng)[0])[0])

    def _score_moments(self, rows: Block) -> tuple[Matrix, Array]:
        covariances = eta_covariances(rows.x, self.centre, cast(Matrix, self.root))
        if self.own is not None:
            covariances[:, 0, 0] += own_variances(rows.x, self.own)
        return self._eta(rows), covariances

    def _averaged(self, piece: Block) -> Matrix:
        return self.of_eta(*self._score_moments(piece))

    def of_eta(self, means: Matrix, covariances: Array) -> Matrix:
        """The log probabilities of rows whose free predictors have these moments."""
        if len(self.coding) > 2 and self.predictive == "plugin":
            return log_softmax(means @ self.coding.T)
        if len(self.coding) > 2:
            log_p = np.empty((len(means), len(self.coding)))
            for rows, draws in eta_draws(
                means, covariances, self.coding, _POINTS, few_below=self.few_points_below
            ):
                log_p[rows] = log_mean_softmax(draws)
            return log_p
        return averaged_log_proba(means[:, 0], covariances[:, 0, 0], self.predictive)

    def proba_interval(self, rows: Block, level: float, priors: Vector | None = None) -> Array:
        shifts = prior_shifts(priors, self.class_weights)
        tail = (1 - checks.interval_level(level)) / 2

        def of_piece(piece: Block) -> Array:
            means, covariances = self._score_moments(piece)
            if len(self.coding) == 2:
                dof = self.dof
                if self.imputations is not None:
                    dof = (
                        cast(Posterior, self._posterior()).of_rows(piece, self.centre).dof[:, None]
                    )
                half = np.sqrt(covariances[:, 0]) * t_quantile([tail, 1 - tail], dof)
                ends = means + np.diff(shifts) + half
                return np.stack([expit(-ends[:, ::-1]), expit(ends)], axis=1)
            found = np.empty((len(means), len(self.coding), 2))
            covariances *= (t_quantile(tail, self.dof) / ndtri(tail)) ** 2
            for run, draws in eta_draws(means, covariances, self.coding, _POINTS, few_below=-1.0):
                logs = log_softmax(draws + shifts[:, None], axis=1)
                with np.errstate(invalid="ignore"):
                    quantiles = np.nan_to_num(
                        np.quantile(logs, [tail, 1 - tail], axis=2), nan=-np.inf
                    )
                found[run] = np.exp(quantiles).transpose(1, 2, 0)
            return found

        return map_rows(of_piece, rows, width=self._row_width + 1)

    def contrasts(self, *, baseline: bool) -> Matrix:
        """Reported predictors from free ones: against the first class, or summing to zero."""
        n_classes, n_predictors = self.coding.shape
        if n_classes == 2 or (baseline and n_predictors < n_classes):
            return self.coding[1:] - self.coding[0]
        return self.coding

    def raw(self, layout: Layout, *, baseline: bool) -> Matrix:
        """Raw coefficients, one row for each reported predictor, intercept first."""
        return layout.raw((self.contrasts(baseline=baseline) @ self.centred).T, self.centre).T

    def raw_root(self, layout: Layout, *, baseline: bool) -> Array:
        """Shape (reported predictors, coefficients, z)."""
        root = self.require_root()
        by_predictor = root.reshape(*self.centred.shape, root.shape[1])
        reported = np.tensordot(self.contrasts(baseline=baseline), by_predictor, axes=1)
        raw = np.stack([layout.raw(part, self.centre) for part in reported])
        raw[:, self.unknown] = np.nan
        return raw

    def coefficients(self, layout: Layout, level: float) -> Columns:
        estimates = self.raw(layout, baseline=True)[:, layout.reported]
        squares = np.full_like(estimates, np.nan)
        if self.root is not None:
            squares = row_squares(replace(self, own=None).raw_root(layout, baseline=True))
            squares = (squares if self.own is None else squares + self.own**2)[:, layout.reported]
            squares[squares == 0] = np.nan
        test = ("z" if math.isinf(self.dof) else "t") if self.tested else ""
        dofs: Any = [self.dof] * len(estimates)
        if self.imputations is not None:
            (predictor,), each = self.predictors(), np.eye(layout.n_slopes + 1)[layout.reported]
            dofs = predictor.spread(predictor.of_raw(layout, each)).dof.reshape(estimates.shape)
        tables = [
            estimate_table(
                estimate, Mixture.single(square, dof), level, test=test, ratio="odds_ratio"
            )
            for estimate, square, dof in zip(estimates, squares, dofs, strict=True)
        ]
        return stacked(layout.terms, tables, "class", layout.outcomes[-len(tables) :])

    def sample(self, layout: Layout, n: int, rng: np.random.Generator) -> Columns:
        draws = self.draws(layout, n, rng, baseline=True)
        return drawn(layout.terms, draws, "class", layout.outcomes[1:])

    def draws(self, layout: Layout, n: int, rng: np.random.Generator, *, baseline: bool) -> Array:
        """Raw coefficients of shape (n, reported predictors, terms)."""
        root = self.raw_root(layout, baseline=baseline)
        offsets = np.tensordot(rng.standard_normal((n, root.shape[2])), root, axes=(1, 2))
        return (self.raw(layout, baseline=baseline) + offsets)[:, :, layout.reported]


def _two_sided(log_odds: Vector) -> Matrix:
    return np.column_stack([log_expit(-log_odds), log_expit(log_odds)])


def averaged_log_proba(mean: Vector, variance: Vector, predictive: str) -> Matrix:
    """Of two classes, over Gaussian log odds."""
    if predictive == "plugin":
        return _two_sided(mean)
    if predictive == "probit":
        return _two_sided(mean / np.sqrt(1 + math.pi * variance / 8))
    rare = log_mean_sigmoid_alone(-np.abs(mean), variance)
    return _two_sided(np.sign(mean) * (np.log1p(-np.exp(rare)) - rare))


def mixed_log_proba(means: Matrix, variances: Matrix, weights: Vector, predictive: str) -> Matrix:
    """The same over a mixture, whose components are on the last axis."""
    means, variances = means.T, variances.T
    if predictive == "quadrature":
        own = log_mean_sigmoid_alone(-np.abs(means).ravel(), variances.ravel()).reshape(means.shape)
    else:
        own = averaged_log_proba(means.ravel(), variances.ravel(), predictive).min(axis=1)
        own = own.reshape(means.shape)
    # Only the rarer class needs log space. The other is the rest.
    event_is_rare = weights @ means < 0
    other_side = (means < 0) != event_is_rare
    own[other_side] = np.log1p(-np.exp(own[other_side]))
    top = own.max(axis=0)
    rare = top + np.log(weights @ np.exp(own - top))
    common = np.log1p(-np.exp(rare))
    return np.where(
        event_is_rare[:, None], np.column_stack([common, rare]), np.column_stack([rare, common])
    )


def too_wide(n_coefficients: int) -> str:
    return (
        f"With {n_coefficients:,} coefficients the fit was found without a covariance matrix, "
        "which would be too large. It has point estimates, but no intervals."
    )
