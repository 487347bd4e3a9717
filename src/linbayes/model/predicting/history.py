"""`predict(history=)`: a subject's visit, given the responses at their other visits.

With the covariance Σ, the visit v regresses on the others H with the slopes b = Σ_HH⁻¹ Σ_Hv. Its
mean moves by bᵀr, for their residuals r, and its variance falls to Σ_vv - Σ_vH b. That mean has the
error of the coefficients, through x_v - bᵀX_H, and that of the slopes, as in any regression.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from linbayes.common.arrays import Indices, Matrix, Vector
from linbayes.common.columns import match_name
from linbayes.common.notices import Notice, announce
from linbayes.core.fits.fit import linear
from linbayes.core.posterior.predictor import Predictor
from linbayes.core.predictive.gaussian import GaussianPredictive
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.patterns import places_of_rows
from linbayes.errors import InputError, listing
from linbayes.io.tables import Table
from linbayes.model.data.complete_rows import UsableRows
from linbayes.model.subjects.spans import gathered

if TYPE_CHECKING:
    from linbayes.model.state import State


@dataclass(frozen=True)
class History:
    """The visits that some subjects have made, with their responses."""

    predictor: Predictor
    rows: Block
    subjects: dict[str, int]
    places: Indices  # of each subject's row at each visit, or -1. The last subject has no rows.
    degrees: Vector  # of freedom, from which each visit's variance was learned

    @staticmethod
    def of(state: State, history: Table, new: Table) -> History:
        """Read the visits so far, for the subjects of the `new` rows."""
        if (term := state.design.visits) is None:
            raise InputError(
                "history is for a model with us(visit | id). Any other takes more rows by update."
            )
        if not all(match_name(name, new.names) for name in term.subject_columns):
            raise InputError(
                f"history needs to know whose each row is. Add {listing(term.subject_columns)} to "
                "the rows to predict."
            )
        fit, weights = linear(state.fit), state.weights if state.precisions else None
        kinds = state.labelled_kinds(weights)
        usable = UsableRows(
            history, kinds, state.row_design.within([weights or ""]), nullable=state.design.nullable
        )
        if (chunk := gathered(usable.parts)) is None:
            raise InputError(f"history has no visit to go by. {usable.none_left()}")
        if lacking := sorted(usable.census().missing.keys() - set(term.responses)):
            text = f"The rows of history that lack {listing(lacking)} were left out."
            announce([Notice("data", text)])
        rows, noise = state.design.encode(chunk, weights, labelled=True), fit.outcome.visit_noise
        assert rows.visits is not None and noise is not None
        _require_known_groups(rows)
        labels = sorted(rows.visits.subjects.present())
        places = places_of_rows(term.layout, [rows.visits])
        return History(
            fit.predictors()[0],
            rows,
            {label: number for number, label in enumerate(labels)},
            np.pad(places, ((0, 1), (0, 0)), constant_values=-1),
            noise.attendance.astype(np.float64) - len(state.layout.terms) / len(noise.attendance),
        )

    def _columns(self, rows: Block) -> Matrix:
        return np.asarray(self.predictor.times(rows, np.eye(len(self.predictor.mean)))[0])

    def predictive(self, rows: Block) -> GaussianPredictive:
        """Return each row's distribution, given its subject's responses at any other visits."""
        predictor, covariance, visits = self.predictor, self.predictor.visits, rows.visits
        assert covariance is not None and visits is not None
        visits.require_scheduled()
        _require_known_groups(rows)
        known = [self.subjects.get(label, -1) for label in visits.subjects.labels]
        places = self.places[np.array([*known, -1])[visits.subjects.codes]]
        is_own = visits.visits[:, None] == np.arange(places.shape[1])
        is_given = (places >= 0) & ~is_own
        given, owners = self.rows.take(places[is_given]).piece(slice(None)), is_given.nonzero()[0]

        precisions = covariance.precisions(is_given)
        slopes = np.einsum("rij,rj->ri", precisions, covariance.matrix[visits.visits])
        roots, given_roots = (np.sqrt(each.weighted(np.ones(len(each)))) for each in (rows, given))
        residuals = np.zeros(is_given.shape)
        residuals[is_given] = (given.y[:, 0] - predictor.eta(given)[0]) * given_roots
        moves = (slopes * residuals).sum(axis=1)
        mean = predictor.eta(rows)[0] + np.where(is_given.any(axis=1), moves / roots, 0.0)
        columns, factors = self._columns(rows), slopes[is_given] * given_roots / roots[owners]
        np.subtract.at(columns, owners, np.nan_to_num(factors)[:, None] * self._columns(given))
        errors = predictor.error_distribution(columns)

        # Each slope takes a degree of freedom from the subjects who have all these visits. A
        # posterior mean of the covariance allows for that already.
        degrees = np.where(is_given | is_own, self.degrees, np.inf).min(axis=1)
        spent = is_given.sum(axis=1) * predictor.classical
        inflation = degrees / np.maximum(degrees - spent, np.minimum(degrees, 1.0))
        errors, variances = covariance.of_contrasts(errors, is_own - slopes, inflation)
        noise = np.outer(variances / roots**2, predictor.require_posterior().dispersions)
        leverages = np.einsum("ri,rij,rj->r", residuals, precisions, residuals) / degrees
        of_slopes = np.where(leverages[:, None] > 0, noise * leverages[:, None], 0.0)
        of_mean = errors.plus_noise(of_slopes)
        return GaussianPredictive(mean, of_mean, of_mean.plus_noise(noise))


def _require_known_groups(rows: Block) -> None:
    if any(len(group.new) for group in rows.groups):
        raise InputError(
            "With history, every row needs a level of each grouping that the model was fitted to. "
            "Refit with the new groups' rows, or leave history out."
        )
