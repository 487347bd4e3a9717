"""The rows, residuals and columns that the checks of `diagnose` share."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import ndtr, ndtri

from linbayes.common.arrays import Indices, Matrix, Vector, dense
from linbayes.common.columns import Categories, Chunk
from linbayes.core.families.edges import Edged
from linbayes.core.families.family import Family
from linbayes.core.inference.residual_tests import Pattern, Residuals, ResidualTest, bends, ranked
from linbayes.core.summaries.blocks import Block
from linbayes.formula.describing import written_column
from linbayes.formula.design import Design
from linbayes.model.diagnostics.findings import CHANCE, Evidence
from linbayes.model.diagnostics.outcomes import determines
from linbayes.model.diagnostics.remedies import Remedy
from linbayes.model.diagnostics.roles import numbers_groups
from linbayes.model.responses.kind import AnyKind
from linbayes.model.responses.registry import response_of
from linbayes.model.state import State

MOST_COLUMNS = 50  # that one check tries
_MOST_ADJUSTED = 300  # columns of the design that a test allows for
_MOST_NOISE_LEVELS = 30  # of a category along which the noise is examined
SHARE = 0.01  # the least share of the residual variance that matters
_IN_ETA = 0.1  # the least pattern that matters, in log or log-odds units
_LEAST_SLACK = 0.05  # of 1 - leverage, by whose root a residual is divided
_OVERDISPERSED = 1.15  # the least ratio of variances that matters


def cluster_codes(state: State, rows: Chunk) -> Indices | None:
    """Return the number of each row's cluster, or None if the rows have no clusters."""
    row_design = state.row_design.within(rows.columns)
    if not row_design.cluster:
        return None
    units = Categories.of(rows.columns[row_design.cluster], boolean=False)
    return row_design.clusters_of(rows, units).codes


