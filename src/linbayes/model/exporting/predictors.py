"""A fit's linear predictors on one row, with the variance that its new groups add to each."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np

from linbayes.common.arrays import Matrix
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.posterior.predictor import Predictor
from linbayes.export import tree
from linbayes.export.tree import Expression
from linbayes.formula.design import Design
from linbayes.formula.exporting.row import Row
from linbayes.formula.exporting.terms import linear_sum, piece_value
from linbayes.formula.terms.group import GroupTerm


class Gaussian(NamedTuple):
    """A linear predictor at the estimates. Its variance is 0 unless a row's group is new."""

    mean: Expression
    variance: Expression


@dataclass(frozen=True)
class RowPredictors:
    """The linear predictors of one response."""

    row: Row
    fit: RegressionFit
    predictor: Predictor

    def _design_of(self, number: int) -> Design | None:
        """Return the formula of a predictor, or None for one that is a constant."""
        design, stacking = self.row.design, self.predictor.stacking
        if stacking.shared or not number:
            return design
        return design.of_further.get(stacking.names[number - 1])

    def __getitem__(self, number: int) -> Gaussian:
        predictor, row = self.predictor, self.row
        place = predictor.stacking.places[number]
        coefficients = predictor.centred.ravel()[place]
        terms = [tree.constant(coefficients[0])]
        if (design := self._design_of(number)) is not None:
            centre = predictor.shift[place.start : place.stop - 1]
            terms += linear_sum(row, design.coding, coefficients[1:], centre)
            terms += (row.number(node.children[0]) for node in design.formula.offsets)
        variances = []
        for at, group in enumerate(row.design.groups):
            owned = np.flatnonzero(predictor.stacking.of_terms[at] == number).tolist()
            copies = len(predictor.level_means[at]) // len(self.covariates[at])
            z = self.covariates[at] * copies  # once for each class
            coded = row.coded(group.levels.node, group.levels.levels)
            terms += (coded.lookup(predictor.level_means[at][term]) * z[term] for term in owned)
            pairs = combinations_with_replacement(owned, 2)
            covariance = self._covariances[at]
            variance = tree.total((2 - (i == j)) * covariance[i, j] * z[i] * z[j] for i, j in pairs)
            variances.append(coded.lookup(np.append(np.zeros(coded.n_known), [1, 1])) * variance)
        return Gaussian(tree.total(terms), tree.total(variances))

    @cached_property
    def _covariances(self) -> list[Matrix]:
        """Each grouping's covariance: its estimate, or its posterior mean."""
        posterior = self.fit.posterior
        # A classical fit has further values after its estimate, which say how that may err.
        nodes = posterior.estimated_components().take(slice(len(posterior.weights)))
        return [np.tensordot(posterior.weights, covariances, 1) for covariances in nodes.groups]

    @cached_property
    def covariates(self) -> list[list[Expression]]:
        """What each grouping's effects multiply."""
        return [
            [z - shift for z, shift in zip(self._columns(g), g.grouping.shift, strict=True)]
            for g in self.row.design.groups
        ]

    def _columns(self, group: GroupTerm) -> Iterator[Expression]:
        for coding, _ in group.parts:
            if coding.intercept:
                yield tree.constant(1)
            for piece in coding.pieces:
                yield from (piece_value(self.row, piece, unit) for unit in np.eye(piece.size))

    def named(self, name: str) -> Gaussian | None:
        """Return the predictor of a further formula or a cut point, if the model has it."""
        names = self.predictor.stacking.names
        if name in names:
            return self[1 + names.index(name)]
        if name != "noise" or (separate := self.fit.outcome.noise) is None:
            return None
        coefficients, coding = (
            separate.responses[0].centred,
            self.row.design.of_further[name].coding,
        )
        terms = linear_sum(self.row, coding, coefficients[1:], separate.centre)
        return Gaussian(tree.total([coefficients[0], *terms]), tree.constant(0))
