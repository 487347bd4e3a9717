"""This module holds what a posterior needs to be pooled over multiple imputations."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import wraps
from typing import Concatenate, ParamSpec, Protocol, Self, TypeVar

import numpy as np

from linbayes.common.arrays import Matrix, Vector, or_one
from linbayes.core.integration.mixture import Mixture, Satterthwaite

_MOST_MISSING = 0.999  # the cap on the share of the information that is missing
_MOST_DOF = 1e6  # the cap where nothing is missing, and complete rows would take z


@dataclass(frozen=True)
class RubinsRules:
    """What Rubin's rules do to one imputation's posterior, to make it the pooled one.

    With m imputations, the pooled covariance is W + (1 + 1 / m) B, where W is the mean of their
    covariances and B is the covariance of their estimates. Arrays are over the dense coefficients,
    about the centre of the imputation that is kept.
    """

    place: int  # of the kept one among the imputations
    moves: Matrix  # (imputations, coefficients): each one's estimates, less the kept one's
    shift: Vector  # the pooled estimates, less the kept one's
    further: Matrix  # a root of what the kept one's covariance lacks
    between: Matrix  # a root of (1 + 1 / m) B
    missing_shares: Vector  # of the information, for each reported coefficient
    dispersions: Vector  # of the kept one's components, scaled to the mean over the imputations
    classical: bool

    def least_dof(self, complete_dof: float) -> float:
        """Return the least of the coefficients' degrees of freedom, by Barnard and Rubin's rule.

        `Imputations.error_distribution` has the equation.
        """
        shares = self.missing_shares
        observed_shares = 1 - np.minimum(shares, _MOST_MISSING)
        of_observed = (1 + 2 / (complete_dof + 1)) / (complete_dof * observed_shares)
        return float(1 / max((shares**2 / (len(self.moves) - 1) + of_observed).max(), 1e-12))


@dataclass(frozen=True)
class Imputations:
    """How a classical fit's estimates differed between the completed tables."""

    root: Matrix  # of what that adds to the dense coefficients' covariance; a column for each table
    complete_dof: float = np.inf  # of the noise, where it gives all the coefficients the same

    def error_distribution(self, pooled: Mixture, between: Vector) -> Satterthwaite:
        """Give each pooled variance its degrees of freedom, from the part of it that is `between`.

        With a share γ missing, 1 / ν = γ² / (m - 1) + (ν₀ + 3) / ((ν₀ + 1) ν₀ (1 - γ)), where
        complete rows would have ν₀ (Barnard and Rubin, Biometrika, 1999).
        """
        squares = pooled.squares[:, 0]
        share = np.clip(between / or_one(squares), 0.0, _MOST_MISSING)
        if isinstance(pooled, Satterthwaite):
            changes = pooled.changes / (1 - share[:, None])
            noise_changes, moves = pooled.noise_changes, pooled.smooth_moves
        else:
            moves = None
            noise_changes = np.sqrt([2 / pooled.dof])
            changes = squares[:, None] * noise_changes
        complete_dof = Satterthwaite.of(squares, changes, noise_changes).dof
        changes = changes * np.sqrt((complete_dof + 3) / (complete_dof + 1) / (1 - share))[:, None]
        error_of_between = squares * share * np.sqrt(2 / (self.root.shape[1] - 1))
        changes, noise_changes = (
            np.column_stack([changes, error_of_between]),
            np.append(noise_changes, 0.0),
        )
        errors = Satterthwaite.of(squares, changes, noise_changes)
        if moves is None:
            moves = np.zeros((0, changes.shape[1] - 1))
        dof = np.minimum(errors.dof, _MOST_DOF)
        return replace(errors, dof=dof, smooth_moves=np.pad(moves, ((0, 0), (0, 1))))


class _MayBeImputed(Protocol):
    """A posterior that can tell the imputations' share of any variance."""

    @property
    def imputations(self) -> Imputations | None: ...

    @property
    def imputed_pair(self) -> tuple[Self, Self]: ...


_Asked = TypeVar("_Asked", bound=_MayBeImputed)
_Arguments = ParamSpec("_Arguments")


def allowing_for_imputations(
    question: Callable[Concatenate[_Asked, _Arguments], Mixture],
) -> Callable[Concatenate[_Asked, _Arguments], Mixture]:
    """Make a posterior's method give each quantity its own degrees of freedom after imputation.

    The posterior's `imputed_pair` is itself without `imputations`, and the same with their
    covariance added once more. The two variances then differ by what the imputations add.
    """

    @wraps(question)
    def answer(
        posterior: _Asked, /, *arguments: _Arguments.args, **named: _Arguments.kwargs
    ) -> Mixture:
        if posterior.imputations is None:
            return question(posterior, *arguments, **named)
        pooled, wider = (question(member, *arguments, **named) for member in posterior.imputed_pair)
        between = wider.squares[:, 0] - pooled.squares[:, 0]
        return posterior.imputations.error_distribution(pooled, between)

    return answer
