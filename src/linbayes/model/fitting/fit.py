"""From a plan, a model's name and its options to the fitted state."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from linbayes.core.common.columns import Kind
from linbayes.core.common.notices import Notice
from linbayes.core.common.row_design import RowDesign, unknown_weight_type
from linbayes.core.families.gaussian import Gaussian
from linbayes.core.fits.fit import Fit, of_numbers
from linbayes.core.inference.check import CHECK_DRAWS
from linbayes.core.methods import registry
from linbayes.core.methods.method import Method, checkable
from linbayes.core.methods.options import FORMULAS, SE, SHARED
from linbayes.core.methods.size import require_room
from linbayes.core.summaries.average import Average
from linbayes.core.summaries.blocks import Source
from linbayes.errors import InputError
from linbayes.formula.design import Design
from linbayes.model.batches import Batches
from linbayes.model.fitting.aliasing import too_few_for_slopes
from linbayes.model.fitting.counts import looks_like_count
from linbayes.model.fitting.events import require_events, with_baseline, with_finer_baseline
from linbayes.model.fitting.growth import can_grow, fit_growing
from linbayes.model.fitting.levels import TooManyClasses
from linbayes.model.fitting.noiseless_levels import require_scatter
from linbayes.model.fitting.origins import with_near_origins
from linbayes.model.fitting.own_means import with_own_means
from linbayes.model.fitting.planning import Plan
from linbayes.model.fitting.series import series_notices
from linbayes.model.fitting.small_weights import blaming_small_weights, with_small_weights_said
from linbayes.model.fitting.statuses import learn_statuses
from linbayes.model.fitting.survival_tables.lengths import require_events_after_zero
from linbayes.model.fitting.survival_tables.refusal import require_sound_survival
from linbayes.model.imputation.missing_values import fillable_names
from linbayes.model.imputation.shapes import mostly_empty
from linbayes.model.rows import Census, UsableRows, no_trials
from linbayes.model.state import State
from linbayes.model.subjects.spans import joined, with_subjects_counted
from linbayes.sources.tables import Table


def plan_for(formula: str, table: Table, weights: str | None, options: Mapping[str, Any]) -> Plan:
    given = {option.name: options.get(option.name) for option in FORMULAS}
    further = {name: text for name, text in given.items() if isinstance(text, str)}
    if (errors := options.get(SE.name)) is not None:
        SE.check(SE.name, errors)
        if weights is not None:
            raise InputError(
                "se already says how much each row counts. Give it or weights, not both."
            )
    row_design = RowDesign.of(weights, options)
    if row_design.weights is None:
        row_design = replace(row_design, weight_type="count")
    return Plan(formula, table, row_design, further, options.get("censored"))


def fit_plan(
    plan: Plan, name: str, options: Mapping[str, Any], also: Mapping[str, Kind] | None = None
) -> State:
    """For a comparison, `also` holds the other formulas' columns, which a row needs as well."""
    if name == "auto" and options.get("order") is not None:
        name = "bayes-ordinal"
    classify, options = registry.classifies(name, options), dict(options)
    baseline, event, loo, impute, check, _ = (
        options.pop(each.name, each.default) for each in SHARED
    )
    if not isinstance(impute, bool | np.bool_):
        raise InputError("impute must be True or False.")
    if impute and also is not None:
        raise InputError(
            "compare needs the same complete rows for each formula. With impute, use validate."
        )
    if not options.pop("fit_intercept", True) and plan.formula.intercept:
        plan = replace(plan, text=f"{plan.text} - 1", notices=[])
    row_design = plan.row_design
    # A bad option is refused before any rows are read.
    if name != "auto":
        registry.make_method(name, options, row_design)
    response, *others = plan.formula.responses
    may_count = not (classify or others) and plan.kinds.get(response.name) == "number"
    kinds, watched = {**(also or {}), **plan.needed}, response.name if may_count else None
    optional = fillable_names(plan.blank(), row_design.columns) if impute else []
    rows = UsableRows(
        plan.table,
        kinds,
        row_design,
        measure=True,
        watched=watched,
        optional=optional,
        nullable=plan.nullable,
    )
    unsaid = options.get("weight_type") is None and options.get(SE.name) is None
    if (
        row_design.weights
        and unsaid
        and not (registry.is_logistic(name) and plan.is_proportion(rows))
    ):
        raise unknown_weight_type(row_design.weights)
    if impute:
        from linbayes.model.fitting.finding_traits import with_traits_shared

        rows, traits, n_shared = with_traits_shared(plan.blank(), rows)
        plan.table = rows.table
    require_sound_survival(plan, rows)
    learn_statuses(plan, rows)
    rows = joined(plan.blank(), rows) if row_design.subject else rows
    if row_design.sets_errors or options.get("errors") == "robust":  # which take a second pass
        rows.keep()
    imputer = None
    if impute:
        from linbayes.model.imputation.imputer import MOST_COLUMNS, Imputer

        trials = registry.is_logistic(name) and plan.is_proportion(rows)
        imputer = Imputer.of(plan.blank(), rows, counts=row_design.copies and not trials)
        rows = imputer.rows
        if imputer.n_filled and (loo or check):
            raise InputError("loo and check need complete rows. With impute, use validate.")
    try:
        design = plan.settle(
            rows,
            classify,
            baseline=baseline or {},
            event=event,
            proportions=registry.is_logistic(name),
            ordinal=name in registry.MODELS and registry.MODELS[name].ordinal,
            order=options.get("order"),
        )
    except TooManyClasses as error:
        if name == "auto" and check and event is None:  # which alone made it a classifier
            raise InputError(
                f"check tests an approximate posterior. {response.name} is a measurement, whose "
                "default model, bayes-linear, has an exact one. Leave check out, or name a model "
                "such as bayes-gamma or bayes-student."
            ) from error
        raise
    if name == "auto":
        name = registry.automatic(classes=bool(design.classes), censored=design.censored)
    method = registry.make_method(name, options, row_design).for_classes(design.classes)
    if design.censored:
        method = method.for_censored(design.censored)
        require_events_after_zero(design, method.response_family.response, rows)
        design = with_baseline(design, method, rows)
        if not registry.MODELS[name].bayesian:
            require_events(design, method, rows)
    if not registry.MODELS[name].bayesian:
        require_scatter(design, method, rows)
    method = method.for_terms(design.layout)
    layouts = design.layout, *design.layout.formulas.values()
    if any(own.recoding is not None for own in layouts) and plan.formula.intercept:
        design = replace(design, centre_powers=method.centres_powers(design.layout))
    design = with_near_origins(design, method, rows, rows.row_counts(design))
    require_room(method, design.layout, plan.n_rows)
    loo = loo or (also is not None and method.has_leave_one_out() and not row_design.sampled)
    doubled, empty, log_ways = rows.trials(design)

    def source_of(design: Design, own: UsableRows) -> tuple[Source, Callable[[], Average | None]]:
        source, average = own.averaged_source(design, method.response_family)
        return source.kept() if loo or check or method.rereads() else source, average

    def own_fit(design: Design, own: UsableRows) -> tuple[Fit, Average | None]:
        source, average = source_of(design, own)
        return method.run(source, loo=loo), average()

    def finished(fit: Fit, design: Design, own: UsableRows) -> Fit:
        if row_design.sampled or method.sandwiched:
            from linbayes.model.fitting.robust import under_design

            fit = under_design(fit, method, design, own)
        return fit.with_trials(doubled, log_ways) if design.has_trials else fit

    def fit_to(design: Design, own: UsableRows) -> tuple[Fit, Average | None]:
        fit, average = own_fit(design, own)
        return finished(fit, design, own), average

    imputation, too_coarse = None, list[Notice]()
    counted_rows = row_design.copies and plan.weights is not None
    with blaming_small_weights(design, rows) if counted_rows else nullcontext():
        fit_with = partial(own_fit, own=rows)
        if imputer is None:
            design, (found, average), too_coarse = fit_growing(design, method, rows, fit_with)
            if (finer := with_finer_baseline(design, method, rows, found)) is not None:
                design, (found, average) = finer, fit_with(finer)
            found = finished(found, design, rows)
        else:
            if can_grow(design):
                design, _, too_coarse = fit_growing(design, method, rows, fit_with, MOST_COLUMNS)
            found, imputation, average = imputer.fitted(design, method, partial(fit_to, design))
            if (finer := with_finer_baseline(design, method, rows, found)) is not None:
                design = finer
                found, imputation, average = imputer.fitted(design, method, partial(fit_to, design))
    found = with_small_weights_said(design, found) if counted_rows else found
    found, seen = with_subjects_counted(found, rows), rows.census()
    checked = None
    if check:
        checked = checkable(method).check(found, source_of(design, rows)[0], CHECK_DRAWS, 0)
    state = State(
        design,
        method,
        found,
        seen.n_dropped,
        (
            *plan.table.notices,
            *dict.fromkeys(plan.notices),
            *(mostly_empty(imputer.n_filled, imputer.n_rows) if imputer else ()),
            *_idle_options(options, plan.weights),
            *no_trials(empty),
            *too_coarse,
            *series_notices(design, found),
            *_unreplicated_slopes(design, method, found),
            *_counts_below_zero(design, method, found, seen),
        ),
        checked and replace(checked, log_evidence=checked.log_evidence + log_ways),
        dict(seen.missing),
        {name: seen.extents[name].reach() for name in design.measured if name in seen.extents},
        average,
        plan.table.habits(design.kinds),
        imputation and replace(imputation, traits=traits, n_shared=n_shared),
        Batches().added(seen.trace),
    )
    return with_own_means(state, rows)


