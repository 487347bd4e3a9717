"""Maximum likelihood for a family of one linear predictor, with classical inference."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
from scipy.linalg import block_diag

from linbayes.core.common.notices import Notice, dependent_columns
from linbayes.core.families.family import Family
from linbayes.core.families.scalar import Scalar
from linbayes.core.fits.history import History
from linbayes.core.fits.regression import RegressionFit, ResponseFit
from linbayes.core.integration.mode import FromValues, maximise
from linbayes.core.latent.gaussian_scales import require_replicates
from linbayes.core.linalg.arrays import Array, Matrix, Vector, affine
from linbayes.core.linalg.factor import damped_cholesky, invert
from linbayes.core.methods.family_method import FamilyMethod
from linbayes.core.methods.laplace import estimated_scale_sentences, with_errors
from linbayes.core.methods.method import (
    count_events,
)
from linbayes.core.methods.precisions import pearson_factor
from linbayes.core.posterior.shared_basis import SharedBasis
from linbayes.core.solvers.likelihood import Likelihood, needed_shift
from linbayes.core.solvers.newton import Optimum, newton
from linbayes.core.solvers.objective import Objective
from linbayes.core.solvers.problem import Problem
from linbayes.core.solvers.separation import reject_zeros_apart
from linbayes.core.solvers.start import Tally, draw_sample, sampled_start
from linbayes.core.summaries.blocks import (
    Block,
    Source,
    weighted_sum,
    with_flat_response,
)
from linbayes.core.summaries.layout import Layout
from linbayes.core.summaries.moments import check_square_fits, summarise, without_response
from linbayes.errors import InputError, counted

_TOLERANCE = 1e-9
# On large data, quasi-Newton hands over at this decrement. Its last step divides that by about 15,
# where the Hessian is right to six digits, and the Newton step from there squares it.
_EARLY = 1e-3
_ILL_CONDITIONED = 300.0
_USUAL_STEPS = 14  # of Newton's; a fit to counts that needs more is checked for a finite maximum


@dataclass(frozen=True)
class MaximumLikelihood(FamilyMethod):
    """With one predictor and no scales it takes the route of R's `glm`, unless it `is_joint`."""

    is_joint: ClassVar[bool] = False
    is_restricted: ClassVar[bool] = False  # the mean's plain coefficients are integrated out too

    @property
    def censors(self) -> bool:
        return self.is_joint and super().censors

    def centres_powers(self, layout: Layout) -> bool:
        return True

    def describe(self, fit: RegressionFit, layout: Layout) -> list[str]:
        scales = estimated_scale_sentences(fit, layout)
        return [*super().describe(fit, layout), *scales]

    def fit_family(self, source: Source, previous: RegressionFit | None) -> RegressionFit:
        if previous is not None:
            raise InputError(
                f"A {self.name} fit keeps no summary of its rows, so it can't be updated. Refit on "
                "all the rows."
            )
        layout, source = source.layout, self.rows(source)
        check_square_fits(layout.n_slopes, f"The {self.name} model")
        (n_rows, weight, level), model = self.checked_sums(source), self.compound(source)
        if self.is_joint or layout.has_scales or model.stacking.names:
            if self.family.link.linear:
                require_replicates(layout, weight)
            counts = count_events(source)
            fit = model.estimate(restricted=self.is_restricted, errors=self.errors)
            return with_errors(fit.with_statistics([counts]), self.errors)
        factor = pearson_factor(source) if self.precisions else 1.0
        source = source.map(with_flat_response)
        tally, history = Tally(np.array([n_rows], float), np.array([weight])), History()
        sample, limit = draw_sample(source, tally), self.family.limit()
        likelihood: Any = self.likelihood_family(layout)
        design, objective = _setup(limit[0] if limit else likelihood, source, sample, weight)
        point = np.zeros(len(objective.precision))
        point[: layout.intercept] = level
        tol = _TOLERANCE
        if sample is not None:
            squares = np.full(len(point), weight)
            point, _ = sampled_start(
                objective, point, sample, squares, tally, history, _EARLY / 1000, 200
            )
            tol = _EARLY / 10
        optimum = newton(objective, point, history, tol, _USUAL_STEPS)
        if self.family.response.whole and not _clearly_finite(optimum):
            reject_zeros_apart(source, objective.likelihood.shift, self.name)
        if not optimum.converged:
            optimum = newton(objective, optimum.point, history, tol, 200)

        eta = _FixedEta.of(objective, optimum)
        excess, square, total, saturated = eta.sums(objective.likelihood.family)
        size, notices = len(point), []
        dispersion, dof, log_likelihood = 1.0, math.inf, saturated - optimum.found.loss
        parameter, no_intervals = self.family.spread, None
        if parameter is None:
            if text := self.family.dispersion_warning(excess, square, total):
                if self.sandwiched:
                    text += " Robust errors mend this for effects, but not for new rows."
                notices.append(Notice("data", text))
        elif limit and excess <= 0:
            dispersion, notices = 0.0, [Notice("data", limit[1])]
        elif weight - size < 1e-9 or excess < 1e-22 * square:
            no_intervals = (
                f"{counted(size, 'coefficient')} fit these {counted(weight, 'row')} exactly, so "
                f"{parameter.name} can't be estimated and there are no intervals."
            )
            dispersion = log_likelihood = math.nan
            notices.append(Notice("data", no_intervals))
        else:
            dispersion, optimum = self._with_dispersion(
                objective, optimum, likelihood.at(excess / square), history
            )
            family = likelihood.at(dispersion, "expected")
            found = _under(objective, family).at(optimum.point, hessian=True)
            information = found.hessian
            if not parameter.orthogonal:
                information = _joint_information(objective, optimum, family)
            optimum = replace(optimum, factor=damped_cholesky(np.asarray(information)))
            dof, log_likelihood = weight - size, eta.sums(family)[3] - found.loss
            as_if_equal = self.family.at(factor * dispersion)
            text = as_if_equal.dispersion_warning(factor * excess, square, total)
            if text and not self.sandwiched:
                notices.append(Notice("data", text))

        if design.span.directions is not None:
            notices.append(dependent_columns(np.array(layout.names)[design.span.dependent]))
        stats = {parameter.name: float(parameter.value(dispersion))} if parameter else {}
        n_parameters = size + len(stats)
        stats |= {
            "rank": size,
            "df_residual": weight - size,
            "log_likelihood": log_likelihood,
            "aic": 2 * n_parameters - 2 * log_likelihood,
            "bic": math.log(weight) * n_parameters - 2 * log_likelihood,
            "n_iter": history.n_iter,
        }
        centre, centred = objective.likelihood.centre, _unrotated(objective, optimum.point)
        # As with least squares, a new row's law takes the dispersion over the degrees of freedom.
        dispersion *= weight / dof if math.isfinite(dof) else 1.0
        spread = None if no_intervals else _spread(design, objective, optimum, dispersion, dof)
        return RegressionFit(
            centre,
            (ResponseFit(centred, layout.raw(centred, centre), stats, spread),),
            None,
            self.family,
            method="maximum likelihood",
            n_rows=n_rows,
            weight=weight,
            notices=(*notices, *history.notices(optimum.converged, "Try a Bayesian model.")),
            no_intervals=no_intervals,
            classical=True,
        )

    def _with_dispersion(
        self, objective: Objective, optimum: Optimum, family: Scalar, history: History
    ) -> tuple[float, Optimum]:
        """In turn, which is quick since the two parts are nearly independent."""
        point = np.log([family.dispersion])
        for _ in range(50):
            function = partial(_FixedEta.of(objective, optimum).log_likelihoods, family)
            before, point = point, maximise(FromValues(function, 2e-3), point, 1e-11, 1e-5).point
            family = family.at(math.exp(point[0]))
            moved = newton(_under(objective, family), optimum.point, history, _TOLERANCE, 200)
            assert moved.factor is not None
            optimum, step = moved, moved.factor @ (moved.point - optimum.point)
            if step @ step < 1e-12 * (1 + objective.floor) or abs(point - before)[0] < 1e-7:
                return family.dispersion, optimum
        return family.dispersion, replace(optimum, converged=False)


