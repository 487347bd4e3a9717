"""One pass over some rows, which sums their mean response within each value of `by`."""

from __future__ import annotations

import operator
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress, pairwise
from typing import Any

import numpy as np

from linbayes.common.arrays import Indices, Matrix, Vector
from linbayes.common.columns import Categories, Chunk, Kind
from linbayes.core.fits.fit import of_numbers
from linbayes.core.inference.averages import MeanResponse, Totals, WeightedRows
from linbayes.core.inference.cell_sums import summed_by_run
from linbayes.core.inference.group_errors import GroupErrors, LevelSums
from linbayes.core.inference.remainders import Bending, summed_by_sample
from linbayes.core.inference.systematic import LEAST_SAMPLE
from linbayes.core.summaries.blocks import Block, add_each
from linbayes.formula.calendar_variables import calendar_variables
from linbayes.formula.design import Design
from linbayes.formula.knots import Counts
from linbayes.model.predicting.outside import Outside
from linbayes.model.predicting.request import Request
from linbayes.model.questions.population import GroupRule, as_part
from linbayes.model.questions.settings import Setting
from linbayes.model.questions.slopes import Slope
from linbayes.parallel.parts import Parts

_FEW_ROWS = 4000  # up to which every row takes the posterior's draws
_FEW_SETTINGS = 8  # past which that number of rows falls in proportion
SHARE, _PLACE, _FACTOR = " share", " place", " factor"

CellName = tuple[str, ...]
"""The labels that some rows have in each column of `by`."""

_Sums = tuple[dict[CellName, tuple[Any, ...]], Outside, int]
"""What `Pass.sums` returns."""


def labels_of(design: Design, name: str, kind: Kind, chunk: Chunk) -> Categories:
    if name not in chunk.columns:
        return calendar_variables(design)[name].labels(chunk)
    return Categories.of(chunk.columns[name], boolean=kind == "boolean")


def cells_of(
    design: Design, by: Mapping[str, Kind], chunk: Chunk
) -> tuple[Indices, list[CellName]]:
    """Return the number of each row's cell, and the names of the cells that these rows have."""
    columns = [labels_of(design, name, kind, chunk) for name, kind in by.items()]
    codes, first = np.zeros(len(chunk), np.intp), np.arange(min(len(chunk), 1))
    for column in columns:
        combined = codes * len(column.labels) + column.codes
        _, first, codes = np.unique(combined, return_index=True, return_inverse=True)
    return codes, [tuple(column.labels[column.codes[row]] for column in columns) for row in first]


