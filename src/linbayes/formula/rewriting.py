"""This module writes the formula that a user should have given, for a refusal to print."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise

from linbayes.common.columns import match_name
from linbayes.formula.expressions import Node, column_node
from linbayes.formula.parser import parse
from linbayes.formula.tokens import tokenise


def left_side(formula: str) -> str:
    """Return the text before a formula's "~"."""
    tilde = next(token for token in tokenise(formula) if token.kind == "~")
    return formula[: tilde.at].strip()


def right_side(formula: str) -> str:
    """Return the text after a formula's "~"."""
    tilde = next(token for token in tokenise(formula) if token.kind == "~")
    return formula[tilde.at + 1 :].strip()


def replaced(node: Node, part: Node, new: str) -> str:
    """Return an expression's text, with each occurrence of one part written anew."""
    if node == part:
        return new
    remaining = node.text
    rewritten = ""
    # A function's name comes before its first argument, and may hold that argument's letters.
    if node.children and remaining.startswith(f"{node.op}("):
        rewritten, remaining = node.op, remaining.removeprefix(node.op)
    for child in node.children:
        before, _, remaining = remaining.partition(child.text)
        rewritten += before + replaced(child, part, new)
    return rewritten + remaining


def without_columns(right: str, unwanted: Collection[str], columns: Sequence[str]) -> str:
    """Return a right side without the terms that name these columns."""
    kept = []
    for sign, piece in _summands(right):
        names = (token.value for token in tokenise(piece) if token.kind in ("name", "quoted"))
        if sign == "-" or not any(match_name(name, dict.fromkeys(unwanted)) for name in names):
            kept.append(f"{sign} {piece}")
            continue
        # A summand such as a * b is expanded, under a stand-in response, to keep its other terms.
        terms = parse(f"I({column_node(min(unwanted)).text} + 0) ~ {piece}", columns).terms
        for term in terms:
            if not any(name in unwanted for factor in term for name in factor.columns()):
                kept.append(f"+ {':'.join(factor.text for factor in term)}")
    text = " ".join(dict.fromkeys(kept))
    return text.removeprefix("+ ") if text.startswith("+") else f"1 {text}".strip()


def without_swept(right: str, unwanted: Sequence[str]) -> str:
    """Return a right side whose "." leaves out these columns."""
    removals = "".join(f" - {column_node(name).text}" for name in unwanted)
    dots = [token.at for token in tokenise(right) if token.kind == "."]
    if len(dots) == 1 and ("+", ".") in _summands(right):
        return right + removals
    for at in reversed(dots):
        right = f"{right[:at]}(.{removals}){right[at + 1 :]}"
    return right


def _summands(right: str) -> Iterator[tuple[str, str]]:
    """Yield the parts between the signs that are outside all brackets, each after its sign."""
    depth = 0
    signs = [(-1, "+")]
    for token in tokenise(right):
        if token.kind == "(":
            depth += 1
        elif token.kind == ")":
            depth -= 1
        if not depth and token.kind in ("+", "-", "end"):
            signs.append((token.at, token.kind))
    for (start, sign), (stop, _) in pairwise(signs):
        if piece := right[start + 1 : stop].strip():
            yield sign, piece
