"""Several linear predictors of one response, as functions of one flat vector."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from linbayes.core.linalg.arrays import Array, Matrix, Rows, Vector, affine, is_sparse, shifted
from linbayes.core.posterior.predictor import Predictor
from linbayes.core.summaries.blocks import Block, LevelRows
from linbayes.core.summaries.stacking import Stacking
from linbayes.core.summaries.structure import indicator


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
        parts = zip(
            self.stacking.groups(rows), self.stacking.of_terms, self.level_means, strict=True
        )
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

    def gradient_of(self, rows: Block, gradients: Array) -> Matrix:
        found = np.zeros((len(gradients), len(self.mean)))
        for own, (x, shift, place) in zip(gradients.swapaxes(0, 1), self._dense(rows), strict=True):
            totals = own.sum(axis=1, keepdims=True)
            slopes = own @ x - totals * shift if is_sparse(x) else own @ shifted(x, shift)
            found[:, place] = np.hstack([totals, slopes])
        for at, columns, place in self._grouped(rows):
            found[:, place] += gradients[:, at] @ columns
        return found