@dataclass(frozen=True)
class Pass:
    """One pass over the rows. It holds none of them, so that it alone travels to workers."""

    request: Request
    design: Design  # which numbers the new levels
    rule: GroupRule
    means: list[MeanResponse]
    counts: Counts
    by: Mapping[str, Kind]
    slope: Slope | None
    predicts: bool
    # For a classical average over many groups: their errors, and `GroupErrors.shared` by cell.
    errors: GroupErrors | None = None
    shared: Mapping[CellName, Vector] | None = None

    def sums(self, wanted: frozenset[CellName], chunk: Chunk) -> _Sums:
        """Return the sums for each wanted value of `by`.

        Also return what lies outside the training rows, and the number of rows with no trials.
        """
        counted = self._counted(chunk)
        rows, names, edges = self._cells(counted, wanted)
        sums = dict(zip(names, self._of_cells(rows, names, edges), strict=True)) if names else {}
        outside = Outside()
        # Some of the values that stand for a hole are far out by design.
        for setting in self.rule.settings if names and SHARE not in rows.columns else ():
            outside = outside.merge(Outside.far(self.request.state, setting.applied(rows)))
        return sums, outside, len(chunk) - len(counted)

    def _counted(self, chunk: Chunk) -> Chunk:
        counts = self.counts(chunk)
        return chunk if counts is None else chunk.filter(counts > 0)

    def _cells(
        self, rows: Chunk, wanted: frozenset[CellName] | None
    ) -> tuple[Chunk, list[CellName], Indices]:
        """Return the `wanted` rows sorted by `by`, its values, and the edges between those."""
        if not self.by:
            return rows, [()] if len(rows) else [], np.array([0, len(rows)])
        codes, names = cells_of(self.design, self.by, rows)
        sizes = np.bincount(codes)
        is_wanted = np.array([wanted is None or name in wanted for name in names], bool)
        order = np.argsort(codes, kind="stable")[np.repeat(is_wanted, sizes)]
        return (
            rows.take(order),
            list(compress(names, is_wanted)),
            np.append(0, sizes[is_wanted].cumsum()),
        )

    def sizes(self, chunk: Chunk) -> Counter[CellName]:
        """Count the rows of each value of `by`."""
        _, names, edges = self._cells(self._counted(chunk), None)
        return Counter(dict(zip(names, np.diff(edges).tolist(), strict=True)))

    def level_sums(self, wanted: frozenset[CellName], chunk: Chunk) -> dict[CellName, LevelSums]:
        """Return what says how far each wanted cell's rows share the errors of their groups."""
        assert self.errors is not None
        rows, names, edges = self._cells(self._counted(chunk), wanted)
        if not names:
            return {}
        (_, part), *_ = next(self._parts(rows))
        part = replace(part, weight=self._weights(rows))
        return dict(zip(names, self.errors.level_sums(part, edges), strict=True))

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

    def bending(
        self, wanted: frozenset[CellName], chunk: Chunk
    ) -> list[tuple[CellName, Indices, Vector, Bending]]:
        """Return each wanted value with its rows' places, their weights and their `Bending`."""
        measured = []
        rows, names, edges = self._cells(self._counted(chunk), wanted)
        for name, ends in zip(names, pairwise(edges), strict=True):
            cell = rows.take(slice(*ends))
            settings = ([part for _, part in versions] for versions in self._parts(cell))
            places, weight = np.asarray(cell.columns[_PLACE], np.intp), self._weights(cell)
            measured.append((name, places, weight, Bending.of(self.means[0], settings, weight)))
        return measured

    def _of_cells(
        self, chunk: Chunk, names: list[CellName], edges: Indices
    ) -> Iterator[tuple[Any, ...]]:
        """Yield the sums of the rows between each two edges.

        They are the weight, the predictions, the rows that treat groups in each of the `WAYS`, and
        then the totals by setting and response.
        """
        totals = []
        predicted = np.zeros((len(self.rule.settings), len(chunk)))
        shared = None if self.shared is None else np.array([self.shared[name] for name in names])
        for index, versions in enumerate(self._parts(chunk)):
            parts = [part for _, part in versions]
            if self.predicts:
                by_version = (self._predicted(*version, edges, shared) for version in versions)
                predicted[index] = sum(by_version)
            if self.errors is not None and shared is not None:
                totals.append(self.errors.summed(self.means[0], parts, edges, shared))
                continue
            factors = np.asarray(chunk.columns.get(_FACTOR, 1.0))
            totals += [_summed(mean, parts, factors, edges) for mean in self.means]
        by_row = (self._weights(chunk), predicted.T, self.rule.ways(chunk).T)
        sums = (np.add.reduceat(values, edges[:-1]) for values in by_row)
        return zip(*sums, *totals, strict=True)

    def _versions(
        self, setting: Setting, chunk: Chunk
    ) -> Sequence[tuple[Chunk, Block, Vector | float]]:
        """Return the rows under a setting, encoded, with a multiplier. A slope has two versions."""
        rows = setting.applied(chunk)
        setting.require_defined(self.design, rows)
        if self.slope is None:
            return [(rows, self.design.encode(rows), 1.0)]
        return self.slope.versions(rows)

    def _predicted(
        self, rows: Chunk, part: WeightedRows, edges: Indices, shared: Matrix | None
    ) -> Vector:
        """Return each row's weight times its prediction, or what stands for that in an average."""
        means = self._predictions(rows)
        if self.errors is not None and shared is not None:
            averaged = self.errors.row_means(self.means[0], part, edges, shared)
            means = np.where(np.isnan(averaged), means, averaged)
        return part.weight * means

    def _predictions(self, rows: Chunk) -> Vector:
        state = self.request.state
        block = state.with_precisions(state.design.encode(rows), rows)
        if state.design.classes:
            return np.exp(self.request.log_proba(block)[:, 1])
        pieces = block.pieces(width=state.fit.width)
        return np.concatenate(
            [self.request.in_units(of_numbers(state.fit).predictives(p))[0].mean for p in pieces]
        )


def _summed(
    mean: MeanResponse, parts: list[WeightedRows], factors: Vector, edges: Indices
) -> list[Totals]:
    """Sum the versions of the rows between each two edges, by a sample where `factors` give one."""
    if len(parts) == 1 and len(edges) > 2 and (factors == 1).all():
        return list(summed_by_run(mean, parts[0], edges))
    spans = [slice(*ends) for ends in pairwise(edges)]
    cells = ([part.piece(span) for part in parts] for span in spans)
    if not factors.ndim:
        return list(map(mean.summed, cells))
    return [summed_by_sample(mean, cell, factors[s]) for cell, s in zip(cells, spans, strict=True)]


def with_sample(work: Pass, pieces: Parts[Chunk]) -> Parts[Chunk]:
    """Give many rows the column `_FACTOR`, which picks those that take the posterior's draws."""
    mean = work.means[0]
    if mean.draws is None or mean.link.linear or mean.predictor.is_curved:
        return pieces
    n_rows = pieces.fold(len, operator.add) or 0
    if n_rows * max(len(work.rule.settings) / _FEW_SETTINGS, 1) <= _FEW_ROWS:
        return pieces
    sizes = pieces.fold(work.sizes, operator.add) if work.by else Counter({(): n_rows})
    large = frozenset(name for name, size in (sizes or {}).items() if size > 2 * LEAST_SAMPLE)
    if not large:
        return pieces
    pieces = pieces.numbered(len, _placed)
    by_cell = defaultdict(list)
    for name, *measured in pieces.fold(partial(work.bending, large), operator.add) or []:
        by_cell[name].append(measured)
    factors = np.ones(n_rows)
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


def merge_cells(left: dict[CellName, Any], right: dict[CellName, Any]) -> dict[CellName, Any]:
    """Add up two sets of sums, cell by cell."""
    return left | right | {cell: add_each(left[cell], right[cell]) for cell in left.keys() & right}


def merge_sums(left: _Sums, right: _Sums) -> _Sums:
    return merge_cells(left[0], right[0]), left[1].merge(right[1]), left[2] + right[2]
