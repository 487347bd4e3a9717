"""A curve's predictions from draws of each row's η, where its tangent would not do."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, cast

import numpy as np
from scipy.special import ndtr

from linbayes.common import checks
from linbayes.common.arrays import Array, Indices, Matrix, Vector, capped_exp
from linbayes.core.families.curves.tangent import CurveBlock
from linbayes.core.families.jet import Values
from linbayes.core.families.links import Link
from linbayes.core.integration.mixture import Mixture
from linbayes.core.integration.points import normal_points, quantiles_over_points
from linbayes.core.integration.several import RowGaussians, lower_roots
from linbayes.core.integration.widening import widening
from linbayes.core.posterior.components import VarianceComponents
from linbayes.core.posterior.curves import defined_eta
from linbayes.core.predictive.of_family import predictive_distribution
from linbayes.core.predictive.protocol import Predictive

if TYPE_CHECKING:
    from linbayes.core.fits.curves import CurveFit

N_POINTS = 4096  # for the effects of new groups
# The shares at which draws are cut: into pools by their dispersion, and within those into bins by
# their η. Each bin is then one Gaussian component.
_POOL_EDGES = np.array([0.0, 0.25, 0.6, 0.85, 0.97, 1.0])
_BIN_EDGES = np.concatenate([[0.0], ndtr(np.linspace(-2.0, 2.0, 7)), [1.0]])
_FINE_EDGES = np.concatenate([[0.0], ndtr(np.linspace(-2.7, 2.7, 19)), [1.0]])


@dataclass(frozen=True)
class RowDraws:
    """Draws of equal weight of some rows' η and dispersion, with each row's mean response."""

    link: Link
    eta: Matrix  # (rows, draws)
    dispersions: Matrix  # likewise, or with one row for all
    mean: Vector

    @staticmethod
    def of(fit: CurveFit, rows: CurveBlock) -> RowDraws:
        """Take the posterior's sample or, for a fit that has none, fixed points."""
        return _of_sample(fit, rows) if fit.drawn is not None else _of_new_groups(fit, rows)

    def interval(self, level: float) -> Matrix:
        """Return the two ends of the interval for each row's mean, by row."""
        tail = (1 - checks.interval_level(level)) / 2
        return self.link.inverse(quantiles_over_points(self.eta, [tail, 1 - tail]))

    def binned(self) -> tuple[Vector, Mixture, Matrix]:
        """Return η's mean, its errors as a few Gaussians, and the dispersion of each of those."""
        centre, n = self.eta.mean(axis=1), self.eta.shape[1]
        errors, dispersions = self.eta - centre[:, None], self.dispersions
        pools, edges = np.array([0, n]), _FINE_EDGES
        if np.ptp(dispersions[0]):
            order = np.argsort(dispersions, axis=1)
            errors = np.take_along_axis(errors, order, 1) if len(order) > 1 else errors[:, order[0]]
            dispersions = np.take_along_axis(dispersions, order, 1)
            pools, edges = np.rint(_POOL_EDGES * n).astype(np.intp), _BIN_EDGES
        starts: list[int] = []
        for start, stop in pairwise(pools):
            errors[:, start:stop].sort(axis=1)
            starts += np.rint(start + edges[:-1] * (stop - start)).astype(np.intp).tolist()
        counts = np.diff(starts, append=n)
        offsets = np.add.reduceat(errors, starts, axis=1) / counts
        errors -= np.repeat(offsets, counts, axis=1)
        squares = np.add.reduceat(errors**2, starts, axis=1) / counts
        by_pool = np.add.reduceat(dispersions, pools[:-1], axis=1) / np.diff(pools)
        by_bin = np.repeat(by_pool, len(edges) - 1, axis=1)
        return centre, Mixture(counts / n, offsets, squares, np.inf), by_bin


def _new_effects(rows: CurveBlock, components: VarianceComponents, normals: Matrix) -> Array:
    """Return what new groups add to the parameters, at these points: (parameters, rows, points)."""
    moves, start = np.zeros((len(rows.curve.parameters), len(rows), len(normals))), 0
    parts = zip(rows.own_z, rows.curve.term_owners, rows.new_rows(), components.groups, strict=True)
    for z, owners, is_new, covariances in parts:
        own = normals[:, start : start + len(owners), None]
        start += len(owners)
        if is_new.any():
            effects = (lower_roots(covariances) @ own)[:, :, 0].T
            for term in np.flatnonzero(owners >= 0):
                moves[owners[term]] += np.outer(z[:, term] * is_new, effects[term])
    return moves


def _of_sample(fit: CurveFit, rows: CurveBlock) -> RowDraws:
    (predictor,) = fit.predictors()
    assert fit.drawn is not None
    theta, eta = predictor.curved(rows, fit.drawn_offsets)
    components, link = fit.drawn.components, fit.family.link
    if np.any(rows.new_rows()):
        n_terms = sum(map(len, rows.curve.term_owners))
        theta += _new_effects(rows, components, normal_points(len(fit.drawn), n_terms + 1)[:, 1:])
    drawn = defined_eta(rows, theta)
    dispersions = predictor.dispersions(rows, eta, components)
    return RowDraws(link, drawn, dispersions, link.inverse(drawn).mean(axis=1))


