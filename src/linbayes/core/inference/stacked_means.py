"""Averages over rows of a function of several predictors: a mean, or each class's chance."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial, reduce
from itertools import product
from typing import Any

import numpy as np

from linbayes.core.families.links import LOG, LOGIT, Log, log_mean_factor
from linbayes.core.inference.averages import MeanResponse, Part, Totals
from linbayes.core.inference.lifetimes import Horizon, MeanLifetime
from linbayes.core.integration.points import normal_points
from linbayes.core.integration.rules import hermite
from linbayes.core.integration.several import lower_roots
from linbayes.core.linalg.arrays import Array, Matrix, Vector, capped_exp, runs
from linbayes.core.posterior.components import VarianceComponents
from linbayes.core.posterior.predictor import Predictor

_DRAWN_CELLS, _STEP, _SMALL_MOVE = 6e6, 1e-5, 1e-3


def _means(family: Any, eta: Array) -> Array:
    return np.asarray(family.means(eta))


def _unlogged(shift: float, family: Any, eta: Array) -> Array:
    mean, variance = family.moments(eta)
    return capped_exp(mean + log_mean_factor(variance))[None] - shift


def _lasting(times: Vector, weights: Vector, family: Any, eta: Array) -> Array:
    each = (own * family.survival(time, eta) for time, own in zip(times, weights, strict=True))
    return np.asarray(reduce(operator.add, each))[None]


@cache
def _rule(size: int) -> tuple[Matrix, Vector]:
    """For an average over this many standard normals."""
    if size > 3:
        points = normal_points(128, size)
        return points, np.full(len(points), 1 / len(points))
    nodes, own = hermite((1, 11, 7, 5)[size])
    points = np.array(list(product(nodes, repeat=size))).reshape(len(nodes) ** size, size)
    weights = np.array([math.prod(each) for each in product(own, repeat=size)], float)
    kept = weights > (1e-4 if size > 1 else 0)  # the corners
    return points[kept], weights[kept] / weights[kept].sum()


@dataclass(frozen=True, kw_only=True)
class StackedMeans(MeanResponse):
    """An average of a function of several predictors, by quadrature over their groups."""

    estimate: VarianceComponents
    row_effort: int

    @staticmethod
    def asked(
        predictor: Predictor,
        n_rows: int,
        horizon: Horizon,
        *,
        shift: float | None = None,
        population: bool = False,
    ) -> StackedMeans:
        assert predictor.posterior is not None
        function: Callable[[Any, Array], Array] = _means
        link, work = predictor.family.link, len(predictor.stacking.widths)
        work *= len(_rule(len(_varying(predictor)))[1]) if population else 1
        if shift is not None:
            function, link = partial(_unlogged, shift), Log(shift)
        elif horizon != Horizon():
            function, link = partial(_lasting, *horizon.rule()), LOGIT if horizon.time else LOG
            work *= len(horizon.rule()[0])
        if predictor.classical:
            found = predictor.posterior.estimated_components()
            draws, estimate, others = None, found.take(slice(1)), found.take(slice(1, None))
        else:
            least = 256 if n_rows > 2000 else 1024
            count = int(np.clip(_DRAWN_CELLS / (n_rows * work), least, 16_384))
            count = max(min(count, 2**24 // len(predictor.mean)), 128)
            draws, others = predictor.draws_in_batches(count, np.random.default_rng(0))
            estimate = others.median()
        heavy = estimate if (population or shift is not None) and horizon == Horizon() else None
        return StackedMeans(
            predictor,
            link,
            shift is not None,
            draws,
            heavy,
            others,
            function=function,
            estimate=estimate,
            row_effort=work,
        )

    def summed(self, parts: Sequence[Part]) -> Totals:
        assert self.others is not None
        size = 2**17 // (len(self.predictor.stacking.widths) * max(len(self.others), 8))
        each = (
            self._of_rows(part.take(at))
            for part in parts
            for at in runs(np.arange(len(part.rows)), max(size, 1))
        )
        return reduce(operator.add, each)

    def _averaged(self, part: Part, eta: Array, components: VarianceComponents) -> Array:
        """Over the population's groups. η has shape (predictors, rows, components' values)."""
        assert self.function is not None
        precision = np.reshape(self.predictor.precision(part.rows), (-1, 1))
        family = self.predictor.family.at(components.dispersions).with_precisions(precision)
        stacking, varying = self.predictor.stacking, _varying(self.predictor)
        if not part.population or self.link.linear:
            return self.function(family, eta)
        alike = all((z == z[:1]).all() for z in part.population)
        covariances: Any = 0.0
        for z, owners, own in zip(
            part.population, stacking.of_terms, components.groups, strict=True
        ):
            masked = stacking.tiled(z[:1] if alike else z)[:, None] * (owners == varying[:, None])
            products = masked[:, :, None, :, None] * masked[:, None, :, None, :]
            covariances += np.moveaxis(np.tensordot(products, own, ([3, 4], [1, 2])), 3, 1)
        roots, moved, found = np.moveaxis(lower_roots(covariances), 2, 0), eta.copy(), 0.0
        for point, weight in zip(*_rule(len(varying)), strict=True):
            for at, root in zip(varying, roots, strict=True):
                np.add(eta[at], root @ point, out=moved[at])
            found += weight * self.function(family, moved)
        return np.asarray(found)

    @property
    def follows_eta(self) -> bool:
        return self.link.linear

    @property
    def effort(self) -> int:
        return self.row_effort

    def moved(self, part: Part, offsets: Matrix, components: VarianceComponents) -> Matrix:
        return self._averaged(part, self.predictor.eta_at(part.rows, offsets), components)[0]

    def _of_rows(self, part: Part) -> Totals:
        assert self.others is not None
        predictor, weight, estimate = self.predictor, part.weight, self.estimate
        eta = predictor.eta(part.rows)[:, :, None]
        means = self._averaged(part, eta, estimate)[:, :, 0]
        value, slopes = means @ weight, np.zeros((len(means), *eta.shape[:2]))
        for at, move in enumerate(_STEP * np.eye(len(eta))[:, :, None, None]):
            up, down = (self._averaged(part, eta + own, estimate)[:, :, 0] for own in (move, -move))
            slopes[:, at] = float(not at) if self.link.linear else (up - down) / (2 * _STEP)
        gradient = predictor.gradient_of(part.rows, slopes * weight)
        if self.draws is not None:
            moved = eta + predictor.times(part.rows, self.draws)
            drawn = weight @ self._averaged(part, moved, self.others)
            return Totals(value, gradient, drawn - value[:, None] - gradient @ self.draws)
        if not len(self.others):
            return Totals(value, gradient, np.zeros((len(value), 0)))
        near = estimate.towards(self.others, _SMALL_MOVE)
        changes = self._averaged(part, np.repeat(eta, len(near), axis=2), near) - means[:, :, None]
        return Totals(value, gradient, weight @ changes / _SMALL_MOVE)


def _varying(predictor: Predictor) -> Any:
    """The predictors that have groups."""
    return np.unique(np.concatenate([np.zeros(0, np.intp), *predictor.stacking.of_terms]))


def mean_response(
    fit: Any,
    predictor: Predictor,
    n_rows: Callable[[], int],
    horizon: Horizon | None = None,
    *,
    shift: float | None = None,
    population: bool = False,
    ratio: bool = False,
) -> MeanResponse:
    """The kind of average that suits the fit."""
    horizon = horizon or Horizon()
    if predictor.n_predictors > 1 and fit.scales is not None:
        return StackedMeans.asked(predictor, n_rows(), horizon, shift=shift, population=population)
    if predictor.family.of_times:
        return MeanLifetime.asked(fit, predictor, horizon, n_rows(), population=population)
    return MeanResponse.of(predictor, n_rows, shift=shift, population=population, ratio=ratio)
