"""The scatter matrices of a Gaussian classifier's classes, under each named kind of covariance."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np

from linbayes.common.arrays import Mask, Vector
from linbayes.core.fits.densities import FourthMoments
from linbayes.core.fits.tuning import Tuning
from linbayes.core.linalg.factor import solve
from linbayes.core.linalg.span import varies
from linbayes.core.solvers.covariance import COMPARED, Scatter, compare_structures, scatters
from linbayes.core.summaries.moments import Moments
from linbayes.errors import counted, listing, quoted

BY_CLASS = ("full", "diagonal")
"""The kinds of covariance that differ from class to class."""

_ALL_BUT_EQUAL = 0.01  # a difference between two kinds, in the log likelihood of one row


@dataclass(frozen=True)
class ClassScatters:
    """The summaries of the classes that have rows, and what can be learned from them alone."""

    groups: list[Moments]  # one for each class
    tails: list[FourthMoments]  # the same, or empty unless Ledoit-Wolf shrinkage needs them
    labels: list[str]
    columns: tuple[str, ...]

    @cached_property
    def _usual_kinds(self) -> dict[str, list[Scatter]]:
        return {kind: scatters(self.groups, kind) for kind in COMPARED}

    @cached_property
    def _spherical(self) -> list[Scatter]:
        return scatters(self.groups, "spherical")

    def scatters(self, covariance: str) -> list[Scatter]:
        """Return the scatters under this kind of covariance: one for each class, or one for all."""
        return self._spherical if covariance == "spherical" else self._usual_kinds[covariance]

    @cached_property
    def _usual_statistics(self) -> dict[str, float]:
        return compare_structures(self.groups, self._usual_kinds)

    def statistics(self, covariance: str | None) -> dict[str, float]:
        """Return this kind's log likelihood and BIC, the usual kinds' BICs, and Box's M test.

        None stands for a covariance that was chosen by leave-one-out, which has no BIC.
        """
        if covariance is None or covariance in COMPARED:
            stats = self._usual_statistics
        else:
            kinds = {covariance: self.scatters(covariance), **self._usual_kinds}
            stats = compare_structures(self.groups, kinds)
        return {
            "log_likelihood": stats.get(f"log_likelihood_{covariance}", math.nan),
            "bic": stats.get(f"bic_{covariance}", math.nan),
            **{name: value for name, value in stats.items() if name.startswith(("bic", "box"))},
        }

    def nearest_kind(self, tuning: Tuning) -> str:
        """Name the kind of covariance that a chosen pooling and shrinkage are most like.

        A simpler kind is named wherever it fits the rows all but as well as "full" does.
        """
        weight = sum(group.weight for group in self.groups)
        stats = self._usual_statistics
        per_row = {kind: stats[f"log_likelihood_{kind}"] / weight for kind in COMPARED}
        shortfalls = {kind: per_row["full"] - value for kind, value in per_row.items()}
        if tuning.pooling == 1 or shortfalls["shared"] < _ALL_BUT_EQUAL:
            return "shared"
        if shortfalls["diagonal"] < _ALL_BUT_EQUAL:
            return "diagonal"
        if tuning.pooling > 0.5:
            return "shared"
        return "diagonal" if tuning.shrinkage > 0.5 else "full"

    @cached_property
    def shrinkage_target(self) -> tuple[Vector, Mask]:
        """Return a positive sd for each column to shrink towards, and mark the constant columns.

        It is the sd within classes. Failing that it is the sd of all the rows, and for a column
        that is constant in all of them it is the size of that constant, or 1 if that is more.
        """
        (shared,) = self.scatters("shared")
        all_rows = reduce(Moments.merge, self.groups)
        is_constant = ~varies(all_rows.factor, shared.offset)
        within = shared.norms / math.sqrt(all_rows.weight)
        sd = np.where(varies(shared.root, shared.offset), within, all_rows.sd)
        return np.where(is_constant, np.maximum(np.abs(all_rows.mean), 1.0), sd), is_constant

    def narrowness(self) -> Vector:
        """Return about the least ratio of each class's sd to the pooled sd, in any direction.

        It is 1 / √trace(Σₖ⁻¹Σ), which is never above the exact ratio. If any class is singular,
        every class gets 1.
        """
        (shared,) = self.scatters("shared")
        classes = self.scatters("full")
        if any(scatter.singular_columns.any() for scatter in classes):
            return np.ones(len(classes))
        norms = [np.linalg.norm(solve(c.root, shared.root.T, transposed=True)) for c in classes]
        return np.sqrt(shared.weight / np.array([scatter.weight for scatter in classes])) / norms

    def fault(self, covariance: str, class_number: int, scatter: Scatter) -> str:
        """Write the sentence that names the columns in which a scatter is singular."""
        singular = scatter.singular_columns
        by_class = covariance in BY_CLASS
        whose = "The shared covariance"
        if by_class:
            whose = f"The covariance of class {quoted(self.labels[class_number])}"
        return (
            f"{whose} ({counted(scatter.weight, 'row')}) is singular: "
            f"{listing(np.array(self.columns)[singular])} {'is' if singular.sum() == 1 else 'are'} "
            f"constant or dependent within {'it' if by_class else 'each class'}."
        )
