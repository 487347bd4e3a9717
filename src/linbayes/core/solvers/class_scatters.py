"""The scatters of the classes that have rows, under each named covariance."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import cached_property, reduce

import numpy as np

from linbayes.core.fits.densities import FourthMoments
from linbayes.core.fits.tuning import Tuning
from linbayes.core.linalg.arrays import Mask, Vector
from linbayes.core.linalg.factor import solve
from linbayes.core.linalg.span import varies
from linbayes.core.solvers.covariance import COMPARED, Scatter, compare_structures, scatters
from linbayes.core.summaries.moments import Moments
from linbayes.errors import counted, listing, quoted

BY_CLASS = ("full", "diagonal")
_ALL_BUT_EQUAL = 0.01  # in the log likelihood of a row


@dataclass(frozen=True)
class ClassScatters:
    groups: list[Moments]
    tails: list[FourthMoments]
    labels: list[str]
    columns: tuple[str, ...]
    _by_kind: dict[str, list[Scatter]] = field(default_factory=dict)

    def scatters(self, covariance: str) -> list[Scatter]:
        """Return one for each class, or one for all."""
        if covariance not in self._by_kind:
            self._by_kind[covariance] = scatters(self.groups, covariance)
        return self._by_kind[covariance]

    @cached_property
    def _compared(self) -> dict[str, float]:
        return compare_structures(self.groups, {name: self.scatters(name) for name in COMPARED})

    def statistics(self, covariance: str | None) -> dict[str, float]:
        """Return each named kind's BIC, and Box's M. A chosen covariance, None, has no BIC."""
        stats = self._compared
        if covariance not in (None, *COMPARED):
            stats = compare_structures(self.groups, self._by_kind)
        return {
            "log_likelihood": stats.get(f"log_likelihood_{covariance}", math.nan),
            "bic": stats.get(f"bic_{covariance}", math.nan),
            **{name: value for name, value in stats.items() if name.startswith(("bic", "box"))},
        }

    def nearest_kind(self, tuning: Tuning) -> str:
        """Name the kind that a choice is most like. Of two that are all but equal, the simpler."""
        weight = sum(group.weight for group in self.groups)
        per_row = {name: self._compared[f"log_likelihood_{name}"] / weight for name in COMPARED}
        gaps = {name: per_row["full"] - value for name, value in per_row.items()}
        if tuning.pooling == 1 or gaps["shared"] < _ALL_BUT_EQUAL:
            return "shared"
        if gaps["diagonal"] < _ALL_BUT_EQUAL:
            return "diagonal"
        if tuning.pooling > 0.5:
            return "shared"
        return "diagonal" if tuning.shrinkage > 0.5 else "full"

    @cached_property
    def shrinkage_target(self) -> tuple[Vector, Mask]:
        """The sd within classes, else between them; and the columns that have neither."""
        shared, whole = self.scatters("shared")[0], reduce(Moments.merge, self.groups)
        idle = ~varies(whole.factor, shared.offset)
        within = shared.norms / math.sqrt(whole.weight)
        target = np.where(varies(shared.root, shared.offset), within, whole.sd)
        return np.where(idle, np.maximum(np.abs(whole.mean), 1.0), target), idle

    def narrowness(self) -> Vector:
        """Return about the least ratio of each class's sd to the pooled one, in any direction."""
        (whole,), parts = self.scatters("shared"), self.scatters("full")
        if any(part.singular_columns.any() for part in parts):
            return np.ones(len(parts))
        ratios = [np.linalg.norm(solve(p.root, whole.root.T, transposed=True)) for p in parts]
        return np.sqrt(whole.weight / np.array([part.weight for part in parts])) / ratios

    def fault(self, covariance: str, at: int, part: Scatter) -> str:
        """Say in which columns one of a kind's scatters is singular."""
        singular, by_class = part.singular_columns, covariance in BY_CLASS
        whose = "The shared covariance"
        if by_class:
            whose = f"The covariance of class {quoted(self.labels[at])}"
        return (
            f"{whose} ({counted(part.weight, 'row')}) is singular: "
            f"{listing(np.array(self.columns)[singular])} {'is' if singular.sum() == 1 else 'are'} "
            f"constant or dependent within {'it' if by_class else 'each class'}."
        )
