"""From a table to the rows that a fit uses, and from those to blocks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from threading import Lock
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from linbayes.common.columns import Chunk, Kind, match_name, resolve_name
from linbayes.common.notices import Notice
from linbayes.common.row_design import RowDesign
from linbayes.core.families.family import Family
from linbayes.core.summaries.average import Average
from linbayes.core.summaries.blocks import Block, Source, add_each
from linbayes.core.summaries.layout import Layout
from linbayes.core.summaries.scatter import ColumnScatter
from linbayes.errors import InputError, counted, listing
from linbayes.formula import evaluate
from linbayes.formula.design import Design
from linbayes.formula.knots import Counts
from linbayes.formula.nulls import Nullable
from linbayes.formula.responses import censoring, trials
from linbayes.io.tables import Table
from linbayes.model.data.batches import RowsDigest
from linbayes.parallel.parts import LocalParts, Parts, merge_all

T = TypeVar("T")

_ChunkKey: TypeAlias = tuple[str, int]  # a chunk's file, and the number of its first row
_MOST_CELLS_KEPT = 2**25  # 256 MB
_LOWEST_ROWS = 100  # of a possible count, at which its intervals are looked at


class LowestRows(NamedTuple):
    """Some rows in which a column is least, and its mean there."""

    mean: float
    rows: Chunk


@dataclass(frozen=True)
class Census:
    """A count of the rows that were read and dropped, and a summary of the usable ones."""

    n_read: int = 0
    n_dropped: int = 0
    missing: Counter[str] = field(default_factory=Counter)  # dropped rows, by the empty column
    # These two are found only for rows that are measured.
    extents: dict[str, ColumnScatter] = field(default_factory=dict)  # by numeric column
    trace: RowsDigest = field(default_factory=RowsDigest)
    # These two are of the watched column, if there is one.
    holds_counts: bool = True
    lowest: LowestRows | None = None

    def merge(self, other: Census) -> Census:
        """Return the census of both sets of rows."""
        in_both = {
            name: extent.merge(other.extents[name])
            for name, extent in self.extents.items()
            if name in other.extents
        }
        lowest = filter(None, [self.lowest, other.lowest])
        return Census(
            n_read=self.n_read + other.n_read,
            n_dropped=self.n_dropped + other.n_dropped,
            missing=self.missing + other.missing,
            extents=self.extents | other.extents | in_both,
            trace=self.trace.merge(other.trace),
            holds_counts=self.holds_counts and other.holds_counts,
            lowest=min(lowest, key=lambda candidate: candidate.mean, default=None),
        )


class TrialCounts(NamedTuple):
    """What turns a fit to successes and failures apart into a fit to rows of trials."""

    n_split: int = 0  # rows that have both outcomes, and so are fitted as two
    n_empty: int = 0  # rows that have no trials
    log_orderings: float = 0.0  # the sum of the log binomial coefficients


def usable(
    row_design: RowDesign, nullable: Nullable, chunk: Chunk, optional: Collection[str] = ()
) -> Chunk | None:
    """Return the rows of positive weight that have every column but the `optional` ones."""
    wanted = nullable.complete(chunk, chunk.columns.keys() - set(optional))
    if row_design.weights is not None:
        wanted &= row_design.weights_of(chunk) > 0
    return chunk.filter(wanted) if wanted.any() else None


@dataclass(frozen=True)
class _Sieve:
    """The rule for which rows are usable, and what a census is to find of them."""

    row_design: RowDesign
    nullable: Nullable
    optional: Collection[str]
    measure: bool
    watched: str | None

    def usable(self, chunk: Chunk) -> Chunk | None:
        return usable(self.row_design, self.nullable, chunk, self.optional)

    def census(self, chunk: Chunk) -> Census:
        return self.sift(chunk)[1]

    def sift(self, chunk: Chunk) -> tuple[Chunk | None, Census]:
        """Return a chunk's usable rows, and its census."""
        rows = self.usable(chunk)
        census = Census(len(chunk)) if rows is chunk else self._count_dropped(chunk)
        if rows is None:
            return None, census
        if self.measure:
            census = replace(census, extents=self._extents(rows), trace=RowsDigest.of(rows))
        if self.watched is None:
            return rows, census
        y = np.asarray(rows.columns[self.watched])
        # The first few values rule out most measurements, at no cost.
        if any((values != np.abs(np.rint(values))).any() for values in (y[:20], y)):
            return rows, replace(census, holds_counts=False)
        least = np.argsort(y, kind="stable")[:_LOWEST_ROWS]
        return rows, replace(census, lowest=LowestRows(float(y[least].mean()), rows.take(least)))

    def _count_dropped(self, chunk: Chunk) -> Census:
        """Count the incomplete rows. One of weight 0 is no row, and so is not dropped."""
        needed = [name for name in chunk.columns if name not in self.optional]
        incomplete = ~self.nullable.complete(chunk, needed)
        if self.row_design.weights is not None:
            incomplete &= np.asarray(chunk.columns[self.row_design.weights]) != 0
        dropped = chunk.filter(incomplete)
        missing: Counter[str] = Counter()
        for name in needed:
            is_to_blame = ~self.nullable.complete(dropped, [name]) & ~dropped.complete([name])
            if is_to_blame.any():
                missing[name] = int(is_to_blame.sum())
        return Census(len(chunk), len(dropped), missing)

    def _extents(self, rows: Chunk) -> dict[str, ColumnScatter]:
        """Return the range and the moments of each numeric column that has any values."""
        may_be_empty = {*self.optional, *self.nullable.columns}
        extents = {}
        with np.errstate(invalid="ignore"):  # an open bound is infinite
            for name, column in rows.columns.items():
                if isinstance(column, np.ndarray):
                    values = column[~np.isnan(column)] if name in may_be_empty else column
                    if len(values):
                        extents[name] = ColumnScatter.of(values)
        return extents


