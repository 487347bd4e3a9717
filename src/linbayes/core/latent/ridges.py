"""The groupings whose variance the rows may confuse with the noise's, or with another's."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from linbayes.common.arrays import Indices
from linbayes.core.integration.lattice import Proposal
from linbayes.core.integration.mode import Mode
from linbayes.core.integration.ridge import RidgeProposal
from linbayes.core.latent.problem import HyperparameterDensity
from linbayes.core.latent.variance_errors import coordinates_of
from linbayes.core.priors.groups import GroupPrior
from linbayes.core.summaries.layout import Grouping

_FEWEST_LEVELS = 100  # with fewer, no sum of variances is known well enough to make a ridge
_ALIKE = 0.4  # the ratio of two numbers of levels, or of levels and rows, from which that may be
_LOOSE = 0.05  # the least posterior sd of a log sd along which a ridge can bend

Rivals = Callable[[Grouping], list[int]]
"""A function that gives the numbers of levels of what a grouping may be confused with."""


def _loose_suspects(problem: HyperparameterDensity, mode: Mode, rivals: Rivals) -> Indices:
    """Return the coordinates of such groupings' sds that are poorly known, the loosest first."""

    def is_suspect(prior: GroupPrior) -> bool:
        group = prior.grouping
        if group.timeline is not None or group.n_levels < _FEWEST_LEVELS:
            return False
        return any(_ALIKE < count / group.n_levels < 1 / _ALIKE for count in rivals(group))

    suspects = np.flatnonzero(coordinates_of(problem.prior, is_suspect) & problem.prior.is_sd)
    if not len(suspects):
        return suspects
    suspects += int(problem.learns_dispersion)
    sds = np.linalg.norm(Proposal.around(mode, problem.is_sd).axes[suspects], axis=1)
    return suspects[np.argsort(-sds)][: np.count_nonzero(sds > _LOOSE)]


def _rows_if_noisy(problem: HyperparameterDensity) -> list[int]:
    n_rows = problem.prior.predictors[0].column_summary.moments.n_rows
    return [n_rows] if problem.learns_dispersion else []


def may_trade_with_noise(problem: HyperparameterDensity, mode: Mode) -> bool:
    """Say whether the dispersion may range far beyond what its own curvature suggests."""
    return len(_loose_suspects(problem, mode, lambda _: _rows_if_noisy(problem))) > 0


def along_any_ridge(problem: HyperparameterDensity, mode: Mode, known: float) -> Proposal | None:
    """Return a proposal that follows a ridge, if such a grouping's sd runs along one."""

    def rivals(group: Grouping) -> list[int]:
        others = (other for other in problem.layout.plain_groups if other is not group)
        return [*(other.n_levels for other in others), *_rows_if_noisy(problem)]

    ridges = (
        RidgeProposal.along(problem.log_density, mode, problem.is_sd, known, coordinate)
        for coordinate in _loose_suspects(problem, mode, rivals)
    )
    return next(filter(None, ridges), None)
