"""Fitting competing risks: each cause's hazard by the usual route, with the others as censoring."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import cast

import numpy as np

from linbayes.common.arrays import Vector
from linbayes.common.columns import Chunk
from linbayes.common.notices import Notice
from linbayes.core.fits.causes import CompetingFit, about
from linbayes.core.fits.fit import linear
from linbayes.core.fits.hazards import cox_baseline
from linbayes.core.inference.cause_coupling import UnitResiduals
from linbayes.core.inference.score_sums import Units
from linbayes.errors import InputError, counted, listing, quoted
from linbayes.formula.design import Design
from linbayes.formula.responses import censoring
from linbayes.model.data.complete_rows import UsableRows
from linbayes.model.spec import Spec
from linbayes.model.state import State, competing

_FEWEST_EVENTS = 3  # of a cause, below which it is refused
_FEW_EVENTS = 10  # below which it is named in a warning


class CauseWithoutEvents(InputError):
    """The rows to fit on have no event of some cause."""


def fit_causes(
    spec: Spec, design: Design, rows: UsableRows, fit_one: Callable[[str], State]
) -> State:
    """Fit each cause to all the rows, and return the model of them together."""
    if spec.impute:
        raise InputError(
            "impute takes one kind of event, since a hole's likely value depends on every cause. "
            "Leave it out or, to keep those rows, write fill(x) + isna(x)."
        )
    counts = _event_counts(design, rows)
    remedy = "Correct any misspelling, join it to another cause, or list it in censored."
    for name, count in counts.items():
        if count < _FEWEST_EVENTS:
            raise InputError(
                f"The cause {quoted(name)} has only {counted(count, 'event')}, which is too few "
                f"for a hazard of its own. {remedy}"
            )
    causes = _each(list(counts), fit_one)
    texts = [
        f"The cause {quoted(name)} has only {counted(count, 'event')}, so its ratios and its "
        "incidence are poorly known. It may be better joined to another cause."
        for name, count in counts.items()
        if count < _FEW_EVENTS
    ]
    notices = [Notice("data", text) for text in (*texts, *_strata_without_events(causes))]
    state = competing([replace(cause, notices=(*cause.notices, *notices)) for cause in causes])
    if not (rows.row_design.sets_errors and state.method.sandwiched) or design.groups:
        return state
    pieces = rows.pieces(state.design, state.method.response_family)
    residuals = pieces.fold(partial(_residuals, state, rows.weights), operator.add)
    return competing(state.causes, cast(UnitResiduals, residuals).coupling())


def refit_causes(whole: State, rows: UsableRows, refit_one: Callable[[State], State]) -> State:
    """Fit each of a model's causes again to some rows, for their predictions alone."""
    for name, count in _event_counts(whole.design, rows).items():
        if not count:
            raise CauseWithoutEvents(
                f"The rows to fit on have no event of the cause {quoted(name)}. Join it to "
                "another cause, or split the rows in another way."
            )
    return competing(_each(whole.cause_names, lambda name: refit_one(whole.of_cause(name))))


def _each(names: Sequence[str], fit_one: Callable[[str], State]) -> list[State]:
    """Fit the causes in turn. A refusal names its cause, unless it is the same for them all."""
    states, errors = [], {}
    for name in names:
        try:
            states.append(fit_one(name))
        except InputError as error:
            errors[name] = error
    for name, first in errors.items():
        if states or len(set(map(str, errors.values()))) > 1:
            raise type(first)(about(name, str(first))) from first
        raise first
    return states


def _event_counts(design: Design, rows: UsableRows) -> dict[str, float]:
    """Count each cause's events. Only a weight that is a count stands for several."""
    weights = rows.weights if rows.row_design.copies else None
    names = censoring.causes(design.formula.responses[0], design.statuses)
    counts = rows.parts.fold(partial(_count_endings, design, weights, len(names)), operator.add)
    if counts is None:
        raise rows.none_left()
    return dict(zip(names, counts[1:].tolist(), strict=True))


def _count_endings(design: Design, weights: str | None, n_causes: int, chunk: Chunk) -> Vector:
    endings = censoring.endings(design.formula.responses[0], chunk, design.statuses)
    counts = np.ones(len(chunk)) if weights is None else np.asarray(chunk.columns[weights])
    return np.bincount(endings, counts, n_causes + 1).astype(np.float64)


def _strata_without_events(causes: Sequence[State]) -> list[str]:
    """Name the strata of a Cox model that have rows, and no event of some cause."""
    texts = []
    for state in causes:
        cox = cox_baseline(linear(state.fit))
        pairs = zip(state.design.strata, cox.baselines if cox else (), strict=False)
        if empty := [quoted(name) for name, own in pairs if own.last >= 0 and not len(own.times)]:
            texts.append(
                f"The cause {quoted(state.cause)} has no events where the stratum is "
                f"{listing(empty, most=6, last='or')}, so its incidence there is 0, with no "
                "error. Join such a stratum to another."
            )
    return texts


def _residuals(state: State, weights: str | None, chunk: Chunk) -> UnitResiduals:
    fit, row_design = cast(CompetingFit, state.fit), state.row_design
    block = state.design.encode(chunk, weights, labelled=True)
    by_span = []
    for span in block.spans(2**22, width=fit.width):
        units, rows = Units.of(row_design, block.piece(span)), chunk.take(span)
        clusters = row_design.clusters_of(rows) if row_design.unit else None
        units = replace(units, clusters=clusters, strata=row_design.strata_of(rows))
        by_span.append(UnitResiduals.of(fit, units))
    return reduce(operator.add, by_span)
