"""A tree is written as one SQL expression over a table's columns."""

from __future__ import annotations

import unicodedata
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from itertools import count
from typing import NamedTuple

import numpy as np
from numpy.polynomial import chebyshev
from scipy.special import erfcx

from linbayes.errors import InputError
from linbayes.export import tree
from linbayes.export.dialects import Dialect
from linbayes.export.tree import ALWAYS, COMPARISONS, Expression

_MOST_NODES = 2_000_000
_LONGEST_CHAIN = 24  # of intervals, past which they are searched by halves
_FEW_OUTCOMES = 3  # of a match, up to which each has a list of its keys
_TAIL_DEGREE = 20
_ATOM = 6
_PRECEDENCE = {"or": 1, "and": 2, **dict.fromkeys(COMPARISONS, 3), "+": 4, "-": 4, "*": 5, "/": 5}
_SYMBOLS = {"or": "OR", "and": "AND", "==": "=", "!=": "<>"}

Chosen = Mapping[Expression, int]
"""The slots of some indices, and the truth of some conditions, within one branch of a CASE."""


class _Sql(NamedTuple):
    text: str
    precedence: int = _ATOM

    def within(self, precedence: int) -> str:
        return self.text if self.precedence >= precedence else f"({self.text})"


_ZERO = _Sql("0e0")


def _number(value: float) -> str:
    """Write a number with an exponent, which makes it a float and never an integer or a decimal."""
    text = repr(float(value) + 0.0).removesuffix(".0")
    return text if "e" in text else f"{text}e0"


@cache
def _tail_coefficients() -> list[float]:
    """Return the polynomial p with Φ(-x) = exp(-x² / 2) t p(2t - 1), for t = 1 / (1 + x / 4)."""
    t = (chebyshev.chebpts1(_TAIL_DEGREE + 1) + 1) / 2
    values = erfcx(4 * (1 / t - 1) / np.sqrt(2)) / (2 * t)
    return chebyshev.cheb2poly(chebyshev.chebfit(2 * t - 1, values, _TAIL_DEGREE)).tolist()


def _normal_cdf(argument: Expression) -> Expression:
    """Return Φ in arithmetic alone, as few databases have it. It is right to 11 digits."""
    x = tree.shared(tree.clip(argument, -25.0, 25.0))
    u = tree.shared(2 / (1 + tree.call("abs", x) / 4) - 1)
    tail = tree.exp(-0.5 * x * x) * (u + 1) / 2 * tree.polynomial(u, _tail_coefficients())
    is_low = tree.call("<", x, 0.0)
    return tree.where(is_low, 0.0, 1.0) + tree.where(is_low, 1.0, -1.0) * tail


