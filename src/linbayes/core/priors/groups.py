"""What every kind of grouping gives: its prior in a fit, and what is reported of that.

A grouping is a term with effects at each of many levels. The levels are exchangeable, as in
(1 + x | g), or are the times of some series. `registry.py` has the kinds.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from linbayes.common.arrays import Array, Mask, Matrix, Vector, row_squares
from linbayes.core.priors.roots import LevelRoot
from linbayes.core.priors.scale import HierarchicalPrior
from linbayes.core.summaries.layout import Grouping

Parameters: TypeAlias = tuple[Vector, ...]
"""The numbers that say how a series moves, each with a value at every node.

Any sd among them is a ratio to the series' typical sd. Exchangeable levels have none.
"""


class GroupColumns(NamedTuple):
    """What a grouping's prior may know of the rows."""

    mean: Vector  # of the column that each of its terms multiplies
    sd: Vector
    # Its sds are ratios to a σ that is maximised out, and it has a level for every row. The
    # likelihood may then rise without end as σ falls to 0.
    may_replace_noise: bool = False


class Reported(NamedTuple):
    """The names of one hyperparameter, as users read it."""

    group: str
    term: str
    other: str | None  # for the correlation of two terms, the second
    is_sd: bool
    label: str  # in a summary, beside the group's name
    title: str  # of a column of draws


@dataclass(frozen=True)
class GroupPrior(HierarchicalPrior, ABC):
    """The prior of one grouping's effects in one fit.

    Its hyperprior may have a second component, which lies so far away in θ that no search would
    reach it. The last three methods are for such a prior, and as they stand say that it has none.
    """

    grouping: Grouping
    columns: GroupColumns

    @abstractmethod
    def root(self, theta: Matrix, unit: float, fixed: Vector) -> LevelRoot: ...

    def resolution(self, weight: float) -> float:
        return 0.5 * math.sqrt(self.grouping.n_levels / weight)

    def variance(self, root: Array) -> Vector:
        """Return, by node, the mean over the rows of the variance that it adds to the first η.

        That is E[zᵀRRᵀz] for a level's root R, as if the columns z were uncorrelated.
        """
        labels = self.grouping.term_labels
        first = "" if self.grouping.mixing is None else labels[0]
        in_first = np.array(labels) == first
        mean, sd = self.columns.mean * in_first, self.columns.sd * in_first
        return row_squares(mean @ root) + row_squares(root) @ sd**2

    @cached_property
    def _in_noise(self) -> Mask:
        """Which terms are in the formula of the noise, whose log has no unit."""
        is_labelled = np.array(self.grouping.term_labels) == "noise"
        return is_labelled & (self.grouping.mixing is None)

    def units(self, unit: float) -> Vector:
        """Return the unit of each term's sd, given that of the linear predictor."""
        return np.where(self._in_noise, 1.0, unit)

    def for_each_class(self, roots: Array) -> Array:
        """Return the root of all the terms, from that of one class's if classes share them."""
        mixing = self.grouping.mixing
        return roots if mixing is None else np.asarray(np.kron(mixing, roots), np.float64)

    def other_starts(self, theta: Vector) -> list[Vector]:
        """Return points in the second component to search from, given the mode in the first."""
        return []

    def favours_other_mode(self, theta: Vector) -> bool:
        """Say whether the second component may have mass, given the mode in the first."""
        return False

    def for_thinning(self, theta: Matrix) -> Matrix:
        """Return the coordinates whose moments a few nodes must keep, as they set predictions."""
        return theta


class GroupKind(Protocol):
    """How the effects of a grouping's levels are related. It knows nothing of any rows."""

    @property
    def mimics_noise(self) -> bool:
        """Whether its effects can pass for noise, even where the levels are fewer than the rows."""

    def prior(self, grouping: Grouping, columns: GroupColumns) -> GroupPrior: ...

    def reported(self, grouping: Grouping) -> list[Reported]:
        """Name the hyperparameters that users read. They need not be the coordinates of θ."""

    def reported_values(
        self, grouping: Grouping, roots: Array, dynamics: Parameters
    ) -> list[Vector]:
        """Return the value of each of those, by node.

        `roots` has a root of a typical level's covariance, in the unit of η: (nodes, terms, terms).
        """
