"""Newton's method for the coefficients, at many nodes of the hyperparameters at once.

There is one loop, `seek`. A `Target` says which point it seeks, and how it judges a step.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import numpy as np

from linbayes.common.arrays import Array, Mask, Vector
from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.factors.protocol import Factor, Gaussians, Information, Step
from linbayes.core.families.family import Family, RowTerms
from linbayes.core.families.joint import has_noise
from linbayes.core.fits.history import History
from linbayes.core.latent.designs import Designs
from linbayes.core.latent.leverage import restricted_expansion
from linbayes.core.latent.pieces import PieceDesign
from linbayes.core.latent.rows import LatentRows, Pass, summed_terms
from linbayes.core.latent.sites import Sites, Solution
from linbayes.core.priors.roots import Roots
from linbayes.core.summaries.blocks import Block
from linbayes.parallel.progress import report_step

NEAR = 0.05  # the gain in log density below which the observed curvature is safe to step by
_FAR = 10.0  # and that past which a start from an earlier fit is no better than any other
_USUAL_PASSES, _MOST_PASSES = 5, 200
# A start that should have been near has no mode to find, if it is still far after so many passes,
# or if the gain that its steps promise has grown by this factor.
_MOST_FAR_PASSES, _RUNAWAY = 60, 1000.0
_MANY_NODES, _NODES_FOR_EACH_SPARED = 24, 6
_MOST_SPARED = 5  # times as many: one share while the curvature is a stand-in, two stuck, two slow
_PATIENCE_OF_MANY = 40  # passes, for any target
_MOST_WAITS = 2  # passes that many nodes spend while a few shorten their steps
# A start of vast loss retreats towards the prior's mean. If it stays vast, its node has no weight.
_MOST_RETREATS, _VAST_RATIO = 30, 1e4
_SHORTER = 0.3  # the factor on a step that went too far

Terms = Callable[[Designs, Block, Array], RowTerms]
"""A function that gives rows' loss and derivatives at their η, in place of the family's."""


@dataclass(frozen=True)
class NewtonTrial:
    """The sums from one pass over the rows, at a point u."""

    point: Coefficients
    value: Vector  # minus the log posterior, but for a constant
    gradient: Coefficients  # of the log likelihood, in β
    cross: Information
    lag: Vector | float  # how far a term that the value leaves out has risen since the last step
    is_observed: bool  # whether `cross` is the true Hessian, and not a positive stand-in


@dataclass(frozen=True)
class NewtonStep:
    """An accepted trial, and the step that leads on from it."""

    trial: NewtonTrial
    factor: Factor
    newton: Step

    @property
    def gain(self) -> Vector:
        """The rise in log density that the step promises."""
        return self.newton.squared_length / 2

    @property
    def may_end(self) -> bool:
        """Whether a small gain means that the target has been reached."""
        return self.trial.is_observed

    @property
    def rise(self) -> Vector:
        """What the step adds to the log evidence. Far from the mode it could promise any gain."""
        return np.minimum(self.gain, 1.0)

    def end(self, lengths: Vector) -> Coefficients:
        """Return the point that each node reaches by this share of its step."""
        return self.trial.point + self.newton.move.scaled(lengths)


class Target:
    """The posterior mode of all the coefficients. Subclasses seek other points near it."""

    slack: ClassVar[float] = 1e-3  # the loss that a step may add
    close_enough: ClassVar[float] = 1e-2  # a gain that counts as converged when the passes run out
    patience: ClassVar[int] = _MOST_PASSES  # passes in which some node must halve its gain

    def row_pass(self, family: Family, coefficients: Coefficients, last: NewtonStep | None) -> Pass:
        """Return the work that gives a trial's sums."""
        return partial(expansion, family, None, coefficients)

    def accepts(self, trial: NewtonTrial, last: NewtonStep) -> Mask:
        """Say at which nodes the last step has helped."""
        most = last.trial.value + self.slack + 1e-9 * np.abs(last.trial.value)
        return np.asarray(trial.value + trial.lag <= most)

    def step(
        self, family: Family, trial: NewtonTrial, factor: Factor, last: NewtonStep | None
    ) -> NewtonStep:
        return NewtonStep(trial, factor, factor.solve(trial.gradient, trial.point))

    def lengths(self, step: NewtonStep, last: NewtonStep | None, last_lengths: Vector) -> Vector:
        """Return the share of its step that each node tries first."""
        return np.ones(len(last_lengths))

    def is_near(self, step: NewtonStep, gain: float) -> bool:
        """Say whether each node that matters has less than this to gain."""
        return bool((step.gain < gain).all())

    def has_settled(self, step: NewtonStep, converged: Mask) -> bool:
        """Say whether to stop, given which nodes have converged."""
        return step.may_end and bool(converged.all())


