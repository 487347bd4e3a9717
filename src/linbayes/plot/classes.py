"""Where a classifier takes each action: regions in a plane, and thresholds on a line."""

from __future__ import annotations

import textwrap
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from linbayes.core.common.labels import label_of
from linbayes.core.decision.loss import Loss, as_loss, cost_table, log_of, zero_one
from linbayes.core.fits.densities import GaussianFit
from linbayes.core.inference.laws import is_discrete
from linbayes.core.linalg.arrays import Indices, Matrix, Vector, finite_array, log_sum_exp
from linbayes.core.summaries.blocks import Block
from linbayes.errors import InputError, listing, quoted
from linbayes.model.fitted import Fitted, state_of
from linbayes.model.predicting.request import LossLike, Request
from linbayes.plot import frame, rows
from linbayes.plot.style import GREY, axes, colour, finish, label, line_style, marker

_GRID = 250
_ELLIPSE_RADIUS = float(np.sqrt(-2 * np.log(0.05)))  # holds 95% of a Gaussian in the plane


@dataclass(frozen=True)
class _View:
    """A classifier seen along one or two columns."""

    names: list[str]
    classes: list[str]
    loss: Loss | None
    log_proba: Callable[[Matrix], Matrix]
    points: Matrix
    labels: Indices
    gaussian: GaussianFit | None  # only if these are all of its columns
    note: str = ""
    straight: bool = False  # whether its boundaries are known to be lines

    def limits(self, margin: float) -> Matrix:
        corners = [self.points]
        if self.gaussian is not None:
            corners += [
                self.gaussian.means + sign * margin * self.gaussian.sds() for sign in (-1, 1)
            ]
        known = np.vstack(corners)
        if not len(known):
            raise InputError("This plot needs data, to know what range to draw.")
        return np.array([known.min(axis=0), known.max(axis=0)])

    def spreads(self) -> Vector:
        """Give each column's sd: within the classes if they are Gaussian, or else in the rows."""
        if self.gaussian is not None:
            return np.asarray(np.exp(np.log(self.gaussian.sds()).mean(axis=0)))
        return np.asarray(self.points.std(axis=0))

    def actions(self, at: Matrix) -> Indices:
        return self.log_regrets(at, self.loss).argmin(axis=1)

    def log_regrets(self, at: Matrix, loss: Loss | None) -> Matrix:
        """By action, the log of the risk beyond the unavoidable, which stays exact in the tails."""
        table = cost_table(loss or zero_one(self.classes), self.classes)
        log_costs = log_of(table - table.min(axis=1, keepdims=True))
        return np.maximum(log_sum_exp(self.log_proba(at)[:, :, None] + log_costs, axis=1), -1e300)


def _points_and_labels(data: Any, names: list[str], classes: list[str]) -> tuple[Matrix, Indices]:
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
    shown = np.random.default_rng(0).permutation(len(points))[: rows.MOST_POINTS]
    points = points.reshape(-1, len(names))[shown]
    if y is None:
        return points, np.full(len(points), -1)
    labels = list(map(label_of, np.asarray(y)[shown]))
    if unknown := sorted(set(labels) - set(classes)):
        raise InputError(f"The classifier has no class {quoted(unknown[0])}. Give data as (X, y).")
    return points, np.array(list(map(classes.index, labels)))


def _peer_log_proba(model: Any, points: Matrix) -> Matrix:
    """Ask another library's classifier, by the names that it was fitted with if it has any."""
    if (names := getattr(model, "feature_names_in_", None)) is None:
        return model.predict_log_proba(points)
    return model.predict_log_proba(pl.DataFrame(points, list(names), orient="row"))


def _view(model: Any, data: Any, named: list[str | None], loss: Any) -> _View:
    size = len(named)
    points, labels = np.zeros((0, size)), np.zeros(0, np.intp)
    if isinstance(model, Fitted):
        return _view_of_model(model, data, named, loss)
    if not hasattr(model, "predict_log_proba") or getattr(model, "n_features_in_", size) != size:
        raise InputError(
            f"This plot needs a model from linbayes.fit, or a classifier of {size} columns."
        )
    classes = list(map(label_of, model.classes_))
    known = list(
        getattr(model, "feature_names_in_", [f"x{at}" for at in range(size)] if size > 1 else ["x"])
    )
    if data is not None:
        points, labels = _points_and_labels(data, known, classes)
    fit = getattr(model, "_fit", None)
    return _View(
        [name or own for name, own in zip(named, known, strict=True)],
        classes,
        None if loss is None else as_loss(loss),
        (lambda at: fit.predict(Block.of(at))) if fit else partial(_peer_log_proba, model),
        points,
        labels,
        fit and fit.densities,
        straight=fit is not None and fit.densities is None,
    )


