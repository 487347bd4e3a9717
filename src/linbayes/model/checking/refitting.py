"""The same model fitted again to some of its rows."""

from __future__ import annotations

from dataclasses import replace
from itertools import compress
from typing import Any

from linbayes.core.common.labels import find_label, sorted_labels
from linbayes.core.fits.fit import Fit
from linbayes.core.methods.method import Method
from linbayes.errors import InputError
from linbayes.formula.design import Design
from linbayes.formula.evaluate import is_boolean
from linbayes.formula.survey import survey
from linbayes.model.fitting.events import with_baseline, with_finer_baseline
from linbayes.model.fitting.series import with_timelines
from linbayes.model.imputation.imputer import FOR_A_FOLD, Imputer
from linbayes.model.rows import UsableRows
from linbayes.model.state import State


class OneClassLeft(InputError):
    """The rows to fit on have fewer than two classes."""


def refitted(state: State, rows: UsableRows) -> State:
    """Return the same model, with all that it learned from rows learned again from these.

    It has only the classes that these rows have.
    """
    design, method = state.design, state.method
    imputer = None
    if state.imputation is not None:
        imputer = Imputer.of(design, rows, counts=rows.row_design.copies and not design.proportion)
        rows = imputer.rows
    wanted = design.wanted()
    nodes, response = wanted.labelled, []
    if design.classes and not (design.has_trials or state.ordinal):
        response = [design.formula.responses[0]]
    counts = rows.row_counts(design)
    wanted = replace(wanted, labelled=nodes + response)
    found, extents = survey(rows.parts, design.kinds, counts, wanted)
    if found is None:
        raise rows.none_left()
    for node in response:
        seen = [find_label(label, list(found.levels[node])) is not None for label in design.classes]
        design, method = _of_classes(design, method, seen)
    levels = {}
    for node in nodes:
        order = dict.fromkeys([*design.levels[node.text], *sorted_labels(found.levels[node])])
        fixed = is_boolean(node, design.kinds)
        levels[node.text] = tuple(x for x in order if fixed or x in found.levels[node])
    design = with_timelines(replace(design, levels=levels, extents=extents, timelines={}), rows)
    design = with_baseline(design, method, rows)

    def fitted(design: Design) -> State:
        def fit_to(own: UsableRows) -> tuple[Fit, None]:
            fit = method.run(own.source(design, method.response_family))
            return replace(fit, new_rows=state.fit.new_rows), None

        if imputer is None:
            return replace(state, design=design, method=method, fit=fit_to(rows)[0])
        fit, imputation, _ = imputer.fitted(design, method, fit_to, FOR_A_FOLD)
        return replace(state, design=design, method=method, fit=fit, imputation=imputation)

    first = fitted(design)
    finer = with_finer_baseline(design, method, rows, first.fit)
    return first if finer is None else fitted(finer)


def _of_classes(design: Design, method: Any, seen: list[bool]) -> tuple[Design, Method[Any]]:
    if all(seen):
        return design, method
    if sum(seen) < 2:
        raise OneClassLeft("The rows to fit on have only one class.")
    if (priors := getattr(method, "priors", None)) is not None:
        kept = list(compress(priors, seen))
        method = replace(method, priors=[share / sum(kept) for share in kept])
    return replace(design, classes=tuple(compress(design.classes, seen))), method


def with_extents_of(design: Design, rows: UsableRows) -> Design:
    """Return the design with its knots, centres and scalings learned from these rows alone."""
    wanted = replace(design.wanted(), labelled=[])
    if not wanted:
        return design
    counts = rows.row_counts(design)
    found, extents = survey(rows.parts, design.kinds, counts, wanted)
    return design if found is None else replace(design, extents=extents)
