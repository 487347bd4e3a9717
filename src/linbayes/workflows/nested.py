"""Likelihood-ratio tests of classical formulas, where one is a special case of another."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.special import chdtrc, comb

from linbayes.common.arrays import Matrix, Vector, dense, or_one
from linbayes.common.columns import Chunk
from linbayes.core.families.curves.named import NamedCurve
from linbayes.core.linalg.factor import triangularise
from linbayes.core.methods import registry
from linbayes.core.methods.reml import RestrictedLikelihood
from linbayes.core.posterior.hyperparameters import reported_hyperparameters, scale_names
from linbayes.formula.curves.design import CurveDesign
from linbayes.formula.design import Design
from linbayes.model.data.complete_rows import UsableRows
from linbayes.model.state import State

_MOST_COLUMNS = 1000
_NO_GAIN = 1e-6  # a likelihood-ratio statistic that is only the error of two searches


@dataclass(frozen=True)
class MaximisedLikelihood:
    """A fit's maximum log likelihood and its number of parameters. Both are NaN if it has none."""

    value: float = math.nan
    n_parameters: float = math.nan


def likelihood_of(state: State, rows: UsableRows) -> MaximisedLikelihood:
    """Return the maximum log likelihood of a classical fit, summed over its responses.

    A restricted likelihood changes with the fixed effects, so a REML fit is first refitted by
    maximum likelihood. The number of parameters is k in AIC = 2k - 2 log L.
    """
    fit = state.fit
    if not fit.classical or state.method.sandwiched or getattr(state.method, "penalised", False):
        return MaximisedLikelihood()
    if state.layout.visits and isinstance(state.method, RestrictedLikelihood):
        source = rows.source(state.design, state.method.response_family)
        return MaximisedLikelihood(*state.method.unrestricted(source))
    if state.method.entry.restricted and not state.precisions:
        method = registry.make_method("tobit", state.design.further)
        fit = method.run(rows.source(state.design, method.response_family))
    by_response = fit.statistics(fit.laid_out(state.design.layout))
    value = sum(stats.get("log_likelihood", math.nan) for stats in by_response)
    aic = sum(stats.get("aic", math.nan) for stats in by_response)
    return MaximisedLikelihood(value, np.rint(aic / 2 + value))


def _factor(wide: Design, narrow: Design, origin: Matrix, chunk: Chunk) -> Matrix:
    """Return the triangular factor (R of QR) of both designs' columns, less an origin."""
    return triangularise(_columns(wide, narrow, chunk) - origin)


def _columns(wide: Design, narrow: Design, chunk: Chunk) -> Matrix:
    """Return each design's intercept and plain columns, and last the gap between their offsets."""
    blocks = [design.encode(chunk) for design in (wide, narrow)]
    columns: list[Matrix] = []
    for design, block in zip((wide, narrow), blocks, strict=True):
        columns.append(np.full((len(chunk), 1), float(design.layout.intercept)))
        columns.append(dense(block.x[:, : design.layout.n_plain]))
    offsets = [block.plus_offset(np.zeros(len(chunk))) for block in blocks]
    return np.column_stack([*columns, offsets[1] - offsets[0]])


def _spans(wide: Design, narrow: Design, rows: UsableRows) -> bool:
    """Say whether the wide design has the narrow one's smooths, and spans its other columns."""
    wide_smooths = {smooth.name for smooth in wide.layout.smooths}
    if any(smooth.name not in wide_smooths for smooth in narrow.layout.smooths):
        return False
    if wide.layout.n_plain + narrow.layout.n_plain > _MOST_COLUMNS:
        # They are too many to factor, so their names must do.
        has_terms = set(narrow.layout.terms) <= set(wide.layout.terms)
        return has_terms and wide.formula.offsets == narrow.formula.offsets
    pieces = rows.parts.split(partial(Chunk.pieces, most_rows=wide.block_rows))
    origin = pieces.fold(lambda chunk: _columns(wide, narrow, chunk)[:1], lambda first, _: first)
    assert origin is not None
    origin[0, 0] = 0.0
    # With an intercept, taking the first row from the others keeps the span and saves digits.
    origin = origin * wide.layout.intercept
    factor = pieces.fold(partial(_factor, wide, narrow, origin), triangularise)
    assert factor is not None
    factor /= or_one(np.linalg.norm(factor, axis=0))
    of_wide, of_narrow = np.split(factor, [wide.layout.n_plain + 1], axis=1)
    residuals = of_narrow - of_wide @ np.linalg.lstsq(of_wide, of_narrow, rcond=1e-11)[0]
    return bool(np.abs(residuals).max() < 1e-6)


