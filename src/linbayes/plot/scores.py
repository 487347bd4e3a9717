"""Whether predictions can be believed, and what each threshold costs."""

from __future__ import annotations

from typing import Unpack

from matplotlib.axes import Axes

from linbayes.display.figure_text import label
from linbayes.io.declared_options import ReadingOptions
from linbayes.io.interop import Data
from linbayes.io.options import Reading
from linbayes.model.fitted import Fitted, state_of
from linbayes.model.views import ClassPriors, LossLike
from linbayes.model.views.residuals import observed_and_fitted, residuals_against_fitted
from linbayes.model.views.scores import (
    calibration_bins,
    decision_curve,
    loss_by_threshold,
    probabilities_by_class,
    roc_curve,
)
from linbayes.plot.inputs import opened, takes_reading_options
from linbayes.plot.style import BLUE, GREY, ORANGE, axes, colour, dots, finish, local_average


@takes_reading_options
def calibration(
    model: Fitted,
    data: Data,
    *,
    priors: ClassPriors | None = None,
    ax: Axes | None = None,
    **reading: Unpack[ReadingOptions],
) -> Axes:
    """Draw the event's frequency against its stated probability, with 95% Wilson intervals.

    With more than two classes, the event is that the predicted class is right.

    Examples
    --------
    >>> import linbayes as lb
    >>> data = {"x": [1, 2, 3, 4, 5, 6], "y": [0, 0, 1, 0, 1, 1]}
    >>> calibration(lb.fit("y ~ x", data), data).get_ylabel()
    'Observed frequency'
    """
    view = calibration_bins(state_of(model), opened(model, data, reading), priors)
    ax = axes(ax)
    ax.plot([0, 1], [0, 1], color=GREY, linestyle="--", linewidth=1, label="Perfect")
    ax.vlines(view.stated, view.lower, view.upper, color=BLUE, alpha=0.5, linewidth=2)
    ax.plot(view.stated, view.observed, "o", color=BLUE, label="Observed, 95% interval")
    event = "the predicted class" if view.event is None else label(view.event, 20)
    return finish(ax, f"Stated probability of {event}", "Observed frequency")


@takes_reading_options
def thresholds(
    model: Fitted,
    data: Data,
    loss: LossLike | None = None,
    *,
    priors: ClassPriors | None = None,
    ax: Axes | None = None,
    **reading: Unpack[ReadingOptions],
) -> Axes:
    """Draw the realised loss at each threshold, and mark the threshold that the loss implies.

    It needs two classes and two actions. With no loss, it shows the error rate. Where costs differ
    by row no one threshold is best, and a level line shows what each row's own would cost.

    Examples
    --------
    >>> import linbayes as lb
    >>> data = {"x": [1, 2, 3, 4, 5, 6], "y": [0, 0, 1, 0, 1, 1]}
    >>> thresholds(lb.fit("y ~ x", data), data).get_ylabel()
    'Error rate'
    """
    data = opened(model, data, reading)
    view = loss_by_threshold(state_of(model), data, loss, priors, Reading.split(reading)[0])
    ax = axes(ax)
    ax.plot(view.thresholds, view.mean_loss, color=BLUE, drawstyle="steps-mid")
    if (implied := view.implied_threshold) is None:
        text = "Least risk, row by row"
        ax.axhline(view.least_risk_loss, color=ORANGE, linestyle="--", label=text)
    else:
        ax.axvline(implied, color=ORANGE, linestyle="--", label=f"Least risk: {implied:.3g}")
    if implied != 0.5:
        ax.axvline(0.5, color=GREY, linestyle=":", label="Most probable: 0.5")
    side = "Error rate" if loss is None else "Mean loss"
    return finish(ax, f"Threshold on the probability of {label(view.event, 14)}", side)


