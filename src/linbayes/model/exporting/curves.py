"""A fitted curve's mean or probability, as a tree of arithmetic on one row."""

from __future__ import annotations

from typing import cast

from linbayes.common.notices import Notice, announce
from linbayes.errors import listing
from linbayes.export import tree
from linbayes.export.tree import Expression
from linbayes.formula.curves.design import CurveDesign
from linbayes.formula.exporting.curves import curve_value
from linbayes.formula.exporting.terms import linear_sum
from linbayes.model.exporting.predictors import RowPredictors


def curve_mean(predictors: RowPredictors) -> tuple[Expression, list[Expression]]:
    """Return the curve at its estimates, and the conditions under which a row has that answer."""
    row = predictors.row
    design = cast(CurveDesign, row.design)
    curve, point = design.layout.curve, design.layout.fitted_point
    terms: list[list[Expression]] = []
    for number, parameter in enumerate(curve.parameters):
        coefficients, shift = (
            part[curve.owners == number] for part in (point.coefficients, point.shift)
        )
        first = 1 if parameter.layout is None else int(parameter.layout.intercept)
        terms.append([tree.constant(point.origin[number] + coefficients[:first].sum())])
        if parameter.layout is not None:
            coding = design.of_parameters[parameter.name].coding
            terms[-1] += linear_sum(row, coding, coefficients[first:], shift[first:])
    conditions, names = [], []
    parts = zip(design.groups, curve.term_owners, point.effects, predictors.covariates, strict=True)
    for group, owners, effects, z in (part for part in parts if (part[1] >= 0).any()):
        coded = row.coded(group.levels.node, group.levels.levels)
        conditions.append(coded.is_known)
        names.append(group.name)
        for term, owner in enumerate(owners):
            if owner >= 0:
                terms[owner].append(coded.lookup(effects[term]) * z[term])
    if names:
        text = (
            f"A curve's mean over all groups has no closed form, so this export is null for a new "
            f"or empty {listing(names, last='or')}. Use predict for such rows."
        )
        announce([Notice("data", text)])
    by_name = dict(zip(curve.function.names, map(tree.total, terms), strict=True))
    value, is_defined = curve_value(row, design, by_name)
    return value, [*conditions, is_defined]
