"""The outcome of a classifier with linear predictors, and its simplest case of two classes."""

from __future__ import annotations

import math
from abc import abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, Self, cast

import numpy as np

from linbayes.common import checks
from linbayes.common.arrays import Array, Indices, Matrix, Vector
from linbayes.core.decision.loss import prior_shifts, reweight
from linbayes.core.families.probability_link import ProbabilityLink
from linbayes.core.fits.fit import NOT_NUMBERS, Columns, drawn
from linbayes.core.fits.history import History
from linbayes.core.fits.outcome import Outcome
from linbayes.core.fits.probabilities import averaged_log_proba, log_proba_at, mixed_log_proba
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.integration.mixture import Mixture
from linbayes.core.posterior.levels import LevelCovariance, whole_root
from linbayes.core.predictive.protocol import Predictive
from linbayes.core.summaries.blocks import Block, map_rows
from linbayes.core.summaries.layout import Layout, labelled
from linbayes.errors import InputError

LATENT_POINTS = 2048  # for each Gaussian that a latent model's probabilities are averaged over
_WORKING_NUMBERS = 32  # about as many as a row's probabilities take, besides its columns


@dataclass(frozen=True)
class MultivariateNormal:
    """A Gaussian over flattened coefficients: mean + root @ z + independent_sds * ζ.

    Both z and ζ are standard normal.
    """

    mean: Vector
    root: Matrix
    independent_sds: Vector | None = (
        None  # sds apart from the root, which a large category's levels have
    )

    def whole(self) -> MultivariateNormal:
        """Return the same Gaussian with all of its covariance in the root."""
        return MultivariateNormal(self.mean, whole_root(self.root, self.independent_sds))


def link_of(fit: RegressionFit) -> ProbabilityLink:
    """Return the link of a classifier's probabilities."""
    return cast(ProbabilityLink, fit.family.link)


def gaussian_root(fit: RegressionFit) -> Matrix:
    """Return the root of the covariance of a posterior that has a single component."""
    root = fit.require_posteriors()[0].root(classical=True)
    # A column for the variance between components is then zero.
    return root if root[:, -1].any() else root[:, :-1]


@dataclass(frozen=True, kw_only=True)
class Classes(Outcome):
    """A classifier, whose probabilities are averaged over the fit's posterior.

    Subclasses say how the predictors give probabilities: for two, many or ordered classes.
    """

    class_weights: Vector  # of the training rows
    predictive: str = "quadrature"  # how the probabilities are averaged
    prior: MultivariateNormal | None = None  # the first one, where a Bayesian fit can be updated
    history: History = field(default_factory=History)
    converged: bool | None = None  # where the solver says so, and not the notices
    # The raw coefficients that the rows leave undetermined, where the posterior doesn't say.
    undetermined: Indices = field(default_factory=lambda: np.zeros(0, np.intp))

    @property
    def classes(self) -> Self:
        return self

    @abstractmethod
    def log_proba_of_piece(self, fit: RegressionFit, rows: Block) -> Matrix:
        """Return each class's log probability, for few enough rows to take at once."""

    @abstractmethod
    def interval_of_piece(
        self, fit: RegressionFit, rows: Block, level: float, shifts: Vector
    ) -> Array:
        """Return intervals for the probabilities, each multiplied by exp(shift) and normalised."""

    def predictives(self, fit: RegressionFit, rows: Block, pooled: bool) -> list[Predictive]:
        raise InputError(NOT_NUMBERS)

    def width(self, fit: RegressionFit) -> int:
        return _WORKING_NUMBERS if fit.scales is None else super().width(fit)

    def averaging_width(self, fit: RegressionFit) -> int:
        """Return about how many numbers a row takes when it is averaged over the posterior."""
        if fit.scales is not None:
            return fit.width
        if isinstance(posterior := fit.responses[0].posterior, LevelCovariance):
            return int(posterior.roots.shape[2]) + _WORKING_NUMBERS
        return fit.n_predictors * len(fit.centre) + _WORKING_NUMBERS

    def predict(self, fit: RegressionFit, rows: Block) -> Matrix:
        if not len(rows):
            return np.zeros((0, len(self.class_weights)))
        width = self.averaging_width(fit)
        return map_rows(lambda piece: self.log_proba_of_piece(fit, piece), rows, width=width)

    def training_weights(self, fit: RegressionFit) -> Vector:
        """Return the class weights that other class frequencies are compared with."""
        if fit.n_predictors > 1 and fit.scales is not None:  # a class may then have had no rows
            return np.maximum(self.class_weights, 0.1)
        return self.class_weights

    def log_proba(self, fit: RegressionFit, rows: Block, priors: Vector | None) -> Matrix:
        """Return each class's log probability, under the training frequencies or `priors`."""
        logs = self.predict(fit, rows)
        return logs if priors is None else reweight(logs, priors, self.training_weights(fit))

    def proba_interval(
        self, fit: RegressionFit, rows: Block, level: float, priors: Vector | None
    ) -> Array:
        """Return equal-tailed intervals for each class probability: shape (rows, classes, 2)."""
        shifts = prior_shifts(priors, self.training_weights(fit))
        level = checks.interval_level(level)
        fit.require_posteriors()
        return map_rows(
            lambda piece: self.interval_of_piece(fit, piece, level, shifts),
            rows,
            width=self.averaging_width(fit),
        )

    def has_tests(self, fit: RegressionFit) -> bool:
        # Under a penalty the parameters have no count, and the coefficients have no tests.
        return fit.classical and not math.isnan(fit.responses[0].stats.get("lr_df", 0.0))

    def statistics(
        self, fit: RegressionFit, layout: Layout, stats: dict[str, Any]
    ) -> dict[str, Any]:
        converged = {} if self.converged is None else {"converged": self.converged}
        event = {"event": layout.outcomes[1]} if len(layout.outcomes) == 2 else {}
        if "slope_sd" in stats:  # priors are learned in logits, and reported in the link's units
            stats = stats | {"slope_sd": stats["slope_sd"] * link_of(fit).unit}
        return stats | converged | event


