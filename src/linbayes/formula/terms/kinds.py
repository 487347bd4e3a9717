"""The kinds of term, by the function that calls for each in a formula."""

from __future__ import annotations

from linbayes.formula import evaluate
from linbayes.formula.expressions import Node
from linbayes.formula.terms.basis import Bumps, Polynomial
from linbayes.formula.terms.category import Category
from linbayes.formula.terms.term import Learned, Term

TERMS: dict[str, type[Term]] = {"poly": Polynomial, "gauss": Bumps, "sigmoid": Bumps, "C": Category}


def term_for(node: Node, learned: Learned) -> Term:
    plain = Category if evaluate.is_categorical(node, learned.kinds) else Term
    return TERMS.get(node.op, plain)(node, learned)
