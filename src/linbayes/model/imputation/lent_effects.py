"""Effects for clusters, lent to a model that has none while its holes are filled.

Such a model's likelihood counts a cluster's rows as independent, so it would explain their common
residual by whatever they lack. Its fits stay as they are. Only the likelihood that weighs an
imputation becomes that of a mixed model, built around each draw of the fit. Counts or amounts
that vary more than their family allows are treated alike, with each row as a cluster.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.special import log_ndtr, ndtri_exp

from linbayes.common.arrays import Indices, Matrix, Vector
from linbayes.common.columns import Chunk
from linbayes.core.families.gaussian import Gaussian
from linbayes.core.linalg.tridiagonal import Tridiagonal
from linbayes.core.methods.level_index import LevelIndex
from linbayes.core.methods.mixed_draws import Covariates, MixedDraw, slice_sample
from linbayes.model.imputation.joint_chain import slice_angles, turned_by
from linbayes.model.imputation.likelihood import DrawnLikelihood, Encoded

_FIRST_ROUNDS = 10  # of the effects' own chain
_TURNS = 3  # of each effect in a round, as a new draw of the fit has displaced it
_CLEAR, _MATERIAL = 2.5, 0.1  # an excess of variance: in standard errors, and as a share
_SHARES = 0.02, 0.9  # the range of the sd of an effect's skewed part, over that of the whole
_LEVEL_SD, _LOG_STRETCH_SD = 3.0, 0.5  # of the priors on what makes a mean a conditional one


@dataclass
class LentEffects:
    """The intercepts of one grouping, or one path, under a Gaussian prior."""

    index: LevelIndex
    precision: Tridiagonal
    gradient: Vector  # of minus their log prior

    @staticmethod
    def of(index: LevelIndex, precision: Tridiagonal, values: Vector) -> LentEffects:
        return LentEffects(index, precision, precision.times(values))

    @property
    def values(self) -> Vector:
        """Return the effects, less their prior mean."""
        return self.precision.solve(self.gradient)


Loan = tuple[DrawnLikelihood, Matrix, list[list[LentEffects]]]
"""The mixed model's likelihood, what it adds to each response's η, and each one's effects."""


class GaussianLender:
    """Splits a Gaussian model's residuals into the clusters' effects and a smaller noise."""

    def __init__(self, clusters: Sequence[LevelIndex], weight: Vector) -> None:
        self.covariates = Covariates(np.empty((len(weight), 0)), np.empty(0), clusters, weight)
        self._draws: dict[int, MixedDraw] = {}

    def lend(self, likelihood: DrawnLikelihood, rows: Encoded, rng: np.random.Generator) -> Loan:
        """Draw each response's cluster effects and noise, by Gibbs steps on its residuals."""
        assert rows.block is not None
        clusters = self.covariates.terms
        dispersions, shifts, effects = [], [], []
        for at in range(len(likelihood.draws)):
            residuals = rows.block.y[:, at] - rows.eta(at)
            unit = float(residuals.std()) or 1.0
            precision = likelihood.precisions(rows.block, at)
            mixed = self._draws.get(at) or MixedDraw.first(clusters, len(residuals))
            for _ in range(1 if at in self._draws else _FIRST_ROUNDS):
                mixed = mixed.redrawn(
                    self.covariates, residuals / unit, rng, precision / precision.mean()
                )
            self._draws[at] = mixed
            shifts.append(unit * mixed.mean(clusters))
            terms = zip(clusters, mixed.hyperparameters, mixed.effects, strict=True)
            effects.append(
                [
                    LentEffects.of(index, index.precision(log_sd + math.log(unit)), unit * values)
                    for index, (log_sd, _), values in terms
                ]
            )
            dispersions.append(precision.mean() * (unit * math.exp(mixed.log_noise)) ** 2)
        return likelihood.with_dispersions(dispersions), np.array(shifts), effects


