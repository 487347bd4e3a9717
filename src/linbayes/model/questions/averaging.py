"""One pass over a table, which averages the mean response under each of some settings."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np

from linbayes.common.arrays import Indices, Vector, runs
from linbayes.common.columns import Categories, Chunk, Kind, match_name, typed_labels
from linbayes.common.labels import label_of, sorted_labels
from linbayes.common.notices import Notice, announce
from linbayes.core.fits.fit import Columns, linear, of_numbers
from linbayes.core.inference.averages import MeanResponse, Totals, WeightedRows
from linbayes.core.inference.lifetimes import Horizon
from linbayes.core.inference.remainders import Bending, summed_by_sample
from linbayes.core.inference.stacked_means import mean_response
from linbayes.core.summaries.blocks import Block, add_each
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
from linbayes.model.questions.population import GroupRule, GroupsSeen, as_part
from linbayes.model.questions.settings import Setting
from linbayes.model.questions.slopes import Slope
from linbayes.model.state import State
from linbayes.model.subjects.asking import one_row_for_each_subject
from linbayes.parallel.parts import Parts

MOST_CELLS = 2000
_MOST_GRADIENTS = 2**23  # numbers, of all the averages of one pass
_FEW_ROWS = 4000  # up to which every row takes the posterior's draws
_SHARE, _PLACE, _FACTOR = " share", " place", " factor"

_Sums = tuple[dict[str, tuple[Any, ...]], Outside, int]
"""What `_Pass.sums` returns."""


@dataclass(frozen=True)
class Cell:
    """The averages of one response, within one value of `by`."""

    mean: MeanResponse
    totals: list[Totals]  # for each setting
    predicted: Vector | None  # the same from `predict`, where only its means are finite
    labels: Columns


def _labels(design: Design, name: str, kind: Kind, chunk: Chunk) -> Categories:
    if name not in chunk.columns:
        return calendar_variables(design)[name].labels(chunk)
    return Categories.of(chunk.columns[name], boolean=kind == "boolean")


def counting(request: Request, table: Table) -> tuple[Counts, dict[str, Kind]]:
    """Return what says how often each row counts, and the columns that it reads.

    A row counts by its weight and its trials, where the table has them.
    """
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
        yield replace(filled, columns={**filled.columns, _SHARE: shares.weights})


def _with_shares(counts: Counts, chunk: Chunk) -> Vector | None:
    row_counts = counts(chunk)
    if _SHARE not in chunk.columns:
        return row_counts
    return np.asarray(chunk.columns[_SHARE]) * (1.0 if row_counts is None else row_counts)


class Averaging:
    """The rows of a table, ready to have their mean response averaged under some settings.

    This is standardisation, also called g-computation or marginal means.
    """

    def __init__(
        self,
        request: Request,
        table: Table,
        set_columns: Sequence[str],
        by: str | None,
        horizon: Horizon,
    ) -> None:
        """Prepare the rows to average over. The table need not have the columns that are set."""
        state = request.state
        self.request = request
        self.table = table
        self.horizon = horizon
        self.predictors = linear(state.fit).predictors()
        self.counts, counted_by = counting(request, table)
        self.kinds = request.present(state.design.predictors, table)
        self.by = by
        self.calendar = calendar_variables(state.design)
        is_column = not isinstance(by, str) or match_name(by, table.schema.kinds)
        if not is_column and (part := calendar_variable(state.design, by)):
            self.by = part.name
        elif by is not None:
            self.by, kind = label_kind(table, by, self.kinds, "by")
            self.kinds[self.by] = kind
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
            elif name == self.by:
                raise InputError(f"by={quoted(name)} needs a table that has its dates.")
        optional = [name for name in state.fillable if name != self.by]
        self.rows = one_row_for_each_subject(state, table, read, optional, needed=self.by)
        if optional:
            self.rows.parts = self.rows.parts.split(partial(_filled, state))
            self.counts = partial(_with_shares, self.counts)
        self.n_passes = 1  # that the caller will make, which share the budget of posterior draws
        self.asked = {*set_columns, self.by or ""}
        if by or state.design.groups or not state.fit.classical:
            self.rows.keep()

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
            lambda chunk: merge(_labels(design, name, kind, chunk).present(), set()), merge
        )
        if labels is None:
            raise self.rows.none_left()
        orders = self.table.schema.orders
        declared = design.levels.get(name, orders.get(name, ()))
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
    ) -> Iterator[Cell]:
        """Yield the averages under every setting, for each value of `by` and each response.

        With `slope_of`, they are of the derivative in that column.
        """
        state, by = self.request.state, self.by
        most = MOST_CELLS // len(settings)
        names = self.present(by, most, f"by takes at most {most:,} values here.") if by else [""]
        rule, seen = GroupRule.of(state.design, settings, self.asked, population), GroupsSeen()
        rule = replace(rule, names_no_groups=names_no_groups)
        if state.design.groups:
            seen = self.rows.parts.fold(rule.seen, GroupsSeen.merge) or seen
        work = self._work(rule, seen, slope_of, ratio)
        pieces = self.rows.parts.split(partial(Chunk.pieces, most_rows=work.design.block_rows))
        pieces = _with_sample(work, pieces)
        # Each average has a gradient for every level in play, so many take several passes.
        size = len(settings) * len(work.means[0].predictor.mean)
        per_pass = _MOST_GRADIENTS // size if state.design.groups else len(names)
        values = dict(zip(names, typed_labels(names, self.kinds[by]) if by else names, strict=True))
        outside, n_empty, any_sums = Outside(), 0, False
        for batch in runs(names, per_pass):
            if (folded := pieces.fold(partial(work.sums, frozenset(batch)), _merge)) is None:
                raise self.rows.none_left()
            sums, more_outside, n_empty = folded
            outside, any_sums = outside.merge(more_outside), any_sums or bool(sums)
            for response, mean in enumerate(work.means):
                for name in filter(sums.__contains__, batch):
                    weight, predicted, *totals = sums[name]
                    labels: Columns = {by: values[name]} if by else {}
                    if len(work.means) > 1:
                        labels["response"] = state.layout.outcomes[response]
                    if state.design.groups:
                        labels["groups"] = str(seen)
                    averages = [
                        total * (1 / weight) for total in totals[response :: len(work.means)]
                    ]
                    yield Cell(
                        mean, averages, predicted / weight if work.predicts else None, labels
                    )
        if not any_sums:
            raise InputError("No rows are left: none has any trials.")
        if dropped := self.rows.census().n_dropped:
            text = f"Left out of the average as incomplete: {counted(dropped, 'row')}."
            announce([Notice("data", text)])
        announce(
            [
                *no_trials(n_empty),
                *replace(outside, new=state.design.new_groups(seen.new)).notices(state),
            ]
        )

    def _work(self, rule: GroupRule, seen: GroupsSeen, slope_of: str | None, ratio: bool) -> _Pass:
        """Return what a pass over the rows needs, with room for the new groups that were seen."""
        request, design = self.request, self.request.state.design
        design, new = design.foreseeing(seen.new)
        n_rows = cache(lambda: self.n_passes * (self.rows.parts.fold(len, operator.add) or 0))
        means = [
            mean_response(
                request.state.fit,
                predictor.expecting(new, seen.levels(design)),
                n_rows,
                self.horizon,
                shift=request.shift,
                population=seen.population,
                ratio=ratio,
            )
            for predictor in self.predictors
        ]
        means = list(map(request.smeared, means))
        link, slope = means[0].link, None
        if slope_of is not None:
            slopes = None if link.name == "identity" else means[0].predictor.centred[:, 1:]
            slope = Slope(design, slope_of, slopes, request.state.average)
        diverges = link.mean_can_diverge and (any(new) or means[0].logged)
        predicts = diverges and not (seen.population or ratio) and self.horizon == Horizon()
        by = None if self.by is None else (self.by, self.kinds[self.by])
        return _Pass(request, design, rule, means, self.counts, by, slope, predicts)


@dataclass(frozen=True)
class _Pass:
    """One pass over the rows. It holds none of them, so that it alone travels to workers."""

    request: Request
    design: Design  # which numbers the new levels
    rule: GroupRule
    means: list[MeanResponse]
    counts: Counts
    by: tuple[str, Kind] | None
    slope: Slope | None
    predicts: bool

    def sums(self, wanted: frozenset[str], chunk: Chunk) -> _Sums:
        """Return the sums for each wanted value of `by`.

        Also return what lies outside the training rows, and the number of rows with no trials.
        """
        rows, cells = self._cells(chunk, wanted)
        sums = {}
        outside = Outside()
        for name, cell in cells.items():
            sums[name] = self._of_cell(cell)
            # Some of the values that stand for a hole are far out by design.
            for setting in () if _SHARE in cell.columns else self.rule.settings:
                outside = outside.merge(Outside.far(self.request.state, setting.applied(cell)))
        return sums, outside, len(chunk) - len(rows)

    def _cells(self, chunk: Chunk, wanted: frozenset[str] | None) -> tuple[Chunk, dict[str, Chunk]]:
        """Return the rows that count, and those of each value of `by`, or of the `wanted` ones."""
        counts = self.counts(chunk)
        rows = chunk if counts is None else chunk.filter(counts > 0)
        if self.by is None:
            return rows, {"": rows} if len(rows) else {}
        labels = _labels(self.design, *self.by, rows)
        return rows, {
            labels.labels[code]: rows.filter(labels.codes == code)
            for code in np.unique(labels.codes)
            if wanted is None or labels.labels[code] in wanted
        }

    def _weights(self, chunk: Chunk) -> Vector:
        counts = self.counts(chunk)
        return np.ones(len(chunk)) if counts is None else counts

    def _parts(self, chunk: Chunk) -> Iterator[list[tuple[Chunk, WeightedRows]]]:
        """Yield, for each setting, each version of the rows as it was set and as it is summed."""
        state, weight, averaged = (
            self.request.state,
            self._weights(chunk),
            self.rule.averaged(chunk),
        )
        for setting in self.rule.settings:
            yield [
                (rows, as_part(state.with_precisions(block, rows), weight * factor, averaged))
                for rows, block, factor in self._versions(setting, chunk)
            ]

    def bending(self, chunk: Chunk) -> list[tuple[str, Indices, Vector, Bending]]:
        """Return each value of `by` with its rows' places, their weights and their `Bending`."""
        measured = []
        for name, cell in self._cells(chunk, None)[1].items():
            settings = ([part for _, part in versions] for versions in self._parts(cell))
            places, weight = np.asarray(cell.columns[_PLACE], np.intp), self._weights(cell)
            measured.append((name, places, weight, Bending.of(self.means[0], settings, weight)))
        return measured

    def _of_cell(self, chunk: Chunk) -> tuple[Any, ...]:
        """Return the rows' weight, their summed predictions, and totals by setting and response."""
        totals = []
        predicted = np.zeros(len(self.rule.settings))
        for index, versions in enumerate(self._parts(chunk)):
            parts = [part for _, part in versions]
            if self.predicts:
                predicted[index] = sum(part.weight @ self._predicted(r) for r, part in versions)
            if (factors := chunk.columns.get(_FACTOR)) is None:
                totals += [mean.summed(parts) for mean in self.means]
            else:
                totals.append(summed_by_sample(self.means[0], parts, np.asarray(factors)))
        return float(self._weights(chunk).sum()), predicted, *totals

    def _versions(
        self, setting: Setting, chunk: Chunk
    ) -> Sequence[tuple[Chunk, Block, Vector | float]]:
        """Return the rows under a setting, encoded, with a multiplier. A slope has two versions."""
        rows = setting.applied(chunk)
        setting.require_defined(self.design, rows)
        if self.slope is None:
            return [(rows, self.design.encode(rows), 1.0)]
        return self.slope.versions(rows)

    def _predicted(self, rows: Chunk) -> Vector:
        state = self.request.state
        block = state.with_precisions(state.design.encode(rows), rows)
        pieces = block.pieces(width=state.fit.width)
        return np.concatenate(
            [self.request.in_units(of_numbers(state.fit).predictives(p))[0].mean for p in pieces]
        )