@dataclass(frozen=True)
class JointLikelihood(MaximumLikelihood):
    is_joint = True


@dataclass(frozen=True)
class JointRestricted(JointLikelihood):
    """`reml`, where the noise has groups or smooths."""

    is_restricted = True

    def describe(self, fit: RegressionFit, layout: Layout) -> list[str]:
        how = "maximise the restricted likelihood, by Laplace's approximation"
        scales = estimated_scale_sentences(fit, layout, how)
        return [*FamilyMethod.describe(self, fit, layout), *scales]


def _under(objective: Objective, family: Family) -> Objective:
    return replace(objective, likelihood=replace(objective.likelihood, family=family))


def _joint_information(objective: Objective, optimum: Optimum, family: Scalar) -> Matrix:
    """The coefficients' observed information, less what learning the dispersion takes from it."""
    step = 1e-3
    dispersions = family.dispersion * np.exp([-step, 0.0, step])
    parts = (_under(objective, family.at(dispersions[1], p)) for p in ("observed", "negative"))
    convex, concave = (part.at(optimum.point, hessian=True).hessian for part in parts)
    down, up = (
        _under(objective, family.at(each)).at(optimum.point).gradient for each in dispersions[::2]
    )
    logs = _FixedEta.of(objective, optimum).log_likelihoods(family, np.log(dispersions)[:, None])
    mixed, own = (up - down) / (2 * step), -np.diff(logs, 2)[0] / step**2
    return np.asarray(convex) - np.asarray(concave) - np.outer(mixed, mixed) / own


