"""Moving a tangent design to where the fit on it is the point that it touches the curve at.

With groups, that is the estimate of Lindstrom and Bates (1990), which R's nlme also gives. A step
is shortened while the tangent is a poor guide over it, and relaxed by Aitken's rule.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import cast

import numpy as np

from linbayes.common.arrays import Matrix, Vector, or_one
from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.families.curves.tangent import Curve, CurveBlock, CurvePoint
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.integration.mode import maximise
from linbayes.core.latent.criterion import Reml
from linbayes.core.latent.gaussian_evidence import GaussianEvidence, GaussianRows
from linbayes.core.latent.maximum import clear_of_zero, find_maximum
from linbayes.core.latent.restricted import Restricted
from linbayes.core.latent.strategy import chosen_sums
from linbayes.core.methods.curves.rows import CurveRows, Working
from linbayes.core.methods.multilevel import GaussianModel
from linbayes.core.priors.learned import DensePrior
from linbayes.core.priors.stated import Prior
from linbayes.core.summaries.blocks import Block

_MOST_HALVINGS = 30
_BEND = 0.25  # of a step's squared length, by which the curve may leave its tangent over the step
_RELAXATIONS = 0.1, 1.0
_FALL_TO_SEARCH = 0.03  # in the squared step, after which the scales are sought again
_MOST_HELD = 8  # rounds for which they stay as they are

Estimate = Callable[[CurvePoint, float], tuple[CurvePoint, bool]]
"""It takes a point and the last step's squared length to the fit on the tangent design there.

The second result says whether that fit is whole, so that a search may end with it.
"""


def point_of(fit: RegressionFit, point: CurvePoint) -> CurvePoint:
    """Return a tangent design's estimates as a point."""
    response = fit.responses[0]
    effects = () if response.posterior is None else response.posterior.level_means
    coefficients = response.centred[1 : 1 + len(point.coefficients)]
    return replace(point, coefficients=coefficients, effects=tuple(effects))


def _step_sums(
    working: Working,
    curve: Curve,
    here: CurvePoint,
    there: CurvePoint,
    before: CurvePoint,
    block: Block,
) -> tuple[float, float, float, Matrix]:
    """Sum over some rows, weighted by their information, what a step does to η.

    The results are the squared residuals, the rounding in those, the squared miss of the tangent,
    and the products of this step and the one `before`, each as the tangent takes it.
    """
    rows, inputs = cast(CurveBlock, block), list(cast(CurveBlock, block).inputs.T)
    theta = rows.theta(here)
    eta, slopes = curve.function.tangent(theta, inputs)
    moved = rows.theta(there)
    with np.errstate(all="ignore"):
        _, score, information = working.terms(rows, eta)
        steps = (np.array([moved - theta, rows.moves(before)]) * slopes).sum(axis=1)
        miss = curve.function.eta(moved, inputs) - eta - steps[0]
        return (
            float(score @ (score / or_one(information))),
            float(information @ eta**2) * 1e-28,
            float(information @ miss**2),
            (steps * information) @ steps.T,
        )


def _difference(end: CurvePoint, start: CurvePoint) -> CurvePoint:
    effects = (a - b for a, b in zip(end.effects, start.effects, strict=True))
    return replace(end, coefficients=end.coefficients - start.coefficients, effects=tuple(effects))


def settled(
    rows: CurveRows, point: CurvePoint, estimate: Estimate, tolerance: float, most_rounds: int
) -> tuple[CurvePoint, float]:
    """Return the last estimate, and its squared distance in standard errors from its own tangent.

    If that is over the tolerance, the point is the last at which the curve was finite.
    """
    before, relaxation, distance = _difference(point, point), 1.0, math.inf
    was_whole = True
    for _ in range(most_rounds):
        target, is_whole = estimate(point, distance)
        if is_whole and not was_whole:  # new scales move the goal, so the last step is no guide
            before, relaxation = _difference(point, point), 1.0
        was_whole = is_whole
        work = partial(_step_sums, rows.working, rows.curve, point)
        squares, rounding, miss, products = rows.source.total(partial(work, target, before))
        dispersion = rows.known_dispersion or max(squares / rows.n, 1e-300)
        distance = max(products[0, 0] - rounding, 0.0) / dispersion
        if distance <= tolerance and is_whole and math.isfinite(miss):
            return target, distance
        (now, between), (_, earlier) = products
        if earlier > 0 and (change := now - 2 * between + earlier) > 0:
            relaxation = float(np.clip(relaxation * (earlier - between) / change, *_RELAXATIONS))
        share = 1.0
        for _ in range(_MOST_HALVINGS):
            if miss <= _BEND * share**2 * now + rounding:
                break
            share /= 2
            miss = rows.source.total(partial(work, point.towards(target, share), before))[2]
        else:
            break
        relaxation = min(relaxation, share)
        before, point = _difference(target, point), point.towards(target, relaxation)
    return point, math.inf if distance <= tolerance else distance