@dataclass(frozen=True)
class _RootOfTerms(Target):
    """The point at which the gradient of some other `Terms` offsets the prior's.

    They give no loss, so a step must instead leave less to gain, by the same Hessian.
    """

    terms: Terms

    def row_pass(self, family: Family, coefficients: Coefficients, last: NewtonStep | None) -> Pass:
        return partial(expansion, family, self.terms, coefficients)

    def accepts(self, trial: NewtonTrial, last: NewtonStep) -> Mask:
        return last.factor.solve(trial.gradient, trial.point).squared_length < 2 * last.gain


@dataclass(frozen=True)
class _NoiseMode(Target):
    """The mode of a formula for the dispersion, with the mean integrated out.

    That integral enters through the rows' leverages, which are those of the step before.
    """

    first_gaussians: Gaussians | None
    slack: ClassVar[float] = 0.1  # as the leverages have changed since the step was chosen
    patience: ClassVar[int] = 25  # where the mean can follow every row, there may be no mode

    def row_pass(self, family: Family, coefficients: Coefficients, last: NewtonStep | None) -> Pass:
        assert has_noise(family)
        before = self.first_gaussians if last is None else last.factor.gaussians(last.trial.point)
        return partial(restricted_expansion, family, before, coefficients)

    def lengths(self, step: NewtonStep, last: NewtonStep | None, last_lengths: Vector) -> Vector:
        """Damp the steps where the lag makes them swing."""
        swings = step.gain > (np.inf if last is None else last.gain)
        return np.clip(last_lengths * np.where(swings, 0.6, 1.5), 0.1, 1.0)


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
    """Return the Laplace approximation at the mode, or at the root of some other `terms`.

    Among many nodes a few far ones may need many more passes, so those are finished on their own.
    """
    target = Target()
    if has_noise(family):
        target = _NoiseMode(start.gaussians if isinstance(start, Solution) else None)
    elif terms is not None:
        target = _RootOfTerms(terms)
    point = start.point if isinstance(start, Solution) else start
    n_spared = len(roots) // _NODES_FOR_EACH_SPARED if len(roots) >= _MANY_NODES else 0
    solution, step = seek(
        target, rows, family, dispersions, roots, point, tolerance, decrement, n_spared=n_spared
    )
    slow = np.flatnonzero(~(step.gain <= tolerance))
    if not (n_spared and 0 < len(slow) <= _MOST_SPARED * n_spared):
        return solution
    structure = rows.designs.structure
    rest = solution.sites.take(slow).solved(structure, roots.take(slow))
    rest = replace(rest, point=step.trial.point.take(slow))
    rest = find_mode(
        rows, family, dispersions[slow], roots.take(slow), rest, tolerance, terms=terms
    )
    return solution.with_nodes(slow, rest, structure)


