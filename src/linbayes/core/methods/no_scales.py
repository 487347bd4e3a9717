"""A latent model with nothing to integrate: one node, and so one Gaussian."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from linbayes.core.common.notices import Notice
from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.factors.registry import structure_for
from linbayes.core.families.binomial import Binomial
from linbayes.core.families.softmax import Softmax
from linbayes.core.fits.classes import Normal
from linbayes.core.fits.history import History
from linbayes.core.latent.class_evidence import closer_evidence
from linbayes.core.latent.correction import corrected
from linbayes.core.latent.designs import Designs, OneDesign, SharedDesign
from linbayes.core.latent.ep import propagate
from linbayes.core.latent.newton import find_mode
from linbayes.core.latent.rows import LatentRows
from linbayes.core.linalg.arrays import Matrix, Vector, column_norms
from linbayes.core.methods.latent import EP_FAILED, MOST_EP_WEIGHT, chosen_method
from linbayes.core.posterior.several import for_each_predictor
from linbayes.core.priors.roots import ColumnRoot, RepeatedRoot, Roots
from linbayes.core.solvers.likelihood import Likelihood, needed_shift
from linbayes.core.solvers.objective import Objective
from linbayes.core.solvers.start import Tally, draw_sample, sampled_start
from linbayes.core.summaries.blocks import Source
from linbayes.core.summaries.moments import Moments

_DECREMENT = 1e-9  # relative to the objective, at which Newton's method stops
_BEFORE_EP = 3.0  # a gain in log density: one more step ends well within an sd of the mode
_WIDE = 9.0  # a standardised slope's prior sd
_MOST_KEPT = 2**23  # cells of the design, up to which a copy of it is kept for the passes


@dataclass(frozen=True)
class PlainPosterior:
    mean: Vector
    root: Matrix
    log_evidence: float
    history: History
    converged: bool
    method: str
    notices: list[Notice]


def plain_posterior(
    family: Binomial | Softmax,
    source: Source,
    moments: Moments,
    tally: Tally,
    centre: Vector,
    prior: Normal,
    method: str,
) -> PlainPosterior:
    """The prior and the result are of each predictor's [value at the centre, slopes].

    A prior root of one predictor's height stands for each of them.
    """
    repeats = len(prior.mean) // len(prior.root)
    spread, size = np.hypot(moments.sd, moments.mean - centre), repeats * prior.root.shape[1]
    structure = structure_for(source.layout, source.sparse)
    # Sparse columns must stay sparse, so the prior moves to them.
    shift = needed_shift(centre, spread, everything=False) if structure.sparse else centre
    means, basis = (_about(shift - centre, each) for each in (prior.mean, prior.root))
    designs: Designs = OneDesign(structure, shift, means)
    if family.n_predictors > 1:
        designs = SharedDesign(structure, shift, means.reshape(family.n_predictors, -1))
    method, rows = (
        chosen_method(method, family, moments.weight, structure),
        LatentRows(source, designs),
    )
    if method == "ep" or moments.n_rows * structure.width <= _MOST_KEPT:
        rows = rows.kept()

    start, history, decrement = np.zeros(size), History(), _DECREMENT
    if (sample := draw_sample(source, tally)) is not None:
        far = needed_shift(centre, spread, everything=True)
        likelihood = Likelihood(family, source.layout.names, centre, far)
        whole = for_each_predictor(prior.root, repeats)
        objective = Objective(source, likelihood, whole, np.ones(size), prior.mean)
        # The prior already steadies the sample.
        start, decrement = sampled_start(
            objective, start, sample, 0 * start, tally, history, decrement, 200
        )
    kind, one = RepeatedRoot if repeats > 1 else ColumnRoot, np.ones(1)
    block = kind(np.ones((1, size)), np.ones(size), basis)
    roots, about_centre = Roots((block,)), replace(block, basis=prior.root)
    # Under a wide prior, far rows can keep Newton's steps short while the mode is still far off.
    is_wide = (spread * column_norms(prior.root[1 : len(spread) + 1].T) > _WIDE).any()
    gain, notices = _BEFORE_EP if method == "ep" and not is_wide else 0.0, []
    found = mode = find_mode(
        rows, family, one, roots, Coefficients.of_plain(start[None]), gain, decrement=decrement
    )
    if method == "ep" and not (found := propagate(rows, family, mode, np.zeros(1))).converged:
        mode = find_mode(rows, family, one, roots, mode.point, 0.0, decrement=_DECREMENT)
        method, notices = "corrected", [EP_FAILED]
    if method == "corrected":
        found = corrected(rows, family, one, mode)
    evidence = float(found.log_mass[0])
    if isinstance(family, Softmax) and method == "corrected" and moments.weight <= MOST_EP_WEIGHT:
        evidence = closer_evidence(rows, family, max(moments.weight, moments.n_rows), mode, found)
    history = History(
        history.objective + mode.history.objective, history.decrement + mode.history.decrement
    )
    converged = bool(mode.converged[0] and (not found.variational or found.converged[0]))
    return PlainPosterior(
        prior.mean + about_centre.times(found.point.flat[:, :, None])[0, :, 0],
        about_centre.times(found.factor.plain_root())[0],
        evidence,
        history,
        converged,
        "variational" if found.variational else method,
        [*history.notices(converged), *notices],
    )


def _about(gap: Vector, coefficients: Matrix) -> Matrix:
    """Each predictor's coefficients, with the first now its value at a point `gap` away."""
    if not gap.any():
        return coefficients
    moved = coefficients.reshape(-1, len(gap) + 1, math.prod(coefficients.shape[1:])).copy()
    moved[:, 0] += gap @ moved[:, 1:]
    return moved.reshape(coefficients.shape)
