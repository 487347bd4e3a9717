"""The coefficients with their intervals, alone or beside their priors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import ndtri

from linbayes.common import checks
from linbayes.common.arrays import Matrix, Vector, dense
from linbayes.common.columns import resolve_name
from linbayes.core.families.curves.tangent import CurveLayout
from linbayes.core.fits.fit import Fit
from linbayes.core.methods.method import Method
from linbayes.core.summaries.layout import INTERCEPT, Layout
from linbayes.errors import InputError
from linbayes.formula.design import Design
from linbayes.formula.terms.interaction import name_of
from linbayes.io.interop import Data
from linbayes.model.fitted import Fitted, state_of
from linbayes.model.state import State
from linbayes.model.views.classifier import Estimator
from linbayes.model.views.sample import as_chunk, thinned

MOST_TERMS = 25


def method_fit_and_layout(model: Fitted | Estimator) -> tuple[Method[Any], Fit, Layout]:
    """Return the method, the fit and the layout of a model, or of one of our estimators."""
    if isinstance(model, Fitted):
        state = state_of(model)
        return state.method, state.fit, state.layout
    if not hasattr(model, "_fit"):
        raise InputError("This plot needs a fitted linbayes model or estimator.")
    return model._fitted_by, model._fit, model._layout


@dataclass(frozen=True, kw_only=True)
class Slopes:
    """The clearest of a model's `n_slopes` slopes. Matrices are (outcomes, terms)."""

    terms: list[str]
    outcomes: list[str | None]  # the classes or responses, or one None
    estimate: Matrix
    lower: Matrix
    upper: Matrix
    n_slopes: int
    has_intervals: bool
    are_class_means: bool  # as a Gaussian classifier has, in place of slopes
    per_sd: bool  # each is the effect of one sd of its column
    share_columns: bool  # some can't be read alone, as in an interaction


def clearest_slopes(model: Fitted | Estimator, data: Data, level: float) -> Slopes:
    """Return the slopes with the largest |z|, scaled by their columns' sds in any data."""
    _, fit, layout = method_fit_and_layout(model)
    table = fit.every_coefficient(layout, level)
    terms = list(dict.fromkeys(table["term"]))
    labels = table.get("class") or table.get("response") or table.get("cause") or [None]
    outcomes = list(dict.fromkeys(labels))
    are_class_means = "sd" in table
    share_columns = (
        not are_class_means and isinstance(model, Fitted) and _share_columns(state_of(model).design)
    )
    sds = None
    if data is not None and not (
        are_class_means or share_columns or isinstance(layout, CurveLayout)
    ):
        sds = _column_sds(state_of(model), data)
    estimate, lower, upper, error = (
        table[name].reshape(len(outcomes), -1) * (1.0 if sds is None else sds)
        for name in ("estimate", "lower", "upper", "std_error")
    )
    has_intervals = bool(np.isfinite(table["lower"]).any())
    with np.errstate(divide="ignore", invalid="ignore"):
        clarity = np.nan_to_num(np.abs(estimate / error if has_intervals else estimate)).max(axis=0)
    not_slopes = (INTERCEPT, *layout.lines, *layout.terms[: len(layout.cuts)])
    if isinstance(layout, CurveLayout):  # whose parameters differ in units far more than effects do
        levels = tuple(terms[parameter.plain.start] for parameter in layout.curve.parameters)
        not_slopes = levels if len(levels) < len(terms) else ()
    slopes = [index for index, term in enumerate(terms) if term not in not_slopes] or [0]
    shown = sorted(sorted(slopes, key=lambda index: -clarity[index])[:MOST_TERMS])
    return Slopes(
        terms=[terms[index] for index in shown],
        outcomes=outcomes,
        estimate=estimate[:, shown],
        lower=lower[:, shown],
        upper=upper[:, shown],
        n_slopes=len(slopes),
        has_intervals=has_intervals,
        are_class_means=are_class_means,
        per_sd=sds is not None,
        share_columns=share_columns,
    )


def _share_columns(design: Design) -> bool:
    """Say whether some coefficients can't be read alone, as in an interaction or a polynomial."""
    terms = design.coding.terms
    n_terms_with: Counter[str] = Counter()
    for term in terms:
        n_terms_with.update({name for factor in term for name in factor.node.columns()})
    return any(
        len(term) > 1
        or term[0].basis
        or max(n_terms_with[name] for name in term[0].node.columns()) > 1
        for term in terms
        if not term[0].node.is_penalised and name_of(term) not in design.within_smooths
    )


def _column_sds(state: State, data: Data) -> Vector | None:
    """Return the sd of each coefficient's column, with 1 for the intercept and any cut points."""
    layout = state.design.layout
    if not layout.n_slopes:
        return None
    x = state.design.encode(as_chunk(thinned(state, data))).x[:, : layout.n_plain]
    sds = np.append(1.0, dense(x).std(axis=0))[layout.reported]
    return np.concatenate([np.ones(len(state.layout.cuts)), sds])


@dataclass(frozen=True)
class PosteriorsInPriorUnits:
    """Coefficients' posteriors, in prior sds from the prior's mean."""

    names: list[str]
    estimate: Vector
    lower: Vector
    upper: Vector
    prior_half_width: float  # of every prior's interval, in those units
    unscaled_estimate: Vector


def posteriors_in_prior_units(
    state: State, terms: Sequence[str] | None, level: float
) -> PosteriorsInPriorUnits:
    """Return the coefficients with proper priors that have learned least from the rows."""
    level = checks.interval_level(level)
    if isinstance(state.layout, CurveLayout) and state.method.bayesian:
        raise InputError("This plot is not for a curve, whose summary lists its priors.")
    state.require_one_hazard()
    regression = state.fit.regression
    priors = None if regression is None else regression.coefficient_priors(state.layout)
    if priors is None:
        raise InputError(
            "This plot needs a Bayesian model with its prior. Refit one from an old file."
        )
    posterior = state.fit.coefficients(state.layout, level)
    means, sds = np.asarray(priors["mean"]), np.asarray(priors["sd"])
    names = list(priors["term"])
    if terms is None:
        wanted = set(names) - {INTERCEPT, *state.layout.lines}
    else:
        known = dict.fromkeys(names)
        listed = [terms] if isinstance(terms, str) else terms
        wanted = {resolve_name(term, known, " among the coefficients") for term in listed}
    rows = np.flatnonzero(np.isin(names, list(wanted)) & np.isfinite(sds) & (sds > 0))
    if not len(rows):
        raise InputError("None of these coefficients has a proper prior to draw.")
    least_learned = np.argsort(-posterior["std_error"][rows] / sds[rows], kind="stable")
    rows = np.sort(rows[least_learned[:MOST_TERMS]])
    estimate, lower, upper = (
        (posterior[key][rows] - means[rows]) / sds[rows] for key in ("estimate", "lower", "upper")
    )
    outcomes = priors.get("class") or priors.get("response")
    return PosteriorsInPriorUnits(
        [f"{outcomes[row]}: {names[row]}" if outcomes else names[row] for row in rows],
        estimate,
        lower,
        upper,
        float(ndtri((1 + level) / 2)),
        posterior["estimate"][rows],
    )
