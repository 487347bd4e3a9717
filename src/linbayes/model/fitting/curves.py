"""The steps of a fit that are a curve's own: its formulas, its refusals, and its search."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from linbayes.common.columns import Chunk
from linbayes.core.families.curves.tangent import CurvePoint
from linbayes.core.fits.curves import CurveFit
from linbayes.core.methods import registry
from linbayes.core.methods.curves.fitting import UndefinedStart, fit_curve
from linbayes.core.methods.method import Method
from linbayes.core.summaries.blocks import Source
from linbayes.errors import InputError, listing, quoted, suggestion
from linbayes.formula import evaluate
from linbayes.formula.curves.design import CurveDesign, names_in
from linbayes.formula.curves.parser import CurveFormula
from linbayes.formula.parser import Formula
from linbayes.model.data.complete_rows import UsableRows
from linbayes.model.spec import Spec

_FAMILIES = ("gaussian", "student", "poisson", "negbin", "gamma", "beta", "binomial")
_INSTEAD = {
    "lognormal": "For noise in proportion to the mean, use gamma or bayes-gamma.",
    "weibull": "For noise in proportion to the mean, use gamma or bayes-gamma.",
}
_OTHER_MODELS = (
    "Use ols, reml, tobit, poisson, negbin, gamma, beta or logistic, or one of the Bayesian models "
    "that go with those."
)
# The options that a curve can't go with, each with the reason.
_REFUSED = {
    "zeros": "A curve gives the mean of all the rows.",
    "hurdle": "A curve gives the mean of all the rows.",
    "link": "A curve gives the mean itself, so a link would change nothing.",
    "predictive": "A curve's probabilities are averaged over its posterior.",
    "C": "To hold a curve's parameters back, state a prior in bayes-logistic.",
    "l1_ratio": "To hold a curve's parameters back, state a prior in bayes-logistic.",
}


def require_fittable(spec: Spec, formula: CurveFormula) -> None:
    """Refuse the models and the options that a curve can't have, before any row is read."""
    if (name := spec.named_model) is not None:
        entry = registry.MODELS[name]
        if entry.likelihood not in _FAMILIES or name in ("ridge", "lasso"):
            advice = _INSTEAD.get(entry.likelihood, _OTHER_MODELS)
            raise InputError(f"The {name} model takes no curve. {advice}")
    if formula.responses[0].is_survival:
        raise InputError(
            "A curve takes no Surv(). For values beyond a limit, write between(lo, hi)."
        )
    for option in (option for option in _REFUSED if spec.options.get(option) is not None):
        raise InputError(f"A curve takes no {option}. {_REFUSED[option]}")
    if (prior := spec.options.get("prior")) not in (None, "weak") and not hasattr(prior, "terms"):
        raise InputError("The prior of a curve is the default or a Prior.")
    if spec.impute:
        raise InputError(
            "A curve takes no impute. Leave the incomplete rows out, or write fill(x) for a column."
        )
    if spec.check:
        raise InputError(NO_CHECK)
    if not spec.fit_intercept:
        raise InputError("A curve has no intercept to leave out. Drop fit_intercept.")


NO_CHECK = (
    "check is not for a curve. Where its posterior is small enough to test, the fit has already "
    "corrected it by importance sampling, and its summary says so."
)


def parameter_formulas(
    texts: dict[str, str], curve: CurveFormula, parse: Callable[[str], Formula]
) -> dict[str, Formula]:
    """Parse each parameter's formula, and refuse the terms that a parameter can't have."""
    formulas: dict[str, Formula] = {}
    for key, text in texts.items():
        for name in names_in(key):
            if name not in curve.function.names:
                raise InputError(
                    f"parameters names {quoted(name)}, which the curve doesn't fit. "
                    + suggestion(name, curve.function.names)
                )
            if name in formulas:
                raise InputError(f"parameters gives {name} two formulas.")
            formulas[name] = parse(f"{curve.responses[0].text} {text}")
            _require_plain_terms(name, formulas[name])
    if "noise" in formulas:
        raise InputError("A parameter with a formula can't be called noise. Rename it.")
    return formulas


def _require_plain_terms(name: str, formula: Formula) -> None:
    if formula.visits:
        raise InputError(
            f"A curve can't go with {formula.visits.text}. Give {name} a random effect for each "
            "subject, as in (1 | id)."
        )
    for node in formula.factors():
        is_refused = node.is_offset or node.is_strata or node.is_series or node.is_flexible
        if is_refused or node.is_holiday or node.options.get("shape"):
            raise InputError(
                f"The formula of {name} can't have {node.text}. It takes numbers, categories, "
                "groups and free smooths."
            )


def fitted_curve(
    design: CurveDesign, method: Method[Any], rows: UsableRows
) -> tuple[CurveDesign, CurveFit, Source]:
    """Return the design that touches the curve at the estimates, the fit, and the rows in it."""
    if len(design.classes) > 2:
        raise InputError(
            f"A curve gives one mean or probability, and {design.layout.response} has "
            f"{len(design.classes)} classes. Model one class against the rest."
        )
    design = design if design.point is None else replace(design, point=None)
    source = rows.source(design, method.response_family)
    try:
        fit, point, tangent = fit_curve(method, source, design.start)
    except UndefinedStart as error:
        where = rows.parts.fold(partial(_undefined_row, design, error.point), _first)
        raise _undefined_start(design, error.point, where or ["some row"]) from None
    return design.at(point), fit, tangent


def _first(left: list[str], right: list[str]) -> list[str]:
    return left or right


def _undefined_row(design: CurveDesign, point: CurvePoint, chunk: Chunk) -> list[str]:
    """Name the first row, if any, in which the curve or its derivatives are not finite."""
    offset = design.encode(chunk).tangent(point, design.layout.curve.under(point.link)).offset
    assert offset is not None
    undefined = np.flatnonzero(~(np.abs(offset) < 1e150))[:1]
    return [evaluate.row_of(design.formula.node, chunk, int(at)) for at in undefined]


def _undefined_start(design: CurveDesign, point: CurvePoint, where: Sequence[str]) -> InputError:
    values = listing(f"{name} = {value:g}" for name, value in design.start.items())
    wanted = {"log": "finite and above 0", "logit": "between 0 and 1"}.get(point.link, "finite")
    return InputError(
        f"At its start{f', {values},' if values else ''} the curve is not {wanted} in {where[0]}, "
        "or its slope in a parameter is not finite. Give other values in start, or drop such rows."
    )
