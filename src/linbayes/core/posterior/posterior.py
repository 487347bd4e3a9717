"""The `Posterior` protocol, and the table of estimates that any posterior gives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

import numpy as np

from linbayes.common import checks
from linbayes.common.arrays import Array, Matrix, Vector
from linbayes.core.integration.mixture import Mixture, t_cdf
from linbayes.core.posterior.components import VarianceComponents
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.layout import Layout

if TYPE_CHECKING:
    from linbayes.core.posterior.gaussian_mixture import GaussianMixture
    from linbayes.core.posterior.imputations import RubinsRules
    from linbayes.core.posterior.shared_basis import NullSpace


class Posterior(Protocol):
    """The distribution of [value at the centre, slopes] about its mean: a Gaussian or t mixture.

    Its components stand for values of the hyperparameters. A classical fit is a mixture of one.
    These coefficients are called dense, as against the effects of groups. The raw coefficients are
    the same in the user's columns, with an intercept in place of the value at the centre.
    """

    @property
    def weights(self) -> Vector:
        """The weights of the components."""

    @property
    def dispersions(self) -> Vector:
        """The family's dispersion in each component."""

    @property
    def dof(self) -> float:
        """The degrees of freedom that all its components have. They are infinite for Gaussians."""

    @property
    def as_mixture(self) -> GaussianMixture | None:
        """This posterior as a latent model's, which alone can have groups, if it is one."""

    @property
    def null_space(self) -> NullSpace | None:
        """The directions of the slopes that the rows don't reach, if it keeps those apart."""

    @property
    def has_large_root(self) -> bool:
        """Whether `root` is far larger than what is stored, so that rows should ask `of_rows`."""

    @property
    def pooled(self) -> Posterior:
        """A posterior with the same covariance, which may be cheaper and is all an sd needs."""

    def group_eta(self, rows: Block) -> Vector | float:
        """Return what the mean effects of their groups add to the rows' linear predictors."""

    def of_rows(self, rows: Block, centre: Vector) -> Mixture:
        """Return the distribution of each row's linear predictor about its mean."""

    @property
    def level_means(self) -> list[Matrix]:
        """The mean effects of each grouping, by term and level."""

    def of_sums(self, dense: Matrix, groups: Sequence[Array]) -> Mixture:
        """Return the distribution of weighted sums of the coefficients, about their means.

        Each grouping's weights have shape (sums, terms, levels). Levels past the known ones are
        new groups.
        """

    def draw_with_levels(
        self, n: int, rng: np.random.Generator, n_levels: Sequence[int]
    ) -> tuple[list[Array], VarianceComponents]:
        """Draw offsets from the mean, on the first axis: the dense ones, then each grouping's."""

    def estimated_components(self) -> VarianceComponents:
        """Return a classical estimate, and then the same perturbed by each independent error."""

    def of_coefficients(self, layout: Layout, centre: Vector) -> Mixture:
        """Return the distribution of each raw coefficient about its mean."""

    def root(self, *, classical: bool) -> Matrix:
        """Return a root of the covariance. A classical one is not widened by a t distribution."""

    def draw(self, n: int, rng: np.random.Generator) -> tuple[Matrix, Vector]:
        """Return offsets from the mean, by column, and the dispersion of each draw."""

    def with_imputations(self, posteriors: Sequence[Posterior], rubin: RubinsRules) -> Posterior:
        """Pool the posteriors of several imputations, which include this one, by Rubin's rules."""


def estimate_table(
    estimate: Vector, errors: Mixture, level: float, *, test: str = "", ratio: str = ""
) -> dict[str, Vector]:
    """Tabulate estimates with their errors and intervals.

    With a `test`, "t" or "z", the error is the classical one, and otherwise the posterior sd.
    `ratio` names the exponential of an estimate, where that means something.
    """
    lower, upper = errors.interval(checks.interval_level(level), estimate)
    error = np.sqrt(errors.squares[:, 0]) if test else errors.std()
    table = {"estimate": estimate, "std_error": error, "lower": lower, "upper": upper}
    if test:
        table[f"{test}_value"] = value = estimate / np.where(error > 0, error, np.nan)
        table["p_value"] = 2 * t_cdf(-np.abs(value), errors.dof)
    if ratio:
        with np.errstate(over="ignore"):
            table[ratio] = np.exp(estimate)
            table[f"{ratio}_lower"], table[f"{ratio}_upper"] = np.exp(lower), np.exp(upper)
    if test == "t":
        table["df"] = np.where(np.isnan(error), np.nan, errors.dof)
    return table
