"""This module parses one factor: a column, or a function of arithmetic on columns."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, NoReturn

from linbayes.common.columns import match_name, resolve_name
from linbayes.common.labels import label_of
from linbayes.core.decision.amounts import range_names
from linbayes.core.priors.registry import PROCESSES
from linbayes.errors import InputError, quoted, suggestion
from linbayes.formula.calendar_parts import PARTS
from linbayes.formula.dates import as_days
from linbayes.formula.expressions import (
    CENSORED,
    COMPARISONS,
    FLEXIBLE,
    STANDARDISERS,
    Node,
    branch,
    column_node,
    median_node,
)
from linbayes.formula.functions import ACCEPTING_NULLS, FUNCTIONS
from linbayes.formula.terms.kinds import TERMS
from linbayes.formula.terms.term import Term
from linbayes.formula.tokens import Token, fail_at, tokenise

MAX_NESTING = 40
_MAX_HEIGHT = 200

# The covariances of visits that R's mmrm and SAS name, and that are not terms here.
_OTHER_COVARIANCES = ("cs", "csh", "un", "toep", "toeph", "ar1h", "arh1", "ad", "adh", "sp_exp")
_CALLABLE = tuple(filter(str.isidentifier, [*FUNCTIONS, "cut", *STANDARDISERS, *TERMS]))
_DIVIDING = (*PARTS, "fill", "isna", "cut")  # the functions that may divide rows into levels
_TAKING_LABELS = ("C", "strata", "I", "()", "isna")  # the ops whose argument may be labels
_TAKING_DATES = (*COMPARISONS, "-", "clip", *ACCEPTING_NULLS)  # and those that take a quoted date
_SPELLINGS = {
    "centers": "centres",
    "centre": "center",
    "ref": "baseline",
    "factor": "C",
    "atan": "arctan",
    "plogis": "expit",
}


class FactorParser:
    """This is a recursive-descent parser of expressions, which reads a formula's tokens in turn."""

    def __init__(self, text: str, columns: Sequence[str]) -> None:
        self.text = text
        self.tokens = tokenise(text)
        self.position = 0  # of the next token
        self.columns = dict.fromkeys(columns)
        self.named: dict[str, None] = {}  # the columns read so far, as an ordered set
        self.depth = 0  # of nesting

    @property
    def next(self) -> Token:
        return self.tokens[self.position]

    def take(self, *kinds: str) -> Token | None:
        """Consume and return the next token if it is of one of these kinds. Else return None."""
        if self.next.kind not in kinds:
            return None
        self.position += 1
        return self.tokens[self.position - 1]

    def fail(self, problem: str, token: Token | None = None) -> NoReturn:
        """Raise an `InputError` that points at a token, which by default is the next."""
        fail_at(self.text, (token or self.next).at, problem)

    def expect(self, kind: str, wanted: str) -> Token:
        """Consume a token of this kind, or fail with a message that says what was `wanted`."""
        return self.take(kind) or self.unexpected(wanted)

    def unexpected(self, wanted: str) -> NoReturn:
        """Fail at the next token, with a hint if it looks like a common mistake."""
        token = self.next
        actual = "the end" if token.kind == "end" else quoted(token.value)
        hint = ""
        if token.kind == "name" and self.position and self.tokens[self.position - 1].kind == "name":
            hint = " A name with spaces goes in `backticks`."
        elif token.kind in ("|", "||"):
            hint = " A group term goes in brackets, as in (1 | site)."
        elif token.kind in ("/", *COMPARISONS):
            hint = " Arithmetic and comparisons go inside I(...)."
        self.fail(f"expected {wanted}, but found {actual}.{hint}")

    @contextmanager
    def nested(self) -> Iterator[None]:
        """Go one level deeper, and refuse nesting that could exhaust the stack."""
        self.depth += 1
        if self.depth > MAX_NESTING:
            self.fail(f"nesting is limited to {MAX_NESTING} levels.")
        yield
        self.depth -= 1

    @contextmanager
    def blaming(self, token: Token) -> Iterator[None]:
        """Make any `InputError` that is raised within point at this token."""
        try:
            yield
        except InputError as error:
            self.fail(str(error), token)

    def factor(self) -> Node:
        """Read one factor of a term: a column, or a call that uses at least one column."""
        start = self.next
        if start.kind == "number":
            self.fail("a number is no term. A column with this name goes in `backticks`.")
        node = self.name_or_call()
        if not node.columns():
            self.fail("this term uses no column.", start)
        return node

    def name_or_call(self) -> Node:
        """Read a column, a function call, or the constant pi if no column has that name."""
        token = self.take("name", "quoted") or self.unexpected("a column or a function")
        if token.kind == "name" and self.take("("):
            with self.nested():
                return self.call(token)
        if (token.kind, token.value) == ("name", "pi") and not match_name("pi", self.columns):
            return Node("pi", "number", value=math.pi)
        return self.column(token)

    def column(self, token: Token | None = None) -> Node:
        """Resolve a token, by default the next, to a column, and record it in `named`."""
        token = token or self.take("name", "quoted") or self.unexpected("a column")
        if token.kind == "name" and not match_name(token.value, self.columns):
            self._refuse_bare_name(token)
        name = resolve_name(token.value, self.columns)
        self.named[name] = None
        return column_node(name)

    def labels(self) -> Node:
        """Read what divides rows into levels: a column, or a call such as month(day)."""
        token = self.next
        is_dividing = token.kind == "name" and token.value in _DIVIDING
        if is_dividing and self.tokens[self.position + 1].kind == "(":
            return self.name_or_call()
        return self.column()

    def _refuse_bare_name(self, token: Token) -> None:
        """Point to backticks, if the text from here on is a name that needs them."""
        typed = self.text[token.at :].casefold()
        starts = [name for name in self.columns if typed.startswith(name.casefold())]
        name = max(starts, key=len, default="")
        if len(name) > len(token.value):
            self.fail(f"a name such as {quoted(name)} goes in backticks: `{name}`.", token)

    def call(self, token: Token) -> Node:
        """Read the rest of a call, after the function's name and its opening bracket."""
        function = _SPELLINGS.get(token.value, token.value)
        if function in ("cbind", *CENSORED):
            self.fail(f"{function}() can only be the whole response.", token)
        if function in PROCESSES:
            self.fail(f"{function}() is a term of its own, on the right of the formula.", token)
        if function in _OTHER_COVARIANCES:
            self.fail(
                f"there is no covariance {function}(). Write (1 | id) for compound symmetry, "
                "ar1(time | id) for an autoregression, or us(visit | id) for any covariance.",
                token,
            )
        if function not in _CALLABLE:
            advice = suggestion(function, [*_CALLABLE, *PROCESSES])
            self.fail(f"there is no function {quoted(function)}. {advice}", token)
        if function == "fill":
            return self.fill(token)
        if function == "cut":
            return self.cut(token)
        if function in FUNCTIONS:
            return self.row_function(function, token)
        kind = TERMS.get(function, Term)
        inputs = [self.expression()]
        while len(inputs) < kind.n_inputs:
            self.expect(",", f"a comma and a second column, as in {function}(x, z)")
            inputs.append(self.expression())
        while len(inputs) < kind.most_inputs and self._input_follows():
            self.expect(",", "a comma")
            inputs.append(self.expression())
        if len(inputs) == kind.most_inputs > kind.n_inputs and self._input_follows():
            self.fail(f"{function}() takes at most {kind.most_inputs} columns.", token)
        has_repeats = len(set(inputs)) < len(inputs)
        has_constant = not all(node.columns() for node in inputs)
        if has_repeats or (len(inputs) > 1 and has_constant):
            count = "two" if len(inputs) == 2 else "three"
            self.fail(f"{function}() takes {count} different columns.", token)
        first = "two columns" if len(inputs) > 1 else "a column"
        options, texts = self.arguments(function, kind.arguments, first)
        self.expect(")", '")"')
        by = [options["by"]] if "by" in options else []
        with self.blaming(token):
            options = kind.checked(options)
        text = f"{function}({', '.join([*(argument.text for argument in inputs), *texts])})"
        return self.join(text, function, *inputs, *by, **options)

    def _input_follows(self) -> bool:
        """Say whether a comma comes next, and after it neither a named option nor a number."""
        kinds = [token.kind for token in self.tokens[self.position : self.position + 3]]
        return kinds[0] == "," and kinds[1] != "number" and kinds[1:] != ["name", "="]

    def arguments(
        self, function: str, names: Sequence[str], first: str
    ) -> tuple[dict[str, Any], list[str]]:
        """Read the arguments after a function's inputs, and return them by name and as text.

        `first` describes those inputs, for a message.
        """
        options: dict[str, Any] = {}
        texts = []
        while self.take(","):
            start = self.next
            label = ""
            name = names[len(options)] if len(options) < len(names) else None
            if start.kind == "name" and self.tokens[self.position + 1].kind == "=":
                name = _SPELLINGS.get(start.value, start.value)
                label = f"{start.value}="
                self.position += 2
            if name is None or name not in names or name in options:
                self.fail(f"{function}() takes {', '.join([first, *names])}.", start)
            if name == "by":
                quoted_name = self.take("text")
                by = self.column(quoted_name) if quoted_name else self.labels()
                # These are numbers, unless they are said to be categories.
                is_number = by.op in ("year", "fill") and not by.fills_with_label
                options[name] = self.join(f"C({by.text})", "C", by) if is_number else by
                texts.append(label + options[name].text)
            else:
                options[name] = self.literal()
                texts.append(label + repr(options[name]))
        return options, texts

    def row_function(self, name: str, token: Token) -> Node:
        """Read the arguments of a function of each row's own values, such as log()."""
        function = FUNCTIONS[name]
        inputs = [self.expression()]
        least = function.n_arguments
        if least == 1:
            takes = "a column"
        elif function.variadic:
            takes = f"{least} or more values"
        else:
            takes = f"{least} values"
        while self.take(","):
            if len(inputs) == least and not function.variadic:
                self.fail(f"{name}() takes {takes}.")
            inputs.append(self.expression())
        self.expect(")", '")"')
        if len(inputs) < least:
            self.fail(f"{name}() takes {takes}.", token)
        node = self.join(
            f"{name}({', '.join(argument.text for argument in inputs)})", name, *inputs
        )
        if name == "clip":
            low, high = (_constant(bound) for bound in inputs[1:])
            if low is not None and high is not None and low >= high:
                self.fail("clip() takes the lower bound first, and then a higher one.", token)
        return self._without_standardisers(node, token) if function.accepts_nulls else node

    def _without_standardisers(self, call: Node, token: Token) -> Node:
        """Return a call that accepts nulls, unless it holds a scaling, which would meet them."""
        for op in (part.op for part in call.walk() if part.op in STANDARDISERS):
            filler = "coalesce" if call.op == "coalesce" else "fill"
            self.fail(f"{op}() goes outside, as in {op}({filler}(x, 0)).", token)
        return call

    def fill(self, token: Token) -> Node:
        """Read the arguments of fill(x), fill(x, a value) or fill(g, "a label")."""
        x = self.expression()
        given = self.expression() if self.take(",") else None
        self.expect(")", '")", as in fill(x), fill(x, 0) or fill(g, "missing")')
        if not x.columns():
            self.fail("fill() takes a column first.", token)
        if given is None:
            node = self.join(f"fill({x.text})", "fill", x, median_node(x))
        elif given.is_text and as_days(given.value) is None:
            if not (label := label_of(given.value)):
                self.fail('fill() needs a label that is not blank, such as "missing".', token)
            node = self.join(f"fill({x.text}, {given.text})", "fill", x, label=label)
        else:
            node = self.join(f"fill({x.text}, {given.text})", "fill", x, given)
        return self._without_standardisers(node, token)

    def cut(self, token: Token) -> Node:
        """Read the arguments of cut(x, [18, 65]), whose cuts are numbers or quoted dates."""
        usage = "as in cut(age, [18, 65])"
        x = self.expression()
        self.expect(",", f"a comma and the cuts, {usage}")
        self.expect("[", f"a list of cuts, {usage}")
        typed: list[str | float] = []
        while not typed or self.take(","):
            date = self.take("text")
            typed.append(date.value if date else self.signed_number())
        self.expect("]", '"]"')
        self.expect(")", f'")", {usage}')
        values = (as_days(cut) if isinstance(cut, str) else float(cut) for cut in typed)
        cuts = [value for value in values if value is not None]
        if len(cuts) < len(typed) or any(low >= high for low, high in pairwise(cuts)):
            self.fail("the cuts must be numbers or dates, and rise from left to right.", token)
        labels = range_names(list(map(label_of, typed)))
        return self.join(f"cut({x.text}, {typed!r})", "cut", x, cuts=cuts, labels=labels)

    def literal(self) -> str | float | list[float]:
        """Read an option's value: quoted text, a number, or a list of numbers in brackets."""
        if text := self.take("text"):
            return text.value
        if not self.take("["):
            return self.signed_number()
        values = [self.signed_number()]
        while self.take(","):
            values.append(self.signed_number())
        self.expect("]", '"]"')
        return values

    def signed_number(self) -> float:
        """Read a number, which stays an int if it is written as one and fits in 64 bits."""
        sign = -1 if self.take("-") else 1
        token = self.expect("number", "a number")
        if not math.isfinite(float(token.value)):
            self.fail("this number is too large.", token)
        if token.value.isdigit() and len(token.value) < 19:
            return sign * int(token.value)
        return sign * float(token.value)

    def join(self, text: str, op: str, *children: Node, **options: object) -> Node:
        """Build the node that applies `op` to these children, and refuse any it can't take."""
        node = branch(text, op, *children, **options)
        if node.height > _MAX_HEIGHT:
            self.fail(f"an expression is limited to {_MAX_HEIGHT} operations in a row.")
        if op in ("cbind", *CENSORED) and any(part.op == "median" for part in node.walk()):
            self.fail(f"within {op}(), fill() needs its value, as in fill(x, 0).")
        for child in children:
            if op == "tv" and (child.op == "C" or child.bare.gives_labels):
                continue
            if child.bare.gives_labels and not _takes_labels(node, child) and op not in FLEXIBLE:
                self.fail(f"{child.bare.text} is a category, so it can't be used as a number.")
            if child.op in TERMS and child is not options.get("by"):
                what = (
                    "is a term of its own"
                    if child.op in ("offset", "strata")
                    else "makes several columns"
                )
                self.fail(f"{child.op}() {what}, so it can't be used inside an expression.")
            if child.op == "text":
                self._require_label(child.value, [other.bare for other in children])
            if child.op != "text" or op in ("==", "!="):
                continue
            if op in ACCEPTING_NULLS and as_days(child.value) is None:
                self.fail(f'{op}() takes numbers, and dates such as "2024-03-01", but no text.')
            if op not in _TAKING_DATES or as_days(child.value) is None:
                self.fail(
                    "text can only be compared, with == or !=. Names go in `backticks`, and a "
                    'date is written as "2024-03-01".'
                )
        return node

    def _require_label(self, text: str, sides: Sequence[Node]) -> None:
        """Refuse text beside a part of a date or a band, unless it is one of their labels."""
        for side in sides:
            labels = side.ordered_labels
            if (labels or side.op in PARTS) and text not in labels:
                values = f"one of {', '.join(labels)}" if labels else "a number"
                self.fail(f"{side.text} is {values}, and never {quoted(text)}.")

    def expression(self, level: int = 0) -> Node:
        """Read arithmetic. From loosest to tightest, `level` is comparisons, sums or products."""
        levels = (COMPARISONS, ("+", "-"), ("*", "/"))
        if level == len(levels):
            return self.signed()
        node = self.expression(level + 1)
        while operator := self.take(*levels[level]):
            if level == 0 and node.op in COMPARISONS:
                self.fail("comparisons don't chain. Write (a < x) * (x < b).", operator)
            right = self.expression(level + 1)
            node = self.join(
                f"{node.text} {operator.kind} {right.text}", operator.kind, node, right
            )
        return node

    def signed(self) -> Node:
        """Read an atom with any sign and exponent. As in mathematics, -x ** 2 is -(x ** 2)."""
        if sign := self.take("-", "+"):
            with self.nested():
                inner = self.signed()
            return self.join(f"-{inner.text}", "unary -", inner) if sign.kind == "-" else inner
        base = self.atom()
        if not self.take("**"):
            return base
        with self.nested():
            exponent = self.signed()
        return self.join(f"{base.text} ** {exponent.text}", "**", base, exponent)

    def atom(self) -> Node:
        """Read a number, quoted text, a column, a call, or an expression in brackets."""
        if self.next.kind == "number":
            value = self.signed_number()
            return Node(repr(value), "number", value=float(value))
        if text := self.take("text"):
            return Node(repr(text.value), "text", value=text.value)
        if not self.take("("):
            return self.name_or_call()
        with self.nested():
            inner = self.expression()
        self.expect(")", '")"')
        return self.join(f"({inner.text})", "()", inner)


def _takes_labels(node: Node, child: Node) -> bool:
    """Say whether a node may have labels as this one of its children."""
    if node.op in ("==", "!="):
        return any(side.is_text for side in node.children)
    if node.is_series:
        return child is not node.children[0]
    return node.op in _TAKING_LABELS or node.fills_with_label or child is node.options.get("by")


def _constant(node: Node) -> float | None:
    """Return the value of a number or a date that is written out, and otherwise None."""
    node = node.bare
    if node.op == "unary -" and (size := _constant(node.children[0])) is not None:
        return -size
    if node.is_text:
        return as_days(node.value)
    return float(node.value) if node.is_number else None
