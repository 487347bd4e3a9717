"""Whether predictions can be believed, and what each threshold costs."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from linbayes.core.common.columns import Chunk
from linbayes.core.decision.loss import ClassPriors, cost_columns, least_risk, zero_one
from linbayes.core.decision.proportions import wilson
from linbayes.core.decision.ranking import Ranking
from linbayes.core.decision.scores import prior_factors
from linbayes.core.fits.fit import of_numbers
from linbayes.core.summaries.blocks import Block, add_each
from linbayes.errors import InputError
from linbayes.model.checking.scoring import (
    evaluate,
    event_ranking,
    fold_labelled,
    labelled_rows,
    row_weights,
    with_row_factors,
)
from linbayes.model.fitted import Fitted, state_of
from linbayes.model.predicting.request import LossLike, Request
from linbayes.plot import rows
from linbayes.plot.style import BLUE, GREY, ORANGE, axes, dots, finish, label, local_average
from linbayes.sources.frames import Data


def calibration(
    model: Fitted, data: Data, *, priors: ClassPriors | None = None, ax: Axes | None = None
) -> Axes:
    """How often the event happened against its stated probability, with 95% Wilson intervals.

    With more than two classes, the event is that the predicted class is right.

    Examples
    --------
    >>> import linbayes as lb
    >>> data = {"x": [1, 2, 3, 4, 5, 6], "y": [0, 0, 1, 0, 1, 1]}
    >>> calibration(lb.fit("y ~ x", data), data).get_ylabel()
    'Observed frequency'
    """
    state = state_of(model)
    classes = state.design.classes
    if not classes:
        raise InputError("Calibration is for classifiers. For a regression, plot its residuals.")
    request = Request.checked(state, 0.95, priors=priors)
    bins, ax = evaluate(request, state.table(data))["calibration"], axes(ax)
    stated, seen = (np.array([row[key] for row in bins]) for key in ("predicted", "observed"))
    count = np.array([row.get("effective_count", row["count"]) for row in bins])
    _, lower, upper = wilson(seen * count, count, 0.95)
    ax.plot([0, 1], [0, 1], color=GREY, linestyle="--", linewidth=1, label="Perfect")
    ax.vlines(stated, lower, upper, color=BLUE, alpha=0.5, linewidth=2)
    ax.plot(stated, seen, "o", color=BLUE, label="Observed, 95% interval")
    event = label(classes[1], 20) if len(classes) == 2 else "the predicted class"
    return finish(ax, f"Stated probability of {event}", "Observed frequency")


def thresholds(
    model: Fitted,
    data: Data,
    loss: LossLike | None = None,
    *,
    priors: ClassPriors | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The realised loss at each threshold, and the threshold that the loss implies.

    It needs two classes and two actions. With no loss, it shows the error rate. Where costs differ
    by row no one threshold is best, and a level line shows what each row's own would cost.

    Examples
    --------
    >>> import linbayes as lb
    >>> data = {"x": [1, 2, 3, 4, 5, 6], "y": [0, 0, 1, 0, 1, 1]}
    >>> thresholds(lb.fit("y ~ x", data), data).get_ylabel()
    'Error rate'
    """
    request = Request.checked(state_of(model), loss=loss, priors=priors)
    classes = request.state.design.classes
    costs, grid = request.loss or zero_one(classes), np.linspace(0, 1, 501)
    if len(classes) != 2 or len(costs.actions) != 2:
        raise InputError("This needs a loss with exactly two classes and two actions.")
    implied = None if cost_columns(costs) else costs.threshold(classes[1])

    def sums(chunk: Chunk, block: Block) -> tuple[Any, ...]:
        """Each action's cost by the step of the grid, and on events; least risk's; the weight."""
        proba, table = np.exp(request.log_proba(block)), request.cost_table(chunk)
        weight = row_weights(request, block)
        every = np.broadcast_to(table, (len(block), 2, 2))
        spent = every[np.arange(len(block)), block.y].T * weight
        steps = np.searchsorted(grid, proba[:, 1], side="right") - 1
        least = spent[least_risk(proba, table)[0], np.arange(len(block))].sum()
        by_step = np.array([np.bincount(steps, each, len(grid)) for each in spent])
        return by_step, weight @ every[:, 1], least, weight.sum()

    labelled = labelled_rows(request, state_of(model).table(data), holes=True)
    request = with_row_factors(request, labelled)
    by_step, on_events, least, total = fold_labelled(request, labelled, sums, add_each)[1]
    acting, above = int(on_events.argmin()), np.cumsum(by_step[:, ::-1], axis=1)[:, ::-1]
    realised = (above[acting] + by_step[1 - acting].sum() - above[1 - acting]) / total
    ax = axes(ax)
    ax.plot(grid, realised, color=BLUE, drawstyle="steps-mid")
    if implied is None:
        ax.axhline(least / total, color=ORANGE, linestyle="--", label="Least risk, row by row")
    else:
        ax.axvline(implied, color=ORANGE, linestyle="--", label=f"Least risk: {implied:.3g}")
    if implied != 0.5:
        ax.axvline(0.5, color=GREY, linestyle=":", label="Most probable: 0.5")
    return finish(
        ax,
        f"Threshold on the probability of {label(classes[1], 14)}",
        "Error rate" if loss is None else "Mean loss",
    )


