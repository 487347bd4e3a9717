"""This module parses a formula, in Wilkinson–Rogers notation, into responses and terms."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice

from linbayes.core.priors.registry import PROCESSES
from linbayes.errors import InputError
from linbayes.formula.expressions import (
    CENSORED,
    PENALISED,
    SERIES,
    SMOOTHS,
    STANDARDISERS,
    VISITS,
    Node,
    column_node,
    grouping_node,
)
from linbayes.formula.factor_parser import FactorParser
from linbayes.formula.terms.kinds import TERMS
from linbayes.formula.terms.processes import argument_names, check_arguments
from linbayes.formula.terms.series import series_node
from linbayes.formula.terms.surface import Surface, VaryingSlope
from linbayes.formula.terms.term import Term, whole

MAX_TERMS = 50_000
MAX_ORDER = 12

Product = tuple[Node, ...]
"""A term is the product of its factors, which are kept in the order that they were written."""
Terms = dict[frozenset[Node], Product]
"""Each term is under the set of its factors, so that a:b and b:a are the same term."""

_INTERCEPT: Terms = {frozenset(): ()}
_USAGES = {"Surv": "Surv(time, event) or Surv(start, stop, event)", "between": "between(lo, hi)"}
# The kinds of term that can't be in an interaction, each with the advice that its refusal gives.
_APART = {
    "s": " For a curve in each level, write s(x, by=g), and for a varying slope, s(x):z.",
    "s:": "",
    "te": "",
    "holiday": " For holidays that differ by level, fit the levels apart.",
    "flex": " For two columns that act together, write flex(x, z).",
    "tv": " For a product of numbers whose ratio varies, write tv(x * z).",
    "offset": "",
    "group": "",
    "strata": "",
    VISITS: "",
}


@dataclass(frozen=True)
class RandomEffect:
    """A random effect is one (terms | grouping) of a formula."""

    grouping: Node
    terms: tuple[Product, ...]
    intercept: bool
    correlated: bool
    label: str = ""  # the option whose formula it is in, unless that is the mean's

    @property
    def text(self) -> str:
        """The term as a formula would write it, such as (1 + x | site)."""
        bar = "|" if self.correlated else "||"
        within = ":".join(part.text for part in self.grouping.children)
        return f"({_effects_text(self.terms, self.intercept)} {bar} {within})"


def _effects_text(terms: Sequence[Product], intercept: bool) -> str:
    """Write what stands before the bar of a group term, such as "1 + x"."""
    products = (":".join(factor.text for factor in term) for term in terms)
    return " + ".join(["1" if intercept else "0", *products])


@dataclass(frozen=True)
class Formula:
    """This is a parsed formula, with its terms expanded and sorted by their kind."""

    responses: tuple[Node, ...]
    terms: tuple[Product, ...]  # main effects first, and smooths last
    intercept: bool
    named: tuple[str, ...]  # the columns that the text names
    swept: tuple[str, ...]  # those that only "." brought in
    offsets: tuple[Node, ...]
    varying: tuple[RandomEffect, ...]
    strata: tuple[Node, ...]
    nests: tuple[Node, ...] = ()  # the factors that stand before a "/"
    visits: Node | None = None  # us(visit | id)

    def factors(self) -> list[Node]:
        """List each factor once: those of the terms, then offsets, strata and groupings."""
        products = [*self.terms, *(term for effect in self.varying for term in effect.terms)]
        of_terms = (factor for term in products for factor in term)
        groupings = [effect.grouping for effect in self.varying]
        groupings += filter(None, [series_node(node) for node in groupings if node.op == SERIES])
        groupings += [self.visits, self.visits.value] if self.visits else []
        return list(dict.fromkeys([*of_terms, *self.offsets, *self.strata, *groupings]))


def parse(formula: str, columns: Sequence[str], not_in_dot: Sequence[str] = ()) -> Formula:
    """Parse a formula for a table with these columns. A "." leaves out those in `not_in_dot`."""
    return FormulaParser(formula, columns, not_in_dot).formula()


class FormulaParser(FactorParser):
    """This parses terms by recursive descent. From loosest to tightest: + -, * /, :, and **."""

    def __init__(self, text: str, columns: Sequence[str], not_in_dot: Sequence[str]) -> None:
        super().__init__(text, columns)
        self.not_in_dot = set(not_in_dot)
        self.dot: Terms = {}  # what "." stands for, once it has been met
        self.n_products = 0  # formed so far, which is limited to bound the work
        self.intercept = True
        self.intercept_depth = 0  # the depth at which 0 and 1 speak of the intercept
        self.nests: list[Node] = []
        self.typed: set[Node] = set()  # the factors that were written out, and not left to "."

    def responses(self) -> list[Node]:
        """Read the left side, and the "~" after it."""
        if not any(token.kind == "~" for token in self.tokens):
            self.fail('there is no "~". Write response ~ predictors.', self.tokens[-1])
        responses = [self.trials() or self.censored() or self.factor()]
        while responses[0].op not in ("cbind", *CENSORED) and self.take("+"):
            responses.append(self.factor())
        self.expect("~", '"~"')
        return responses

    def formula(self) -> Formula:
        """Read the whole formula: its responses, the "~", and its terms."""
        responses = self.responses()
        self.not_in_dot |= set(self.named)
        terms = self.sum()
        self.expect("end", 'an operator such as "+"')
        plain, apart = self.split_by_kind(terms)
        ordered = [*plain, *((node,) for op in PENALISED for node in apart[op])]
        if not ordered and not apart["group"] and not self.intercept:
            raise InputError(
                "The formula has no terms and no intercept, so there is nothing to fit."
            )
        for response in responses:
            if (response,) in ordered:
                raise InputError(f"{response.name} is on both sides of the formula.")
        if len(apart[VISITS]) > 1:
            raise InputError("A formula takes one us(), for all of a subject's rows.")
        dotted = (term[0].value for term in self.dot.values())
        swept = tuple(name for name in dotted if name not in self.named)
        return Formula(
            tuple(dict.fromkeys(responses)),
            tuple(ordered),
            self.intercept,
            tuple(self.named),
            swept,
            tuple(apart["offset"]),
            tuple(node.value for node in apart["group"]),
            tuple(apart["strata"]),
            tuple(self.nests),
            next(iter(apart[VISITS]), None),
        )

    def trials(self) -> Node | None:
        """Read the response cbind(successes, failures), or return None if it is something else."""
        if [token.value for token in self.tokens[:2]] != ["cbind", "("]:
            return None
        self.position = 2
        successes = self.expression()
        self.expect(",", "a comma and then the failures")
        failures = self.expression()
        self.expect(")", '")", as cbind() takes the successes and the failures')
        if successes == failures or not (successes.columns() or failures.columns()):
            self.fail("cbind() takes two different columns.", self.tokens[0])
        return self.join(f"cbind({successes.text}, {failures.text})", "cbind", successes, failures)

    def censored(self) -> Node | None:
        """Read the response Surv(...) or between(...), or return None if it is something else."""
        first, second = self.tokens[:2]
        name = {function.casefold(): function for function in CENSORED}.get(first.value.casefold())
        if name is None or (first.kind, second.kind) != ("name", "("):
            return None
        self.position = 2
        usage = _USAGES[name]
        parts: list[Node] = []
        while not parts or self.take(","):
            if self.next.kind == "name" and self.tokens[self.position + 1].kind == "=":
                self.fail(f"{name}() takes its arguments by position: {usage}.")
            parts.append(self.expression())
        self.expect(")", '")"')
        if len(parts) not in ((2, 3) if name == "Surv" else (2,)):
            self.fail(f"write {usage}.", first)
        node = self.join(f"{name}({', '.join(part.text for part in parts)})", name, *parts)
        if not node.columns() or any(part.op in STANDARDISERS for part in node.walk()):
            self.fail(f"{name}() takes columns, or arithmetic of each row's own values.", first)
        return node

    def split_by_kind(self, terms: Terms) -> tuple[list[Product], dict[str, list[Node]]]:
        """Return the plain terms, with those that smooths imply, and the others by their `op`."""
        plain: Terms = {}
        apart: dict[str, list[Node]] = {op: [] for op in _APART}
        for term in map(_as_varying_slope, filter(None, terms.values())):
            node = next((factor for factor in term if factor.op in _APART), None)
            if len(term) > 1 and any(factor.op == "fixed" for factor in term):
                raise InputError("fixed() can't be in an interaction. Write fixed(x, z).")
            if node is None:
                plain.setdefault(frozenset(term), term)
                continue
            if len(term) > 1:
                raise InputError(f"{node.text} can't be in an interaction.{_APART[node.op]}")
            apart[node.op].append(node)
            for implied in TERMS.get(node.op, Term).implied(node):
                plain.setdefault(frozenset(implied), implied)
        for node in apart["te"]:  # its product is there already, if x:z was written
            if frozenset(node.children) in plain:
                plain.pop(frozenset(Surface.implied(node)[-1]), None)
        # A column that is a grouping or an exposure is not one more predictor for "." to take in.
        spent = [
            *apart["offset"],
            *apart["strata"],
            *(node.value.grouping for node in apart["group"]),
            *(node.value for node in apart[VISITS]),
        ]
        names = (name for node in spent for name in node.columns_outside(lambda p: p.is_calendar))
        unwanted = set(map(column_node, names)) - self.typed
        unwanted -= {
            factor for op in (*SMOOTHS, "tv") for node in apart[op] for factor in node.children
        }
        return sorted((term for key, term in plain.items() if not key & unwanted), key=len), apart

    def bar_follows(self) -> bool:
        """Say whether the bracket that was just opened holds a group term."""
        depth = 0
        for token in islice(self.tokens, self.position, None):
            if token.kind == "(":
                depth += 1
            elif token.kind == ")":
                depth -= 1
            if depth < 0 or (not depth and token.kind in ("|", "||")):
                return depth == 0
        return False

    def varying(self) -> Terms:
        """Read the inside of (terms | grouping). The nesting a/b gives terms for a and for a:b."""
        start = self.next
        # The brackets have an intercept of their own, so the formula's is set aside meanwhile.
        outer_state = (self.intercept, self.intercept_depth, set(self.typed))
        self.intercept = True
        self.intercept_depth = self.depth
        terms = tuple(sorted(filter(None, self.sum().values()), key=len))
        intercept = self.intercept
        self.intercept, self.intercept_depth, self.typed = outer_state
        bar = self.take("|", "||") or self.unexpected('"|"')
        if any(factor.op in _APART or factor.is_flexible for term in terms for factor in term):
            self.fail("a smooth, an offset or another group can't vary by group.", start)
        if not terms and not intercept:
            self.fail("nothing is left to vary by group.", start)
        nest: list[Product] = [(self.labels(),)]
        while join := self.take("/", ":"):
            inner = (*nest[-1], self.labels())
            if join.kind == "/":
                nest.append(inner)
            else:
                nest[-1] = inner
        group_terms: Terms = {}
        for grouping in map(grouping_node, nest):
            text = f"({_effects_text(terms, intercept)} {bar.kind} {grouping.name})"
            effect = RandomEffect(grouping, terms, intercept, correlated=bar.kind == "|")
            node = Node(text, "group", value=effect)
            group_terms[frozenset([node])] = (node,)
        return group_terms

    def series(self) -> Terms:
        """Read f(t) or f(t | g). The process's further arguments go before or after the g."""
        start = self.next
        function = start.value
        self.position += 2
        time = self.expression()
        names = argument_names(function)
        options, before = (
            self.arguments(function, names, "a column of times") if names else ({}, [])
        )
        columns: list[Node] = []
        while self.take(":" if columns else "|"):
            columns.append(self.labels())
        after: list[str] = []
        if names := [name for name in names if name not in options]:
            later, after = self.arguments(function, names, "a column of times")
            options |= later
        self.expect(")", f'")", as in {function}(t) or {function}(t | g)')
        if not time.columns() or set(time.columns()) & {column.value for column in columns}:
            problem = "takes a column of times and, after a bar, another of series"
            self.fail(f"{function}() {problem}.", start)
        with self.blaming(start):
            check_arguments(function, options)
        within = f" | {':'.join(column.text for column in columns)}" if columns else ""
        text = f"{function}({', '.join([time.text, *before, *after])}{within})"
        times = replace(self.join(text, SERIES, time, *columns), value=function, options=options)
        node = Node(times.text, "group", value=RandomEffect(times, (), True, True))
        return {frozenset([node]): (node,)}

    def visits(self) -> Terms:
        """Read us(visit | id), in which several columns may name the subject, as in site:id."""
        start = self.next
        self.position += 2
        visit = self.factor().labelled_part
        self.expect("|", "a bar and the column of subjects, as in us(visit | id)")
        columns = [self.column()]
        while self.take(":"):
            columns.append(self.column())
        self.expect(")", '")", as in us(visit | id) or us(visit | site:id)')
        if not visit.is_column or visit in columns:
            self.fail("us() takes a column of visits and, after a bar, another of subjects.", start)
        text = f"{VISITS}({visit.text} | {':'.join(column.text for column in columns)})"
        node = replace(self.join(text, VISITS, visit), value=grouping_node(tuple(columns)))
        return {frozenset([node]): (node,)}

    def remove_product(self, terms: Terms) -> None:
        """Remove the next terms. One that isn't there was most likely meant as arithmetic."""
        start = self.next
        unwanted = self.product()
        has_dot = any(token.kind == "." for token in self.tokens)
        if not has_dot and not unwanted.keys() & terms.keys():
            names = " + ".join(":".join(node.text for node in term) for term in unwanted.values())
            self.fail(
                f'"-" removes a term, and {names} is not among those before it. A difference of '
                "columns goes inside I(...), as in I(a - b).",
                start,
            )
        for key in unwanted:
            terms.pop(key, None)

    def sum(self) -> Terms:
        """Read terms that + adds and - removes. A 0 or a 1 among them speaks of the intercept."""
        terms: Terms = {}
        sign = self.take("+", "-")
        while True:
            removing = sign is not None and sign.kind == "-"
            if not removing and sign and self.take("-"):
                removing = True
            if (
                self.next.kind == "number"
                and self.tokens[self.position + 1].kind in ("+", "-", ")", "|", "||", "end")
                and self.next.value in ("0", "1")
            ):
                present = (self.expect("number", "").value == "1") != removing
                if self.depth == self.intercept_depth:
                    self.intercept = present
                elif present:
                    terms |= _INTERCEPT
                else:
                    self.fail(
                        "the intercept can only be removed outside brackets.",
                        self.tokens[self.position - 1],
                    )
            elif removing:
                self.remove_product(terms)
            else:
                for key, term in self.product().items():
                    terms.setdefault(key, term)
            self.check_count(len(terms))
            if not (sign := self.take("+", "-")):
                return terms

    def product(self) -> Terms:
        """Read a * b, which is a + b + a:b, or the nesting a / b, which is a + a:b."""
        terms = self.interaction()
        while operator := self.take("*", "/"):
            if operator.kind == "/" and self.next.kind == "number":
                self.fail("here / means nesting. For arithmetic, write I(x / 2).", operator)
            other = self.interaction()
            if operator.kind == "*":
                terms = _union(terms, other, self.cross(terms, other))
                continue
            outer = tuple(dict.fromkeys(factor for term in terms.values() for factor in term))
            self.nests += outer
            terms = _union(terms, self.cross({frozenset(outer): outer}, other))
        return terms

    def interaction(self) -> Terms:
        """Read a:b, which multiplies each term on the left by each on the right."""
        terms = self.power()
        while self.take(":"):
            terms = self.cross(terms, self.power())
        return terms

    def power(self) -> Terms:
        """Read (a + b + c) ** n, which is those terms and their interactions up to order n."""
        base = terms = self.group()
        if not (operator := self.take("**")):
            return terms
        if len(base) < 2:
            self.fail(
                "here ** means interactions. For a power, write I(x ** 2) or poly(x, 2).", operator
            )
        exponent = self.literal()
        with self.blaming(self.tokens[self.position - 1]):
            order = whole(exponent, "the order of the interactions", 1000)
        for _ in range(min(order, len(base)) - 1):
            terms = _union(terms, self.cross(terms, base))
        return terms

    def check_count(self, count: int) -> None:
        """Fail if there are too many terms, or if expanding them has taken too many products."""
        if count > MAX_TERMS or self.n_products > 20 * MAX_TERMS:
            self.fail(f"this expands to too many terms. The limit is {MAX_TERMS:,}.")

    def cross(self, left: Terms, right: Terms) -> Terms:
        """Return the product of each left term with each right term, without repeated factors."""
        self.n_products += len(left) * len(right)
        self.check_count(0)
        crossed: Terms = {}
        for left_key, left_term in left.items():
            for right_key, right_term in right.items():
                if (key := left_key | right_key) not in crossed:
                    crossed[key] = tuple(dict.fromkeys(left_term + right_term))
            self.check_count(len(crossed))
        if max(map(len, crossed), default=0) > MAX_ORDER:
            self.fail(f"an interaction is limited to {MAX_ORDER} factors.")
        return crossed

    def group(self) -> Terms:
        """Read the tightest unit: terms in brackets, a group term, ".", a series or a factor."""
        if self.take("("):
            with self.nested():
                terms = self.varying() if self.bar_follows() else self.sum()
            self.expect(")", '")"')
            return terms
        if self.take("."):
            self.n_products += len(self.columns)
            self.check_count(len(self.columns))
            nodes = (column_node(name) for name in self.columns if name not in self.not_in_dot)
            self.dot = self.dot or {frozenset([node]): (node,) for node in nodes}
            return self.dot
        is_call = self.next.kind == "name" and self.tokens[self.position + 1].kind == "("
        if is_call and self.next.value in PROCESSES:
            return self.series()
        if is_call and self.next.value == VISITS:
            return self.visits()
        factor = self.factor()
        if factor.op == "poly" and factor.options["degree"] == 0:
            return {}  # the intercept is its only power
        self.typed.add(factor)
        return {frozenset([factor]): (factor,)}


def _as_varying_slope(term: Product) -> Product:
    """Turn the product s(x):z into the one factor that it is. Other terms stay as they are."""
    smooths = [node for node in term if node.op == "s" and len(node.children) == 1]
    numbers = [node for node in term if node.op not in (*TERMS, *_APART)]
    if len(term) == 2 and smooths and numbers:
        return (VaryingSlope.node_of(*smooths, *numbers),)
    return term


def _union(*parts: Terms) -> Terms:
    """Join sets of terms in order. Of two spellings of one term, the first is kept."""
    terms: Terms = {}
    for part in parts:
        for key, term in part.items():
            terms.setdefault(key, term)
    return terms
