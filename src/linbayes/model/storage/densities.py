"""The records of a classifier that has a Gaussian or Student density for each class."""

from typing import Literal

from linbayes.model.storage.fits import FitRecord
from linbayes.model.storage.records import Floats, Record, Statistics
from linbayes.model.storage.summaries import MomentsRecord

Covariance = Literal["full", "shared", "diagonal", "spherical"]


class ScorecardRecord(Record):
    """Sums over left-out rows, from which an update chooses the tuning again.

    They are by pooling, tail, shrinkage, power and class. `missed` is the probability that a
    class's rows gave to other classes, and `claimed` what other classes' rows gave to it.
    """

    holds = "linbayes.core.fits.tuning:Scorecard"

    weights: Floats
    losses: Floats
    missed: Floats
    claimed: Floats


class TuningRecord(Record):
    """What leave-one-out chose. The fit's factors are already pooled and shrunk.

    A class's score is `power` times its log density, plus its offset and its log prior.
    """

    holds = "linbayes.core.fits.tuning:Tuning"
    attributes = {"tail_degrees_of_freedom": "tail_dof", "nearest_covariance": "nearest_kind"}

    pooling: float
    shrinkage: float
    power: float
    offsets: Floats
    tail_degrees_of_freedom: float
    nearest_covariance: Covariance
    scorecard: ScorecardRecord | None


class StudentRecord(Record):
    """The Student predictive distribution of each class, with a factor on its covariance."""

    holds = "linbayes.core.fits.densities:Student"
    attributes = {"degrees_of_freedom": "dof", "inflation": "stretch"}

    degrees_of_freedom: Floats
    inflation: Floats


class FourthMomentsRecord(Record):
    """The moments of d and its square, for d = x - origin, which Ledoit-Wolf shrinkage needs."""

    holds = "linbayes.core.fits.densities:FourthMoments"

    origin: Floats
    moments: MomentsRecord


class ClassDensitiesRecord(FitRecord, tag="class_densities", kw_only=True):
    """A Gaussian classifier, with a covariance factor for each class or one for all.

    With `independent_sds`, the factors are short and those sds add a diagonal. Where rows had
    missing values, `observed_weights` is the weight that was seen, by class and column.
    """

    holds = "linbayes.core.fits.densities:GaussianFit"
    attributes = FitRecord.attributes | {
        "class_moments": "groups",
        "fourth_moments": "tails",
        "statistics": "stats",
        "observed_weights": "observed",
    }

    covariance: Covariance
    means: Floats
    factors: Floats
    class_priors: Floats
    student: StudentRecord | None
    class_moments: tuple[MomentsRecord | None, ...]
    fourth_moments: tuple[FourthMomentsRecord | None, ...]
    statistics: Statistics
    independent_sds: Floats | None = None
    observed_weights: Floats | None = None
    tuning: TuningRecord | None = None