@dataclass
class UsableRows:
    """The rows of a table that a model can use. They are in `parts`, which is read on demand."""

    table: Table
    kinds: Mapping[str, Kind]
    row_design: RowDesign
    measure: bool = False  # the census also finds the extent of each numeric column
    watched: str | None = None  # a response that may be a count
    optional: Sequence[str] = ()  # the predictors that a row may lack
    nullable: Nullable = field(default_factory=Nullable)
    # Sampling weights add up to Kish's effective number of rows, as tests need, and not to theirs.
    effective: bool = False

    def __post_init__(self) -> None:
        self.nullable = self.nullable.without(self.row_design.columns)
        self._sieve = _Sieve(
            self.row_design, self.nullable, self.optional, self.measure, self.watched
        )
        self._censuses: dict[_ChunkKey, Census] = {}  # a cache, so that a file is read only once
        self._chunks = self.table.chunks(self.kinds)
        if self.table.remote or (self.row_design.sampled and self.weights is not None):
            self._chunks = self._chunks.kept()
        sift = self._sieve.usable if self.table.remote else self._sift_and_cache
        self.parts: Parts[Chunk] = self._chunks.map(sift)
        self.scale_weights(self)

    def _sift_and_cache(self, chunk: Chunk) -> Chunk | None:
        """Return a chunk's usable rows, and remember its census."""
        if not len(chunk):
            self._censuses[chunk.where, -1] = Census()
            return None
        rows, self._censuses[_key(chunk)] = self._sieve.sift(chunk)
        return rows

    def census(self) -> Census:
        """Count and summarise the rows. This reads a local table only if nothing else has yet."""
        if self.table.remote:
            return self._chunks.fold(self._sieve.census, Census.merge) or Census()
        if not self._censuses:
            self._chunks.map(self._sift_and_cache).fold(len, max)
        in_order = (self._censuses[key] for key in sorted(self._censuses))
        return merge_all(Census.merge, in_order) or Census()

    def keep(self) -> None:
        """Read the table only once, however many passes follow."""
        if not self.table.remote:
            self.parts = self.parts.kept()

    def within(self, parts: Parts[Chunk]) -> UsableRows:
        """Return some of these rows. Their census is still that of the whole table."""
        chosen = copy(self)
        chosen.parts = parts
        return chosen

    def outside(self) -> Parts[Chunk]:
        """Return a survey's rows of weight 0, which were sampled but are not of those studied."""
        return self._chunks.map(partial(_of_zero_weight, self.row_design))

    def none_left(self) -> InputError:
        """Return the error that says why no row is usable."""
        census = self.census()
        if not census.n_read:
            return InputError("The data has no rows.")
        if empty := sorted(name for name, n in census.missing.items() if n == census.n_read):
            return InputError(f"No row is complete: there are no values in {listing(empty)}.")
        text = "No rows are left: each one is incomplete or has zero weight."
        by_count = sorted(census.missing.items(), key=lambda pair: (-pair[1], pair[0]))
        if emptiest := [f"{name} ({count:,})" for name, count in by_count[:5]]:
            text += (
                f" The columns with most empty cells, in {census.n_read:,} rows, are "
                f"{listing(emptiest)}. Leave out the emptiest."
            )
        return InputError(text)

    @property
    def weights(self) -> str | None:
        """The column of each part that holds the weights to fit with."""
        return self.row_design.working_weights

    def scale_weights(self, counted: UsableRows) -> None:
        """Add the weights to fit with. Sampled ones are scaled to suit the `counted` rows."""
        if self.weights != self.row_design.weights:
            unit = self._unit_of_weight(counted) if self.row_design.sampled else 1.0
            self.parts = self.parts.map(partial(self.row_design.with_working_weights, unit=unit))

    def _unit_of_weight(self, counted: UsableRows) -> float:
        """Return what sampling weights are divided by, since their size means nothing."""
        work = partial(_weight_moments, self.row_design)
        count, total, squares = counted.parts.fold(work, add_each) or (0, 0.0, 0.0)
        if not count:
            return 1.0
        return float(squares / total if self.effective else total / count)

    def effective_share(self) -> float:
        """Return Kish's effective number of rows over their number, which is 1 unless sampled."""
        if not (self.row_design.sampled and self.weights):
            return 1.0
        work = partial(_weight_moments, self.row_design)
        count, total, squares = self.parts.fold(work, add_each) or (1, 1.0, 1.0)
        return float(total**2 / (count * squares))

    def row_counts(self, design: Design) -> Counts:
        """Return what gives each row's share in an average, in which a precision has no say."""
        return design.row_counts(None if self.row_design.precisions else self.weights)

    def pieces(self, design: Design, family: Family) -> Parts[Chunk]:
        """Return chunks of a size to encode, with trials split and the responses checked."""
        pieces = self.parts.split(partial(Chunk.pieces, most_rows=design.block_rows))
        if design.margins and isinstance(pieces, LocalParts):
            # Flexible terms make dozens of columns of each, which memory may not hold.
            n_cells = self.census().n_read * design.layout.n_slopes
            pieces = replace(pieces, in_memory=pieces.in_memory and n_cells <= _MOST_CELLS_KEPT)
        if design.has_trials or family.response.bounded:
            return pieces.map(partial(_with_valid_responses, design, family, self.weights))
        return pieces

    def source(self, design: Design, family: Family) -> Source:
        """Encode the rows as the blocks that a method fits."""
        encode = partial(design.encode, weights=self.weights, labelled=True)
        blocks = self.pieces(design, family).map(encode)
        return Source(blocks, design.layout, design.sparse, self.none_left)

    def average(self, design: Design, family: Family) -> Average:
        """Return the average encoded row, in a pass of its own."""
        return self.average_of(self.source(design, family))

    def average_of(self, source: Source) -> Average:
        """Return the average row of a source that holds these rows, already encoded."""
        of_block = partial(_average, source.layout, self.row_design.precisions)
        return source.fold(of_block, Average.merge)

    def with_average(
        self, design: Design, family: Family, work: Callable[[Source], T]
    ) -> tuple[T, Average | None]:
        """Return the result of some work that reads all the blocks, and the average encoded row.

        Local blocks are averaged as the work first reads them, which saves a pass.
        """
        source = self.source(design, family)
        if self.table.remote:
            return work(source), self.average(design, family)
        averaged: set[_ChunkKey] = set()
        average: Average | None = None
        lock = Lock()

        def encode_and_average(chunk: Chunk) -> Block:
            nonlocal average
            block = design.encode(chunk, self.weights, labelled=True)
            if _key(chunk) not in averaged:
                averaged.add(_key(chunk))
                of_block = _average(design.layout, self.row_design.precisions, block)
                with lock:
                    average = merge_all(Average.merge, [average, of_block])
            return block

        result = work(replace(source, parts=self.pieces(design, family).map(encode_and_average)))
        return result, average

    def trials(self, design: Design) -> TrialCounts:
        """Count what splitting rows of trials into successes and failures changes."""
        if not design.has_trials:
            return TrialCounts()
        work = partial(trials.tally, design.formula.responses[0], design.extents, self.weights)
        return TrialCounts(*self.parts.fold(work, add_each) or ())

    def new_levels(self, design: Design) -> dict[str, frozenset[str]]:
        """Return the levels that the design has not seen, by grouping."""
        if not design.groups:
            return {}
        self.keep()
        return self.parts.fold(design.new_levels, merge_levels) or {}


