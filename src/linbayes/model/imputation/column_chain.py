"""Imputation one column at a time, for rows in groups or series and columns far from Gaussian.

Each column with holes has its own regression on the other predictors and on their group means,
with an effect for every grouping and a path for every series. A trait has one value for each of
its groups. A hole is drawn from that regression times the model's likelihood.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy.special import ndtri

from linbayes.common.arrays import Matrix, Vector
from linbayes.common.columns import Categories, Chunk
from linbayes.core.families.covariate_model import dummies
from linbayes.formula.design import Design
from linbayes.formula.fillable import Fillables
from linbayes.model.imputation.belonging import Belonging, numbered
from linbayes.model.imputation.imputed_variable import CompletedTable, ImputedVariable, shaping_of
from linbayes.model.imputation.joint_chain import Filling
from linbayes.model.imputation.joint_moves import Responses
from linbayes.model.imputation.lent_effects import FamilyLender, GaussianLender, lender_for
from linbayes.model.imputation.likelihood import DrawnLikelihood


def _with_holes(filling: Filling) -> list[int]:
    """Return the places of the fillable columns that have holes."""
    names = filling.fillables.names
    return [at for at, name in enumerate(names) if not filling.rows.complete([name]).all()]


def needs_columns(filling: Filling, belonging: Belonging) -> bool:
    """Say whether one Gaussian model of independent rows would misstate what they lack."""
    shapings = (shaping_of(filling, belonging, at) for at in _with_holes(filling))
    return bool(belonging.terms or filling.fillables.has_heaps) or any(
        shaping.matters for shaping in shapings if shaping
    )


def _response_scores(design: Design, rows: Chunk) -> Matrix:
    """Return the response's columns as covariates: dummies, or the normal scores of numbers."""
    scores = []
    for name in dict.fromkeys(c for node in design.formula.responses for c in node.columns()):
        if isinstance(column := rows.columns[name], Categories):
            codes = numbered(column)
            scores.append(dummies(codes[:, None], (int(codes.max()) + 1,))[:, 1:])
            continue
        _, places, counts = np.unique(column, return_inverse=True, return_counts=True)
        scores.append(ndtri((counts.cumsum() - counts / 2) / len(rows))[places, None])
    return np.hstack(scores)


class ColumnChain:
    """The state of the chain: what stands in the holes, and a draw of each column's regression."""

    def __init__(
        self,
        design: Design,
        start: Filling,
        belonging: Belonging,
        weight: Vector,
        rng: np.random.Generator,
        *,
        matches: bool = False,
    ) -> None:
        """Start each column's holes from its regression on the other columns and the response.

        With `matches`, each column that needs it is filled by predictive mean matching.
        """
        self._design = design
        filling = replace(start, codes=start.codes.copy(), values=start.values.copy())
        self._table = CompletedTable(filling, start.filled, belonging, weight)
        self._lender: GaussianLender | FamilyLender | None = None
        self._columns = [ImputedVariable(self._table, at, rng) for at in _with_holes(start)]
        scores = _response_scores(design, start.rows)
        for column in self._columns:
            column.begin(design, scores)
            column.is_matched = matches and column.can_be_matched(design)

    @property
    def matches(self) -> bool:
        return any(column.is_matched for column in self._columns)

    @property
    def responses(self) -> Responses:
        """The model's view of the rows in the latest sweep."""
        return self._table.responses

    @property
    def filling(self) -> Filling:
        return self._table.filling

    @property
    def filled(self) -> Chunk:
        return self._table.filled

    def sweep(self, likelihood: DrawnLikelihood, rng: np.random.Generator) -> None:
        """Draw every column's regression again, and then its holes, given a draw from a fit."""
        if (clusters := self._table.belonging.clusters) and self._lender is None:
            self._lender = lender_for(likelihood, clusters, self._table.weight)
        self.sweep_given(Responses.of_draw(likelihood, self.filled, self._lender, rng))

    def sweep_given(self, responses: Responses) -> None:
        """Draw every column's regression and holes, given any draw of the model of the response."""
        self._table.responses = responses
        for column in self._columns:
            if not column.is_matched:
                column.sweep(others_move=len(self._columns) > 1)
        # These come last, as the effects in `responses` don't give way to them.
        for column in self._columns:
            if column.is_matched:
                column.match(self._design)

    def settle(self) -> None:
        """End the warm-up: the covariate model takes the shapes that the chain has come to."""
        shapes = {column.shape.name: column.shape for column in self._columns}
        columns = tuple(shapes.get(shape.name, shape) for shape in self.filling.fillables.columns)
        self._table.filling = Filling.of(Fillables(columns), self.filling.rows, self.filled)
