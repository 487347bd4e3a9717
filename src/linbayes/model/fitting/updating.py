"""Updating a fitted model with more rows."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace

from linbayes.common.arrays import Indices
from linbayes.common.notices import announce
from linbayes.core.factors.level_sums import LevelSums
from linbayes.core.factors.unnesting import rearranged
from linbayes.core.fits.fit import Fit, linear
from linbayes.core.inference.drift import Drift, is_approximate, measure_step
from linbayes.core.summaries.average import Average
from linbayes.core.summaries.layout import Layout
from linbayes.core.summaries.scatter import TrainingRange
from linbayes.errors import InputError
from linbayes.formula.curves.design import CurveDesign
from linbayes.formula.design import Design
from linbayes.model.data.complete_rows import Census, UsableRows
from linbayes.model.fitting.fit import fit
from linbayes.model.fitting.growth import can_grow, require_fine_enough
from linbayes.model.fitting.nesting import with_nesting_kept
from linbayes.model.fitting.retransformation import with_retransformation
from linbayes.model.fitting.seen_rows import require_unseen
from linbayes.model.fitting.series import with_timelines
from linbayes.model.fitting.solving import Problem, SolvedDesign
from linbayes.model.fitting.update_checks import Beyond, rows_beyond
from linbayes.model.state import State


def updated(state: State, rows: UsableRows) -> State:
    """Return the model that has also seen these rows."""
    if isinstance(state.design, CurveDesign):
        raise InputError(
            "A curve can't be updated, as every row's part in it depends on the estimates. Refit "
            "on all the rows."
        )
    if state.causes:
        raise InputError("A model of several causes can't be updated. Refit on all the rows.")
    if state.imputation is not None:
        raise InputError(
            "A model that imputes can't be updated: each hole is filled from all the rows at once. "
            "Refit on them."
        )
    if is_approximate(state.fit) or can_grow(state.design) or state.method.sandwiched:
        rows.keep()  # for the passes that follow the solver's
    beyond = rows_beyond(state, rows) if state.fit.n_rows else Beyond()
    return fit(state.spec.without_checks(), rows, Update(state, beyond))


@dataclass(frozen=True)
class Update:
    """The start of a fit that keeps a model's design, and carries on from its posterior."""

    earlier: State
    beyond: Beyond  # the new rows that lie past the range of a basis

    @property
    def design(self) -> Design:
        return self.earlier.design

    def learn(self, rows: UsableRows) -> Problem:
        """Add any new groups, and any new times of a series. Nothing else is learned again."""
        design = with_timelines(self.design.with_levels(rows.new_levels(self.design)), rows)
        design = with_nesting_kept(design, rows)
        previous = None  # a prior alone is not carried on: its first rows meet the prior itself
        if self.earlier.fit.n_rows:
            previous = _for_more_rows(self.earlier.fit, design.layout, self._new_places(design))
        return Problem(design, self.earlier.method, previous=previous)

    def record(self, problem: Problem, solution: SolvedDesign, rows: UsableRows) -> State:
        """Refuse an update that a refit would not agree with, and add its rows to the record."""
        earlier, census = self.earlier, solution.census
        assert census is not None
        require_unseen(earlier, rows, census.trace)
        free_fit = solution.unshaped or solution.fit  # a shape's misfit is no lack of knots
        require_fine_enough(solution.design, earlier.method, rows, free_fit)
        drift = self._checked_drift(solution, rows)
        announce([*solution.notices, *solution.fit.notices])
        n_beyond = earlier.batches.n_beyond + self.beyond.n_rows
        state = replace(
            earlier,
            design=solution.design,
            fit=solution.fit,
            n_dropped=earlier.n_dropped + census.n_dropped,
            check=None,
            average=self._average(solution),
            missing=dict(Counter(earlier.missing) + census.missing),
            training_ranges=self._training_ranges(census),
            batches=earlier.batches.added(census.trace, n_beyond, drift),
        )
        return with_retransformation(state, rows, census)

    def _new_places(self, design: Design) -> dict[int, Indices]:
        """Return where each series' old times stand among all of its times, by its grouping."""
        pairs = zip(self.design.layout.groups, design.layout.groups, strict=True)
        return {
            grouping: new.timeline.find(old.timeline.points)[0]
            for grouping, (old, new) in enumerate(pairs)
            if old.timeline and new.timeline
        }

    def _checked_drift(self, solution: SolvedDesign, rows: UsableRows) -> Drift | None:
        """Return the error that approximate updates have gathered, and refuse too much of it."""
        earlier = self.earlier
        if not is_approximate(earlier.fit):
            return earlier.batches.drift
        source = rows.source(solution.design, earlier.method.response_family)
        step = measure_step(earlier.batches.drift, earlier.fit, solution.fit, source)
        step.require_right()
        return step.drift

    def _average(self, solution: SolvedDesign) -> Average | None:
        """Return the average of all the rows, unless that of the earlier ones is unknown."""
        old, new, design = self.earlier.average, solution.average, solution.design
        if not self.earlier.fit.n_rows:
            return new
        if old is None or new is None:
            return None
        return old.spread_out(design.layout, self._new_places(design)).merge(new)

    def _training_ranges(self, census: Census) -> dict[str, TrainingRange]:
        """Widen each predictor's training range, but not where a basis can't follow the rows."""
        ranges = dict(self.earlier.training_ranges)
        for name in (ranges.keys() & census.extents.keys()) - self.beyond.columns:
            ranges[name] = ranges[name].merge(census.extents[name].training_range())
        return ranges


def _for_more_rows(earlier: Fit, layout: Layout, places: dict[int, Indices]) -> Fit:
    """Tell a fit's sums where their times stand among the new ones, and what is still nested."""
    if not layout.groups or (regression := linear(earlier)).sums is None:
        return earlier
    sums, repeats = replace(rearranged(regression.sums, layout), moved=places), regression.repeats
    if repeats is not None and isinstance(repeats.all_rows, LevelSums):
        all_rows = replace(rearranged(repeats.all_rows, layout), moved=places)
        repeats = replace(repeats, all_rows=all_rows, distinct_rows=sums)
    return replace(regression, sums=sums, repeats=repeats)