def _setup(
    family: Family, source: Source, sample: Source | None, weight: float
) -> tuple[Problem, Objective]:
    """Coordinates in which the columns are orthogonal, with a mean square of 1."""
    layout = source.layout
    design = Problem(summarise((sample or source).map(without_response)), layout)
    tolerated = _ILL_CONDITIONED * (1 if sample is None else 10)
    plain = design.span.directions is None and design.span.condition < tolerated
    if sample is not None and not plain:
        design = Problem(summarise(source.map(without_response)), layout)
    rotation, centre = design.span.basis * math.sqrt(design.moments.weight), design.centre
    if plain or source.sparse:  # rotating the sums is then enough
        shift = needed_shift(centre, design.moments.sd, everything=not source.sparse)
        likelihood, coordinates = Likelihood(family, layout.names, centre, shift), rotation
    else:
        likelihood = Likelihood(family, layout.names, centre, centre, rotation)
        coordinates = np.eye(rotation.shape[1])
    coordinates = block_diag([[1.0]], coordinates)[:, layout.reported.start :]
    return design, Objective(
        source, likelihood, coordinates, np.zeros(coordinates.shape[1]), floor=weight / 1e3
    )


def _unrotated(objective: Objective, points: Array) -> Array:
    pushed, rotation = objective.push_forward(points), objective.likelihood.rotation
    return pushed if rotation is None else np.concatenate([pushed[:1], rotation @ pushed[1:]])


def _clearly_finite(optimum: Optimum) -> bool:
    """Towards an infinite maximum, each step lowers some rows' η by a whole unit."""
    last = optimum.point - optimum.found.point
    return optimum.converged and float(last @ last) < 1e-7


def _spread(
    design: Problem, objective: Objective, optimum: Optimum, dispersion: float, dof: float
) -> SharedBasis:
    assert optimum.factor is not None
    basis = _unrotated(objective, invert(optimum.factor))
    return replace(
        SharedBasis.single(basis, 1.0, dof, design.null_space), dispersions=np.array([dispersion])
    )


@dataclass(frozen=True)
class _FixedEta:
    """Rows that have lost their columns, and have their η as offsets."""

    source: Source

    @staticmethod
    def of(objective: Objective, optimum: Optimum) -> _FixedEta:
        centre, shift = objective.likelihood.centre, objective.likelihood.shift
        centred = _unrotated(objective, optimum.point)
        centred[0] -= (centre - shift) @ centred[1:]
        return _FixedEta(objective.source.map(partial(_with_eta_as_offset, shift, centred)).kept())

    def sums(self, family: Any) -> tuple[Any, ...]:
        """Of the two terms of the family's excess, of the means and of `log_saturated`."""
        return self.source.total(partial(_excess_and_saturated, family))

    def log_likelihoods(self, family: Scalar, log_dispersions: Matrix) -> Vector:
        return self.source.total(partial(_log_likelihoods, family.at(np.exp(log_dispersions))))[0]


def _with_eta_as_offset(shift: Vector, coefficients: Vector, block: Block) -> Block:
    eta = np.concatenate([affine(piece.x, shift, coefficients) for piece in block.pieces()])
    return Block(np.zeros((len(block), 0)), block.y, block.weight, offset=block.plus_offset(eta))


def _excess_and_saturated(family: Scalar, block: Block) -> tuple[Any, ...]:
    mean = family.link.inverse(np.asarray(block.offset))
    terms = (*family.excess(block.y, mean), mean, family.log_saturated(block.y))
    return tuple(float(weighted_sum(each, block.weight)) for each in terms)


def _log_likelihoods(family: Scalar, block: Block) -> tuple[Vector]:
    each = family.log_saturated(block.y) - family.loss(block.y, np.asarray(block.offset))
    return (weighted_sum(each.T, block.weight),)
