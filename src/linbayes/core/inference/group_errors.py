"""A classical fit's averages over many groups, whose effects are new or only roughly known.

A classical prediction holds each group at its estimated effect. Under a curved link, the error of
that effect moves the mean one way, by about half its variance. In one group that is small beside
the error itself. Over many groups the errors cancel, and those moves don't. So an average is
centred where its own distribution is: each row is averaged over the part of its groups' errors that
the other rows don't share, and the effects move as far from their modes towards their means. Rows
of one group share all of their error, and keep the textbook's numbers.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence, Sized
from dataclasses import dataclass, replace
from functools import reduce
from itertools import pairwise

import numpy as np

from linbayes.common.arrays import Array, Indices, Mask, Matrix, Vector, or_one
from linbayes.core.inference.averages import MeanResponse, Totals, WeightedRows
from linbayes.core.inference.cell_sums import summed_by_run
from linbayes.core.posterior.classical import ClassicalEstimate
from linbayes.core.posterior.components import VarianceComponents
from linbayes.core.posterior.predictor import Predictor
from linbayes.core.summaries.blocks import Block, LevelRows
from linbayes.core.summaries.timeline import NewPoints

_NEGLIGIBLE = 0.01  # a move of an average, in sds of its groups' errors
_SMALL_MOVE = 1e-3  # of forward differences in the hyperparameters, in standard errors
_MOST_BEND = 30.0  # which keeps its exponential finite
_MOST_CHANGE = 100.0  # in a variance, over itself. Only one that is 0 but for rounding has more.

LevelSums = tuple[Vector, Vector]
"""Sums over a cell's rows: of weight × design, and of weight × sd for each `_Source`."""


@dataclass(frozen=True)
class _Source:
    """The effects of one grouping on one predictor, which are one source of a row's error."""

    grouping: int
    predictor: int
    terms: Mask  # among the grouping's terms in all the predictors


@dataclass(frozen=True)
class _Averaged:
    """Some rows, with what they are to be averaged over. Arrays are by source and row."""

    part: WeightedRows
    shares: Matrix  # of the prior's variance
    share_changes: Array  # what the mean's own changes overstate those by, on a last axis of moves
    stretches: Matrix  # of a new level's columns, which give an average its whole variance
    shifts: Array  # (predictors, rows, 1 + moves): what is added to η, and its changes
    has_known: Mask  # the rows in which some of the error of a known level is averaged out


