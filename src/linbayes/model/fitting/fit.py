"""`fit`: from a formula and data to a model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass, replace
from typing import Any

from linbayes.core.common.columns import Kind
from linbayes.core.common.notices import Notice, announce
from linbayes.core.families.gaussian import Gaussian
from linbayes.core.fits.fit import Fit
from linbayes.core.inference.check import CHECK_DRAWS
from linbayes.core.methods import registry
from linbayes.core.methods.method import Method
from linbayes.core.methods.options import NOISE, SHARED
from linbayes.core.methods.registry import check_name
from linbayes.core.methods.size import require_room
from linbayes.formula.design import Design
from linbayes.model.fitting.aliasing import too_few_for_slopes
from linbayes.model.fitting.no_rows import blank_table, from_prior, has_no_rows
from linbayes.model.fitting.planning import Plan
from linbayes.model.model import Model
from linbayes.model.rows import Census, UsableRows, no_trials
from linbayes.model.state import State
from linbayes.sources.frames import Data, is_pandas
from linbayes.sources.opening import open_table
from linbayes.sources.reading import Reading
from linbayes.sources.tables import Table


def fit(
    formula: str, data: Data, model: str = "auto", *, weights: str | None = None, **options: Any
) -> Model:
    """Fit a model to a table.

    Parameters
    ----------
    formula : str
        Such as ``"low ~ age + poly(weight, 2) + race * smoke"``, or with a smooth and a group,
        ``"y ~ s(age) + (1 | site)"``.
    data : path, glob, frame or dict of columns
        CSV, Parquet or Excel files; a polars, pandas, Arrow or Dask frame. With a stated `prior`,
        None or a table with no rows gives the model of that prior alone.
    model : str
        For numbers: "bayes-linear", "ols", "ridge", "lasso", "reml" or "bayes-student". For counts
        and positive amounts: "poisson", "negbin" or "gamma", each also with "bayes-" before it. For
        classes: "bayes-logistic", "logistic", "gaussian", "lda" or "qda". "auto" is
        "bayes-logistic" for a response of text, booleans, trials or two whole numbers, and
        otherwise "bayes-linear". An option that only one of them takes settles it.
    weights : str or None
        The column of weights, which are counts.
    **options
        The matching estimator's options (but `C` is infinite by default); ``baseline={column:
        level}``; ``event=label``; ``noise="~ x"`` for noise that varies; ``errors="robust"`` or
        ``cluster=column``; ``check=True`` to test an approximate posterior; and the reading options
        `sheet`, `encoding`, `separator`, `decimal`, `date_format`, `skip_rows`, `missing`, `names`
        and `comment`.

    Examples
    --------
    >>> data = {"dose": [1, 2, 3, 4, 5], "effect": [2.1, 3.9, 6.2, 7.8, 10.1]}
    >>> fit("effect ~ dose", data, "ols").coefficients()["estimate"].round(2).to_list()
    [0.05, 1.99]
    """
    check_name(model)
    if data is None:
        data = blank_table(formula, options)
    table = open_table(data, Reading.take_from(options))
    plan = plan_for(formula, table, weights, options)
    if is_dataclass(options.get("prior")) and has_no_rows(table):
        state = from_prior(plan, model, options)
    else:
        state = fit_plan(plan, model, options)
    announce(n for n in (*state.notices, *state.fit.notices) if n not in table.notices)
    return Model(state, pandas=is_pandas(data), inputs=table.paths)


def plan_for(formula: str, table: Table, weights: str | None, options: Mapping[str, Any]) -> Plan:
    noise = options.get(NOISE.name)
    return Plan(
        formula, table, weights, noise if isinstance(noise, str) else None, options.get("cluster")
    )


def fit_plan(
    plan: Plan, name: str, options: Mapping[str, Any], also: Mapping[str, Kind] | None = None
) -> State:
    """For a comparison, `also` holds the other formulas' columns, which a row needs as well."""
    classify, options = registry.classifies(name, options), dict(options)
    baseline, event, loo, check = (options.pop(option.name, option.default) for option in SHARED)
    if not options.pop("fit_intercept", True) and plan.formula.intercept:
        plan = Plan(f"{plan.text} - 1", plan.table, plan.weights, plan.noise, plan.cluster)
    options |= {"cluster": plan.cluster} if plan.cluster else {}
    # A bad option is refused before any rows are read.
    sandwiched = name != "auto" and registry.make_method(name, options).sandwiched
    response, *others = plan.formula.responses
    may_count = not (classify or others) and plan.kinds.get(response.name) == "number"
    kinds, watched = {**(also or {}), **plan.needed}, response.name if may_count else None
    rows = UsableRows(plan.table, kinds, plan.weights, measure=True, watched=watched)
    if sandwiched:
        rows.keep()
    counts = options.get("weight_type", "count") == "count"
    design = plan.settle(
        rows,
        classify,
        counts=counts,
        baseline=baseline or {},
        event=event,
        proportions=name.endswith("logistic"),
    )
    name = registry.AUTO[bool(design.classes)] if name == "auto" else name
    method = registry.make_method(name, options).for_classes(design.classes)
    if design.layout.recoding is not None and plan.formula.intercept:
        design = replace(design, centre_powers=method.centres_powers(design.layout))
    require_room(method, design.layout, plan.n_rows)
    loo = loo or (also is not None and method.has_leave_one_out())
    source, average = rows.averaged_source(design, method.response_family, not counts)
    source = source.kept() if loo or check or method.rereads() else source
    found, seen = method.run(source, loo=loo), rows.census()
    if method.sandwiched:
        from linbayes.model.fitting.robust import with_robust_errors

        found = with_robust_errors(found, method, design, rows)
    doubled, empty, log_ways = rows.trials(design)
    found = found.with_trials(doubled, log_ways) if design.has_trials else found
    checked = method.check(found, source, CHECK_DRAWS, 0) if check else None
    return State(
        design,
        plan.weights,
        method,
        found,
        seen.n_dropped,
        (
            *plan.table.notices,
            *plan.notices,
            *_idle_options(options, plan.weights),
            *no_trials(empty),
            *_unreplicated_slopes(design, method, found),
            *_counts_below_zero(design, method, found, seen),
        ),
        checked and replace(checked, log_evidence=checked.log_evidence + log_ways),
        dict(seen.missing),
        {column: seen.extents[column].reach() for column in design.measured},
        average(),
        plan.table.habits(design.kinds),
    )


