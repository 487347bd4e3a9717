"""The class densities along one column, and the thresholds at which the action changes."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from linbayes.common.arrays import Matrix, Vector
from linbayes.core.inference.user_distributions import is_discrete
from linbayes.errors import InputError
from linbayes.model.fitted import Fitted
from linbayes.model.predicting.request import LossLike
from linbayes.model.views.classifier import ClassifierSlice, Estimator, classifier_slice

_STEPS = 600
_BISECTIONS = 40  # which leave 1e-12 of a step


@dataclass(frozen=True, kw_only=True)
class ClassDensities:
    """Each class's density, or probability if `discrete`, times its prior."""

    column: str
    classes: list[str]
    grid: Vector
    heights: Matrix  # (grid, classes)
    discrete: bool
    least_error: Vector  # the thresholds of the most probable class
    least_risk: Vector  # those of the loss; empty without one


def class_densities(
    model: Fitted | Estimator, loss: LossLike | None, limits: tuple[float, float] | None
) -> ClassDensities:
    """Return the class densities of a one-column Gaussian classifier or `DensityClassifier`."""
    classifier = classifier_slice(model, None, [None], loss)
    if (gaussian := classifier.gaussian) is not None:
        low, high = limits or classifier.limits(n_sds=4)[:, 0]
        grid = np.linspace(low, high, _STEPS)
        heights = np.exp(gaussian.class_log_densities(grid[:, None])) * gaussian.class_priors
        discrete = False
    elif hasattr(model, "log_density"):
        grid, heights, discrete = _of_stated_densities(model, limits)
    else:
        raise InputError("This plot needs class densities: a Gaussian or density classifier.")
    support = grid[heights.any(axis=1)]
    least_error = _thresholds(replace(classifier, loss=None), support, discrete=discrete)
    least_risk = np.zeros(0)
    if loss is not None:
        least_risk = _thresholds(classifier, support, discrete=discrete)
    return ClassDensities(
        column=classifier.names[0],
        classes=classifier.classes,
        grid=grid,
        heights=heights,
        discrete=discrete,
        least_error=least_error,
        least_risk=least_risk,
    )


def _of_stated_densities(
    estimator: Estimator, limits: tuple[float, float] | None
) -> tuple[Vector, Matrix, bool]:
    """Return a `DensityClassifier`'s grid and heights, and whether it is discrete."""
    distributions = estimator._by_class().values()
    low, high = limits or _central_range(distributions)
    grid = np.linspace(low, high, _STEPS)
    discrete = all(map(is_discrete, distributions))
    if discrete:
        values = np.unique(np.concatenate([masses.points for masses in estimator._distributions()]))
        grid = values[(low <= values) & (values <= high)]
    return grid, np.exp(estimator.log_density(grid)) * estimator.priors_, discrete


def _central_range(distributions: Collection[Any]) -> tuple[float, float]:
    if not all(hasattr(distribution, "ppf") for distribution in distributions):
        raise InputError("These densities have no quantiles, so give the range to draw as limits.")
    ends = [distribution.ppf([0.001, 0.999]) for distribution in distributions]
    return float(np.min(ends)), float(np.max(ends))


def _thresholds(classifier: ClassifierSlice, grid: Vector, *, discrete: bool) -> Vector:
    """Find where the action changes, by bisection between neighbouring points of the grid."""
    changes = np.flatnonzero(np.diff(classifier.actions(grid[:, None])))
    lefts, rights = grid[changes], grid[changes + 1]
    if discrete:
        return (lefts + rights) / 2
    thresholds = []
    for left, right in zip(lefts, rights, strict=True):
        with suppress(InputError):  # a gap, where no class has mass, is cut in its middle
            for _ in range(_BISECTIONS):
                middle = (left + right) / 2
                left_action, middle_action = classifier.actions(np.array([[left], [middle]]))
                left, right = (middle, right) if left_action == middle_action else (left, middle)
        thresholds.append((left + right) / 2)
    return np.array(thresholds)
