"""Coefficients, how a penalty moves them, and how models compare."""

from __future__ import annotations

from typing import Unpack

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from linbayes.display.figure_text import label, percent
from linbayes.errors import InputError
from linbayes.io.declared_options import ReadingOptions
from linbayes.io.interop import Data, Frame, to_polars
from linbayes.model.fitted import Fitted
from linbayes.model.views.coefficients import Slopes, clearest_slopes
from linbayes.model.views.penalties import regularisation_path
from linbayes.plot.inputs import Estimator, opened, takes_reading_options
from linbayes.plot.style import BLUE, GREY, ORANGE, axes, colour, finish, line_style, marker

_MOST_NAMED_PATHS = 8


@takes_reading_options
def coefficients(
    model: Fitted | Estimator,
    data: Data = None,
    *,
    level: float = 0.95,
    ax: Axes | None = None,
    **reading: Unpack[ReadingOptions],
) -> Axes:
    """Draw each slope of a model or an estimator with its interval: of many, the 25 clearest.

    With a model's `data`, each is for one sd of its column, so that they can be compared. That is
    not done where a column is in an interaction or a polynomial: use `effects` for those.

    Examples
    --------
    >>> import linbayes as lb
    >>> model = lb.fit("y ~ x", {"x": [1, 2, 3, 4], "y": [1.2, 3.9, 5.3, 8.1]})
    >>> [text.get_text() for text in coefficients(model).get_yticklabels()]
    ['x']
    """
    view = clearest_slopes(model, opened(model, data, reading), level)
    n_terms = len(view.terms)
    ax = axes(ax, max(2.6, 1.4 + 0.3 * n_terms))
    for index, outcome in enumerate(view.outcomes):
        heights = np.arange(n_terms) + 0.7 * ((index + 0.5) / len(view.outcomes) - 0.5)
        ax.hlines(heights, view.lower[index], view.upper[index], color=colour(index), linewidth=2)
        ax.plot(
            view.estimate[index],
            heights,
            marker(index),
            color=colour(index),
            markersize=5,
            label=None if outcome is None else label(outcome, 24),
        )
    if not view.are_class_means:
        ax.axvline(0, color=GREY, linewidth=0.8, zorder=0)
    ax.set_yticks(range(n_terms), [label(term, 26) for term in view.terms])
    ax.set_ylim(n_terms - 0.5, -0.5)
    ax.xaxis.set_major_locator(MaxNLocator(5))
    notes = []
    if n_terms < view.n_slopes:
        notes.append(f"{n_terms} of {view.n_slopes:,} terms")
    if view.share_columns:
        notes.append(
            "These are terms, not the effects of columns: some columns enter more than once"
        )
    return finish(ax, _measure(view, level), "", ". ".join(notes))


def _measure(view: Slopes, level: float) -> str:
    """Return the label of the axis along which the slopes are drawn."""
    if view.are_class_means:
        measure = "Class mean"
    else:
        measure = "Effect of one sd" if view.per_sd else "Estimate"
    return f"{measure}, {percent(level)} interval" if view.has_intervals else measure


def path(model: Fitted | Estimator, *, ax: Axes | None = None) -> Axes:
    """Draw the standardised slopes against the penalty, for a lasso or ridge model or estimator.

    Examples
    --------
    >>> import linbayes as lb
    >>> path(lb.Lasso(alpha=0.1).fit([[0, 1], [1, 0], [2, 0], [3, 1]], [1, 3, 5, 8])).get_xscale()
    'log'
    """
    view = regularisation_path(model)
    ax = axes(ax)
    for rank, name in enumerate(view.names[:_MOST_NAMED_PATHS]):
        ax.plot(view.penalties, view.slopes[:, rank], label=label(name, 20), **line_style(rank))
    unnamed = view.slopes[:, _MOST_NAMED_PATHS:]
    ax.plot(view.penalties, unnamed, color="#bbbbbb", linewidth=0.6, zorder=0)
    if view.fitted_penalty:
        ax.axvline(view.fitted_penalty, color=GREY, linestyle=":", label="This fit")
    ax.set_xscale("log")
    return finish(ax, f"Penalty ({view.penalty_name})", "Slope × the column's sd")


def comparison(table: Frame, *, ax: Axes | None = None) -> Axes:
    """Draw the table from `linbayes.compare`: log evidence below, leave-one-out error above.

    The error's axis is reversed, so that for both, further right is better.

    Examples
    --------
    >>> import linbayes as lb
    >>> data = {"x": [0, 1, 2, 3, 4, 5, 6], "y": [9.1, 3.9, 1.2, 0.1, 0.9, 4.1, 8.8]}
    >>> comparison(lb.compare(["y ~ x", "y ~ poly(x, 2)"], data)).get_xlabel()
    'Log evidence (right is better)'
    """
    frame = to_polars(table)
    if not {"formula", "log_evidence", "loo_rmse", "aic"} <= set(frame.columns):
        raise InputError("This plot needs the table that linbayes.compare returns.")
    measures = [
        ("log_evidence", "Log evidence"),
        ("loo_rmse", "Leave-one-out RMSE"),
        ("aic", "AIC"),
    ]
    present = [
        (frame[key].to_numpy(), key, name)
        for key, name in measures
        if frame[key].is_not_nan().any()
    ]
    if not present:
        raise InputError("These models have no evidence, leave-one-out error or AIC to compare.")
    ax = axes(ax, max(3.2, 2 + 0.3 * frame.height))
    heights = np.arange(frame.height)
    handles = []
    shift = 0.1 if len(present) > 1 else 0.0
    for index, (values, key, name) in enumerate(present[:2]):
        target, shade = (ax.twiny(), ORANGE) if index else (ax, BLUE)
        handles += target.plot(
            values, heights + 0.2 * index - shift, marker(index), color=shade, label=name
        )
        target.xaxis.set_major_locator(MaxNLocator(5))
        if key != "log_evidence":
            target.invert_xaxis()
        if index:
            target.set_xlabel(name)
            target.spines["right"].set_visible(False)
    names = [label(formula) for formula in frame["formula"]]
    if "model" in frame:
        names = [
            f"{label(model)}\n{name}" for model, name in zip(frame["model"], names, strict=True)
        ]
    ax.set_yticks(heights, names)
    ax.set_ylim(frame.height - 0.5, -0.5)
    ax.grid(axis="y", color="#e5e5e5")
    _, _, first_measure = present[0]
    return finish(ax, f"{first_measure} (right is better)", "", legend=handles)
