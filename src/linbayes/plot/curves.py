"""Fitted curves, their residuals and their basis functions."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from linbayes.core.common.columns import resolve_name
from linbayes.core.linalg.arrays import dense
from linbayes.core.summaries.blocks import Block
from linbayes.errors import InputError
from linbayes.formula.terms.basis import Basis
from linbayes.model.model import Model, state_of
from linbayes.model.state import State
from linbayes.plot import rows
from linbayes.plot.style import (
    BLUE,
    GREY,
    ORANGE,
    axes,
    colour,
    date_axis,
    finish,
    label,
    line_style,
)
from linbayes.sources.frames import Data

_STEPS = 300


def _dots(ax: Axes, x: Any, y: Any, name: str | None = None, color: str = "#222222") -> None:
    size, alpha = (8, 0.35) if len(x) > 500 else (14, 0.7)
    ax.scatter(x, y, s=size, color=color, alpha=alpha, linewidths=0, label=name, zorder=3)


def _response(state: State, response: str | None) -> int:
    outcomes = state.design.layout.outcomes
    return (
        0 if response is None else outcomes.index(resolve_name(response, dict.fromkeys(outcomes)))
    )


def curve(
    model: Model,
    data: Data,
    x: str | None = None,
    *,
    level: float = 0.95,
    draws: int = 12,
    response: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The fit along one numeric column, with its bands, posterior draws and the data.

    Other predictors are held at their median or commonest value, and the data is adjusted to
    match. For a classifier, the curves are the class probabilities.

    Examples
    --------
    >>> import linbayes as lb
    >>> data = {"x": [1, 2, 3, 4, 5, 6], "y": [1.2, 3.9, 9.3, 15.8, 25.1, 36.2]}
    >>> curve(lb.fit("y ~ poly(x, 2)", data), data).get_xlabel()
    'x'
    """
    state = state_of(model)
    design, sample = state.design, rows.thinned(state, data)
    (name,) = rows.choose_axes(state, sample, [x])
    grid = np.linspace(sample[name].min(), sample[name].max(), _STEPS)
    along, ax = rows.design_at(design, sample, {name: grid}), axes(ax)
    at, seen = rows.on_axis(design, name, grid), rows.on_axis(design, name, sample[name])
    chunk, note, fit = rows.as_chunk(sample), rows.held_note(design, 1), state.fit
    if design.kinds[name] == "date":
        date_axis(ax)
    if design.classes:
        y_label = _probabilities(ax, state, at, along, level, draws)
        if len(design.classes) == 2:
            _dots(ax, seen, design.observed_share(chunk), "Data")
        return finish(ax, label(name, 50), y_label, note)
    which = _response(state, response)
    held = fit.predict(rows.design_at(design, sample, {name: sample[name]}))
    y, fitted = design.response(chunk), fit.predict(design.encode(chunk))
    adjusted = y * held / fitted if state.method.response_family.log_link else y + held - fitted
    _dots(ax, seen, adjusted[:, which], "Data, adjusted" if note else "Data")
    law = fit.laws(along)[which]
    ax.plot(at, law.mean, color=BLUE, linewidth=2, label="Fit", zorder=4)
    bands = [(law.mean_interval, 0.3, "the mean"), (law.interval, 0.12, "a new row")]
    for interval, alpha, what in () if fit.no_intervals else bands:
        text = f"{100 * level:g}% for {what}"
        ax.fill_between(at, *interval(level), color=BLUE, alpha=alpha, linewidth=0, label=text)
    _draws(ax, at, fit.curves(along, which, draws, np.random.default_rng(0)))
    return finish(ax, label(name, 50), label(design.layout.outcomes[which]), note)


def _draws(ax: Axes, at: Any, curves: Any) -> None:
    for number, values in enumerate(curves.T):
        text = None if number else "Posterior draws"
        ax.plot(at, values, color=ORANGE, linewidth=0.6, alpha=0.8, label=text)


