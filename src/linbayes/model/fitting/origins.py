"""Choosing the origins about which a design takes the products of numbers far from zero."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from linbayes.core.methods.method import Method
from linbayes.formula.design import Design
from linbayes.formula.knots import Counts
from linbayes.formula.survey import Wanted, survey
from linbayes.formula.terms.term import Term, standardised
from linbayes.model.rows import UsableRows

_FAR = 2000.0  # a product's mean over its own spread; cross-products lose the square of this


def with_near_origins(
    design: Design, method: Method[Any], rows: UsableRows, counts: Counts
) -> Design:
    """Move factors to their means, where the fit is the same and would otherwise lose digits."""
    if not method.uses_cross_products(design.layout):
        return design
    products = [
        moving
        for own in (design, *design.of_further.values())
        for term in own.coding.terms
        if len(term) > 1 and (moving := [f for f in term if f in own.movable])
        if sum(factor.degree for factor in moving) > 1
    ]
    arguments = {f: f.argument() or f.node for product in products for f in product}
    if not arguments:
        return design
    nodes = [each for node in arguments.values() for each in (node, *standardised(node))]
    rows.keep()
    _, extents = survey(
        rows.parts, design.kinds, counts, Wanted(list(dict.fromkeys(nodes)), [], [])
    )

    def log_distance(factor: Term) -> float:
        extent = extents.get(arguments[factor].text)
        far = abs(extent.mean) / extent.sd if extent and extent.sd else 1.0
        return factor.degree * math.log(max(far, 1.0))

    origins = {
        factor.node.text: extents[arguments[factor].text].mean
        for product in products
        if sum(map(log_distance, product)) > math.log(_FAR)
        for factor in product
    }
    moved = replace(design, origins=origins)
    return moved if origins and method.centres_powers(moved.layout) else design
