"""Plots in matplotlib's manner: each takes an optional `ax`, and returns the axes it drew on.

A `model` is one from `linbayes.fit`, and `data` is anything that `fit` reads, with the same
options for reading it. Where it says so, a fitted estimator serves too, with ``(X, y)`` as its
data. Large data is thinned.
"""

from linbayes.plot.classes import densities, regions
from linbayes.plot.curves import curve, errors
from linbayes.plot.estimates import coefficients, comparison, path
from linbayes.plot.forecasts import forecast
from linbayes.plot.next_steps import best, plan
from linbayes.plot.over_time import components
from linbayes.plot.penalties import penalty
from linbayes.plot.priors import prior
from linbayes.plot.questions import effects, explanation
from linbayes.plot.ratios import hazard_ratio
from linbayes.plot.schoenfeld import schoenfeld
from linbayes.plot.scores import calibration, net_benefit, residuals, roc, thresholds
from linbayes.plot.simulated import quantile_residuals, simulations
from linbayes.plot.surfaces import surface
from linbayes.plot.survival import survival
from linbayes.plot.terms import basis, groups, smooth

__all__ = [
    "basis",
    "best",
    "calibration",
    "coefficients",
    "comparison",
    "components",
    "curve",
    "densities",
    "effects",
    "errors",
    "explanation",
    "forecast",
    "groups",
    "hazard_ratio",
    "net_benefit",
    "path",
    "penalty",
    "plan",
    "prior",
    "quantile_residuals",
    "regions",
    "residuals",
    "roc",
    "schoenfeld",
    "simulations",
    "smooth",
    "surface",
    "survival",
    "thresholds",
]
