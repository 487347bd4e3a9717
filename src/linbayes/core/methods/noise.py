"""A Gaussian response whose log σ is a regression of its own.

The two regressions take turns. The mean's has the precisions that the noise's implies. The noise's
sees each squared residual, with the degrees of freedom that its leverage leaves it, as in REML.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from linbayes.core.common.notices import Notice
from linbayes.core.families.family import Family, RowTerms
from linbayes.core.families.gaussian import Gaussian
from linbayes.core.fits.scaled import ScaledFit
from linbayes.core.integration.lattice import KNOWN
from linbayes.core.integration.peak import Peak
from linbayes.core.linalg.arrays import Array, Matrix, Vector, capped_exp
from linbayes.core.methods.latent import Posed, outline_of, scaled_fit
from linbayes.core.methods.method import require_one_response
from linbayes.core.methods.multilevel import GaussianModel
from linbayes.core.priors.stated import Prior
from linbayes.core.solvers.gaussian_scales import GaussianScales, require_replicates
from linbayes.core.solvers.integrated import Integrated, ScaleProblem, integrate_scales
from linbayes.core.summaries.blocks import Block, Source, weighted_sum
from linbayes.core.summaries.outline import sum_levels
from linbayes.errors import InputError, counted

_SETTLED = 2e-3  # the last change in any coefficient of log σ, in posterior sds


@dataclass(frozen=True)
class _Squares(Family):
    """Mean squares of one degree of freedom, whose score is log σ."""

    typical: float

    def guess(self, y: Vector) -> Vector:
        return np.full(len(y), self.typical)

    def terms(self, y: Vector, scores: Matrix, hessian: bool) -> RowTerms:
        ratio = y * capped_exp(-2 * scores)
        return scores[0] + ratio[0] / 2, 1 - ratio, 2 * ratio

    def skew(self, y: Vector, scores: Matrix, covariances: Array) -> Matrix:
        return -4 * y * capped_exp(-2 * scores) * covariances[..., 0, 0]


@dataclass(frozen=True)
class _Turn:
    """The two fits so far. Without one of the noise, σ is `size`."""

    precisions: bool
    size: float
    noise: ScaledFit | None = None
    mean: ScaledFit | None = None

    def log_sd(self, block: Block) -> Vector:
        assert block.noise is not None
        if self.noise is None:
            return np.full(len(block), math.log(self.size))
        return self.noise.score(block.noise, 0)

    def reweighted(self, block: Block) -> Block:
        weight = np.exp(-2 * self.log_sd(block))
        return replace(block, weight=weight if block.weight is None else weight * block.weight)

    def log_sds(self, block: Block) -> tuple[float]:
        return (weighted_sum(self.log_sd(block), None if self.precisions else block.weight),)

    def noise_rows(self, block: Block) -> Block:
        """With each row's count, and a response of zero."""
        assert block.noise is not None
        weight = None if self.precisions else block.weight
        return replace(block.noise, y=np.zeros(len(block)), weight=weight)

    def squares(self, block: Block) -> Block:
        assert self.mean is not None
        posterior, rows = self.mean.posterior, self.noise_rows(block)
        own = block.weight if self.precisions and block.weight is not None else 1.0
        variance = (
            posterior.of_rows(block, self.mean.centre).squares[:, 0] / posterior.dispersions[0]
        )
        left = np.maximum(1 - own * variance * np.exp(-2 * self.log_sd(block)), 1e-6)
        # The floor keeps a level whose rows are all alike from having no noise at all.
        square = own * (block.y[:, 0] - self.mean.score(block, 0)) ** 2 + (1e-6 * self.size) ** 2
        weight = left if rows.weight is None else left * rows.weight
        return replace(rows, y=square / left, weight=weight)


def _at_peak(problem: ScaleProblem, peak: Peak) -> Integrated:
    """A posterior of one node, which is all that a turn needs."""
    sharp = np.eye(len(peak.point)) / KNOWN**4
    return integrate_scales(problem, replace(peak, curvature=sharp))


