"""A fitted model with K linear predictors, where K may be 1, whichever method made it.

The fit holds the coefficients and their posterior. Its `Outcome` says what those mean for the
response, which may be a number, a class or the time until an event.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np

from linbayes.common.arrays import Array, Matrix, Vector, affine
from linbayes.core.factors.kept_levels import KeptLevels
from linbayes.core.families.family import Family
from linbayes.core.families.gaussian import Gaussian
from linbayes.core.fits import coefficient_priors, draws, tables
from linbayes.core.fits.fit import NOT_CLASSES, Columns, Fit, VarianceTest, with_constant
from linbayes.core.fits.numbers import Numbers
from linbayes.core.fits.outcome import Outcome
from linbayes.core.fits.repeats import Repeats, repeats_notice
from linbayes.core.fits.strategy import Strategy
from linbayes.core.integration.several import RowGaussians
from linbayes.core.posterior.gaussian_mixture import GaussianMixture
from linbayes.core.posterior.posterior import Posterior
from linbayes.core.posterior.predictor import Precision, Predictor
from linbayes.core.posterior.scale_errors import AboutEstimate, for_new_rows
from linbayes.core.posterior.shared_basis import NullSpace, SharedBasis
from linbayes.core.predictive.protocol import Predictive
from linbayes.core.priors.marginals import MarginalPriors
from linbayes.core.priors.stated import NormalInverseGamma
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.clock import Clock
from linbayes.core.summaries.fingerprints import Fingerprints
from linbayes.core.summaries.layout import Layout
from linbayes.core.summaries.levels import LevelMoments
from linbayes.core.summaries.moments import Moments, check_square_fits
from linbayes.core.summaries.stacking import Stacking
from linbayes.errors import InputError

if TYPE_CHECKING:
    from linbayes.core.factors.level_sums import LevelSums
    from linbayes.core.fits.classes import Classes
    from linbayes.core.posterior.hyperparameters import Hyperparameters
    from linbayes.core.posterior.stacked import JointPosterior
    from linbayes.core.predictive.row_effects import RowEffects


def in_periods(clock: Clock, rows: Block) -> Block:
    """Return the rows with each event known only to have come within its period."""
    if rows.bounds is None:
        return rows
    return replace(rows, bounds=clock.within_periods(rows.bounds)[0])


@dataclass(frozen=True)
class PenaltyPath:
    """The slopes of a penalised fit along a sequence of penalties."""

    alphas: Vector
    slopes: Matrix | None  # one row for each alpha
    errors: Vector | None  # the cross-validated or leave-one-out mean squared error


@dataclass(frozen=True)
class ResponseFit:
    """The result for one response. NaN stands for a statistic that is undefined."""

    centred: Vector  # for each predictor in turn: its value at the centre, then its slopes
    coefficients: Vector  # the same in the raw columns, so with intercepts
    stats: dict[str, float]
    posterior: Posterior | None = None
    path: PenaltyPath | None = None
    conjugate: NormalInverseGamma | None = None
    prior: MarginalPriors | None = None  # of the raw coefficients, unless the outcome holds it


@dataclass(frozen=True)
class RegressionFit(Fit):
    """Coefficients about a centre, with their posterior. Only closed forms have several responses.

    With several predictors, `centre` and the coefficients are those of the one design in which
    `stacking` sets them side by side.
    """

    centre: Vector
    responses: tuple[ResponseFit, ...]
    moments: Moments | None  # what an update starts from
    family: Family = field(default_factory=Gaussian)  # of the first predictor
    outcome: Outcome = field(default_factory=Numbers)
    several: Stacking | None = None  # given where there is more than one predictor
    scales: Hyperparameters | None = None  # the hyperparameters of a latent model
    null_space: NullSpace | None = None  # where the posterior itself doesn't hold it
    spans_constant: bool = False  # with no intercept: whether R² is centred all the same
    method: str = ""  # of an iterative fit, in the words of its statistics
    strategy: Strategy | None = None  # of a latent model
    levels: LevelMoments | None = None  # in place of `moments`, where a category is large
    sums: LevelSums | None = None  # in place of `moments`, for a Gaussian response with groups
    # Where the dispersion was estimated with the rest: its log's row of their covariance's root.
    dispersion_root: Vector | None = None
    repeats: Repeats | None = None
    periods: Clock | None = None  # of times whose events are known only to within one
    median_of_mean: bool = False  # whether the mean time is reported by its posterior median
    weight_unit: float = 1.0  # the precision of the row whose dispersion the posterior holds
    link_unit: float = 1.0  # the mean response, under the identity link of a count or an amount
    variance_test: VarianceTest | None = None
    row_effects: RowEffects | None = None  # of new rows, where that test denies the family

    @property
    def regression(self) -> Self:
        return self

    @property
    def classifies(self) -> bool:
        return self.outcome.classes is not None

    @property
    def classes(self) -> Classes:
        """The outcome of a classifier."""
        if (classes := self.outcome.classes) is None:
            raise InputError(NOT_CLASSES)
        return classes

    @property
    def class_weights(self) -> Vector:
        return self.classes.class_weights if self.classifies else np.zeros(0)

    @property
    def of_times(self) -> bool:
        return self.family.of_times

    @property
    def last_times(self) -> Vector | None:
        baseline = self.outcome.baseline
        return None if baseline is None else baseline.last_times

    @property
    def is_widened(self) -> bool:
        return self.row_effects is not None

    @property
    def width(self) -> int:
        return self.outcome.width(self)

    @property
    def n_predictors(self) -> int:
        return 1 if self.several is None else len(self.several.widths)

    @cached_property
    def stacking(self) -> Stacking:
        """How the predictors share the coefficients. A single one has them all."""
        if self.several is not None:
            return self.several
        posterior = self.responses[0].posterior
        groupings = [] if posterior is None else posterior.level_means
        owners = tuple(np.zeros(len(means), np.intp) for means in groupings)
        return Stacking((), (len(self.centre),), owners)

    @cached_property
    def whole_family(self) -> Family:
        """The family that takes all the predictors."""
        return self.outcome.whole_family(self)

    @property
    def posterior(self) -> GaussianMixture:
        """The posterior of a latent model's one response."""
        return cast(GaussianMixture, self.responses[0].posterior)

    @cached_property
    def joint(self) -> JointPosterior:
        """The joint posterior of each row's predictors, in a latent model."""
        from linbayes.core.posterior.stacked import JointPosterior

        return JointPosterior(self.posterior, self.predictors()[0])

    def require_posteriors(self) -> list[Posterior]:
        """Return each response's posterior, and refuse a fit that has none."""
        posteriors = [response.posterior for response in self.responses if response.posterior]
        if len(posteriors) < len(self.responses):
            raise InputError(self.no_intervals or "This fit has no intervals.")
        return posteriors

    def require_moments(self, purpose: str) -> Moments:
        """Return the rows' moments. `purpose` ends the error's sentence, if none were kept."""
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

    def conjugates(self) -> list[NormalInverseGamma]:
        return [response.conjugate for response in self.responses if response.conjugate]

    def predictors(self) -> list[Predictor]:
        """Return the linear predictors of each response."""
        return list(map(self._predictor, self.responses))

    def _predictor(self, response: ResponseFit) -> Predictor:
        """Return one response's linear predictors."""
        null_space = self.null_space
        if null_space is None and response.posterior is not None:
            null_space = response.posterior.null_space
        if null_space is not None and null_space.variances is not None:
            null_space = None  # a prior determines those directions
        centred = response.centred.reshape(self.n_predictors if self.stacking.shared else 1, -1)
        return Predictor(
            family=self._typical_family(response),
            centre=self.centre[: centred.shape[1] - 1],
            centred=centred,
            posterior=response.posterior,
            classical=self.classical,
            contrasts=self.outcome.contrasts(),
            stacking=self.stacking,
            shift=self.centre,
            null_space=null_space,
            precision=self.row_precisions,
            median_of_mean=self.median_of_mean,
            row_effects=self.row_effects,
            noise_shape=self.outcome.noise_shape,
            visits=visits.covariance if (visits := self.outcome.visit_noise) else None,
        )

    def _typical_family(self, response: ResponseFit) -> Family:
        """Return the family of all the predictors, at a typical dispersion.

        That is a classical estimate, or the geometric mean over the posterior.
        """
        family: Family = self.whole_family
        posterior = response.posterior
        if self.n_predictors > 1:  # the outcome has set it
            return family
        if self.classical and family.dispersion_parameter and not family.link.linear:
            # This is the likelihood's own dispersion, which the errors rest on.
            reported = family.dispersion_parameter.dispersion(
                response.stats[family.dispersion_parameter.name]
            )
            return family.at(reported / self.weight_unit)
        if posterior is None:
            return family
        with np.errstate(divide="ignore"):
            return family.at(float(np.exp(posterior.weights @ np.log(posterior.dispersions))))

    def weight_precisions(self, rows: Block) -> Precision:
        """Return what the rows' weights divide the posterior's dispersion by."""
        if self.precisions and rows.weight is not None:
            return rows.weight / self.weight_unit
        return np.inf if self.known_errors else 1 / self.weight_unit

    def row_precisions(self, rows: Block) -> Precision:
        """Return `weight_precisions`, times any further factor that the outcome gives each row."""
        return self.outcome.row_precisions(self, rows)

    def row_dispersions(self, dispersions: Vector, rows: Block) -> Array:
        """Divide the posterior's dispersions by the precisions: by row, if the rows have any."""
        precision = self.weight_precisions(rows)
        return dispersions / (np.reshape(precision, (-1, 1)) if np.ndim(precision) else precision)

    @cached_property
    def _centred(self) -> Matrix:
        """The centred coefficients, with a column for each response."""
        return np.column_stack([response.centred for response in self.responses])

    def eta(self, rows: Block, centre: Vector | None = None) -> Matrix:
        """Return the mean of a single predictor: shape (rows, responses).

        Rows that are centred already pass a `centre` of zeros.
        """
        centre = self.centre if centre is None else centre
        eta = rows.plus_offset(affine(rows.x, centre, self._centred))
        if rows.groups:
            eta[:, 0] += self.require_posteriors()[0].group_eta(rows)
        return eta

    def linear_predictor(self, rows: Block, response: int) -> Vector:
        """Return the mean of one response's single predictor."""
        return self.eta(rows)[:, response]

    def row_gaussians(self, rows: Block) -> RowGaussians:
        """Return the posterior of each row's predictors, for a fit of one response."""
        if self.n_predictors > 1:
            return self.joint.of_rows(rows)[0]
        errors = self.require_posteriors()[0].of_rows(rows, self.centre)
        means = self.linear_predictor(rows, 0) + errors.offsets.T
        return RowGaussians(errors.weights, means[..., None], errors.squares.T[..., None, None])

    @cached_property
    def over_scales(self) -> Self | None:
        """The fit averaged over its hyperparameters, or None if it keeps no such average.

        A classical fit keeps one where its estimates of them are poorly known.
        """
        response = self.responses[0]
        averaged = for_new_rows(response.posterior)
        if averaged is response.posterior:
            return None
        assert isinstance(averaged, AboutEstimate)
        gap = (averaged.mean - averaged.estimate.mean).plain(len(response.centred))[0]
        averaged = replace(averaged, recentred=True)
        response = replace(response, centred=response.centred + gap, posterior=averaged)
        return replace(self, responses=(response,), classical=False, dispersion_root=None)

    def as_fitted(self, rows: Block) -> Block:
        return rows if self.periods is None else in_periods(self.periods, rows)

    def predict(self, rows: Block) -> Matrix:
        return self.outcome.predict(self, rows)

    def predictives(self, rows: Block, *, pooled: bool = False) -> list[Predictive]:
        """Return each response's predictive distribution. Weights count if they are precisions.

        `pooled` distributions are cheaper, and right in their mean and sd alone.
        """
        return self.outcome.predictives(self, rows, pooled)

    def log_proba(self, rows: Block, priors: Vector | None = None) -> Matrix:
        return self.classes.log_proba(self, rows, priors)

    def proba_interval(self, rows: Block, level: float, priors: Vector | None = None) -> Array:
        """Return equal-tailed intervals for each class probability: shape (rows, classes, 2)."""
        return self.classes.proba_interval(self.over_scales or self, rows, level, priors)

    def curves(self, rows: Block, response: int, n: int, rng: np.random.Generator) -> Matrix:
        return draws.curves(self, rows, response, n, rng)

    def sample(self, layout: Layout, n: int, rng: np.random.Generator) -> Columns:
        return self.outcome.sample(self, layout, n, rng)

    def draws(self, layout: Layout, n: int, rng: np.random.Generator) -> tuple[Array, Matrix]:
        """Return raw coefficients of shape (n, responses, terms), and the dispersion of each."""
        return draws.coefficient_draws(self, self.stacking.whole(layout), n, rng)

    def laid_out(self, layout: Layout) -> Layout:
        """Return the formula's layout, with the coefficients of any further predictors."""
        if self.stacking.shared:  # the classes' coefficients are reported under the same names
            return self.stacking.with_class_groups(layout) if layout.groups else layout
        return self.stacking.whole(layout)

    def statistics(self, layout: Layout) -> list[dict[str, Any]]:
        """Return the statistics of each response, by name."""
        shared = tables.fit_statistics(self, layout)
        return [
            self.outcome.statistics(self, layout, response.stats | shared)
            for response in self.responses
        ]

    def coefficients(self, layout: Layout, level: float) -> Columns:
        return self.outcome.coefficients(self, layout, level)

    def coefficient_priors(self, layout: Layout) -> Columns | None:
        """Return the marginal prior `mean` and `sd` for each row of `coefficients`.

        They are in the user's units, at the fitted hyperparameters and after any widening. A flat
        prior has an infinite sd. Cut points have the prior from before they are put in order. The
        result is None for a fit with no prior or no posterior, or from a file that lacks them.
        """
        return coefficient_priors.table(self, layout)

    def parts(self, layout: Layout, level: float) -> dict[str, Columns]:
        return self.outcome.parts(self, layout, level)

    def tables(self, layout: Layout, level: float) -> dict[str, Columns]:
        return tables.summary_tables(self, layout, level)

    def test_ranks(self) -> dict[str, float]:
        return {} if self.scales is None else self.scales.edf | self.scales.test_ranks

    def group_scales(self, layout: Layout, level: float) -> Columns:
        """Return the sds and correlations of the groups' effects, and then of any visits."""
        assert self.scales is not None
        table: Columns = self.scales.table(layout, level)
        if (visits := self.outcome.visit_noise) is None:
            return table
        of_visits = visits.scale_table(layout, level)
        return {name: [*column, *of_visits[name]] for name, column in table.items()}

    def group_effects(self, layout: Layout, level: float) -> Columns:
        """Return the effects of each level of each grouping."""
        return tables.group_effects(self, self.stacking.whole(layout), level)

    def raw_offsets(self, layout: Layout, posterior: Posterior, centred: Matrix) -> Matrix:
        """Turn columns of centred offsets into the reported raw ones, NaN where undetermined."""
        raw = layout.raw(centred, self.centre)
        raw[np.isnan(posterior.of_coefficients(layout, self.centre).squares[:, 0])] = np.nan
        return raw[layout.reported]

    def covariance(self, layout: Layout) -> Array:
        """Return the covariance of the raw coefficients: shape (responses, terms, terms)."""
        layout = self.stacking.whole(layout)
        check_square_fits(layout.n_slopes, "A covariance matrix")
        roots = (
            self.raw_offsets(layout, posterior, posterior.root(classical=self.classical))
            for posterior in self.require_posteriors()
        )
        return np.stack([root @ root.T for root in roots])

    def with_family(self, family: Family) -> Self:
        return replace(self, family=family.in_units(self.link_unit))

    def with_posterior(self, posterior: Posterior) -> Self:
        """Give a fit of one response another posterior."""
        (response,) = self.responses
        return replace(self, responses=(replace(response, posterior=posterior),))

    def with_root(self, response: int, root: Matrix, dof: float | None) -> Self:
        """Give one response the covariance root @ root.T and, if given, degrees of freedom."""
        responses = list(self.responses)
        old = self.require_posteriors()[response]
        # A prior's variance in the directions that no row reaches is in the root already.
        unseen = old.null_space if old.null_space and old.null_space.variances is None else None
        new = SharedBasis.single(root, 1.0, dof or old.dof, unseen)
        new = replace(new, dispersions=np.array([old.weights @ old.dispersions]))
        responses[response] = replace(responses[response], posterior=new, conjugate=None)
        return replace(self, responses=tuple(responses))

    def with_statistics(self, added: Sequence[dict[str, float]]) -> Self:
        """Return the fit with these statistics added or replaced, for each response."""
        responses = (
            replace(response, stats=response.stats | stats)
            for response, stats in zip(self.responses, added, strict=True)
        )
        return replace(self, responses=tuple(responses))

    def with_trials(self, doubled: int, log_ways: float) -> Self:
        fit = self.with_statistics([with_constant(self.responses[0].stats, log_ways)])
        return replace(fit, n_rows=self.n_rows - doubled)

    def of_levels(self, kept: KeptLevels) -> Self:
        """Return this fit with the marginal posterior of some levels, to draw from."""
        return self.with_posterior(self.posterior.of_levels(kept))

    def with_family_variance(self) -> Self:
        """Return the fit with its family's own variance, as far as that is kept."""
        if not self.is_widened:
            return self
        fit = replace(self, row_effects=None)
        if (mixture := self.require_posteriors()[0].as_mixture) is not None:
            return fit.with_posterior(replace(mixture, stretch=None))
        return fit

    def counting_repeats_once(self, distinct: Fingerprints) -> Self:
        """Make a fit to the distinct rows say that it is, and report the size of all the rows."""
        notices = repeats_notice(distinct, self.precisions), *self.notices
        weight = float(distinct.weights.sum())
        return replace(self, n_rows=distinct.n_rows, weight=weight, notices=notices)
