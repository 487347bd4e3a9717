"""`Fit` is what every fitted model can say, whether it is a regression or class densities."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from scipy.special import gammaincinv

from linbayes.common.arrays import Array, Matrix, Vector
from linbayes.common.notices import Notice
from linbayes.core.families.family import Family
from linbayes.core.priors.stated import NormalInverseGamma
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.layout import Layout
from linbayes.errors import InputError

if TYPE_CHECKING:
    from linbayes.core.fits.causes import CompetingFit
    from linbayes.core.fits.curves import CurveFit
    from linbayes.core.fits.densities import GaussianFit
    from linbayes.core.fits.regression import RegressionFit

Columns = dict[str, Any]
"""A table, by column. What is undefined is NaN."""

_LEAST_RATIO = 1.05  # of variances, below which a 95% interval still covers 94.4%
_FEWEST_TO_TEST = 5  # residual degrees of freedom


def with_constant(stats: dict[str, float], constant: float) -> dict[str, float]:
    """Return the statistics once a constant is added to the log likelihood."""
    factors = {
        "log_likelihood": 1,
        "null_log_likelihood": 1,
        "log_evidence": 1,
        "aic": -2,
        "bic": -2,
    }
    return stats | {key: stats[key] + factors[key] * constant for key in factors if key in stats}


class ClassLabels(list[str]):
    """A column of classes, which the caller may give back the type that the response had."""


@dataclass(frozen=True)
class NewRows:
    """How much rows yet to be measured will tell, where a fit's errors are not the model's own.

    Their information counts as the training rows' did. `root` is of the covariance that the model
    would give those, were each cluster to have an effect of sd `cluster_sd` on the linear
    predictor. A model with groups has only the `share` of their information that counts.
    """

    root: Matrix | None = None
    cluster_sd: float = 0.0
    share: float = 1.0
    new_clusters: bool = False  # it has clusters, and no term that only a known one has
    largest_cluster: float = 0.0  # about how many rows it had; 0 without clusters


@dataclass(frozen=True)
class VarianceTest:
    """The rows' variance over that which their family allows, and that ratio's own variance."""

    weight: float = 0.0  # the residual degrees of freedom that it rests on
    ratio: float = 1.0
    variance: float = 0.0  # if the family is right

    @property
    def denies(self) -> bool:
        """Whether the ratio matters, and passes the 99th percentile of a scaled chi-square."""
        if not self.variance > 0 or self.weight < _FEWEST_TO_TEST:
            return False
        half_dof = 1 / self.variance
        return bool(self.ratio > max(gammaincinv(half_dof, 0.99) / half_dof, _LEAST_RATIO))

    def merge(self, other: VarianceTest) -> VarianceTest:
        """Return the test of both sets of rows, each weighted by its degrees of freedom."""
        share = other.weight / ((self.weight + other.weight) or 1.0)
        ratio = self.ratio + share * (other.ratio - self.ratio)
        variance = (1 - share) ** 2 * self.variance + share**2 * other.variance
        return VarianceTest(self.weight + other.weight, ratio, variance)


@dataclass(frozen=True, kw_only=True)
class Fit(ABC):
    """A fitted model, which knows its rows only as blocks of numbers."""

    n_rows: int
    weight: float
    notices: tuple[Notice, ...] = ()
    no_intervals: str | None = None  # the reason why it has no intervals, if it has none
    no_evidence: str | None = None  # the same for its likelihood or evidence
    improper: str = ""  # the improper parts of the prior, which models must share to be compared
    classical: bool = False  # its intervals are confidence intervals, and it has no prior
    precisions: bool = False  # its weights are precisions, where by default they are counts
    known_errors: bool = False  # those are all its noise, so a row without one is a true value
    new_rows: NewRows | None = None

    estimates: ClassVar[str] = "Coefficients"  # the title of the table of `coefficients`

    @property
    def n(self) -> float:
        """The number of observations."""
        return self.n_rows if self.precisions else self.weight

    @property
    def regression(self) -> RegressionFit | None:
        """The model of the response through linear predictors, if there is one."""
        return None

    @property
    def why_not_linear(self) -> str:
        """The refusal of a question that needs `regression`, where there is none."""
        return "A Gaussian classifier has no linear predictor to ask this of. Use bayes-logistic."

    @property
    def densities(self) -> GaussianFit | None:
        """The model of the columns within each class, if there is one."""
        return None

    @property
    def curve(self) -> CurveFit | None:
        """The model of a mean that is not linear in its parameters, if there is one."""
        return None

    @property
    def competing(self) -> CompetingFit | None:
        """The hazards of several causes, if there are any."""
        return None

    @property
    @abstractmethod
    def classifies(self) -> bool:
        """Whether the response is a class."""

    @property
    @abstractmethod
    def class_weights(self) -> Vector:
        """The training rows' total weight in each class. It is empty for a numeric response."""

    @property
    def of_times(self) -> bool:
        """Whether the response is the time until an event."""
        return False

    @property
    def last_times(self) -> Vector | None:
        """By stratum, the time past which a baseline hazard is unknown, if there is one."""
        return None

    @property
    def is_widened(self) -> bool:
        """Whether the rows denied the family's variance, so that the fit has taken theirs."""
        return False

    def with_family_variance(self) -> Self:
        """Return the fit with its family's own variance, as far as that is kept."""
        return self

    @property
    def width(self) -> int:
        """About how many numbers a prediction works with, for each row."""
        return 32

    @abstractmethod
    def statistics(self, layout: Layout) -> list[dict[str, Any]]:
        """Return the statistics of each response, by name."""

    @abstractmethod
    def with_statistics(self, added: Sequence[dict[str, float]]) -> Self:
        """Return the fit with these statistics added or replaced, for each response."""

    @abstractmethod
    def coefficients(self, layout: Layout, level: float) -> Columns:
        """Return one row for each term, repeated for each response or class if there are more."""

    def every_coefficient(self, layout: Layout, level: float) -> Columns:
        """Return a row for each of the layout's terms, of which `coefficients` may omit some."""
        return self.coefficients(layout, level)

    def coefficient_priors(self, layout: Layout) -> Columns | None:
        """Return the prior `mean` and `sd` for each row of `coefficients`, if they are known."""
        return None

    @abstractmethod
    def sample(self, layout: Layout, n: int, rng: np.random.Generator) -> Columns:
        """Return a table of random draws."""

    @abstractmethod
    def predict(self, rows: Block) -> Matrix:
        """Return the mean of each response, or the log probability of each class."""

    @abstractmethod
    def log_proba(self, rows: Block, priors: Vector | None = None) -> Matrix:
        """Return each class's log probability, under the fit's class frequencies or these."""

    def with_family(self, family: Family) -> Self:
        """Return the fit with the response family that its model's name and options imply."""
        return self

    def as_fitted(self, rows: Block) -> Block:
        """Return the rows with their responses as the likelihood reads them."""
        return rows

    def laid_out(self, layout: Layout) -> Layout:
        """Return the formula's layout, with any coefficients that the fit has added to it."""
        return layout

    def tables(self, layout: Layout, level: float) -> dict[str, Columns]:
        """Return, by title, the tables that a summary shows before the coefficients."""
        return {}

    def parts(self, layout: Layout, level: float) -> dict[str, Columns]:
        """Return the coefficients of each further formula, by the option that gave it."""
        return {}

    def test_ranks(self) -> dict[str, float]:
        """Return the degrees of freedom of each smooth's test."""
        return {}

    def with_trials(self, doubled: int, log_ways: float) -> Self:
        """Return the fit to rows of trials, from that to their successes and failures apart.

        `doubled` rows were split in two. `log_ways` is the sum of the log binomial coefficients.
        """
        return replace(self, n_rows=self.n_rows - doubled)

    def curves(self, rows: Block, response: int, n: int, rng: np.random.Generator) -> Matrix:
        """Return posterior draws, by column, of one response's mean or the event's probability."""
        return np.zeros((len(rows), 0))

    def conjugates(self) -> list[NormalInverseGamma]:
        """Return each response's posterior as the next prior, or nothing if it isn't one."""
        return []


