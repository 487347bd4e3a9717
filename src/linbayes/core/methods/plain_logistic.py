"""The posterior of a logistic model with no hyperparameters, which is one Gaussian.

It has the solvers and the strategy of any latent model. It skips the search and the integral, and
several classes share one design and one prior, so small fits take a fifth to a third less time.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from linbayes.common.arrays import Matrix, Vector, column_norms
from linbayes.common.notices import Notice
from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.factors.registry import structure_for
from linbayes.core.families.binomial import Binomial
from linbayes.core.families.softmax import Softmax
from linbayes.core.fits.classes import MultivariateNormal
from linbayes.core.fits.history import History
from linbayes.core.fits.strategy import Approximation, Reason, Refinement, Strategy
from linbayes.core.latent.class_evidence import closer_evidence
from linbayes.core.latent.correction import corrected
from linbayes.core.latent.designs import Designs, OneDesign, SharedDesign
from linbayes.core.latent.ep import propagate
from linbayes.core.latent.newton import find_mode
from linbayes.core.latent.rows import LatentRows
from linbayes.core.latent.sampled import sampled_moments
from linbayes.core.latent.sites import Solution
from linbayes.core.latent.strategy import EP_FAILED, after_failed_ep
from linbayes.core.posterior.several import for_each_predictor
from linbayes.core.priors.roots import ColumnRoot, RepeatedRoot, Roots
from linbayes.core.solvers.likelihood import GlmLikelihood, needed_shift
from linbayes.core.solvers.objective import Objective
from linbayes.core.solvers.start import ClassTally, draw_sample, sampled_start
from linbayes.core.summaries.blocks import Source
from linbayes.core.summaries.moments import Moments

_DECREMENT = 1e-9  # relative to the objective, at which Newton's method stops
_BEFORE_EP = 3.0  # a gain in log density: one more step ends well within an sd of the mode
_WIDE = 9.0  # a standardised slope's prior sd, past which that is no longer so
_MOST_KEPT = 2**23  # cells of the design, up to which a copy of it is kept for the passes
_MOST_STEPS = 200


@dataclass(frozen=True)
class PlainPosterior:
    """A Gaussian over each predictor's [value at the centre, slopes], and how it was found."""

    mean: Vector
    root: Matrix
    log_evidence: float
    history: History
    converged: bool
    strategy: Strategy

    @property
    def notices(self) -> list[Notice]:
        failed = [EP_FAILED] if self.strategy.reason is Reason.EP_FAILED else []
        return [*self.history.notices(self.converged), *failed]