@dataclass(frozen=True)
class _SkewedNormal:
    """An exponentially modified Gaussian with a mean of 0 and a variance of 1.

    It is share × (a unit exponential - 1) + a Gaussian. A negative share skews it to the left.
    """

    share: float

    @property
    def _size(self) -> float:
        return max(abs(self.share), _SHARES[0])

    @property
    def rest(self) -> float:
        """The sd of the Gaussian."""
        return math.sqrt(1 - self._size**2)

    def _margins(self, values: Vector) -> Vector:
        """Return how many sds the exponential's Gaussian factor lies above 0, given each value."""
        exponential = math.copysign(1, self.share) * values + self._size
        return exponential / self.rest - self.rest / self._size

    def log_density(self, values: Vector) -> Vector:
        margins, ratio = self._margins(values), self.rest / self._size
        return log_ndtr(margins) - ratio * (margins + ratio / 2) - math.log(self._size)

    def centres(self, values: Vector, rng: np.random.Generator) -> Vector:
        """Draw the part of each value that is not Gaussian."""
        margins = self._margins(values)
        cut = ndtri_exp(log_ndtr(margins) - rng.exponential(size=len(values)))
        return math.copysign(1, self.share) * (self.rest * (margins - cut) - self._size)

    def redrawn(self, values: Vector, powers: Vector, rng: np.random.Generator) -> _SkewedNormal:
        """Draw the share given some values, whose densities are raised to these powers."""

        def log_likelihood(point: Vector) -> float:
            if abs(point[0]) > _SHARES[1]:
                return -math.inf
            return float(powers @ _SkewedNormal(point[0]).log_density(values))

        return _SkewedNormal(slice_sample(log_likelihood, np.array([self.share]), [0], rng)[0])


