"""`fit`: from a formula and data to a model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from linbayes.core.common.columns import Kind
from linbayes.core.common.notices import Notice, announce
from linbayes.core.inference.importance import CHECK_DRAWS
from linbayes.core.methods import registry
from linbayes.core.methods.options import SHARED
from linbayes.core.methods.registry import check_name
from linbayes.model.model import Model
from linbayes.model.planning import Plan
from linbayes.model.rows import UsableRows
from linbayes.model.state import State
from linbayes.sources.frames import Data, is_pandas
from linbayes.sources.opening import open_table
from linbayes.sources.reading import Reading


def fit(
    formula: str, data: Data, model: str = "auto", *, weights: str | None = None, **options: Any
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
    classify, options = registry.classifies(name, options), dict(options)
    baseline, event, loo, check = (options.pop(option.name, option.default) for option in SHARED)
    if not options.pop("fit_intercept", True) and plan.formula.intercept:
        plan = Plan(f"{plan.text} - 1", plan.table, plan.weights)
    if name != "auto":
        registry.make_method(name, options)  # a bad option is refused before any rows are read
    rows = UsableRows(plan.table, {**(also or {}), **plan.kinds}, plan.weights, measure=True)
    counts = options.get("weight_type", "count") == "count"
    design = plan.settle(rows, classify, counts=counts, baseline=baseline or {}, event=event)
    name = registry.AUTO[bool(design.classes)] if name == "auto" else name
    method = registry.make_method(name, options).for_classes(design.classes)
    if design.layout.recoding is not None and plan.formula.intercept:
        design = replace(design, centre_powers=method.centres_powers(design.layout))
    loo = loo or (also is not None and registry.MODELS[name].loo)
    source = rows.source(design)
    source = source.kept() if loo or check or method.rereads() else source
    found, seen = method.run(source, loo=loo), rows.census()
    return State(
        design,
        plan.weights,
        method,
        found,
        seen.n_dropped,
        (*plan.notices, *_idle_options(options, plan.weights)),
        method.check(found, source, CHECK_DRAWS, 0) if check else None,
        dict(seen.missing),
        {column: seen.extents[column].reach() for column in design.measured},
    )


def _idle_options(options: Mapping[str, Any], weights: str | None) -> Iterator[Notice]:
    if "cv" in options and options.get("alpha") != "cv":
        yield Notice("data", 'cv has no effect, because alpha is not "cv".')
    if options.get("weight_type") == "precision" and weights is None:
        yield Notice("data", "weight_type has no effect, because no weights were given.")