def _key(chunk: Chunk) -> _ChunkKey:
    return chunk.where, int(chunk.numbers[0])


def _of_zero_weight(row_design: RowDesign, chunk: Chunk) -> Chunk | None:
    wanted = (row_design.weights_of(chunk) == 0) & chunk.complete(row_design.columns)
    return chunk.filter(wanted) if wanted.any() else None


def _weight_moments(row_design: RowDesign, rows: Chunk) -> tuple[int, float, float]:
    """Return the number of rows, the sum of their weights, and the sum of the squares."""
    weights = row_design.weights_of(rows)
    return len(weights), float(weights.sum()), float(weights @ weights)


def _average(layout: Layout, precisions: bool, block: Block) -> Average:
    with np.errstate(over="ignore", invalid="ignore"):
        return Average.of(layout, replace(block, weight=None) if precisions else block)


def _with_valid_responses(
    design: Design, family: Family, weights: str | None, chunk: Chunk
) -> Chunk | None:
    """Refuse a response that the family can't have, and split trials by their outcome."""
    node = design.formula.responses[0]
    if design.has_trials:
        rows = design.by_outcome(chunk, weights)
        return rows if len(rows) else None
    if design.censored:
        censoring.require_valid(node, family.response, chunk, design.statuses)
        return chunk
    y = design.response(chunk)[:, 0]
    if family.response.whole:
        for_rates = " For a rate, model the count, with offset(log(exposure))."
        trials.require_counts(node, y, chunk, for_rates if (y >= 0).all() else "")
    response = family.response.under(design.further)
    response.require_valid(y, node.name, partial(evaluate.row_of, node, chunk))
    return chunk


