"""Fitting a curve by any family's own method.

1. A named curve finds its start in the rows, and a written one has the user's.
2. A safe search finds the plain coefficients. A Bayesian one has their prior. Under Student noise,
   these two steps see the rows without their outliers.
3. With groups or smooths, quick Gaussian fits on the tangent design find those too.
4. The method fits the tangent design, and again from its own estimate until that stays put.
5. A small posterior that the curve bends is replaced by an importance sample.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from linbayes.common.arrays import Vector, or_one, row_squares
from linbayes.core.families.curves.named import NamedCurve
from linbayes.core.families.curves.tangent import Curve, CurveBlock, CurvePoint
from linbayes.core.families.gaussian import Gaussian
from linbayes.core.families.student import StudentT
from linbayes.core.fits.curves import CurveFit
from linbayes.core.fits.fit import linear
from linbayes.core.methods.curves.origins import (
    carried_back,
    count_from,
    first_time,
    from_first_time,
    require_known_lapse,
    require_near_origin,
    require_possible_origin,
)
from linbayes.core.methods.curves.outliers import student_mode, without_outliers
from linbayes.core.methods.curves.plateaus import with_plateau_notices
from linbayes.core.methods.curves.priors import CurvePrior, Stated
from linbayes.core.methods.curves.refusals import require_agreement, require_inside, require_sound
from linbayes.core.methods.curves.rows import CurveRows
from linbayes.core.methods.curves.search import TIGHT, Result, Search, Trial
from linbayes.core.methods.curves.settling import QuickEstimate, point_of, settled
from linbayes.core.methods.curves.starts import SelfStart, written_start
from linbayes.core.methods.method import Method
from linbayes.core.priors.default import SLOPE_SD
from linbayes.core.priors.stated import Prior
from linbayes.core.summaries.blocks import Block, Source
from linbayes.errors import InputError, counted, listing

# The squared distance, in standard errors, between a fit and its tangent's point at which it has
# settled. A posterior's own error is about as large as its tolerance.
_CLASSICAL, _WITH_SCALES, _BAYESIAN = 1e-9, 1e-4, 2.5e-3
_ROUGH = 1e-6  # of a search that only starts another
_NAMED = 1e-12  # a named curve is well conditioned, so a millionth of an error is near enough
_MOST_QUICK_ROUNDS, _MOST_ROUNDS = 100, 40
_MOST_WIDENINGS = 5
# A mode is poor if it leaves this share of the response's squares, or lies this many squared errors
# from the rows' own best. A few steps then seek a fit that is better by a χ² beyond chance.
_CLOSE, _HELD, _FEW_STEPS, _FAR_BETTER = 0.1, 4.0, 40, 20.0
_STANDARD_ERRORS = 10.0  # the least sd of a written curve's default prior
# The statistics that compare a tangent design with one that has no columns, and so mean nothing.
_OF_TANGENT = ("r_squared", "adj_r_squared", "pseudo_r_squared", "f_", "lr_", "null_")


class UndefinedStart(InputError):
    """The curve is not finite at its start. A caller that has the rows can say where."""

    def __init__(self, point: CurvePoint) -> None:
        super().__init__("The curve is not finite at its start. Give other values in start.")
        self.point = point


class _Found(NamedTuple):
    """The plain coefficients that the safe search found, and their prior in a Bayesian fit."""

    point: CurvePoint
    prior: CurvePrior | None = None


def fit_curve(
    method: Method[Any], source: Source, start: Mapping[str, float]
) -> tuple[CurveFit, CurvePoint, Source]:
    """Fit rows of the parameters' own columns. Return the tangent's point and its rows too."""
    method.require_terms(source.layout)
    rows = CurveRows(source.kept(), method)
    with source.blas_threads():
        _require_enough_rows(rows)
        is_named = isinstance(rows.curve.function, NamedCurve)
        has_outliers = isinstance(method.response_family, StudentT)
        require_near_origin(rows)
        usual = without_outliers(rows, start) if has_outliers else rows
        point, prior = _named(usual, start) if is_named else _written(usual, start)
        if has_outliers and prior is not None:
            rows, point = student_mode(rows, usual, point, prior)
        fit, point = _Fitter(rows, prior).fitted(point)
        if rows.layout.has_scales:  # whose effects the search has not seen
            require_agreement(usual, point)
            require_known_lapse(rows, fit, point, prior)
        fit = with_plateau_notices(rows, fit, point) if is_named else fit
    return fit, point, rows.tangent(point)


def _require_enough_rows(rows: CurveRows) -> None:
    size = rows.curve.n_plain
    if rows.known_dispersion is None and rows.n <= size:
        raise InputError(
            f"{counted(rows.n, 'row')} is too few for a curve of {counted(size, 'coefficient')} "
            "and its noise. Add rows, or fix some parameters."
        )


def _stated(rows: CurveRows, point: CurvePoint) -> Stated | None:
    prior = getattr(rows.method, "prior", None)
    return Stated.of(prior, rows, point) if isinstance(prior, Prior) else None


def _searched(search: Search, starts: list[CurvePoint]) -> Result:
    """Search from some points. If it only starts another fit, it need not find a finite best."""
    rows, result = search.rows, search.best(starts)
    if result is None:
        raise UndefinedStart(starts[-1])
    if search.penalty is None and not (rows.layout.has_scales and result.is_sound):
        require_agreement(rows, result.last.point)
    is_named = isinstance(rows.curve.function, NamedCurve)
    only_starts = rows.layout.has_scales or (is_named and search.penalty is not None)
    if only_starts and not (result.is_sound or result.first.confounded.any()):
        return replace(result, last=result.first)
    require_sound(result)
    return result


def _named(rows: CurveRows, start: Mapping[str, float]) -> _Found:
    """Start a named curve from the rows, whose ranges give its default prior too."""
    self_start = SelfStart.of(rows)
    starts = self_start.points(start)
    if not rows.method.bayesian:
        tolerance = _ROUGH if rows.layout.has_scales else _NAMED
        return _Found(_searched(Search(rows, None, tolerance), starts).last.point)
    centres, sds = self_start.each("centre"), self_start.each("sd")
    prior = CurvePrior.of(rows, starts[0], centres, sds, _stated(rows, starts[0]))
    found = _late_decay(rows, starts, prior) if first_time(rows) else _mode(rows, starts, prior)
    if not rows.layout.has_scales:
        require_agreement(rows, found.point)
    return found


def _late_decay(rows: CurveRows, starts: list[CurvePoint], prior: CurvePrior) -> _Found:
    """Find the mode of a decay whose rows don't begin at 0."""
    own = rows.curve.parameters[0].plain
    if prior.stated is not None and prior.stated.is_named[own].any():
        return _mode(rows, starts, prior)
    if rows.link != "identity":  # in logs, a prior at 0 is as weak as one at the first time
        found = _mode(rows, starts, prior)
        require_possible_origin(rows, found.point, _named(from_first_time(rows), {}).point)
        return found
    point, free = _mode(rows, starts, prior.without_initial(rows.curve))
    assert free is not None
    root = free.default_root.copy()  # with any widening of the other parameters
    root[own] = prior.default_root[own]
    best = Search(rows, free.penalty).trial(point)
    carried = carried_back(rows, best, replace(prior, default_root=root))
    return _Found(*carried) if carried else _mode(rows, starts, prior)


