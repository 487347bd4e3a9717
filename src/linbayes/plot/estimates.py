"""Coefficients, how a penalty moves them, and how models compare."""

from __future__ import annotations

from collections import Counter
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from linbayes.core.fits.fit import Fit
from linbayes.core.linalg.arrays import dense
from linbayes.core.methods.method import Method, penalised
from linbayes.core.summaries.layout import INTERCEPT, Layout
from linbayes.errors import InputError
from linbayes.formula.expressions import SMOOTHS
from linbayes.formula.terms.interaction import name_of
from linbayes.model.fitted import Fitted, state_of
from linbayes.plot import rows
from linbayes.plot.style import BLUE, GREY, ORANGE, axes, colour, finish, label, line_style, marker
from linbayes.sources.frames import Data, to_polars

MOST_TERMS = 25
_MOST_NAMED_PATHS = 8


def parts_of(model: Any) -> tuple[Method[Any], Fit, Layout]:
    """The method, fit and layout of a model or of one of our estimators."""
    if isinstance(model, Fitted):
        state = state_of(model)
        return state.method, state.fit, state.layout
    if not hasattr(model, "_fit"):
        raise InputError("This plot needs a fitted linbayes model or estimator.")
    return model._fitted_by, model._fit, model._layout


def coefficients(
    model: Any, data: Data = None, *, level: float = 0.95, ax: Axes | None = None
) -> Axes:
    """Each slope with its interval, for a model or an estimator. Of many, the 25 clearest.

    With a model's `data`, each is for one sd of its column, so that they can be compared. That is
    not done where a column is in an interaction or a polynomial: use `effects` for those.

    Examples
    --------
    >>> import linbayes as lb
    >>> model = lb.fit("y ~ x", {"x": [1, 2, 3, 4], "y": [1.2, 3.9, 5.3, 8.1]})
    >>> [text.get_text() for text in coefficients(model).get_yticklabels()]
    ['x']
    """
    _, fit, layout = parts_of(model)
    table = fit.coefficients(layout, level)
    terms = list(dict.fromkeys(table["term"]))
    groups = list(dict.fromkeys(table.get("class") or table.get("response") or [None]))
    estimate, lower, upper, error = (
        table[name].reshape(len(groups), -1) for name in ("estimate", "lower", "upper", "std_error")
    )
    known, means = np.isfinite(lower).any(), "sd" in table
    sds = None if data is None or means else _column_sds(model, data)
    if sds is not None:
        estimate, lower, upper, error = (values * sds for values in (estimate, lower, upper, error))
    with np.errstate(divide="ignore", invalid="ignore"):
        clarity = np.nan_to_num(np.abs(estimate / error if known else estimate)).max(axis=0)
    slopes = [
        at
        for at, term in enumerate(terms)
        if term not in (INTERCEPT, *layout.lines, *layout.terms[: len(layout.cuts)])
    ] or [0]
    shown = sorted(sorted(slopes, key=lambda at: -clarity[at])[:MOST_TERMS])
    ax, places = axes(ax, max(2.6, 1.4 + 0.3 * len(shown))), np.arange(len(shown))
    for at, group in enumerate(groups):
        height = places + 0.7 * ((at + 0.5) / len(groups) - 0.5)
        ax.hlines(height, lower[at, shown], upper[at, shown], color=colour(at), linewidth=2)
        ax.plot(
            estimate[at, shown],
            height,
            marker(at),
            color=colour(at),
            markersize=5,
            label=None if group is None else label(group, 24),
        )
    if not means:
        ax.axvline(0, color=GREY, linewidth=0.8, zorder=0)
    ax.set_yticks(places, [label(terms[at], 26) for at in shown])
    ax.set_ylim(len(shown) - 0.5, -0.5)
    ax.xaxis.set_major_locator(MaxNLocator(5))
    title = f"{len(shown)} of {len(slopes):,} terms" if len(shown) < len(slopes) else ""
    if means:
        measure = "Class mean"
    elif sds is None:
        measure = "Estimate"
    else:
        measure = "Effect of one sd"
    if not means and _entangled(model):
        note = "These are terms, not the effects of columns: some columns enter more than once"
        title = f"{title}. {note}" if title else note
    if known:
        measure += f", {100 * level:g}% interval"
    return finish(ax, measure, "", title)


