"""Newton's method for the coefficients, at many nodes of the hyperparameters at once."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.factors.protocol import Factor, Information, Step
from linbayes.core.families.family import Family, RowTerms
from linbayes.core.families.joint import has_noise
from linbayes.core.fits.history import History
from linbayes.core.latent.designs import Designs
from linbayes.core.latent.leverage import restricted_expansion
from linbayes.core.latent.pieces import PieceDesign
from linbayes.core.latent.rows import LatentRows, Pass, summed_terms
from linbayes.core.latent.sites import Sites, Solution
from linbayes.core.linalg.arrays import Array, Vector
from linbayes.core.priors.roots import Roots
from linbayes.core.summaries.blocks import Block
from linbayes.engine.progress import report_step

_NEAR = 0.05  # the gain in log density below which the observed curvature is safe to step by
_MOST_PASSES = 200
_SHORTER = 0.3  # the factor on a step that went too far
_LAG = 0.1  # the loss that a step may add, where the leverages have changed since it was chosen

Terms = Callable[[Designs, Block, Array], RowTerms]
"""A function that gives rows' loss and derivatives at their η, in place of the family's."""


@dataclass(frozen=True)
class _Expansion:
    """The log posterior's quadratic expansion at a point u, and Newton's step from there."""

    start: Coefficients
    value: Vector  # minus the log posterior, but for a constant
    gradient: Coefficients
    cross: Information
    factor: Factor
    newton: Step
    gain: Vector  # the rise in log density that it promises

    def end(self, lengths: Vector) -> Coefficients:
        """Return the point that each node reaches by this share of its step."""
        return self.start + self.newton.move.scaled(lengths)


def expansion(
    family: Family, terms: Terms | None, coefficients: Coefficients, designs: Designs, rows: Block
) -> tuple[Vector, Coefficients, Information]:
    """Return the rows' loss, and the log likelihood's gradient and information, at some β."""
    if isinstance(designs, PieceDesign):
        return designs.expansion(rows, coefficients)
    eta = designs.eta(rows, coefficients)
    row_terms = family.terms(rows.y, eta, True) if terms is None else terms(designs, rows, eta)
    return summed_terms(designs, rows, family, row_terms)


def find_mode(
    rows: LatentRows,
    family: Family,
    dispersions: Vector,
    roots: Roots,
    start: Coefficients | Solution,
    tolerance: float,
    *,
    decrement: float = 0.0,
    terms: Terms | None = None,
) -> Solution:
    """Return the Laplace approximation, once a step gains under `tolerance` in log density.

    It also stops at a Newton `decrement` relative to the objective. A node that overshoots shortens
    its step, and the others wait. A family that isn't log-concave steps by a positive curvature
    until it is near the mode.

    `terms` give no loss, so with them a step must instead leave less to gain, by the same Hessian.
    Where the dispersion has a formula, its mode is that with the mean integrated out, by the
    leverages of the step before.
    """
    point = start.point if isinstance(start, Solution) else start
    structure = rows.designs.structure
    prior = structure.prior(roots)
    lengths, history = np.ones(len(roots)), History()
    curvature = "observed" if family.log_concave else "irls"
    step = None
    last_gaussians = start.gaussians if has_noise(family) and isinstance(start, Solution) else None
    slack = _LAG if has_noise(family) else 1e-3
    for _ in range(_MOST_PASSES):
        report_step("Fitting the coefficients")
        at_nodes = family.at(dispersions[:, None], curvature)
        coefficients = prior.coefficients(point)
        work: Pass
        if has_noise(at_nodes):
            work = partial(restricted_expansion, at_nodes, last_gaussians, coefficients)
        else:
            work = partial(expansion, at_nodes, terms, coefficients)
        loss, gradient, cross, *change = rows.total(len(roots), work)
        value = loss + prior.penalty(point)
        if step is not None:
            if terms is None:
                better = value + sum(change) <= step.value + slack + 1e-9 * np.abs(step.value)
            else:
                better = step.factor.solve(gradient, point).squared_length < 2 * step.gain
            if not better.all():
                lengths = np.where(better, lengths, _SHORTER * lengths)
                point = step.end(lengths)
                continue
        elif not (usable := value < 1e100).all():
            point = point.scaled(np.where(usable, 1.0, _SHORTER))
            continue
        factor = cross.factor(structure, roots)
        newton = factor.solve(gradient, point)
        last_gain = np.inf if step is None else step.gain
        step = _Expansion(point, value, gradient, cross, factor, newton, newton.squared_length / 2)
        history.record(float(value[0]), 2 * float(step.gain[0]))
        # Where rounding sets the floor, the gain stops falling.
        stalled = (step.gain > 0.9 * last_gain) & (step.gain < 1e-14 * (1 + np.abs(value)))
        converged = (step.gain <= tolerance + decrement**2 * value / 2) | stalled
        if has_noise(family):  # the leverages lag a step behind, so steps that swing are damped
            lengths = np.clip(lengths * np.where(step.gain > last_gain, 0.6, 1.5), 0.1, 1.0)
            last_gaussians = factor.gaussians(point)
        else:
            lengths = np.ones(len(roots))
        point = step.end(lengths)
        if curvature == "observed" and converged.all():
            break
        if (step.gain < _NEAR).all():
            curvature = "observed"
    if step is None:
        raise FloatingPointError("the likelihood is not finite")
    # A node that is still far from its mode can promise any gain.
    log_mass = np.minimum(step.gain, 1.0) - step.value - step.factor.log_determinant / 2
    converged = converged | (step.gain < 1e-2)
    return Solution(_sites(rows, step), step.factor, point, log_mass, converged, history)


def _sites(rows: LatentRows, step: _Expansion) -> Sites:
    """Return the log likelihood's quadratic expansion as Gaussian sites."""
    prior = step.factor.prior
    coefficients = prior.coefficients(step.start)
    moved = step.cross.times(coefficients, rows.designs.structure)
    constant = (
        prior.penalty(step.start)
        - step.value
        - coefficients.dot(step.gradient)
        - coefficients.dot(moved) / 2
    )
    return Sites(step.cross, step.gradient + moved, constant)