@dataclass(frozen=True)
class PlainModel:
    """A classifier's rows, which can be fitted under any Gaussian prior about `centre`."""

    family: Binomial | Softmax
    source: Source
    moments: Moments  # of the columns
    tally: ClassTally
    centre: Vector
    strategy: Strategy

    @property
    def column_sizes(self) -> Vector:
        """The root mean square of each column about the centre."""
        return np.hypot(self.moments.sd, self.moments.mean - self.centre)

    def posterior(self, prior: MultivariateNormal) -> PlainPosterior:
        """Return the posterior. A prior root of one predictor's height stands for each of them."""
        n_copies = len(prior.mean) // len(prior.root)
        ones = np.ones(n_copies * prior.root.shape[1])
        rows, shift = self._rows(prior.mean)
        kind = RepeatedRoot if n_copies > 1 else ColumnRoot
        about_centre = kind(ones[None], ones, prior.root)
        roots = Roots((replace(about_centre, basis=_recentred(shift - self.centre, prior.root)),))

        history = History()
        start, decrement = self._start(prior, history)
        # Under a wide prior, far rows can keep Newton's steps short while the mode is far off.
        slope_sds = column_norms(prior.root[1 : len(self.centre) + 1].T) * self.column_sizes
        stops_short = self.strategy.approximation is Approximation.EP and (slope_sds <= _WIDE).all()
        gain = _BEFORE_EP if stops_short else 0.0
        mode = find_mode(rows, self.family, np.ones(1), roots, start, gain, decrement=decrement)
        mode, solution, strategy = self._from_mode(rows, mode)

        evidence = float(solution.log_mass[0])
        if isinstance(self.family, Softmax):
            evidence = closer_evidence(rows, self.family, mode, solution, strategy)
        point, root = solution.point.flat, solution.factor.plain_root()
        if strategy.refinement is Refinement.IMPORTANCE:
            if sampled := sampled_moments(rows, self.family, solution, strategy.importance_points):
                point, root = sampled[0][None], sampled[1][None]
            else:
                strategy = replace(strategy, refinement=Refinement.NONE)
        return PlainPosterior(
            mean=prior.mean + about_centre.times(point[:, :, None])[0, :, 0],
            root=about_centre.times(root)[0],
            log_evidence=evidence,
            history=History(
                history.objective + mode.history.objective,
                history.decrement + mode.history.decrement,
            ),
            converged=bool(mode.converged[0] and solution.converged[0]),
            strategy=strategy,
        )

    def _rows(self, prior_mean: Vector) -> tuple[LatentRows, Vector]:
        """Return the rows, and the shift that is taken from their columns."""
        structure = structure_for(self.source.layout, self.source.sparse)
        shift = self.centre
        if structure.sparse:  # its columns must stay sparse, so the prior moves to them
            shift = needed_shift(self.centre, self.column_sizes, everything=False)
        means = _recentred(shift - self.centre, prior_mean)
        designs: Designs = OneDesign(structure, shift, means)
        if self.family.n_predictors > 1:
            designs = SharedDesign(structure, shift, means.reshape(self.family.n_predictors, -1))
        rows = LatentRows(self.source, designs)
        needs_numbered_rows = self.strategy.approximation is Approximation.EP
        if needs_numbered_rows or self.moments.n_rows * structure.width <= _MOST_KEPT:
            rows = rows.kept()
        return rows, shift

    def _start(self, prior: MultivariateNormal, history: History) -> tuple[Coefficients, float]:
        """Return the u that Newton's method starts from, and the decrement at which it may stop.

        The coefficients are prior.mean + prior.root @ u.
        """
        n_copies = len(prior.mean) // len(prior.root)
        origin = np.zeros(n_copies * prior.root.shape[1])
        sample = draw_sample(self.source, self.tally) if self.strategy.starts_on_sample else None
        if sample is None:
            return Coefficients.of_plain(origin[None]), _DECREMENT
        shift = needed_shift(self.centre, self.column_sizes, everything=True)
        likelihood = GlmLikelihood(self.family, self.source.layout.names, self.centre, shift)
        root = for_each_predictor(prior.root, n_copies)
        objective = Objective(self.source, likelihood, root, np.ones(len(origin)), prior.mean)
        no_ridge = np.zeros(len(origin))  # the prior already steadies the sample
        start, decrement = sampled_start(
            objective, origin, sample, no_ridge, self.tally, history, _DECREMENT, _MOST_STEPS
        )
        return Coefficients.of_plain(start[None]), decrement

    def _from_mode(self, rows: LatentRows, mode: Solution) -> tuple[Solution, Solution, Strategy]:
        """Return the mode, the posterior, and the strategy that was followed in the end."""
        family, strategy = self.family, self.strategy
        if strategy.approximation is Approximation.LAPLACE:
            return mode, mode, strategy
        if strategy.approximation is Approximation.EP:
            solution = propagate(rows, family, mode, np.zeros(1))
            if solution.converged.all():
                return mode, solution, strategy
            strategy = after_failed_ep(strategy)
            mode = find_mode(
                rows, family, np.ones(1), mode.factor.roots, mode.point, 0.0, decrement=_DECREMENT
            )
        solution = corrected(rows, family, np.ones(1), mode, strategy)
        if solution.variational:
            strategy = strategy.using(Approximation.VARIATIONAL, Reason.SEPARATED_CLASSES)
        return mode, solution, strategy


def _recentred(gap: Vector, coefficients: Matrix) -> Matrix:
    """Replace each predictor's first coefficient by its value at a point that is `gap` away."""
    if not gap.any():
        return coefficients
    moved = coefficients.reshape(-1, len(gap) + 1, math.prod(coefficients.shape[1:])).copy()
    moved[:, 0] += gap @ moved[:, 1:]
    return moved.reshape(coefficients.shape)
