"""The covariate model that a fit keeps for new rows with holes, learned from completed tables."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from linbayes.common.arrays import Matrix, Vector, or_one
from linbayes.core.families.covariate_levels import ROUNDING, GroupMeans, SeriesEnds, within_limits
from linbayes.core.families.covariate_model import MOST_LEVELS, CovariateModel, averaged, dummies
from linbayes.core.methods.level_index import LevelIndex
from linbayes.core.summaries.timeline import Points, gaps_between
from linbayes.formula.design import Design
from linbayes.model.imputation.joint_chain import Filling
from linbayes.model.imputation.missing_values import Imputation, groupings_and_paths

_LEAST_ROWS = 5  # of a level whose shares of a category are kept


def model_with_levels(
    design: Design, filling: Filling, covariate_model: CovariateModel, traits: Collection[str]
) -> Imputation:
    """Add what each group and series leaves of one completed table's residuals, coarsest first."""
    fillables, rows = filling.fillables, filling.rows
    groupings, paths = groupings_and_paths(design)
    if not (groupings or paths):
        return Imputation(fillables.columns, covariate_model)
    means = dummies(filling.codes, covariate_model.n_levels) @ covariate_model.slopes
    residuals = filling.values - means
    residuals *= fillables.off_heap(filling.codes)
    categories = [column for column in fillables.columns if column.n_levels]
    # A group's share of a trait would be its rows' own value.
    indicators = {
        at: 1.0 * (filling.codes[:, [at]] == np.arange(column.n_levels))
        for at, column in enumerate(categories)
        if column.name not in traits and column.n_levels <= MOST_LEVELS
    }
    chances = {
        at: np.tile(of_column.mean(axis=0), (len(rows), 1)) for at, of_column in indicators.items()
    }
    groups, series = {}, {}
    for text, grouping in sorted(groupings.items(), key=lambda item: len(item[1].levels)):
        index = LevelIndex.of_groups(grouping.labels_of(rows)[0])
        tilts = [np.zeros((0, 0))] * len(categories)
        for at, of_column in indicators.items():
            tilts[at] = _tilts(index, of_column, chances[at])
            chances[at] = chances[at] * np.exp(tilts[at][index.codes])
            chances[at] /= chances[at].sum(axis=1, keepdims=True)
        groups[text] = _group_means(index, residuals, tuple(tilts))
        residuals = residuals - groups[text].conditioning(index.codes).offsets
    for text, path in paths.items():
        series[text] = _series_ends(path.points(rows)[0], path.timeline.step, residuals)
    return Imputation(fillables.columns, covariate_model, groups=groups, series=series)


def _components(index: LevelIndex, values: Matrix) -> tuple[Matrix, Matrix]:
    """Split the covariance of columns of mean 0 between and within levels, by its moments."""
    whole = values.T @ values / len(values) + 1e-9 * np.eye(values.shape[1])
    deviations, dof = values - index.means(values)[index.codes], len(values) - len(index)
    within = within_limits(deviations.T @ deviations / dof, whole, 0.0, 1.0) if dof > 0 else whole
    return whole - within, within


def _group_means(index: LevelIndex, residuals: Matrix, tilts: tuple[Matrix, ...]) -> GroupMeans:
    counts = index.sizes.astype(float)
    return GroupMeans(*_components(index, residuals), counts, index.means(residuals), tilts)


def _tilts(index: LevelIndex, indicators: Matrix, chances: Matrix) -> Matrix:
    """Return the log of each level's shares over those expected, shrunk as by a Dirichlet prior."""
    between, within = map(np.trace, _components(index, indicators - chances))
    prior_rows = max(within / max(between, 1e-9), 0.5)
    sizes = index.sizes[:, None]
    ratios = index.means(indicators) / or_one(index.means(chances))
    return np.log((sizes * ratios + prior_rows) / (sizes + prior_rows)) * (sizes >= _LEAST_ROWS)


def _series_ends(points: Points, step: float, residuals: Matrix) -> SeriesEnds:
    """Return the residuals' covariance and lag-one correlations, and where each series ends."""
    distinct, codes = np.unique(points, return_inverse=True)
    means = LevelIndex.of_groups(codes).means(residuals)
    later = np.flatnonzero(gaps_between(distinct) < 1.5 * step)
    before, after = means[later - 1], means[later]
    sizes = np.sqrt((before**2).sum(axis=0) * (after**2).sum(axis=0))
    correlations: Vector = np.maximum((before * after).sum(axis=0) / or_one(sizes), 0.0)
    last = np.searchsorted(distinct.real, np.arange(distinct.real[-1] + 1), side="right") - 1
    return SeriesEnds(means.T @ means / len(means), correlations, distinct.imag[last], means[last])


def merged_models(imputations: Sequence[Imputation]) -> Imputation:
    """Average the covariate models of several completed tables, and round each level's values."""

    def mean(parts: Sequence[object], name: str) -> Matrix:
        return np.mean([getattr(part, name) for part in parts], axis=0)

    def rounded(values: Matrix) -> Matrix:
        return ROUNDING * np.rint(values / ROUNDING) + 0.0  # which also drops the sign of a zero

    groups, series = {}, {}
    for text, first in imputations[0].groups.items():
        parts = [imputation.groups[text] for imputation in imputations]
        tilts = zip(*(part.tilts for part in parts), strict=True)
        groups[text] = GroupMeans(
            mean(parts, "between"),
            mean(parts, "within"),
            first.counts,
            rounded(mean(parts, "means")),
            tuple(rounded(np.mean(tilt, axis=0)) for tilt in tilts),
        )
    for text, first_ends in imputations[0].series.items():
        ends = [imputation.series[text] for imputation in imputations]
        series[text] = SeriesEnds(
            mean(ends, "covariance"),
            mean(ends, "correlations"),
            first_ends.times,
            rounded(mean(ends, "means")),
        )
    covariate_model = averaged([imputation.covariate_model for imputation in imputations])
    return replace(imputations[0], covariate_model=covariate_model, groups=groups, series=series)