def _ranking(model: Fitted, data: Data, priors: ClassPriors | None) -> Ranking:
    request = Request.checked(state_of(model), priors=priors)
    ranking = event_ranking(request, request.state.table(data))
    if not (counts := ranking.weights.sum(axis=1)).all():
        raise InputError("This plot needs rows of both classes.")
    if request.priors is None:
        return ranking
    factors = prior_factors(request.priors, counts, request.classes)
    return Ranking(ranking.scores, ranking.weights * factors[:, None])


def roc(
    model: Fitted, data: Data, *, priors: ClassPriors | None = None, ax: Axes | None = None
) -> Axes:
    """The share of events caught against the share of false alarms, as the threshold falls.

    Examples
    --------
    >>> import linbayes as lb
    >>> data = {"x": [1, 2, 3, 4, 5, 6], "y": [0, 0, 1, 0, 1, 1]}
    >>> roc(lb.fit("y ~ x", data), data).get_legend().get_texts()[0].get_text()
    'The model: AUC 0.889'
    """
    ranking, ax = _ranking(model, data, priors), axes(ax)
    rates = np.pad(ranking.at_or_above(), ((0, 0), (0, 1))) / ranking.weights.sum(axis=1)[:, None]
    shown = np.unique(np.linspace(0, rates.shape[1] - 1, rows.MOST_POINTS).round()).astype(int)
    ax.plot(*rates[:, shown], color=BLUE, linewidth=2, label=f"The model: AUC {ranking.auc():.3f}")
    ax.plot([0, 1], [0, 1], color=GREY, linestyle="--", linewidth=1, label="Chance")
    other, event = (label(name, 14) for name in state_of(model).design.classes)
    return finish(ax, f"False alarms: share of {other} flagged", f"Share of {event} caught")


def net_benefit(
    model: Fitted, data: Data, *, priors: ClassPriors | None = None, ax: Axes | None = None
) -> Axes:
    """What acting at each threshold gains, against acting on every row or on none.

    The benefit is the events caught for each row, less the false alarms at the threshold's odds.

    Examples
    --------
    >>> import linbayes as lb
    >>> data = {"x": [1, 2, 3, 4, 5, 6], "y": [0, 0, 1, 0, 1, 1]}
    >>> net_benefit(lb.fit("y ~ x", data), data).get_ylabel()
    'Net benefit, in events caught a row'
    """
    ranking, ax = _ranking(model, data, priors), axes(ax)
    grid = np.linspace(0, min(max(1.2 * ranking.scores[-1], 1e-9), 0.99), 397)
    above = np.pad(ranking.at_or_above(), ((0, 0), (0, 1))) / ranking.weights.sum()
    (alarms, caught), odds = above[:, np.searchsorted(ranking.scores, grid)], grid / (1 - grid)
    ax.plot(grid, caught - odds * alarms, color=BLUE, linewidth=2, label="The model", zorder=3)
    ax.plot(grid, caught[0] - odds * alarms[0], color=ORANGE, linestyle="--", label="Act on all")
    ax.axhline(0, color=GREY, linestyle=":", label="Act on none")
    ax.set_ylim(-0.2 * caught[0], 1.08 * caught[0])
    event = label(state_of(model).design.classes[1], 14)
    return finish(
        ax, f"Threshold on the probability of {event}", "Net benefit, in events caught a row"
    )


def residuals(
    model: Fitted, data: Data, *, response: str | None = None, ax: Axes | None = None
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
    if state.design.censored:
        raise InputError("A censored row has no residual to draw. Use plot.quantile_residuals.")
    chunk, which, ax = (
        rows.as_chunk(rows.thinned(state, data)),
        rows.response_place(state, response),
        axes(ax),
    )
    block = state.design.encode(chunk)
    fitted = state.fit.predict(block)[:, which]
    errors = state.design.response(chunk)[:, which] - fitted
    # Where the model itself expects a funnel, only what is left of one is news.
    heteroscedastic = not state.method.response_family.link.linear or state.layout.noise
    scaled = heteroscedastic and not state.fit.no_intervals
    if scaled:
        errors /= of_numbers(state.fit).laws(block)[which].std()
    ax.axhline(0, color=GREY, linewidth=0.8)
    dots(ax, fitted, errors, color=BLUE)
    local_average(ax, fitted, errors)
    return finish(
        ax,
        f"Fitted {rows.response_label(Request(state), which)}",
        "Residual / its sd" if scaled else "Residual",
    )
