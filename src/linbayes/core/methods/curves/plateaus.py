"""Telling the user when the rows never reach a named curve's plateau."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import cast

import numpy as np

from linbayes.common.arrays import Indices
from linbayes.common.notices import Notice
from linbayes.core.families.curves.named import Level, NamedCurve
from linbayes.core.families.curves.tangent import Curve, CurveBlock, CurvePoint
from linbayes.core.fits.curves import CurveFit
from linbayes.core.methods.curves.rows import CurveRows, cells_of
from linbayes.core.summaries.blocks import Block

# Shares of the way to a plateau. Past the first at the estimate, the rows have reached it. They
# have not, if there is one chance in ten that they stop short of the second.
_REACHED, _SHORT, _CHANCE = 0.93, 0.75, 0.1
_VAGUE = (
    1.3  # the ratio of that share's two deciles, below which precise rows fix the plateau anyway
)
_DRAWS = 200

_Nearest = dict[tuple[str, bytes], tuple[float, CurveBlock | None]]
"""By plateau and by the cell of its categories: how near the nearest row comes, and that row."""


def _nearest(
    curve: Curve, point: CurvePoint, plateaus: dict[str, tuple[Level, Indices]], block: Block
) -> _Nearest:
    rows = cast(CurveBlock, block)
    with np.errstate(all="ignore"):
        s = cast(NamedCurve, curve.function).progress(rows.theta(point), list(rows.inputs.T))[0]
    nearest: _Nearest = {}
    for name, (level, indicators) in plateaus.items():
        keys, places = cells_of(rows.own_x[:, indicators])
        shares = level.at_start + level.rise * s
        for place, key in enumerate(keys):
            at = int(np.where(places == place, shares, -1.0).argmax())
            row = rows.piece(slice(at, at + 1)) if shares[at] < _REACHED else None
            nearest[name, key] = float(shares[at]), row
    return nearest


def _nearer(left: _Nearest, right: _Nearest) -> _Nearest:
    return left | {
        key: new for key, new in right.items() if key not in left or new[0] > left[key][0]
    }


def unreached_plateaus(rows: CurveRows, fit: CurveFit, point: CurvePoint) -> list[Notice]:
    """Warn of each plateau that the rows, or those of some category, may stop well short of."""
    curve = rows.curve
    function = cast(NamedCurve, curve.function)
    is_indicator = rows.ranges.is_indicator * rows.ranges.sds[1 : 1 + len(curve.owners)] > 0
    plateaus = {
        name: (level, np.flatnonzero(is_indicator & (curve.owners == function.names.index(name))))
        for name, level in function.levels.items()
        if level.is_plateau and name not in function.fixed
    }
    if not plateaus or fit.no_intervals:
        return []
    nearest = rows.source.fold(partial(_nearest, curve, point, plateaus), _nearer)
    short: dict[str, list[float]] = {}
    for (name, _), (_, row) in nearest.items():
        if row is not None:
            short.setdefault(name, []).extend(_if_short(fit, row.tangent(point, curve), name))
    return [
        _notice(function, name, min(shares), sum(key[0] == name for key in nearest) > 1)
        for name, shares in short.items()
        if shares
    ]


def _if_short(fit: CurveFit, row: CurveBlock, name: str) -> Iterator[float]:
    """Yield a row's median share of the way to a plateau, if it may well be far short."""
    function = cast(NamedCurve, row.curve.function)
    (predictor,) = fit.predictors()
    offsets = predictor.draws(_DRAWS, np.random.default_rng(0))[0]
    with np.errstate(all="ignore"):
        s = function.progress(predictor.theta_at(row, offsets), list(row.inputs.T))[0]
    shares = function.levels[name].at_start + function.levels[name].rise * s
    low, median, high = np.quantile(shares, [_CHANCE, 0.5, 1 - _CHANCE])
    if low < _SHORT and high > _VAGUE * low:
        yield float(median)


def _notice(function: NamedCurve, name: str, share: float, is_by_category: bool) -> Notice:
    position = next(iter(function.shapes))
    whose = "of some category " if is_by_category else ""
    uncertain = name if position in function.fixed else f"{name}, and {position} with it,"
    return Notice(
        "data",
        f"The rows {whose}never reach the plateau at {name}: the curve gets about {share:.0%} of "
        f"the way there. So {uncertain} can only be guessed from the curve's shape, and the "
        f"intervals are wide. Measure further along the curve, or fix {name} if it is known, as in "
        f"{function.name}(x, {name}=...).",
    )
