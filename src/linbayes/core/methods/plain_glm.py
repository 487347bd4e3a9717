"""A generalised linear model with no groups or smooths, by the conventions of R's `glm`."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np
from scipy.linalg import block_diag

from linbayes.common.arrays import Array, Matrix, Vector, affine
from linbayes.common.notices import Notice, dependent_columns
from linbayes.core.families.additive import Additive
from linbayes.core.families.family import LOG_DISPERSION, Family
from linbayes.core.families.multiplicative import Multiplicative
from linbayes.core.families.univariate import UnivariateFamily
from linbayes.core.fits.history import History
from linbayes.core.fits.regression import RegressionFit, ResponseFit
from linbayes.core.integration.mode import Taylor, climb, maximise
from linbayes.core.linalg.factor import damped_cholesky, invert
from linbayes.core.methods.finite import FlatDesign
from linbayes.core.methods.laplace import likelihood_statistics
from linbayes.core.posterior.shared_basis import SharedBasis
from linbayes.core.solvers.likelihood import GlmLikelihood, needed_shift
from linbayes.core.solvers.newton import Optimum, newton
from linbayes.core.solvers.objective import Objective
from linbayes.core.solvers.problem import LeastSquaresProblem
from linbayes.core.solvers.separation import reject_zeros_apart
from linbayes.core.solvers.start import ClassTally, draw_sample, sampled_start
from linbayes.core.summaries.blocks import Block, Source, weighted_sum, with_flat_response
from linbayes.core.summaries.moments import summarise, without_response
from linbayes.errors import counted

_TOLERANCE = 1e-9  # of Newton's relative decrement
# On large data, quasi-Newton hands over at this decrement. Its last step divides that by about 15,
# where the Hessian is right to six digits, and the Newton step from there squares it.
_EARLY = 1e-3
_ILL_CONDITIONED = 300.0  # a condition number of the columns, past which the rows are rotated
_USUAL_STEPS = 14  # of Newton's; a fit to counts that needs more is checked for a finite maximum
_MOST_STEPS = 200
_SPACING = 1e-3  # in the log dispersion: of a difference, and the shortest step that values judge


class _Residuals(NamedTuple):
    """Weighted sums over the rows, at their fitted means."""

    excess: float  # the two terms of the family's `excess`, whose ratio is a rough dispersion
    square: float
    total: float  # of the means
    log_saturated: float


@dataclass(frozen=True)
class _Estimate:
    """The coefficients' maximum, with the dispersion's estimate and what follows from it."""

    optimum: Optimum
    log_likelihood: float
    dispersion: float = 1.0
    dof: float = math.inf
    warning: str | None = None
    has_intervals: bool = True  # if not, the warning says why


@dataclass(frozen=True)
class PlainGlm:
    """A model of one predictor, and the totals of its rows."""

    name: str
    family: UnivariateFamily
    likelihood: UnivariateFamily  # the same, allowing for the rows' precisions
    sandwiched: bool
    n_rows: int
    weight: float
    pearson_factor: float  # which takes the rows' precisions to an average of 1

    @property
    def _first_family(self) -> UnivariateFamily:
        """The family that is fitted first: at a dispersion of 1, or in its limit if it has one."""
        limit = self.family.limit()
        return limit[0] if limit else self.likelihood

    def fit(self, source: Source, level: float) -> RegressionFit:
        """Fit the rows, starting from this value of the intercept."""
        layout, history = source.layout, History()
        design, objective, optimum = self._coefficients(
            source.map(with_flat_response), level, history
        )
        estimate = self._with_dispersion(objective, optimum, history)
        notices = [Notice("data", estimate.warning)] if estimate.warning else []
        if design.span.directions is not None:
            notices.append(dependent_columns(np.array(layout.names)[design.span.dependent]))
        notices += history.notices(estimate.optimum.converged, "Try a Bayesian model.")
        centre = objective.likelihood.centre
        centred = _unrotated(objective, estimate.optimum.point)
        posterior = None
        if estimate.has_intervals:
            posterior = self._posterior(design, objective, estimate)
            if isinstance(self.family, Multiplicative):  # whose rows may have a mean below 0
                flat = FlatDesign(design.moments, layout, source=source)
                flat.require_finite(self.name, posterior.root(classical=True), 1.0)
        stats = self._statistics(estimate, history)
        return RegressionFit(
            centre,
            (ResponseFit(centred, layout.raw(centred, centre), stats, posterior),),
            None,
            self.family,
            method="maximum likelihood",
            n_rows=self.n_rows,
            weight=self.weight,
            notices=tuple(notices),
            no_intervals=None if estimate.has_intervals else estimate.warning,
            classical=True,
        )

    def _coefficients(
        self, source: Source, level: float, history: History
    ) -> tuple[LeastSquaresProblem, Objective, Optimum]:
        """Return the design, the loss of the first family, and its minimum."""
        tally = ClassTally(np.array([self.n_rows], float), np.array([self.weight]))
        sample = draw_sample(source, tally)
        design, objective = _whitened_objective(self._first_family, source, sample, self.weight)
        point = np.zeros(len(objective.precision))
        point[: source.layout.intercept] = level
        tolerance = _TOLERANCE
        if sample is not None:
            squares = np.full(len(point), self.weight)
            point, _ = sampled_start(
                objective, point, sample, squares, tally, history, _EARLY / 1000, _MOST_STEPS
            )
            tolerance = _EARLY / 10
        optimum = newton(objective, point, history, tolerance, _USUAL_STEPS)
        if self.family.response.whole and not _clearly_finite(optimum):
            reject_zeros_apart(source, objective.likelihood.shift, self.name)
        if not optimum.converged:
            optimum = newton(objective, optimum.point, history, tolerance, _MOST_STEPS)
        if isinstance(self.family, Additive):  # whose Hessian is not the expected information
            expected = _under(objective, self._first_family.at(1.0, "expected"))
            information = np.asarray(expected.at(optimum.point, hessian=True).hessian)
            optimum = replace(optimum, factor=damped_cholesky(information))
        return design, objective, optimum

    def _with_dispersion(
        self, objective: Objective, optimum: Optimum, history: History
    ) -> _Estimate:
        """Estimate the dispersion, if the family has one and the rows can show it."""
        fitted = _FixedEta.of(objective, optimum)
        excess, square, total, log_saturated = fitted.residuals(self._first_family)
        estimate = _Estimate(optimum, log_saturated - optimum.evaluation.loss)
        parameter, limit, size = (
            self.family.dispersion_parameter,
            self.family.limit(),
            len(optimum.point),
        )
        if parameter is None:
            warning = self.family.dispersion_warning(excess, square, total)
            if warning and self.sandwiched:
                warning += " Robust errors mend this for effects, but not for new rows."
            return replace(estimate, warning=warning)
        if limit and excess <= 0:
            return replace(estimate, dispersion=0.0, warning=limit[1])
        if self.weight - size < 1e-9 or excess < 1e-22 * square * self.family.dispersion_unit**2:
            warning = (
                f"{counted(size, 'coefficient')} fit these {counted(self.weight, 'row')} exactly, "
                f"so {parameter.name} can't be estimated and there are no intervals."
            )
            return _Estimate(optimum, math.nan, math.nan, warning=warning, has_intervals=False)
        start = _AtFixedEta(fitted, self.likelihood)
        point = maximise(start, np.log([excess / square]), 1e-11, 1e-3).point
        estimate = _joint_maximum(_Profile(objective, optimum, start, history), point)
        as_if_equal = self.family.at(self.pearson_factor * estimate.dispersion)
        warning = as_if_equal.dispersion_warning(self.pearson_factor * excess, square, total)
        return replace(
            estimate, dof=self.weight - size, warning=None if self.sandwiched else warning
        )

    def _statistics(self, estimate: _Estimate, history: History) -> dict[str, float]:
        parameter, size = self.family.dispersion_parameter, len(estimate.optimum.point)
        stats = {parameter.name: float(parameter.value(estimate.dispersion))} if parameter else {}
        criteria = likelihood_statistics(estimate.log_likelihood, size + len(stats), self.weight)
        del criteria["n_parameters"]  # the rank is reported in its place
        stats |= {"rank": size, "df_residual": self.weight - size}
        return stats | criteria | {"n_iter": history.n_iter}

    def _posterior(
        self, design: LeastSquaresProblem, objective: Objective, estimate: _Estimate
    ) -> SharedBasis:
        assert estimate.optimum.factor is not None
        root = _unrotated(objective, invert(estimate.optimum.factor))
        dispersion = estimate.dispersion
        if math.isfinite(estimate.dof):  # as in least squares, for predicting a new row
            dispersion *= self.weight / estimate.dof
        posterior = SharedBasis.single(root, 1.0, estimate.dof, design.null_space)
        return replace(posterior, dispersions=np.array([dispersion]))


@dataclass(frozen=True)
class _FixedEta:
    """Rows that have lost their columns, and have their fitted η as offsets."""

    source: Source

    @staticmethod
    def of(objective: Objective, optimum: Optimum) -> _FixedEta:
        centre, shift = objective.likelihood.centre, objective.likelihood.shift
        centred = _unrotated(objective, optimum.point)
        centred[0] -= (centre - shift) @ centred[1:]
        return _FixedEta(objective.source.map(partial(_with_eta_as_offset, shift, centred)).kept())

    def residuals(self, family: UnivariateFamily) -> _Residuals:
        return _Residuals(*self.source.total(partial(_residual_sums, family)))


@dataclass(frozen=True)
class _AtFixedEta:
    """The log likelihood as a function of the log dispersion alone, with exact derivatives."""

    rows: _FixedEta
    family: UnivariateFamily
    spacing: float = _SPACING

    def expand(self, point: Vector, needs_curvature: bool) -> tuple[Taylor, Self]:
        work = partial(_in_log_dispersion, self.family.at(math.exp(point[0])))
        value, first, second = self.rows.source.total(work)
        return Taylor(value, np.array([first]), np.array([[-second]])), self


@dataclass(frozen=True)
class _Profile:
    """The profile likelihood of the log dispersion.

    The coefficients are at their best, so its gradient is that at a fixed η. So is the curvature
    that it steps by, as the two parts are nearly independent.
    """

    objective: Objective
    optimum: Optimum  # of the coefficients, at the last point
    at_fixed_eta: _AtFixedEta
    history: History
    value: float = math.nan  # at the last point
    spacing: float = _SPACING

    def expand(self, point: Vector, needs_curvature: bool) -> tuple[Taylor, Self]:
        objective = _under(self.objective, self.at_fixed_eta.family.at(math.exp(point[0])))
        optimum = newton(objective, self.optimum.point, self.history, _TOLERANCE, _MOST_STEPS)
        at_fixed_eta = replace(self.at_fixed_eta, rows=_FixedEta.of(objective, optimum))
        taylor, _ = at_fixed_eta.expand(point, needs_curvature)
        return taylor, replace(self, optimum=optimum, at_fixed_eta=at_fixed_eta, value=taylor.value)


def _joint_maximum(profile: _Profile, start: Vector) -> _Estimate:
    """Return the maximum in the dispersion and the coefficients, with the factor for their errors.

    That is of the expected information where the two are orthogonal, as in R. Otherwise it is of
    the observed information, less what learning the dispersion takes from it.
    """
    profile, mode = climb(profile, start, 1e-14, 1e-6)
    objective, point = profile.objective, profile.optimum.point
    dispersion = math.exp(mode.point[0])
    family = profile.at_fixed_eta.family.at(dispersion, "expected")
    assert family.dispersion_parameter is not None
    if family.dispersion_parameter.orthogonal:
        information = np.asarray(_under(objective, family).at(point, hessian=True).hessian)
    else:
        down, up = (
            _under(objective, family.at(dispersion * math.exp(move))).at(point).gradient
            for move in (-_SPACING, _SPACING)
        )
        mixed = (up - down) / (2 * _SPACING)
        information = _observed_information(objective, family, point)
        information -= np.outer(mixed, mixed) / mode.curvature[0, 0]
    converged = mode.converged and profile.optimum.converged
    optimum = replace(profile.optimum, factor=damped_cholesky(information), converged=converged)
    return _Estimate(optimum, profile.value, dispersion)


def _observed_information(objective: Objective, family: UnivariateFamily, point: Vector) -> Matrix:
    """Return the Hessian, whose rows of either sign the solver's sums must take apart."""
    convex, concave = (
        _under(objective, family.at(family.dispersion, part)).at(point, hessian=True).hessian
        for part in ("observed", "negative")
    )
    return np.asarray(convex) - np.asarray(concave)