def _entangled(model: Any) -> bool:
    """Whether some coefficients can't be read alone, as in an interaction or a polynomial."""
    if not isinstance(model, Fitted):
        return False
    terms = state_of(model).design.coding.terms
    uses = Counter(n for term in terms for n in {n for own in term for n in own.node.columns()})
    plain = [term for term in terms if term[0].node.op not in SMOOTHS]
    within = state_of(model).design.within_smooths
    return any(
        len(term) > 1 or term[0].basis or max(uses[n] for n in term[0].node.columns()) > 1
        for term in plain
        if name_of(term) not in within
    )


def _column_sds(model: Fitted, data: Data) -> Any:
    """None where the coefficients mean nothing one at a time."""
    state = state_of(model)
    if not (layout := state.design.layout).n_slopes or _entangled(model):
        return None
    x = state.design.encode(rows.as_chunk(rows.thinned(state, data))).x[:, : layout.n_plain]
    return np.r_[
        np.ones(len(state.layout.cuts)), np.append(1.0, dense(x).std(axis=0))[layout.reported]
    ]


def path(model: Any, *, ax: Axes | None = None) -> Axes:
    """The standardised slopes against the penalty, for a lasso or ridge model or estimator.

    Examples
    --------
    >>> import linbayes as lb
    >>> path(lb.Lasso(alpha=0.1).fit([[0, 1], [1, 0], [2, 0], [3, 1]], [1, 3, 5, 8])).get_xscale()
    'log'
    """
    method, fit, layout = parts_of(model)
    found, sds = penalised(method).path(fit, layout)
    slopes, ax = np.asarray(found.slopes) * sds, axes(ax)
    order = np.argsort(-np.abs(slopes).max(axis=0))
    for rank, at in enumerate(order[:_MOST_NAMED_PATHS]):
        ax.plot(found.alphas, slopes[:, at], label=label(layout.names[at], 20), **line_style(rank))
    ax.plot(
        found.alphas,
        slopes[:, order[_MOST_NAMED_PATHS:200]],
        color="#bbbbbb",
        linewidth=0.6,
        zorder=0,
    )
    stats = fit.statistics(layout)[0]
    name = penalised(method).alpha_name
    if alpha := stats[name]:
        ax.axvline(alpha, color=GREY, linestyle=":", label="This fit")
    ax.set_xscale("log")
    return finish(ax, f"Penalty ({name})", "Slope × the column's sd")


def comparison(table: Any, *, ax: Axes | None = None) -> Axes:
    """The table from `linbayes.compare`: log evidence below, leave-one-out error above.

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
    known = [
        (frame[key].to_numpy(), key, name)
        for key, name in measures
        if frame[key].is_not_nan().any()
    ]
    if not known:
        raise InputError("These models have no evidence, leave-one-out error or AIC to compare.")
    ax, places, handles = axes(ax, max(3.2, 2 + 0.3 * frame.height)), np.arange(frame.height), []
    shift = 0.1 if len(known) > 1 else 0.0
    for at, (values, key, name) in enumerate(known[:2]):
        target, shade = (ax.twiny(), ORANGE) if at else (ax, BLUE)
        handles += target.plot(
            values, places + 0.2 * at - shift, marker(at), color=shade, label=name
        )
        target.xaxis.set_major_locator(MaxNLocator(5))
        if key != "log_evidence":
            target.invert_xaxis()
        if at:
            target.set_xlabel(name)
            target.spines["right"].set_visible(False)
    names = [label(formula) for formula in frame["formula"]]
    if "model" in frame:
        names = [
            f"{label(model)}\n{name}" for model, name in zip(frame["model"], names, strict=True)
        ]
    ax.set_yticks(places, names)
    ax.set_ylim(frame.height - 0.5, -0.5)
    ax.grid(axis="y", color="#e5e5e5")
    return finish(ax, f"{known[0][2]} (right is better)", "", legend=handles)
