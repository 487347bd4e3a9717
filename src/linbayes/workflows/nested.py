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
from linbayes.core.linalg.factor import triangularise
from linbayes.core.methods import registry
from linbayes.core.posterior.hyperparameters import reported_hyperparameters, scale_names
from linbayes.formula.design import Design
from linbayes.model.data.complete_rows import UsableRows
from linbayes.model.state import State

_MOST_COLUMNS = 1000
_NO_GAIN = 1e-6  # a likelihood-ratio statistic that is only the error of two searches


@dataclass(frozen=True)
class MaximisedLikelihood:
    value: float = math.nan
    n_parameters: float = math.nan


def likelihood_of(state: State, rows: UsableRows) -> MaximisedLikelihood:
    """A restricted one changes with the plain terms, so `reml` is refitted by the whole one."""
    fit = state.fit
    if not fit.classical or state.method.sandwiched or getattr(state.method, "penalised", False):
        return MaximisedLikelihood()
    if state.method.entry.restricted and not state.precisions:
        method = registry.make_method("tobit", state.design.further)
        fit = method.run(rows.source(state.design, method.response_family))
    each = fit.statistics(fit.laid_out(state.design.layout))
    value, aic = (
        sum(stats.get(name, math.nan) for stats in each) for name in ("log_likelihood", "aic")
    )
    return MaximisedLikelihood(value, np.rint(aic / 2 + value))


def _factor(wide: Design, narrow: Design, origin: Matrix, chunk: Chunk) -> Matrix:
    return triangularise(_columns(wide, narrow, chunk) - origin)


def _columns(wide: Design, narrow: Design, chunk: Chunk) -> Matrix:
    """The plain columns of each, and then what the narrow one's offset has beyond the other's."""
    blocks = [design.encode(chunk) for design in (wide, narrow)]
    each = [
        part
        for design, block in zip((wide, narrow), blocks, strict=True)
        for part in (
            np.full((len(chunk), 1), float(design.layout.intercept)),
            dense(block.x[:, : design.layout.n_plain]),
        )
    ]
    offsets = [block.plus_offset(np.zeros(len(chunk))) for block in blocks]
    return np.column_stack([*each, offsets[1] - offsets[0]])


def _spans(wide: Design, narrow: Design, rows: UsableRows) -> bool:
    ours, theirs = wide.layout, narrow.layout
    if not {own.name for own in theirs.smooths} <= {own.name for own in ours.smooths}:
        return False
    if ours.n_plain + theirs.n_plain > _MOST_COLUMNS:  # too many to factor, so their names must do
        return (
            set(theirs.terms) <= set(ours.terms) and wide.formula.offsets == narrow.formula.offsets
        )
    pieces = rows.parts.split(partial(Chunk.pieces, most_rows=wide.block_rows))
    origin = pieces.fold(lambda chunk: _columns(wide, narrow, chunk)[:1], lambda first, _: first)
    assert origin is not None
    origin[0, 0] = 0.0
    factor = pieces.fold(partial(_factor, wide, narrow, origin * ours.intercept), triangularise)
    assert factor is not None
    factor /= or_one(np.linalg.norm(factor, axis=0))
    own, other = np.split(factor, [ours.n_plain + 1], axis=1)
    return bool(np.abs(other - own @ np.linalg.lstsq(own, other, rcond=1e-11)[0]).max() < 1e-6)


def _holds(wide: State, narrow: State, rows: UsableRows) -> bool:
    ours, theirs = wide.design, narrow.design
    alike = (
        wide.name in (narrow.name, *narrow.method.entry.special_case_of)
        and (ours.formula.responses, ours.strata) == (theirs.formula.responses, theirs.strata)
        and ("hurdle" in ours.further) == ("hurdle" in theirs.further)
        and theirs.further.keys() <= ours.further.keys()
        and set(scale_names(theirs.layout)) <= set(scale_names(ours.layout))
    )
    further = ((ours.of_further[name], own) for name, own in theirs.of_further.items())
    return alike and _spans(ours, theirs, rows) and all(_spans(*pair, rows) for pair in further)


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
    return len(_variances(wide) - _variances(narrow))


def _tail(statistic: float, df: float, n_at_limit: int) -> float:
    """Return the p-value under Self and Liang's mixture of chi-squares.

    Under the smaller model, each parameter that it sets to its limit is estimated at that limit
    half of the time, and then takes no degree of freedom.
    """
    if statistic < _NO_GAIN:
        return 1.0
    count = min(n_at_limit, int(df))
    held = np.arange(count + 1)
    tails = np.where(held < df, chdtrc(np.maximum(df - held, 1), statistic), 0.0)
    return float(comb(count, held) @ tails / 2**count)


def p_values(
    states: Sequence[State], each: Sequence[MaximisedLikelihood], rows: UsableRows
) -> Vector:
    """Each against the nearest before it that holds it, or that it holds."""
    found = np.full(len(states), np.nan)
    for at in range(len(states)):
        for before in reversed(range(at)):
            narrow, wide = sorted([at, before], key=lambda own: each[own].n_parameters)
            df = each[wide].n_parameters - each[narrow].n_parameters
            if df > 0 and _holds(states[wide], states[narrow], rows):
                statistic = 2 * (each[wide].value - each[narrow].value)
                found[at] = _tail(statistic, df, _n_at_limit(states[wide], states[narrow]))
                break
    return found
