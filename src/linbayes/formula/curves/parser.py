"""This module parses a formula whose right side is a named curve, or arithmetic with parameters."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise

from linbayes.common.columns import match_name
from linbayes.core.families.curves.function import CurveFunction
from linbayes.core.families.curves.named import NAMED_CURVES, NamedCurve
from linbayes.errors import InputError, listing, quoted, suggestion
from linbayes.formula.curves.expression import (
    PARAMETER,
    Expression,
    inputs_of,
    is_arithmetic,
    parameters_in,
)
from linbayes.formula.expressions import Node, branch
from linbayes.formula.parser import Formula, FormulaParser
from linbayes.formula.terms.kinds import TERMS
from linbayes.formula.tokens import tokenise

_IN_PARAMETERS = 'Terms and groups go in a parameter\'s formula, as in parameters={{"{}": "~ g"}}.'


@dataclass(frozen=True, kw_only=True)
class CurveFormula(Formula):
    """A formula with no terms of its own. Its one factor has the curve's inputs as children."""

    function: CurveFunction
    node: Node
    written: Node  # the right side

    def factors(self) -> list[Node]:
        return [self.node, *super().factors()]


def names_a_curve(formula: str) -> bool:
    """Say whether a formula calls any of the named curves."""
    if not isinstance(formula, str) or not any(name in formula for name in NAMED_CURVES):
        return False
    tokens = tokenise(formula)
    return any(
        token.kind == "name" and token.value in NAMED_CURVES and following.kind == "("
        for token, following in pairwise(tokens)
    )


@lru_cache(maxsize=32)
def parse_curve(formula: str, columns: tuple[str, ...], start: tuple[str, ...]) -> CurveFormula:
    """Parse a curve's formula, for a table with these columns and with these names in `start`."""
    return _CurveParser(formula, columns, start).curve()


def missing_start(formula: str, columns: Sequence[str]) -> str:
    """Return advice for a formula that failed as terms but reads as a curve, and otherwise ""."""
    try:
        tokens = tokenise(formula)
        unknown = dict.fromkeys(
            token.value
            for token, following in pairwise(tokens)
            if token.kind == "name" and following.kind != "(" and token.value != "pi"
            if not match_name(token.value, dict.fromkeys(columns))
        )
        tree = _CurveParser(formula, columns, tuple(unknown)).curve().written
    except InputError:
        return ""
    # A single unknown name that is only added or multiplied is more likely a slip of the pen.
    curved = (part for part in tree.walk() if part.op not in ("+", "-", "*", "()"))
    if len(unknown) < 2 and not any(parameters_in(part) and part.columns() for part in curved):
        return ""
    values = ", ".join(f"{quoted(name)}: 1" for name in unknown)
    what = "are the parameters" if len(unknown) > 1 else "is the parameter"
    return (
        f"If {listing(unknown)} {what} of a curve, give starting values, as in start={{{values}}} "
        "(--start)."
    )


