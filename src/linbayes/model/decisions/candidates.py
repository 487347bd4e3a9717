"""Options as users give them, a table or lists and ranges, and as rows that a model can take."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl
from scipy.interpolate import PchipInterpolator

from linbayes.common.arrays import Indices, Mask, Matrix, Vector
from linbayes.common.columns import Categories, Chunk, match_name
from linbayes.common.labels import label_of
from linbayes.common.notices import Notice, announce
from linbayes.errors import InputError, counted, listing, quoted, suggestion
from linbayes.formula.nulls import Nullable
from linbayes.io.interop import Data, to_polars
from linbayes.io.options import Reading
from linbayes.model.data.complete_rows import label_kind
from linbayes.model.data.subsample import all_rows
from linbayes.model.decisions.spacing import spacing
from linbayes.model.decisions.valuation import Valuation
from linbayes.model.predicting import costs
from linbayes.model.predicting.request import Request
from linbayes.model.questions.averaging import counting
from linbayes.model.questions.settings import FocalVariable, Setting
from linbayes.parallel.forks import require_polars

MOST_OPTIONS, MOST_BESIDE_RANGES, MOST_RANGES = 20_000, 500, 12
_MOST_PLANNED = 200_000


@dataclass(frozen=True)
class Listed:
    """Rows that were named one by one."""

    frame: pl.DataFrame  # as they are shown, where they are options
    rows: Chunk
    counts: Vector
    cost: Vector
    clusters: Indices | None = None  # of planned rows, where the model has clusters

    def __len__(self) -> int:
        return len(self.rows)


def listed(
    request: Request,
    data: Data,
    reading: Reading,
    cost: str | None = None,
    valuation: Valuation | None = None,
    *,
    shown: bool = True,
) -> Listed:
    """Read options, which are `shown` and must be complete, or the rows of a plan.

    Of those, the incomplete ones are left out. Either may lack what the valuation's rows supply.
    """
    state, table = request.state, request.state.table(data, reading)
    kinds = request.present(state.design.predictors, table)
    lacking = [name for name in kinds if not match_name(name, table.schema.kinds)]
    kinds = {name: kind for name, kind in kinds.items() if name not in lacking}
    if absent := [name for name in lacking if not (valuation and valuation.supplies(name))]:
        raise InputError(
            f"The {'options' if shown else 'rows'} lack {listing(absent)}. Every predictor needs "
            f"a value, there or in the rows of data=. {suggestion(absent[0], table.schema.kinds)}"
        )
    counts, counted_by = counting(request, table)
    kinds |= counted_by
    if cost is not None:
        kinds |= costs.cost_kinds([cost], state.design, table, owner="The goal")
    if valuation is not None and shown:
        kinds |= valuation.kinds(table)
    if weights := request.weights_in(table):
        kinds[weights] = "number"
    cluster = None if shown else state.row_design.cluster
    if cluster and match_name(cluster, table.schema.kinds):
        cluster, kind = label_kind(table, cluster, kinds, "cluster")
        kinds[cluster] = kind
    parts = table.chunks(kinds, list(table.schema.kinds) if shown else ())
    most, what = (MOST_OPTIONS, "A choice among options") if shown else (_MOST_PLANNED, "plan")
    rows = all_rows(parts, most, what)
    if not kinds.keys() & state.design.predictors.keys() and shown:
        raise InputError("The options set none of the model's predictors, so all are alike.")
    rows = _complete(rows, state.design.nullable, strict=shown)
    if weights:
        request.state.row_design.weights_of(rows)
    row_counts = counts(rows)
    frame = pl.DataFrame()
    if shown:
        frame = pl.concat(
            parts.fold(lambda c: [c.kept], operator.add) or [], how="vertical_relaxed"
        )
    spent = np.zeros(len(rows)) if cost is None else costs.cost_values(cost, rows)
    row_counts = np.ones(len(rows)) if row_counts is None else row_counts
    if weights and state.row_design.sampled:
        row_counts = row_counts / state.row_design.weights_of(rows).mean()
    clusters = None
    if cluster in rows.columns:
        clusters = Categories.of(rows.columns[str(cluster)], boolean=False).codes
    return Listed(frame, replace(rows, kept=None), row_counts, spent, clusters)


def _complete(rows: Chunk, nullable: Nullable, *, strict: bool) -> Chunk:
    """Return the complete rows. If `strict`, or if there are none, an empty cell is an error."""
    if (complete := nullable.complete(rows)).all():
        return rows
    if strict or not complete.any():
        row = int(complete.argmin())
        name = next(name for name in rows.columns if not nullable.complete(rows, [name])[row])
        raise InputError(f"{name} is empty in {rows.row(row)}. Every option needs a value for it.")
    text = f"Left out of the plan as incomplete: {counted(int((~complete).sum()), 'row')}."
    announce([Notice("data", text)])
    return rows.filter(complete)


@dataclass(frozen=True)
class Range:
    """The interval over which a focal variable is searched."""

    variable: FocalVariable
    low: float
    high: float
    spacing: PchipInterpolator | None  # from shares to values, where steps are uneven

    @staticmethod
    def of(request: Request, name: str, ends: Sequence[object]) -> Range:
        """Check the two ends that were given for a column."""
        variable, design = FocalVariable.of(request.state, name), request.state.design
        if variable.name in design.dispensable or any(node.is_series for node in variable.nodes):
            raise InputError(f"{name} is the time of a series. Give it a list, and not a range.")
        low, high = (variable.number(variable.label(end, "Its range")) for end in ends)
        if low is None or high is None or not (low < high and math.isfinite(high - low)):
            raise InputError(
                f"The range of {name}, from {ends[0]} to {ends[1]}, is empty or has no end. Give "
                "(low, high), or a list of values."
            )
        return Range(variable, low, high, spacing(design, variable, low, high))

    def _values(self, shares: Vector) -> Vector:
        if self.spacing is None:
            return self.low + shares * (self.high - self.low)
        return np.asarray(self.spacing(shares))

    def at(self, shares: Vector, *, rounded: bool) -> pl.Series:
        """Return the values that lie these shares of the way along the range."""
        values = self._values(shares)
        if rounded:  # to what could be set on a dial: a step of at most a thousandth of the way
            widths = np.full(len(shares), self.high - self.low)
            if self.spacing is not None:
                up, down = np.minimum(shares + 1e-3, 1.0), np.maximum(shares - 1e-3, 0.0)
                widths = (self._values(up) - self._values(down)) / (up - down)
            digits = 3 - np.floor(np.log10(np.maximum(widths, 1e-300))).astype(int)
            if self.variable.kind == "date" and self.high - self.low >= 7:
                digits[:] = 0
            values = np.array(list(map(round, values.tolist(), digits.tolist()))) + 0.0
        values = np.clip(values, self.low, self.high)
        values = np.select([shares <= 0, shares >= 1], [self.low, self.high], values)
        if self.variable.kind != "date":
            return pl.Series(self.variable.name, values)
        times = pl.Series(self.variable.name, (values * 86_400e3).round().astype("datetime64[ms]"))
        return times.dt.date() if (values % 1 == 0).all() else times


@dataclass(frozen=True)
class Space:
    """The options to search: every combination of some lists, with some ranges.

    A point is one combination, and a share of the way along each range.
    """

    combinations: pl.DataFrame  # it has no columns where there are no lists
    ranges: tuple[Range, ...]
    order: tuple[str, ...]

    @property
    def n_combinations(self) -> int:
        return max(self.combinations.height, 1)

    def frame(self, chosen: Indices, shares: Matrix, *, rounded: bool = True) -> pl.DataFrame:
        """Return some points as a table of options."""
        columns = [column.gather(chosen) for column in self.combinations]
        columns += (r.at(s, rounded=rounded) for r, s in zip(self.ranges, shares.T, strict=True))
        return pl.DataFrame(columns).select(
            pl.nth([[c.name for c in columns].index(n) for n in self.order])
        )

    def require_defined(self, request: Request, rows: Chunk) -> None:
        """Refuse a range at either end of which a term is undefined."""
        for searched in self.ranges:
            for end in searched.low, searched.high:
                setting = Setting(((searched.variable, label_of(end)),))
                setting.require_defined(request.state.design, setting.applied(rows))

    def edges(self, rows: Chunk) -> dict[str, Mask]:
        """Say, by range, which rows lie at either end of it."""
        values = ((span, np.asarray(rows.columns[span.variable.name])) for span in self.ranges)
        return {span.variable.name: (v <= span.low) | (v >= span.high) for span, v in values}


def space_of(request: Request, options: Data, cost: str | None) -> Space | None:
    """Return the space that lists and ranges by column describe, or None for a table.

    `cost` is the text of any expressions that may read further columns.
    """
    if not isinstance(options, Mapping):
        return None
    require_polars()
    state = request.state
    if not options or not all(isinstance(name, str) for name in options):
        raise InputError('options is a table, or values by column, as in {"dose": (0, 10)}.')
    response = state.design.formula.responses[0]
    sizes = dict.fromkeys(
        [state.weights or "", *(response.columns() if response.is_trials else ())]
    )
    others = [name for name in options if not match_name(name, state.design.predictors | sizes)]
    if others and cost is not None and any(name.casefold() in cost.casefold() for name in others):
        if len({len(_values(name, column)) for name, column in options.items()}) > 1:
            raise InputError(
                "With a column of costs, the options are a table: lists of one length."
            )
        return None
    if others:
        hint = suggestion(others[0], state.design.predictors)
        raise InputError(f"{quoted(others[0])} is not a predictor of this model. {hint}".strip())
    lists, ranges, order = {}, [], []
    for name, values in options.items():
        is_pair = isinstance(values, tuple) and len(values) == 2
        if (
            is_pair
            and not match_name(name, sizes)
            and not FocalVariable.of(state, name).is_category
        ):
            ranges.append(Range.of(request, name, values))
            order.append(ranges[-1].variable.name)
        else:
            lists[name] = _values(name, values)
            order.append(name)
    if len(ranges) > MOST_RANGES:
        raise InputError(f"At most {MOST_RANGES} ranges can be searched. Fix some of the columns.")
    frame = every_combination(lists, MOST_BESIDE_RANGES if ranges else MOST_OPTIONS)
    tidy = iter(frame.columns)
    return Space(frame, tuple(ranges), tuple(next(tidy) if n in lists else n for n in order))


def every_combination(
    lists: Mapping[str, Sequence[object]], most: int = MOST_OPTIONS
) -> pl.DataFrame:
    """Return the Cartesian product of the lists, as a table of at most `most` rows."""
    if (count := math.prod(map(len, lists.values()))) > most:
        raise InputError(
            f"Those lists make {count:,} combinations, and that is too many options: the limit is "
            f"{most:,}. Give a number a (low, high) range, or give the options as a data frame."
        )
    all_indices = np.indices([len(values) for values in lists.values()]).reshape(len(lists), count)
    columns = (to_polars({name: list(values)}).to_series() for name, values in lists.items())
    return pl.DataFrame(
        [values.gather(indices) for values, indices in zip(columns, all_indices, strict=True)]
    )


def _values(name: str, values: object) -> Sequence[object]:
    """Return one value, or several, as a list that is not empty."""
    if isinstance(values, str) or not np.iterable(values):
        return [values]
    as_list: Any = values if isinstance(values, range | np.ndarray) else list(values)
    if not len(as_list):
        raise InputError(f"The list of values for {name} is empty.")
    return as_list
