"""From a table to the rows that a fit uses, and from those to blocks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from threading import Lock

import numpy as np

from linbayes.core.common.columns import Chunk, Kind, match_name, resolve_name
from linbayes.core.common.notices import Notice
from linbayes.core.common.row_design import RowDesign
from linbayes.core.families.family import Family
from linbayes.core.summaries.average import Average
from linbayes.core.summaries.blocks import Block, Source, add_each
from linbayes.core.summaries.layout import Layout
from linbayes.core.summaries.scatter import ColumnScatter
from linbayes.engine.parts import Parts, merge_all
from linbayes.errors import InputError, counted, listing
from linbayes.formula import censoring, evaluate, trials
from linbayes.formula.design import Design
from linbayes.formula.knots import Counts
from linbayes.formula.nulls import Nullable
from linbayes.model.batches import Trace
from linbayes.sources.tables import Table

_WATCHED_ROWS = 100


@dataclass(frozen=True)
class Census:
    """The rows that were read, those that were incomplete and why, and the extent of the rest."""

    n_read: int = 0
    n_dropped: int = 0
    missing: Counter[str] = field(default_factory=Counter)  # dropped rows, by the empty column
    extents: dict[str, ColumnScatter] = field(default_factory=dict)
    whole: bool = True  # the watched column holds counts
    lowest: tuple[tuple[float, Chunk], ...] = ()  # some rows where it is least, and its mean there
    trace: Trace = field(default_factory=Trace)  # like the extents, only of rows that are measured

    def merge(self, other: Census) -> Census:
        both = {
            name: tally.merge(other.extents[name])
            for name, tally in self.extents.items()
            if name in other.extents
        }
        return Census(
            self.n_read + other.n_read,
            self.n_dropped + other.n_dropped,
            self.missing + other.missing,
            self.extents | other.extents | both,
            self.whole and other.whole,
            tuple(sorted(self.lowest + other.lowest, key=lambda pair: pair[0])[:1]),
            self.trace.merge(other.trace),
        )


def usable(
    row_design: RowDesign, nullable: Nullable, chunk: Chunk, optional: Collection[str] = ()
) -> Chunk | None:
    """Return the rows of positive weight that have every column but the `optional` ones."""
    wanted = nullable.complete(chunk, chunk.columns.keys() - set(optional))
    if row_design.weights is not None:
        wanted &= row_design.weights_of(chunk) > 0
    return chunk.filter(wanted) if wanted.any() else None


def _outside(row_design: RowDesign, chunk: Chunk) -> Chunk | None:
    wanted = (row_design.weights_of(chunk) == 0) & chunk.complete(row_design.columns)
    return chunk.filter(wanted) if wanted.any() else None


def _weight_moments(row_design: RowDesign, rows: Chunk) -> tuple[int, float, float]:
    weights = row_design.weights_of(rows)
    return len(weights), float(weights.sum()), float(weights @ weights)


def _sift(
    row_design: RowDesign,
    nullable: Nullable,
    measure: bool,
    watched: str | None,
    optional: Collection[str],
    chunk: Chunk,
) -> tuple[Chunk | None, Census]:
    rows, census = usable(row_design, nullable, chunk, optional), Census(len(chunk))
    weights = row_design.weights
    if rows is not chunk:
        needed = [name for name in chunk.columns if name not in optional]
        incomplete = ~nullable.complete(chunk, needed)
        if weights is not None:
            incomplete &= np.asarray(chunk.columns[weights]) != 0
        lost = chunk.filter(incomplete)
        missing = Counter(
            {
                name: int((~nullable.complete(lost, [name]) & ~lost.complete([name])).sum())
                for name in needed
            }
        )
        census = Census(len(chunk), len(lost), +missing)
    if rows is not None and measure:
        census = replace(census, trace=Trace.of(rows))
        numeric = ((name, v) for name, v in rows.columns.items() if isinstance(v, np.ndarray))
        holed = {*optional, *nullable.columns}
        seen = ((name, v[v == v] if name in holed else v) for name, v in numeric)
        with np.errstate(invalid="ignore"):  # an open bound is infinite
            census.extents.update(
                {name: ColumnScatter.of(values) for name, values in seen if len(values)}
            )
    if rows is not None and watched is not None:
        y = np.asarray(rows.columns[watched])
        if any((part != np.abs(np.rint(part))).any() for part in (y[:20], y)):
            return rows, replace(census, whole=False)
        least = np.argsort(y, kind="stable")[:_WATCHED_ROWS]
        census = replace(census, lowest=((float(y[least].mean()), rows.take(least)),))
    return rows, census


@dataclass
class UsableRows:
    """The usable rows of a table, and a count of the others."""

    table: Table
    kinds: Mapping[str, Kind]
    row_design: RowDesign
    measure: bool = False  # also find the extent of each numeric column
    watched: str | None = None  # a response that may be a count
    optional: Sequence[str] = ()  # the predictors that a row may lack
    nullable: Nullable = field(default_factory=Nullable)
    # Sampling weights add up to Kish's effective number of rows, as tests need, and not to theirs.
    effective: bool = False
    _counts: dict[tuple[str, int], Census] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._chunks = self.table.chunks(self.kinds)
        self.nullable = self.nullable.without(self.row_design.columns)
        scaled = self.row_design.sampled and self.weights is not None
        if self.table.remote or scaled:
            self._chunks = self._chunks.kept()
        # Local rows are counted as they pass, so that a file is read only once.
        prepare = (
            partial(usable, self.row_design, self.nullable, optional=self.optional)
            if self.table.remote
            else self._counted
        )
        self.parts: Parts[Chunk] = self._chunks.map(prepare)
        self.scale_weights(self)

    def scale_weights(self, counted: UsableRows) -> None:
        """Add the weights to fit with. Sampled ones are scaled to suit the `counted` rows."""
        if self.weights != self.row_design.weights:
            unit = self._unit_of_weight(counted) if self.row_design.sampled else 1.0
            self.parts = self.parts.map(partial(self.row_design.with_working_weights, unit=unit))

    @property
    def weights(self) -> str | None:
        """The column of each part that holds the weights to fit with."""
        return self.row_design.working_weights

    def _unit_of_weight(self, counted: UsableRows) -> float:
        """Sampling weights are divided by this, since their size means nothing."""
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

    def _counted(self, chunk: Chunk) -> Chunk | None:
        if not len(chunk):
            return None
        key = chunk.where, int(chunk.numbers[0])
        rows, self._counts[key] = _sift(
            self.row_design, self.nullable, self.measure, self.watched, self.optional, chunk
        )
        return rows

    def within(self, parts: Parts[Chunk]) -> UsableRows:
        """Some of these rows."""
        chosen = copy(self)
        chosen.parts = parts
        return chosen

    def outside(self) -> Parts[Chunk]:
        """Return a survey's rows of weight 0, which were sampled but are not of those studied."""
        return self._chunks.map(partial(_outside, self.row_design))

    def keep(self) -> None:
        if not self.table.remote:
            self.parts = self.parts.kept()

    def census(self) -> Census:
        """For a local table, this is known once a pass has been made."""
        if self.table.remote:
            sift = partial(
                _sift, self.row_design, self.nullable, self.measure, self.watched, self.optional
            )
            return self._chunks.fold(lambda chunk: sift(chunk)[1], Census.merge) or Census()
        return merge_all(Census.merge, map(self._counts.get, sorted(self._counts))) or Census()

    def none_left(self) -> InputError:
        census = self.census()
        if not census.n_read:
            return InputError("The data has no rows.")
        if empty := sorted(name for name, n in census.missing.items() if n == census.n_read):
            return InputError(f"No row is complete: there are no values in {listing(empty)}.")
        text = "No rows are left: each one is incomplete or has zero weight."
        by_count = sorted((+census.missing).items(), key=lambda pair: (-pair[1], pair[0]))
        if emptiest := [f"{name} ({count:,})" for name, count in by_count[:5]]:
            text += (
                f" The columns with most empty cells, in {census.n_read:,} rows, are "
                f"{listing(emptiest)}. Leave out the emptiest."
            )
        return InputError(text)

    def pieces(self, design: Design, family: Family) -> Parts[Chunk]:
        """Of a size to encode, with responses that the family allows, and trials split."""
        pieces = self.parts.split(partial(Chunk.pieces, most_rows=design.block_rows))
        if design.has_trials or family.response.bounded:
            return pieces.map(partial(_labelled, design, family, self.weights))
        return pieces

    def source(self, design: Design, family: Family) -> Source:
        encode = partial(design.encode, weights=self.weights, labelled=True)
        return Source(
            self.pieces(design, family).map(encode), design.layout, design.sparse, self.none_left
        )

    def averaged_source(
        self, design: Design, family: Family
    ) -> tuple[Source, Callable[[], Average | None]]:
        """And what gives the average row once a pass has been made, which locally is free."""
        source = self.source(design, family)
        average = partial(_average, design.layout, self.row_design.precisions)
        if self.table.remote:
            return source, partial(source.fold, average, Average.merge)
        seen: set[tuple[str, int]] = set()
        running: list[Average] = []
        lock = Lock()

        def encode(chunk: Chunk) -> Block:
            block = design.encode(chunk, self.weights, labelled=True)
            if (key := (chunk.where, int(chunk.numbers[0]))) not in seen:
                seen.add(key)
                own = average(block)
                with lock:
                    running[:] = [reduce(Average.merge, [*running, own])]
            return block

        parts = self.pieces(design, family).map(encode)
        return replace(source, parts=parts), lambda: next(iter(running), None)

    def row_counts(self, design: Design) -> Counts:
        """Return what gives each row's share in an average, in which a precision has no say."""
        return design.row_counts(None if self.row_design.precisions else self.weights)

    def trials(self, design: Design) -> tuple[int, int, float]:
        """The rows that splitting doubles, those with no trials, and the log count of orderings."""
        if not design.has_trials:
            return 0, 0, 0.0
        work = partial(trials.tally, design.formula.responses[0], design.extents, self.weights)
        return self.parts.fold(work, add_each) or (0, 0, 0.0)

    def new_levels(self, design: Design) -> dict[str, frozenset[str]]:
        if not design.groups:
            return {}
        self.keep()
        return self.parts.fold(design.new_levels, merge_levels) or {}


