"""A formula's expressions on one row: their values, their labels, and whether they have any."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import product

import numpy as np

from linbayes.common.arrays import Array, Indices
from linbayes.common.labels import as_number, label_of
from linbayes.export import tree
from linbayes.export.tree import ALWAYS, Cell, Expression, Reading, call, where
from linbayes.formula import evaluate
from linbayes.formula.calendar_parts import PARTS
from linbayes.formula.dates import as_days
from linbayes.formula.design import Design
from linbayes.formula.expressions import COMPARISONS, STANDARDISERS, Node

_MILLISECONDS = 86_400_000.0  # of a day
_LARGEST_EXPONENT = 709.0  # whose exponential is finite
_EXACT = 2.0**53  # up to which a float holds every whole number


def whole_days(days: Expression, parts: int = 1) -> Expression:
    """Count whole days, or whole parts of a day, after rounding to a millisecond."""
    return call("floor", (days * _MILLISECONDS + 0.5) / (_MILLISECONDS / parts))


def _calendar(days: Expression) -> tuple[Expression, Expression]:
    """Return the year that began on the last 1 March, and the day of that year from 0.

    This is the algorithm of Neri and Schneider, which counts in quarters of a day.
    """
    quarters = 4 * whole_days(days) + (4 * 719_468 + 3)
    in_century = 4 * call("floor", tree.modulo(quarters, 146_097) / 4) + 3
    year = 100 * call("floor", quarters / 146_097) + call("floor", in_century / 1461)
    return year, call("floor", tree.modulo(in_century, 1461) / 4)


def _year(days: Expression) -> Expression:
    year, day = _calendar(days)
    return year + where(call(">=", day, 306), 1, 0)


def _month(days: Expression) -> Expression:
    return 1 + tree.modulo(call("floor", (5 * _calendar(days)[1] + 308) / 153), 12)


def _has_power(base: Expression, exponent: Expression) -> Expression:
    if not exponent.is_constant:
        is_whole = call("==", exponent, call("floor", exponent))
        return tree.any_of(
            [
                call(">", base, 0),
                tree.all_of([call("==", base, 0), call(">=", exponent, 0)]),
                tree.all_of([call("<", base, 0), is_whole]),
            ]
        )
    if exponent.value % 1:
        return call(">=" if exponent.value > 0 else ">", base, 0)
    return ALWAYS if exponent.value >= 0 else call("!=", base, 0)


def _flag(op: str, left: Expression, right: Expression) -> Expression:
    return where(call(op, left, right), 1, 0)


VALUES: Mapping[str, Callable[..., Expression]] = {
    "+": Expression.__add__,
    "-": Expression.__sub__,
    "*": Expression.__mul__,
    "/": Expression.__truediv__,
    "**": lambda a, b: where(_has_power(a, b), call("power", a, b), 0),
    "unary -": Expression.__neg__,
    **{op: partial(_flag, op) for op in COMPARISONS},
    "log": tree.log,
    "exp": partial(tree.exp, most=_LARGEST_EXPONENT),
    "sqrt": tree.sqrt,
    **{name: partial(call, name) for name in ("abs", "sin", "cos")},
    "log2": lambda a: tree.log(a) / math.log(2),
    "log10": lambda a: tree.log(a) / math.log(10),
    "arctan": partial(call, "atan"),
    "tanh": lambda a: 1 - 2 / (1 + tree.exp(2 * a)),
    "expit": lambda a: 1 / (1 + tree.exp(-a)),
    "clip": tree.clip,
    "year": _year,
    "month": _month,
    "weekday": lambda days: 1 + tree.modulo(whole_days(days) + 3, 7),
    "hour": lambda days: tree.modulo(whole_days(days, 24), 24),
}
"""The value of each function in `FUNCTIONS`, but for I() and those that accept nulls."""

_DOMAINS: Mapping[str, Callable[..., Expression]] = {
    "/": lambda a, b: ALWAYS if b.is_constant and b.value else call("!=", b, 0),
    "**": _has_power,
    **dict.fromkeys(("log", "log2", "log10"), lambda a: call(">", a, 0)),
    "exp": lambda a: call("<=", a, _LARGEST_EXPONENT),
    "sqrt": lambda a: call(">=", a, 0),
}


@dataclass(frozen=True)
class Coded:
    """An index, and the number of the level that each of its slots stands for.

    After the known levels come one for any other label, and one for an empty cell.
    """

    index: Expression
    levels: Indices
    n_known: int

    def by_slot(self, by_level: Array) -> Array:
        """Rearrange the first axis from levels to slots. A level that it lacks gets zeros."""
        lacking = np.zeros((self.n_known + 2 - len(by_level), *by_level.shape[1:]))
        return np.concatenate([by_level, lacking])[self.levels]

    def lookup(self, by_level: Sequence[float] | Array) -> Expression:
        return tree.table([self.index], self.by_slot(np.asarray(by_level, float)))

    @property
    def is_known(self) -> Expression:
        known = self.lookup(np.ones(self.n_known))
        return ALWAYS if known.equals(1) else call("==", known, 1)


class Row:
    """This builds the trees of one design's expressions, each of them once."""

    def __init__(self, design: Design) -> None:
        self.design = design
        # A row that lacks one of these has no answer, so the rest of the tree need not ask.
        self._required = design.predictors.keys() - design.nullable.columns - design.dispensable
        self.cell, self._has_cell = cache(self._cell), cache(self._cell_is_present)
        self.number, self.coded = cache(self._number), cache(self._coded)
        self.has_value, self.is_defined = cache(self._has_value), cache(self._is_defined)

    def _cell(self, name: str, reading: Reading) -> Expression:
        return Expression("cell", value=Cell(name, reading, name in self.design.dispensable))

    def _as_stored(self, name: str) -> Expression:
        kind = self.design.kinds[name]
        if kind == "date":
            return self.cell(name, "local date" if name in self.design.local_clocks else "date")
        if kind in ("text", "code"):
            return self.cell(name, "text")
        return self.cell(name, "boolean" if kind == "boolean" else "number")

    def _cell_is_present(self, name: str) -> Expression:
        return tree.present(self._as_stored(name))

    def has_required_cells(self, known_otherwise: Sequence[str]) -> Expression:
        """Return the condition that a row has the columns which nothing stands in for."""
        names = (name for name in self.design.predictors if name in self._required)
        return tree.all_of(self._has_cell(name) for name in names if name not in known_otherwise)

    def _has_value(self, node: Node) -> Expression:
        """Return the condition that an expression is not empty, in a row that has those."""
        if node.is_column:
            return ALWAYS if node.value in self._required else self._has_cell(node.value)
        if node.is_null_flag or node.fills_with_label or node.is_flexible:
            return ALWAYS
        joined = tree.any_of if node.op in ("fill", "coalesce") else tree.all_of
        return joined(map(self.has_value, node.children))

    def _is_defined(self, node: Node) -> Expression:
        """Return the condition that every function that a row's value rests on is defined."""
        if node.is_null_flag:
            return ALWAYS
        if node.is_flexible:
            return tree.all_of(map(self._is_defined_or_empty, node.children))
        if node.fills_with_label:
            return self._is_defined_or_empty(node.children[0])
        if node.op in ("fill", "coalesce"):
            flag = tree.constant(1)
            for child in reversed(node.children):
                own = where(self.is_defined(child), 1, 0)
                if not (own.equals(1) and flag.equals(1)):
                    flag = where(self.has_value(child), own, flag)
            return ALWAYS if flag.equals(1) else call("==", flag, 1)
        conditions = list(map(self.is_defined, node.children))
        if node.op in _DOMAINS:
            conditions.append(_DOMAINS[node.op](*map(self.number, node.children)))
        return tree.all_of(conditions)

    def _is_defined_or_empty(self, node: Node) -> Expression:
        if (is_defined := self.is_defined(node)) is ALWAYS:
            return ALWAYS
        return tree.any_of([is_defined, call("==", where(self.has_value(node), 1, 0), 0)])

    def _number(self, node: Node) -> Expression:
        node, extents = node.bare, self.design.extents
        if node.is_column:
            return self._as_stored(node.value)
        if node.is_number or node.is_text:
            return tree.constant(as_days(node.value) or 0.0 if node.is_text else node.value)
        if node.op == "median":
            return tree.constant(extents[node.text].mean)
        if node.is_null_flag:
            return where(self.has_value(node.children[0]), 0, 1)
        if (compared := self._compared_labels(node)) is not None:
            return compared.lookup([1, 0] if node.op == "==" else [0, 1])
        arguments = list(map(self.number, node.children))
        if node.op in STANDARDISERS:
            extent = extents[node.children[0].text]
            return (arguments[0] - extent.mean) / ((extent.sd or 1.0) if node.op == "scale" else 1)
        if node.op not in ("fill", "coalesce"):
            return VALUES[node.op](*arguments)
        value = arguments[-1]
        for child, argument in zip(node.children[-2::-1], arguments[-2::-1], strict=True):
            value = where(self.has_value(child), argument, value)
        return value

    def _compared_labels(self, node: Node) -> Coded | None:
        """Return x coded by that one label, if the node compares labels x with text."""
        if (compared := evaluate.compared_with_text(node)) is None:
            return None
        side, text = compared
        has_labels = any(self.design.kinds[name] in ("text", "code") for name in side.columns())
        if side.gives_labels or has_labels or as_days(text) is None:
            return self.coded(side, (label_of(text),), False)
        return None

    def _coded(self, node: Node, labels: tuple[str, ...], by_value: bool = True) -> Coded:
        """Code an expression by these labels. With `by_value`, 7 finds "007" where it can."""
        if node.is_grouping:
            return self._crossed(node.children, labels)
        node, other, missing = node.labelled_part, len(labels), len(labels) + 1
        places = {label: at for at, label in enumerate(labels)}
        if node.fills_with_label:
            return self._filled(node, labels, by_value)
        has_value, spelled = self.has_value(node), labels
        if node.bands:
            x, spelled = self.number(node.children[0]), node.bands
            index = tree.interval(x, node.options["cuts"], has_value, edge_is_below=True)
            levels = [*(places.get(band, other) for band in spelled), missing]
            return Coded(index, np.array(levels), other)
        if node.is_column and (kind := self.design.kinds[node.value]) in ("text", "code"):
            as_numbers = (by_value or kind == "code") and _are_distinct_numbers(labels)
            subject = self.cell(node.value, "code" if as_numbers else "text")
            index = tree.match(subject, map(float, labels) if as_numbers else labels, has_value)
        else:
            numbers = {label: self._number_of_label(node, label) for label in labels}
            keys = {label: number for label, number in numbers.items() if number is not None}
            index, spelled = tree.match(self.number(node), keys.values(), has_value), tuple(keys)
        return Coded(index, np.array([*map(places.get, spelled), other, missing]), other)

    def _number_of_label(self, node: Node, label: str) -> float | None:
        if node.labels:
            is_own = label in node.labels
            return float(node.labels.index(label) + PARTS[node.op].first) if is_own else None
        if evaluate.is_boolean(node, self.design.kinds):
            return {"False": 0.0, "True": 1.0}.get(label)
        return as_number(label)

    def _filled(self, node: Node, labels: tuple[str, ...], by_value: bool) -> Coded:
        """Code fill(g, "a label"), where g's own labels may all be numbers."""
        label, other = node.options["label"], len(labels)
        own = tuple(each for each in labels if each != label)
        own = own if _are_distinct_numbers(own) and as_number(label) is None else labels
        inner = self.coded(node.children[0], own, by_value)
        places = {each: at for at, each in enumerate(labels)}
        renumbered = np.array([*map(places.get, own), other, places.get(label, other)])
        return Coded(inner.index, renumbered[inner.levels], other)

    def _crossed(self, columns: Sequence[Node], labels: tuple[str, ...]) -> Coded:
        """Code a grouping, whose labels join those of its columns."""
        if len(columns) == 1:
            return self.coded(columns[0], labels)
        indices, slots_by_level = [], []
        for at, column in enumerate(columns):
            parts = evaluate.parts_of_labels(labels, len(columns), [at])
            distinct = tuple(dict.fromkeys(parts))
            coded = self.coded(column, distinct)
            slots: dict[str, list[int]] = {part: [] for part in distinct}
            for slot in np.flatnonzero(coded.levels < len(distinct)).tolist():
                slots[distinct[coded.levels[slot]]].append(slot)
            indices.append(coded.index)
            slots_by_level.append([slots[part] for part in parts])
        by_level = enumerate(zip(*slots_by_level, strict=True))
        known = {slots: level for level, choices in by_level for slots in product(*choices)}
        return Coded(tree.cross(indices, known), np.arange(len(labels) + 1), len(labels))


def _are_distinct_numbers(labels: Sequence[str]) -> bool:
    numbers = {math.inf if (number := as_number(label)) is None else number for label in labels}
    return len(numbers) == len(labels) > 0 and max(map(abs, numbers)) < _EXACT