def _with_sample(work: _Pass, pieces: Parts[Chunk]) -> Parts[Chunk]:
    """Give many rows the column `_FACTOR`, which picks those that take the posterior's draws."""
    mean = work.means[0]
    if mean.draws is None or mean.link.linear:
        return pieces
    if (n_rows := pieces.fold(len, operator.add) or 0) <= _FEW_ROWS:
        return pieces
    pieces = pieces.numbered(len, _placed)
    by_cell = defaultdict(list)
    for name, *measured in pieces.fold(work.bending, operator.add) or []:
        by_cell[name].append(measured)
    factors = np.zeros(n_rows)
    for cell in by_cell.values():
        places, weights, bendings = zip(*cell, strict=True)
        factors[np.concatenate(places)] = Bending.joined(bendings).factors(np.concatenate(weights))
    return pieces.map(partial(_with_factors, factors))


def _placed(chunk: Chunk, before: int) -> Chunk:
    return replace(
        chunk, columns={**chunk.columns, _PLACE: before + np.arange(len(chunk), dtype=float)}
    )


def _with_factors(factors: Vector, chunk: Chunk) -> Chunk:
    places = np.asarray(chunk.columns[_PLACE], np.intp)
    return replace(chunk, columns={**chunk.columns, _FACTOR: factors[places]})


def _merge(left: _Sums, right: _Sums) -> _Sums:
    shared = left[0].keys() & right[0].keys()
    both = {cell: add_each(left[0][cell], right[0][cell]) for cell in shared}
    return left[0] | right[0] | both, left[1].merge(right[1]), left[2] + right[2]
