"""`Fit`: what every fitted model can say. Also the protocols of what only some can."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, ClassVar, Protocol, Self, cast, runtime_checkable

import numpy as np
from scipy.special import gammaincinv

from linbayes.core.common.notices import Notice
from linbayes.core.families.family import Law
from linbayes.core.linalg.arrays import Array, Matrix, Vector
from linbayes.core.posterior.predictor import Predictor
from linbayes.core.priors.stated import NormalInverseGamma
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.layout import Layout
from linbayes.errors import InputError

Columns = dict[str, Any]
"""A table, by column. What is undefined is NaN."""

_LEAST_RATIO = 1.05  # of variances, below which a 95% interval still covers 94.4%
_FEWEST_TO_TEST = 5  # residual degrees of freedom


def with_constant(stats: dict[str, float], constant: float) -> dict[str, float]:
    """The statistics, once a constant is added to the log likelihood."""
    times = {"log_likelihood": 1, "null_log_likelihood": 1, "log_evidence": 1, "aic": -2, "bic": -2}
    return stats | {key: stats[key] + times[key] * constant for key in times if key in stats}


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
        share = other.weight / ((self.weight + other.weight) or 1.0)
        ratio = self.ratio + share * (other.ratio - self.ratio)
        variance = (1 - share) ** 2 * self.variance + share**2 * other.variance
        return VarianceTest(self.weight + other.weight, ratio, variance)


@dataclass(frozen=True, kw_only=True)
class Fit(ABC):
    n_rows: int
    weight: float
    notices: tuple[Notice, ...] = ()
    no_intervals: str | None = None  # why, where there are none
    no_evidence: str | None = None
    improper: str = ""  # the improper parts of the prior, which models must share to be compared
    classical: bool = False  # its intervals are confidence intervals, and it has no prior
    precisions: bool = False  # its weights are, where by default they are counts
    known_errors: bool = False  # those are all its noise, so a row without one is a true value
    new_rows: NewRows | None = None

    estimates: ClassVar[str] = "Coefficients"

    @property
    def n(self) -> float:
        """The number of observations."""
        return self.n_rows if self.precisions else self.weight

    @property
    def is_widened(self) -> bool:
        """Whether the rows denied its family's variance, so that it has taken theirs."""
        return False

    def before_widening(self) -> Self:
        """Return the fit with its family's own law, and own covariance as far as that is kept."""
        return self

    @property
    def width(self) -> int:
        """About how many numbers a prediction works with, for each row."""
        return 32

    @abstractmethod
    def statistics(self, layout: Layout) -> list[dict[str, Any]]:
        """For each response."""

    @abstractmethod
    def coefficients(self, layout: Layout, level: float) -> Columns:
        """One row for each term, repeated for each response or class where there are several."""

    @abstractmethod
    def sample(self, layout: Layout, n: int, rng: np.random.Generator) -> Columns:
        """Draws, by column."""

    @abstractmethod
    def predict(self, rows: Block) -> Matrix:
        """The mean of each response, or the log probability of each class."""

    def as_fitted(self, rows: Block) -> Block:
        """Return the rows with their responses as the likelihood reads them."""
        return rows

    def laid_out(self, layout: Layout) -> Layout:
        """The formula's layout, with any coefficients that the fit has added to it."""
        return layout

    def tables(self, layout: Layout, level: float) -> dict[str, Columns]:
        """By title, what a summary shows before the coefficients."""
        return {}

    def parts(self, layout: Layout, level: float) -> dict[str, Columns]:
        """The coefficients of each further formula, by the option that gave it."""
        return {}

    def test_ranks(self) -> dict[str, float]:
        """By smooth, the degrees of freedom of its test."""
        return {}

    def with_trials(self, doubled: int, log_ways: float) -> Self:
        """Given that some rows were split by outcome, and the log count of their orderings."""
        return replace(self, n_rows=self.n_rows - doubled)

    def curves(self, rows: Block, at: int, n: int, rng: np.random.Generator) -> Matrix:
        """Posterior draws, by column, of one response's mean or the event's probability."""
        return np.zeros((len(rows), 0))

    def conjugates(self) -> list[NormalInverseGamma]:
        """For each response, the posterior as the next prior. Empty if it isn't one."""
        return []


