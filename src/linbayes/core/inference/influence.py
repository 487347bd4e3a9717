"""Each row's score and information along some directions of the coefficients.

A direction is a column of changes in a fit's flat vector of coefficients, with one more entry for
the change in the log of its dispersion. A score is the slope of the row's log likelihood along it.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from linbayes.core.families.family import Family
from linbayes.core.families.joint import Compound
from linbayes.core.families.ordinal import Ordinal
from linbayes.core.families.piecewise import Hazard, PieceLikelihood
from linbayes.core.families.scalar import OnePredictor
from linbayes.core.linalg.arrays import Array, Indices, Matrix, Vector, capped_exp, or_one
from linbayes.core.posterior.predictor import Predictor
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.clock import Pieces

_STEP = 1e-3  # of the differences in the log of the dispersion


@dataclass(frozen=True)
class Derivatives:
    """Of one count of each row's loss, in the few quantities through which it sees the model."""

    slopes: Matrix  # (rows, quantities)
    curvatures: Array  # (rows, quantities, quantities)


def typical_dispersion(family: Family) -> Any:
    """Return the dispersion that a predictor's family is held at, or 1 if it has none."""
    return getattr(family.base if isinstance(family, Compound) else family, "dispersion", 1.0)


@dataclass(frozen=True)
class Influence:
    """The quantities are the family's predictors and then, if asked, the log of its dispersion."""

    predictor: Predictor
    expected: bool = False  # the information is the expected one, as in the textbook's GLM
    with_dispersion: bool = False

    def loadings(self, rows: Block, directions: Matrix) -> Array:
        """Return how each row's quantities move: shape (rows, quantities, directions)."""
        moves = self._of_predictors(rows, self.predictor.times(rows, directions[:-1]))
        if self.with_dispersion:
            moves = np.concatenate([moves, np.broadcast_to(directions[-1], (1, *moves.shape[1:]))])
        return moves.transpose(1, 0, 2)

    def information_within_rows(self, rows: Block, left: Matrix, right: Matrix) -> Any:
        """Return the information between two sets of directions that the quantities leave out."""
        return 0.0

    def derivatives(self, rows: Block, shift: Any = 0.0) -> Derivatives:
        """Evaluate them at the posterior mean, with the first predictor moved by `shift`."""
        eta = self.predictor.eta(rows)
        eta[0] += shift
        eta = self._of_predictors(rows, eta)
        logs, slopes, curvatures = self._terms(rows, eta, 0.0)
        if not self.with_dispersion:
            return Derivatives(slopes, curvatures)
        (down, slopes_down, _), (up, slopes_up, _) = (
            self._terms(rows, eta, step) for step in (-_STEP, _STEP)
        )
        whole = np.pad(curvatures, ((0, 0), (0, 1), (0, 1)))
        whole[:, -1, :-1] = whole[:, :-1, -1] = (slopes_up - slopes_down) / (2 * _STEP)
        whole[:, -1, -1] = (2 * logs - up - down) / _STEP**2
        return Derivatives(np.column_stack([slopes, (down - up) / (2 * _STEP)]), whole)

    def _of_predictors(self, rows: Block, values: Array) -> Array:
        """Take values by predictor and row to those that the family's likelihood reads."""
        family = self.predictor.family
        if isinstance(family, Ordinal):
            cuts = 1 + family.constants_of(family.prepared(rows))
            return np.asarray(values[0] + values[cuts, np.arange(len(rows))])
        return values[: family.n_predictors] if isinstance(family, Compound) else values

    def _terms(self, rows: Block, eta: Matrix, log_factor: float) -> tuple[Any, Matrix, Array]:
        """Return the log likelihood, if the dispersion needs it, and the loss's derivatives."""
        family, y = self.predictor.family, rows.y
        if isinstance(family, Ordinal):
            y = family.prepared(rows)
        dispersion = typical_dispersion(family) * np.exp(log_factor)
        if self.predictor.family.spread is not None:
            dispersion = dispersion / self.predictor.precision(rows)
        family = family.for_responses(y)
        expected = self.expected and rows.bounds is None
        family = family.at(dispersion, "expected" if expected else "observed")
        loss, slopes, curvatures = family.terms(y, eta, True)
        assert curvatures is not None
        if isinstance(family, OnePredictor) and not expected:  # with its negative part
            curvatures = family.derivatives(y, eta[0])[1][None] + 0 * curvatures
        logs = family.log_saturated(y) - loss if self.with_dispersion else None
        return logs, slopes.T, family.row_hessians(curvatures)


@dataclass(frozen=True, kw_only=True)
class HazardInfluence(Influence):
    """The quantities are the log of the events that a row expects, and its last log hazard."""

    pieces: Pieces
    places: Indices  # of the pieces' log hazards among the coefficients

    @cached_property
    def _rates(self) -> Vector:
        return capped_exp(self.predictor.mean[self.places])

    @cached_property
    def _likelihood(self) -> PieceLikelihood:
        return PieceLikelihood(pieces=self.pieces, rates=self._rates)

    def _averaged(self, spans: Any, directions: Matrix) -> Matrix:
        """Return the moves of the pieces' constants, averaged over each row's expected events."""
        totals = spans.over(self._rates[:, None])
        return np.asarray(
            spans.over(self._rates[:, None] * directions[self.places]) / or_one(totals)
        )

    def loadings(self, rows: Block, directions: Matrix) -> Array:
        spans = self._likelihood.spans(self._likelihood.prepared(rows))
        eta = self.predictor.times(rows, directions[:-1])[0]
        at_ends = directions[self.places[spans.ends]]
        return np.stack([eta + self._averaged(spans, directions), eta + at_ends], axis=1)

    def information_within_rows(self, rows: Block, left: Matrix, right: Matrix) -> Any:
        """Return the scatter of the constants' moves over the pieces that each row passed."""
        spans = self._likelihood.spans(self._likelihood.prepared(rows))
        risks = rows.weighted(capped_exp(self.predictor.eta(rows)[0]))
        by_piece = self._rates * spans.summed(risks)
        by_row = risks * spans.over(self._rates[:, None])[:, 0]
        whole = (left[self.places].T * by_piece) @ right[self.places]
        return whole - (self._averaged(spans, left).T * by_row) @ self._averaged(spans, right)

    def derivatives(self, rows: Block, shift: Any = 0.0) -> Derivatives:
        prepared = self._likelihood.prepared(rows)
        spans, eta = self._likelihood.spans(prepared), self.predictor.eta(rows)[0] + shift
        baselines = np.array([spans.over(self._rates[:, None])[:, 0], self._rates[spans.ends]])
        _, slopes, curvatures = Hazard().terms(prepared, eta + np.log(baselines + 1e-300), True)
        assert curvatures is not None
        return Derivatives(slopes.T, Hazard().row_hessians(curvatures))
