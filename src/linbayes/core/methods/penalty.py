"""The units and the wording of a penalty, for ridge, the lasso and penalised logistic fits."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from linbayes.common.arrays import EPS, Vector, or_one
from linbayes.core.fits.regression import PenaltyPath
from linbayes.core.methods.linear_method import LinearMethod
from linbayes.core.solvers.limits import AT_LIMIT, INFINITE_PENALTY, INTERIOR, NO_PENALTY
from linbayes.core.summaries.fingerprints import Fingerprints, n_coefficients
from linbayes.core.summaries.layout import Layout
from linbayes.errors import listing

_LIMITS: dict[float, str] = {
    NO_PENALTY: (
        "The best penalty{} is at the limit of zero: the error out of sample is least with none, "
        "so this one is too weak to matter."
    ),
    INFINITE_PENALTY: (
        "The best penalty{} is at the limit of infinity: no column helps out of sample, so the "
        "slopes are shrunk to zero."
    ),
}


class ChosenAlpha(NamedTuple):
    """A regression's penalty, and the search that found it."""

    alpha: float
    path: PenaltyPath | None  # the alphas that were tried and their errors, if there was a search
    limit: int  # one of the codes in `solvers.limits`


def column_scales(mean: Vector, sd: Vector) -> Vector:
    """Return what standardising divides each column by: its sd or, if it is constant, its size."""
    return or_one(np.where(sd > 4 * EPS * np.abs(mean), sd, np.abs(mean)))


def penalty_name(option: str, standardized: bool) -> str:
    """Name the statistic, so that a standardised penalty can't be mistaken for a plain one."""
    return f"standardized_{option}" if standardized else option


class Penalty(NamedTuple):
    """A penalty as the options give it."""

    option: str  # "alpha" or "C"
    value: float | str  # a number, or the name of a way to choose one
    standardize: bool | None

    @property
    def standardized(self) -> bool:
        """Whether it applies to standardised columns, as by default only a chosen one does."""
        return isinstance(self.value, str) if self.standardize is None else bool(self.standardize)

    @property
    def statistic(self) -> str:
        """The name of the statistic that reports it."""
        return penalty_name(self.option, self.standardized)


@dataclass(frozen=True)
class PenalisedRegression(LinearMethod):
    """A regression whose penalty `alpha` is a number, or the name of a way to choose one."""

    alpha: float | str
    standardize: bool | None

    @property
    def penalty(self) -> Penalty:
        return Penalty("alpha", self.alpha, self.standardize)

    @property
    def standardized(self) -> bool:
        return self.penalty.standardized

    @property
    def alpha_name(self) -> str:
        return self.penalty.statistic


def repeats_in_wide_table(
    distinct: Fingerprints | None, layout: Layout, precisions: bool
) -> Fingerprints | None:
    """Return the fingerprints where a row's copies must be held out together, and else None.

    That is where coefficients outnumber the distinct rows: a copy left among the training rows
    would be predicted best with no penalty at all.
    """
    if distinct is None or len(distinct) >= n_coefficients(layout):
        return None
    return distinct if distinct.has_repeats(precisions) else None


def alpha_sentences(
    stats: Sequence[Mapping[str, float]],
    layout: Layout,
    standardized: bool,
    *,
    chosen_by: str,
    **options: float,
) -> list[str]:
    """Write the summary's sentences about a regression's penalty, from each response's `stats`.

    `chosen_by` names the search, and is empty where alpha was given as a number.
    """
    name = penalty_name("alpha", standardized)
    alphas = [of_response[name] for of_response in stats]
    values = listing(dict.fromkeys(f"{alpha:.5g}" for alpha in alphas))
    phrases = [f"Penalty: {name} = {values}"]
    if chosen_by:
        phrases.append(f"chosen by {chosen_by}")
    phrases += [f"{key} = {value:g}" for key, value in options.items()]
    sentences = [f"{', '.join(phrases)}."]
    if not chosen_by:
        return sentences
    if len(set(alphas)) == 1:
        return sentences + choice_sentences(stats[0], "alpha", standardized, "", **options)
    for response, of_response in zip(layout.outcomes, stats, strict=False):
        whose = f" for {response}"
        sentences += choice_sentences(of_response, "alpha", standardized, whose, **options)
    return sentences


def choice_sentences(
    stats: Mapping[str, float], option: str, standardized: bool, whose: str = "", **options: float
) -> list[str]:
    """Write which options repeat a fit, and that its chosen penalty is at a limit if it is."""
    given = {option: stats[penalty_name(option, standardized)], **options}
    written = [f"{key}={value:.8g}" for key, value in given.items()]
    if standardized:
        written.append("standardize=True")
    limit = _LIMITS.get(stats.get(AT_LIMIT, INTERIOR))
    repeat = f"To repeat this fit{whose}, give {', '.join(written)}."
    return [limit.format(whose), repeat] if limit else [repeat]