class _Writer:
    """This writes expressions, and gathers the shared ones in layers of subqueries."""

    def __init__(self, root: Expression, dialect: Dialect) -> None:
        self.dialect = dialect
        self._column, self._label = cache(dialect.column), cache(dialect.label)
        self._as_arithmetic = cache(_normal_cdf)
        taken = {node.value.column.casefold() for node in tree.cells(root)}
        self._names = (name for n in count(1) if (name := f"v{n}") not in taken)
        self._named: dict[Expression, tuple[str, int]] = {}  # with the number of its layer
        self._layers: dict[int, list[str]] = defaultdict(list)
        self._layers_used = 0  # by what is being written

    def whole(self, node: Expression) -> str:
        """Write a number, within the subqueries that name what it shares."""
        value, source = self.write(node, {}).text, ""
        for _, definitions in sorted(self._layers.items()):
            selected = ", ".join(["*", *definitions] if source else definitions)
            subquery = self.dialect.templates["subquery"].format(f"SELECT {selected}{source}")
            source = f"\nFROM {subquery} AS {next(self._names)}"
        return f"(SELECT {value}{source})" if source else value

    def _name_of(self, node: Expression) -> str:
        outer = self._layers_used
        if node not in self._named:
            self._layers_used = 0
            text, name = self.write(node.arguments[0], {}).text, next(self._names)
            self._layers[self._layers_used + 1].append(f"{text} AS {name}")
            self._named[node] = name, self._layers_used + 1
        name, layer = self._named[node]
        self._layers_used = max(outer, layer)
        return name

    def write(self, node: Expression, chosen: Chosen) -> _Sql:
        op, arguments, templates = node.op, node.arguments, self.dialect.templates
        if op == "constant":
            return _Sql(_number(node.value))
        if op == "cell":
            return _Sql(templates[node.value.reading].format(self._column(node.value.column)))
        if op == "present":
            return self._presence(arguments[0])
        if op == "shared":
            return _Sql(self._name_of(node))
        if op == "normal_cdf":
            return self.write(self._as_arithmetic(arguments[0]), chosen)
        if op == "table":
            return self._by_slots(arguments, chosen, partial(_entry, node))
        if op == "cases":
            return self._by_slots(arguments[1:], chosen, partial(self.write, arguments[0]))
        if op == "if" and arguments[0] in chosen:
            return self.write(arguments[1 if chosen[arguments[0]] else 2], chosen)
        parts = list(map(self.write, arguments, [chosen] * len(arguments)))
        if op == "if":
            return _choice(*(part.text for part in parts))
        if op not in _PRECEDENCE:
            return _Sql(templates[op].format(*(part.text for part in parts)))
        if op == "/" and (not arguments[1].is_constant or arguments[1].equals(0)):
            parts[1] = _Sql(f"NULLIF({parts[1].text}, 0)")
        if op == "*" and parts[0] == _ZERO:  # as a polynomial is, in a branch where it is level
            return _ZERO
        if op == "+" and len(parts) == 2 and parts[0] == _ZERO:
            return parts[1]
        level = _PRECEDENCE[op]
        texts = [parts[0].within(level), *(part.within(level + 1) for part in parts[1:])]
        space = "\n  " if len(parts) > 2 else " "
        return _Sql(f"{space}{_SYMBOLS.get(op, op)} ".join(texts), level)

    def _presence(self, cell: Expression) -> _Sql:
        if cell.value.reading == "number":
            template = self.dialect.templates["has number"]
            return _Sql(template.format(self._column(cell.value.column)), _PRECEDENCE["and"])
        test = "<> ''" if cell.value.reading == "text" else "IS NOT NULL"
        return _Sql(f"{self.write(cell, {}).text} {test}", _PRECEDENCE["=="])

    def _by_slots(
        self, indices: Sequence[Expression], chosen: Chosen, body: Callable[[Chosen], _Sql]
    ) -> _Sql:
        """Write a body once for each slot of the indices that are not yet chosen."""
        if (index := next((index for index in indices if index not in chosen), None)) is None:
            return body(chosen)
        has_value = ALWAYS if index.op == "cross" else index.arguments[1]
        last = tree.n_slots(index) - 1

        def branch(slot: int) -> str:
            within = {**chosen, index: slot}
            if has_value is not ALWAYS:
                within[has_value] = slot != last
            return self._by_slots(indices, within, body).text

        is_sure = index.op != "cross" and has_value is ALWAYS
        branches = list(map(branch, range(last if is_sure else last + 1)))
        if index.op == "cross":
            by_slots = {slots: branches[slot] for slots, slot in index.value.items()}
            text = self._crossed(index.arguments, by_slots, branches[-1])
        else:
            text = self._cases(index, dict(enumerate(branches)), branches[last - 1])
        return _Sql(text, _ATOM if len(set(branches)) > 1 or " " not in text else 0)

    def _crossed(
        self, indices: Sequence[Expression], branches: Mapping[tuple[int, ...], str], default: str
    ) -> str:
        """Write one CASE within another, for the combinations that have a branch."""
        if not indices:
            return branches[()]
        by_first: dict[int, dict[tuple[int, ...], str]] = defaultdict(dict)
        for (first, *rest), text in branches.items():
            by_first[first][tuple(rest)] = text
        inner = {at: self._crossed(indices[1:], rest, default) for at, rest in by_first.items()}
        return self._cases(indices[0], inner, default)

    def _cases(self, index: Expression, branches: Mapping[int, str], default: str) -> str:
        """Write the choice among an index's slots. One that has no branch takes the default."""
        subject, has_value = index.arguments
        last, operand = tree.n_slots(index) - 1, self.write(subject, {}).text
        if index.op == "interval":
            test = f"{operand} {'<=' if index.value.edge_is_below else '<'}"
            texts = [branches.get(slot, default) for slot in range(last)]
            text = _search(test, index.value.edges, texts)
        else:
            keyed = {index.value[at]: text for at, text in branches.items() if at < last - 1}
            text = self._matching(operand, keyed, default)
        if has_value is ALWAYS or (if_missing := branches.get(last, default)) == text:
            return text
        if index.op == "match" and subject.op == "cell" and if_missing == default:
            return text  # an empty cell matches no key
        return _choice(self.write(has_value, {}).text, text, if_missing).text

    def _matching(self, operand: str, branches: Mapping[str | float, str], default: str) -> str:
        by_outcome: dict[str, list[str]] = defaultdict(list)
        for key, text in branches.items():
            if text != default:
                by_outcome[text] += self._spellings(key)
        if not by_outcome:
            return default
        if len(by_outcome) <= _FEW_OUTCOMES and any(len(keys) > 1 for keys in by_outcome.values()):
            lists = ((", ".join(keys), text) for text, keys in by_outcome.items())
            whens = " ".join(f"WHEN {operand} IN ({keys}) THEN {text}" for keys, text in lists)
            return f"CASE {whens} ELSE {default} END"
        pairs = ((key, text) for text, keys in by_outcome.items() for key in keys)
        whens = " ".join(f"WHEN {key} THEN {text}" for key, text in pairs)
        return f"CASE {operand} {whens} ELSE {default} END"

    def _spellings(self, key: str | float) -> list[str]:
        """Write a key. An accent may also be stored apart from its letter."""
        if not isinstance(key, str):
            return [_number(key)]
        return list(map(self._label, dict.fromkeys([key, unicodedata.normalize("NFD", key)])))


