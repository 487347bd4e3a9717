"""Questions about a curve's coefficients, which are reported by its own parameters."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import cast

import numpy as np

from linbayes.common.arrays import Matrix, Vector
from linbayes.core.families.curves.tangent import CurveLayout
from linbayes.core.families.links import IDENTITY, Link
from linbayes.core.fits.curves import CurveFit, with_ratios
from linbayes.core.fits.fit import Columns
from linbayes.core.inference.quantities import Drawn, Quantity
from linbayes.core.inference.wald import WaldTest, smooth_test, wald
from linbayes.core.summaries.layout import labelled
from linbayes.errors import InputError, quoted, suggestion
from linbayes.formula.curves.design import CurveDesign, names_in
from linbayes.formula.design import Design
from linbayes.formula.terms.atoms import type_two
from linbayes.formula.terms.interaction import name_of
from linbayes.model.questions.settings import FocalVariable
from linbayes.model.state import State


def parameter_of(state: State, part: object) -> tuple[int, Link]:
    """Return the number and the scale of the parameter that `part` names."""
    if not isinstance(state.layout, CurveLayout):
        raise InputError("part names a parameter of a curve, and this model is not one.")
    function = state.layout.curve.function
    if part not in function.names:
        raise InputError(
            f"The curve has no parameter {quoted(part)}. {suggestion(str(part), function.names)}"
        )
    number = function.names.index(part)
    return number, function.scales[number]


def design_of(state: State, part: str) -> Design | None:
    """Return the design of a parameter's formula, if it has one."""
    return cast(CurveDesign, state.design).of_parameters.get(part)


def require_dependence(state: State, part: str, variable: FocalVariable) -> None:
    """Refuse the effect of a column on a parameter whose formula lacks it, as that is assumed 0."""
    design, own = cast(CurveDesign, state.design), design_of(state, part)
    columns = set(variable.calendar.node.columns()) if variable.calendar else {variable.name}
    used = set(own.predictors if own else ())
    for effect in (effect for effect in design.formula.varying if effect.label == part):
        for node in (effect.grouping, *(factor for term in effect.terms for factor in term)):
            used.update(node.columns())
    if columns & used:
        return
    so_far = [text for key, text in design.parameters.items() if part in names_in(key)]
    formula = f"{so_far[0]} + {variable.name}" if so_far else f"~ {variable.name}"
    raise InputError(
        f"This model assumes that {variable.name} has no effect on {part}, so the rows were not "
        f"asked. To estimate one, fit with {quoted(part)}: {quoted(formula)} in parameters "
        "(--parameters)."
    )


def _reported(fit: CurveFit, layout: CurveLayout) -> tuple[Vector, Matrix, Matrix | None]:
    """Return the reported coefficients, their gradients, and any sample's draws of them."""
    weights, constant = fit.on_scales(layout)
    values = weights @ fit.predictors()[0].mean + constant
    draws = None if fit.drawn is None else weights @ fit.drawn.coefficients.T + constant[:, None]
    for at, scale in enumerate(layout.curve.reported_scales):
        weights[at] *= scale.derivatives(values[at])[0]
        values[at] = scale.inverse(values[at])
        if draws is not None:
            draws[at] = scale.inverse(draws[at])
    return values, weights, draws


def contrast(state: State, row: Vector, level: float) -> Columns:
    """Return a weighted sum of the reported coefficients.

    If they are all in formulas on the log scale, its exponential is given too: a potency ratio.
    """
    fit, layout = cast(CurveFit, state.fit), cast(CurveLayout, state.layout)
    curve, (predictor,) = layout.curve, fit.predictors()
    row = row[: curve.n_plain]
    used = np.flatnonzero(row)
    values, gradients, draws = _reported(fit, layout)
    drawn = None if draws is None else Drawn(fit.drawn_offsets, (row @ draws)[None], False, True)
    is_alone = len(used) == 1 and row[used[0]] == 1
    scale = curve.reported_scales[used[0]] if is_alone else IDENTITY
    table = Quantity(row[None] @ values, row[None] @ gradients, scale, drawn).table(
        predictor, level
    )
    every = fit.every_coefficient(layout, level)
    table["estimate"] = row[None] @ every["estimate"]
    if not scale.linear:  # it is above 0 for certain, and has no test
        tests = table.keys() & {"p_value", "p_positive"}
        return table | {"std_error": every["std_error"][used]} | {k: [math.nan] for k in tests}
    scales = {curve.function.scales[curve.owners[at]] for at in used}
    has_formulas = all(curve.parameters[curve.owners[at]].layout is not None for at in used)
    return with_ratios(table, scales.pop()) if has_formulas and len(scales) == 1 else table