@dataclass(frozen=True, kw_only=True)
class NominalClasses(Classes):
    """Classes without an order, whose predictors all have the one formula."""

    @abstractmethod
    def class_contrasts(self, *, baseline: bool) -> Matrix:
        """Return reported predictors from free ones: against the first class, or summing to 0."""

    @abstractmethod
    def log_proba_of_moments(self, fit: RegressionFit, means: Matrix, covariances: Array) -> Matrix:
        """Return the log probabilities of rows whose free predictors have these moments."""

    def contrasts(self) -> Matrix:
        return self.class_contrasts(baseline=True)

    def raw(self, fit: RegressionFit, layout: Layout, *, baseline: bool) -> Matrix:
        """Return raw coefficients, one row for each reported predictor, intercept first."""
        (predictor,) = fit.predictors()
        reported = self.class_contrasts(baseline=baseline) @ predictor.centred
        return layout.raw(reported.T, predictor.centre).T

    def raw_root(self, fit: RegressionFit, layout: Layout, *, baseline: bool) -> Array:
        """Return the root of the covariance of `raw`: (reported predictors, coefficients, z)."""
        (predictor,) = fit.predictors()
        root = gaussian_root(fit)
        by_predictor = root.reshape(*predictor.centred.shape, root.shape[1])
        reported = np.tensordot(self.class_contrasts(baseline=baseline), by_predictor, axes=1)
        raw = np.stack([layout.raw(part, predictor.centre) for part in reported])
        raw[:, self.undetermined] = np.nan
        return raw

    def draws(
        self,
        fit: RegressionFit,
        layout: Layout,
        n: int,
        rng: np.random.Generator,
        *,
        baseline: bool,
    ) -> Array:
        """Return Gaussian draws of the raw coefficients: shape (n, reported predictors, terms)."""
        root = self.raw_root(fit, layout, baseline=baseline)
        offsets = np.tensordot(rng.standard_normal((n, root.shape[2])), root, axes=(1, 2))
        return (self.raw(fit, layout, baseline=baseline) + offsets)[:, :, layout.reported]

    def sample(
        self, fit: RegressionFit, layout: Layout, n: int, rng: np.random.Generator
    ) -> Columns:
        """Return a table of draws, each of which has a row for every class after the first."""
        labels = layout.outcomes[1:]
        if fit.scales is None:
            return drawn(
                layout.terms, self.draws(fit, layout, n, rng, baseline=True), "class", labels
            )
        # The coefficients are drawn jointly with the hyperparameters and the groups' effects.
        table = super().sample(fit, layout, n, rng)
        by_class = [
            [table.pop(labelled(name, term)) for term in layout.terms]
            for name in ("", *fit.stacking.names)
        ]
        draws = np.reshape(by_class, (len(labels), len(layout.terms), n)).transpose(2, 0, 1)
        others = {name: np.repeat(values, len(labels)) for name, values in table.items()}
        return drawn(layout.terms, draws, "class", labels, **others)


def nominal(fit: RegressionFit) -> NominalClasses:
    """Return the outcome of a fit that a logistic method made."""
    return cast(NominalClasses, fit.classes)


@dataclass(frozen=True, kw_only=True)
class TwoClasses(NominalClasses):
    """The link's inverse of the one predictor is the probability of the second class."""

    def class_contrasts(self, *, baseline: bool) -> Matrix:
        return np.ones((1, 1))

    def predict(self, fit: RegressionFit, rows: Block) -> Matrix:
        if self.predictive == "plugin":
            return log_proba_at(link_of(fit), map_rows(fit.eta, rows)[:, 0])
        return super().predict(fit, rows)

    def log_proba_of_piece(self, fit: RegressionFit, rows: Block) -> Matrix:
        errors = fit.require_posteriors()[0].of_rows(rows, fit.centre)
        variances = errors.squares
        if fit.classical:  # at the estimates, but a new group's effect is unknown
            variances = 0 * variances + np.reshape(fit.posterior.new_variances(rows), (-1, 1))
        means = fit.eta(rows) + errors.offsets
        return mixed_log_proba(link_of(fit), means, variances, errors.weights, self.predictive)

    def log_proba_of_moments(self, fit: RegressionFit, means: Matrix, covariances: Array) -> Matrix:
        return averaged_log_proba(link_of(fit), means[:, 0], covariances[:, 0, 0], self.predictive)

    def interval_of_piece(
        self, fit: RegressionFit, rows: Block, level: float, shifts: Vector
    ) -> Array:
        errors = fit.require_posteriors()[0].of_rows(rows, fit.centre)
        ends = np.column_stack(errors.interval(level, fit.linear_predictor(rows, 0)))
        logs = log_proba_at(link_of(fit), ends.ravel()) + shifts
        proba = np.exp(logs - np.logaddexp(logs[:, :1], logs[:, 1:])).reshape(len(rows), 2, 2)
        return np.stack([proba[:, ::-1, 0], proba[:, :, 1]], axis=1)

    def coefficient_errors(self, fit: RegressionFit, errors: Mixture) -> Mixture:
        is_fixed = np.asarray(~(errors.squares.any(axis=1) | errors.offsets.any(axis=1)))
        squares = np.where(is_fixed[:, None], np.nan, errors.squares)
        squares[self.undetermined] = np.nan
        return replace(errors, squares=squares)