def _entry(table: Expression, chosen: Chosen) -> _Sql:
    return _Sql(_number(table.value[tuple(chosen[index] for index in table.arguments)]))


def _choice(condition: str, then: str, otherwise: str) -> _Sql:
    return _Sql(f"CASE WHEN {condition} THEN {then} ELSE {otherwise} END")


def _search(test: str, edges: Sequence[float], branches: Sequence[str]) -> str:
    """Write the choice among intervals, with one branch more than there are edges."""
    if len(set(branches)) == 1:
        return branches[0]
    if len(edges) <= _LONGEST_CHAIN:
        pairs = zip(edges, branches, strict=False)
        whens = " ".join(f"WHEN {test} {_number(edge)} THEN {text}" for edge, text in pairs)
        return f"CASE {whens} ELSE {branches[-1]} END"
    half = len(edges) // 2
    below = _search(test, edges[:half], branches[: half + 1])
    above = _search(test, edges[half + 1 :], branches[half + 1 :])
    return _choice(f"{test} {_number(edges[half])}", below, above).text


def expression_text(value: Expression, condition: Expression, dialect: Dialect) -> str:
    """Write a value, which is NULL in the rows that fail the condition."""
    root = tree.where(condition, value, tree.NULL)
    if tree.size(root) > _MOST_NODES:
        raise InputError(
            "The formula nests too many functions to be written as one SQL expression. Work out "
            "its inner parts as columns, or use a scorer."
        )
    writer = _Writer(root, dialect)
    test = None if condition is ALWAYS else writer.write(condition, {}).text
    text = dialect.templates["number"].format(writer.whole(value))
    text = text if test is None else f"CASE WHEN {test}\nTHEN {text}\nEND"
    # Other engines stop at text that is no date. One that takes it for empty must not answer.
    if template := dialect.templates.get("is no date"):
        for name in tree.date_columns(root):
            text = f"CASE WHEN {template.format(dialect.column(name))} THEN NULL\nELSE {text}\nEND"
    return text
