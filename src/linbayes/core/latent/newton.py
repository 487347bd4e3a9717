"""Newton's method for the coefficients, at many nodes of the scales at once."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from linbayes.core.families.family import Family, Heteroscedastic, RowTerms
from linbayes.core.fits.history import History
from linbayes.core.latent.designs import Designs
from linbayes.core.latent.pieces import PieceDesign
from linbayes.core.latent.rows import LatentRows, summed_terms
from linbayes.core.latent.sites import Sites, Solution
from linbayes.core.linalg.arrays import Array, Vector
from linbayes.core.posterior.factor import Factor
from linbayes.core.posterior.gaussians import Gaussians
from linbayes.core.priors.roots import Roots
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.cross import Coefficients, CrossProducts
from linbayes.engine.progress import report_step

_NEAR = 0.05  # the gain in log density below which the observed curvature is safe to step by
_MOST_PASSES = 200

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


def _restricted(family: Any, before: Gaussians, designs: Designs, rows: Block, eta: Array) -> Any:
    covariances = designs.covariances(rows, before)
    return family.restricted_terms(rows.y, eta, designs.eta(rows, before.mean), covariances)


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
    leave less to gain, by the same Hessian.
    """
    point = start.point if isinstance(start, Solution) else start
    structure, lengths, history = rows.designs.structure, np.ones(len(roots)), History()
    curvature = "observed" if family.log_concave else "irls"
    restricted, step = isinstance(family, Heteroscedastic), None
    for _ in range(_MOST_PASSES):
        if restricted and step is not None:
            terms = partial(_restricted, family, step.factor.gaussians(step.start))
        elif restricted and isinstance(start, Solution):
            terms = partial(_restricted, family, start.gaussians)
        report_step("Fitting the coefficients")
        at_nodes = family.at(dispersions[:, None], curvature)
        work = partial(expansion, at_nodes, terms, roots.coefficients(point))
        loss, gradient, cross = rows.total(len(roots), work)
        value = loss + roots.penalty(point)
        if step is not None and not restricted:
            if terms is None:
                better = value <= step.value + 1e-3 + 1e-9 * np.abs(step.value)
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
        # The leverages lag a step behind, so a restricted fit is damped and not searched.
        damped = np.clip(lengths * np.where(step.gain > before, 0.6, 1.2), 0.1, 1.0)
        lengths = damped if restricted else np.ones(len(roots))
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