class _CurveParser(FormulaParser):
    """This reads the response as any formula's, and the right side as one expression."""

    def __init__(self, text: str, columns: Sequence[str], start: Collection[str]) -> None:
        super().__init__(text, columns, ())
        self.start = start
        self.parameters: Collection[str] = ()  # the names that are parameters where it now reads

    def curve(self) -> CurveFormula:
        """Read the whole formula."""
        responses = self.responses()
        if len(responses) > 1:
            raise InputError("A curve takes one response. Fit the responses one at a time.")
        function: CurveFunction
        is_named = self.next.kind == "name" and self.next.value in NAMED_CURVES
        if is_named and self.tokens[self.position + 1].kind == "(":
            function, written, inputs = self.named_curve()
        else:
            function, written, inputs = self.written_curve()
        if self.next.kind != "end":
            advice = _IN_PARAMETERS.format(function.names[-1])
            self.fail(f"a curve is the whole right side. {advice}")
        if not inputs:
            raise InputError("The curve uses no column, so it has the same value in every row.")
        for name in set(responses[0].columns()) & set(written.columns()):
            if responses[0].is_column:
                raise InputError(f"{name} is on both sides of the formula.")
        node = replace(branch(f"curve {written.text}", "curve", *inputs), value=written.text)
        return CurveFormula(
            responses=tuple(responses),
            terms=(),
            intercept=False,
            named=tuple(self.named),
            swept=(),
            offsets=(),
            varying=(),
            strata=(),
            function=function,
            node=node,
            written=written,
        )

    def named_curve(self) -> tuple[NamedCurve, Node, tuple[Node, ...]]:
        """Read a call such as hill(dose) or hill(dose, bottom=0)."""
        token = self.next
        kind = NAMED_CURVES[token.value]
        names = [*kind.levels, *kind.shapes]
        self.position += 2
        x = self.expression()
        self.require_numbers(x)
        by_position = self.next.kind == "," and self.tokens[self.position + 2 :][:1]
        if by_position and by_position[0].kind != "=":
            self.fail(f"to fix a parameter, name it, as in {kind.name}({x.text}, {names[0]}=0).")
        fixed, texts = self.arguments(kind.name, names, "a column")
        self.expect(")", '")"')
        for name, value in fixed.items():
            is_positive = name in kind.shapes and not kind.shapes[name].linear
            if not isinstance(value, int | float) or (is_positive and value <= 0):
                self.fail(f"{name} must be a {'positive ' if is_positive else ''}number.", token)
        function = kind({name: float(value) for name, value in fixed.items()})
        if not function.names:
            self.fail("every parameter is fixed, so there is nothing to fit.", token)
        for name in (name for name in self.start if name not in function.names):
            raise InputError(
                f"start names {quoted(name)}, which {kind.name}() doesn't fit. "
                + suggestion(name, function.names)
            )
        written = branch(f"{kind.name}({', '.join([x.text, *texts])})", kind.name, x)
        return function, written, (x,) if x.columns() else ()

    def written_curve(self) -> tuple[Expression, Node, tuple[Node, ...]]:
        """Read arithmetic, in which each name in `start` is a parameter."""
        self.parameters = self.start
        if any(token.kind in ("|", "||") for token in self.tokens) and not names_a_curve(self.text):
            advice = _IN_PARAMETERS.format(next(iter(self.start), "a"))
            raise InputError(f"With start, the right side is arithmetic. {advice}")
        tree = self.expression()
        self.require_numbers(tree)
        used = parameters_in(tree)
        if unused := [name for name in self.start if name not in used]:
            raise InputError(
                f"start names {listing(unused)}, which the formula doesn't use. Leave that out."
            )
        if not used:
            raise InputError("The curve has no parameters. Give each one a value in start.")
        for part in (part for part in tree.walk() if part.children and parameters_in(part)):
            if not (is_arithmetic(part) or part.op == "()"):
                raise InputError(f"{part.text} takes columns, and no parameters.")
        inputs = tuple(dict.fromkeys(inputs_of(tree)))
        return Expression(tree, tuple(self.start), inputs), tree, inputs

    def require_numbers(self, node: Node) -> None:
        """Refuse a term, such as s(x) or C(g), where a number is needed."""
        if node.bare.op in TERMS or node.bare.gives_labels or node.bare.is_text:
            raise InputError(f"A curve takes numbers, and {node.text} is not one.")

    def name_or_call(self) -> Node:
        """Read a parameter, or else what any formula would."""
        token = self.next
        if token.kind not in ("name", "quoted"):
            return super().name_or_call()
        is_call = token.kind == "name" and self.tokens[self.position + 1].kind == "("
        if is_call and token.value in NAMED_CURVES:
            self.fail(
                f"{token.value}() is the whole right side. Within a larger curve, write it out, "
                "and give its parameters in start."
            )
        if not is_call and token.value in self.parameters:
            self.position += 1
            return Node(token.value, PARAMETER, value=token.value)
        is_name = self.parameters and not is_call and token.value != "pi"
        if is_name and not match_name(token.value, self.columns):
            self._refuse_bare_name(token)
            self.fail(
                f"{quoted(token.value)} is neither a column nor in start. If it is a "
                "parameter, give it a starting value. "
                + suggestion(token.value, [*self.columns, *self.parameters])
            )
        return super().name_or_call()
