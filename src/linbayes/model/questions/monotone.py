"""What questions know of the smooths that have a shape."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from linbayes.core.fits.fit import linear
from linbayes.core.posterior.monotone import MonotoneMixture
from linbayes.formula.expressions import Node
from linbayes.model.fitting.shapes import monotone_smooths
from linbayes.model.state import State


def keeps_direction(state: State, column: str, *, at_every_value: bool) -> bool:
    """Say whether moving a column moves every row's mean one way, in every draw.

    It does between any two values if a monotone smooth is of that column alone. To do so
    `at_every_value`, the smooth's argument must not turn either.
    """
    # An incidence depends on every cause's curve, and may go either way.
    for term in () if state.causes else monotone_smooths(state.design):
        argument = term.argument()
        if set(argument.columns()) == {column} and (not at_every_value or _never_turns(argument)):
            return isinstance(linear(state.fit).posterior, MonotoneMixture)
    return False


def _never_turns(node: Node) -> bool:
    """Say whether an expression is plainly monotone: a column, or its log or root."""
    node = node.bare
    is_of_column = len(node.columns()) == 1 and any(part.bare.is_column for part in node.children)
    return node.is_column or (node.changes_scale and is_of_column)


def is_flat(state: State, column: str) -> bool:
    """Say whether a column is in monotone smooths alone, whose curves are all flat throughout."""
    design, posterior = state.design, linear(state.fit).responses[0].posterior
    smooths = [term for term in design.smooths if column in term.node.columns()]
    shaped = [term for term in monotone_smooths(design) if term in smooths]
    if len(shaped) < len(smooths) or not isinstance(posterior, MonotoneMixture):
        return False
    (predictor,) = linear(state.fit).predictors()
    ends = [
        design.smooth_columns(term, term.grid(2), level)
        for term in shaped
        for level in range(term.by.width if term.by else 1)
    ]
    rises = predictor.padded(np.pad([high - low for low, high in ends], ((0, 0), (1, 0))))
    rounding = posterior.resolution(predictor.split(rises)[0])
    return bool((np.abs(rises @ predictor.mean) <= rounding).all())


def before_projection(state: State) -> State:
    """Return the model with the Gaussian posterior that its monotone curves were drawn from."""
    fit = linear(state.fit)
    response, *_ = fit.responses
    if not isinstance(posterior := response.posterior, MonotoneMixture):
        return state
    free = posterior.nodes.free
    centred = response.centred + (free.mean - posterior.mean).plain(len(response.centred))[0]
    raw = fit.stacking.whole(state.layout).raw(centred, fit.centre)
    response = replace(response, centred=centred, coefficients=raw, posterior=free)
    return replace(state, fit=replace(fit, responses=(response,)))
