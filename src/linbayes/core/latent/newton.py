"""Newton's method for the coefficients, at many nodes of the scales at once."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from linbayes.core.families.family import Family, RowTerms
from linbayes.core.families.joint import has_noise
from linbayes.core.fits.history import History
from linbayes.core.latent.designs import Designs
from linbayes.core.latent.leverage import restricted_expansion
from linbayes.core.latent.pieces import PieceDesign
from linbayes.core.latent.rows import LatentRows, summed_terms
from linbayes.core.latent.sites import Sites, Solution
from linbayes.core.linalg.arrays import Array, Vector
from linbayes.core.posterior.factor import Factor
from linbayes.core.priors.roots import Roots
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.cross import Coefficients, CrossProducts
from linbayes.engine.progress import report_step

_NEAR = 0.05  # the gain in log density below which the observed curvature is safe to step by
_MOST_PASSES = 200
_LAG = 0.1  # the loss that a step may add, where the leverages have changed since it was chosen

Terms = Callable[[Designs, Block, Array], RowTerms]
"""Of some rows at their η, in place of the family's own."""


@dataclass(frozen=True)
class _Step:
    """From a point, by the expansion there."""

    start: Coefficients
    value: Vector  # minus the log posterior, but for a constant
    gradient: Coefficients
    cross: CrossProducts
    factor: Factor
    whitened: Coefficients
    gain: Vector  # that it promises

    def end(self, lengths: Vector) -> Coefficients:
        return self.start + self.factor.step(self.whitened).scaled(lengths)


def expansion(
    family: Family, terms: Terms | None, at: Coefficients, designs: Designs, rows: Block
) -> tuple[Any, ...]:
    if isinstance(designs, PieceDesign):
        return designs.expansion(rows, at)
    eta = designs.eta(rows, at)
    found = family.terms(rows.y, eta, True) if terms is None else terms(designs, rows, eta)
    return summed_terms(designs, rows, family, found)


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
    """The Laplace approximation, once a step gains under `tolerance` in log density.

    It also stops at a Newton `decrement` relative to the objective. A node that overshoots
    shortens its step, and the others wait. `terms` give no loss, so with them a step must instead
    leave less to gain, by the same Hessian. Where the spread has a formula, its mode is that with
    the mean integrated out, by the leverages of the step before.
    """
    point = start.point if isinstance(start, Solution) else start
    structure, lengths, history = rows.designs.structure, np.ones(len(roots)), History()
    curvature = "observed" if family.log_concave else "irls"
    step, last = (
        None,
        start.gaussians if has_noise(family) and isinstance(start, Solution) else None,
    )
    slack = _LAG if has_noise(family) else 1e-3
    for _ in range(_MOST_PASSES):
        report_step("Fitting the coefficients")
        at_nodes, at = family.at(dispersions[:, None], curvature), roots.coefficients(point)
        if has_noise(at_nodes):
            work = partial(restricted_expansion, at_nodes, last, at)
        else:
            work = partial(expansion, at_nodes, terms, at)
        loss, gradient, cross, *change = rows.total(len(roots), work)
        value = loss + roots.penalty(point)
        if step is not None:
            if terms is None:
                better = value + sum(change) <= step.value + slack + 1e-9 * np.abs(step.value)
            else:
                better = step.factor.whitened(gradient, point).squared_length < 2 * step.gain
            if not better.all():
                lengths = np.where(better, lengths, 0.3 * lengths)
                point = step.end(lengths)
                continue
        elif not (usable := value < 1e100).all():
            point = point.scaled(np.where(usable, 1.0, 0.3))
            continue
        factor = Factor.of(structure, roots, cross)
        whitened = factor.whitened(gradient, point)
        before = np.inf if step is None else step.gain
        step = _Step(point, value, gradient, cross, factor, whitened, whitened.squared_length / 2)
        history.record(float(value[0]), 2 * float(step.gain[0]))
        # Where rounding sets the floor, the gain stops falling.
        stalled = (step.gain > 0.9 * before) & (step.gain < 1e-14 * (1 + np.abs(value)))
        converged = (step.gain <= tolerance + decrement**2 * value / 2) | stalled
        if has_noise(family):  # the leverages lag a step behind, so steps that swing are damped
            lengths = np.clip(lengths * np.where(step.gain > before, 0.6, 1.5), 0.1, 1.0)
            last = factor.gaussians(point)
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


def _sites(rows: LatentRows, step: _Step) -> Sites:
    roots = step.factor.roots
    at = roots.coefficients(step.start)
    moved = step.cross.times(at, rows.designs.structure)
    constant = roots.penalty(step.start) - step.value - at.dot(step.gradient) - at.dot(moved) / 2
    return Sites(step.cross, step.gradient + moved, constant)
