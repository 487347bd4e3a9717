"""A fitted regression, whichever method made it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np

from linbayes.core import checks
from linbayes.core.arrays import Array, Matrix, Rows, Vector, affine, is_sparse
from linbayes.core.blocks import map_rows
from linbayes.core.layout import Layout
from linbayes.core.linear.mixture import Mixture, t_cdf, t_variance
from linbayes.core.linear.spread import Spread
from linbayes.core.moments import Moments, check_square_fits
from linbayes.core.notices import Notice
from linbayes.core.priors import NormalInverseGamma
from linbayes.errors import InputError


@dataclass(frozen=True)
class PenaltyPath:
    alphas: Vector
    slopes: Matrix | None  # one row for each alpha
    errors: Vector | None  # the cross-validated or leave-one-out mean squared error


@dataclass(frozen=True)
class ResponseFit:
    """The result for one response. NaN stands for a statistic that is undefined."""

    centred: Vector  # the value at the centre, then the slopes
    coefficients: Vector  # raw, intercept first
    stats: dict[str, float]
    spread: Spread | None = None
    path: PenaltyPath | None = None
    conjugate: NormalInverseGamma | None = None


@dataclass(frozen=True)
class LinearFit:
    centre: Vector
    responses: tuple[ResponseFit, ...]
    n_rows: int
    weight: float
    moments: Moments | None  # what an update starts from
    notices: tuple[Notice, ...] = ()
    no_intervals: str | None = None  # why, where there are none
    no_evidence: str | None = None
    improper: str = ""  # the improper parts of the prior, which models must share to be compared
    spans_constant: bool = False  # with no intercept: whether R² is centred all the same

    def predict(self, x: Rows) -> Matrix:
        """The mean of each response, by column."""
        centred = np.column_stack([response.centred for response in self.responses])
        return map_rows(lambda tile: affine(tile, self.centre, centred), x)

    def require_spreads(self) -> list[Spread]:
        spreads = [response.spread for response in self.responses if response.spread]
        if len(spreads) < len(self.responses):
            raise InputError(self.no_intervals or "This fit has no intervals.")
        return spreads

    def predictive(
        self, x: Rows, wanted: tuple[str, ...], level: float = 0.95, precision: Vector | None = None
    ) -> Array:
        """Shape (rows, responses, values): the mean, then one or two values for each of `wanted`.

        "std" and "interval" are for a new observation, "mean_interval" for its mean.
        """
        level = checks.interval_level(level)
        spreads = [response.spread for response in self.responses]
        if wanted == ("std",):
            spreads = [spread and spread.pooled for spread in spreads]
        work = partial(self._predictive_tile, spreads, wanted, level)
        if precision is not None:
            return work(x, precision[:, None])
        nodes = max(len(spread.weights) if spread else 1 for spread in spreads)
        return map_rows(work, x, width=max(x.shape[1], nodes))

    def _predictive_tile(
        self,
        spreads: list[Spread | None],
        wanted: tuple[str, ...],
        level: float,
        tile: Rows,
        precision: Matrix | float = 1.0,
    ) -> Array:
        # Dense rows are centred once, for both the mean and the spread.
        x, centre = (
            (tile, self.centre) if is_sparse(tile) else (tile - self.centre, 0 * self.centre)
        )
        results = []
        for response, spread in zip(self.responses, spreads, strict=True):
            mean = affine(x, centre, response.centred)
            of_mean = spread.of_rows(x, centre) if spread else _unknown(len(mean))
            of_new = of_mean.plus_noise(spread.noise / precision) if spread else of_mean
            columns = [mean]
            for name in wanted:
                if name == "std":
                    columns.append(of_new.std())
                else:
                    mixture = of_new if name == "interval" else of_mean
                    columns += [mean + offset for offset in mixture.interval(level)]
            results.append(np.column_stack(columns))
        return np.stack(results, axis=1)

    def coefficient_table(self, layout: Layout, level: float, *, tests: bool) -> dict[str, Array]:
        """Columns of shape (responses, terms).

        With `tests`, the error is the classical one; without, it is the posterior sd.
        """
        level = checks.interval_level(level)
        tables = []
        for response in self.responses:
            estimate, spread = response.coefficients, response.spread
            mixture = (
                spread.of_coefficients(layout, self.centre) if spread else _unknown(len(estimate))
            )
            if not tests and spread and spread.sigma > 0:
                mixture.squares[~mixture.squares.any(axis=1)] = np.nan  # a constant column
            lower, upper = mixture.interval(level)
            error = np.sqrt(mixture.squares[:, 0]) if tests else mixture.std()
            table = {
                "estimate": estimate,
                "std_error": error,
                "lower": estimate + lower,
                "upper": estimate + upper,
            }
            if tests:
                table["t_value"] = estimate / np.where(error > 0, error, np.nan)
                table["p_value"] = 2 * t_cdf(-np.abs(table["t_value"]), mixture.dof)
            tables.append(table)
        return {name: np.stack([t[name][layout.reported] for t in tables]) for name in tables[0]}

    def covariance(self, layout: Layout, *, classical: bool) -> Array:
        """Of the raw coefficients: shape (responses, terms, terms)."""
        check_square_fits(layout.n_slopes, "A covariance matrix")
        matrices = []
        for spread in self.require_spreads():
            root = layout.raw(
                spread.root(1.0 if classical else t_variance(spread.dof)), self.centre
            )
            root[np.isnan(spread.of_coefficients(layout, self.centre).squares[:, 0])] = np.nan
            matrices.append(root[layout.reported] @ root[layout.reported].T)
        return np.stack(matrices)

    def sample(self, layout: Layout, n: int, rng: np.random.Generator) -> tuple[Array, Matrix]:
        """Raw coefficients of shape (n, responses, terms), and the noise sd of each."""
        coefficients, sigmas = [], []
        for response, spread in zip(self.responses, self.require_spreads(), strict=True):
            offsets, sigma = spread.draw(n, rng)
            draws = response.coefficients + layout.raw(offsets, self.centre).T
            draws[:, np.isnan(spread.of_coefficients(layout, self.centre).squares[:, 0])] = np.nan
            coefficients.append(draws[:, layout.reported])
            sigmas.append(sigma)
        return np.stack(coefficients, axis=1), np.column_stack(sigmas)


def _unknown(n_rows: int) -> Mixture:
    return Mixture(np.ones(1), np.zeros((n_rows, 1)), np.full((n_rows, 1), np.nan), np.inf)
