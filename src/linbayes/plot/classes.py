"""Where a classifier takes each action: regions in a plane, and thresholds on a line."""

from __future__ import annotations

import textwrap
from typing import Unpack

from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from linbayes.common.arrays import Vector
from linbayes.display.figure_text import label
from linbayes.io.declared_options import ReadingOptions
from linbayes.io.interop import Data
from linbayes.io.options import Reading
from linbayes.model.fitted import Fitted
from linbayes.model.views import LossLike
from linbayes.model.views.classifier import classifier_slice
from linbayes.model.views.densities import class_densities
from linbayes.model.views.regions import GREATEST_LEAD, DecisionRegions, decision_regions
from linbayes.plot.inputs import Estimator, opened, takes_reading_options
from linbayes.plot.style import GREY, axes, colour, finish, line_style, marker


@takes_reading_options
def regions(
    model: Fitted | Estimator,
    data: Data = None,
    x: str | None = None,
    y: str | None = None,
    *,
    loss: LossLike | None = None,
    equal: bool | None = None,
    ax: Axes | None = None,
    **reading: Unpack[ReadingOptions],
) -> Axes:
    """Draw the action taken at each point of a plane, its boundaries, and the data.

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
    data = opened(model, data, reading)
    classifier = classifier_slice(model, data, [x, y], loss, Reading.split(reading)[0])
    view = decision_regions(classifier, equal)
    ax = axes(ax, 4.8)
    if view.equal_units:
        ax.set_aspect("equal")
    actions = _shade_regions(ax, view)
    classes = _mark_classes(ax, view)
    return finish(
        ax, label(view.names[0], 50), label(view.names[1]), view.note, [*classes, *actions]
    )


def _shade_regions(ax: Axes, view: DecisionRegions) -> list[Patch]:
    """Shade and outline each region, and return the legend's entries for any actions."""
    entries = []
    for region in view.regions:
        shade = colour(region.colour_index)
        surface = view.across, view.up, region.lead
        ax.contourf(*surface, [0, 2 * GREATEST_LEAD], colors=[shade], alpha=0.16)
        if region.lead.min() < 0 < region.lead.max():
            ax.contour(*surface, [0], colors="#222222", linewidths=1.2)
        if region.action is not None:
            text = f"Action: {label(region.action, 16)}"
            entries.append(Patch(color=shade, alpha=0.3, linewidth=0, label=text))
    return entries


def _mark_classes(ax: Axes, view: DecisionRegions) -> list[Line2D]:
    """Draw the rows and any ellipses, and return the legend's entry for each class."""
    if (unlabelled := view.point_classes < 0).any():
        ax.plot(*view.points[unlabelled].T, ".", color=GREY, markersize=4)
    entries = []
    for index, name in enumerate(view.classes):
        points = view.points[view.point_classes == index]
        (marks,) = ax.plot(
            *points.T,
            marker(index),
            color=colour(index),
            markersize=2.5 if len(view.points) > 500 else 4,
            markeredgewidth=0,
            alpha=0.85,
            label=label(name, 22),
        )
        marks.set_clip_on(not len(points))  # unclipped and empty, it upsets the layout
        entries.append(marks)
        if view.ellipses:
            ax.plot(*view.ellipses[index].T, color=colour(index), linewidth=1.5)
    return entries


def densities(
    model: Fitted | Estimator,
    *,
    loss: LossLike | None = None,
    limits: tuple[float, float] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw each class's density times its prior, with the least-error and least-risk thresholds.

    It takes a Gaussian classifier or model of one column, or a `DensityClassifier`.

    Examples
    --------
    >>> import linbayes as lb
    >>> ax = densities(lb.GaussianClassifier.from_params([0, 1], 0.5))
    >>> ax.get_legend().get_texts()[-1].get_text()
    'Least error: 0.5'
    """
    view = class_densities(model, loss, limits)
    ax = axes(ax)
    for index, (name, heights) in enumerate(zip(view.classes, view.heights.T, strict=True)):
        if view.discrete:
            ax.plot(view.grid, heights, marker(index), color=colour(index), label=label(name, 22))
        else:
            ax.plot(view.grid, heights, label=label(name, 22), **line_style(index))
            ax.fill_between(view.grid, heights, color=colour(index), alpha=0.12, linewidth=0)
    _mark_thresholds(ax, "Least error", view.least_error, GREY, ":")
    _mark_thresholds(ax, "Least risk", view.least_risk, "#222222", "--")
    ax.set_ylim(bottom=0)
    side = "Probability × prior" if view.discrete else "Density × prior"
    return finish(ax, label(view.column, 50), side)


def _mark_thresholds(ax: Axes, name: str, thresholds: Vector, shade: str, dashes: str) -> None:
    """Draw a vertical line at each threshold, with one entry in the legend for them all."""
    text = textwrap.fill(f"{name}: {', '.join(f'{value:.4g}' for value in thresholds)}", 44)
    for index, threshold in enumerate(thresholds):
        ax.axvline(threshold, color=shade, linestyle=dashes, label=None if index else text)
