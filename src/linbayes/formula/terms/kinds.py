"""This module lists the kinds of term, by the function that calls for each in a formula."""

from __future__ import annotations

from linbayes.formula import evaluate
from linbayes.formula.expressions import SERIES, Node
from linbayes.formula.terms.basis import Bumps, Polynomial
from linbayes.formula.terms.category import Category, Strata
from linbayes.formula.terms.flex import Fixed, Flex
from linbayes.formula.terms.group import Levels
from linbayes.formula.terms.holiday import Holiday
from linbayes.formula.terms.series import Times
from linbayes.formula.terms.smooth import Smooth
from linbayes.formula.terms.surface import Surface, VaryingSlope
from linbayes.formula.terms.term import Learned, Offset, Term
from linbayes.formula.terms.varying import Varying
from linbayes.formula.terms.visits import Visit

TERMS: dict[str, type[Term]] = {
    "poly": Polynomial,
    "gauss": Bumps,
    "sigmoid": Bumps,
    "C": Category,
    "strata": Strata,
    "s": Smooth,
    "s:": VaryingSlope,  # which the parser makes of s(x):z
    "te": Surface,
    SERIES: Times,  # which the parser makes of any function in `core.priors.registry`
    "holiday": Holiday,
    "flex": Flex,
    "fixed": Fixed,
    "tv": Varying,
    "offset": Offset,
}


def term_for(node: Node, learned: Learned) -> Term:
    """Return the term that codes a factor: by its function, or else by what its values are."""
    if node.op in TERMS:
        return TERMS[node.op](node, learned)
    if node.is_visits:
        return Visit(node, learned)
    if node.is_grouping:
        return Levels(node, learned)
    if evaluate.is_categorical(node, learned.kinds):
        return Category(node, learned)
    return Term(node, learned)