def _average(layout: Layout, precisions: bool, block: Block) -> Average:
    with np.errstate(over="ignore", invalid="ignore"):
        return Average.of(layout, replace(block, weight=None) if precisions else block)


def label_kind(table: Table, name: str, known: Mapping[str, Kind], role: str) -> tuple[str, Kind]:
    """A column whose values are to be labels: its name, and how to read it."""
    if not isinstance(name, str):
        raise InputError(f"{role} must be the name of one column.")
    name = resolve_name(name, table.schema.kinds, f" for {role}")
    for own in match_name(name, known)[:1]:
        return own, known[own]
    kind = table.schema.kinds[name]
    return name, "code" if kind == "number" else "text" if kind == "date" else kind


def ordered_kind(table: Table, name: str, known: Mapping[str, Kind], role: str) -> tuple[str, Kind]:
    """A column that is to put the rows in order: its name, and how to read it."""
    if not isinstance(name, str):
        raise InputError(f"{role} must be the name of one column.")
    name = resolve_name(name, table.schema.kinds, f" for {role}")
    own = next(iter(match_name(name, known)), name)
    if (kind := known.get(own) or table.schema.kinds[name]) not in ("number", "date"):
        what = "the model takes it as a category" if own in known else "it holds labels"
        raise InputError(f"{role} needs a column of numbers or dates, and for {name}, {what}.")
    return own, kind


def merge_levels(
    left: dict[str, frozenset[str]], right: dict[str, frozenset[str]]
) -> dict[str, frozenset[str]]:
    return left | {name: new | left.get(name, frozenset()) for name, new in right.items()}


def _labelled(design: Design, family: Family, weights: str | None, chunk: Chunk) -> Chunk | None:
    if design.has_trials:
        rows = design.by_outcome(chunk, weights)
        return rows if len(rows) else None
    if design.censored:
        censoring.require_valid(
            design.formula.responses[0], family.response, chunk, design.statuses
        )
        return chunk
    node, y = design.formula.responses[0], design.response(chunk)[:, 0]
    if family.response.whole:
        remedy = ""
        if (y >= 0).all():
            remedy = " For a rate, model the count, with offset(log(exposure))."
        trials.require_counts(node, y, chunk, remedy)
    response = family.response.under(design.further)
    response.require_valid(y, node.name, partial(evaluate.row_of, node, chunk))
    return chunk


def no_trials(count: int) -> list[Notice]:
    if not count:
        return []
    return [Notice("data", f"Left out for having no trials: {counted(count, 'row')}.")]
