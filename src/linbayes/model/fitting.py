"""`fit`: from a formula and data to a model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from linbayes.core import methods
from linbayes.core.columns import Kind
from linbayes.core.decision.loss import class_priors
from linbayes.core.gaussian.estimate import GaussianClasses
from linbayes.core.logistic.check import check_posterior
from linbayes.core.notices import Notice, announce
from linbayes.errors import InputError
from linbayes.formula.design import Design
from linbayes.model.kinds import (
    CLASSIFIERS,
    METHODS,
    can_centre_powers,
    check_name,
    make_method,
    options_classify,
    reads_rows_again,
)
from linbayes.model.model import Model
from linbayes.model.planning import Plan
from linbayes.model.rows import Rows
from linbayes.model.state import State
from linbayes.sources.frames import is_pandas
from linbayes.sources.opening import open_table
from linbayes.sources.reading import Reading


def fit(
    formula: str, data: Any, model: str = "auto", *, weights: str | None = None, **options: Any
) -> Model:
    """Fit a model to a table.

    Parameters
    ----------
    formula : str
        Such as ``"low ~ age + poly(weight, 2) + race * smoke"``.
    data : path, glob, frame or dict of columns
        CSV, Parquet or Excel files; a polars, pandas, Arrow or Dask frame.
    model : str
        "ols", "ridge", "lasso", "bayes-linear", "logistic", "bayes-logistic", "gaussian", "lda"
        or "qda". "auto" is "bayes-logistic" for a response of text, booleans or two whole numbers,
        and otherwise "bayes-linear". An option that only one of them takes settles it.
    weights : str or None
        The column of weights, which are counts.
    **options
        The matching estimator's options (but `C` is infinite by default); ``baseline={column:
        level}``; ``event=label``; ``check=True`` to test a logistic posterior; and the reading
        options `sheet`, `encoding`, `separator`, `decimal`, `date_format` and `skip_rows`.

    Examples
    --------
    >>> data = {"dose": [1, 2, 3, 4, 5], "effect": [2.1, 3.9, 6.2, 7.8, 10.1]}
    >>> fit("effect ~ dose", data, "ols").coefficients()["estimate"].round(2).to_list()
    [0.05, 1.99]
    """
    check_name(model)
    table = open_table(data, Reading.take_from(options))
    state = fit_plan(Plan(formula, table, weights), model, options)
    announce([*state.notices, *state.fit.notices])
    return Model(state, pandas=is_pandas(data), inputs=table.paths)


def fit_plan(
    plan: Plan, name: str, options: Mapping[str, Any], also: Mapping[str, Kind] | None = None
) -> State:
    """For a comparison, `also` holds the other formulas' columns, which a row needs as well."""
    classify = options_classify(options) if name == "auto" else name in CLASSIFIERS
    options = dict(options)
    baseline, event = options.pop("baseline", None) or {}, options.pop("event", None)
    loo, check = options.pop("loo", False), options.pop("check", False)
    if not options.pop("fit_intercept", True) and plan.formula.intercept:
        plan = Plan(f"{plan.text} - 1", plan.table, plan.weights)
    if name != "auto":
        make_method(name, options)  # a bad option is refused before any rows are read
    if METHODS.get(name) is GaussianClasses and not plan.formula.intercept:
        raise InputError("A Gaussian classifier has no intercept to remove.")
    rows = Rows(plan.table, {**(also or {}), **plan.kinds}, plan.weights, measure=True)
    design = plan.settle(
        rows,
        classify,
        counts=options.get("weight_type", "count") == "count",
        baseline=baseline,
        event=event,
    )
    if name == "auto":
        name = "bayes-logistic" if design.classes else "bayes-linear"
    if check and name != "bayes-logistic":
        raise InputError("check tests an approximate posterior, which only bayes-logistic has.")
    method = _with_plain_priors(make_method(name, options), design)
    centred = plan.formula.intercept and can_centre_powers(method, design.layout)
    design = replace(design, centre_powers=centred)
    loo = loo or (also is not None and name in ("ols", "ridge", "bayes-linear"))
    source = rows.source(design)
    source = source.kept() if loo or check or reads_rows_again(method) else source
    found = methods.run(method, source, loo=loo)
    verdict = check_posterior(found, source) if check else None
    seen = rows.census()
    notices = (*plan.notices, *_idle_options(options, plan.weights))
    return State(
        name,
        design,
        plan.weights,
        method,
        found,
        seen.n_dropped,
        notices,
        verdict,
        dict(seen.missing),
        {name: seen.extents[name].reach() for name in design.measured},
    )


def _idle_options(options: Mapping[str, Any], weights: str | None) -> Iterator[Notice]:
    if "cv" in options and options.get("alpha") != "cv":
        yield Notice("data", 'cv has no effect, because alpha is not "cv".')
    if options.get("weight_type") == "precision" and weights is None:
        yield Notice("data", "weight_type has no effect, because no weights were given.")


def _with_plain_priors(method: methods.Method, design: Design) -> methods.Method:
    """Class priors in any form become a list, which a model file can hold."""
    if not isinstance(method, GaussianClasses) or method.priors is None:
        return method
    return replace(method, priors=class_priors(method.priors, design.classes).tolist())
