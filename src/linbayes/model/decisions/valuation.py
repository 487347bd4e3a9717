"""`value=` and `data=`: what an option is worth in one row, and the rows it is averaged over."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from linbayes.common.arrays import Indices, Mask, Vector
from linbayes.common.columns import Chunk, Kind, match_name
from linbayes.common.notices import Notice, announce
from linbayes.errors import InputError, counted, listing, quoted
from linbayes.formula.describing import is_row_arithmetic
from linbayes.formula.expressions import Node, branch
from linbayes.formula.factor_parser import FactorParser
from linbayes.formula.nulls import Nullable
from linbayes.formula.row_functions import RowFunction, as_function
from linbayes.formula.uses import column_kinds
from linbayes.io.tables import Table
from linbayes.model.data.batches import row_hashes
from linbayes.model.data.subsample import in_own_order, sample_rows
from linbayes.model.imputation.missing_values import COARSE
from linbayes.model.predicting.request import Request
from linbayes.model.questions.averaging import counting
from linbayes.model.subjects.asking import one_row_for_each_subject

MOST_ROWS = 50_000


@dataclass(frozen=True)
class Population:
    """Distinct rows, in an order that their values decide, with their shares of the whole."""

    rows: Chunk
    shares: Vector

    def __len__(self) -> int:
        return len(self.rows)

    @staticmethod
    def of(rows: Chunk, weights: Vector) -> Population:
        order = in_own_order(rows)
        hashes = row_hashes(rows, list(rows.columns))[order]
        starts = np.flatnonzero(np.append(True, hashes[1:] != hashes[:-1]))
        totals = np.add.reduceat(weights[order], starts)
        return Population(rows.take(order[starts]), totals / totals.sum())

    def thinned(self, most: int) -> Population:
        """Return a systematic sample, in which a row's chance follows its share."""
        if len(self) <= most:
            return self
        places = np.searchsorted(self.shares.cumsum(), (np.arange(most) + 0.5) / most)
        kept, counts = np.unique(places, return_counts=True)
        return Population(self.rows.take(kept), counts / most)

    def beside(self, options: Chunk) -> Chunk:
        """Return each of these rows under each option, an option at a time."""
        return crossed(options, self.rows)


ONE_ROW = Population(Chunk({}, np.ones(1, np.intp)), np.ones(1))
"""Without `data`, an option is the whole row."""


def crossed(options: Chunk, rows: Chunk) -> Chunk:
    """Join each option to each row. A column that both have is the option's."""
    repeated = options.take(np.repeat(np.arange(len(options)), len(rows)))
    tiled = rows.take(np.tile(np.arange(len(rows)), len(options)))
    return replace(repeated, columns={**tiled.columns, **repeated.columns})


def first_of_each(rows: Chunk, names: Collection[str]) -> Indices:
    """Return the first row with each combination of these columns, as far as the rows have them."""
    hashes = row_hashes(rows, [name for name in rows.columns if name in names])
    return np.sort(np.unique(hashes, return_index=True)[1])


def _names_of_mean(request: Request) -> list[str]:
    """List what a value may call the mean response, the most natural name first."""
    design = request.state.design
    response = design.formula.responses[0]
    names = []
    if request.shift is not None and design.logged:
        names = [design.logged[0]]
    elif response.is_column or (design.classes and not response.is_trials):
        names = response.columns()[:1]
    if design.classes:
        names.append(f"p_{design.classes[1]}")
    return [name for name in (*names, "mean") if name not in design.predictors]


