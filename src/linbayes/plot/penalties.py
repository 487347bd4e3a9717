"""Why the lasso sets slopes to zero and ridge doesn't: a penalty's contour against the error's."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from linbayes.core.linalg.arrays import Matrix, Vector
from linbayes.core.methods.method import Penalised
from linbayes.core.solvers.problem import Problem
from linbayes.errors import InputError
from linbayes.plot import frame
from linbayes.plot.estimates import parts_of
from linbayes.plot.style import BLUE, GREY, ORANGE, axes, finish, label

_ANGLES = np.linspace(0, 2 * np.pi, 721)  # with the four corners of the L1 contour among them
_CIRCLE = np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES)])


def penalty(model: Any, *, ax: Axes | None = None) -> Axes:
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
    method, fitted, layout = parts_of(model)
    if not isinstance(method, Penalised) or (fit := fitted.regression) is None:
        raise InputError("This plot needs a ridge or lasso fit.")
    if layout.n_slopes != 2 or len(fit.responses) != 1:
        raise InputError(
            f"This plot needs one response and two slopes, and the fit has {len(fit.responses)} "
            f"and {layout.n_slopes}. For more slopes, use plot.path."
        )
    problem = Problem(fit.require_moments("has no contours"), layout)
    scales = np.linalg.norm(problem.root, axis=0)
    if not scales.all() or np.linalg.matrix_rank(problem.root / scales, 1e-8) < 2:
        raise InputError(
            "A column is constant, or a multiple of the other, so the error's contours don't close."
        )
    rotation, root = np.linalg.qr(problem.root)
    least = np.linalg.solve(root, rotation.T @ problem.targets[:, 0])
    slopes, stats = fit.responses[0].centred[1:], fit.responses[0].stats
    l1_ratio, ax = stats.get("l1_ratio", 0.0), axes(ax, 5.4)

    # RSS is its least value plus |root @ (slopes - least)|², so its contours are these ellipses.
    ellipse = np.linalg.solve(root, _CIRCLE.T).T
    touching = float(np.linalg.norm(root @ (slopes - least)))
    to_origin = float(np.linalg.norm(root @ least))
    radius = touching if touching > 1e-6 * to_origin else to_origin / 2
    for share in (1 / 3, 2 / 3, 4 / 3):
        ax.plot(*(least + share * radius * ellipse).T, color=BLUE, linewidth=0.7, alpha=0.5)
    ax.plot(*(least + touching * ellipse).T, color=BLUE, linewidth=2, label="Squared error")

    units = np.ones(2)
    if "standardized_alpha" in stats:  # the penalty is then on slopes in sds of x and of y
        response_sd = np.linalg.norm(problem.targets) / np.sqrt(problem.moments.weight)
        units = problem.moments.sd[:2] / (response_sd or 1.0)
    contour = _penalty_contour(slopes * units, l1_ratio) / units
    name = {0.0: "L2", 1.0: "L1"}.get(l1_ratio, "Elastic net")
    ax.fill(*contour.T, color=ORANGE, alpha=0.2, linewidth=0)
    ax.plot(*contour.T, color=ORANGE, linewidth=2, label=f"{name} penalty")
    ax.plot(*least, "+", color=BLUE, markersize=10, markeredgewidth=2, label="Least squares")
    ax.plot(*slopes, "o", color="#222222", label="This fit", zorder=5)
    for rule in (ax.axhline, ax.axvline):
        rule(0, color=GREY, linewidth=0.8, zorder=0)
    if frame.share_units(scales):
        ax.set_aspect("equal", adjustable="datalim")
    across, up = (f"Slope of {label(column)}" for column in layout.names)
    return finish(ax, across, up)


def _penalty_contour(slopes: Vector, l1_ratio: float) -> Matrix:
    """Trace where l1_ratio |b|₁ + (1 - l1_ratio) |b|² / 2 has the value that it has at `slopes`."""
    level = l1_ratio * np.abs(slopes).sum() + (1 - l1_ratio) * (slopes @ slopes) / 2
    if level == 0:
        return 0 * _CIRCLE
    # Along each direction that is a quadratic in the radius.
    linear = l1_ratio * np.abs(_CIRCLE).sum(axis=1)
    radii = 2 * level / (linear + np.sqrt(linear**2 + 2 * (1 - l1_ratio) * level))
    return np.asarray(radii[:, None] * _CIRCLE)