class FamilyLender:
    """Gives any other model the predictor level + stretch (η - its mean) + the clusters' effects.

    The stretch is for log odds and log hazards, whose slopes are steeper within a cluster than
    across the population. It stays 1 for other links. The effects may be skewed, as the log of a
    gamma is, since a wrong tail would take the blame for the rows that lack most.
    """

    def __init__(self, clusters: Sequence[LevelIndex], weight: Vector) -> None:
        self.clusters, self.weight = clusters, weight
        self.level, self.log_stretch, self.unit = 0.0, 0.0, 1.0
        self.log_sds = [-1.0] * len(clusters)
        self.skews = [_SkewedNormal(0.0)] * len(clusters)
        self._centres = [np.zeros(len(index)) for index in clusters]
        self.effects: list[LentEffects] = []

    def lend(self, likelihood: DrawnLikelihood, rows: Encoded, rng: np.random.Generator) -> Loan:
        """Draw the level, the stretch and the clusters' effects, around this draw of the fit."""
        self._likelihood, self._rows = likelihood, rows
        eta = rows.eta(0)
        self._eta = eta - eta.mean()
        self._information = likelihood.information(rows, np.zeros((1, len(eta))), 0)
        if likelihood.family.link.linear and self._information:
            self.unit = self._information**-0.5
        # Holes have moved the effects since the last loan.
        moved = zip(self.effects, self._centres, strict=False)
        values = [centres + effects.values for effects, centres in moved]
        self._values = values or [np.zeros(len(index)) for index in self.clusters]
        for _ in range(1 if values else _FIRST_ROUNDS):
            self.effects = []
            for at in range(len(self.clusters)):
                self._draw_effects(at, rng)
                self._draw_parameters(at, rng)
                self.effects.append(self._as_gaussian(at, rng))
        stretch = math.exp(self.log_stretch)
        shifts = self._shifts() - (stretch - 1) * eta
        return replace(likelihood, stretch=stretch), shifts[None], [self.effects]

    def _shifts(self) -> Vector:
        """Return what the mixed model adds to each row's linear predictor."""
        line = self.level + math.expm1(self.log_stretch) * self._eta
        pairs = zip(self._values, self.clusters, strict=True)
        return sum((values[index.codes] for values, index in pairs), line)

    def _by_cluster(self, index: LevelIndex, shifts: Vector) -> Vector:
        """Return each cluster's log likelihood under these shifts."""
        return index.sums(self._likelihood.logs(self._rows, shifts[None]))

    def _as_gaussian(self, at: int, rng: np.random.Generator) -> LentEffects:
        """Draw the skewed part of each effect, about which the rest has a Gaussian prior."""
        index, skew = self.clusters[at], self.skews[at]
        sd = self.unit * math.exp(self.log_sds[at])
        self._centres[at] = sd * skew.centres(self._values[at] / sd, rng)
        precision = index.precision(math.log(sd * skew.rest))
        return LentEffects.of(index, precision, self._values[at] - self._centres[at])

    def _draw_effects(self, at: int, rng: np.random.Generator) -> None:
        """Draw the effects of one clustering by elliptical slice sampling, given the others."""
        index = self.clusters[at]
        others = self._shifts() - self._values[at][index.codes]
        every = np.arange(len(index))
        for _ in range(_TURNS):
            fresh = self._as_gaussian(at, rng).precision.noise(rng)
            ellipses = self._centres[at], self._values[at] - self._centres[at], fresh
            log_likelihood = partial(self._at_angles, index, others, ellipses)
            angles = slice_angles(log_likelihood, len(index), rng, most_tries=1)
            self._values[at] = turned_by(*ellipses, every, angles)

    def _at_angles(
        self,
        index: LevelIndex,
        others: Vector,
        ellipses: tuple[Vector, Vector, Vector],
        chosen: Indices,
        angles: Vector,
    ) -> Vector:
        """Return each chosen cluster's log likelihood, with its effect turned by its angle."""
        values = np.zeros(len(index))
        values[chosen] = turned_by(*ellipses, chosen, angles)
        return self._by_cluster(index, others + values[index.codes])[chosen]

    def _draw_parameters(self, at: int, rng: np.random.Generator) -> None:
        """Draw the level, the stretch and one sd, with the effects giving way as far as fits.

        An effect that its rows pin down keeps its total, and one that they don't keeps its size
        in sds. The shares that say which depend on nothing that is being drawn.
        """
        index, values = self.clusters[at], self._values[at]
        design = self._likelihood.design
        powers, mean_eta = (index.sums(v) / index.sizes for v in (self.weight, self._eta))
        pinned = 1 - 1 / (1 + self._information * index.sizes * (self.unit / 2) ** 2)
        others = self._shifts() - values[index.codes]
        stretch = math.exp(self.log_stretch)
        start = np.array([self.level / self.unit, self.log_stretch, self.log_sds[at]])

        def moved(point: Vector) -> tuple[Vector, Vector]:
            rise = self.unit * (point[0] - start[0])
            steepening = math.exp(point[1]) - stretch
            given_way = values - pinned * (rise + steepening * mean_eta)
            rescaled = given_way * np.exp((1 - pinned) * (point[2] - start[2]))
            return rescaled, others + rise + steepening * self._eta + rescaled[index.codes]

        def log_posterior(point: Vector) -> float:
            log_prior = index.log_prior(point[2], 0.0)
            log_prior -= ((point[0] / _LEVEL_SD) ** 2 + (point[1] / _LOG_STRETCH_SD) ** 2) / 2
            effects, shifts = moved(point)
            # The Jacobian of the rescaling cancels that share of the prior's own factor.
            standardised = effects / self.unit / math.exp(point[2])
            of_effects = self.skews[at].log_density(standardised) - pinned * point[2]
            return log_prior + float(powers @ (self._by_cluster(index, shifts) + of_effects))

        free = [0, 1, 2] if design.classes or design.relative else [0, 2]
        point = slice_sample(log_posterior, start, free, rng)
        self._values[at] = moved(point)[0]
        self.level, self.log_stretch, self.log_sds[at] = self.unit * point[0], point[1], point[2]
        standardised = self._values[at] / self.unit / math.exp(point[2])
        self.skews[at] = self.skews[at].redrawn(standardised, powers, rng)


def is_overdispersed(likelihood: DrawnLikelihood, rows: Chunk) -> bool:
    """Say whether the rows' squared scores clearly exceed the information that the model claims."""
    if len(rows) < 2:
        return False
    shifts = np.zeros((len(likelihood.draws), len(rows)))
    scores, information = likelihood.derivatives(likelihood.encoded(rows), shifts, 0)
    excess = scores**2 - information
    least = max(_CLEAR * excess.std() / math.sqrt(len(rows)), _MATERIAL * information.mean())
    return bool(excess.mean() > least)


def lender_for(
    likelihood: DrawnLikelihood, clusters: Sequence[LevelIndex], weight: Vector
) -> GaussianLender | FamilyLender:
    """Return the lender that suits the family: exact Gibbs steps for an uncensored Gaussian."""
    gaussian = isinstance(likelihood.family, Gaussian)
    kind = GaussianLender if gaussian and not likelihood.design.censored else FamilyLender
    return kind(clusters, weight)
