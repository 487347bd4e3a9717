"""Whether predictions can be believed, and what each threshold costs."""

from __future__ import annotations

import numpy as np
from matplotlib.axes import Axes

from linbayes.core.decision.loss import cost_table, zero_one
from linbayes.errors import InputError
from linbayes.model.model import Model, state_of
from linbayes.model.prediction import LossLike, Request
from linbayes.model.scoring import event_ranking
from linbayes.plot import rows
from linbayes.plot.style import BLUE, GREY, ORANGE, axes, dots, finish, label
from linbayes.sources.frames import Data
from linbayes.sources.opening import open_table
from linbayes.sources.reading import Reading


def calibration(model: Model, data: Data, *, ax: Axes | None = None) -> Axes:
    """How often the event happened against its stated probability, with 95% Wilson intervals.

    With more than two classes, the event is that the predicted class is right.

    Examples
    --------
    >>> import linbayes as lb
    >>> data = {"x": [1, 2, 3, 4, 5, 6], "y": [0, 0, 1, 0, 1, 1]}
    >>> calibration(lb.fit("y ~ x", data), data).get_ylabel()
    'Observed frequency'
    """
    classes = state_of(model).design.classes
    if not classes:
        raise InputError("Calibration is for classifiers. For a regression, plot its residuals.")
    bins, ax, z = model.evaluate(data)["calibration"], axes(ax), 1.96
    count, stated, seen = (
        np.array([row[key] for row in bins]) for key in ("count", "predicted", "observed")
    )
    centre = (seen * count + z**2 / 2) / (count + z**2)
    half = z * np.sqrt(np.maximum(seen * (1 - seen) * count, 0) + z**2 / 4) / (count + z**2)
    ax.plot([0, 1], [0, 1], color=GREY, linestyle="--", linewidth=1, label="Perfect")
    ax.vlines(stated, centre - half, centre + half, color=BLUE, alpha=0.5, linewidth=2)
    ax.plot(stated, seen, "o", color=BLUE, label="Observed, 95% interval")
    event = label(classes[1], 20) if len(classes) == 2 else "the predicted class"
    return finish(ax, f"Stated probability of {event}", "Observed frequency")


def thresholds(
    model: Model, data: Data, loss: LossLike | None = None, *, ax: Axes | None = None
) -> Axes:
    """The realised loss at each threshold, and the threshold that the loss implies.

    It needs two classes and two actions. With no loss, it shows the error rate.

    Examples
    --------
    >>> import linbayes as lb
    >>> data = {"x": [1, 2, 3, 4, 5, 6], "y": [0, 0, 1, 0, 1, 1]}
    >>> thresholds(lb.fit("y ~ x", data), data).get_ylabel()
    'Error rate'
    """
    request = Request.checked(state_of(model), loss=loss)
    classes, ranking = (
        request.state.design.classes,
        event_ranking(request, open_table(data, Reading())),
    )
    costs = request.loss or zero_one(classes)
    implied, table = costs.threshold(classes[1]), cost_table(costs, classes)
    acting = int(table[1].argmin())
    grid, totals = np.linspace(0, 1, 501), ranking.weights.sum(axis=1)
    above = np.pad(ranking.at_or_above(), ((0, 0), (0, 1)))[
        :, np.searchsorted(ranking.scores, grid)
    ]
    realised = (
        table[:, acting] @ above + table[:, 1 - acting] @ (totals[:, None] - above)
    ) / totals.sum()
    ax = axes(ax)
    ax.plot(grid, realised, color=BLUE, drawstyle="steps-mid")
    ax.axvline(implied, color=ORANGE, linestyle="--", label=f"Least risk: {implied:.3g}")
    if implied != 0.5:
        ax.axvline(0.5, color=GREY, linestyle=":", label="Most probable: 0.5")
    return finish(
        ax,
        f"Threshold on the probability of {label(classes[1], 14)}",
        "Error rate" if loss is None else "Mean loss",
    )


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
        rows.response_place(state, response),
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
    dots(ax, fitted, errors, color=BLUE)
    if len(fitted) >= 30 and np.ptp(fitted) > 0:
        groups = np.array_split(np.argsort(fitted), min(len(fitted) // 10, 12))
        means = np.array([[fitted[group].mean(), errors[group].mean()] for group in groups])
        ax.plot(*means.T, color=ORANGE, linewidth=2, label="Local average", zorder=4)
    return finish(
        ax,
        f"Fitted {rows.response_label(state, which)}",
        "Residual" + " / its sd" * scaled,
    )
