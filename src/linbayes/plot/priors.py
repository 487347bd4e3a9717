"""Each coefficient's prior beside its posterior."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from scipy.special import ndtri

from linbayes.core.common import checks
from linbayes.core.common.columns import resolve_name
from linbayes.core.summaries.layout import INTERCEPT
from linbayes.errors import InputError
from linbayes.model.fitted import Fitted, state_of
from linbayes.plot.estimates import MOST_TERMS
from linbayes.plot.style import BLUE, GREY, axes, finish, label


def prior(
    model: Fitted,
    terms: Sequence[str] | None = None,
    *,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """Each coefficient's posterior interval, over that of its prior, for a Bayesian model.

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
    state, level = state_of(model), checks.interval_level(level)
    regression = state.fit.regression
    priors = None if regression is None else regression.coefficient_priors(state.layout)
    if priors is None:
        raise InputError(
            "This plot needs a Bayesian model with its prior. Refit one from an old file."
        )
    posterior = state.fit.coefficients(state.layout, level)
    means, sds = np.asarray(priors["mean"]), np.asarray(priors["sd"])
    names, outcomes = list(priors["term"]), priors.get("class") or priors.get("response")
    if terms is None:
        wanted = set(names) - {INTERCEPT, *state.layout.lines}
    else:
        known = dict.fromkeys(names)
        listed = [terms] if isinstance(terms, str) else terms
        wanted = {resolve_name(term, known, " among the coefficients") for term in listed}
    places = np.flatnonzero(np.isin(names, list(wanted)) & np.isfinite(sds) & (sds > 0))
    if not len(places):
        raise InputError("None of these coefficients has a proper prior to draw.")
    least_learned = np.argsort(-posterior["std_error"][places] / sds[places], kind="stable")
    places = np.sort(places[least_learned[:MOST_TERMS]])
    estimate, lower, upper = (
        (posterior[key][places] - means[places]) / sds[places]
        for key in ("estimate", "lower", "upper")
    )
    ax, heights = axes(ax, max(2.6, 1.4 + 0.3 * len(places))), np.arange(len(places))
    half_width = ndtri((1 + level) / 2)
    ax.hlines(heights, -half_width, half_width, color=GREY, alpha=0.35, linewidth=9, label="Prior")
    ax.hlines(heights, lower, upper, color=BLUE, linewidth=2.5, label="Posterior")
    ax.plot(estimate, heights, "o", color=BLUE, markersize=4)
    for height, end, place in zip(heights, upper, places, strict=True):
        text = f"{posterior['estimate'][place]:.3g}"
        ax.annotate(text, (end, height), (4, 0), textcoords="offset points", va="center", size=8)
    ticks = [f"{outcomes[p]}: {names[p]}" if outcomes else names[p] for p in places]
    ax.set_yticks(heights, [label(tick, 26) for tick in ticks])
    ax.set_ylim(len(places) - 0.5, -0.5)
    return finish(ax, f"Prior sds from the prior's mean, {100 * level:g}% intervals", "")
