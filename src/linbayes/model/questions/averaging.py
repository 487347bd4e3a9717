"""A question to a table, which averages the mean response under each of some settings."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import compress, product

import numpy as np

from linbayes.common import checks
from linbayes.common.arrays import Vector, runs
from linbayes.common.columns import Chunk, Kind, match_name, typed_labels
from linbayes.common.labels import label_of, sorted_labels
from linbayes.common.notices import Notice, announce
from linbayes.core.factors.kept_levels import MOST_DRAWN_CELLS, USUAL_DRAWS
from linbayes.core.families.links import Link
from linbayes.core.fits.fit import Columns, linear
from linbayes.core.inference.averages import MeanResponse, Totals
from linbayes.core.inference.group_errors import GroupErrors
from linbayes.core.inference.lifetimes import Horizon
from linbayes.core.inference.mean_incidence import MeanIncidence
from linbayes.core.inference.stacked_means import mean_response
from linbayes.errors import InputError, counted, quoted
from linbayes.formula.calendar_variables import calendar_variable, calendar_variables
from linbayes.formula.design import Design
from linbayes.formula.expressions import Node
from linbayes.formula.knots import Counts
from linbayes.formula.responses import trials
from linbayes.io.tables import Table
from linbayes.model.data.complete_rows import label_kind, no_trials
from linbayes.model.imputation.missing_values import COARSE
from linbayes.model.predicting.outside import Outside
from linbayes.model.predicting.request import Request
from linbayes.model.questions.passes import (
    SHARE,
    CellName,
    Pass,
    cells_of,
    labels_of,
    merge_cells,
    merge_sums,
    with_sample,
)
from linbayes.model.questions.population import WAYS, GroupRule, GroupsSeen
from linbayes.model.questions.settings import Setting
from linbayes.model.questions.slopes import Slope
from linbayes.model.state import State
from linbayes.model.subjects.asking import one_row_for_each_subject
from linbayes.parallel.parts import Parts

MOST_CELLS = 2000
_MOST_GRADIENTS = 2**23  # numbers, of all the averages of one pass
MOST_AREAS = 10_000  # values of `by`, where no column is set
_AREAS_AT_ONCE = 256  # which share one marginal posterior
_AREA = " area"


@dataclass(frozen=True)
class Cell:
    """The averages of one response, within one value of `by`."""

    mean: MeanResponse
    totals: list[Totals]  # for each setting
    predicted: Vector | None  # the same from `predict`, where only its means are finite
    labels: Columns


def counting(
    request: Request, table: Table, given: str | None = None
) -> tuple[Counts, dict[str, Kind]]:
    """Return what says how often each row counts, and the columns that it reads.

    A row counts by the `given` column, or else by any weight and trials that the table has.
    """
    if given is not None:
        name = request.column_of_counts(given, table)
        return partial(trials.given_counts, name), {name: "number"}
    state, schema = request.state, table.schema
    weights = None if state.precisions else request.weights_in(table)
    response, names = state.design.formula.responses[0], [weights] if weights else []
    count: Node | None = trials.number_of(response) if response.is_trials else None
    filled = {name: kind for name, kind in schema.kinds.items() if name not in schema.empty}
    if count is not None and all(match_name(name, filled) for name in count.columns()):
        names += count.columns()
    else:
        count = None
    kinds = {name: state.design.kinds[name] for name in names}
    return partial(trials.row_counts, count, weights), kinds


def _filled(state: State, chunk: Chunk) -> Iterator[Chunk]:
    """Replace each row that has missing values by several filled ones, which share its weight."""
    assert state.imputation is not None
    holes = state.imputation.incomplete(chunk)
    if not holes.all():
        yield chunk.filter(~holes)
    for rows in chunk.filter(holes).pieces(4096) if holes.any() else ():
        filled, shares = state.imputation.fillings(state.design, rows, COARSE)
        yield replace(filled, columns={**filled.columns, SHARE: shares.weights})


def _with_shares(counts: Counts, chunk: Chunk) -> Vector | None:
    row_counts = counts(chunk)
    if SHARE not in chunk.columns:
        return row_counts
    return np.asarray(chunk.columns[SHARE]) * (1.0 if row_counts is None else row_counts)


class Averaging:
    """The rows of a table, ready to have their mean response averaged under some settings.

    This is standardisation, also called g-computation or marginal means.
    """

    def __init__(
        self,
        request: Request,
        table: Table,
        set_columns: Sequence[str],
        by: str | Sequence[str] | None,
        horizon: Horizon,
        counts: str | None = None,
    ) -> None:
        """Prepare the rows to average over. The table need not have the columns that are set."""
        state = request.state
        self.request = request
        self.table = table
        self.horizon = horizon
        # The number and the scale of a curve's parameter, if that is averaged and not the response.
        self.parameter: tuple[int, Link] | None = None
        self.predictors = [] if state.causes else linear(state.fit).predictors()
        self.counts, counted_by = counting(request, table, counts)
        self.counts_trials = counts is None
        self.kinds = request.present(state.design.predictors, table)
        self.calendar = calendar_variables(state.design)
        self.by = list(dict.fromkeys(map(self._column_of_by, checks.column_names("by", by))))
        self.kinds |= counted_by
        weights = request.weights_in(table)
        noise_moves_mean = request.shift is not None or state.method.response_family.of_times
        if weights and noise_moves_mean:
            self.kinds[weights] = "number"
        self.absent = {name for name in set_columns if not match_name(name, table.schema.kinds)}
        read = {name: kind for name, kind in self.kinds.items() if name not in self.absent}
        for name, part in self.calendar.items():
            self.kinds.setdefault(name, part.kind)
            if read.keys() >= set(part.node.columns()):
                self.absent.discard(name)
            elif name in self.by:
                raise InputError(f"by={quoted(name)} needs a table that has its dates.")
        optional = [name for name in state.fillable if name not in self.by]
        self.rows = one_row_for_each_subject(state, table, read, optional, self.by, set_columns)
        if optional:
            self.rows.parts = self.rows.parts.split(partial(_filled, state))
            self.counts = partial(_with_shares, self.counts)
        self.n_passes = 1  # that the caller will make, which share the budget of posterior draws
        self._only: dict[CellName, Columns] = {}  # the one value of `by` that is left, if so
        self.asked = {*set_columns, *self.by}
        if self.by or state.design.groups or not state.fit.classical:
            self.rows.keep()

    def _column_of_by(self, given: str) -> str:
        """Return the name of a calendar term, or of a column, which is then to be read."""
        is_column = match_name(given, self.table.schema.kinds)
        if not is_column and (part := calendar_variable(self.request.state.design, given)):
            return part.name
        name, kind = label_kind(self.table, given, self.kinds, "by")
        self.kinds[name] = kind
        return name

    @property
    def _by_kinds(self) -> dict[str, Kind]:
        return {name: self.kinds[name] for name in self.by}

    def _cell_labels(self, most: int) -> dict[CellName, Columns]:
        """Return each combination of `by` that the rows have, in order, with its typed values."""
        if self._only:
            return self._only
        too_many = f"by takes at most {most:,} values here."
        orders = [self.present(name, most, too_many) for name in self.by]
        if len(orders) < 2:
            names = list(product(*orders))
        else:
            cells = partial(cells_of, self.request.state.design, self._by_kinds)
            found = self.rows.parts.fold(lambda chunk: set(cells(chunk)[1]), operator.or_) or ()
            places = [{label: place for place, label in enumerate(order)} for order in orders]
            names = sorted(found, key=lambda name: list(map(operator.getitem, places, name)))
        if len(names) > most:
            raise InputError(too_many)
        typed = {
            column: typed_labels([name[place] for name in names], self.kinds[column])
            for place, column in enumerate(self.by)
        }
        return {
            name: {column: values[row] for column, values in typed.items()}
            for row, name in enumerate(names)
        }

    def each_cell(self) -> Iterator[Averaging]:
        """Yield the averaging of each value of `by` alone, if any of its rows count."""
        if not self.by:
            yield self
            return
        values = self._cell_labels(MOST_CELLS)
        for names, batch in self._divided(list(values), self.rows.parts, _AREAS_AT_ONCE):
            for (name,), parts in self._divided(names, batch, 1):
                if parts.fold(partial(_any_counts, self.counts), operator.or_):
                    own = copy(self)
                    own.rows, own._only = copy(self.rows), {name: values[name]}
                    own.rows.parts = parts
                    own.n_passes *= len(values)  # all the values share one budget of draws
                    yield own

    def hold_calendar(self) -> None:
        """Let each row keep its own calendar terms, whatever date a setting gives it."""
        for part in self.calendar.values():
            self.rows.parts = self.rows.parts.map(part.held)

    def present(self, name: str, most: int, too_many: str) -> list[str]:
        """Return a column's values in these rows, in order. Past `most`, raise `too_many`."""

        def merge(left: set[str], right: set[str]) -> set[str]:
            both = left | right
            if len(both) > most:
                raise InputError(too_many)
            return both

        if name in self.absent:
            raise InputError(too_many)
        kind, design = self.kinds[name], self.request.state.design
        labels = self.rows.parts.fold(
            lambda chunk: merge(labels_of(design, name, kind, chunk).present(), set()), merge
        )
        if labels is None:
            raise self.rows.none_left()
        orders = self.table.schema.orders
        declared = design.levels.get(name, orders.get(name, ()))
        if design.visits and name == design.visits.column:
            declared = design.visits.levels
        if name in self.calendar:
            declared = self.calendar[name].levels
        in_order = dict.fromkeys([*map(label_of, declared), *sorted_labels(labels)])
        return [label for label in in_order if label in labels]

    def cells(
        self,
        settings: Sequence[Setting],
        *,
        population: bool,
        names_no_groups: bool = False,
        slope_of: str | None = None,
        ratio: bool = False,
        areas: bool = False,
    ) -> Iterator[Cell]:
        """Yield the averages under every setting, for each value of `by` and each response.

        With `slope_of`, they are of the derivative in that column. With `areas`, the values of `by`
        may be many, and each says how its own groups were treated.
        """
        state = self.request.state
        values = self._cell_labels(MOST_AREAS if areas else MOST_CELLS // len(settings))
        names = list(values)
        rule = GroupRule.of(state.design, settings, self.asked, population)
        rule = replace(rule, names_no_groups=names_no_groups)
        n_rows = cache(lambda: self.n_passes * (self.rows.parts.fold(len, operator.add) or 0))
        outside, all_seen, n_empty, any_sums = Outside(), GroupsSeen(), 0, False
        is_divided = areas and len(names) > _AREAS_AT_ONCE
        divided = self._divided(names, self.rows.parts, _AREAS_AT_ONCE)
        for some_names, parts in divided if is_divided else [(names, self.rows.parts)]:
            seen = GroupsSeen()
            if state.design.groups:
                seen = parts.fold(rule.seen, GroupsSeen.merge) or seen
            all_seen = all_seen.merge(replace(seen, kept={}))
            work_for = partial(self._work, rule, seen, n_rows, slope_of, ratio, is_divided)
            work = work_for(averages_groups=seen.population)
            pieces = parts.split(partial(Chunk.pieces, most_rows=work.design.block_rows))
            pieces = with_sample(work, pieces)
            # Each average has a gradient for every level in play, so many take several passes.
            size = len(settings) * len(work.means[0].predictor.mean)
            per_pass = _MOST_GRADIENTS // size if state.design.groups else len(names)
            batches = list(runs(some_names, per_pass))
            if shared := _shared_errors(work, pieces, batches):
                work = replace(work_for(averages_groups=True), shared=shared)
            for batch in batches:
                if (
                    folded := pieces.fold(partial(work.sums, frozenset(batch)), merge_sums)
                ) is None:
                    raise self.rows.none_left()
                sums, more_outside, n_empty_here = folded
                outside, any_sums = outside.merge(more_outside), any_sums or bool(sums)
                for response, mean in enumerate(work.means):
                    for name in filter(sums.__contains__, batch):
                        weight, predicted, ways, *totals = sums[name]
                        labels = dict(values[name])
                        if len(work.means) > 1:
                            labels["response"] = state.layout.outcomes[response]
                        if state.design.groups:
                            own = GroupsSeen(frozenset(compress(WAYS, ways))) if areas else seen
                            labels["groups"] = str(own)
                        of_response = totals[response :: len(work.means)]
                        averages = [total * (1 / weight) for total in of_response]
                        yield Cell(
                            mean, averages, predicted / weight if work.predicts else None, labels
                        )
            n_empty += n_empty_here
        if not any_sums:
            what = "any trials" if self.counts_trials else "a weight above 0"
            raise InputError(f"No rows are left: none has {what}.")
        if dropped := self.rows.census().n_dropped:
            text = f"Left out of the average as incomplete: {counted(dropped, 'row')}."
            announce([Notice("data", text)])
        announce(
            [
                *no_trials(n_empty if self.counts_trials else 0),
                *replace(outside, new=state.design.new_groups(all_seen.new)).notices(state),
            ]
        )

    def _divided(
        self, names: Sequence[CellName], rows: Parts[Chunk], size: int
    ) -> Iterator[tuple[Sequence[CellName], Parts[Chunk]]]:
        """Yield some values of `by` at a time with their rows, so that few levels are in play."""
        batches = {name: place // size for place, name in enumerate(names)}
        design = self.request.state.design
        marked = rows.map(partial(_with_batches, design, self._by_kinds, batches)).kept()
        for number, batch in enumerate(runs(names, size)):
            yield batch, marked.map(partial(_in_batch, number)).kept()

    def _work(
        self,
        rule: GroupRule,
        seen: GroupsSeen,
        n_rows: Callable[[], int],
        slope_of: str | None,
        ratio: bool,
        is_divided: bool,
        *,
        averages_groups: bool,
    ) -> Pass:
        """Return what a pass over the rows needs, with room for the new groups that were seen."""
        request, design = self.request, self.request.state.design
        design, new = design.foreseeing(seen.new)
        # Every batch draws anew, so it is never cheap to draw the levels that it doesn't need.
        n_draws = MOST_DRAWN_CELLS if is_divided else USUAL_DRAWS
        means = [
            mean_response(
                request.state.fit,
                predictor.expecting(new, seen.levels(design), n_draws),
                n_rows,
                self.horizon,
                shift=request.shift,
                population=averages_groups,
                ratio=ratio,
            )
            for predictor in self.predictors
        ]
        if (fit := request.state.fit.competing) is not None:
            means = [MeanIncidence.asked(fit, self.horizon, new, seen.levels(design))]
        means = list(map(request.smeared, means))
        if self.parameter is not None:
            from linbayes.core.inference.curve_means import ParameterMeans

            means = [ParameterMeans.asked(means[0].predictor, *self.parameter)]
        link, slope = means[0].link, None
        if slope_of is not None:
            slopes = None if link.name == "identity" else means[0].predictor.centred[:, 1:]
            slope = Slope(design, slope_of, slopes, request.state.average)
        diverges = link.mean_can_diverge and (any(new) or means[0].logged) and not self.parameter
        # A classical mean is at the estimates, but `predict` averages over a new group's effect.
        is_one_mean = (
            len(request.state.design.classes) <= 2 and not link.linear and not self.parameter
        )
        diverges |= any(new) and is_one_mean and request.state.fit.classical
        predicts = diverges and not (seen.population or ratio) and self.horizon == Horizon()
        errors = None
        if seen.kept and not link.linear and len(self.predictors) == 1:
            errors = GroupErrors.of(self.predictors[0])
            errors = errors and errors.expecting(new, seen.levels(design), n_draws)
        by = self._by_kinds
        return Pass(request, design, rule, means, self.counts, by, slope, predicts, errors)


def _shared_errors(
    work: Pass, pieces: Parts[Chunk], batches: Sequence[Sequence[CellName]]
) -> dict[CellName, Vector]:
    """Return `GroupErrors.shared` by cell, or nothing if each has in effect a single group."""
    shared: dict[CellName, Vector] = {}
    if work.errors is None or work.rule.has_one_group(work.by):
        return shared
    for batch in batches:
        if sums := pieces.fold(partial(work.level_sums, frozenset(batch)), merge_cells):
            shared |= zip(sums, work.errors.shared(list(sums.values())), strict=True)
    return shared if any((shares < 1).any() for shares in shared.values()) else {}


def _any_counts(counts: Counts, chunk: Chunk) -> bool:
    row_counts = counts(chunk)
    return row_counts is None or bool((row_counts > 0).any())


def _with_batches(
    design: Design, by: Mapping[str, Kind], batches: Mapping[CellName, int], chunk: Chunk
) -> Chunk:
    codes, names = cells_of(design, by, chunk)
    of_cell = np.array([batches[name] for name in names], float)
    return replace(chunk, columns={**chunk.columns, _AREA: of_cell[codes]})


def _in_batch(number: int, chunk: Chunk) -> Chunk | None:
    rows = chunk.filter(np.asarray(chunk.columns[_AREA]) == number)
    return rows if len(rows) else None