def _shared_factor(noise: ScaledFit, block: Block) -> tuple[float, float, float]:
    scores = noise.score(block, 0)
    sums = (weighted_sum(v, block.weight) for v in (scores, block.y * np.exp(-2 * scores)))
    return block.total_weight, next(sums), next(sums)


def fit_uneven(source: Source, stated: Prior | None, precisions: bool) -> ScaledFit:
    layout, source = source.layout, source.kept()
    assert layout.noise is not None
    require_one_response(layout, "A model of the noise")
    model = GaussianModel(layout, outline_of(source), precisions, stated)
    require_replicates(layout, model.n)
    if model.n <= len(layout.terms) + len(layout.noise.terms):
        raise InputError(
            f"{counted(model.n, 'row')} is too few for {len(layout.terms)} coefficients of the "
            "mean "
            f"and {len(layout.noise.terms)} of the noise."
        )
    turn = _Turn(precisions, model.size * math.sqrt(model.outline.moments.weight / model.n))

    def of_noise(change: Callable[[Block], Block]) -> Source:
        assert layout.noise is not None
        return replace(source.map(change), layout=layout.noise, sparse=False)

    def mean_problem() -> tuple[GaussianScales, Vector]:
        sums = sum_levels(source.map(turn.reweighted))
        problem = model.problem(sums)
        problem.unit, problem.proper_dispersion = 1.0, False
        problem.log_jacobian -= source.total(turn.log_sds)[0]
        return problem, sums.shift[:-1]

    outline, change = outline_of(of_noise(turn.noise_rows)), math.inf
    starts: list[Vector | None] = [None, None]
    for _ in range(60):
        problem, shift = mean_problem()
        peak = problem.peak(starts[0])
        mean = scaled_fit(problem, _at_peak(problem, peak), shift, problem.prior.dense.mean)
        if turn.noise is None:
            turn = replace(turn, size=turn.size * math.sqrt(mean.posterior.dispersions[0]))
        turn = replace(turn, mean=mean)
        family, squares = _Squares(math.log(turn.size)), of_noise(turn.squares).kept()
        posed = Posed.of(family, squares, None, "laplace", outline=outline)
        own = posed.problem.peak(starts[1])
        noise = scaled_fit(
            posed.problem, _at_peak(posed.problem, own), posed.shift, posed.problem.prior.dense.mean
        )
        if turn.noise is not None:
            moved = noise.responses[0].centred - turn.noise.responses[0].centred
            change = float(
                np.linalg.norm(np.linalg.lstsq(noise.posterior.root(classical=False), moved)[0])
            )
        turn, starts = replace(turn, noise=noise), [peak.point, own.point]
        if change < _SETTLED:
            break

    posed.problem.method = "corrected"
    noise = replace(posed.fit(own), moments=None, family=Gaussian())
    turn = replace(turn, noise=noise)
    problem, shift = mean_problem()
    found = integrate_scales(problem, problem.peak(peak.point))
    # The mean's evidence has integrated a factor common to all rows, and the noise's adds the rest.
    dof, logs, misfit = squares.total(partial(_shared_factor, noise))
    common = -logs - dof / 2 * (math.log(misfit / dof) + 1) + math.log(math.pi / dof) / 2
    evidence = found.log_evidence + noise.responses[0].stats["log_evidence"] - common
    fit = scaled_fit(problem, found, shift, problem.prior.dense.mean, noise=noise)
    sigma = fit.responses[0].stats["sigma"] * math.exp(source.total(turn.log_sds)[0] / model.n)
    unsettled = Notice(
        "convergence",
        "The fits of the mean and the noise did not settle. Try a simpler noise formula.",
    )
    return replace(
        fit,
        responses=(replace(fit.responses[0], stats={"sigma": sigma, "log_evidence": evidence}),),
        moments=None,
        precisions=precisions,
        method="mean and noise in turn",
        notices=tuple(dict.fromkeys([*fit.notices, *noise.notices, *[unsettled] * (change > 0.1)])),
    )
