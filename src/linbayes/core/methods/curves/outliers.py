"""How a curve with Student noise starts, so that no outlier decides its start or its prior.

A pilot fit under Cauchy noise finds the outliers. The usual start, prior and search then see each
of those at its fitted value, and the last search follows the Student likelihood of the true rows.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import numpy as np

from linbayes.common.arrays import Vector
from linbayes.core.families.curves.named import NamedCurve
from linbayes.core.families.curves.tangent import Curve, CurveBlock, CurvePoint
from linbayes.core.families.student import StudentT
from linbayes.core.methods.curves.origins import first_time
from linbayes.core.methods.curves.priors import CurvePrior
from linbayes.core.methods.curves.rows import CurveRows, Working
from linbayes.core.methods.curves.search import Penalty, Search
from linbayes.core.methods.curves.starts import SelfStart, written_start
from linbayes.core.summaries.blocks import Block

_PILOT_DF = 1.0  # Cauchy's tails, under which no single row is worth bending the curve for
_FAR = 6.0  # scales of the noise, past which a row is an outlier
_CLIP = 1.5  # sds, within which Huber's proposal 2 keeps the responses
_SETTLED = 0.03  # the change in the log of a scale, at which its iteration stops
_MOST_PASSES, _MOST_ROUNDS = 200, 20
_PILOT, _FINAL = 1e-2, 1e-6  # the tolerances of the searches


@dataclass(frozen=True, kw_only=True)
class _Reweighted(Working):
    """A Student likelihood at a fixed scale, as least squares with less weight on far rows.

    Its terms are multiplied by the squared scale, which is then the dispersion that they show.
    """

    family: StudentT
    precisions: bool

    def terms(self, rows: Block, eta: Vector) -> tuple[Vector, Vector, Vector]:
        family, counts = self.family, rows.weight
        if self.precisions and rows.weight is not None:
            family, counts = family.with_precisions(rows.weight), None
        y, factor = rows.y.reshape(len(rows)), self.family.dispersion
        factor = factor if counts is None else factor * counts
        gradient, weight = family.irls(y, eta)
        return factor * family.loss(y, eta), -factor * gradient, factor * weight


def _under(rows: CurveRows, df: float, variance: float) -> CurveRows:
    working = _Reweighted(family=StudentT(df=df).at(variance), precisions=rows.method.precisions)
    return replace(rows, own_working=working, own_ranges=rows.ranges)


def _mean(curve: Curve, point: CurvePoint, block: Block) -> Vector:
    rows = cast(CurveBlock, block)
    return curve.function.eta(rows.theta(point), list(rows.inputs.T))


def _squares(
    working: Working, curve: Curve, point: CurvePoint, block: Block
) -> tuple[float, float, float]:
    """Sum the weighted squared residuals, those that rounding may leave, and the loss."""
    mean = _mean(curve, point, block)
    with np.errstate(all="ignore"):
        loss, score, weight = working.terms(block, mean)
        residuals = block.y.reshape(len(block)) - mean
        return float(score @ residuals), 1e-24 * float(weight @ mean**2), float(loss.sum())


def _scale(
    rows: CurveRows, point: CurvePoint, df: float, n: float, variance: float
) -> tuple[float, float]:
    """Return the squared scale of n Student residuals, by EM from a guess, and their deviance."""
    for _ in range(_MOST_PASSES):
        work = partial(_squares, _under(rows, df, variance).working, rows.curve, point)
        squares, rounding, loss = rows.source.total(work)
        deviance = 2 * loss / variance + n * math.log(variance)
        if not math.isfinite(squares + deviance):
            return variance, math.inf
        before, variance = variance, max(squares / n, rounding / n, 1e-200)
        if abs(math.log(variance / before)) < _SETTLED:
            break
    return variance, deviance


def _pilot(
    rows: CurveRows, point: CurvePoint, penalty: Penalty | None
) -> tuple[float, float, CurvePoint]:
    """Seek the scale and the curve in turn. Return the deviance, the squared scale and the point.

    The coefficients are not counted among the rows, so the scale can't collapse on a few of them.
    """
    n = rows.n - rows.curve.n_plain
    variance, deviance = _scale(rows, point, _PILOT_DF, n, rows.response_sd**2)
    for _ in range(_MOST_ROUNDS):
        result = Search(_under(rows, _PILOT_DF, variance), penalty, _PILOT).best([point])
        if result is None:
            break
        point, before = result.last.point, variance
        variance, deviance = _scale(rows, point, _PILOT_DF, n, variance)
        if abs(math.log(variance / before)) < 2 * _SETTLED or not result.has_converged:
            break
    return deviance, variance, point


def _clipped(low: float, high: float, block: Block) -> Block:
    return replace(block, y=np.clip(block.y, low, high))


def _winsorised(rows: CurveRows) -> CurveRows:
    """Return the rows with their responses clipped, until those lie near their own mean."""
    last = rows
    for _ in range(_MOST_PASSES):
        mean, sd = float(last.ranges.means[0]), last.response_sd
        clip = partial(_clipped, mean - _CLIP * sd, mean + _CLIP * sd)
        clipped = replace(rows, source=rows.source.map(clip))
        if not 0 < clipped.ranges.sds[0] < sd * (1 - _SETTLED):
            break
        last = clipped
    return last


def _pilot_starts(
    rows: CurveRows, start: Mapping[str, float]
) -> list[tuple[CurvePoint, Penalty | None]]:
    """Return starts from the rows as they are, and from the rows with their extremes clipped."""
    versions = rows, _winsorised(rows)
    if not isinstance(rows.curve.function, NamedCurve):
        first = written_start(rows, start)
        results = (Search(each, None, _PILOT).best([first]) for each in versions)
        return [(point, None) for point in (first, *(r.last.point for r in results if r))]
    self_starts = [SelfStart.of(each) for each in versions]
    centres, sds = self_starts[0].each("centre"), self_starts[0].each("sd")
    starts: list[tuple[CurvePoint, Penalty | None]] = []
    for point in (point for self_start in self_starts for point in self_start.points(start)):
        point = replace(point, units=self_starts[0].each("unit"))
        prior = CurvePrior.of(rows, point, centres, sds, None)
        prior = prior.without_initial(rows.curve) if first_time(rows) else prior
        starts.append((point, prior.penalty))
    return starts


def _mended(curve: Curve, point: CurvePoint, limit: float, precisions: bool, block: Block) -> Block:
    mean, y = _mean(curve, point, block), block.y.reshape(len(block))
    gaps = np.abs(y - mean)
    if precisions and block.weight is not None:
        gaps *= np.sqrt(block.weight)
    return replace(block, y=np.where(gaps > limit, mean, y).reshape(block.y.shape))


def _df(rows: CurveRows) -> float:
    return cast(StudentT, rows.method.response_family).df


def without_outliers(rows: CurveRows, start: Mapping[str, float]) -> CurveRows:
    """Return the rows with each outlier at the value that a pilot fit gives it."""
    pilots = (_pilot(rows, *pair) for pair in _pilot_starts(rows, start))
    deviance, variance, point = min(pilots, key=lambda pilot: pilot[0])
    if deviance == math.inf:
        return rows
    limit = _FAR * math.sqrt(_scale(rows, point, _df(rows), rows.n, variance)[0])
    mend = partial(_mended, rows.curve, point, limit, rows.method.precisions)
    mended = replace(rows, source=rows.source.map(mend).kept())
    return mended if mended.ranges.sds[0] else rows


def student_mode(
    rows: CurveRows, mended: CurveRows, point: CurvePoint, prior: CurvePrior
) -> tuple[CurveRows, CurvePoint]:
    """Return the true rows under their Student likelihood, and its mode near the mended rows'."""
    variance = _scale(rows, point, _df(rows), rows.n, mended.response_sd**2)[0]
    rows = _under(replace(rows, own_ranges=mended.ranges), _df(rows), variance)
    result = Search(rows, prior.penalty, _FINAL).best([point])
    return rows, result.last.point if result and result.has_converged else point