def _written(rows: CurveRows, start: Mapping[str, float]) -> _Found:
    """Search from the user's start. The best fit gives each parameter its unit and its prior."""
    curve, bayesian = rows.curve, rows.method.bayesian
    first = written_start(rows, start)
    stated = _stated(rows, first)
    tolerance = _ROUGH if bayesian or rows.layout.has_scales else TIGHT
    search = Search(rows, stated.penalty if stated else None, tolerance)
    result = _searched(search, [first])
    point = _rebased(curve, result.last.point)
    if not (bayesian or rows.layout.has_scales):
        return _Found(point)
    weight, slopes, *moments = rows.source.total(partial(_parameter_sums, curve, point))
    mean, square = np.array(moments) / weight
    # A unit moves the curve by the response's sd, unless the rows already differ by more.
    units = point.response_unit / or_one(np.sqrt(slopes / weight))
    units = np.maximum(units, np.sqrt(np.maximum(square - mean**2, 0.0)))
    point = replace(rows.point(point.origin, units), coefficients=point.coefficients)
    if not bayesian:
        return _Found(point)
    averages = curve.constants / curve.constants.sum(axis=1, keepdims=True)
    errors = np.sqrt(row_squares(averages @ result.last.root))
    sds = np.maximum(SLOPE_SD * units, _STANDARD_ERRORS * errors)
    prior = CurvePrior.of(rows, point, point.origin + mean, sds, _stated(rows, point))
    return _mode(rows, [point], prior)


