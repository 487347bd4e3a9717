"""Several linear predictors of one response, as functions of one flat vector."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logit

from linbayes.core.factors.structure import indicator
from linbayes.core.families.zeros import ExtraZeros
from linbayes.core.linalg.arrays import (
    Array,
    Matrix,
    Rows,
    Vector,
    affine,
    is_sparse,
    row_squares,
    shifted,
)
from linbayes.core.posterior.factored import Factored
from linbayes.core.posterior.predictor import Predictor
from linbayes.core.summaries.blocks import Block, LevelRows
from linbayes.core.summaries.stacking import Stacking

_LEAST_RATE = 1e-12


@dataclass(frozen=True, kw_only=True)
class StackedPredictor(Predictor):
    stacking: Stacking
    shift: Vector  # of every column in the one design

    def _dense(self, rows: Block) -> Iterator[tuple[Rows, Vector, slice]]:
        for x, place in zip(self.stacking.columns(rows), self.stacking.places, strict=True):
            yield x, self.shift[place.start : place.stop - 1], place

    def _grouped(self, rows: Block) -> Iterator[tuple[int, Rows, slice]]:
        """A predictor, its columns in one grouping, and that grouping's place."""
        start = self.centred.size
        groups = self.stacking.groups(self._renumbered(rows))
        parts = zip(groups, self.stacking.of_terms, self.level_means, strict=True)
        for group, owners, own in parts:
            known = group.codes < own.shape[1]  # any other level has no effect here
            for at in np.unique(owners):
                z = group.z * np.outer(known, owners == at)
                columns = indicator(LevelRows(group.codes * known, z), own.shape[1])
                yield int(at), columns, slice(start, start + own.size)
            start += own.size

    def times(self, rows: Block, vectors: Matrix) -> Array:
        found = np.stack([affine(x, shift, vectors[own]) for x, shift, own in self._dense(rows)])
        for at, columns, place in self._grouped(rows):
            found[at] += columns @ vectors[place]
        return found

    def eta(self, rows: Block) -> Matrix:
        found = self.times(rows, self.mean[:, None])[:, :, 0]
        if rows.offset is not None:
            found[: None if self.stacking.shared else 1] += rows.offset
        return found

    def eta_at(self, rows: Block, offsets: Matrix) -> Array:
        """In a classical fit, the rate of extra zeros moves in a straight line with its errors.

        That is the delta method. Near a rate of 0 the error of its log odds grows without bound,
        and Gaussian draws of those would make every row a zero half of the time.
        """
        drawn = super().eta_at(rows, offsets)
        if not (self.classical and isinstance(self.family, ExtraZeros)) or self.family.hurdle:
            return drawn
        at = self.family.n_predictors - 1
        x, shift, place = list(self._dense(rows))[at]
        errors, estimate = affine(x, shift, offsets[place]), self.eta(rows)[at][:, None]
        rates = expit(estimate) * (1 + expit(-estimate) * errors)
        drawn[at] += logit(np.clip(rates, _LEAST_RATE, 1 - _LEAST_RATE)) - estimate - errors
        # What a rate can't take below 0 goes to the mean, whose error was drawn to offset it.
        drawn[0] += np.log1p(np.maximum(-rates, 0.0))
        return drawn

    def first_variances(self, rows: Block) -> Vector:
        posterior = self.posterior
        assert isinstance(posterior, Factored)
        owners = posterior.structure.owners(self.stacking)
        own = owners.rows_of(posterior.arranged(self.stacking.joined(rows), self.shift), 0)
        shared, alone = posterior.gaussians.loadings(own, owners.columns[0])
        moves = posterior.offsets_of(own, owners.columns[0])
        return posterior.weights @ (row_squares(shared) + alone + moves**2)

    def gradient_of(self, rows: Block, gradients: Array) -> Matrix:
        found = np.zeros((len(gradients), len(self.mean)))
        for own, (x, shift, place) in zip(gradients.swapaxes(0, 1), self._dense(rows), strict=True):
            totals = own.sum(axis=1, keepdims=True)
            slopes = own @ x - totals * shift if is_sparse(x) else own @ shifted(x, shift)
            found[:, place] = np.hstack([totals, slopes])
        for at, columns, place in self._grouped(rows):
            found[:, place] += gradients[:, at] @ columns
        return found