def _unreplicated_slopes(design: Design, method: Method[Any], fit: Fit) -> list[Notice]:
    if design.classes or not method.response_family.dispersion_name:
        return []
    return [] if getattr(method, "sigma", None) else too_few_for_slopes(design.layout, fit.n)


def _counts_below_zero(design: Design, method: Method[Any], fit: Fit, seen: Census) -> list[Notice]:
    if design.classes or method.response_family != Gaussian() or not (seen.whole and seen.lowest):
        return []
    name, rows = design.layout.outcomes[0], seen.lowest[0][1]
    if seen.extents[name].high < 2 or fit.no_intervals or fit.precisions:
        return []
    if not (fit.laws(design.encode(rows))[0].interval(0.95)[0] < 0).any():
        return []
    text = (
        f"{name} holds whole numbers from 0 up, and this model's 95% intervals for it go below "
        "zero. If it is a count, use poisson, negbin, bayes-poisson or bayes-negbin."
    )
    return [Notice("data", text)]


def _idle_options(options: Mapping[str, Any], weights: str | None) -> Iterator[Notice]:
    if "cv" in options and options.get("alpha") != "cv":
        yield Notice("data", 'cv has no effect, because alpha is not "cv".')
    if options.get("weight_type") == "precision" and weights is None:
        yield Notice("data", "weight_type has no effect, because no weights were given.")
