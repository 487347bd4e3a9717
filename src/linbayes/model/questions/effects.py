"""`means` and `effects`: predictions averaged over rows, with one column set or nudged."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import combinations
from typing import Any

import numpy as np

from linbayes.core.common.columns import Categories, Chunk, Kind, match_name, resolve_name
from linbayes.core.common.labels import label_of, sorted_labels
from linbayes.core.common.notices import Notice, announce
from linbayes.core.fits.fit import ClassLabels, Columns
from linbayes.core.inference.averages import (
    AS_IT_IS,
    LOG,
    LOGIT,
    Quantity,
    holm,
    shared_draws,
    summed_means,
)
from linbayes.core.linalg.arrays import Matrix
from linbayes.core.posterior.predictor import Predictor
from linbayes.core.summaries.blocks import add_each
from linbayes.errors import InputError, counted
from linbayes.formula.design import Design
from linbayes.formula.terms.group import ABSENT
from linbayes.model.outside import Outside
from linbayes.model.questions.coefficients import joined, outcomes
from linbayes.model.questions.settings import MOST_SETTINGS, Lever, Versions, typed_labels
from linbayes.model.request import Request
from linbayes.model.rows import UsableRows, label_kind, merge_levels
from linbayes.model.state import State
from linbayes.sources.tables import Table

_MOST_CELLS = 2000
_FEW_VALUES = 12

Setting = Callable[[Chunk], Versions]


def _labels(name: str, kind: Kind, chunk: Chunk) -> Categories:
    return Categories.of(chunk.columns[name], boolean=kind == "boolean")


@dataclass
class _Question:
    state: State
    table: Table
    lever: Lever
    by: str | None

    def __post_init__(self) -> None:
        request, name = Request(self.state), self.lever.name
        self.predictors = self.state.fit.predictors()
        self.kinds = request.present(self.state.design.predictors, self.table)
        if self.by is not None:
            self.by, kind = label_kind(self.table, self.by, self.kinds, "by")
            self.kinds[self.by] = kind
        self.weights = None if self.state.precisions else request.weights_in(self.table)
        self.kinds |= {self.weights: "number"} if self.weights else {}
        self.has_column = bool(match_name(name, self.table.schema.kinds))
        kinds = {k: v for k, v in self.kinds.items() if k != name or self.has_column}
        self.rows = UsableRows(self.table, kinds, self.weights)
        if self.by or self.state.design.groups or self.state.name.startswith("bayes-"):
            self.rows.keep()

    def present(self, name: str, most: int, too_many: str) -> list[str]:
        """A column's values in these rows."""

        def merge(left: set[str], right: set[str]) -> set[str]:
            if len(both := left | right) > most:
                raise InputError(too_many)
            return both

        if name == self.lever.name and not self.has_column:
            raise InputError(too_many)
        kind = self.kinds[name]
        found = self.rows.parts.fold(
            lambda c: merge(_labels(name, kind, c).present(), set()), merge
        )
        if found is None:
            raise self.rows.none_left()
        declared = self.state.design.levels.get(name, self.table.schema.orders.get(name, ()))
        return [
            x
            for x in dict.fromkeys([*map(label_of, declared), *sorted_labels(found)])
            if x in found
        ]

    def values(self, at: Any) -> list[str]:
        lever = self.lever
        if at is not None:
            return lever.checked(at)
        most = MOST_SETTINGS if lever.is_category else _FEW_VALUES
        text = (
            f"{lever.name} has too many values to try each. Choose some with at, as in at=[1, 2]."
        )
        if len(lever.levels) > most or lever.kind == "date":
            raise InputError(text)
        return list(lever.levels) or self.present(lever.name, most, text)

    def averages(self, settings: Sequence[Setting], *, ratio: bool = False) -> Iterator[Any]:
        """For each response and value of `by`: its predictor, draws, each average, and labels."""
        state, by = self.state, self.by
        most = _MOST_CELLS // len(settings)
        cells = self.present(by, most, f"by takes at most {most:,} values here.") if by else [""]
        design, n_new, over = self._groups(settings)
        predictors = [replace(p, n_new=n_new) for p in self.predictors]
        n_rows = cache(lambda: self.rows.parts.fold(len, operator.add) or 0)
        draws = [shared_draws(p, n_rows, ratio=ratio) for p in predictors]
        work = partial(
            _sums, state, design, predictors, draws, settings, self.weights, by, self.kinds
        )
        pieces = self.rows.parts.split(partial(Chunk.pieces, most_rows=design.block_rows))
        if (found := pieces.fold(work, _merge)) is None:
            raise self.rows.none_left()
        sums, outside = found
        dropped = self.rows.census().n_dropped
        texts = [f"Left out of the average as incomplete: {counted(dropped, 'row')}."] * bool(
            dropped
        )
        announce([*(Notice("data", text) for text in texts), *outside.notices(state)])
        values = typed_labels(cells, self.kinds[by]) if by else cells
        for at, (predictor, own) in enumerate(zip(predictors, draws, strict=True)):
            for cell, value in zip(cells, values, strict=True):
                weight, *totals = sums[cell]
                labels = {by: value} if by else {}
                labels |= {"response": state.layout.outcomes[at]} if len(predictors) > 1 else {}
                each = [t * (1 / weight) for t in totals[at :: len(predictors)]]
                yield predictor, own, each, labels | over

    def _groups(self, settings: Sequence[Setting]) -> tuple[Design, tuple[int, ...], Columns]:
        """A design that numbers the new levels, their counts, and which groups the rows are in."""
        design = self.state.design
        if not design.groups:
            return design, (), {}
        found = self.rows.parts.fold(partial(_levels, design, settings), merge_levels) or {}
        known = found.pop("", None)
        counts = tuple(len(found.get(group.name, ())) for group in design.layout.groups)
        over = " and ".join(["known"] * bool(known) + ["new"] * any(counts))
        named = {name: levels - {ABSENT} for name, levels in found.items()}
        return design.with_levels(named), counts, {"groups": over}