def _probabilities(ax: Axes, state: State, at: Any, along: Block, level: float, draws: int) -> str:
    fit, classes = state.fit, state.design.classes
    proba, binary = np.exp(fit.log_proba(along)), len(classes) == 2
    bands = None
    with suppress(InputError):
        bands = fit.proba_interval(along, level)
    for number, which in enumerate([1] if binary else range(len(classes))):
        text = "Fit" if binary else label(classes[which], 24)
        ax.plot(at, proba[:, which], linewidth=2, label=text, zorder=4, **line_style(number))
        if bands is not None:
            name = f"{100 * level:g}% interval" if binary else None
            ax.fill_between(
                at, *bands[:, which].T, color=colour(number), alpha=0.2, linewidth=0, label=name
            )
    _draws(ax, at, fit.curves(along, 0, draws, np.random.default_rng(0)))
    ax.set_ylim(-0.04, 1.04)
    return f"Probability of {label(classes[1], 20)}" if binary else "Probability"


def residuals(
    model: Model, data: Data, *, response: str | None = None, ax: Axes | None = None
) -> Axes:
    """A regression's residuals against its fitted values, with their local average.

    Examples
    --------
    >>> import linbayes as lb
    >>> data = {"x": [1, 2, 3, 4, 5, 6], "y": [1.2, 3.9, 9.3, 15.8, 25.1, 36.2]}
    >>> residuals(lb.fit("y ~ x", data), data).get_xlabel()
    'Fitted y'
    """
    state = state_of(model)
    if state.design.classes:
        raise InputError("Residuals are for regression. For a classifier, plot its calibration.")
    chunk, which, ax = (
        rows.as_chunk(rows.thinned(state, data)),
        _response(state, response),
        axes(ax),
    )
    block = state.design.encode(chunk)
    fitted = state.fit.predict(block)[:, which]
    errors = state.design.response(chunk)[:, which] - fitted
    # Where the model itself expects a funnel, only what is left of one is news.
    uneven = state.method.response_family.log_link or state.design.noise
    if scaled := bool(uneven and not state.fit.no_intervals):
        errors /= state.fit.laws(block)[which].std()
    ax.axhline(0, color=GREY, linewidth=0.8)
    _dots(ax, fitted, errors, color=BLUE)
    if len(fitted) >= 30 and np.ptp(fitted) > 0:
        groups = np.array_split(np.argsort(fitted), min(len(fitted) // 10, 12))
        means = np.array([[fitted[group].mean(), errors[group].mean()] for group in groups])
        ax.plot(*means.T, color=ORANGE, linewidth=2, label="Local average", zorder=4)
    return finish(
        ax,
        f"Fitted {label(state.design.layout.outcomes[which])}",
        "Residual" + " / its sd" * scaled,
    )


def basis(model: Any, x: Any = None, *, ax: Axes | None = None) -> Axes:
    """The functions of a model's first basis term, or of a fitted transformer's first column.

    `x` gives the range to draw. By default it is that of the training data, or of the centres.

    Examples
    --------
    >>> import linbayes as lb
    >>> len(basis(lb.GaussianBasis(5).fit([[0], [10]])).lines)
    5
    """
    if isinstance(model, Model):
        terms = state_of(model).design.factors.values()
        term = next((term for term in terms if isinstance(term, Basis)), None)
        if term is None:
            raise InputError("The formula has no poly(), gauss() or sigmoid() term.")
        grid = _span([term.extent.low, term.extent.high] if x is None else x)
        values, name = term.functions(grid), term.node.children[0].name
    elif hasattr(model, "_expand") and hasattr(model, "n_features_in_"):
        default = [-1.0, 1.0]
        if hasattr(model, "centres_"):
            default = [
                model.centres_[0].min() - model.width_[0],
                model.centres_[0].max() + model.width_[0],
            ]
        grid, name = (
            _span(default if x is None else x),
            getattr(model, "feature_names_in_", ["x"])[0],
        )
        values = model._expand(grid, 0)
    else:
        raise InputError(
            "This plot needs a model with a basis term, or a fitted basis transformer."
        )
    ax = axes(ax)
    for at, column in enumerate(dense(values).T):
        ax.plot(grid, column, **line_style(at))
    return finish(ax, label(name, 50), "Basis function")


def _span(values: Any) -> Any:
    found = np.asarray(values, dtype=np.float64)
    return np.linspace(found.min(), found.max(), _STEPS)
