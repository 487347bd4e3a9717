"""The Gaussian classifier."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin

from linbayes.common import checks
from linbayes.common.arrays import Array, Matrix, Vector
from linbayes.common.labels import label_of
from linbayes.core.decision.loss import ClassPriors, Loss, as_loss, class_priors, cost_table, log_of
from linbayes.core.fits.densities import GaussianFit
from linbayes.core.inference.boundary import Boundary, boundary_of
from linbayes.core.inference.risk import bayes_risk
from linbayes.core.methods.gaussian import from_parameters
from linbayes.core.summaries.layout import Layout
from linbayes.estimators import inputs
from linbayes.estimators.base import Classifier
from linbayes.estimators.inputs import Input


class GaussianClassifier(
    ClassNamePrefixFeaturesOutMixin, TransformerMixin, Classifier[GaussianFit]
):
    """A Gaussian density for each class: LDA, QDA and their simpler relatives.

    Parameters
    ----------
    covariance : {"auto", "full", "shared", "diagonal", "spherical"}
        "auto" chooses how far to pool and shrink the covariances, and a power on the densities, by
        the log loss of left-out rows. The others are the textbook's.
    priors : sequence, mapping by class, or None
        By default, the class frequencies.
    shrinkage : "if-singular", "auto" or float
        "if-singular" leaves it to the rows, free of units: a named covariance is then shrunk only
        if it is singular or nearly so, with a warning. A number and "auto" (Ledoit-Wolf) are as in
        scikit-learn. With 0, a singular covariance is an error.
    ddof : float
        0 gives maximum-likelihood covariances, and 1 unbiased ones.
    predictive : {"plugin", "student"}
        "student" allows for the error in the estimates, which matters in small classes. With
        ``covariance="auto"`` it chooses the weight of the tails too.

    Examples
    --------
    >>> model = GaussianClassifier.from_params([0, 1], [0.5, 0.5])
    >>> model.boundary(0, 1).roots, round(model.bayes_error(), 6)
    (array([0.5]), 0.23975)
    """

    _model = "gaussian"

    def __init__(
        self,
        *,
        covariance: str = "auto",
        priors: ClassPriors | None = None,
        shrinkage: float | str | None = "if-singular",
        ddof: float = 0,
        predictive: str = "plugin",
    ) -> None:
        self.covariance = covariance
        self.priors = priors
        self.shrinkage = shrinkage
        self.ddof = ddof
        self.predictive = predictive

    @classmethod
    def from_params(
        cls,
        means: ArrayLike,
        covariances: ArrayLike,
        priors: ClassPriors | None = None,
        classes: Iterable[Hashable] | None = None,
    ) -> Self:
        """Make a classifier from known means and covariances (one for each class, or one for all).

        Priors are equal by default, and classes are 0, 1, ...
        """
        fit = from_parameters(means, covariances, priors, classes)
        model = cls(covariance=fit.covariance, priors=fit.class_priors)
        model.classes_ = np.arange(len(fit.means)) if classes is None else np.array(list(classes))
        model.n_features_in_ = fit.means.shape[1]
        model._layout = Layout(
            inputs.column_names(model), True, tuple(map(label_of, model.classes_))
        )
        model._fit, model._fitted_by = fit, model._method()
        return model

    def partial_fit(
        self, X: Input, y: Input, classes: ArrayLike | None = None, sample_weight: Input = None
    ) -> Self:
        """Add rows. Means and named covariances are those of all the rows; "auto" chooses again."""
        return self._partial_fit(X, y, classes, sample_weight)

    @property
    def means_(self) -> Matrix:
        """The mean of each class, with shape (classes, p)."""
        return np.array(self._fitted.means)

    @property
    def covariances_(self) -> Array:
        """The covariance of each class, with shape (classes, p, p) whatever its structure."""
        factors = np.stack([self._fitted.factor(at) for at in range(len(self._fitted.means))])
        return np.asarray(factors.transpose(0, 2, 1) @ factors)

    @property
    def covariance_type_(self) -> str:
        """The name of the textbook structure that is nearest to the fitted covariances."""
        return str(self._fitted.nearest_kind)

    def _linear_scores(self) -> tuple[Matrix, Vector]:
        """Return `coef_` and `intercept_`, which exist only where the class scores are linear."""
        fit = self._fitted
        if not fit.shared or fit.student is not None:
            raise AttributeError('coef_ and intercept_ need Gaussians with covariance="shared".')
        centre, slopes, levels = fit.linear_scores
        coef = fit.power * slopes.T
        intercept = fit.power * levels - coef @ centre + fit.offsets + log_of(fit.class_priors)
        if len(coef) == 2:
            return np.diff(coef, axis=0), np.diff(intercept)
        return coef, intercept

    @property
    def coef_(self) -> Matrix:
        """The slopes of the log odds, or of each of more classes' scores, given one covariance."""
        return self._linear_scores()[0]

    @property
    def intercept_(self) -> Vector:
        """The intercepts that go with `coef_`."""
        return self._linear_scores()[1]

    @property
    def priors_(self) -> Vector:
        """The prior probability of each of `classes_`."""
        return np.array(self._fitted.class_priors)

    @property
    def _n_features_out(self) -> int:
        return int(min(len(self._fitted.means) - 1, self.n_features_in_))

    def _under(self, priors: ClassPriors | None) -> GaussianFit:
        """Return the fit with these class priors, or with its own if there are none."""
        if priors is None:
            return self._fitted
        return replace(self._fitted, class_priors=class_priors(priors, self.classes_))

    def predict_log_proba(self, X: Input, *, priors: ClassPriors | None = None) -> Array:
        """Return the log probability of each class, under the fitted class priors or these."""
        return inputs.predict_rows(self, X, self._under(priors).log_proba)

    def predict_proba(self, X: Input, *, priors: ClassPriors | None = None) -> Array:
        """Return the probability of each class, under the fitted class priors or these."""
        return inputs.predict_rows(self, X, self._under(priors).log_proba, np.exp)

    def predict(self, X: Input, *, priors: ClassPriors | None = None) -> inputs.Labels:
        """Return each row's most probable class, under the fitted class priors or these."""
        return inputs.predict_rows(self, X, self._under(priors).log_proba, self._most_probable)

    def mahalanobis(self, X: Input) -> Array:
        """Return the distance (not its square) from each row to each class mean: (n, classes)."""
        return inputs.predict_rows(self, X, self._fitted.squared_distances, np.sqrt)

    def transform(self, X: Input) -> Array:
        """Project the rows on Fisher's discriminants, with unit pooled variance within classes."""
        centre, scalings, _ = self._fitted.projection
        return inputs.predict_rows(self, X, lambda rows: (rows.x - centre) @ scalings)

    def sample(self, n: int, seed: int | None = None) -> tuple[Matrix, inputs.Labels]:
        """Draw `n` new rows from the model, and return them with their classes."""
        x, numbers = self._fitted.draws(checks.whole_number("n", n), np.random.default_rng(seed))
        return x, self.classes_[numbers]

    def boundary(self, a: Hashable, b: Hashable, loss: Loss | None = None) -> Boundary:
        """Find where classes `a` and `b` are equally probable, or a loss changes the action."""
        return boundary_of(self._fitted, self._layout, self.classes_.tolist(), (a, b), loss)

    def bayes_error(self, *, tol: float = 1e-4) -> float:
        """Return the least possible error rate, if rows came from these Gaussians.

        For two classes it is exact to 1e-6, whatever `tol` is. Real rows need cross-validation.
        """
        return bayes_risk(self._fitted, 1 - np.eye(len(self.classes_)), tol)

    def bayes_risk(self, loss: Loss, *, tol: float = 1e-4) -> float:
        """Return the least possible mean loss. `tol` is a share of the range of the costs."""
        return bayes_risk(self._fitted, cost_table(as_loss(loss), self.classes_), tol)
