"""From formula text to responses and terms."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from linbayes.errors import InputError
from linbayes.formula.expressions import Node, column_node
from linbayes.formula.factor_parser import FactorParser
from linbayes.formula.terms.term import whole

MAX_TERMS = 50_000
MAX_ORDER = 12

Product = tuple[Node, ...]
Terms = dict[frozenset[Node], Product]

_INTERCEPT: Terms = {frozenset(): ()}


@dataclass(frozen=True)
class Formula:
    responses: tuple[Node, ...]
    terms: tuple[Product, ...]  # main effects first
    intercept: bool
    named: tuple[str, ...]  # the columns that the text names
    swept: tuple[str, ...]  # those that only "." brought in

    def factors(self) -> list[Node]:
        return list(dict.fromkeys(factor for term in self.terms for factor in term))


def parse(formula: str, columns: Sequence[str], not_in_dot: Sequence[str] = ()) -> Formula:
    return _Parser(formula, columns, not_in_dot).formula()


class _Parser(FactorParser):
    """Recursive descent. From loosest to tightest: + and -, then *, then :, then **."""

    def __init__(self, text: str, columns: Sequence[str], not_in_dot: Sequence[str]) -> None:
        super().__init__(text, columns)
        self.not_in_dot = set(not_in_dot)
        self.dot: Terms = {}
        self.products, self.intercept = 0, True

    def formula(self) -> Formula:
        if not any(token.kind == "~" for token in self.tokens):
            self.fail('there is no "~". Write response ~ predictors.', self.tokens[-1])
        responses = [self.factor()]
        while self.take("+"):
            responses.append(self.factor())
        self.expect("~", '"~"')
        self.not_in_dot |= set(self.named)
        terms = self.sum()
        self.expect("end", 'an operator such as "+"')
        ordered = sorted((term for term in terms.values() if term), key=len)
        if not ordered and not self.intercept:
            raise InputError(
                "The formula has no terms and no intercept, so there is nothing to fit."
            )
        for response in responses:
            if (response,) in ordered:
                raise InputError(f"{response.name} is on both sides of the formula.")
        dotted = (term[0].value for term in self.dot.values())
        swept = tuple(name for name in dotted if name not in self.named)
        return Formula(
            tuple(dict.fromkeys(responses)),
            tuple(ordered),
            self.intercept,
            tuple(self.named),
            swept,
        )

    def sum(self) -> Terms:
        terms: Terms = {}
        sign = self.take("+", "-")
        while True:
            removing = sign is not None and sign.kind == "-"
            if not removing and sign and self.take("-"):
                removing = True
            if (
                self.next.kind == "number"
                and self.tokens[self.position + 1].kind in ("+", "-", ")", "end")
                and self.next.value in ("0", "1")
            ):
                present = (self.expect("number", "").value == "1") != removing
                if not self.depth:
                    self.intercept = present
                elif present:
                    terms |= _INTERCEPT
                else:
                    self.fail(
                        "the intercept can only be removed outside brackets.",
                        self.tokens[self.position - 1],
                    )
            elif removing:
                for key in self.product():
                    terms.pop(key, None)
            else:
                for key, term in self.product().items():
                    terms.setdefault(key, term)
            self.check_count(len(terms))
            if not (sign := self.take("+", "-")):
                return terms

    def product(self) -> Terms:
        terms = self.interaction()
        while self.take("*"):
            other = self.interaction()
            terms = _union(terms, other, self.cross(terms, other))
        return terms

    def interaction(self) -> Terms:
        terms = self.power()
        while self.take(":"):
            terms = self.cross(terms, self.power())
        return terms

    def power(self) -> Terms:
        base = terms = self.group()
        if not (operator := self.take("**")):
            return terms
        if len(base) < 2:
            self.fail(
                "here ** means interactions. For a power, write I(x ** 2) or poly(x, 2).", operator
            )
        order = self.literal()
        with self.blaming(self.tokens[self.position - 1]):
            whole(order, "the order of the interactions", 1000)
        for _ in range(min(order, len(base)) - 1):
            terms = _union(terms, self.cross(terms, base))
        return terms

    def check_count(self, count: int) -> None:
        if count > MAX_TERMS or self.products > 20 * MAX_TERMS:
            self.fail(f"this expands to too many terms. The limit is {MAX_TERMS:,}.")

    def cross(self, left: Terms, right: Terms) -> Terms:
        self.products += len(left) * len(right)
        self.check_count(0)
        crossed: Terms = {}
        for left_key, a in left.items():
            for right_key, b in right.items():
                if (key := left_key | right_key) not in crossed:
                    crossed[key] = tuple(dict.fromkeys(a + b))
            self.check_count(len(crossed))
        if max(map(len, crossed), default=0) > MAX_ORDER:
            self.fail(f"an interaction is limited to {MAX_ORDER} factors.")
        return crossed

    def group(self) -> Terms:
        if self.take("("):
            with self.nested():
                terms = self.sum()
            self.expect(")", '")"')
            return terms
        if self.take("."):
            self.products += len(self.columns)
            self.check_count(len(self.columns))
            nodes = (column_node(name) for name in self.columns if name not in self.not_in_dot)
            self.dot = self.dot or {frozenset([node]): (node,) for node in nodes}
            return self.dot
        factor = self.factor()
        return {frozenset([factor]): (factor,)}


def _union(*parts: Terms) -> Terms:
    terms: Terms = {}
    for part in parts:
        for key, term in part.items():
            terms.setdefault(key, term)
    return terms
