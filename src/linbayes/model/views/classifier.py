"""A classifier seen along one or two columns, whether it is a model or an estimator."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import polars as pl

from linbayes.common.arrays import Indices, Matrix, Vector, finite_array, log_sum_exp
from linbayes.common.labels import label_of
from linbayes.core.decision.loss import Loss, as_loss, cost_table, log_of, zero_one
from linbayes.core.fits.densities import GaussianFit
from linbayes.core.summaries.blocks import Block
from linbayes.errors import InputError, listing, quoted
from linbayes.io.interop import Data
from linbayes.io.options import Reading
from linbayes.model.fitted import Fitted, state_of
from linbayes.model.predicting.request import LossLike, Request
from linbayes.model.state import State
from linbayes.model.views.axis import choose_axes
from linbayes.model.views.sample import MOST_POINTS, as_chunk, thinned
from linbayes.model.views.typical import TypicalRows

Estimator: TypeAlias = Any
"""A fitted classifier in scikit-learn's manner, ours or another library's."""

_MOST_ROWS_AT_ONCE = 10_000
_NEEDS_DATA = "This plot needs data, to know what range to draw."


@dataclass(frozen=True, kw_only=True)
class ClassifierSlice:
    """A classifier as a function of the columns that are drawn, with any others held."""

    names: list[str]
    classes: list[str]
    loss: Loss | None
    log_proba: Callable[[Matrix], Matrix]  # from (points, columns) to (points, classes)
    points: Matrix
    point_classes: Indices  # -1 where the class is unknown
    gaussian: GaussianFit | None  # only if these are all of its columns
    has_straight_boundaries: bool  # False where that isn't known
    is_slow: bool = False
    note: str = ""

    def limits(self, n_sds: float) -> Matrix:
        """Return the corners around the points, and `n_sds` around each Gaussian class's mean."""
        corners = [self.points]
        if (gaussian := self.gaussian) is not None:
            corners += [gaussian.means + sign * n_sds * gaussian.sds() for sign in (-1, 1)]
        known = np.vstack(corners)
        if not len(known):
            raise InputError(_NEEDS_DATA)
        return np.array([known.min(axis=0), known.max(axis=0)])

    def sds(self) -> Vector:
        """Give each column's sd: within the classes if they are Gaussian, or else in the rows."""
        if self.gaussian is not None:
            return np.asarray(np.exp(np.log(self.gaussian.sds()).mean(axis=0)))
        return np.asarray(self.points.std(axis=0))

    def actions(self, points: Matrix) -> Indices:
        """Return the action of least risk at each point."""
        return self.log_regrets(points).argmin(axis=1)

    def log_regrets(self, points: Matrix) -> Matrix:
        """Return the log of each action's risk beyond the unavoidable, exact in the tails too."""
        costs = cost_table(self.loss or zero_one(self.classes), self.classes)
        log_costs = log_of(costs - costs.min(axis=1, keepdims=True))
        log_regrets = log_sum_exp(self.log_proba(points)[:, :, None] + log_costs, axis=1)
        return np.maximum(log_regrets, -1e300)


def classifier_slice(
    model: Fitted | Estimator,
    data: Data,
    named: list[str | None],
    loss: LossLike | None,
    reading: Reading | None = None,
) -> ClassifierSlice:
    """Return the classifier along as many columns as `named` has. A None there is chosen."""
    if isinstance(model, Fitted):
        return _slice_of_model(state_of(model), data, named, loss, reading)
    return _slice_of_estimator(model, data, named, loss)


