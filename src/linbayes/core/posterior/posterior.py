"""The `Posterior` protocol, and the table of estimates that any posterior gives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from linbayes.core.common import checks
from linbayes.core.integration.mixture import Mixture, t_cdf
from linbayes.core.linalg.arrays import Array, Matrix, Vector
from linbayes.core.posterior.components import VarianceComponents
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.layout import Layout


class Posterior(Protocol):
    """The law of [value at the centre, slopes] about its mean: a mixture of Gaussian or t laws.

    Its components are values of the scales. A classical fit is a mixture of one.
    """

    @property
    def weights(self) -> Vector:
        """Of the components."""

    @property
    def dispersions(self) -> Vector:
        """The family's, in each component."""

    @property
    def pooled(self) -> Posterior:
        """One with the same covariance that may be cheaper, which is all that an sd needs."""

    def group_eta(self, rows: Block) -> Vector | float:
        """What the mean effects of their groups add to the rows' linear predictors."""

    def of_rows(self, rows: Block, centre: Vector) -> Mixture:
        """Each row's linear predictor."""

    @property
    def level_means(self) -> list[Matrix]:
        """For each grouping, the mean effects by term and level."""

    def of_sums(self, dense: Matrix, groups: Sequence[Array]) -> Mixture:
        """Weighted sums of the coefficients. Levels past the known ones are new groups.

        Each grouping's weights have shape (sums, terms, levels).
        """

    def draw_with_levels(
        self, n: int, rng: np.random.Generator, n_levels: Sequence[int]
    ) -> tuple[list[Array], VarianceComponents]:
        """Offsets from the mean, draws first: the dense ones, then each grouping's."""

    def estimated_components(self) -> VarianceComponents:
        """In a classical fit: the estimate, then each independent move by one standard error."""

    def of_coefficients(self, layout: Layout, centre: Vector) -> Mixture:
        """Each raw coefficient."""

    def root(self, *, classical: bool) -> Matrix:
        """Of the covariance. A classical one is of the estimates, so a t law doesn't widen it."""

    def draw(self, n: int, rng: np.random.Generator) -> tuple[Matrix, Vector]:
        """Offsets from the mean, by column, and the dispersion of each draw."""


def estimate_table(
    estimate: Vector, spread: Mixture, level: float, *, test: str = "", ratio: str = ""
) -> dict[str, Vector]:
    """With a `test`, "t" or "z", the error is the classical one; without, the posterior sd.

    `ratio` names the exponential of an estimate, where that means something.
    """
    lower, upper = spread.interval(checks.interval_level(level), estimate)
    error = np.sqrt(spread.squares[:, 0]) if test else spread.std()
    table = {"estimate": estimate, "std_error": error, "lower": lower, "upper": upper}
    if test:
        table[f"{test}_value"] = value = estimate / np.where(error > 0, error, np.nan)
        table["p_value"] = 2 * t_cdf(-np.abs(value), spread.dof)
    if ratio:
        with np.errstate(over="ignore"):
            table[ratio] = np.exp(estimate)
            table[f"{ratio}_lower"], table[f"{ratio}_upper"] = np.exp(lower), np.exp(upper)
    if test == "t":
        table["df"] = np.where(np.isnan(error), np.nan, spread.dof)
    return table