def label_kind(table: Table, name: str, known: Mapping[str, Kind], role: str) -> tuple[str, Kind]:
    """Return the name of a column whose values are to be labels, and how to read it.

    A column that the model already reads, and so is `known`, is read in the same way.
    """
    name = _one_column(table, name, role)
    if matches := match_name(name, known):
        return matches[0], known[matches[0]]
    as_labels: dict[Kind, Kind] = {"number": "code", "date": "text"}
    kind = table.schema.kinds[name]
    return name, as_labels.get(kind, kind)


def ordered_kind(table: Table, name: str, known: Mapping[str, Kind], role: str) -> tuple[str, Kind]:
    """Return the name of a column that is to put the rows in order, and how to read it."""
    name = _one_column(table, name, role)
    known_name = next(iter(match_name(name, known)), name)
    kind = known.get(known_name) or table.schema.kinds[name]
    if kind not in ("number", "date"):
        what = "the model takes it as a category" if known_name in known else "it holds labels"
        raise InputError(f"{role} needs a column of numbers or dates, and for {name}, {what}.")
    return known_name, kind


def _one_column(table: Table, name: object, role: str) -> str:
    if not isinstance(name, str):
        raise InputError(f"{role} must be the name of one column.")
    return resolve_name(name, table.schema.kinds, f" for {role}")


def merge_levels(
    left: dict[str, frozenset[str]], right: dict[str, frozenset[str]]
) -> dict[str, frozenset[str]]:
    """Return the union of two sets of levels, by grouping."""
    return left | {name: new | left.get(name, frozenset()) for name, new in right.items()}


def no_trials(count: int) -> list[Notice]:
    """Return the notice of rows that were left out for having no trials, if there were any."""
    if not count:
        return []
    return [Notice("data", f"Left out for having no trials: {counted(count, 'row')}.")]
