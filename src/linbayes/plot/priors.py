"""Each coefficient's prior beside its posterior."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from linbayes.display.figure_text import label, percent
from linbayes.model.fitted import Fitted, state_of
from linbayes.model.views.coefficients import posteriors_in_prior_units
from linbayes.plot.style import BLUE, GREY, axes, finish


def prior(
    model: Fitted,
    terms: Sequence[str] | None = None,
    *,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """Draw each coefficient's posterior interval over that of its prior, for a Bayesian model.

    Each line is in sds of its own prior, so terms in any units can be compared, and is labelled
    with the estimate in its own units. A posterior that is nearly as wide as its prior has learned
    little from the rows. One that lies outside it is in conflict with it. By default the terms are
    the 25 that have learned least. A flat prior can't be drawn.

    Examples
    --------
    >>> import linbayes as lb
    >>> model = lb.fit("y ~ x", {"x": [1, 2, 3, 4, 5], "y": [1.2, 3.9, 5.3, 8.1, 9.4]})
    >>> [text.get_text() for text in prior(model).get_yticklabels()]
    ['x']
    """
    view = posteriors_in_prior_units(state_of(model), terms, level)
    n_terms = len(view.names)
    ax = axes(ax, max(2.6, 1.4 + 0.3 * n_terms))
    heights = np.arange(n_terms)
    half_width = view.prior_half_width
    ax.hlines(heights, -half_width, half_width, color=GREY, alpha=0.35, linewidth=9, label="Prior")
    ax.hlines(heights, view.lower, view.upper, color=BLUE, linewidth=2.5, label="Posterior")
    ax.plot(view.estimate, heights, "o", color=BLUE, markersize=4)
    for height, end, estimate in zip(heights, view.upper, view.unscaled_estimate, strict=True):
        text = f"{estimate:.3g}"
        ax.annotate(text, (end, height), (4, 0), textcoords="offset points", va="center", size=8)
    ax.set_yticks(heights, [label(name, 26) for name in view.names])
    ax.set_ylim(n_terms - 0.5, -0.5)
    return finish(ax, f"Prior sds from the prior's mean, {percent(level)} intervals", "")
