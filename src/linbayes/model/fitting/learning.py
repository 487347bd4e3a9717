"""Learning a design from the rows: its levels, classes, ranges, times and baseline hazard."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

from linbayes.common.labels import label_of
from linbayes.common.notices import Notice
from linbayes.core.methods import registry
from linbayes.core.methods.method import Method
from linbayes.core.methods.size import require_room
from linbayes.errors import InputError
from linbayes.formula import evaluate
from linbayes.formula.design import Design
from linbayes.formula.evaluate import Extent
from linbayes.formula.learning import Survey, Wanted, survey
from linbayes.formula.uses import smooths_by_splitter
from linbayes.model.data.complete_rows import UsableRows
from linbayes.model.fitting.aliasing import without_aliased_groupings
from linbayes.model.fitting.binding import BoundFormula
from linbayes.model.fitting.calendars import with_calendars
from linbayes.model.fitting.events import require_events, with_baseline
from linbayes.model.fitting.levels import Ordered, Ordering, TooManyClasses, baselines
from linbayes.model.fitting.margins import with_margins
from linbayes.model.fitting.nesting import with_nesting
from linbayes.model.fitting.noiseless_levels import require_scatter
from linbayes.model.fitting.origins import with_near_origins
from linbayes.model.fitting.responses import are_two_classes, is_class
from linbayes.model.fitting.series import lone_times, with_timelines
from linbayes.model.fitting.survival_tables.lengths import require_events_after_zero
from linbayes.model.fitting.varying import with_event_spread


class LearnedDesign(NamedTuple):
    """A design that is ready to encode rows, the method that suits it, and what to warn of."""

    design: Design
    method: Method[Any]
    notices: tuple[Notice, ...]


def named_method(bound: BoundFormula) -> Method[Any] | None:
    """Build the method, which checks its options. Return None if the response is to choose it."""
    name = bound.spec.named_model
    return registry.make_method(name, bound.spec.options, bound.row_design) if name else None


def automatic_method(bound: BoundFormula, design: Design) -> Method[Any]:
    """Build the method that "auto" stands for, given what the design found its response to be."""
    name = registry.automatic(classes=bool(design.classes), censored=design.censored)
    return registry.make_method(name, bound.spec.options, bound.row_design)


def learn(bound: BoundFormula, rows: UsableRows, method: Method[Any] | None) -> LearnedDesign:
    """Learn all that a design needs before it can encode a row. `method` is None for "auto"."""
    design, warnings, n_rows = _surveyed_design(bound, rows)
    notices = [Notice("data", text) for text in warnings]
    design = with_timelines(with_calendars(with_margins(design, rows), rows), rows)
    notices += lone_times(design)
    design, of_aliases = without_aliased_groupings(design, rows.parts)
    design = with_nesting(design, rows)

    method = (method or automatic_method(bound, design)).for_classes(design.classes)
    design = with_event_spread(design, method, rows)
    if design.censored:
        method = method.for_censored(design.censored)
        require_events_after_zero(design, method.response_family.response, rows)
        design = with_baseline(design, method, rows)
    if not method.bayesian:
        require_events(design, method, rows)
        require_scatter(design, method, rows)
    method = method.for_terms(design.layout)

    design = with_near_origins(_with_centred_powers(design, method), method, rows)
    require_room(method, design.layout, n_rows)
    return LearnedDesign(design, method, (*notices, *of_aliases))


def _surveyed_design(bound: BoundFormula, rows: UsableRows) -> tuple[Design, list[str], int | None]:
    """Return the design with its levels, classes and extents, and the warnings about those.

    The number of rows comes last. It is None if the formula needed no pass over them.
    """
    spec, response, classifies = bound.spec, bound.response, is_class(bound)
    factors = bound.design.wanted().labelled
    seen, extents = _survey(bound, rows, _wanted(bound, classifies))
    if classifies is None and are_two_classes(seen.few_values):
        classifies = True
        seen = replace(seen, levels=seen.levels | {response: set(map(label_of, seen.few_values))})
    if spec.event is not None and not classifies:
        raise InputError("event names a class, and this model is a regression.")

    firsts = baselines(spec.baseline, [*factors, response] if classifies else factors)
    ordering = Ordering(bound.table.schema, seen.levels, seen.n_rows, firsts)
    levels = {
        factor.text: ordering.levels(factor, swept=factor.name in bound.formula.swept)
        for factor in factors
    }
    classes = _classes(bound, ordering) if classifies else Ordered()
    design = replace(
        bound.design,
        levels={text: ordered.labels for text, ordered in levels.items()},
        extents=extents,
        classes=classes.labels,
        relative=spec.is_ordinal,
    )
    warnings = [text for ordered in (*levels.values(), classes) for text in ordered.warnings]
    return design, warnings, seen.n_rows or None


def _wanted(bound: BoundFormula, classifies: bool | None) -> Wanted:
    """Return what a survey must find, for the terms and for the response."""
    wanted, stored = bound.design.wanted(), bound.table.schema.kinds
    labelled = [node for node in wanted.labelled if not evaluate.is_boolean(node, bound.kinds)]
    if classifies and not bound.design.has_trials:
        labelled.append(bound.response)
    smooths = smooths_by_splitter(node for part in bound.formulas for node in part.factors())
    return replace(
        wanted,
        labelled=labelled,
        undecided=bound.response if classifies is None else None,
        splitting={by: term for by, term in smooths.items() if stored.get(by.value) == "number"},
    )


def _survey(
    bound: BoundFormula, rows: UsableRows, wanted: Wanted
) -> tuple[Survey, dict[str, Extent]]:
    """Make the pass that finds what is wanted, unless nothing is."""
    if not wanted:
        return Survey(0, {}, {}, set()), {}
    rows.keep()
    seen, extents = survey(rows.parts, bound.kinds, rows.row_counts(bound.design), wanted)
    if seen is None:
        raise rows.none_left()
    return seen, extents


def _classes(bound: BoundFormula, ordering: Ordering) -> Ordered:
    """Return the classes of a classifier's response, in the order that the fit numbers them."""
    spec, response = bound.spec, bound.response
    if spec.is_ordinal:
        return ordering.ratings(response, spec.order, spec.event)
    if bound.design.has_trials:
        return ordering.outcomes_of_trials(response, spec.event)
    try:
        return ordering.classes(response, spec.event)
    except TooManyClasses as error:
        if spec.model == "auto" and spec.check and spec.event is None:  # only check asked for them
            raise InputError(
                f"check tests an approximate posterior. {response.name} is a measurement, whose "
                "default model, bayes-linear, has an exact one. Leave check out, or name a model "
                "such as bayes-gamma or bayes-student."
            ) from error
        raise


def _with_centred_powers(design: Design, method: Method[Any]) -> Design:
    """Take a polynomial's powers about its mean, where the method's fit is the same that way."""
    layouts = design.layout, *design.layout.formulas.values()
    if not (design.formula.intercept and any(layout.recoding is not None for layout in layouts)):
        return design
    return replace(design, centre_powers=method.centres_powers(design.layout))
