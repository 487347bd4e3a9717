"""The expression tree, whose leaves are constants and the cells of one row.

Every operation has a value, or else is null, whatever its arguments. So an engine may evaluate the
branches that a row doesn't take, and one condition at the root says which rows have an answer.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from linbayes.errors import InputError

COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
_FOLDED = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
# PostgreSQL fails where a number underflows, and exp(-300) can still be squared.
_LEAST_EXPONENT, _LARGEST_EXPONENT = -300.0, 300.0
_TINY = 1e-300

Reading = Literal["number", "boolean", "date", "local date", "text", "code"]
"""A "code" is a label that is read as the number it spells. A date counts days from 1970."""


class Cell(NamedTuple):
    """A cell is one column's value in the row, read in one way."""

    column: str
    reading: Reading
    optional: bool = False  # a row may lack the column altogether


@dataclass(frozen=True, eq=False)
class Expression:
    """An expression is a number, a condition, a label, or an index into a table.

    Expressions are compared by identity, so one that is used twice can be computed once.
    """

    op: str
    arguments: tuple[Expression, ...] = ()
    value: Any = None

    @property
    def is_constant(self) -> bool:
        return self.op == "constant"

    def equals(self, number: float) -> bool:
        return self.is_constant and self.value == number

    def __add__(self, other: Operand) -> Expression:
        return _arithmetic("+", self, other)

    def __radd__(self, other: float) -> Expression:
        return _arithmetic("+", other, self)

    def __sub__(self, other: Operand) -> Expression:
        return _arithmetic("-", self, other)

    def __rsub__(self, other: float) -> Expression:
        return _arithmetic("-", other, self)

    def __mul__(self, other: Operand) -> Expression:
        return _arithmetic("*", self, other)

    def __rmul__(self, other: float) -> Expression:
        return _arithmetic("*", other, self)

    def __truediv__(self, other: Operand) -> Expression:
        return _arithmetic("/", self, other)

    def __rtruediv__(self, other: float) -> Expression:
        return _arithmetic("/", other, self)

    def __neg__(self) -> Expression:
        return -1.0 * self

    __array_ufunc__ = None  # so that a NumPy number on the left leaves the arithmetic to this class

    def walk(self) -> Iterator[Expression]:
        """Yield this expression and each distinct one within it."""
        seen, waiting = {self}, [self]
        while waiting:
            yield (node := waiting.pop())
            unseen = [part for part in dict.fromkeys(node.arguments) if part not in seen]
            seen.update(unseen)
            waiting += reversed(unseen)


Operand: TypeAlias = Expression | float

ALWAYS = Expression("and")
NULL = Expression("null")


def constant(number: Operand) -> Expression:
    if isinstance(number, Expression):
        return number
    if not math.isfinite(number):
        raise InputError("The model holds a number that is not finite, so it can't be exported.")
    return Expression("constant", value=float(number))


def _arithmetic(op: str, first: Operand, second: Operand) -> Expression:
    """Apply an operator, and leave out what changes nothing. Division by 0 is null."""
    left, right = constant(first), constant(second)
    if left.is_constant and right.is_constant and not (op == "/" and right.equals(0)):
        return constant(_FOLDED[op](left.value, right.value))
    if right.equals(0 if op in "+-" else 1) or (op in "*/" and left.equals(0)):
        return left
    if (op == "+" and left.equals(0)) or (op == "*" and (left.equals(1) or right.equals(0))):
        return right
    return Expression(op, (left, right))


def call(op: str, *arguments: Operand) -> Expression:
    """Apply a comparison, or one of abs, floor, sin, cos, atan, power, min, max and normal_cdf."""
    return Expression(op, tuple(map(constant, arguments)))


def total(terms: Iterable[Operand]) -> Expression:
    """Return a sum, which stays shallow however many terms it has."""
    parts = list(map(constant, terms))
    fixed = constant(math.fsum(part.value for part in parts if part.is_constant))
    parts = [
        part for part in (fixed, *(p for p in parts if not p.is_constant)) if not part.equals(0)
    ]
    return _grouped("+", parts) if parts else fixed


def all_of(conditions: Iterable[Expression]) -> Expression:
    needed = [condition for condition in dict.fromkeys(conditions) if condition is not ALWAYS]
    return _grouped("and", needed) if needed else ALWAYS


def any_of(conditions: Iterable[Expression]) -> Expression:
    listed = list(dict.fromkeys(conditions))
    return ALWAYS if ALWAYS in listed else _grouped("or", listed)