def _holds_curve(wide: Design, narrow: Design, rows: UsableRows) -> bool:
    """Say whether two designs have one curve, with parameters at least as free in the first."""
    if not (isinstance(wide, CurveDesign) and isinstance(narrow, CurveDesign)):
        return False
    outer, inner = wide.formula, narrow.formula
    if isinstance(outer.function, NamedCurve) and isinstance(inner.function, NamedCurve):
        is_same = (outer.function.name, outer.node.children) == (
            inner.function.name,
            inner.node.children,
        )
        is_same &= outer.function.fixed.items() <= inner.function.fixed.items()
    else:
        is_same = outer.written == inner.written
    return is_same and all(
        name in wide.of_parameters and _spans(wide.of_parameters[name], design, rows)
        for name, design in narrow.of_parameters.items()
        if design.layout.n_slopes
    )


def _holds(wide: State, narrow: State, rows: UsableRows) -> bool:
    """Say whether the narrow model is nested in the wide one, in family and in every formula."""
    outer, inner = wide.design, narrow.design
    alike = (
        wide.name in (narrow.name, *narrow.method.entry.special_case_of)
        and (outer.formula.responses, outer.strata) == (inner.formula.responses, inner.strata)
        and ("hurdle" in outer.further) == ("hurdle" in inner.further)
        and inner.formula.visits in (None, outer.formula.visits)
        and inner.further.keys() <= outer.further.keys()
        and set(scale_names(inner.layout)) <= set(scale_names(outer.layout))
    )
    further = ((outer.of_further[name], design) for name, design in inner.of_further.items())
    is_curve = isinstance(outer, CurveDesign) or isinstance(inner, CurveDesign)
    spans = _holds_curve if is_curve else _spans
    return alike and spans(outer, inner, rows) and all(_spans(*pair, rows) for pair in further)


def _variances(state: State) -> set[object]:
    """Name the parameters that can't be negative: variances, and a rate of extra zeros."""
    layout = state.fit.laid_out(state.layout)
    sds = (named for named in reported_hyperparameters(layout) if named.is_sd)
    names: set[object] = {(named.group, named.term) for named in sds}
    names |= {scale for smooth in layout.smooths for scale in smooth.scales}
    if state.method.entry.dispersion_can_vanish:
        names.add("dispersion")
    return names | ({"zeros"} & state.design.further.keys())


def _n_at_limit(wide: State, narrow: State) -> int:
    """Count the parameters that the narrow model sets to the boundary of their range."""
    return len(_variances(wide) - _variances(narrow))


def _tail(statistic: float, df: float, n_at_limit: int) -> float:
    """Return the p-value under Self and Liang's mixture of chi-squares.

    Under the smaller model, each parameter that it sets to its limit is estimated at that limit
    half of the time, and then takes no degree of freedom.
    """
    if statistic < _NO_GAIN:
        return 1.0
    count = min(n_at_limit, int(df))
    n_fixed = np.arange(count + 1)
    tails = np.where(n_fixed < df, chdtrc(np.maximum(df - n_fixed, 1), statistic), 0.0)
    return float(comb(count, n_fixed) @ tails / 2**count)


def p_values(
    states: Sequence[State], likelihoods: Sequence[MaximisedLikelihood], rows: UsableRows
) -> Vector:
    """Test each model against the nearest before it that it is nested in, or that is nested in it.

    The statistic is twice the gain in log likelihood. A model that has no such partner gets NaN.
    """
    p = np.full(len(states), np.nan)
    for at in range(len(states)):
        for before in reversed(range(at)):
            narrow, wide = sorted([at, before], key=lambda place: likelihoods[place].n_parameters)
            df = likelihoods[wide].n_parameters - likelihoods[narrow].n_parameters
            if df > 0 and _holds(states[wide], states[narrow], rows):
                statistic = 2 * (likelihoods[wide].value - likelihoods[narrow].value)
                p[at] = _tail(statistic, df, _n_at_limit(states[wide], states[narrow]))
                break
    return p
