"""Why the lasso sets slopes to zero and ridge doesn't: a penalty's contour against the error's."""

from __future__ import annotations

from matplotlib.axes import Axes

from linbayes.display.figure_text import label
from linbayes.model.fitted import Fitted
from linbayes.model.views.penalties import penalty_contours
from linbayes.plot.inputs import Estimator
from linbayes.plot.style import BLUE, GREY, ORANGE, axes, finish


def penalty(model: Fitted | Estimator, *, ax: Axes | None = None) -> Axes:
    """Draw the contours of the squared error and of the penalty, for a fit with two slopes.

    It takes a ridge or lasso model or estimator. The fit lies where the two contours touch, which
    for the lasso is often a corner, where a slope is zero.

    Examples
    --------
    >>> import linbayes as lb
    >>> model = lb.Lasso(alpha=0.5).fit([[0, 1], [1, 0], [2, 0], [3, 1]], [1, 3, 5, 8])
    >>> penalty(model).get_xlabel()
    'Slope of x0'
    """
    view = penalty_contours(model)
    ax = axes(ax, 5.4)
    for contour in view.other_error_contours:
        ax.plot(*contour.T, color=BLUE, linewidth=0.7, alpha=0.5)
    ax.plot(*view.error_contour.T, color=BLUE, linewidth=2, label="Squared error")
    name = {0.0: "L2", 1.0: "L1"}.get(view.l1_ratio, "Elastic net")
    ax.fill(*view.penalty_contour.T, color=ORANGE, alpha=0.2, linewidth=0)
    ax.plot(*view.penalty_contour.T, color=ORANGE, linewidth=2, label=f"{name} penalty")
    ax.plot(
        *view.least_squares,
        "+",
        color=BLUE,
        markersize=10,
        markeredgewidth=2,
        label="Least squares",
    )
    ax.plot(*view.slopes, "o", color="#222222", label="This fit", zorder=5)
    for rule in (ax.axhline, ax.axvline):
        rule(0, color=GREY, linewidth=0.8, zorder=0)
    if view.equal_units:
        ax.set_aspect("equal", adjustable="datalim")
    across, up = (f"Slope of {label(column)}" for column in view.names)
    return finish(ax, across, up)