def _view_of_model(model: Fitted, data: Any, named: list[str | None], loss: Any) -> _View:
    state, design = state_of(model), state_of(model).design
    if not design.classes:
        raise InputError("This plot is for classifiers.")
    request = Request.checked(state, loss=loss)
    plain = set(design.layout.names) == set(design.predictors) and len(design.predictors) == len(
        named
    )
    gaussian = state.fit.densities if plain else None
    if data is None:
        if gaussian is None:
            raise InputError("This plot needs data, to know what range to draw.")
        corners = np.vstack([gaussian.means, gaussian.means + gaussian.sds()])
        sample = dict(zip(design.layout.names, corners.T, strict=True))
    else:
        sample = rows.thinned(state, data)
    names = rows.choose_axes(state, sample, named)
    if gaussian is not None:
        gaussian = gaussian.of_columns(
            np.array([design.layout.names.index(name) for name in names])
        )

    def log_proba(at: Matrix) -> Matrix:
        runs = np.array_split(at, 1 + len(at) // min(design.block_rows, 10_000))
        varied = (dict(zip(names, run.T, strict=True)) for run in runs)
        return np.vstack([request.log_proba(rows.design_at(design, sample, run)) for run in varied])

    points = np.column_stack([sample[name] for name in names])[: 0 if data is None else None]
    labels = np.zeros(0, np.intp) if data is None else design.response(rows.as_chunk(sample))
    return _View(
        names,
        list(design.classes),
        request.loss,
        log_proba,
        points,
        labels,
        gaussian,
        rows.held_note(design, sample, names),
        straight=state.fit.densities is None and set(design.layout.names) <= set(design.predictors),
    )


def regions(
    model: Any,
    data: Any = None,
    x: str | None = None,
    y: str | None = None,
    *,
    loss: LossLike | None = None,
    equal: bool | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The action taken at each point of a plane, its boundaries, and the data.

    It takes a model, or a classifier of two columns. A Gaussian classifier of two columns needs
    no data, and shows the ellipse that holds 95% of each class. The view widens to show a closed
    boundary whole, unless that is many times the size of the classes.

    With `equal`, a unit is as long on one axis as on the other, so circles are round. By default
    that is so where the columns seem to share units: their spreads are within a factor of 3.

    Examples
    --------
    >>> import linbayes as lb
    >>> model = lb.GaussianClassifier.from_params([[0, 0], [2, 1]], [[1, 0], [0, 1]])
    >>> regions(model).get_xlabel()
    'x0'
    """
    view, ax = _view(model, data, [x, y], loss), axes(ax, 4.8)
    # Averaging the probabilities of many classes over a posterior is slow.
    slow = len(view.classes) > 2 and isinstance(model, Fitted) and state_of(model).bayesian
    steps = _GRID // 4 if slow else _GRID
    low, high = limits = view.limits(3.5)
    if not (slow or view.straight):
        farthest = 4 if len(view.points) else 12  # or the classes would shrink to a speck
        low, high = frame.around_closed_regions(
            view.actions, limits, farthest, anywhere=view.gaussian is not None
        )
    if frame.share_units(view.spreads()) if equal is None else equal:
        low, high = frame.nearly_square(low, high)
        ax.set_aspect("equal")
    across, up = np.meshgrid(*np.linspace(low, high, steps).T)
    regrets = view.log_regrets(np.column_stack([across.ravel(), up.ravel()]), view.loss)
    actions = view.classes if view.loss is None else list(map(label_of, view.loss.actions))
    shaded = []
    for at in np.unique(regrets.argmin(axis=1)):
        # The lead over the best other action is smooth, so its zero contour is the boundary itself.
        lead = np.delete(regrets, at, axis=1).min(axis=1, initial=1e300) - regrets[:, at]
        lead = lead.reshape(across.shape).clip(-1e6, 1e6)
        shade = colour(
            view.classes.index(actions[at]) if actions[at] in view.classes else _shade(view, at)
        )
        ax.contourf(across, up, lead, [0, 2e6], colors=[shade], alpha=0.16)
        if lead.min() < 0 < lead.max():
            ax.contour(across, up, lead, [0], colors="#222222", linewidths=1.2)
        if view.loss is not None:
            shaded.append(
                Patch(
                    color=shade, alpha=0.3, linewidth=0, label=f"Action: {label(actions[at], 16)}"
                )
            )
    handles: list[Any] = []
    if (unlabelled := view.labels < 0).any():
        ax.plot(*view.points[unlabelled].T, ".", color=GREY, markersize=4)
    for at, name in enumerate(view.classes):
        size = 2.5 if len(view.points) > 500 else 4
        handles += ax.plot(
            *view.points[view.labels == at].T,
            marker(at),
            color=colour(at),
            markersize=size,
            markeredgewidth=0,
            alpha=0.85,
            label=label(name, 22),
        )
        if view.gaussian is not None:
            angles = np.linspace(0, 2 * np.pi, 200)
            circle = _ELLIPSE_RADIUS * np.column_stack([np.cos(angles), np.sin(angles)])
            ax.plot(
                *(view.gaussian.means[at] + circle @ view.gaussian.factor(at)).T,
                color=colour(at),
                linewidth=1.5,
            )
    for points in handles:
        points.set_clip_on(not len(points.get_xdata()))  # unclipped and empty, it upsets the layout
    return finish(
        ax, label(view.names[0], 50), label(view.names[1]), view.note, [*handles, *shaded]
    )


def _shade(view: _View, action: int) -> int:
    """An action takes the colour of the class that it suits, or else one of its own."""
    assert view.loss is not None
    suited = np.flatnonzero(cost_table(view.loss, view.classes).argmin(axis=1) == action)
    return int(suited[0]) if len(suited) else len(view.classes) + max(int(action) - 1, 0)


def densities(
    model: Any,
    *,
    loss: LossLike | None = None,
    limits: tuple[float, float] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Each class's density times its prior, with the least-error and least-risk thresholds.

    It takes a Gaussian classifier or model of one column, or a `DensityClassifier`.

    Examples
    --------
    >>> import linbayes as lb
    >>> ax = densities(lb.GaussianClassifier.from_params([0, 1], 0.5))
    >>> ax.get_legend().get_texts()[-1].get_text()
    'Least error: 0.5'
    """
    view, ax, discrete = _view(model, None, [None], loss), axes(ax), False
    if view.gaussian is not None:
        fit = view.gaussian
        low, high = limits or view.limits(4)[:, 0]
        grid = np.linspace(low, high, 600)
        weighted = np.exp(fit.class_log_densities(grid[:, None])) * fit.class_priors
    elif hasattr(model, "log_density"):
        low, high = limits or _central_range(model._by_class().values())
        grid = np.linspace(low, high, 600)
        if discrete := all(map(is_discrete, model._by_class().values())):
            values = np.unique(np.concatenate([law.points for law in model._laws()]))
            grid = values[(low <= values) & (values <= high)]
        weighted = np.exp(model.log_density(grid)) * model.priors_
    else:
        raise InputError("This plot needs class densities: a Gaussian or density classifier.")
    for at, name in enumerate(view.classes):
        if discrete:
            ax.plot(grid, weighted[:, at], marker(at), color=colour(at), label=label(name, 22))
            continue
        ax.plot(grid, weighted[:, at], label=label(name, 22), **line_style(at))
        ax.fill_between(grid, weighted[:, at], color=colour(at), alpha=0.12, linewidth=0)
    rules: list[tuple[str, Loss | None, str, str]] = [("Least error", None, GREY, ":")]
    if loss is not None:
        rules.append(("Least risk", view.loss, "#222222", "--"))
    for name, costs, shade, dashes in rules:
        cuts = _cuts(view, grid[weighted.any(axis=1)], costs, discrete=discrete)
        text = textwrap.fill(f"{name}: {', '.join(f'{cut:.4g}' for cut in cuts)}", 44)
        for number, cut in enumerate(cuts):
            ax.axvline(cut, color=shade, linestyle=dashes, label=None if number else text)
    ax.set_ylim(bottom=0)
    return finish(
        ax, label(view.names[0], 50), "Probability × prior" if discrete else "Density × prior"
    )


def _central_range(distributions: Any) -> tuple[float, float]:
    if not all(hasattr(distribution, "ppf") for distribution in distributions):
        raise InputError("These densities have no quantiles, so give the range to draw as limits.")
    ends = [distribution.ppf([0.001, 0.999]) for distribution in distributions]
    return float(np.min(ends)), float(np.max(ends))


def _cuts(view: _View, grid: Vector, loss: Loss | None, *, discrete: bool) -> Vector:
    """Where the action changes, by bisection between neighbouring points of the grid."""

    def action(at: Vector) -> Indices:
        return view.log_regrets(at[:, None], loss).argmin(axis=1)

    changes = np.flatnonzero(np.diff(action(grid)))
    low, high = grid[changes], grid[changes + 1]
    if discrete:
        return (low + high) / 2
    cuts = []
    for left, right in zip(low, high, strict=True):
        with suppress(InputError):  # a gap, where no class has mass, is cut in its middle
            for _ in range(40):
                middle = (left + right) / 2
                at_left, at_middle = action(np.array([left, middle]))
                left, right = (middle, right) if at_left == at_middle else (left, middle)
        cuts.append((left + right) / 2)
    return np.array(cuts)
