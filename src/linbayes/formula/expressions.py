"""This module defines a formula's expressions: columns, and functions and arithmetic of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from linbayes.formula.calendar_parts import PARTS
from linbayes.formula.functions import BENDING

COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
CENSORED = ("Surv", "between")
VISITS = "us"  # the op of us(visit | id), whose child is the visit and whose value is the grouping
LABELLERS = ("C", "strata", VISITS)
SMOOTHS = ("s", "s:", "te")
SERIES = "in time"  # the op of any term f(t | g) whose effects follow a process in time
GROUPINGS = ("|", SERIES)  # what effects vary by: levels, or times
FLEXIBLE = ("flex", "fixed")  # they take columns of any kind, with their empty cells
# The terms whose columns have a learned scale, and come last.
PENALISED = (*SMOOTHS, "holiday", "flex", "tv")
STANDARDISERS = ("center", "scale")
LEARNED = (*STANDARDISERS, "median")  # the ops that take a number from the training rows


@dataclass(frozen=True)
class Node:
    """A node is one expression in a formula's syntax tree. Nodes are equal if they read the same.

    Only the package `formula` reads `op`. Other code asks the properties below.
    """

    text: str
    op: str = field(compare=False)  # "column", "number", "text", "()", an operator or a function
    children: tuple[Node, ...] = field(default=(), compare=False)
    # By `op`: a column's, a grouping's or a process's name, a literal, a `RandomEffect`, or the
    # expression that a median is of.
    value: Any = field(default=None, compare=False)
    options: Mapping[str, Any] = field(default_factory=dict, compare=False)  # as k in s(x, k=8)
    height: int = field(default=1, compare=False)  # of the tree from here down

    @property
    def name(self) -> str:
        """The name of its term, in which a bare column needs no backticks."""
        return str(self.value) if self.op in ("column", "|") else self.text

    @property
    def bare(self) -> Node:
        """The expression without the brackets and the I() around it, which change nothing."""
        return self.children[0].bare if self.op in ("I", "()") else self

    @property
    def labelled_part(self) -> Node:
        """What a category takes its labels from, which is x in C(x) and in strata(x)."""
        return (self.children[0] if self.op in LABELLERS else self).bare

    @property
    def is_column(self) -> bool:
        return self.op == "column"

    @property
    def is_number(self) -> bool:
        """Whether it is a number that is written out in the formula."""
        return self.op == "number"

    @property
    def is_text(self) -> bool:
        """Whether it is a quoted string."""
        return self.op == "text"

    @property
    def is_comparison(self) -> bool:
        return self.op in COMPARISONS

    @property
    def is_log(self) -> bool:
        return self.op == "log"

    @property
    def changes_scale(self) -> bool:
        """Whether it stretches its argument unevenly, as a log or a root does.

        A positive whole power doesn't count, as it is a term of a polynomial.
        """
        if self.op == "**" and (power := self.children[1].bare).is_number:
            return bool(power.value % 1 or power.value < 0)
        return self.op in BENDING

    @property
    def makes_category(self) -> bool:
        """Whether it reads its argument as labels, as C() and strata() do."""
        return self.op in LABELLERS

    @property
    def is_null_flag(self) -> bool:
        """Whether it is isna(x)."""
        return self.op == "isna"

    @property
    def is_fill(self) -> bool:
        return self.op == "fill"

    @property
    def fills_with_label(self) -> bool:
        """Whether it is fill(g, "a label"), which is a category."""
        return self.is_fill and "label" in self.options

    @property
    def bands(self) -> tuple[str, ...]:
        """The labels of the bands of cut(x, ...), from the lowest up. Nothing else has any."""
        return tuple(self.options["labels"]) if self.op == "cut" else ()

    @property
    def gives_labels(self) -> bool:
        """Whether it is a call whose values are labels, and never numbers."""
        return self.fills_with_label or self.op == "cut"

    @property
    def ordered_labels(self) -> tuple[str, ...]:
        """Its labels in their order, where the formula alone says what they can be."""
        if not self.fills_with_label:
            return self.labels or self.bands
        inner = self.children[0].bare.ordered_labels
        return tuple(dict.fromkeys([*inner, self.options["label"]])) if inner else ()

    @property
    def is_strata(self) -> bool:
        return self.op == "strata"

    @property
    def is_visits(self) -> bool:
        """Whether it is us(visit | id)."""
        return self.op == VISITS

    @property
    def is_offset(self) -> bool:
        return self.op == "offset"

    @property
    def is_grouping(self) -> bool:
        """Whether it is the g of a group term (... | g)."""
        return self.op == "|"

    @property
    def is_series(self) -> bool:
        """Whether it is a process in time, which is a series term. Its first child is the time."""
        return self.op in GROUPINGS and not self.is_grouping

    @property
    def is_trend(self) -> bool:
        return self.is_series and self.value == "trend"

    @property
    def is_season(self) -> bool:
        return self.is_series and self.value == "season"

    @property
    def is_smooth(self) -> bool:
        """Whether it is a smooth of any kind: s(x), the varying slope s(x):z, or te(x, z)."""
        return self.op in SMOOTHS

    @property
    def is_penalised(self) -> bool:
        """Whether it has a learned scale, and coefficients that are not reported one by one."""
        return self.op in PENALISED

    @property
    def is_only_doubt(self) -> bool:
        """Whether it is flex(x, k=0), which stands only for holes and levels that no row had."""
        return self.is_flexible and self.options.get("k") == 0

    @property
    def is_flexible(self) -> bool:
        """Whether it is flex() or fixed(), which has a value for any row."""
        return self.op in FLEXIBLE

    @property
    def is_holiday(self) -> bool:
        return self.op == "holiday"

    @property
    def is_calendar(self) -> bool:
        """Whether it is the year, month, weekday, hour or holiday of a date."""
        return self.op in PARTS or self.is_holiday

    @property
    def labels(self) -> tuple[str, ...]:
        """The labels of a month, a weekday or an hour, in order. Nothing else has its own."""
        return PARTS[self.op].labels if self.op in PARTS else ()

    @property
    def is_varying_slope(self) -> bool:
        return self.op == "s:"

    @property
    def varies_with_time(self) -> bool:
        """Whether it is tv(x), a hazard ratio that varies with time."""
        return self.op == "tv"

    @property
    def is_surface(self) -> bool:
        return self.op == "te"

    @property
    def is_trials(self) -> bool:
        """Whether it is the response cbind(successes, failures)."""
        return self.op == "cbind"

    @property
    def is_censored(self) -> bool:
        """Whether it is a response that may give only bounds, as Surv() and between() do."""
        return self.op in CENSORED

    @property
    def is_survival(self) -> bool:
        """Whether it is the response Surv(time, event) or Surv(start, stop, event)."""
        return self.op == "Surv"

    def walk(self) -> Iterator[Node]:
        """Yield this node and then every node under it."""
        yield self
        for child in self.children:
            yield from child.walk()

    def columns(self) -> list[str]:
        """Return the name of each column that it reads, once for each use."""
        return [node.value for node in self.walk() if node.is_column]

    def columns_outside(self, skipped: Callable[[Node], object]) -> list[str]:
        """Return the same, without the uses that are within a part that is `skipped`."""
        if skipped(self):
            return []
        if self.is_column:
            return [self.value]
        return [name for child in self.children for name in child.columns_outside(skipped)]


def column_node(name: str) -> Node:
    """Return the node of a column, whose text has backticks if its name needs them."""
    plain = name.replace(".", "_").isidentifier()
    return Node(name if plain else f"`{name.replace('`', '``')}`", "column", value=name)


def branch(text: str, op: str, *children: Node, **options: object) -> Node:
    """Return the node that applies a function or an operator to its children."""
    return Node(text, op, children, None, options, 1 + max(child.height for child in children))


def median_node(argument: Node) -> Node:
    """Return the constant that is an expression's median in the training rows that have it."""
    return Node(f"median({argument.text})", "median", value=argument)


def grouping_node(columns: tuple[Node, ...]) -> Node:
    """Return the node of a grouping by these columns.

    Its text sets it apart from a category of the same column, whose levels are frozen.
    """
    text = ":".join(column.text for column in columns)
    name = ":".join(column.name for column in columns)
    return Node(f"| {text}", "|", columns, name)
