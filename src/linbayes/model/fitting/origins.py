"""Choosing the origins about which a design takes the products of numbers far from zero."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from linbayes.core.methods.method import Method
from linbayes.formula.design import Design
from linbayes.formula.learning import Wanted, survey
from linbayes.formula.terms.term import Term, standardised
from linbayes.model.data.complete_rows import UsableRows

_FAR = 2000.0  # a product's mean over its sd; cross-products lose the square of this


def _movable_products(design: Design) -> list[list[Term]]:
    """List the movable factors of each interaction in which they have a degree of 2 or more."""
    products = []
    for part in (design, *design.of_further.values()):
        for term in part.coding.terms:
            movable = [factor for factor in term if len(term) > 1 and factor in part.movable]
            if sum(factor.degree for factor in movable) > 1:
                products.append(movable)
    return products


def with_near_origins(design: Design, method: Method[Any], rows: UsableRows) -> Design:
    """Move factors to their means, where the fit is the same and would otherwise lose digits."""
    if not method.uses_cross_products(design.layout):
        return design
    products = _movable_products(design)
    arguments = {factor: factor.argument() or factor.node for term in products for factor in term}
    if not arguments:
        return design
    nodes = [part for node in arguments.values() for part in (node, *standardised(node))]
    rows.keep()
    wanted = Wanted(measured=list(dict.fromkeys(nodes)), smoothed=[], labelled=[])
    _, extents = survey(rows.parts, design.kinds, rows.row_counts(design), wanted)

    def log_distance(factor: Term) -> float:
        extent = extents.get(arguments[factor].text)
        in_sds = abs(extent.mean) / extent.sd if extent and extent.sd else 1.0
        return factor.degree * math.log(max(in_sds, 1.0))

    origins = {
        factor.node.text: extents[arguments[factor].text].mean
        for product in products
        if sum(map(log_distance, product)) > math.log(_FAR)
        for factor in product
    }
    moved = replace(design, origins=origins)
    return moved if origins and method.centres_powers(moved.layout) else design
