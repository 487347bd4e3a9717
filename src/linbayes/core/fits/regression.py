"""A fitted regression, whichever method made it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self, cast

import numpy as np

from linbayes.core.decision.loss import log_of
from linbayes.core.families.family import Law, Regression
from linbayes.core.families.gaussian import Gaussian
from linbayes.core.families.lifetime_laws import InPeriods, MeanAtEstimates, MedianOfMean
from linbayes.core.families.row_effects import RowEffects
from linbayes.core.fits.fit import Columns, Fit, VarianceTest, drawn, stacked
from linbayes.core.fits.repeats import Repeats, repeats_notice
from linbayes.core.integration.mixture import Mixture
from linbayes.core.integration.several import RowGaussians
from linbayes.core.linalg.arrays import Array, Matrix, Vector, affine, is_sparse
from linbayes.core.posterior.posterior import Posterior, estimate_table
from linbayes.core.posterior.predictor import Predictor
from linbayes.core.posterior.scale_errors import AboutEstimate, for_new_rows
from linbayes.core.posterior.shared_basis import SharedBasis
from linbayes.core.priors.stated import NormalInverseGamma
from linbayes.core.summaries.blocks import Block, map_rows
from linbayes.core.summaries.clock import Clock
from linbayes.core.summaries.fingerprints import Fingerprints
from linbayes.core.summaries.layout import Layout
from linbayes.core.summaries.levels import LevelMoments
from linbayes.core.summaries.moments import Moments, check_square_fits
from linbayes.errors import InputError


def in_periods(clock: Clock, rows: Block) -> Block:
    """Return the rows with each event known only to have come within its period."""
    if rows.bounds is None:
        return rows
    return replace(rows, bounds=clock.within_periods(rows.bounds)[0])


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
    posterior: Posterior | None = None
    path: PenaltyPath | None = None
    conjugate: NormalInverseGamma | None = None


@dataclass(frozen=True)
class RegressionFit(Fit):
    centre: Vector
    responses: tuple[ResponseFit, ...]
    moments: Moments | None  # what an update starts from
    family: Regression = field(default_factory=Gaussian)
    spans_constant: bool = False  # with no intercept: whether R² is centred all the same
    method: str = ""  # of an iterative fit
    levels: LevelMoments | None = None  # in place of `moments`, where a category is large
    # Where the dispersion was estimated with the rest: its log's row of their covariance's root.
    dispersion_root: Vector | None = None
    repeats: Repeats | None = None
    periods: Clock | None = None  # of times whose events are known only to within one
    median_of_mean: bool = False  # whether the mean time is reported by its posterior median
    weight_unit: float = 1.0  # the precision of the row whose dispersion the posterior holds
    variance_test: VarianceTest | None = None
    row_effects: RowEffects | None = None  # of new rows, where that test denies the family

    @property
    def is_widened(self) -> bool:
        return self.row_effects is not None

    def statistics(self, layout: Layout) -> list[dict[str, Any]]:
        more: dict[str, Any] = {}
        if not layout.intercept and "r_squared" in self.responses[0].stats:
            more["r_squared_centred"] = self.spans_constant
        if self.variance_test is not None and self.is_widened:
            more["variance_ratio"] = self.variance_test.ratio
        if self.method:
            converged = all(notice.kind != "convergence" for notice in self.notices)
            more |= {"converged": converged, "method": self.method}
        return [response.stats | more for response in self.responses]

    def conjugates(self) -> list[NormalInverseGamma]:
        return [response.conjugate for response in self.responses if response.conjugate]

    @cached_property
    def _centred(self) -> Matrix:
        return np.column_stack([response.centred for response in self.responses])

    def predictors(self) -> list[Predictor]:
        return list(map(self._predictor, self.responses))

    def _predictor(self, response: ResponseFit) -> Predictor:
        family, posterior = self.family, response.posterior
        if self.classical and family.spread and not family.link.linear:
            # The likelihood's own, which its errors rest on.
            reported = family.spread.dispersion(response.stats[family.spread.name])
            family = family.at(reported / self.weight_unit)
        elif posterior is not None:
            family = family.at(float(np.exp(posterior.weights @ log_of(posterior.dispersions))))
        null_space = getattr(posterior, "null_space", None)
        null_space = None if null_space is None or null_space.variances is not None else null_space
        parts = self.centre, response.centred[None], posterior, self.classical, np.ones((1, 1))
        return Predictor(
            family,
            *parts,
            null_space,
            self._precision,
            median_of_mean=self.median_of_mean,
            row_effects=self.row_effects,
        )

    def as_fitted(self, rows: Block) -> Block:
        return rows if self.periods is None else in_periods(self.periods, rows)

    def _precision(self, rows: Block) -> Any:
        if self.precisions and rows.weight is not None:
            return rows.weight / self.weight_unit
        return np.inf if self.known_errors else 1 / self.weight_unit

    def _row_dispersions(self, dispersions: Vector, rows: Block) -> Array:
        """Divide the posterior's dispersions by the precisions: by row, if the rows have any."""
        precision = RegressionFit._precision(self, rows)
        return dispersions / (precision[:, None] if np.ndim(precision) else precision)

    def with_root(self, at: int, root: Matrix, dof: float | None) -> Self:
        responses, old = list(self.responses), cast(SharedBasis, self.responses[at].posterior)
        # A prior's spread in the directions that no row reaches is in the root already.
        unseen = old.null_space if old.null_space and old.null_space.variances is None else None
        new = SharedBasis.single(root, 1.0, dof or old.dof, unseen)
        new = replace(new, dispersions=np.array([old.weights @ old.dispersions]))
        responses[at] = replace(responses[at], posterior=new, conjugate=None)
        return replace(self, responses=tuple(responses))

    def with_statistics(self, each: Sequence[dict[str, float]]) -> Self:
        pairs = zip(self.responses, each, strict=True)
        return replace(self, responses=tuple(replace(r, stats=r.stats | new) for r, new in pairs))

    def linear_predictor(self, rows: Block, at: int) -> Vector:
        """The mean of one response's linear predictor."""
        return self._eta(rows, self.centre)[:, at]

    def _eta(self, rows: Block, centre: Vector) -> Matrix:
        eta = rows.plus_offset(affine(rows.x, centre, self._centred))
        if rows.groups:
            eta[:, 0] += self.require_posteriors()[0].group_eta(rows)
        return eta

    def predict(self, rows: Block) -> Matrix:
        plug_in = self.family.link.linear or (self.classical and not rows.groups)
        if self.family.of_times or not plug_in:
            return map_rows(lambda piece: self.laws(piece)[0].mean[:, None], rows, width=self.width)
        eta = map_rows(partial(self._eta, centre=self.centre), rows)
        # An infinite column must show in the result, where the estimators look for it.
        return self.family.link.inverse(eta if self.family.link.linear else eta + 0 * eta)

    @property
    def width(self) -> int:
        counts = (len(each.posterior.dispersions) for each in self.responses if each.posterior)
        return max(len(self.levels.shift if self.levels else self.centre), 32, *counts)

    def require_posteriors(self) -> list[Posterior]:
        found = [response.posterior for response in self.responses if response.posterior]
        if len(found) < len(self.responses):
            raise InputError(self.no_intervals or "This fit has no intervals.")
        return found

    def require_moments(self, purpose: str) -> Moments:
        if self.levels is not None:
            return self.levels.expanded()
        if self.moments is None:
            raise InputError(f"This fit was too wide to keep a summary, so it {purpose}.")
        return self.moments

    def moments_of_all_rows(self) -> Moments:
        """Return what an update starts from, in which a repeated row counts every time."""
        if self.repeats is not None and isinstance(self.repeats.all_rows, Moments):
            return self.repeats.all_rows
        return self.require_moments("can't be updated")

    def counting_repeats_once(self, distinct: Fingerprints) -> Self:
        """Make a fit to the distinct rows say that it is, and report the size of all the rows."""
        notices = repeats_notice(distinct, self.precisions), *self.notices
        weight = float(distinct.weights.sum())
        return replace(self, n_rows=distinct.n_rows, weight=weight, notices=notices)

    def laws(self, rows: Block, *, pooled: bool = False) -> list[Law]:
        """`pooled` laws are cheaper, and right in their mean and sd alone."""
        laws: list[Any] = self._laws(rows, pooled)
        if self.row_effects is not None:
            family, dispersions = (
                self.predictors()[0].family,
                self.require_posteriors()[0].dispersions,
            )
            parts = self.row_gaussians(rows), dispersions, self._precision(rows), laws[0]
            return [self.row_effects.law(family, *parts)]
        if self._has_own_errors and (averaged := self.over_scales) is not None:
            laws = [MeanAtEstimates(averaged.laws(rows)[0], laws[0])]
        if self.periods is not None:
            laws = [InPeriods(laws[0], self.periods)]
        return [MedianOfMean(laws[0])] if self.median_of_mean else laws

    def row_gaussians(self, rows: Block) -> RowGaussians:
        """Return the posterior of each row's predictors, for a fit of one response."""
        spread = self.require_posteriors()[0].of_rows(rows, self.centre)
        means = self.linear_predictor(rows, 0) + spread.offsets.T
        return RowGaussians(spread.weights, means[..., None], spread.squares.T[..., None, None])

    @property
    def _has_own_errors(self) -> bool:
        """Whether a classical law takes its errors at the estimates, whatever its posterior."""
        return self.family.of_times

    @cached_property
    def over_scales(self) -> Self | None:
        """The same model averaged over its scales, where a classical fit leaves those in doubt."""
        response = self.responses[0]
        estimate, averaged = response.posterior, for_new_rows(response.posterior)
        if averaged is estimate:
            return None
        assert isinstance(averaged, AboutEstimate)
        gap = (averaged.mean - averaged.estimate.mean).plain(len(response.centred))[0]
        averaged = replace(averaged, recentred=True)
        response = replace(response, centred=response.centred + gap, posterior=averaged)
        return replace(self, responses=(response,), classical=False, dispersion_root=None)

    def _laws(self, rows: Block, pooled: bool) -> list[Law]:
        centre, laws = self.centre, []
        if not is_sparse(rows.x):  # dense rows are centred once, for the mean and the spread
            rows, centre = replace(rows, x=rows.x - centre), 0 * centre
        for response, eta in zip(self.responses, self._eta(rows, centre).T, strict=True):
            spread, dispersion = Mixture.single(np.full(len(rows), np.nan)), np.ones(1)
            if (posterior := response.posterior) is not None:
                posterior = posterior.pooled if pooled else posterior
                if not self._has_own_errors:
                    posterior = for_new_rows(posterior)
                spread, dispersion = posterior.of_rows(rows, centre), posterior.dispersions
            laws.append(self._law(rows, eta, spread, self._row_dispersions(dispersion, rows)))
        return laws

    def _law(self, rows: Block, eta: Vector, spread: Mixture, dispersion: Array) -> Law:
        if not (self.family.of_times and self.dispersion_root is not None):
            return self.family.law(eta, spread, dispersion, plug_in=self.classical)
        # As in a Cox model, probabilities are at the estimates. But a new group has its spread.
        known = spread if rows.groups else Mixture.single(0 * spread.squares[:, 0])
        law: Any = self.family.law(eta, known, dispersion, plug_in=not rows.groups)
        return cast(Law, replace(law, errors=self._errors(rows, spread, dispersion)))

    def _errors(self, rows: Block, spread: Mixture, dispersion: Array) -> tuple[Mixture, Vector]:
        """Two components, which have the joint errors of η and of the log dispersion."""
        assert self.dispersion_root is not None
        sd, signs = float(np.linalg.norm(self.dispersion_root)), np.array([-1.0, 1.0])
        root = self.require_posteriors()[0].root(classical=True)[:, : len(self.dispersion_root)]
        centre = self.centre if is_sparse(rows.x) else 0 * self.centre
        moves = affine(rows.x, centre, root @ self.dispersion_root / sd)[:, None]
        squares = np.repeat(np.maximum(spread.squares - moves**2, 0.0), 2, axis=1)
        errors = Mixture(np.full(2, 0.5), moves * signs, squares, spread.dof)
        return errors, dispersion * np.exp(sd * signs)

    def curves(self, rows: Block, at: int, n: int, rng: np.random.Generator) -> Matrix:
        if self.classical or (posterior := self.responses[at].posterior) is None:
            return super().curves(rows, at, n, rng)
        offsets = affine(rows.x, self.centre, posterior.draw(n, rng)[0])
        return self.family.link.inverse(self.linear_predictor(rows, at)[:, None] + offsets)

    def _spread_of(self, layout: Layout, response: ResponseFit) -> Mixture:
        """Of each raw coefficient."""
        if response.posterior is None:
            return Mixture.single(np.full(len(response.coefficients), np.nan))
        spread = response.posterior.of_coefficients(layout, self.centre)
        if not self.classical and response.posterior.dispersions.any():
            fixed = ~(spread.squares.any(axis=1) | spread.offsets.any(axis=1))
            spread.squares[fixed] = np.nan  # a constant column
        return spread

    def _estimates(
        self, layout: Layout, response: ResponseFit, level: float, ratio: str
    ) -> Columns:
        spread, joint = self._spread_of(layout, response), self.dispersion_root is not None
        by_t = (self.family.spread and not joint) or np.isfinite(spread.dof).any()
        test = ("t" if by_t else "z") if self.classical else ""
        table = estimate_table(response.coefficients, spread, level, test=test, ratio=ratio)
        for name in (name for name in table if ratio and name.startswith(ratio)):
            table[name][layout.cuts] = np.nan
        return table

    def coefficients(self, layout: Layout, level: float) -> Columns:
        each = (
            self._estimates(layout, own, level, self.family.link.ratio) for own in self.responses
        )
        tables = [{name: table[name][layout.reported] for name in table} for table in each]
        return stacked(layout.terms, tables, "response", layout.outcomes)

    def _raw(self, layout: Layout, posterior: Posterior, centred: Matrix) -> Matrix:
        """The reported rows of raw coefficients, NaN where the data leaves them undetermined."""
        raw = layout.raw(centred, self.centre)
        raw[np.isnan(posterior.of_coefficients(layout, self.centre).squares[:, 0])] = np.nan
        return raw[layout.reported]

    def covariance(self, layout: Layout) -> Array:
        """Of the raw coefficients: shape (responses, terms, terms)."""
        check_square_fits(layout.n_slopes, "A covariance matrix")
        roots = (
            self._raw(layout, p, p.root(classical=self.classical))
            for p in self.require_posteriors()
        )
        return np.stack([root @ root.T for root in roots])

    def draws(self, layout: Layout, n: int, rng: np.random.Generator) -> tuple[Array, Matrix]:
        """Raw coefficients of shape (n, responses, terms), and the dispersion of each."""
        coefficients, dispersions = [], []
        for response, posterior in zip(self.responses, self.require_posteriors(), strict=True):
            offsets, dispersion = posterior.draw(n, rng)
            coefficients.append(
                response.coefficients[layout.reported] + self._raw(layout, posterior, offsets).T
            )
            dispersions.append(dispersion)
        return np.stack(coefficients, axis=1), np.column_stack(dispersions)

    def sample(self, layout: Layout, n: int, rng: np.random.Generator) -> Columns:
        draws, dispersions = self.draws(layout, n, rng)
        return drawn(layout.terms, draws, "response", layout.outcomes, **self._named(dispersions))

    def _named(self, dispersions: Array) -> Columns:
        spread = self.family.spread
        return (
            {spread.name: spread.value(self.weight_unit * dispersions.ravel())}
            if spread and not self.known_errors
            else {}
        )
