"""One pass over some rows, which sums their mean response within each value of `by`."""

from __future__ import annotations

import operator
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress, pairwise
from typing import Any

import numpy as np

from linbayes.common.arrays import Indices, Vector
from linbayes.common.columns import Categories, Chunk, Kind
from linbayes.core.fits.fit import of_numbers
from linbayes.core.inference.averages import MeanResponse, Totals, WeightedRows
from linbayes.core.inference.cell_sums import summed_by_run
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

_Sums = tuple[dict[str, tuple[Any, ...]], Outside, int]
"""What `Pass.sums` returns."""


def labels_of(design: Design, name: str, kind: Kind, chunk: Chunk) -> Categories:
    if name not in chunk.columns:
        return calendar_variables(design)[name].labels(chunk)
    return Categories.of(chunk.columns[name], boolean=kind == "boolean")


@dataclass(frozen=True)
class Pass:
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
        counted = self._counted(chunk)
        rows, names, edges = self._cells(counted, wanted)
        sums = dict(zip(names, self._of_cells(rows, edges), strict=True)) if names else {}
        outside = Outside()
        # Some of the values that stand for a hole are far out by design.
        for setting in self.rule.settings if names and SHARE not in rows.columns else ():
            outside = outside.merge(Outside.far(self.request.state, setting.applied(rows)))
        return sums, outside, len(chunk) - len(counted)

    def _counted(self, chunk: Chunk) -> Chunk:
        counts = self.counts(chunk)
        return chunk if counts is None else chunk.filter(counts > 0)

    def _cells(
        self, rows: Chunk, wanted: frozenset[str] | None
    ) -> tuple[Chunk, list[str], Indices]:
        """Return the `wanted` rows sorted by `by`, its values, and the edges between those."""
        if self.by is None:
            return rows, [""] if len(rows) else [], np.array([0, len(rows)])
        labels = labels_of(self.design, *self.by, rows)
        codes, sizes = np.unique(labels.codes, return_counts=True)
        names = [labels.labels[code] for code in codes]
        is_wanted = np.array([wanted is None or name in wanted for name in names], bool)
        order = np.argsort(labels.codes, kind="stable")[np.repeat(is_wanted, sizes)]
        return (
            rows.take(order),
            list(compress(names, is_wanted)),
            np.append(0, sizes[is_wanted].cumsum()),
        )

    def sizes(self, chunk: Chunk) -> Counter[str]:
        """Count the rows of each value of `by`."""
        _, names, edges = self._cells(self._counted(chunk), None)
        return Counter(dict(zip(names, np.diff(edges).tolist(), strict=True)))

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
        self, wanted: frozenset[str], chunk: Chunk
    ) -> list[tuple[str, Indices, Vector, Bending]]:
        """Return each wanted value with its rows' places, their weights and their `Bending`."""
        measured = []
        rows, names, edges = self._cells(self._counted(chunk), wanted)
        for name, ends in zip(names, pairwise(edges), strict=True):
            cell = rows.take(slice(*ends))
            settings = ([part for _, part in versions] for versions in self._parts(cell))
            places, weight = np.asarray(cell.columns[_PLACE], np.intp), self._weights(cell)
            measured.append((name, places, weight, Bending.of(self.means[0], settings, weight)))
        return measured

    def _of_cells(self, chunk: Chunk, edges: Indices) -> Iterator[tuple[Any, ...]]:
        """Yield the sums of the rows between each two edges.

        They are the weight, the predictions, the rows that treat groups in each of the `WAYS`, and
        then the totals by setting and response.
        """
        totals = []
        predicted = np.zeros((len(self.rule.settings), len(chunk)))
        for index, versions in enumerate(self._parts(chunk)):
            parts = [part for _, part in versions]
            if self.predicts:
                predicted[index] = sum(part.weight * self._predicted(r) for r, part in versions)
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

    def _predicted(self, rows: Chunk) -> Vector:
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
    sizes = Counter({"": n_rows}) if work.by is None else pieces.fold(work.sizes, operator.add)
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


def merge_sums(left: _Sums, right: _Sums) -> _Sums:
    shared = left[0].keys() & right[0].keys()
    both = {cell: add_each(left[0][cell], right[0][cell]) for cell in shared}
    return left[0] | right[0] | both, left[1].merge(right[1]), left[2] + right[2]