def _levels(design: Design, settings: Sequence[Setting], chunk: Chunk) -> dict[str, frozenset[str]]:
    """New levels by grouping. The empty name stands for any known level."""
    found: dict[str, frozenset[str]] = {}
    for rows in (setting(chunk)[0][0] for setting in settings):
        found = merge_levels(found, design.new_levels(rows))
        if any(g.levels.codes(rows)[0].min() < len(g.levels.levels) for g in design.groups):
            found[""] = frozenset([""])
    return found


def _sums(
    state: State,
    design: Design,
    predictors: list[Predictor],
    draws: list[Matrix | None],
    settings: Sequence[Setting],
    weights: str | None,
    by: str | None,
    kinds: Mapping[str, Kind],
    chunk: Chunk,
) -> tuple[dict[str, tuple[Any, ...]], Outside]:
    cells, sums, outside = {"": chunk}, {}, Outside()
    if by is not None:
        labels = _labels(by, kinds[by], chunk)
        cells = {labels.labels[c]: chunk.filter(labels.codes == c) for c in np.unique(labels.codes)}
    for cell, rows in cells.items():
        weight = np.ones(len(rows)) if weights is None else np.asarray(rows.columns[weights])
        totals = []
        for setting in settings:
            versions = setting(rows)
            outside = outside.merge(Outside.of(state, versions[0][0].unmoved or versions[0][0]))
            parts = [(design.encode(version), weight * factor) for version, factor in versions]
            totals += [
                summed_means(p, own, parts) for p, own in zip(predictors, draws, strict=True)
            ]
        sums[cell] = (float(weight.sum()), *totals)
    return sums, outside


def _merge(left: Any, right: Any) -> Any:
    both = {cell: add_each(left[0][cell], right[0][cell]) for cell in left[0].keys() & right[0]}
    return left[0] | right[0] | both, left[1].merge(right[1])


def _rows(
    state: State, key: str, names: Sequence[Any], tables: list[Columns], more: Columns
) -> Columns:
    """One for each name, and each class where there are more than two."""
    table = {name: np.stack([t[name] for t in tables], axis=1).ravel() for name in tables[0]}
    n_classes = len(tables[0]["estimate"])
    labels = outcomes(state, state.design.classes[:n_classes], len(names))
    labels |= {name: [value] * (n_classes * len(names)) for name, value in more.items()}
    if len({key, *table, *labels}) < 1 + len(table) + len(labels):
        raise InputError("Two columns of the answer would have one name. Rename one in the data.")
    return {key: list(names) * n_classes, **table, **labels}


def _stacked(tables: list[Columns], classes: bool) -> Columns:
    table = joined(tables)
    return table | ({"class": ClassLabels(table["class"])} if classes else {})


def means(
    state: State, table: Table, column: str, at: Any, by: str | None, level: float
) -> Columns:
    lever, tables = Lever.of(state, column), []
    question = _Question(state, table, lever, by)
    values, family = question.values(at), state.method.response_family
    scale = LOGIT if state.design.classes else LOG if family.log_link else AS_IT_IS
    settings = [partial(lever.set_to, value) for value in values]
    for predictor, draws, totals, labels in question.averages(settings):
        found = [Quantity.of(each, draws, scale).table(predictor, draws, level) for each in totals]
        found = [{name: v for name, v in t.items() if not name.startswith("p_")} for t in found]
        tables.append(_rows(state, lever.name, typed_labels(values, lever.kind), found, labels))
    return _stacked(tables, len(state.design.classes) > 2)


def effects(
    state: State,
    table: Table,
    column: str,
    at: Any,
    by: str | None,
    level: float,
    *,
    ratio: bool,
    pairs: bool,
) -> Columns:
    lever, tables = Lever.of(state, column), []
    question = _Question(state, table, lever, by)
    settings: list[Setting] = [lever.nudged]
    names, compared = ["slope"], []
    if at is None and not lever.is_category:
        if ratio or pairs:
            raise InputError(f"{lever.name} is a number, so ratio and pairs need values in at.")
        resolve_name(lever.name, table.schema.kinds)
        announce(lever.jumps())
    else:
        values = question.values(at)
        if len(set(values)) < max(len(values), 2):
            raise InputError(f"An effect needs two or more values of {lever.name}, all different.")
        settings = [partial(lever.set_to, value) for value in values]
        compared = [(a, b) for a, b in combinations(range(len(values)), 2) if pairs or not a]
        if len(compared) > _MOST_CELLS:
            raise InputError(
                f"That is more than {_MOST_CELLS:,} pairs. Choose some levels with at."
            )
        names = [f"{values[b]} {'/' if ratio else '-'} {values[a]}" for a, b in compared]
    for predictor, draws, totals, labels in question.averages(settings, ratio=ratio):
        quantities = [
            Quantity.ratio(totals[b], totals[a], draws)
            if ratio
            else Quantity.of(totals[b] - totals[a], draws)
            for a, b in compared
        ]
        found = [
            q.table(predictor, draws, level) for q in quantities or [Quantity.of(totals[0], draws)]
        ]
        tables.append(own := _rows(state, "contrast", names, found, labels))
        if pairs and "p_value" in own:
            own["p_value"] = np.concatenate(list(map(holm, own["p_value"].reshape(-1, len(names)))))
    return _stacked(tables, len(state.design.classes) > 2)