def _of_new_groups(fit: CurveFit, rows: CurveBlock) -> RowDraws:
    """Draw new groups' effects through the curve, and every other error along its tangent.

    A classical fit's mean is at its estimates. Its errors are widened to those of its t.
    """
    link, posterior = fit.family.link, fit.posterior
    normals = normal_points(N_POINTS, sum(map(len, rows.curve.term_owners)) + 3)
    nodes = posterior.weights.cumsum()[:-1].searchsorted(ndtr(normals[:, -1]))
    components = posterior.estimated_components().take(nodes)
    theta, moves = rows.theta()[:, :, None], _new_effects(rows, components, normals[:, :-3])
    eta = defined_eta(rows, theta + moves)
    mean = link.inverse(eta).mean(axis=1)
    if (averaged := fit.over_scales) is not None:
        return replace(_of_new_groups(averaged, rows), mean=mean)
    factors = np.ones((len(rows), 1))
    if fit.classical:
        dof = fit.joint.error_dof(rows, np.eye(1, fit.n_predictors))
        factors = factors * np.sqrt(np.reshape(widening(dof), (-1, 1)))
        eta = defined_eta(rows, theta + factors * moves)
    others = fit.row_gaussians(rows.without_effects(rows.new_rows())).merged()
    errors = lower_roots(others.covariances[0]) @ normals[:, -3 : fit.n_predictors - 3].T
    dispersions = components.dispersions / np.reshape(fit.row_precisions(rows), (-1, 1))
    if fit.n_predictors > 1:
        dispersions = dispersions * capped_exp(2 * (others.means[0, :, 1:] + errors[:, 1]))
    return RowDraws(link, eta + factors * errors[:, 0], dispersions, mean)


@dataclass(frozen=True)
class DrawnCurve:
    """A `Predictive` whose mean, and the interval for that, are from the draws themselves."""

    fit: CurveFit
    rows: CurveBlock
    draws: RowDraws

    @cached_property
    def _binned(self) -> tuple[Vector, Mixture, Matrix]:
        return self.draws.binned()

    @property
    def eta(self) -> Vector:
        """The centre of the linear predictor, by which censored rows are ranked."""
        return self._binned[0]

    @property
    def of_mean(self) -> Mixture:
        """The errors of η."""
        return self._binned[1]

    @cached_property
    def _of_new(self) -> Predictive:
        fit, (eta, errors, dispersions) = self.fit, self._binned
        of_family = predictive_distribution(fit.family, eta, errors, dispersions, plug_in=False)
        if fit.row_effects is None:
            return of_family
        means, variances = (eta + errors.offsets.T)[..., None], errors.squares.T[..., None, None]
        precisions = fit.row_precisions(self.rows)
        return fit.row_effects.predictive(
            fit.predictors()[0].family,
            RowGaussians(errors.weights, means, variances),
            dispersions[0] * np.ravel(precisions)[0],
            precisions,
            of_model=of_family,
        )

    @property
    def mean(self) -> Vector:
        return self.draws.mean

    def mean_interval(self, level: float) -> tuple[Vector, Vector]:
        lower, upper = self.draws.interval(level)
        return lower, upper

    def std(self) -> Vector:
        return self._of_new.std()

    def interval(self, level: float) -> tuple[Vector, Vector]:
        return self._of_new.interval(level)

    def log_density(self, y: Vector) -> Vector:
        return self._of_new.log_density(y)

    def quantile(self, probability: Values) -> Vector:
        return self._of_new.quantile(probability)

    def cdf_and_sf(self, y: Vector) -> tuple[Vector, Vector]:
        return self._of_new.cdf_and_sf(y)

    def partial_expectations(self, amount: Vector) -> tuple[Vector, Vector]:
        return self._of_new.partial_expectations(amount)


@dataclass(frozen=True)
class InParts:
    """A `Predictive` of some rows, from one for each of some parts of them."""

    parts: list[Predictive]
    places: list[Indices]

    @staticmethod
    def of(parts: list[Predictive], places: list[Indices]) -> Predictive:
        return parts[0] if len(parts) == 1 else InParts(parts, places)

    def _asked(self, name: str, *arguments: Values) -> Array:
        """Ask each part, with its own rows of any argument that is by row, and join the answers."""
        answers = []
        for part, rows in zip(self.parts, self.places, strict=True):
            own = [np.asarray(given)[rows] if np.ndim(given) else given for given in arguments]
            answers.append(np.array(getattr(part, name)(*own)))
        return self._joined(answers)

    def _joined(self, answers: list[Array]) -> Array:
        return np.concatenate(answers, axis=-1)[..., np.argsort(np.concatenate(self.places))]

    def _pair(self, name: str, argument: Values) -> tuple[Vector, Vector]:
        first, second = self._asked(name, argument)
        return first, second

    @property
    def mean(self) -> Vector:
        return self._joined([part.mean for part in self.parts])

    @property
    def eta(self) -> Vector:
        """The parts' linear predictors, which those of a censored response all have."""
        return self._joined([cast(DrawnCurve, part).eta for part in self.parts])

    def std(self) -> Vector:
        return self._asked("std")

    def interval(self, level: float) -> tuple[Vector, Vector]:
        return self._pair("interval", level)

    def mean_interval(self, level: float) -> tuple[Vector, Vector]:
        return self._pair("mean_interval", level)

    def log_density(self, y: Vector) -> Vector:
        return self._asked("log_density", y)

    def quantile(self, probability: Values) -> Vector:
        return self._asked("quantile", probability)

    def cdf_and_sf(self, y: Vector) -> tuple[Vector, Vector]:
        return self._pair("cdf_and_sf", y)

    def partial_expectations(self, amount: Vector) -> tuple[Vector, Vector]:
        return self._pair("partial_expectations", amount)