def seek(
    target: Target,
    rows: LatentRows,
    family: Family,
    dispersions: Vector,
    roots: Roots,
    point: Coefficients,
    tolerance: float,
    decrement: float = 0.0,
    *,
    starts_near: bool = False,
    n_spared: int = 0,
) -> tuple[Solution, NewtonStep]:
    """Step from `point` towards a target, and return the Laplace approximation and the last step.

    It stops once a step gains under `tolerance` in log density, or at a Newton `decrement` relative
    to the objective. A node that overshoots shortens its step, and the others wait. A family that
    isn't log-concave steps by a positive curvature until it is near. Where it `starts_near`, it
    tries the observed one first. With `n_spared`, nodes that hold the others up are left behind.
    """
    structure = rows.designs.structure
    prior = structure.prior(roots)
    lengths = np.ones(len(roots))
    is_left = np.zeros(len(roots), dtype=bool)
    history = History()
    is_observed = family.log_concave or starts_near
    step, n_waits = None, 0
    patience = min(target.patience, _PATIENCE_OF_MANY if len(roots) >= _MANY_NODES else np.inf)
    least_gains, last_progress = np.full(len(roots), np.inf), 0
    may_give_up, most_gain = starts_near and not family.log_concave, np.inf
    for n_passes in range(_MOST_PASSES):
        if may_give_up and len(roots) < _MANY_NODES and step is not None:
            most_gain = min(most_gain, _RUNAWAY * max(step.gain.max(), _FAR))
            if not target.is_near(step, most_gain if n_passes < _MOST_FAR_PASSES else NEAR):
                break
        if step is not None and n_passes > last_progress + patience:
            break
        report_step("Fitting the coefficients")
        at_nodes = family.at(dispersions[:, None], "observed" if is_observed else "irls")
        work = target.row_pass(at_nodes, prior.coefficients(point), step)
        loss, gradient, cross, *lag = rows.total(len(roots), work)
        value = loss + prior.penalty(point)
        trial = NewtonTrial(point, value, gradient, cross, sum(lag), is_observed)
        if step is None and not (usable := value < _vast_loss(value, n_passes)).all():
            point = point.scaled(np.where(usable, 1.0, _SHORTER))
            continue
        if step is not None and not (helped := target.accepts(trial, step) | is_left).all():
            lengths = np.where(helped, lengths, _SHORTER * lengths)
            n_waits += 1
            if n_waits > _MOST_WAITS and (is_left | ~helped).sum() <= 2 * n_spared:
                is_left = is_left | ~helped
                lengths = np.where(is_left, 0.0, lengths)
            point = step.end(lengths)
            continue

        last = step
        step = target.step(at_nodes, trial, cross.factor(structure, roots), last)
        if last is None and starts_near and not (family.log_concave or target.is_near(step, _FAR)):
            step, is_observed, starts_near = None, False, False
            continue
        history.record(float(value[0]), 2 * float(step.gain[0]))
        converged = step.gain <= tolerance + decrement**2 * value / 2
        if last is not None:  # where rounding sets the floor, the gain stops falling
            converged |= (step.gain > 0.9 * last.gain) & (step.gain < 1e-14 * (1 + np.abs(value)))
        if (has_halved := ~converged & (step.gain < least_gains / 2)).any():
            least_gains, last_progress = np.where(has_halved, step.gain, least_gains), n_passes
        if not is_observed and (is_far := ~(step.gain < NEAR) & ~is_left).sum() <= n_spared:
            is_observed, is_left = True, is_left | is_far
        lengths = np.where(is_left, 0.0, target.lengths(step, last, lengths))
        del last  # its factor may be large
        point = step.end(lengths)
        if target.has_settled(step, converged):
            break
        n_slow = (~converged & ~is_left).sum()
        if n_spared and step.may_end and n_passes >= _USUAL_PASSES and n_slow <= 2 * n_spared:
            break
        is_observed = is_observed or target.is_near(step, NEAR)
    if step is None:
        raise FloatingPointError("the likelihood is not finite")
    log_mass = step.rise - step.trial.value - step.factor.log_determinant / 2
    converged |= step.gain < target.close_enough
    return Solution(_sites(rows, step), step.factor, point, log_mass, converged, history), step


def _vast_loss(values: Vector, n_retreats: int) -> float:
    """Return the loss from which a start retreats. Among many nodes, the others set the scale."""
    if n_retreats >= _MOST_RETREATS:
        return np.inf
    typical = np.median(np.abs(values)) if len(values) >= _MANY_NODES else np.inf
    return float(np.fmin(_VAST_RATIO * (1 + typical), 1e100))


def _sites(rows: LatentRows, step: NewtonStep) -> Sites:
    """Return the log likelihood's quadratic expansion as Gaussian sites."""
    prior, trial = step.factor.prior, step.trial
    coefficients = prior.coefficients(trial.point)
    moved = trial.cross.times(coefficients, rows.designs.structure)
    constant = (
        prior.penalty(trial.point)
        - trial.value
        - coefficients.dot(trial.gradient)
        - coefficients.dot(moved) / 2
    )
    return Sites(trial.cross, trial.gradient + moved, constant)