def _parameter_sums(
    curve: Curve, point: CurvePoint, block: Block
) -> tuple[float, Vector, Vector, Vector]:
    """Sum weights, each parameter's squared slope, its move from the origin, and its square."""
    rows = cast(CurveBlock, block)
    moves = rows.moves(point)
    slopes = curve.function.tangent(moves + point.origin[:, None], list(rows.inputs.T))[1]
    squares, first, second = rows.weighted(np.array([slopes**2, moves, moves**2])).sum(axis=2)
    return rows.total_weight, squares, first, second


def _mode(rows: CurveRows, starts: list[CurvePoint], prior: CurvePrior) -> _Found:
    """Find the posterior mode, under a prior that is widened wherever the rows overrule it."""
    last, prior = _widening(rows, starts, prior)
    if (better := _far_better(last, starts)) is not None:
        last, prior = _widening(rows, [better, last.point], prior.widened(better) or prior)
    return _Found(last.point, prior)


def _widening(
    rows: CurveRows, starts: list[CurvePoint], prior: CurvePrior
) -> tuple[Trial, CurvePrior]:
    for _ in range(_MOST_WIDENINGS):
        last = _searched(Search(rows, prior.penalty, _ROUGH**2), starts).last
        if (wider := prior.widened(last.point)) is None:
            break
        prior, starts = wider, [last.point]
    return last, prior


def _far_better(mode: Trial, starts: list[CurvePoint]) -> CurvePoint | None:
    """Return a fit that the rows far prefer to a poor mode, if the prior has hidden one.

    A prior can hold a search where the noise takes up all that the curve misses.
    """
    rows = mode.search.rows
    search = Search(rows, None, _ROUGH, _FEW_STEPS)
    held = replace(mode, search=search)
    is_close = rows.link == "identity" and held.sums.loss < _CLOSE * rows.ranges.squares[0] / 2
    if (is_close and held.distance < _HELD) or (result := search.best(starts)) is None:
        return None
    gain = 2 * (held.sums.loss - result.last.sums.loss) / result.last.dispersion
    return result.last.point if gain > _FAR_BETTER + 2 * rows.curve.n_plain else None


def _rebased(curve: Curve, point: CurvePoint) -> CurvePoint:
    """Move each intercept into the origin, so that a start that was far off costs no digits."""
    origin, coefficients = point.origin.copy(), point.coefficients.copy()
    for number, parameter in enumerate(curve.parameters):
        level = coefficients[parameter.plain] @ parameter.constant / parameter.constant.sum()
        origin[number] += level
        coefficients[parameter.plain] -= level * parameter.constant
    return replace(point, origin=origin, coefficients=coefficients)


