"""Barnard and Rubin's degrees of freedom, for any linear function of pooled coefficients."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np

from linbayes.core.integration.mixture import Mixture, Satterthwaite
from linbayes.core.linalg.arrays import Matrix, Vector, or_one

Question = TypeVar("Question", bound=Callable[..., Mixture])

_MOST_MISSING = 0.999  # of the information
_MOST_DOF = 1e6  # where nothing is missing, and complete rows would take z


@dataclass(frozen=True)
class Imputations:
    """How a classical fit's estimates differed between the completed tables."""

    root: Matrix  # of what that adds to the dense coefficients' covariance; a column for each table
    complete_dof: float = np.inf  # of the noise, where it gives all the coefficients the same

    def spread(self, pooled: Mixture, between: Vector) -> Satterthwaite:
        """Give each pooled variance its degrees of freedom, from the part of it that is `between`.

        With a share γ missing, 1 / ν = γ² / (m - 1) + (ν₀ + 3) / ((ν₀ + 1) ν₀ (1 - γ)), where
        complete rows would have ν₀ (Barnard and Rubin, Biometrika, 1999).
        """
        squares = pooled.squares[:, 0]
        share = np.clip(between / or_one(squares), 0.0, _MOST_MISSING)
        if isinstance(pooled, Satterthwaite):
            changes, noise_changes = pooled.changes / (1 - share[:, None]), pooled.noise_changes
        else:
            noise_changes = np.sqrt([2 / pooled.dof])
            changes = squares[:, None] * noise_changes
        complete = Satterthwaite.of(squares, changes, noise_changes).dof
        changes = changes * np.sqrt((complete + 3) / (complete + 1) / (1 - share))[:, None]
        drawn = squares * share * np.sqrt(2 / (self.root.shape[1] - 1))
        changes, noise_changes = np.column_stack([changes, drawn]), np.append(noise_changes, 0.0)
        spread = Satterthwaite.of(squares, changes, noise_changes)
        moves = getattr(pooled, "smooth_moves", None)
        moves = np.zeros((0, changes.shape[1] - 1)) if moves is None else moves
        dof = np.minimum(spread.dof, _MOST_DOF)
        return replace(spread, dof=dof, smooth_moves=np.pad(moves, ((0, 0), (0, 1))))


def allowing_for_imputations(question: Question) -> Question:
    """Make a posterior's method give each quantity its own degrees of freedom after imputation.

    The posterior's `imputed_pair` is itself without `imputations`, and the same with their
    covariance added once more. The two variances then differ by what the imputations add.
    """

    @wraps(question)
    def answer(posterior: Any, *arguments: Any, **named: Any) -> Mixture:
        if posterior.imputations is None:
            return question(posterior, *arguments, **named)
        pooled, wider = (question(member, *arguments, **named) for member in posterior.imputed_pair)
        between = wider.squares[:, 0] - pooled.squares[:, 0]
        return cast(Mixture, posterior.imputations.spread(pooled, between))

    return cast(Question, answer)
