"""The exact marginal likelihood of a Gaussian response, from cross-products alone.

With the prior's root taken over σ, let A be the posterior precision of u and R the least penalised
sum of squares. Then -2 log p(y | θ, σ) = n log 2πσ² + R / σ² + log |A|.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from linbayes.common.arrays import Array, Matrix, Vector
from linbayes.common.notices import Notice
from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.factors.dense import factor_of_rows, plain_information
from linbayes.core.factors.level_sums import LevelSums
from linbayes.core.factors.protocol import Factor, Information, Step
from linbayes.core.factors.registry import structure_for
from linbayes.core.factors.structure import Structure
from linbayes.core.families.family import Family
from linbayes.core.families.gaussian import Gaussian
from linbayes.core.integration.mode import FromInformation, Mode, maximise
from linbayes.core.latent.criterion import Bayes
from linbayes.core.latent.drafts import remember, resumed
from linbayes.core.latent.integral import FITTED_EXACTLY
from linbayes.core.latent.problem import (
    Evaluated,
    HyperparameterDensity,
    average_information,
    chained,
    differenced,
)
from linbayes.core.latent.rescaling import Held, log_density_about_first
from linbayes.core.latent.rough_modes import rougher_by
from linbayes.core.latent.sites import Sites, without_bases
from linbayes.core.posterior.conditionals import Conditionals
from linbayes.core.priors.roots import Roots
from linbayes.core.summaries.layout import Layout
from linbayes.core.summaries.moments import Moments
from linbayes.errors import InputError, counted

_RESOLVED = 1e-12  # the least share of the squares that cross-products can tell from zero
_RESOLVED_BY_FILTER = 1e-10  # and Kalman's filter, whose covariances lose some digits more
_SEARCH_GAIN = 0.02  # in log density, which is 0.2 posterior sds; the mode only centres the nodes


@dataclass(frozen=True)
class GaussianRows:
    """The rows as sites for a σ of 1, with the prior's mean already taken from the response."""

    structure: Structure
    sites: Sites
    root: Matrix | None = None  # of [columns, response], which keeps the digits of a close fit

    @staticmethod
    def of_sums(sums: LevelSums, mean: Vector) -> GaussianRows:
        """Return the rows from their sums. `mean` is the prior's, less the response's shift."""
        natural, squares = sums.with_residual(mean)
        sites = Sites(sums.without_response(), natural, np.array([squares / -2]))
        return GaussianRows(replace(sums.structure, n_columns=len(mean)), sites)

    @staticmethod
    def of_moments(moments: Moments, layout: Layout, response: int, mean: Vector) -> GaussianRows:
        """Return the rows of a model without groups or smooths, which an intercept centres."""
        root = np.pad(moments.factor, ((1, 0), (1, 0)))
        centre = moments.mean_low if layout.intercept else moments.mean
        root[0] = math.sqrt(moments.weight) * np.append(1.0, centre)
        x = root[:, : len(mean)]
        y = root[:, len(mean) + response] - x @ mean
        sites = Sites(
            plain_information((x.T @ x)[None]), Coefficients.of_plain(y[None] @ x), y[None] @ y / -2
        )
        return GaussianRows(structure_for(layout, False), sites, np.column_stack([x, y]))

    @property
    def squares(self) -> float:
        """The response's weighted sum of squares about the prior's mean."""
        return -2 * float(self.sites.constant[0])

    @property
    def information(self) -> Information | Matrix:
        return self.sites.cross if self.root is None else self.root

    def in_bases(self, roots: Roots) -> GaussianRows:
        """Return the rows in the coordinates that go with `reduced(roots)`."""
        if self.root is not None:
            return self
        return replace(self, sites=self.sites.in_bases(self.structure, roots))

    def reduced(self, roots: Roots) -> Roots:
        """Return the roots without any basis that `in_bases` has multiplied in."""
        return without_bases(self.structure, roots) if self.root is None else roots

    def solve(self, roots: Roots) -> tuple[Factor, Step, Vector]:
        """Return the factor, the step to the mean and R, for roots that are over σ."""
        if self.root is not None:
            return factor_of_rows(roots, self.root)
        factor = self.sites.cross.factor(self.structure, roots)
        step = factor.solve(self.sites.natural)
        misfit = self.squares - step.squared_length
        return factor, step, np.maximum(misfit, 1e-15 * self.squares)

    def resolves(self, misfit: float) -> bool:
        """Say whether a sum of squared residuals is more than rounding."""
        least = _RESOLVED if self.structure.readings is None else _RESOLVED_BY_FILTER
        return self.root is not None or misfit >= least * self.squares


