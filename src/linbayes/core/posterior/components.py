"""Variance components: the family's dispersion, and the covariance of each grouping's effects."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from linbayes.common.arrays import Array, Indices, Vector


@dataclass(frozen=True)
class VarianceComponents:
    """Several values of the variance components, on the first axis."""

    dispersions: Vector
    groups: tuple[Array, ...] = ()  # (values, terms, terms)

    @staticmethod
    def joined(parts: Sequence[VarianceComponents]) -> VarianceComponents:
        """Return the values of all these parts, in order."""
        groups = zip(*(part.groups for part in parts), strict=True)
        dispersions = np.concatenate([part.dispersions for part in parts])
        return VarianceComponents(dispersions, tuple(map(np.concatenate, groups)))

    def __len__(self) -> int:
        return len(self.dispersions)

    def take(self, chosen: Indices | slice) -> VarianceComponents:
        """Return the chosen values."""
        groups = tuple(covariance[chosen] for covariance in self.groups)
        return VarianceComponents(self.dispersions[chosen], groups)

    def distinct(self) -> tuple[VarianceComponents, Indices]:
        """Return the distinct values, and the index among those of each original value."""
        flat = np.column_stack(
            [self.dispersions, *(group.reshape(len(group), -1) for group in self.groups)]
        )
        _, first, places = np.unique(flat, axis=0, return_index=True, return_inverse=True)
        return self.take(first), places.ravel()

    def towards(self, others: VarianceComponents, share: float) -> VarianceComponents:
        """Move from one value this share of the way to each of the others."""
        pairs = zip(
            (self.dispersions, *self.groups), (others.dispersions, *others.groups), strict=True
        )
        dispersions, *groups = (start + share * (end - start) for start, end in pairs)
        return VarianceComponents(dispersions, tuple(groups))

    def median(self) -> VarianceComponents:
        """Return the median of each entry, as one value."""
        groups = tuple(np.median(covariance, axis=0)[None] for covariance in self.groups)
        return VarianceComponents(np.median(self.dispersions, keepdims=True), groups)


def of_estimated_noise(dispersion: float, dof: float) -> VarianceComponents:
    """Return a variance estimated on these degrees of freedom, and that plus its error."""
    return VarianceComponents(dispersion * np.array([1.0, 1 + np.sqrt(2 / dof)]))
