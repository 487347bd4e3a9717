"""This module gives each row's score and information along some directions of the coefficients.

A direction is a column of changes in a fit's flat vector of coefficients, with one more entry for
the change in the log of its dispersion. A score is the slope of the row's log likelihood along it.
A row sees the model through a few quantities, such as its linear predictors. So by the chain rule
its score is -gradientᵀ loadings, and its information is loadingsᵀ Hessian loadings.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from linbayes.common.arrays import Array, Indices, Matrix, Numbers, Vector, capped_exp, or_one
from linbayes.core.families.family import Family
from linbayes.core.families.joint import CompoundFamily
from linbayes.core.families.ordinal import Ordinal
from linbayes.core.families.piecewise import Exposures, Hazard, PieceLikelihood
from linbayes.core.families.univariate import OnePredictor
from linbayes.core.posterior.predictor import Predictor
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.clock import Pieces

_STEP = 1e-3  # of the differences in the log of the dispersion


@dataclass(frozen=True)
class Derivatives:
    """The gradient and the Hessian of one count of each row's loss, in its quantities."""

    gradients: Matrix  # (rows, quantities)
    hessians: Array  # (rows, quantities, quantities)


def typical_dispersion(family: Family) -> Numbers:
    """Return the dispersion that a predictor's family is held at, or 1 if it has none."""
    return getattr(family.base if isinstance(family, CompoundFamily) else family, "dispersion", 1.0)


@dataclass(frozen=True)
class Influence:
    """The factors of that chain rule, in any family.

    The quantities are the family's predictors and then, if asked, the log of its dispersion.
    """

    predictor: Predictor
    expected: bool = False  # the information is the expected one, as in the textbook's GLM
    with_dispersion: bool = False

    def loadings(self, rows: Block, directions: Matrix) -> Array:
        """Return how each row's quantities move: shape (rows, quantities, directions)."""
        moves = self._as_family_reads(rows, self.predictor.times(rows, directions[:-1]))
        if self.with_dispersion:
            moves = np.concatenate([moves, np.broadcast_to(directions[-1], (1, *moves.shape[1:]))])
        return moves.transpose(1, 0, 2)

    def information_within_rows(self, rows: Block, left: Matrix, right: Matrix) -> Numbers:
        """Return the information between two sets of directions that the quantities leave out."""
        return 0.0

    def derivatives(self, rows: Block, shift: Numbers = 0.0) -> Derivatives:
        """Return the derivatives at the posterior mean, with the first predictor moved by `shift`.

        Those in the log of the dispersion are central differences.
        """
        eta = self.predictor.eta(rows)
        eta[0] += shift
        eta = self._as_family_reads(rows, eta)
        logs, gradients, hessians = self._terms(rows, eta, 0.0)
        if not self.with_dispersion:
            return Derivatives(gradients, hessians)
        (down, gradients_down, _), (up, gradients_up, _) = (
            self._terms(rows, eta, step) for step in (-_STEP, _STEP)
        )
        bordered = np.pad(hessians, ((0, 0), (0, 1), (0, 1)))
        bordered[:, -1, :-1] = bordered[:, :-1, -1] = (gradients_up - gradients_down) / (2 * _STEP)
        bordered[:, -1, -1] = (2 * logs - up - down) / _STEP**2
        return Derivatives(np.column_stack([gradients, (down - up) / (2 * _STEP)]), bordered)

    def _as_family_reads(self, rows: Block, values: Array) -> Array:
        """Take values by predictor and row to those that the family's likelihood reads.

        An ordered class reads η less each of the two cut points around it.
        """
        family = self.predictor.family
        if isinstance(family, Ordinal):
            cuts = 1 + family.constants_of(family.prepared(rows))
            return np.asarray(values[0] + values[cuts, np.arange(len(rows))])
        return values[: family.n_predictors] if isinstance(family, CompoundFamily) else values

    def _terms(self, rows: Block, eta: Matrix, log_factor: float) -> tuple[Numbers, Matrix, Array]:
        """Return each row's log likelihood, and its loss's gradient and Hessian in η.

        The dispersion is multiplied by exp(log_factor). The log likelihood is 0 if not needed.
        """
        family, y = self.predictor.family, rows.y
        if isinstance(family, Ordinal):
            y = family.prepared(rows)
        dispersion = typical_dispersion(family) * np.exp(log_factor)
        if self.predictor.family.dispersion_parameter is not None:
            dispersion = dispersion / self.predictor.precision(rows)
        family = family.for_responses(y)
        expected = self.expected and rows.bounds is None
        family = family.at(dispersion, "expected" if expected else "observed")
        loss, gradients, curvatures = family.terms(y, eta, True)
        assert curvatures is not None
        if isinstance(family, OnePredictor) and not expected:  # with its negative part
            curvatures = family.derivatives(y, eta[0])[1][None] + 0 * curvatures
        logs = family.log_saturated(y) - loss if self.with_dispersion else 0.0
        return logs, gradients.T, family.row_hessians(curvatures)


@dataclass(frozen=True, kw_only=True)
class HazardInfluence(Influence):
    """The same factors, where the baseline hazard is piecewise constant.

    The quantities are the log of the events that a row expects, and its last log hazard.
    """

    pieces: Pieces
    places: Indices  # of the pieces' log hazards among the coefficients

    @cached_property
    def _rates(self) -> Vector:
        """The baseline hazard in each piece, at the posterior mean."""
        return capped_exp(self.predictor.mean[self.places])

    @cached_property
    def _likelihood(self) -> PieceLikelihood:
        return PieceLikelihood(pieces=self.pieces, rates=self._rates)

    def _averaged(self, spans: Exposures, directions: Matrix) -> Matrix:
        """Return the moves of the pieces' log hazards, averaged over each row's expected events."""
        totals = spans.over(self._rates[:, None])
        return np.asarray(
            spans.over(self._rates[:, None] * directions[self.places]) / or_one(totals)
        )

    def loadings(self, rows: Block, directions: Matrix) -> Array:
        """Return how each row's two quantities move: shape (rows, 2, directions)."""
        spans = self._likelihood.spans(self._likelihood.prepared(rows))
        eta = self.predictor.times(rows, directions[:-1])[0]
        at_ends = directions[self.places[spans.ends]]
        return np.stack([eta + self._averaged(spans, directions), eta + at_ends], axis=1)

    def information_within_rows(self, rows: Block, left: Matrix, right: Matrix) -> Numbers:
        """Return the information between two sets of directions that the quantities leave out.

        It is the scatter of the log hazards' moves over the pieces that each row passed.
        """
        spans = self._likelihood.spans(self._likelihood.prepared(rows))
        risks = rows.weighted(capped_exp(self.predictor.eta(rows)[0]))
        by_piece = self._rates * spans.summed(risks)
        by_row = risks * spans.over(self._rates[:, None])[:, 0]
        whole = (left[self.places].T * by_piece) @ right[self.places]
        return whole - (self._averaged(spans, left).T * by_row) @ self._averaged(spans, right)

    def derivatives(self, rows: Block, shift: Numbers = 0.0) -> Derivatives:
        """Return the derivatives at the posterior mean, with η moved by `shift`."""
        prepared = self._likelihood.prepared(rows)
        spans = self._likelihood.spans(prepared)
        eta = self.predictor.eta(rows)[0] + shift
        baselines = np.array([spans.over(self._rates[:, None])[:, 0], self._rates[spans.ends]])
        _, gradients, curvatures = Hazard().terms(prepared, eta + np.log(baselines + 1e-300), True)
        assert curvatures is not None
        return Derivatives(gradients.T, Hazard().row_hessians(curvatures))