def _under(objective: Objective, family: Family) -> Objective:
    return replace(objective, likelihood=replace(objective.likelihood, family=family))


def _whitened_objective(
    family: Family, source: Source, sample: Source | None, weight: float
) -> tuple[LeastSquaresProblem, Objective]:
    """Return the design, and the loss in coordinates whose columns are orthonormal on average."""
    layout = source.layout
    design = LeastSquaresProblem(summarise((sample or source).map(without_response)), layout)
    tolerated = _ILL_CONDITIONED * (1 if sample is None else 10)
    is_well_posed = design.span.directions is None and design.span.condition < tolerated
    if sample is not None and not is_well_posed:
        design = LeastSquaresProblem(summarise(source.map(without_response)), layout)
    rotation, centre = design.span.basis * math.sqrt(design.moments.weight), design.centre
    if is_well_posed or source.sparse:  # rotating the sums is then enough
        shift = needed_shift(centre, design.moments.sd, everything=not source.sparse)
        likelihood = GlmLikelihood(family, layout.names, centre, shift)
        coordinates = rotation
    else:
        likelihood = GlmLikelihood(family, layout.names, centre, centre, rotation)
        coordinates = np.eye(rotation.shape[1])
    coordinates = block_diag([[1.0]], coordinates)[:, layout.reported.start :]
    no_penalty = np.zeros(coordinates.shape[1])
    return design, Objective(source, likelihood, coordinates, no_penalty, floor=weight / 1e3)