def _unreplicated_slopes(design: Design, method: Method[Any], fit: Fit) -> list[Notice]:
    if method.response_family.spread is None:
        return []
    return [] if method.known_sigma else too_few_for_slopes(design.layout, fit.n)


def _counts_below_zero(design: Design, method: Method[Any], fit: Fit, seen: Census) -> list[Notice]:
    if design.classes or method.response_family != Gaussian() or not (seen.whole and seen.lowest):
        return []
    name, rows = design.layout.outcomes[0], seen.lowest[0][1]
    rows = rows.filter(design.nullable.complete(rows))
    extent = seen.extents[name]
    if not len(rows) or fit.no_intervals or fit.precisions:
        return []
    if not looks_like_count(name, extent.low, extent.mean, extent.high):
        return []
    if not (of_numbers(fit).laws(design.encode(rows))[0].interval(0.95)[0] < 0).any():
        return []
    text = (
        f"{name} holds whole numbers from 0 up, and this model's 95% intervals for it go below "
        "zero. If it is a count, use poisson, negbin, bayes-poisson or bayes-negbin."
    )
    return [Notice("data", text)]


def _idle_options(options: Mapping[str, Any], weights: str | None) -> Iterator[Notice]:
    if options.get("cv") is not None and "cv" not in (options.get("alpha"), options.get("C")):
        yield Notice("data", 'cv has no effect, because alpha is not "cv".')
    if options.get("weight_type") not in (None, "count") and weights is None:
        yield Notice("data", "weight_type has no effect, because no weights were given.")