def _working_rows(working: Working, curve: Curve, point: CurvePoint, block: Block) -> Block:
    """Return the tangent's rows as a Gaussian model's, as reweighted least squares does."""
    rows = cast(CurveBlock, block)
    moves = rows.moves(point)
    eta, slopes = curve.function.tangent(moves + point.origin[:, None], list(rows.inputs.T))
    _, score, information = working.terms(rows, eta)
    y = np.einsum("kr,kr->r", slopes, moves) + score / or_one(information)
    tangent = rows.with_slopes(slopes, point)
    return Block(tangent.x, y[:, None], information, groups=tangent.groups)


@dataclass
class QuickEstimate:
    """An `Estimate` under the working likelihood, at the mode of the scales and with no errors.

    The scales move far less than the effects do, so they are held for several rounds at a time.
    """

    rows: CurveRows
    prior: Prior | None  # without one, the scales maximise the restricted likelihood
    tolerance: float
    scales: Vector | None = field(default=None, init=False)
    searched_at: float = field(default=math.inf, init=False)  # the step that followed the search
    n_held: int = field(default=0, init=False)

    def __call__(self, point: CurvePoint, distance: float) -> tuple[CurvePoint, bool]:
        problem = self._problem(point)
        if not self.n_held:
            self.searched_at = distance
        has_settled = distance <= max(_FALL_TO_SEARCH * self.searched_at, self.tolerance)
        searches = self.scales is None or has_settled or self.n_held >= _MOST_HELD
        self.n_held = 0 if searches else self.n_held + 1
        mean = (self._at_mode if self.prior else self._at_maximum)(problem, searches)
        dense = problem.prior.predictors[0].dense
        coefficients = (dense.mean + mean.plain(len(dense.mean))[0])[1:]
        effects = tuple(of_grouping[0] for of_grouping in problem.structure.effects(mean))
        return replace(point, coefficients=coefficients, effects=effects), searches

    def _problem(self, point: CurvePoint) -> GaussianEvidence:
        rows, layout = self.rows, self.rows.layout.at(point)
        blocks = rows.source.map(partial(_working_rows, rows.working, rows.curve, point))
        sums = chosen_sums(replace(blocks, layout=layout))
        known = rows.known_dispersion
        model = GaussianModel(
            layout,
            sums.column_summary,
            rows.method.precisions or rows.link != "identity",
            self.prior,
            None if known is None else math.sqrt(known),
        )
        moments, size = sums.column_summary.moments, layout.n_plain
        sizes = or_one(np.hypot(moments.mean[:size], moments.sd[:size]))
        basis = np.eye(size + 1, size, -1) / sizes
        flat = DensePrior(np.zeros(size + 1), basis, np.zeros(size), (None,) * size)
        prior, mean = model.prior(model.weak() if self.prior else flat, sums.shift)
        prior = replace(prior, over_noise=self.prior is None and known is None)
        problem = model.problem(prior, GaussianRows.of_sums(sums, mean))
        return problem if self.prior else replace(problem, criterion=Reml(rows.n))

    def _at_maximum(self, problem: GaussianEvidence, searches: bool) -> Coefficients:
        likelihood = Restricted(problem, stops_early=True)
        if searches or self.scales is None:
            start = (
                likelihood.start if self.scales is None else clear_of_zero(likelihood, self.scales)
            )
            self.scales = find_maximum(likelihood, start, exact_curvature=False).mode.point
        solved = likelihood.solve(self.scales[None])
        return problem.structure.prior(likelihood.roots(self.scales[None])).coefficients(
            solved.point
        )

    def _at_mode(self, problem: GaussianEvidence, searches: bool) -> Coefficients:
        if self.scales is None:
            self.scales = problem.mode().point
        elif searches:
            self.scales = maximise(
                problem.by_gradients(problem.slopes), self.scales, 1e-3, 0.01
            ).point
        return problem.evaluate(self.scales[None]).conditionals(np.zeros(1, np.intp)).mean