@takes_reading_options
def roc(
    model: Fitted,
    data: Data,
    *,
    priors: ClassPriors | None = None,
    ax: Axes | None = None,
    **reading: Unpack[ReadingOptions],
) -> Axes:
    """Draw the share of events caught against the share of false alarms, as the threshold falls.

    Examples
    --------
    >>> import linbayes as lb
    >>> data = {"x": [1, 2, 3, 4, 5, 6], "y": [0, 0, 1, 0, 1, 1]}
    >>> roc(lb.fit("y ~ x", data), data).get_legend().get_texts()[0].get_text()
    'The model: AUC 0.889'
    """
    view = roc_curve(state_of(model), opened(model, data, reading), priors)
    ax = axes(ax)
    text = f"The model: AUC {view.auc:.3f}"
    ax.plot(view.false_positive_rate, view.true_positive_rate, color=BLUE, linewidth=2, label=text)
    ax.plot([0, 1], [0, 1], color=GREY, linestyle="--", linewidth=1, label="Chance")
    other, event = (label(name, 14) for name in view.classes)
    return finish(ax, f"False alarms: share of {other} flagged", f"Share of {event} caught")


@takes_reading_options
def net_benefit(
    model: Fitted,
    data: Data,
    *,
    priors: ClassPriors | None = None,
    ax: Axes | None = None,
    **reading: Unpack[ReadingOptions],
) -> Axes:
    """Draw what acting at each threshold gains, against acting on every row or on none.

    The benefit is the events caught for each row, less the false alarms at the threshold's odds.

    Examples
    --------
    >>> import linbayes as lb
    >>> data = {"x": [1, 2, 3, 4, 5, 6], "y": [0, 0, 1, 0, 1, 1]}
    >>> net_benefit(lb.fit("y ~ x", data), data).get_ylabel()
    'Net benefit, in events caught a row'
    """
    view = decision_curve(state_of(model), opened(model, data, reading), priors)
    ax = axes(ax)
    ax.plot(view.thresholds, view.of_model, color=BLUE, linewidth=2, label="The model", zorder=3)
    ax.plot(
        view.thresholds, view.of_acting_on_all, color=ORANGE, linestyle="--", label="Act on all"
    )
    ax.axhline(0, color=GREY, linestyle=":", label="Act on none")
    ax.set_ylim(-0.2 * view.prevalence, 1.08 * view.prevalence)
    across = f"Threshold on the probability of {label(view.event, 14)}"
    return finish(ax, across, "Net benefit, in events caught a row")


@takes_reading_options
def residuals(
    model: Fitted,
    data: Data,
    *,
    response: str | None = None,
    ax: Axes | None = None,
    **reading: Unpack[ReadingOptions],
) -> Axes:
    """Draw a regression's residuals against its fitted values, with their local average.

    Examples
    --------
    >>> import linbayes as lb
    >>> data = {"x": [1, 2, 3, 4, 5, 6], "y": [1.2, 3.9, 9.3, 15.8, 25.1, 36.2]}
    >>> residuals(lb.fit("y ~ x", data), data).get_xlabel()
    'Fitted y'
    """
    view = residuals_against_fitted(state_of(model), opened(model, data, reading), response)
    ax = axes(ax)
    ax.axhline(0, color=GREY, linewidth=0.8)
    dots(ax, view.fitted, view.residuals, color=BLUE)
    local_average(ax, view.local_average)
    side = "Residual / its sd" if view.standardised else "Residual"
    return finish(ax, f"Fitted {view.response_name}", side)


def observed_against_fitted(model: Fitted, data: Data, units: str | None, ax: Axes) -> Axes:
    """Draw a regression's responses against their fitted means, for the report."""
    view = observed_and_fitted(state_of(model), data, units)
    ax.scatter(view.fitted, view.observed, s=12, color=BLUE, alpha=0.6, linewidths=0)
    ax.axline((view.fitted[0], view.fitted[0]), slope=1, color=GREY, linestyle="--", linewidth=1)
    return finish(ax, f"Fitted {view.response_name}", f"Observed {view.response_name}")


def stated_probabilities(model: Fitted, data: Data, ax: Axes) -> Axes:
    """Draw a histogram of the stated probabilities in each true class, for the report."""
    view = probabilities_by_class(state_of(model), data)
    for index, (name, counts) in enumerate(view.counts.items()):
        ax.hist(
            view.edges[:-1],
            view.edges.tolist(),
            weights=counts,
            histtype="step",
            linewidth=2,
            color=colour(index),
            label=label(name, 22),
        )
    event = "the true class" if view.event is None else label(view.event, 16)
    return finish(ax, f"Stated probability of {event}", "Rows")