def _grouped(op: str, parts: Sequence[Expression], most: int = 32) -> Expression:
    """Join parts a few at a time, as parsers limit the length of a chain."""
    if len(parts) > most:
        runs = [parts[start : start + most] for start in range(0, len(parts), most)]
        return _grouped(op, [_grouped(op, run) for run in runs])
    return parts[0] if len(parts) == 1 else Expression(op, tuple(parts))


def where(condition: Expression, then: Operand, otherwise: Operand) -> Expression:
    """Choose by a condition. One on a null chooses `otherwise`."""
    return constant(then) if condition is ALWAYS else call("if", condition, then, otherwise)


def present(cell: Expression) -> Expression:
    """Return the condition that a cell holds a label, or a finite number."""
    return Expression("present", (cell,))


def cells(root: Expression) -> list[Expression]:
    """List the distinct cells that an expression reads."""
    return [node for node in root.walk() if node.op == "cell"]


def date_columns(root: Expression) -> list[str]:
    """List the columns that an expression reads as dates."""
    read = (node.value for node in cells(root))
    return sorted({cell.column for cell in read if cell.reading in ("date", "local date")})


def clip(x: Operand, low: Operand, high: Operand) -> Expression:
    return call("min", call("max", x, low), high)


def exp(x: Expression, most: float = _LARGEST_EXPONENT) -> Expression:
    if x.is_constant:
        return constant(math.exp(min(x.value, most)))
    return call("exp", clip(x, _LEAST_EXPONENT, most))


def log(x: Expression) -> Expression:
    return call("log", call("max", x, _TINY))


def sqrt(x: Expression) -> Expression:
    return constant(max(x.value, 0) ** 0.5) if x.is_constant else call("sqrt", call("max", x, 0))


def logistic(x: Expression) -> Expression:
    return 1 / (1 + exp(-x))


def modulo(x: Expression, divisor: float) -> Expression:
    return x - divisor * call("floor", x / divisor)


def polynomial(x: Expression, coefficients: Sequence[Operand]) -> Expression:
    """Evaluate Σ coefficients[j] xʲ by Horner's rule."""
    value = constant(0.0)
    for coefficient in reversed(coefficients):
        value = value * x + coefficient
    return value


def shared(x: Expression) -> Expression:
    """Mark a long expression that is used many times, so that SQL gives it a name."""
    return x if x.op in ("constant", "shared") else Expression("shared", (x,))


class Intervals(NamedTuple):
    """The edges between the intervals of a number, and the side that an edge itself lies on."""

    edges: tuple[float, ...]
    edge_is_below: bool


def interval(
    x: Expression, edges: ArrayLike, has_value: Expression = ALWAYS, *, edge_is_below: bool = False
) -> Expression:
    """Return the index of the interval that x is in. One further slot is for a missing x."""
    as_floats = tuple(np.asarray(edges, float).tolist())
    return Expression("interval", (x, has_value), Intervals(as_floats, edge_is_below))


def match(
    subject: Expression, keys: Iterable[str | float], has_value: Expression = ALWAYS
) -> Expression:
    """Return the index of the key that the subject equals.

    Two further slots are for any other value, and for a missing one.
    """
    return Expression("match", (subject, has_value), tuple(keys))


def cross(indices: Sequence[Expression], slots: Mapping[tuple[int, ...], int]) -> Expression:
    """Return the slot of some combinations of indices. One further slot is for any other."""
    return Expression("cross", tuple(indices), dict(slots))


def n_slots(index: Expression) -> int:
    if index.op == "cross":
        return int(max(index.value.values(), default=-1)) + 2
    return len(index.value.edges if index.op == "interval" else index.value) + 2


def table(indices: Sequence[Expression], values: ArrayLike) -> Expression:
    """Look a number up in an array, which has an axis for each index."""
    numbers = np.asarray(values, float)
    assert numbers.shape == tuple(map(n_slots, indices))
    least, greatest = constant(numbers.min()), constant(numbers.max())
    return least if least.value == greatest.value else Expression("table", tuple(indices), numbers)


def by_cases(body: Expression, indices: Sequence[Expression]) -> Expression:
    """Mark an expression that looks up several tables, so that SQL chooses their slots once."""
    return Expression("cases", (body, *indices)) if indices and not body.is_constant else body


def size(root: Expression) -> int:
    """Count the nodes that an expression has when it is written out, with each shared one once."""
    sizes: dict[Expression, int] = {}

    def written_out(node: Expression) -> int:
        if node not in sizes:
            sizes[node] = 1 + sum(map(written_out, node.arguments))
        return 1 if node.op == "shared" else sizes[node]

    unshared = written_out(root)
    return unshared + sum(count for node, count in sizes.items() if node.op == "shared")
