"""The records of a fit that has linear predictors."""

from dataclasses import replace
from typing import Any, Self

from linbayes.core.fits.fit import VarianceTest
from linbayes.core.fits.regression import PenaltyPath, RegressionFit, ResponseFit
from linbayes.core.posterior.conditionals import Conditionals
from linbayes.core.posterior.gaussian_mixture import GaussianMixture
from linbayes.core.posterior.monotone import Curves
from linbayes.core.summaries.stacking import Stacking
from linbayes.model.storage.fits import FitRecord
from linbayes.model.storage.outcomes import (
    ClockRecord,
    CoxRecord,
    DistributionalRecord,
    ManyClassesRecord,
    NumbersRecord,
    OrderedClassesRecord,
    OutcomeRecord,
    PiecewiseHazardRecord,
    ResidualNoiseRecord,
    TwoClassesRecord,
    VisitsRecord,
)
from linbayes.model.storage.posteriors import HyperparametersRecord, NullSpaceRecord, Posterior
from linbayes.model.storage.priors import MarginalPriorsRecord, NormalInverseGammaRecord
from linbayes.model.storage.records import Floats, Integers, Record, Statistics
from linbayes.model.storage.strategy import StrategyRecord
from linbayes.model.storage.summaries import (
    LevelMomentsRecord,
    LevelSumsRecord,
    MomentsRecord,
    RepeatsRecord,
)


class PenaltyPathRecord(Record):
    """The slopes and the cross-validated mean squared error at each penalty that was tried."""

    holds = PenaltyPath

    alphas: Floats
    slopes: Floats | None
    errors: Floats | None


class ResponseRecord(Record):
    """The result for one response.

    Null `coefficients` are those that the centred ones and the design imply.
    """

    holds = ResponseFit
    attributes = {"statistics": "stats", "penalty_path": "path", "marginal_priors": "prior"}

    centred: Floats
    coefficients: Floats | None
    statistics: Statistics
    posterior: Posterior | None
    penalty_path: PenaltyPathRecord | None
    conjugate: NormalInverseGammaRecord | None
    marginal_priors: MarginalPriorsRecord | None = None


class PredictorsRecord(Record):
    """Several linear predictors, whose coefficients are an intercept and slopes for each in turn.

    `further` names those after the first, and the last may be minus the cut points.
    `of_group_terms` gives the predictor of each term of each grouping.
    """

    holds = Stacking
    attributes = {
        "further": "names",
        "n_slopes": "widths",
        "of_group_terms": "of_terms",
        "one_formula": "shared",
        "n_cut_points": "n_cuts",
    }

    further: tuple[str, ...]
    n_slopes: tuple[int, ...]
    of_group_terms: tuple[Integers, ...]
    one_formula: bool
    n_cut_points: int


class VarianceTestRecord(Record):
    """The rows' variance over the family's, and that ratio's variance if the family is right."""

    holds = VarianceTest
    attributes = {"degrees_of_freedom": "weight"}

    degrees_of_freedom: float
    ratio: float
    variance: float


class NarrowingRecord(Record):
    """Above the log mean `log_start`, the row effects' variance falls as a power of the mean."""

    holds = "linbayes.core.predictive.row_effects:Narrowing"

    power: float
    log_start: float


class RowEffectsRecord(Record):
    """Overdispersion: a new row's mean takes one of these factors, and then has this dispersion."""

    holds = "linbayes.core.predictive.row_effects:RowEffects"
    attributes = {"probabilities": "chances"}

    log_factors: Floats
    probabilities: Floats
    dispersion: float
    narrowing: NarrowingRecord


class SeparateNoiseRecord(OutcomeRecord, tag="separate_noise"):
    """A number whose noise has a second regression, of its log sd.

    With `error_in_components`, the mean's posterior already allows for that regression's error.
    """

    holds = "linbayes.core.fits.separate_noise:SeparateNoise"
    attributes = {"error_in_components": "in_nodes"}

    log_sd: "RegressionRecord"
    error_in_components: bool


class RegressionRecord(FitRecord, tag="regression", kw_only=True):
    """A fit with linear predictors, in the model's family and link.

    It has `predictors` if there are several, and `hyperparameters` if it is a latent model. A
    smooth's B-splines follow the plain columns. An update starts from `moments`, `level_moments`
    or `level_sums`. `dispersion_root` is the log dispersion's row of the coefficients' root.
    `periods` is the clock of a Weibull or lognormal fit to whole periods. With `median_of_mean`, a
    mean time is reported by its posterior median. The posterior's dispersions are those of a row
    whose precision is `weight_unit`. There are `row_effects` where `variance_test` denies the
    family. Under the identity link of a count or an amount, `link_unit` is the mean response.
    """

    holds = RegressionFit
    attributes = FitRecord.attributes | {
        "predictors": "several",
        "hyperparameters": "scales",
        "level_moments": "levels",
        "level_sums": "sums",
    }

    outcome: (
        NumbersRecord
        | SeparateNoiseRecord
        | ResidualNoiseRecord
        | VisitsRecord
        | DistributionalRecord
        | TwoClassesRecord
        | ManyClassesRecord
        | OrderedClassesRecord
        | PiecewiseHazardRecord
        | CoxRecord
    )
    centre: Floats
    responses: tuple[ResponseRecord, ...]
    predictors: PredictorsRecord | None = None
    hyperparameters: HyperparametersRecord | None = None
    null_space: NullSpaceRecord | None = None
    method: str = ""
    strategy: StrategyRecord | None = None
    moments: MomentsRecord | None = None
    level_moments: LevelMomentsRecord | None = None
    level_sums: LevelSumsRecord | None = None
    repeats: RepeatsRecord | None = None
    known_errors: bool = False
    spans_constant: bool = False
    dispersion_root: Floats | None = None
    periods: ClockRecord | None = None
    median_of_mean: bool = False
    weight_unit: float = 1.0
    link_unit: float = 1.0
    variance_test: VarianceTestRecord | None = None
    row_effects: RowEffectsRecord | None = None

    @classmethod
    def of(cls, fit: RegressionFit) -> Self:
        # The sums hold the rows' information already, so the posterior is saved without it.
        return cls.copy_of(fit if fit.sums is None else _with_information(fit, None))

    def value(self) -> RegressionFit:
        fit = RegressionFit(**self.arguments())
        return fit if fit.sums is None else _with_information(fit, fit.sums.without_response())


def _with_information(fit: RegressionFit, information: Any) -> RegressionFit:
    """Give this information to a fit's posterior, unless its components have their own roots."""
    return fit.with_posterior(_informed(fit.posterior, information))


def _informed(posterior: GaussianMixture, information: Any) -> GaussianMixture:
    nodes = posterior.nodes
    if isinstance(nodes, Curves):
        return replace(posterior, nodes=replace(nodes, free=_informed(nodes.free, information)))
    if not isinstance(nodes, Conditionals):
        return posterior
    return replace(posterior, nodes=replace(nodes, information=information))
