"""A classifier for class densities that are known."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from scipy import stats
from sklearn.base import BaseEstimator, ClassifierMixin

from linbayes.common import checks
from linbayes.common.arrays import Array, Matrix, Vector, finite_array, log_softmax
from linbayes.core.decision.loss import (
    ClassPriors,
    Loss,
    as_loss,
    class_priors,
    cost_table,
    log_of,
    zero_one,
)
from linbayes.core.inference import known_densities
from linbayes.core.inference.boundary import Boundary, pair_and_stakes
from linbayes.core.inference.user_distributions import (
    UserDensity,
    UserDistribution,
    distribution_of,
    log_density_of,
)
from linbayes.errors import InputError, quoted
from linbayes.estimators import inputs
from linbayes.estimators.base import log_odds
from linbayes.estimators.gaussian import GaussianClassifier
from linbayes.estimators.inputs import Input

_MULTIVARIATE_NORMAL = type(stats.multivariate_normal())


def _draw_width(density: UserDensity) -> int:
    """Count the columns of a draw. A density that can't be drawn from is taken to have one."""
    if hasattr(density, "ppf") or not hasattr(density, "rvs"):
        return 1
    return int(np.size(density.rvs(size=2, random_state=np.random.default_rng(0)))) // 2


class DensityClassifier(ClassifierMixin, BaseEstimator):
    """Bayes's rule for class densities that are already known. It needs no fitting.

    Parameters
    ----------
    densities : mapping by class, or sequence
        Each has `logpdf`, `logpmf` or `pdf`, as frozen SciPy distributions do, or is a function
        that returns the density.
    priors : sequence, mapping by class, or None
        Equal by default.

    Examples
    --------
    >>> from scipy import stats
    >>> model = DensityClassifier({"salmon": stats.norm(4, 1), "bass": stats.norm(7, 1.5)})
    >>> model.predict([[3.0], [8.0]]).tolist()
    ['salmon', 'bass']
    >>> model.boundary("salmon", "bass").roots.round(3), round(model.bayes_error(), 4)
    (array([-2.197,  5.397]), 0.1119)
    """

    def __init__(
        self,
        densities: Mapping[Any, UserDensity] | Sequence[UserDensity],
        priors: ClassPriors | None = None,
    ) -> None:
        self.densities = densities
        self.priors = priors

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def _by_class(self) -> dict[Any, UserDensity]:
        """Return the densities by class, sorted as scikit-learn's metrics assume."""
        if isinstance(self.densities, Mapping):
            by_class = dict(self.densities)
        else:
            by_class = dict(enumerate(self.densities))
        if len(by_class) < 2:
            raise InputError("A classifier needs a density for each of at least two classes.")
        return dict(sorted(by_class.items()))

    @property
    def classes_(self) -> inputs.Labels:
        """The classes, in sorted order."""
        return np.array(list(self._by_class()))

    @property
    def priors_(self) -> Vector:
        """The prior probability of each of `classes_`."""
        classes = list(self._by_class())
        if self.priors is None:
            return np.full(len(classes), 1 / len(classes))
        priors = self.priors
        if isinstance(self.densities, Mapping) and not hasattr(priors, "items"):
            # A sequence of priors follows the mapping's order, and not the sorted one.
            as_given = list(self.densities)
            priors = dict(zip(as_given, class_priors(priors, as_given), strict=True))
        return class_priors(priors, classes)

    def fit(self, X: Input = None, y: Input = None, sample_weight: Input = None) -> Self:
        """Check the densities and priors. Nothing is learned."""
        self.priors_  # noqa: B018
        return self

    def log_density(self, X: Input) -> Matrix:
        """Return each class's log density at each row, with shape (n, classes)."""
        x = finite_array("X", X)
        x = x[:, 0] if x.ndim == 2 and x.shape[1] == 1 else np.atleast_1d(x)
        columns = []
        for label, density in self._by_class().items():
            values = np.ravel(log_density_of(label, density)(x))
            if len(values) != len(x) or np.isnan(values).any():
                raise InputError(f"The density of class {quoted(label)} must give one value a row.")
            columns.append(values)
        return np.column_stack(columns)

    def predict_log_proba(self, X: Input) -> Matrix:
        """Return the log probabilities, with one column for each of `classes_`."""
        joint = self.log_density(X) + log_of(self.priors_)
        if (lost := np.flatnonzero(~np.isfinite(joint.max(axis=1)))).size:
            raise InputError(
                f"At row index {lost[0]} every class has zero density, or one has infinite density."
            )
        return log_softmax(joint)

    def predict_proba(self, X: Input) -> Matrix:
        """Return the probabilities, with one column for each of `classes_`."""
        return np.exp(self.predict_log_proba(X))

    def decision_function(self, X: Input) -> Array:
        """Return the log odds of `predict_proba` or, with more than two classes, its logarithm."""
        return log_odds(self.predict_log_proba(X))

    def predict(self, X: Input) -> inputs.Labels:
        """Return each row's most probable class."""
        return np.asarray(self.classes_[self.predict_log_proba(X).argmax(axis=1)])

    def _distributions(self) -> list[UserDistribution]:
        return [distribution_of(label, density) for label, density in self._by_class().items()]

    def _n_columns(self) -> int:
        """Return the number of columns, on which the densities must agree."""
        widths = {_draw_width(density) for density in self._by_class().values()}
        if len(widths) > 1:
            raise InputError(
                "The densities must have the same number of columns and, if there are several, "
                "each must have rvs, as SciPy's distributions do."
            )
        return widths.pop()

    def boundary(
        self, a: Hashable = None, b: Hashable = None, loss: Loss | None = None
    ) -> Boundary:
        """Find where classes `a` and `b` are equally probable, or where a loss changes the action.

        It is for one column. Where the classes tie along a stretch, or neither has mass there, as
        between two counts, the root is the middle of that stretch.
        """
        classes = self.classes_.tolist()
        first, second, stakes = pair_and_stakes(classes, (a, b), loss)
        if (n_columns := self._n_columns()) > 1:
            raise InputError(
                f"A boundary between densities is for one column, and these have {n_columns}. "
                "Draw it with plot.regions, or use GaussianClassifier.from_params."
            )
        pair, densities = (classes[first], classes[second]), self._by_class()
        distributions = [distribution_of(label, densities[label]) for label in pair]
        stakes = (self.priors_ * stakes)[[first, second]]
        return known_densities.boundary_on_a_line(pair, distributions, stakes)

    def bayes_error(self, *, tol: float = 1e-4) -> float:
        """Give the least possible error rate. For one column, `tol` plays no part."""
        return self.bayes_risk(zero_one(self.classes_.tolist()), tol=tol)

    def bayes_risk(self, loss: Loss, *, tol: float = 1e-4) -> float:
        """Give the least possible mean loss.

        For one column it comes from the cdfs. For more it is sampled, to within `tol` times the
        range of the costs.
        """
        tol, densities = checks.number("tol", tol, strict=True), list(self._by_class().values())
        table = cost_table(as_loss(loss), self.classes_)
        if (n_columns := self._n_columns()) == 1:
            return known_densities.risk_on_a_line(self._distributions(), self.priors_, table)
        if all(isinstance(density, _MULTIVARIATE_NORMAL) for density in densities):
            means = [density.mean for density in densities]
            covariances = [density.cov for density in densities]
            normal = GaussianClassifier.from_params(means, covariances, self.priors_, self.classes_)
            return normal.bayes_risk(loss, tol=tol)
        return known_densities.risk_by_sampling(
            densities, self.predict_proba, self.priors_, table, n_columns, tol
        )