def covariance(state: State) -> Matrix:
    """Return the covariance of the reported coefficients."""
    fit, layout = cast(CurveFit, state.fit), cast(CurveLayout, state.layout)
    _, gradients, draws = _reported(fit, layout)
    if draws is not None:
        return np.atleast_2d(np.cov(draws, ddof=0))
    root = fit.predictors()[0].loadings(gradients)
    # A posterior sd in a parameter's own units is a little more than the delta method's.
    sds = fit.every_coefficient(layout, 0.95)["std_error"]
    root = root * (sds / np.maximum(np.linalg.norm(root, axis=1), 1e-300))[:, None]
    return np.asarray(root @ root.T)


def tests(state: State) -> Iterator[tuple[str, WaldTest]]:
    """Test each term of each parameter's formula, as those of any regression are."""
    design, fit = cast(CurveDesign, state.design), cast(CurveFit, state.fit)
    if not design.of_parameters:
        raise InputError(
            "anova tests the terms in the formulas of a curve's parameters, and this curve has "
            "none. To test one curve against another, use compare."
        )
    curve, (predictor,), ranks = design.layout.curve, fit.predictors(), fit.test_ranks()
    residual_dof = max(fit.n - curve.n_plain - sum(ranks.values()), 1.0)
    for number, parameter in enumerate(curve.parameters):
        if (own := design.of_parameters.get(parameter.name)) is None:
            continue
        places = np.flatnonzero(curve.owners == number)[int(own.layout.intercept) :]
        placed = np.eye(len(curve.owners))[places]
        terms = (term for term in own.coding.terms if not term[0].node.is_penalised)
        plain = [term for term in terms if name_of(term) not in own.within_smooths]
        for term, (tested, absent) in zip(plain, type_two(own.coding, plain), strict=True):
            if not own.layout.intercept and np.any(tested @ parameter.constant[: tested.shape[1]]):
                raise InputError(
                    f"The formula of {parameter.name} has no intercept, so a test of "
                    f"{name_of(term)} would not be of a difference. Give it one."
                )
            test = wald(predictor, tested @ placed, absent @ placed)
            yield labelled(parameter.name, name_of(term)), test
        for smooth in own.smooths:
            for level, part in enumerate(smooth.smooths(0)):
                columns = own.smooth_columns(smooth, smooth.grid(100), level)
                if not smooth.node.is_varying_slope:
                    columns -= columns.mean(axis=0)
                name = labelled(parameter.name, part.name)
                yield name, smooth_test(predictor, columns @ placed, ranks[name], residual_dof)


def of_part(state: State, weights: Mapping[str, float], part: object) -> dict[str, float]:
    """Return weights on the terms of one parameter's formula, under their full names."""
    layout = cast(CurveLayout, state.layout)
    number = parameter_of(state, part)[0]
    if layout.curve.parameters[number].layout is None:
        raise InputError(f"{part} has no formula, so it has no terms. Leave part out.")
    return {labelled(str(part), term): weight for term, weight in weights.items()}


def planned_term(state: State, place: int, size: int) -> tuple[float, Matrix]:
    """Return a reported coefficient, and its gradient in a flat vector of this size."""
    values, gradients, _ = _reported(cast(CurveFit, state.fit), cast(CurveLayout, state.layout))
    weights = np.zeros((1, size))
    weights[0, : 1 + len(values)] = gradients[place, : 1 + len(values)]
    return float(values[place]), weights


def reported_draws(state: State, dense: Matrix) -> dict[str, Vector]:
    """Return draws of each reported coefficient, from rows of the tangent design's."""
    layout = cast(CurveLayout, state.layout)
    return layout.reported_values(dense[:, 1 : 1 + layout.curve.n_plain].T)
