"""A fitted state that has also seen some more rows."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import Any

from linbayes.core.common.notices import announce
from linbayes.core.inference.drift import is_approximate, measure_step
from linbayes.errors import InputError
from linbayes.formula.design import Design
from linbayes.model.fitting.growth import can_grow, require_fine_enough
from linbayes.model.fitting.own_means import with_own_means
from linbayes.model.fitting.seen_rows import require_unseen
from linbayes.model.fitting.series import with_timelines
from linbayes.model.fitting.update_checks import Beyond, rows_beyond
from linbayes.model.rows import UsableRows, no_trials
from linbayes.model.state import State


def updated(state: State, rows: UsableRows) -> State:
    if state.imputation is not None:
        raise InputError(
            "A model that imputes can't be updated: each hole is filled from all the rows at once. "
            "Refit on them."
        )
    from_prior, drift = not state.fit.n_rows, state.batches.drift
    if (approximate := is_approximate(state.fit)) or can_grow(state.design):
        rows.keep()
    beyond = Beyond() if from_prior else rows_beyond(state, rows)
    design = with_timelines(state.design.with_levels(rows.new_levels(state.design)), rows)
    state = _with_room_for_times(state, design)
    source, average = rows.averaged_source(design, state.method.response_family)
    fit = state.method.run(source, None if from_prior else state.fit)
    seen, new = rows.census(), average()
    require_unseen(state, rows, seen.trace)
    require_fine_enough(design, state.method, rows, fit)
    if approximate:
        step = measure_step(drift, state.fit, fit, source)
        step.require_right()
        drift = step.drift
    doubled, empty, log_ways = rows.trials(design)
    fit = fit.with_trials(doubled, log_ways) if design.has_trials else fit
    announce([*no_trials(empty), *fit.notices])
    state = replace(
        state,
        design=design,
        fit=fit,
        n_dropped=state.n_dropped + seen.n_dropped,
        check=None,
        average=new if from_prior else state.average and new and state.average.merge(new),
        missing=dict(Counter(state.missing) + seen.missing),
        # Where a basis can't follow the new rows, predictions there must still be warned of.
        reach={
            name: old
            if name in beyond.columns or name not in seen.extents
            else old.merge(seen.extents[name].reach())
            for name, old in state.reach.items()
        },
        batches=state.batches.added(seen.trace, state.batches.n_beyond + beyond.n_rows, drift),
    )
    return with_own_means(state, rows)


def _with_room_for_times(state: State, design: Design) -> State:
    """New times fall among the old ones, whose sums must move to their new places."""
    fit: Any = state.fit
    if not design.layout.paths or fit.sums is None:
        return state
    pairs = enumerate(zip(state.design.layout.groups, design.layout.groups, strict=True))
    places = {
        at: new.timeline.find(old.timeline.points)[0]
        for at, (old, new) in pairs
        if old.timeline and new.timeline
    }
    average = state.average and state.average.spread_out(design.layout, places)
    fit = replace(fit, sums=replace(fit.sums, moved=places))
    if (repeats := fit.repeats) is not None and repeats.all_rows is not None:
        all_rows = replace(repeats.all_rows, moved=places)
        fit = replace(fit, repeats=replace(repeats, all_rows=all_rows, distinct_rows=fit.sums))
    return replace(state, fit=fit, average=average)