@dataclass(frozen=True)
class GroupErrors:
    """The errors of a classical fit's group effects, given all its other estimates."""

    whole: Predictor  # with that conditional posterior
    asked: Predictor  # the same, with only the levels of a question
    components: VarianceComponents  # the estimates, and then each of their moves
    shifts: Matrix | None  # flat vectors by column: the mean less the mode, and its moves
    is_at_modes: bool
    new: Sequence[NewPoints | tuple[str, ...]] = ()  # the question's new levels, by grouping

    @staticmethod
    def of(predictor: Predictor) -> GroupErrors | None:
        """Return the errors, if the fit is classical and has groups."""
        posterior = predictor.posterior
        if not isinstance(posterior, ClassicalEstimate) or predictor.is_curved:
            return None
        if not posterior.structure.n_levels or posterior.conditionals is None:
            return None
        shifts = None
        if (skew := posterior.skew_shifts) is not None:
            parts = skew.plain(posterior.structure.n_columns), *posterior.by_grouping(skew)
            shifts = np.hstack([part.reshape(skew.n_nodes, -1) for part in parts]).T
        whole = replace(predictor, posterior=posterior.given_coefficients, null_space=None)
        is_at_modes = posterior.integral == "laplace" and not predictor.family.link.linear
        return GroupErrors(whole, whole, posterior.estimated_components(), shifts, is_at_modes)

    def expecting(
        self, new: Sequence[Sized], levels: Sequence[Indices], n_draws: int
    ) -> GroupErrors:
        """Return the errors for a question about these levels, as `Predictor.expecting` does."""
        # Only a series needs to know which its new levels are.
        unnamed = [each if isinstance(each, NewPoints) else ("",) * len(each) for each in new]
        return replace(self, asked=self.whole.expecting(new, levels, n_draws), new=unnamed)

    def _joined(self, rows: Block) -> Block:
        """Return the rows in the one design, with their new levels marked as new."""
        joined = self.whole.stacking.joined(rows)
        pairs = zip(joined.groups, self.new, strict=True)
        return replace(joined, groups=tuple(replace(group, new=new) for group, new in pairs))

    @property
    def _sources(self) -> list[_Source]:
        """Classes share their columns, so the first of their predictors stands for them all."""
        stacking = self.whole.stacking
        return [
            _Source(grouping, int(owner), owners == owner)
            for grouping, owners in enumerate(stacking.of_terms)
            for owner in ([0] if stacking.shared else np.unique(owners))
        ]

    def _variances(self, joined: Block, sources: Sequence[_Source]) -> Vector:
        """Return the variance that some sources together give each row's predictor."""
        terms = {source.grouping: source.terms for source in sources}
        groups = tuple(
            replace(group, z=group.z * terms.get(grouping, False))
            for grouping, group in enumerate(joined.groups)
        )
        errors = self.whole.require_posterior().of_rows(
            replace(joined, groups=groups), self.whole.shift
        )
        return np.maximum(errors.squares[:, 0], 0.0)

    def _by_source(self, joined: Block) -> Matrix:
        return np.array([self._variances(joined, [source]) for source in self._sources])

    def level_sums(self, part: WeightedRows, edges: Indices) -> Iterator[LevelSums]:
        """Yield the sums that `shared` needs, for the rows between each two edges."""
        sds = np.sqrt(self._by_source(self._joined(part.rows)))
        for ends in pairwise(edges):
            cell = part.piece(span := slice(*ends))
            weights = np.tile(cell.weight, (1, self.whole.n_predictors, 1))
            yield self.asked.gradient_of(cell.rows, weights)[0], sds[:, span] @ cell.weight

    def shared(self, sums: Sequence[LevelSums]) -> Matrix:
        """Return the share of each source's variance that a cell's rows have in common.

        The shape is (cells, sources). It is 1 throughout where averaging would change little.
        """
        flat, sds = map(np.array, zip(*sums, strict=True))
        dense, *groups = self.asked.split(flat)
        shared, posterior = np.ones_like(sds), self.asked.require_posterior()
        for number, source in enumerate(self._sources):
            own = groups[source.grouping] * source.terms[:, None]
            has_several = own.any(axis=1).sum(axis=1) > 1
            if not (cells := np.flatnonzero(has_several & (sds[:, number] > 0))).size:
                continue
            weights = [np.zeros_like(effects[cells]) for effects in groups]
            weights[source.grouping] = own[cells]
            variances = posterior.of_sums(0 * dense[cells], weights).squares[:, 0]
            shared[cells, number] = np.minimum(variances / sds[cells, number] ** 2, 1.0)
        variances = (sds / or_one(dense[:, :1])) ** 2  # the first column is the cell's weight
        moves = (variances * (1 - shared)).sum(axis=1) / 2
        shared[moves <= _NEGLIGIBLE * np.sqrt((variances * shared).sum(axis=1))] = 1.0
        return shared

    def _conditional_variances(self, joined: Block, is_new: Mask) -> Matrix:
        """Return each source's variances. Known ones offset each other, and share their total."""
        variances, sources = self._by_source(joined), self._sources
        for owner in {source.predictor for source in sources}:
            own = [number for number, source in enumerate(sources) if source.predictor == owner]
            if len(own) > 1:
                of_new = (variances[own] * is_new[own]).sum(axis=0)
                together = self._variances(joined, [sources[number] for number in own]) - of_new
                apart = variances[own].sum(axis=0) - of_new
                factor = np.clip(together / or_one(apart), 0.0, len(own))
                variances[own] *= np.where(is_new[own], 1.0, factor)
        return variances

    def _bends(self, mean: MeanResponse, rows: Block, variances: Matrix) -> Matrix:
        """Return the variance of the log of a lognormal that is as skewed as each row's mean."""
        is_first = np.array([[source.predictor == 0] for source in self._sources])
        if mean.grows_exponentially:
            return variances * is_first
        if self.whole.n_predictors > 1 or self.whole.family.of_times:
            return 0 * variances
        first, second = mean.link.derivatives(mean.predictor.eta(rows)[0], variances.sum(axis=0))
        return variances * (second / or_one(first)) ** 2

    def _averaged(
        self, mean: MeanResponse, part: WeightedRows, shared: Matrix, *, wholly_if_new: bool = False
    ) -> _Averaged:
        """Work out what to average the rows over, given `shared` by source and row."""
        joined, sources = self._joined(part.rows), self._sources
        n_known = [means.shape[1] for means in self.whole.level_means]
        groups = [joined.groups[source.grouping] for source in sources]
        is_new = np.array(
            [g.codes >= n_known[s.grouping] for g, s in zip(groups, sources, strict=True)]
        )
        columns = (g.z * source.terms for g, source in zip(groups, sources, strict=True))
        priors = np.array(
            [
                np.einsum("ri,vij,rj->rv", z, self.components.groups[source.grouping], z)
                for z, source in zip(columns, sources, strict=True)
            ]
        )
        prior = or_one(priors[..., 0])
        variances = self._conditional_variances(joined, is_new)
        unlearned = np.where(is_new, 1.0, np.minimum(variances / prior, 1.0))
        # An average of lognormals is nearly a lognormal, with the same mean and variance (Fenton).
        bends = np.minimum(self._bends(mean, part.rows, variances * is_new), _MOST_BEND)
        bends[shared == 1] = 0.0
        in_common = np.where(bends > 0, np.log1p(shared * np.expm1(bends)) / or_one(bends), shared)
        averaged = variances * np.where(is_new & wholly_if_new, 1.0, 1 - in_common)
        of_known = (averaged * ~is_new).sum(axis=0) / or_one((variances * ~is_new).sum(axis=0))
        shifts = np.zeros((self.whole.n_predictors, len(joined), len(self.components)))
        if self.shifts is not None:
            shifts = self.whole.times(part.rows, self.shifts) * of_known[:, None]
        elif self.is_at_modes:  # in an old file. Under a canonical link this does what they would.
            averaged *= unlearned
        # A level's variance v = 1 / (1 / σ² + information) changes by (v / σ²)² dσ².
        relative_changes = (priors[..., 1:] - priors[..., :1]) / prior[..., None]
        relative_changes = np.clip(relative_changes, -_MOST_CHANGE, _MOST_CHANGE)
        # A series' new points have means of their own, which must not be stretched.
        is_series = np.array([[isinstance(group.new, NewPoints)] for group in groups])
        is_stretched = (bends > 0) & (shared > 0) & ~is_series
        return _Averaged(
            part,
            shares=np.maximum(averaged / prior, 0.0),
            share_changes=(1 - unlearned[..., None]) * relative_changes,
            stretches=np.where(is_stretched, np.sqrt(in_common / or_one(shared)), 1.0),
            shifts=shifts,
            has_known=of_known > 0,
        )

    def _rows(self, averaged: _Averaged, move: int | None = None) -> WeightedRows:
        """Return the rows to sum, perhaps a small step along one of the hyperparameters' moves."""
        part, shares, shift = averaged.part, averaged.shares, averaged.shifts[..., 0]
        if move is not None:
            shares = shares * np.exp(-_SMALL_MOVE * averaged.share_changes[..., move])
            shift = shift + _SMALL_MOVE * averaged.shifts[..., 1 + move]
        rows = part.rows
        population = list(part.population) or [0 * group.z for group in rows.groups]
        groups = list(rows.groups)
        for source, share, stretch in zip(self._sources, shares, averaged.stretches, strict=True):
            group = groups[source.grouping]
            own = rows.groups[source.grouping].z * source.terms[: group.z.shape[1]]
            population[source.grouping] = population[source.grouping] + own * share[:, None] ** 0.5
            z = group.z + own * (stretch[:, None] - 1)
            groups[source.grouping] = LevelRows(group.codes, z, group.new)
        if rows.offset is not None:
            shift = shift + np.outer(np.arange(len(shift)) < len(self.whole.centred), rows.offset)
        rows = replace(rows, groups=tuple(groups), offset=shift[0] if len(shift) == 1 else shift.T)
        return WeightedRows(rows, part.weight, tuple(population))

    def summed(
        self, mean: MeanResponse, parts: Sequence[WeightedRows], edges: Indices, shared: Matrix
    ) -> list[Totals]:
        """Return `mean.summed` for each cell, about its centre. `mean` is that of a population."""
        by_row = np.repeat(shared, np.diff(edges), axis=0).T
        versions = [self._averaged(mean, part, by_row) for part in parts]

        def at(move: int | None) -> list[Totals]:
            by_version = (summed_by_run(mean, self._rows(each, move), edges) for each in versions)
            return [reduce(operator.add, cell) for cell in zip(*by_version, strict=True)]

        totals, n_moves = at(None), len(self.components) - 1
        for move in range(n_moves if any(each.has_known.any() for each in versions) else 0):
            for total, moved in zip(totals, at(move), strict=True):
                total.remainder[:, move - n_moves] += (moved.value - total.value) / _SMALL_MOVE
        return totals

    def row_means(
        self, mean: MeanResponse, part: WeightedRows, edges: Indices, shared: Matrix
    ) -> Vector:
        """Return what stands for each row's prediction in an average, or NaN where that serves.

        Like a prediction, it is averaged over the whole spread of a new level. The prediction of
        a logged response is averaged over a known level's error too, so it always serves.
        """
        by_row = np.repeat(shared, np.diff(edges), axis=0).T
        averaged = self._averaged(mean, part, by_row, wholly_if_new=True)
        if mean.logged or not averaged.has_known.any():
            return np.full(len(part.rows), np.nan)
        no_offsets = np.zeros((len(mean.predictor.mean) + mean.n_further, 1))
        means = mean.moved(self._rows(averaged), no_offsets, self.components.take(slice(1)))
        return np.where(averaged.has_known, means[:, 0], np.nan)