@runtime_checkable
class Linear(Protocol):
    def predictors(self) -> list[Predictor]:
        """One for each response."""

    def with_root(self, at: int, root: Matrix, dof: float | None) -> Fit:
        """Give one response another covariance and, if given, other degrees of freedom."""

    def with_statistics(self, each: Sequence[dict[str, float]]) -> Fit:
        """With these added or replaced, for each response."""


@runtime_checkable
class OfNumbers(Protocol):
    def laws(self, rows: Block) -> list[Law]:
        """For each response. The rows' weights count only if they are precisions."""


@runtime_checkable
class OfClasses(Protocol):
    def log_proba(self, rows: Block, priors: Vector | None = None) -> Matrix:
        """Under the class priors of the fit, or these."""


@runtime_checkable
class WithProbaIntervals(Protocol):
    def proba_interval(self, rows: Block, level: float, priors: Vector | None = None) -> Array:
        """Equal-tailed intervals for each class probability: shape (rows, classes, 2)."""


@runtime_checkable
class Grouped(Protocol):
    def group_scales(self, layout: Layout, level: float) -> Columns: ...

    def group_effects(self, layout: Layout, level: float) -> Columns: ...


@cache
def _has(kind: type, protocol: type) -> bool:
    """Asking a protocol costs more than predicting a row does."""
    return issubclass(kind, protocol)


def linear(fit: Fit) -> Linear:
    if not _has(type(fit), Linear):
        raise InputError(
            "A Gaussian classifier has no linear predictor to ask this of. Use bayes-logistic."
        )
    return cast(Linear, fit)


def of_numbers(fit: Fit) -> OfNumbers:
    if _has(type(fit), OfClasses):
        raise InputError("This is for regression, and the model is a classifier.")
    return cast(OfNumbers, fit)


def of_classes(fit: Fit) -> OfClasses:
    if not _has(type(fit), OfClasses):
        raise InputError("This is for classifiers, and the model is a regression.")
    return cast(OfClasses, fit)


def with_proba_intervals(fit: Fit) -> WithProbaIntervals:
    if not _has(type(fit), WithProbaIntervals):
        raise InputError("Intervals for a probability need a logistic model.")
    return cast(WithProbaIntervals, fit)


def grouped(fit: Fit, layout: Layout) -> Grouped:
    if not (layout.groups and isinstance(fit, Grouped)):
        raise InputError(
            "This model has no groups. A group term is written as in y ~ x + (1 | site)."
        )
    return fit


def _labelled(key: str, labels: Iterable[str]) -> Columns:
    return {key: ClassLabels(labels) if key == "class" else list(labels)}


def stacked(
    terms: Sequence[str], tables: Sequence[Columns], key: str, labels: Sequence[Any]
) -> Columns:
    """One table under another, with a column that tells them apart if there are several."""
    columns: Columns = {"term": list(terms) * len(tables)}
    columns |= {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}
    if len(tables) > 1:
        columns |= _labelled(key, (label for label in labels for _ in terms))
    return df_last(columns)


def df_last(table: Columns) -> Columns:
    return {name: table[name] for name in sorted(table, key=lambda name: name == "df")}


def drawn(
    terms: Sequence[str], draws: Array, key: str, labels: Sequence[Any], **more: Any
) -> Columns:
    """From shape (n, labels, terms). A further column makes way for a term of its name."""
    columns = dict(zip(terms, draws.reshape(-1, len(terms)).T, strict=True))
    more |= _labelled(key, list(labels) * len(draws)) if len(labels) > 1 else {}
    return columns | {f"{name}_" if name in columns else name: v for name, v in more.items()}