def _slice_of_model(
    state: State,
    data: Data,
    named: list[str | None],
    loss: LossLike | None,
    reading: Reading | None,
) -> ClassifierSlice:
    """Return a fitted model's classifier in the named columns, with the others typical."""
    design, densities = state.design, state.fit.densities
    if not design.classes:
        raise InputError("This plot is for classifiers.")
    request = Request.checked(state, loss=loss, reading=reading)
    terms, predictors = design.layout.names, set(design.predictors)
    gaussian = densities if set(terms) == predictors and len(predictors) == len(named) else None
    if data is not None:
        sample = thinned(state, data)
    elif gaussian is not None:
        corners = np.vstack([gaussian.means, gaussian.means + gaussian.sds()])
        sample = dict(zip(terms, corners.T, strict=True))
    else:
        raise InputError(_NEEDS_DATA)
    names = choose_axes(state, sample, named)
    if gaussian is not None:
        gaussian = gaussian.of_columns(np.array([terms.index(name) for name in names]))
    typical = TypicalRows(design, sample)

    def log_proba(points: Matrix) -> Matrix:
        runs = np.array_split(points, 1 + len(points) // min(design.block_rows, _MOST_ROWS_AT_ONCE))
        varied = (dict(zip(names, run.T, strict=True)) for run in runs)
        return np.vstack([request.log_proba(typical.in_average_group(run)) for run in varied])

    points, point_classes = np.zeros((0, len(names))), np.zeros(0, np.intp)
    if data is not None:
        points = np.column_stack([sample[name] for name in names])
        point_classes = design.response(as_chunk(sample))
    return ClassifierSlice(
        names=names,
        classes=list(design.classes),
        loss=request.loss,
        log_proba=log_proba,
        points=points,
        point_classes=point_classes,
        gaussian=gaussian,
        has_straight_boundaries=densities is None and set(terms) <= predictors,
        is_slow=len(design.classes) > 2 and state.bayesian,  # it averages over a posterior
        note=typical.note(names),
    )


def _slice_of_estimator(
    estimator: Estimator, data: Data, named: list[str | None], loss: LossLike | None
) -> ClassifierSlice:
    """Return the classifier of a scikit-learn estimator, whose only columns are those named."""
    n_columns = len(named)
    if (
        not hasattr(estimator, "predict_log_proba")
        or getattr(estimator, "n_features_in_", n_columns) != n_columns
    ):
        raise InputError(
            f"This plot needs a model from linbayes.fit, or a classifier of {n_columns} columns."
        )
    classes = list(map(label_of, estimator.classes_))
    fitted_names = getattr(estimator, "feature_names_in_", None)
    if fitted_names is not None:
        columns = list(fitted_names)
    else:
        columns = [f"x{index}" for index in range(n_columns)] if n_columns > 1 else ["x"]
    points, point_classes = np.zeros((0, n_columns)), np.zeros(0, np.intp)
    if data is not None:
        points, point_classes = _points_and_classes(data, columns, classes)
    fit = getattr(estimator, "_fit", None)  # which only our own estimators have

    def log_proba(points: Matrix) -> Matrix:
        if fit is not None:
            return fit.predict(Block.of(points))
        if fitted_names is None:
            return estimator.predict_log_proba(points)
        return estimator.predict_log_proba(pl.DataFrame(points, columns, orient="row"))

    return ClassifierSlice(
        names=[name or column for name, column in zip(named, columns, strict=True)],
        classes=classes,
        loss=None if loss is None else as_loss(loss),
        log_proba=log_proba,
        points=points,
        point_classes=point_classes,
        gaussian=None if fit is None else fit.densities,
        has_straight_boundaries=fit is not None and fit.densities is None,
    )


def _points_and_classes(data: Any, names: list[str], classes: list[str]) -> tuple[Matrix, Indices]:
    """Read (X, y), or a frame of an estimator's columns and at most one more, of the classes."""
    x, y = data if isinstance(data, tuple | list) and len(data) == 2 else (data, None)
    if set(names) <= set(getattr(x, "columns", ())):
        others = [name for name in x.columns if name not in names]
        if y is None and len(others) == 1:
            y = x[others[0]]
        x = x[names]
    points = finite_array("X", x)
    if points.size != len(points) * len(names):
        raise InputError(f"With an estimator, data is (X, y), where X has {listing(names)}.")
    shown = np.random.default_rng(0).permutation(len(points))[:MOST_POINTS]
    points = points.reshape(-1, len(names))[shown]
    if y is None:
        return points, np.full(len(points), -1)
    labels = list(map(label_of, np.asarray(y)[shown]))
    if unknown := sorted(set(labels) - set(classes)):
        raise InputError(f"The classifier has no class {quoted(unknown[0])}. Give data as (X, y).")
    return points, np.array(list(map(classes.index, labels)))
