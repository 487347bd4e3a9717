"""The ways in which a curve's search fails, each said by name and with its remedy."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from linbayes.common.arrays import Array, Indices, Matrix, Vector, row_squares
from linbayes.core.families.curves.named import NamedCurve
from linbayes.core.families.curves.tangent import Curve, CurveBlock, CurvePoint
from linbayes.core.methods.curves.origins import count_from, first_time
from linbayes.core.methods.curves.rows import CurveRows, cells_of
from linbayes.core.methods.curves.search import Result, Search, Trial
from linbayes.core.summaries.blocks import Block
from linbayes.errors import InputError, listing

# A level is at its bound if, on the link's scale, it is this far out and has so great an error.
_OUT, _UNTOLD = 7.0, 30.0
_NUMB = 1e-3  # standard deviations of the noise, by which a doubled parameter moves the curve
_CLEAR = 16.0  # a squared t, which level rows give once in some thousand times
_FOLLOWS = 0.05  # the least share of a clear trend that a fit must have
_WORSE = 1.5  # times the squares about the mean, from which a fit is far worse than none


def _call(function: NamedCurve, more: Mapping[str, float | str] | None = None) -> str:
    """Write a named curve with its fixed parameters, and with some more."""
    values = {**function.fixed, **(more or {})}
    fixed = (f"{k}={v}" if isinstance(v, str) else f"{k}={v:g}" for k, v in values.items())
    return f"{function.name}({', '.join(['x', *fixed])})"


def require_sound(result: Result) -> None:
    """Refuse a search that found no unique and finite best, and name the parameters."""
    first, last, rows = result.first, result.last, result.last.search.rows
    is_named = isinstance(rows.curve.function, NamedCurve)
    if is_named and not rows.method.bayesian:
        require_inside(rows, last.point)
    if result.is_sound and (is_named or not _drifts(last)):
        return
    if (first.confounded & last.confounded).any():
        raise _confounded(rows, last)
    matrix, constant = rows.curve.to_raw(last.point)
    before, after = (matrix @ t.point.coefficients[: len(matrix)] + constant for t in (first, last))
    names = rows.layout.names[: len(matrix)]
    effects = np.maximum(np.abs(before) * first.lengths, np.abs(after) * last.lengths)
    is_numb = (before != 0) & (effects < _NUMB * math.sqrt(last.dispersion))
    if not is_named and is_numb.any():
        starts = [f"{names[at]} = {before[at]:.3g}" for at in np.flatnonzero(is_numb)]
        raise InputError(
            f"The search is stuck: near its start, the curve hardly changes with "
            f"{listing(starts)}. Give a start at which the curve bends within the rows."
        )
    travel = np.abs(after - before) * first.lengths
    if is_named:
        travel = np.abs(after - before) / last.point.units[rows.curve.owners[: len(matrix)]]
    if result.is_sound:
        travel = np.abs(last.newton_step()) * first.lengths
    raise _at_bound(rows, np.flatnonzero(travel >= 0.2 * travel.max()), after)


def _drifts(last: Trial) -> bool:
    """Say whether a search has stopped only because a mean nears an end of its range.

    The loss is then too flat to fall, but each further step still shrinks some derivative.
    """
    if last.search.rows.link == "identity" or last.search.rows.layout.has_scales:
        return False
    there = last.search.trial(last.moved(last.newton_step()))
    return bool((there.lengths < 0.8 * last.lengths).any())


def _confounded(rows: CurveRows, last: Trial) -> InputError:
    names = np.array(rows.layout.names[: rows.curve.n_plain])[last.confounded].tolist()
    if time := first_time(rows):
        remedy = f" {count_from(time)}"
    else:
        remedy = " Two like terms need different starts."
    if len(names) == 1:
        return InputError(
            f"The curve doesn't change with {names[0]} in these rows, so it can't be estimated. "
            "Drop it, or give it a start at which it has some effect."
        )
    return InputError(
        f"{listing(names)} can't be told apart: a change in one can be undone by the others, in "
        f"every row. Drop or fix one of them, or add rows at other values of the curve's columns."
        + remedy
    )


def _at_bound(rows: CurveRows, chosen: Indices, raw: Vector) -> InputError:
    """Return the error for a search in which these coefficients ran off."""
    curve, function, ends = rows.curve, rows.curve.function, []
    for at in chosen:
        parameter, scale = curve.parameters[curve.owners[at]], function.scales[curve.owners[at]]
        with np.errstate(over="ignore"):
            end = f"{rows.layout.names[at]} = {curve.reported_scales[at].inverse(raw[at]):.3g}"
        is_on_scale = parameter.layout is not None and not scale.linear
        ends.append(f"{end} on the {scale.scale} scale" if is_on_scale else end)
    parameters = [curve.parameters[curve.owners[at]] for at in chosen]
    if not isinstance(function, NamedCurve):
        last = "state a prior for it" if rows.method.bayesian else "add rows where it matters"
        remedy = f"Try another start, drop a parameter that the rows don't show, or {last}."
    elif rows.method.bayesian:
        remedy = "Try another start, or state a prior."
    elif varying := [parameter.name for parameter in parameters if parameter.layout]:
        remedy = (
            f"A category whose rows show no change, or no plateau, has no {varying[0]} of its own. "
            "Leave its rows out, or use a Bayesian model."
        )
    else:
        remedy = (
            "Fix a parameter that the rows don't show, as in "
            f"{_call(function, {parameters[0].name: '...'})}, add rows where the curve is unseen, "
            "or use a Bayesian model."
        )
    if (time := first_time(rows)) and 0 in curve.owners[chosen]:
        remedy += f" If it is initial that they don't show: {count_from(time)}"
    return InputError(
        f"The search ended at a bound, with {listing(ends)}: the fit keeps improving on the way "
        f"there, so these rows have no best curve. {remedy}"
    )


def _n_at_ends(
    curve: Curve, point: CurvePoint, middle: float, root: Matrix, block: Block
) -> tuple[Matrix]:
    """Count, for each parameter, the rows in which it has run off downwards and upwards."""
    rows, size = cast(CurveBlock, block), curve.n_plain
    x = (rows.own_x - point.shift)[:, :size]
    sds = [np.sqrt(row_squares(x[:, own] @ root[own])) for own in curve.selector[:, :size] > 0]
    gaps = np.where(np.array(sds) < _UNTOLD, 0.0, rows.theta(point) - middle)
    return (np.column_stack([(gaps < -_OUT).sum(axis=1), (gaps > _OUT).sum(axis=1)]),)


def require_inside(rows: CurveRows, point: CurvePoint) -> None:
    """Refuse a classical fit that puts a level at 0, or a share at 1. It has no errors there."""
    function = rows.curve.function
    if rows.link == "identity" or not isinstance(function, NamedCurve):
        return
    is_share = rows.link == "logit"
    middle = 0.0 if is_share else math.log(rows.ranges.means[0])
    with np.errstate(all="ignore"):
        root = Search(rows).trial(point).root
        (counts,) = rows.source.total(partial(_n_at_ends, rows.curve, point, middle, root))
    ends = {
        name: end
        for name, scale, by_end in zip(function.names, function.scales, counts, strict=True)
        for end in range(1 + is_share)
        if name in function.levels and not scale.linear and by_end[end]
    }
    if not ends:
        return
    varying = [p.name for p in rows.curve.parameters if p.layout and p.name in ends]
    remedy = f"Fix {'that' if len(ends) == 1 else 'those'}, as in {_call(function, ends)}"
    remedy += f" with no formula for {listing(varying)}" if varying else ""
    if len(function.levels) == 1 and 0 in ends.values():
        remedy = "Leave out the categories whose responses are all 0"
    time = first_time(rows) if "initial" in ends else 0.0
    raise InputError(
        f"The search ended at a bound, with {listing(f'{k} = {v}' for k, v in ends.items())}"
        f"{' in some rows' if varying else ''}, where a classical fit has no standard errors. "
        f"{remedy}, or use a Bayesian model."
        + (f" If the curve begins after 0: {count_from(time)}" if time else "")
    )


_Products = dict[bytes, Matrix]


def _products(
    curve: Curve, point: CurvePoint, indicators: Indices, centre: float, block: Block
) -> _Products:
    """Sum, by cell, the weighted products of 1, the input, the response and the fitted mean."""
    rows, function = cast(CurveBlock, block), cast(NamedCurve, curve.function)
    x, (low, least, _) = rows.inputs[:, 0], point.input_ranges[0]
    x = np.log1p(10 * x / least) if function.of_doses else x - low
    mean = function.link.inverse(function.eta(rows.theta(point), [rows.inputs[:, 0]]))
    y = rows.y.reshape(len(rows))
    columns = np.array([np.ones(len(x)), x, y - centre, mean - centre])
    keys, places = cells_of(rows.own_x[:, indicators])
    sums = np.zeros((len(keys), 4, 4))
    for j, left in enumerate(rows.weighted(columns)):
        for k, right in enumerate(columns):
            sums[:, j, k] = np.bincount(places, left * right, len(keys))
    return dict(zip(keys, sums, strict=True))


def _added(left: _Products, right: _Products) -> _Products:
    return left | {key: sums + left.get(key, 0.0) for key, sums in right.items()}


def require_agreement(rows: CurveRows, point: CurvePoint) -> None:
    """Refuse rows that clearly go a way that a named curve can't, or lie beyond its reach."""
    curve, function, ranges = rows.curve, rows.curve.function, rows.ranges
    if not isinstance(function, NamedCurve) or (len(function.levels) > 1 and not function.fixed):
        return  # it can follow any trend
    work = partial(_products, curve, point, rows.indicators, float(ranges.means[0]))
    sums: Array = np.array(list(rows.source.fold(work, _added).values()))
    about = sums - sums[:, :, :1] * sums[:, :1] / sums[:, :1, :1]
    spread = np.where(about[:, 1, 1] > 1e-12 * sums[:, 1, 1], about[:, 1, 1], np.inf)
    explained, dof = about[:, 1, 2] ** 2 / spread, rows.n - 2 * len(sums)
    if dof < 2:
        return
    noise = max((about[:, 2, 2] - explained).sum(), 1e-20 * ranges.squares[0]) / dof
    clear = noise * (_CLEAR + 2 * math.log(len(sums))) * (1 + 4 / dof)
    trend, fitted = about[:, 1, 2], about[:, 1, 3]
    is_missed = (explained > clear) & (fitted * np.sign(trend) < _FOLLOWS * np.abs(trend))
    response, total = rows.layout.response, sums.sum(axis=0)
    misfit = total[2, 2] - 2 * total[2, 3] + total[3, 3]
    is_beyond = misfit > max(_WORSE * total[2, 2], total[2, 2] + clear)
    has_fixed_levels_only = function.fixed and function.fixed.keys() <= function.levels.keys()
    if is_missed.any() and not (is_beyond and has_fixed_levels_only):
        falls = trend[np.argmax(explained * is_missed)] < 0
        raise InputError(
            f"{response} {'falls' if falls else 'rises'} as x grows"
            f"{' in some category' if len(sums) > 1 else ''}, but in these rows {_call(function)} "
            f"can only {'rise' if falls else 'fall'} or stay level. {_freeing(function, True)}"
        )
    if is_beyond:
        raise InputError(
            f"{response} runs from {ranges.lows[-1]:.3g} to {ranges.highs[-1]:.3g}, where "
            f"{_call(function)} can't follow it: a level line would fit far better. "
            f"{_freeing(function, False)}"
        )


def _freeing(function: NamedCurve, is_of_direction: bool) -> str:
    """Say how to let a named curve follow its rows."""
    for name in function.fixed.keys() & {"slope", "rate"} if is_of_direction else ():
        turned = replace(function, fixed={**function.fixed, name: -function.fixed[name]})
        return f"A curve falls if its {name} is negative. Reverse that sign, as in {_call(turned)}."
    if function.fixed:
        return f"Check the value and the units of {listing(function.fixed)}, or let that be fitted."
    other = "emax(x)" if function.of_doses else "hill(x) or decay(x)"
    return f"It has one end at 0. For a curve with two levels of its own, use {other}."