@dataclass(frozen=True)
class Valuation:
    """An expression of the mean response, and a table that has what the options don't set."""

    request: Request
    text: str | None
    data: Table | None

    def __post_init__(self) -> None:
        if not isinstance(self.text, str | None):
            raise InputError('value is an expression in text, such as "(price - 40) * sales".')

    def supplies(self, name: str) -> bool:
        return self.data is not None and bool(match_name(name, self.data.names))

    def _model_names(self, table: Table) -> dict[str, Kind]:
        """Return a table's kinds. A column that the model uses goes by the model's name."""
        used = self.request.state.design.kinds
        kinds = table.schema.kinds.items()
        return {next(iter(match_name(name, used)), name): kind for name, kind in kinds}

    def _node(self, columns: Collection[str]) -> Node | None:
        """Parse the value, which may read these columns and those of the data."""
        if self.text is None:
            return None
        of_mean = _names_of_mean(self.request)
        known = [*of_mean, *columns, *(self._model_names(self.data) if self.data else ())]
        try:
            parser = FactorParser(self.text, known)
            node = parser.expression()
            parser.expect("end", 'an operator such as "+"')
        except InputError as error:
            raise InputError(f"The value {quoted(self.text)} can't be read. {error}") from error
        if not is_row_arithmetic(node) or node.bare.gives_labels:
            raise InputError(f"The value {quoted(self.text)} must be arithmetic of a row's values.")
        responses = {
            name for y in self.request.state.design.formula.responses for name in y.columns()
        }
        if set(node.columns()) & responses - set(of_mean) or not set(node.columns()) & set(of_mean):
            raise InputError(
                f"The value {quoted(self.text)} must use the mean response, which it calls "
                f"{listing(of_mean, last='or')}, and no other column of the response."
            )
        return node

    def kinds(self, table: Table, besides: Collection[str] = ()) -> dict[str, Kind]:
        """Return how to read those of the value's columns that a table has, and `besides` lacks."""
        own, design = self._model_names(table), self.request.state.design
        if (node := self._node([*own, *besides])) is None:
            return {}
        stored: dict[str, Kind] = dict.fromkeys(node.columns(), "number")
        kinds = column_kinds([branch(node.text, "I", node)], stored | own)
        wanted = own.keys() - set(besides) - set(_names_of_mean(self.request))
        return {
            name: design.kinds.get(name, kind) for name, kind in kinds.items() if name in wanted
        }

    def function(self, rows: Chunk) -> RowFunction:
        """Return these rows' values, as a function of their means."""
        if (node := self._node(rows.columns)) is None:
            return lambda means: means
        return as_function(node, _names_of_mean(self.request), rows)

    def population(self, set_by_options: Collection[str]) -> Population:
        """Read the rows to average over. Each counts by its weight and its trials."""
        if (table := self.data) is None:
            return ONE_ROW
        state = self.request.state
        kinds = self.request.present(state.design.predictors, table)
        kinds = {name: kind for name, kind in kinds.items() if name not in set_by_options}
        kinds |= (of_value := self.kinds(table, set_by_options))
        if not kinds:
            raise InputError("data has no use, as the options set every column that is needed.")
        counts, counted_by = counting(self.request, table)
        optional = [name for name in state.fillable if name not in of_value]
        usable = one_row_for_each_subject(state, table, kinds | counted_by, optional)
        usable.keep()
        if (sample := sample_rows(usable.parts, MOST_ROWS)) is None:
            raise usable.none_left()
        rows, n_rows = sample
        weights = np.ones(len(rows)) if (row_counts := counts(rows)) is None else row_counts
        rows = replace(rows, columns={name: rows.columns[name] for name in kinds})
        has_value = self._has_value(rows, of_value, set_by_options)
        announce(_left_out(usable.census().n_dropped + int((~has_value).sum()), n_rows))
        if not (kept := has_value & (weights > 0)).any():
            raise InputError("No row of data has every column that the value needs.")
        rows, weights = rows.filter(kept), weights[kept]
        if state.imputation is not None and state.imputation.incomplete(rows).any():
            rows, shares = state.imputation.fillings(state.design, rows, COARSE)
            weights = weights[shares.owners] * shares.weights
        return Population.of(rows, weights)

    def _has_value(self, rows: Chunk, names: Collection[str], besides: Collection[str]) -> Mask:
        """Mark the rows that have what the value needs, which the formula may do without."""
        node = self._node([*rows.columns, *besides])
        return Nullable.of([] if node is None else [node]).complete(rows, names)


def _left_out(n_incomplete: int, n_rows: int) -> Sequence[Notice]:
    texts = []
    if n_incomplete:
        texts.append(f"Left out of the average as incomplete: {counted(n_incomplete, 'row')}.")
    if n_rows > MOST_ROWS:
        texts.append(f"The average is over a sample of {MOST_ROWS:,} of the {n_rows:,} rows.")
    return [Notice("data", text) for text in texts]