@dataclass
class _Fitter:
    """The fits of one method on a curve's tangent designs. It keeps the last of them."""

    rows: CurveRows
    prior: CurvePrior | None

    def __post_init__(self) -> None:
        self.stated = self.prior.as_stated(self.rows.layout) if self.prior else None
        changes: dict[str, Any] = {"prior": self.stated} if self.stated else {}
        self.method = replace(self.rows.method, **changes) if changes else self.rows.method

    def _estimate(self, point: CurvePoint, distance: float = math.inf) -> tuple[CurvePoint, bool]:
        self.last = linear(self.method.run(self.rows.tangent(point).kept()))
        if extra := [name for name in self.last.stacking.names if name != "noise"]:
            raise InputError(
                f"A curve gives the mean, and these rows need a {listing(extra)} beside it, as "
                "some are exactly 0 or 1. For successes out of trials, give cbind(successes, "
                "failures) to bayes-logistic."
            )
        return point_of(self.last, point), True

    @property
    def _search_was_whole(self) -> bool:
        """Whether the safe search maximised the method's own likelihood."""
        rows, family = self.rows, self.method.response_family
        is_plain = not (rows.layout.has_scales or rows.layout.formulas or rows.layout.censored)
        return is_plain and self.prior is None and type(family) is type(rows.working.family)

    def fitted(self, point: CurvePoint) -> tuple[CurveFit, CurvePoint]:
        """Return the fit and its point, given the plain coefficients' best."""
        rows, layout = self.rows, self.rows.layout
        point = point if self.prior else _rebased(rows.curve, point)
        if self._search_was_whole:
            self._require_possible(point)
            self._estimate(point)
            return self._finished(point, at_point=True), point
        tolerance = _BAYESIAN if self.prior else _WITH_SCALES if layout.has_scales else _CLASSICAL
        if layout.has_scales and all((owners >= 0).all() for owners in rows.curve.term_owners):
            quick = QuickEstimate(rows, self.stated, tolerance)
            point = settled(rows, point, quick, tolerance, _MOST_QUICK_ROUNDS)[0]
        self._require_possible(point)
        if self.prior is not None:
            from linbayes.core.methods.curves.sampling import with_sample

            estimate = self._estimate(point)[0]
            if (fit := with_sample(rows, self._finished(point), estimate, self.prior)) is not None:
                return fit, estimate
        point, distance = settled(rows, point, self._estimate, tolerance, _MOST_ROUNDS)
        if self.prior is None:
            require_inside(rows, point)
        if not distance <= 100 * tolerance:
            raise InputError(
                "The fit didn't settle: its estimates keep moving, as the rows say too little of "
                "some parameter. Let fewer parameters vary, fix one, or try another start."
                + (f" {count_from(first_time(rows))}" if first_time(rows) else "")
            )
        return self._finished(point), point_of(self.last, point)

    def _require_possible(self, point: CurvePoint) -> None:
        """Refuse events in rows whose mean the curve holds at an end of its range."""
        if self.rows.link == "identity":
            return
        (count,) = self.rows.source.total(partial(_n_impossible, self.rows.curve, point))
        if count:
            raise InputError(
                f"The curve is at an end of the response's range in {counted(count, 'row')} whose "
                "response is not, as at a dose of 0 with bottom=0. Let that level be fitted."
            )

    def _finished(self, point: CurvePoint, *, at_point: bool = False) -> CurveFit:
        """Return the last fit as a curve's. With `at_point`, its estimates are the search's own."""
        fit, rows = self.last, self.rows
        (response,) = fit.responses
        stats = {k: v for k, v in response.stats.items() if not k.startswith(_OF_TANGENT)}
        if "rss" in stats and isinstance(fit.family, Gaussian):
            stats["r_squared"] = 1 - stats["rss"] / float(rows.ranges.squares[0])
        response = replace(response, stats=stats, prior=None)
        if at_point:  # which differ by rounding, unless the best lies at a corner of the curve
            coefficients = np.append(0.0, point.coefficients)
            centred = np.append(fit.centre @ point.coefficients, point.coefficients)
            response = replace(response, centred=centred, coefficients=coefficients)
        marginals = None
        if self.prior is not None:
            (matrix, constant), (mean, root) = rows.curve.to_raw(point), self.prior.moments()
            marginals = np.array([matrix @ mean + constant, np.sqrt(row_squares(matrix @ root))])
        return CurveFit.of(fit, responses=(response,), spans_constant=True, prior_moments=marginals)


def _n_impossible(curve: Curve, point: CurvePoint, block: Block) -> tuple[int]:
    rows = cast(CurveBlock, block)
    with np.errstate(all="ignore"):
        mean = curve.function.mean(rows.theta(point), list(rows.inputs.T), slopes=False)[0]
    y = rows.y.reshape(len(rows))
    is_at_end = (mean == 0) | ((mean == 1) & (point.link == "logit"))
    return (int((is_at_end & (y != mean)).sum()),)
