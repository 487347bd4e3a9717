"""The logistic estimators."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import Tags

from linbayes.common import checks
from linbayes.common.arrays import Array, Indices, Matrix, Vector
from linbayes.core.decision.loss import Loss
from linbayes.core.fits.classes import nominal
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.inference.boundary import Boundary, boundary_of
from linbayes.core.inference.check import CHECK_DRAWS, PosteriorCheck
from linbayes.core.methods import registry
from linbayes.core.methods.method import checkable
from linbayes.core.priors.stated import Prior
from linbayes.display.results import plain
from linbayes.estimators import inputs, routing
from linbayes.estimators.base import Classifier
from linbayes.estimators.inputs import Input


class LogisticClassifier(Classifier[RegressionFit]):
    """A logistic regression of two or more unordered classes, with or without a prior."""

    link: str

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.classifier_tags.multi_class = self.link == "logit"
        return tags

    def _raw_coefficients(self) -> Matrix:
        """Return the rows of `coef_`, each with its intercept first."""
        return nominal(self._fitted).raw(self._fitted, self._layout, baseline=False)

    @property
    def coef_(self) -> Matrix:
        """The slopes: one row for two classes (the second is the event), or one for each class."""
        return self._raw_coefficients()[:, 1:]

    @property
    def intercept_(self) -> Vector:
        """The intercept that goes with each row of `coef_`."""
        return self._raw_coefficients()[:, 0]

    @property
    def covariance_(self) -> Matrix:
        """The covariance of the coefficients: each row of `coef_` in turn, intercept first."""
        fit = self._fitted
        if fit.no_intervals:
            raise AttributeError(fit.no_intervals)
        roots_by_class = nominal(fit).raw_root(fit, self._layout, baseline=False)
        root = np.concatenate(roots_by_class[:, self._layout.reported])
        covariance: Matrix = root @ root.T
        return covariance

    @property
    def converged_(self) -> bool:
        """Whether the solver converged."""
        return bool(self._fitted.classes.converged)

    @property
    def n_iter_(self) -> Indices:
        """The number of iterations, in an array of one as in scikit-learn."""
        return np.array([max(self._fitted.responses[0].stats["n_iter"], 1)], dtype=int)

    @property
    def history_(self) -> dict[str, Vector]:
        """The objective and the unit-free Newton decrement (which is held to `tol`), by step."""
        history = self._fitted.classes.history
        return {"objective": np.array(history.objective), "decrement": np.array(history.decrement)}

    def boundary(
        self, a: Hashable = None, b: Hashable = None, loss: Loss | None = None
    ) -> Boundary:
        """Find where classes `a` and `b` are equally probable, or a loss changes the action."""
        return boundary_of(self._fitted, self._layout, self.classes_.tolist(), (a, b), loss)

    def predict_proba_interval(self, X: Input, level: float = 0.95) -> Array:
        """Return an interval for each class probability, with shape (n, classes, 2)."""
        fit = self._fitted
        return inputs.predict_rows(self, X, lambda x: fit.proba_interval(x, level))


class LogisticRegression(LogisticClassifier):
    """Binary or multinomial logistic regression, with standard errors.

    Parameters
    ----------
    C : float or "cv"
        The inverse of the penalty, as in scikit-learn. ``math.inf`` is maximum likelihood, and
        then separated classes raise `SeparationError`. "cv" chooses it by cross-validated log
        loss; read the choice in `C_`.
    l1_ratio : float
        0 is an L2 penalty, 1 is L1, and between them is the elastic net.
    solver : {"auto", "newton", "gd"}
        All reach the same optimum.
    tol : float
        For the Newton decrement relative to the objective, which has no units.
    max_iter : int or None
        By default 200 for Newton steps, and 10,000 for gradient steps.
    fit_intercept : bool
    cv : int or splitter
        For ``C="cv"``: the number of folds, to which each class is dealt in turn; or a splitter
        such as `StratifiedKFold`.
    link : {"logit", "probit", "cloglog", "log", "identity"}
        The link of the event's probability. More than two classes need the logit.

    Examples
    --------
    >>> model = LogisticRegression().fit([[0], [1], [2], [3]], ["no", "no", "yes", "yes"])
    >>> model.predict_proba([[3]]).round(2)
    array([[0.19, 0.81]])
    """

    _model = "logistic"

    def __init__(
        self,
        *,
        C: float | str = 1.0,
        l1_ratio: float = 0.0,
        solver: str = "auto",
        tol: float = 1e-9,
        max_iter: int | None = None,
        fit_intercept: bool = True,
        cv: routing.Folds = 5,
        link: str = "logit",
    ) -> None:
        self.C = C
        self.l1_ratio = l1_ratio
        self.solver = solver
        self.tol = tol
        self.max_iter = max_iter
        self.fit_intercept = fit_intercept
        self.cv = cv
        self.link = link

    def _overridden_options(self) -> dict[str, object]:
        # A splitter's folds reach the method through `fit`, and not as an option.
        deals_folds = self.C == "cv" and not routing.has_splits(self.cv)
        return {"cv": self.cv if deals_folds else None, "standardize": False}

    def fit(self, X: Input, y: Input, sample_weight: Input = None, **params: Any) -> Self:
        """Fit to the rows. Weights are counts. `params`, such as `groups`, go to a splitter."""
        self._start_over()
        source = self._source(X, y, sample_weight, None, reset=True)
        fold_of = routing.fold_numbers(self, X, y, sample_weight, params)
        if fold_of is None:
            return self._run(source, resume=False)
        return self._run(source, resume=False, fold_of=fold_of)

    @property
    def C_(self) -> float:
        """The inverse of the penalty that was used."""
        stats = self._fitted.responses[0].stats
        return float(stats["C"] if "C" in stats else registry.options_of(self._fitted_by)["C"])


class BayesianLogisticRegression(LogisticClassifier):
    """Binary or multinomial logistic regression with a Gaussian posterior.

    Parameters
    ----------
    prior : Prior, "weak", "shrink" or None
        "weak" is sd 2.5 on the slopes of standardised columns and 10 on the centred intercept.
        "shrink" learns one sd for the slopes. None is "weak" unless the rows are few.
    method : {"auto", "ep", "corrected", "laplace"}
        "auto" is expectation propagation for two classes and up to 10,000 rows, and otherwise
        the Laplace approximation with a corrected mean. Where more than two classes are nearly
        separated, the closest Gaussian takes the place of that.
    predictive : {"quadrature", "probit", "plugin"}
        How probabilities are averaged over the posterior.
    fit_intercept : bool
    link : {"logit", "probit", "cloglog", "log", "identity"}
        As in `LogisticRegression`. The default prior's sds are converted to the link's units.

    Examples
    --------
    >>> model = BayesianLogisticRegression().fit([[0], [1], [2], [3]], [0, 0, 1, 1])
    >>> model.predict_proba([[3]]).round(2)
    array([[0.1, 0.9]])
    """

    _model = "bayes-logistic"

    def __init__(
        self,
        *,
        prior: Prior | str | None = None,
        method: str = "auto",
        predictive: str = "quadrature",
        fit_intercept: bool = True,
        link: str = "logit",
    ) -> None:
        self.prior = prior
        self.method = method
        self.predictive = predictive
        self.fit_intercept = fit_intercept
        self.link = link

    @property
    def log_evidence_(self) -> float | None:
        """The log marginal likelihood of the rows, or None where it is undefined."""
        evidence: float | None = plain(self._fitted.responses[0].stats["log_evidence"])
        return evidence

    def partial_fit(
        self, X: Input, y: Input, classes: ArrayLike | None = None, sample_weight: Input = None
    ) -> Self:
        """Take the posterior as the prior for these rows.

        Where that would be far from one fit to all the rows, as after a batch of one class, it
        refits if the earlier rows were few enough to keep, and otherwise refuses.
        """
        return self._partial_fit(X, y, classes, sample_weight)

    def sample(self, n: int, seed: int | None = None) -> Array:
        """Draw the coefficients, intercept first: shape (n, terms), or (n, classes, terms)."""
        n, rng = checks.whole_number("n", n), np.random.default_rng(seed)
        draws = nominal(self._fitted).draws(self._fitted, self._layout, n, rng, baseline=False)
        return draws[:, 0] if len(self.classes_) == 2 else draws

    def check(
        self,
        X: Input,
        y: Input,
        sample_weight: Input = None,
        *,
        draws: int = CHECK_DRAWS,
        seed: int | None = 0,
    ) -> PosteriorCheck:
        """Test the approximation by importance sampling, given the rows it was fitted on."""
        fit = self._fitted
        source = self._source(X, y, sample_weight, self.classes_, reset=False)
        return checkable(self._fitted_by).check(fit, source, draws, seed)
