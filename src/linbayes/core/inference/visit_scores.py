"""The scores of a model of repeated visits, in which a unit is a subject with all of its rows.

A subject's quantities are its visits' means. Their gradient is -K r and their Hessian is K, the
precision of the visits that it made. HC3 is then the jackknife over subjects (Mancl and DeRouen).
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from linbayes.common.arrays import Array, Matrix, Numbers
from linbayes.core.inference.influence import Derivatives, Influence, typical_dispersion
from linbayes.core.inference.score_sums import Scorer, ScoreSums, Units, summed
from linbayes.core.summaries.blocks import TILE_CELLS, Block
from linbayes.errors import InputError


@dataclass(frozen=True)
class VisitInfluence(Influence):
    """The factors of the chain rule, by subject and visit, with zeros where a visit was missed."""

    def _by_subject(self, rows: Block, values: Array) -> Array:
        assert rows.visits is not None and self.predictor.visits is not None
        return rows.visits.by_subject(values, len(self.predictor.visits.matrix))

    def loadings(self, rows: Block, directions: Matrix) -> Array:
        return self._by_subject(rows, self.predictor.times(rows, directions[:-1])[0])

    def derivatives(self, rows: Block, shift: Numbers = 0.0) -> Derivatives:
        predictor = self.predictor
        assert predictor.visits is not None
        roots = self._by_subject(rows, np.sqrt(rows.weighted(np.ones(len(rows)))))
        precisions = predictor.visits.precisions(roots > 0) * roots[:, None] * roots[:, :, None]
        precisions /= typical_dispersion(predictor.family)
        residuals = self._by_subject(rows, rows.y - predictor.eta(rows)[0] - shift)
        return Derivatives(-np.einsum("sij,sj->si", precisions, residuals), precisions)


class VisitScorer(Scorer):
    """A function from rows that hold whole subjects to the sums of those subjects' scores."""

    def _of_tiles(self, units: Units) -> Iterator[ScoreSums]:
        assert units.rows.visits is not None and self.directions is not None
        subjects = units.rows.visits.subject_numbers()
        order, firsts = (
            np.argsort(subjects, kind="stable"),
            np.unique(subjects, return_index=True)[1],
        )
        if (
            units.clusters
            and (units.clusters.codes != units.clusters.codes[firsts][subjects]).any()
        ):
            raise InputError(
                "Some subject has rows in several clusters, and us() takes a subject whole. Give "
                "the subjects' own column as cluster, or one such as their site."
            )
        at_once = max(TILE_CELLS // self.directions.shape[1], 1)
        for first, last in pairwise([*range(0, len(firsts), at_once), len(firsts)]):
            chosen = order[slice(*subjects[order].searchsorted([first, last]))]
            rows, ones = units.rows.take(chosen).piece(slice(None)), np.ones(last - first)
            derivatives = self.influence.derivatives(rows)
            scores = self._in_directions(rows, derivatives, ones, ones, units.clusters is None)
            clusters = None if units.clusters is None else units.clusters[firsts[first:last]]
            yield summed(scores, ones, clusters, None, {})