NOT_NUMBERS = "This is for regression, and the model is a classifier."
NOT_CLASSES = "This is for classifiers, and the model is a regression."


def linear(fit: Fit) -> RegressionFit:
    """Return the fit, and refuse one that has no linear predictor."""
    if (regression := fit.regression) is None:
        raise InputError(fit.why_not_linear)
    return regression


def of_numbers(fit: Fit) -> RegressionFit:
    """Return the fit, and refuse a classifier."""
    if fit.classifies:
        raise InputError(NOT_NUMBERS)
    return linear(fit)


def of_classes(fit: Fit) -> Fit:
    """Return the fit, and refuse one of a numeric response."""
    if not fit.classifies:
        raise InputError(NOT_CLASSES)
    return fit


def with_proba_intervals(fit: Fit) -> RegressionFit:
    """Return the fit, and refuse one that has no posterior for its class probabilities."""
    if not fit.classifies or fit.regression is None:
        raise InputError("Intervals for a probability need a logistic model.")
    return fit.regression


def grouped(fit: Fit, layout: Layout) -> RegressionFit:
    """Return the fit, and refuse one that has no group terms."""
    if not (layout.groups or layout.visits):
        raise InputError(
            "This model has no groups. A group term is written as in y ~ x + (1 | site)."
        )
    return linear(fit)


def _labelled(key: str, labels: Iterable[str]) -> Columns:
    """Return the column that tells apart the classes or the responses."""
    return {key: ClassLabels(labels) if key == "class" else list(labels)}


def stacked(
    terms: Sequence[str], tables: Sequence[Columns], key: str, labels: Sequence[str]
) -> Columns:
    """Put one table under another, with a column that tells them apart if there are several."""
    columns: Columns = {"term": list(terms) * len(tables)}
    columns |= {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}
    if len(tables) > 1:
        columns |= _labelled(key, (label for label in labels for _ in terms))
    return columns


def drawn(
    terms: Sequence[str], draws: Array, key: str, labels: Sequence[str], **more: Any
) -> Columns:
    """Tabulate draws of shape (n, labels, terms), with `more` columns after them.

    A further column whose name a term has gets a trailing underscore.
    """
    columns = dict(zip(terms, draws.reshape(-1, len(terms)).T, strict=True))
    if len(labels) > 1:
        more |= _labelled(key, list(labels) * len(draws))
    return columns | {f"{name}_" if name in columns else name: v for name, v in more.items()}