@dataclass(frozen=True)
class Examination:
    """One response, or one class against the others, at the rows that are examined."""

    state: State
    rows: Chunk
    block: Block
    subject: str
    raw_residuals: Residuals
    fitted: Vector
    leverage: Vector | None = None  # where the rows are those that it was fitted on
    trials: Vector | None = None
    clusters: Indices | None = None
    chance: float = CHANCE

    @property
    def design(self) -> Design:
        return self.state.design

    @cached_property
    def response(self) -> AnyKind:
        return response_of(self.state)

    @property
    def family(self) -> Family:
        return self.state.method.response_family

    @property
    def in_units(self) -> bool:
        """Whether the linear predictor is in the response's own units."""
        return self.family.link.linear

    @property
    def has_plain_noise(self) -> bool:
        """Whether each row shows its noise: it is measured, with an error that must be learned."""
        return self.in_units and not (self.response.is_censored or self.state.fit.known_errors)

    @property
    def counts(self) -> Vector:
        return self.raw_residuals.counts

    @property
    def which(self) -> int:
        """The place of its response, among several."""
        outcomes = self.state.layout.outcomes
        return outcomes.index(self.subject) if self.subject in outcomes else 0

    @cached_property
    def moving(self) -> set[str]:
        """The columns along which a pattern can be sought, which those with holes can't be."""
        return self.design.moving - self.design.nullable.columns

    @cached_property
    def numbers(self) -> list[str]:
        """The numeric predictors along which a pattern can be sought."""
        return [name for name in self.design.measured if name in self.moving][:MOST_COLUMNS]

    @cached_property
    def residuals(self) -> Residuals:
        """The residuals, allowing for the freedom spent on them and for any overdispersion."""
        residuals, layout = self.raw_residuals, self.state.layout
        if self.leverage is not None and layout.has_scales:
            spent = np.maximum(self.counts, 1.0) @ self.leverage - layout.n_plain - 1
            residuals = replace(residuals, spent=max(float(spent), 0.0))
        if len(self.counts) == len(self.rows):
            residuals = replace(residuals, clusters=self.clusters)
        return replace(residuals, z=residuals.z / self.residual_scale)

    @cached_property
    def residual_scale(self) -> float:
        """The sd of the raw residuals if they are clearly overdispersed, and otherwise 1."""
        if (excess := self.overdispersion) and excess.is_large and excess.test.p_value < CHANCE:
            return math.sqrt(excess.size)
        return 1.0

    @cached_property
    def studentised(self) -> Vector:
        """The residuals over √(1 - leverage), so that each has the same variance."""
        return self.studentise(self.residuals.z)

    def studentise(self, z: Vector) -> Vector:
        """Divide some residuals of these rows by √(1 - leverage)."""
        slack = 1.0 if self.leverage is None else np.maximum(1 - self.leverage, _LEAST_SLACK)
        return z / np.sqrt(slack)

    @property
    def has_several_trials(self) -> bool:
        return self.trials is not None and bool((self.trials > 1).any())

    @cached_property
    def overdispersion(self) -> Evidence | None:
        """Dean's score test of counts or trials. Its size is their variance over the model's."""
        z, sharpness = self.raw_residuals.z, self.raw_residuals.sharpness
        if self.has_several_trials:
            skew = 1 - 2 * self.fitted
        elif (
            self.family.response.whole
            and self.family.dispersion_parameter is None
            and not self.response.has_classes
        ):
            skew = np.ones(len(z))
        else:
            return None
        if self.design.further:  # with extra zeros, the rows must tell the variance of a square
            terms = z**2 - 1
            weight = self.counts
            variances = terms**2
        else:  # less its part that is linear in z, a square has a variance of 2 at any mean
            terms = z**2 - 1 - skew * z / sharpness
            weight = self.counts * np.minimum(sharpness**2, 1)
            variances = np.full(len(z), 2.0)
        ratio = 1 + weight @ terms / weight.sum()
        score = weight @ terms / math.sqrt(weight**2 @ (variances / self.counts) or 1.0)
        claim = f"{self.subject} varies {ratio:.3g} times as much as the model allows"
        test = ResidualTest(float(score), float(ndtr(-score)), "One-sided z")
        return Evidence(self.subject, claim, test, ratio, ratio >= _OVERDISPERSED)

    @cached_property
    def residual_sizes(self) -> Residuals:
        """The normal scores of the residuals' sizes, whose patterns are those of the noise."""
        sizes = ndtri(ranked(np.abs(self.studentised), self.counts))
        return Residuals(sizes, np.ones(len(sizes)), self.counts, clusters=self.residuals.clusters)

    @cached_property
    def noise_patterns(self) -> dict[str, Pattern]:
        """The pattern in those sizes along each column and, under "", along the fitted mean."""
        if not (self.has_plain_noise and self.design.moving):
            return {}
        bases = {name: self.bends(name, 3) for name in self.numbers}
        for name in sorted(self.moving - set(self.design.measured))[:MOST_COLUMNS]:
            labels = Categories.of(self.rows.columns[name], boolean=False)
            if len(labels.labels) <= _MOST_NOISE_LEVELS:
                bases[name] = np.eye(len(labels.labels))[labels.codes]
        # A series takes up part of each row's own noise, which ties the two together.
        if len(bases) > 1 and not self.state.layout.paths:
            bases[""] = bends(self.fitted, self.counts, 2)
        constant = self.residual_sizes.span(np.zeros((len(self.counts), 0)))
        return {name: self.residual_sizes.pattern(bases[name], constant) for name in bases}

    def evidence(self, about: str, claim: str, pattern: Pattern) -> Evidence:
        """Return a pattern in the mean as evidence, judging whether it is large."""
        link = fit.family.link if (fit := self.state.fit.regression) else None
        least = _IN_ETA * (link.unit if link and isinstance(link, Edged) else 1.0)
        is_large = pattern.share > SHARE or (
            not self.in_units and self.residuals.in_eta(pattern.share) > least
        )
        return Evidence(about, claim, pattern.test, pattern.share, is_large)

    def bends(self, name: str, degree: int) -> Matrix:
        """Return polynomials in a numeric column's ranks, for testing a curve along it."""
        return bends(np.asarray(self.rows.columns[name]), self.counts, degree)

    def contrasts(self, name: str, most_levels: int) -> Matrix | None:
        """Return a number's ranks, or a category's levels but one unless it has too many."""
        if name in self.design.measured:
            return self.bends(name, 1)
        labels = Categories.of(self.rows.columns[name], boolean=False)
        present = np.unique(labels.codes)
        if not 1 < len(present) <= most_levels:
            return None
        return (labels.codes[:, None] == present[1:]).astype(float)

    @cached_property
    def plain_columns(self) -> Matrix:
        """The columns of the design that a test allows for, unless they are too many."""
        plain = self.state.layout.n_plain
        return dense(self.block.x[:, : plain if plain <= _MOST_ADJUSTED else 0])

    def written(self, name: str) -> str:
        """Write a column as the formula has it, where that is one number or a category."""
        return written_column(self.design, name)

    def adding(self, *terms: str) -> Remedy:
        """Return the remedy of some groups, smooths or series, with a model that takes them."""
        method = self.state.method
        are_smooths = all(term.startswith("s(") for term in terms)
        if method.takes_smooths() if are_smooths else method.takes_scales():
            return Remedy(terms, has_scales=True)
        name = "bayes-logistic" if self.response.has_classes else method.with_scales[-1]
        return Remedy(terms, options={"model": name}, has_scales=True)

    @cached_property
    def _labels(self) -> dict[str, Indices]:
        """The codes of each column of labels or ids that is left out. An empty cell has 0."""
        used = {*self.design.kinds, *self.state.row_design.columns}
        labels = {}
        for name, values in self.rows.columns.items():
            if name in used:
                continue
            if isinstance(values, Categories):
                labels[name] = values.codes + 1
            elif numbers_groups(name, values):
                labels[name] = Categories.of(values, boolean=False).codes + 1
        return labels

    @cached_property
    def outcomes(self) -> list[str]:
        """The unused columns of labels from which the response can be read off."""
        return [
            name
            for name, codes in self._labels.items()
            if determines(self.response, self.rows, codes, self.counts)
        ]

    @property
    def unused(self) -> dict[str, Indices]:
        """The codes of the columns of labels that the model leaves out, and might take in."""
        return {name: codes for name, codes in self._labels.items() if name not in self.outcomes}