def _unrotated(objective: Objective, points: Array) -> Array:
    """Return the centred coefficients, from the solver's coordinates on the first axis."""
    pushed, rotation = objective.push_forward(points), objective.likelihood.rotation
    return pushed if rotation is None else np.concatenate([pushed[:1], rotation @ pushed[1:]])


def _clearly_finite(optimum: Optimum) -> bool:
    """Say whether the last step was short. Towards an infinite maximum, each moves η by about 1."""
    last_step = optimum.point - optimum.evaluation.point
    return optimum.converged and float(last_step @ last_step) < 1e-7


def _with_eta_as_offset(shift: Vector, coefficients: Vector, block: Block) -> Block:
    eta = np.concatenate([affine(piece.x, shift, coefficients) for piece in block.pieces()])
    return Block(np.zeros((len(block), 0)), block.y, block.weight, offset=block.plus_offset(eta))


def _residual_sums(family: UnivariateFamily, block: Block) -> tuple[float, ...]:
    mean = family.link.inverse(np.asarray(block.offset))
    by_row = (*family.excess(block.y, mean), mean, family.log_saturated(block.y))
    return tuple(float(weighted_sum(values, block.weight)) for values in by_row)


def _in_log_dispersion(family: UnivariateFamily, block: Block) -> tuple[float, ...]:
    """Return the log likelihood, and its first two derivatives in the log dispersion."""
    totals = np.zeros(3)
    for rows in block.pieces(width=4):
        jet = family.log_density_jet(rows.y, np.asarray(rows.offset), 2)
        first, second = (jet.derivative(*[LOG_DISPERSION] * order) for order in (1, 2))
        by_row = np.array(np.broadcast_arrays(jet.value, first, second))
        totals += rows.weighted(by_row).sum(axis=1)
    return tuple(totals.tolist())
