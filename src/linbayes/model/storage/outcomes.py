"""The records of what a regression predicts: numbers, classes or times to an event."""

from typing import Literal

from linbayes.core.fits.classes import TwoClasses
from linbayes.core.fits.hazards import CoxBaseline, PiecewiseBaseline
from linbayes.core.fits.history import History
from linbayes.core.fits.many_classes import ManyClasses
from linbayes.core.fits.numbers import Numbers
from linbayes.core.summaries.clock import Clock
from linbayes.core.summaries.varying import VaryingRatios
from linbayes.model.storage.posteriors import HyperparametersRecord
from linbayes.model.storage.priors import NormalPriorRecord
from linbayes.model.storage.records import Floats, Integers, Record


class OutcomeRecord(Record, tag_field="kind"):
    """Any of the kinds of outcome."""


class NumbersRecord(OutcomeRecord, tag="numbers"):
    """A number whose family has one linear predictor."""

    holds = Numbers


class NoiseShapeRecord(Record):
    """A mixture of normals, with a mean of 0 and a variance of 1."""

    holds = "linbayes.core.predictive.noise_shape:NoiseShape"

    weights: Floats
    means: Floats
    variances: Floats


class ResidualNoiseRecord(OutcomeRecord, tag="residual_noise"):
    """A Gaussian fit whose new rows have the noise of its left-out residuals.

    A row has a log factor g: `log_sd` on [1, its columns less `centre`], plus `heights`
    interpolated at its mean between `knots`, and held within `limits`. With f = exp(2 g), its noise
    variance is the fit's times the larger of f + (f - 1) `mean_error` and f / 4.
    """

    holds = "linbayes.core.fits.residual_noise:ResidualNoise"

    centre: Floats
    log_sd: Floats
    knots: Floats
    heights: Floats
    limits: Floats
    mean_error: float
    shape: NoiseShapeRecord


class VisitCovarianceRecord(Record):
    """The covariance of a subject's visits. A classical one has its change on each error axis."""

    holds = "linbayes.core.posterior.visit_covariance:VisitCovariance"

    matrix: Floats
    changes: Floats | None


class VisitsRecord(OutcomeRecord, tag="visits"):
    """A number at repeated visits, whose covariance the posterior's dispersions multiply.

    `scales` has each visit's sd and then each pair's correlation, and no dispersion. `attendance`
    counts the subjects at each visit.
    """

    holds = "linbayes.core.fits.visit_noise:VisitNoise"

    covariance: VisitCovarianceRecord
    scales: HyperparametersRecord
    n_subjects: int
    attendance: Integers


class DistributionalRecord(OutcomeRecord, tag="distributional"):
    """A number with a further predictor for its noise, zeros, ends or power.

    A Tweedie dispersion is for the response in `response_unit`.
    """

    holds = "linbayes.core.fits.distributional:Distributional"

    response_unit: float


class HistoryRecord(Record):
    """The objective and the relative Newton decrement at each iteration of the solver."""

    holds = History

    objective: list[float]
    decrement: list[float]


class ClassesRecord(OutcomeRecord):
    """The keys that every kind of classes has."""

    class_weights: Floats
    predictive: Literal["quadrature", "probit", "plugin"]


class NominalClassesRecord(ClassesRecord):
    """The keys of classes that have no order."""

    prior: NormalPriorRecord | None
    history: HistoryRecord
    converged: bool | None
    undetermined: Integers


class TwoClassesRecord(NominalClassesRecord, tag="two_classes"):
    """Two classes.

    A fit without hyperparameters has its first prior, its solver's history and the places of any
    coefficients that the rows leave undetermined.
    """

    holds = TwoClasses


class ManyClassesRecord(NominalClassesRecord, tag="many_classes"):
    """Three or more classes, whose scores are `coding` times the predictors.

    Each Gaussian is averaged over `n_points`, whose quantiles follow NumPy's `quantile_rule`.
    Rows whose predictors have a total variance under `full_rule_variance` get fewer points. The
    other keys are as for two classes.
    """

    holds = ManyClasses

    coding: Floats
    n_points: int
    quantile_rule: Literal["hazen", "linear"]
    full_rule_variance: float


class OrderedClassesRecord(ClassesRecord, tag="ordered_classes"):
    """Ordered classes, whose last predictors are minus the cut points."""

    holds = "linbayes.core.fits.ordered_classes:OrderedClasses"


class ClockRecord(Record):
    """The clock by which exposure is measured.

    It jumps by one of `lengths` at each time in `steps`, and runs between them if it is
    `continuous`. It stands still in each row of `unwatched`: a stratum's number, a start, a stop.
    """

    holds = Clock

    steps: Floats
    lengths: Floats
    continuous: bool
    unwatched: Floats


class VaryingRatiosRecord(Record):
    """Log hazard ratios that vary with time, and are level in each period between `breaks`.

    The design's columns from `first_column` on are 0 in every row. In a period, each of their
    coefficients multiplies its entry of `basis`, and the column of `sources` that `owners` gives
    the place of, less that column's entry of `centres`.
    """

    holds = VaryingRatios

    sources: Integers
    centres: Floats
    first_column: int
    owners: Integers
    basis: Floats
    breaks: Floats


class PiecewiseHazardRecord(OutcomeRecord, tag="piecewise_hazard"):
    """A hazard that is constant between its breaks, with the last time watched in each stratum."""

    holds = PiecewiseBaseline
    attributes = {"last_times": "longest"}

    breaks: Floats
    last_times: Floats
    clock: ClockRecord
    varying: VaryingRatiosRecord | None = None


class StepBaselineRecord(Record):
    """One stratum's cumulative baseline hazard, at the centre and at each time of an event.

    `variances` are given the coefficients, and `slopes` are minus its regression on them. A time
    that is short of an event's by less than the share `rounding` is tied to it. The rows were
    watched from `first_time` to `last_time`.
    """

    holds = "linbayes.core.predictive.cox:StepBaseline"
    attributes = {"last_time": "last", "first_time": "first"}

    times: Floats
    hazards: Floats
    variances: Floats
    slopes: Floats
    last_time: float
    rounding: float = 0.0
    first_time: float = 0.0


class SpanErrorsRecord(Record):
    """The errors of Cox's baselines under a sampling design, given the coefficients.

    Each row of `edges` has one stratum's `variances` at the ends of some spans of its steps. `root`
    is a root of the covariance of the spans' total errors, each divided by the sd that those give
    it. It has a row for each span of the first strata, and further strata take those in turn.
    """

    holds = "linbayes.core.predictive.span_errors:SpanErrors"

    edges: Floats
    root: Floats


class CoxRecord(OutcomeRecord, tag="cox"):
    """The baseline hazards of a Cox model, by stratum."""

    holds = CoxBaseline

    baselines: tuple[StepBaselineRecord, ...]
    varying: VaryingRatiosRecord | None = None
    design_errors: SpanErrorsRecord | None = None
