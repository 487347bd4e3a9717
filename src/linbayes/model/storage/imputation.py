"""The records of the covariate model, by which missing predictors are imputed."""

from linbayes.formula.fillable import Fillable
from linbayes.model.imputation.missing_values import Imputation
from linbayes.model.storage.records import Floats, Record


class ImputedVariableRecord(Record):
    """A predictor that a row may lack: its labels, its few values, or else its Gaussian scale.

    That scale is log(side (x - origin)) if `side` is not 0, and the probit of
    (x - origin) / width if `width` is not 0. A number is rounded if it is `whole`, and kept between
    `low` and `high`. One with a `point_mass` is also a category, which is 0 at that value.
    """

    holds = Fillable
    attributes = {"point_mass": "heap"}

    name: str
    labels: tuple[str, ...]
    values: tuple[float, ...]
    origin: float
    side: float
    mean: float
    sd: float
    low: float
    high: float
    width: float = 0.0
    whole: bool = False
    point_mass: float | None = None


class CovariateModelRecord(Record):
    """The logits of each category given those before it, and the numbers' regression on all."""

    holds = "linbayes.core.families.covariate_model:CovariateModel"

    logits: tuple[Floats, ...]
    slopes: Floats
    covariance: Floats


class GroupMeansRecord(Record):
    """What the levels of a grouping say of a new row's predictors.

    `between` and `within` are covariances of the covariate model's residuals. Each level has a mean
    residual, and `tilts` that it adds to the categories' log probabilities, both rounded to 0.5. A
    category that is constant within groups has no tilts.
    """

    holds = "linbayes.core.families.covariate_levels:GroupMeans"

    between: Floats
    within: Floats
    counts: Floats
    means: Floats
    tilts: tuple[Floats, ...]


class SeriesEndsRecord(Record):
    """The residuals' covariance, their correlation over a step, and their rounded last means."""

    holds = "linbayes.core.families.covariate_levels:SeriesEnds"

    covariance: Floats
    correlations: Floats
    times: Floats
    means: Floats


class ImputationRecord(Record):
    """What a fit with `impute=True` keeps, to fill the missing values of new rows.

    `n_filled` counts the training rows' missing values by column, and `missing_information` is
    each coefficient's share. A column in `traits` is constant within the groups that those columns
    label, and `n_filled_from_group` counts the values that a group's other rows gave.
    """

    holds = Imputation
    attributes = {
        "variables": "columns",
        "n_filled_from_group": "n_shared",
    }

    variables: tuple[ImputedVariableRecord, ...]
    covariate_model: CovariateModelRecord
    n_filled: dict[str, int]
    n_imputations: int
    missing_information: dict[str, float]
    groups: dict[str, GroupMeansRecord] = {}
    series: dict[str, SeriesEndsRecord] = {}
    traits: dict[str, tuple[str, ...]] = {}
    n_filled_from_group: dict[str, int] = {}