@dataclass(frozen=True, kw_only=True)
class GaussianEvidence(HyperparameterDensity):
    """The hyperparameters' density under Gaussian noise. The log sds in θ are relative to σ."""

    rows: GaussianRows
    log_jacobian: float  # half the sum of the log weights, where those are precisions
    family: Family = field(default_factory=Gaussian)

    def roots(self, points: Matrix) -> Roots:
        sigma = np.sqrt(self.dispersions(points))
        return self.criterion.roots(self.prior, self.theta(points), 1 / self.unit, 1 / sigma)

    def group_roots(self, points: Matrix) -> tuple[Array, ...]:
        sigma = np.sqrt(self.dispersions(points))[:, None, None]
        return tuple(root.values * sigma for root in self.roots(points).groups)

    def log_scales(self, points: Matrix) -> Matrix:
        shift = points[:, :1] if isinstance(self.criterion, Bayes) else 0.0
        return np.where(self.prior.is_sd, self.theta(points) + shift, self.theta(points))

    @cached_property
    def search_rows(self) -> GaussianRows:
        """The rows in the form that is quickest to factor at many points."""
        return self.rows.in_bases(self.roots(np.zeros((1, len(self.is_sd)))))

    def _solve(self, points: Matrix) -> tuple[Vector, Factor, Step, Vector]:
        """Return the log density, the factor, the step to the mean and R / σ²."""
        factor, step, misfit = self.search_rows.solve(self.rows.reduced(self.roots(points)))
        variance = self.dispersions(points)
        deviance = self.n * np.log(math.tau * variance) + misfit / variance + factor.log_determinant
        value = self.log_jacobian + self.log_prior(points) - deviance / 2
        value += self.criterion.flat_volume(self.prior, factor)
        return value, factor, step, misfit / variance

    def _likelihood_slopes(
        self, points: Matrix
    ) -> tuple[Vector, Matrix, Factor, Coefficients, Vector]:
        """Return the log density, the likelihood's gradient, the factor, u's mean and R / σ²."""
        value, factor, step, squares = self._solve(points)
        u = step.move.scaled(self.dispersions(points) ** -0.5)
        gradient = chained(self.roots, points, factor.evidence_gradients(u))
        if self.learns_dispersion:
            gradient[:, 0] += squares - self.n
        return value, gradient, factor, u, squares

    def slopes(self, points: Matrix) -> tuple[Vector, Matrix]:
        """Return the log density and its exact gradient."""
        value, gradient, *_ = self._likelihood_slopes(points)
        return value, gradient + differenced(self.log_prior, points)

    def _expansion(self, point: Vector) -> tuple[float, Vector, Matrix]:
        """Return the same at one point, and the average information in place of the Hessian."""
        value, gradient, factor, u, squares = self._likelihood_slopes(point[None])
        information, on_squares = average_information(self.roots, point[None], factor, u)
        if self.learns_dispersion:
            information[0] += on_squares
            information[:, 0] += on_squares
            information[0, 0] += 2 * squares[0]
        return float(value[0]), *self.with_prior(
            point[None], self.log_prior, gradient[0], information
        )

    def log_density_about_first(self, points: Matrix) -> Vector:
        def held_at(point: Matrix) -> tuple[float, list[Held]]:
            (value,), factor, step, _ = self._solve(point)
            return value, [Held(factor, step.move.scaled(self.dispersions(point) ** -0.5))]

        return log_density_about_first(self, held_at, points)

    def evaluate(self, points: Matrix) -> Evaluated:
        if self.cheap or self.structure.innermost is not None:
            values = np.concatenate(self.in_threads(lambda batch: self._solve(batch)[0], points))
            return Evaluated(
                values,
                lambda chosen: self._conditionals(points[chosen], self._solved(points[chosen])[1]),
            )
        # Beside a large dense factor, each node's mean costs far less than to factor a few again.
        values, means = self._solved(points)
        return Evaluated(
            values, lambda chosen: self._conditionals(points[chosen], means.take(chosen))
        )

    def _solved(self, points: Matrix) -> tuple[Vector, Coefficients]:
        """Return the log density and the mean of u, at any number of points."""

        def of_batch(batch: Matrix) -> tuple[Vector, Coefficients]:
            value, _, step, _ = self._solve(batch)
            return value, step.move

        values, means = zip(*self.in_threads(of_batch, points), strict=True)
        return np.concatenate(values), Coefficients.joined(means)

    def _conditionals(self, points: Matrix, means: Coefficients) -> Conditionals:
        roots = self.roots(points)
        mean = self.structure.prior(roots).coefficients(means)
        return Conditionals(self.rows.information, roots, np.sqrt(self.dispersions(points)), mean)

    def mode(self) -> Mode:
        """Find the mode, or the higher of two where a smooth has a rougher one."""
        start = np.where(self.is_sd, math.log(0.6), 0.0)
        mode = self._higher_of_two(resumed(type(self.criterion), start))
        remember(type(self.criterion), mode)
        return mode

    def _higher_of_two(self, start: Vector) -> Mode:
        mode = self._climbed(start)
        if not self.layout.smooths:
            return mode
        (height,), factor, step, _ = self._solve(mode.point[None])
        u = step.move.flat[0] / math.sqrt(self.dispersions(mode.point[None])[0])
        moves = rougher_by(self.prior, factor, u, self.n if self.learns_dispersion else None)
        if not moves.any():
            return mode
        rough = self._climbed(mode.point + np.pad(moves, (int(self.learns_dispersion), 0)))
        return rough if rough.converged and self._solve(rough.point[None])[0][0] > height else mode

    def _climbed(self, start: Vector) -> Mode:
        """Climb from a point, with σ first moved to the root mean square of the residuals."""
        if self.learns_dispersion:
            squares = self._solve(np.append(0.0, start[1:])[None])[3][0]
            start = np.append(max(math.log(squares / self.n + 1e-300) / 2, -10.0), start[1:])
        length = min(max(0.5 / math.sqrt(self.n), 0.01), 0.1)  # under the least posterior sd
        if not self.strategy.cheap_factors:
            return maximise(FromInformation(self._expansion), start, _SEARCH_GAIN, length)
        return maximise(self.by_gradients(self.slopes), start, _SEARCH_GAIN, length)

    def unresolved(self, mode: Mode) -> list[Notice]:
        """Refuse a noise below what cross-products can tell from zero, unless the fit is exact."""
        misfit = self.n * self.dispersions(mode.point[None])[0]
        if not self.learns_dispersion or self.rows.resolves(misfit):
            return []
        group_sds = [np.abs(root).max() for root in self.group_roots(mode.point[None])]
        if max(group_sds, default=0.0) < 1e-3 * self.unit or not self.layout.plain_groups:
            return [FITTED_EXACTLY]
        text = (
            "The groups differ by about a million times the noise or more, which leaves too few "
            "digits to measure it. Take a round value for each group from the response, or fit the "
            "groups as a category."
        )
        if misfit < 1e-14 * self.rows.squares / 4:
            text += " If the response never varies within a group, fit one row for each."
        raise InputError(text)


def require_replicates(layout: Layout, n: float, *, repeats_left_out: bool = False) -> None:
    """Refuse a grouping that has a level for every row."""
    rows = counted(n, "row")
    if repeats_left_out:
        rows += ", not counting exact repeats"
    for group in layout.plain_groups:
        if n <= group.n_levels:
            raise InputError(
                f"{group.name} has {group.n_levels:,} levels in {rows}. With one "
                "row for each level, the spread between them can't be told from the noise. Drop "
                "that group term, or use a coarser grouping."
            )
