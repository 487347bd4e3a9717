"""Repeated visits: what a design says of them, and each row's subject and visit."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from linbayes.common.arrays import Array, Indices, Mask
from linbayes.common.columns import Categories
from linbayes.errors import InputError

MOST_VISITS = 12  # whose covariance has 78 entries to learn


@dataclass(frozen=True)
class Visits:
    """The term us(visit | id), by which the rows of one subject have any covariance."""

    name: str  # as the formula has it
    column: str
    labels: tuple[str, ...]
    subject: str  # the name of what stands after the bar


@dataclass(frozen=True)
class VisitRows:
    """Each row's subject, and its visit's number. A row of no known subject is one of its own.

    Where the visit is a slope, a new row between visits has the number -1, and no known noise.
    """

    subjects: Categories
    visits: Indices

    def __getitem__(self, rows: slice | Indices | Mask) -> VisitRows:
        return VisitRows(self.subjects[rows], self.visits[rows])

    def require_scheduled(self) -> None:
        """Refuse rows that lie between visits."""
        if (self.visits < 0).any():
            raise InputError(
                "A row is at none of the visits that us() was fitted to, so its mean is known and "
                "its noise is not. Use those visits, or fit a group term such as (1 + time | id)."
            )

    def subject_numbers(self) -> Indices:
        """Number these rows' subjects from 0, with no gaps."""
        codes = self.subjects.codes
        distinct = np.where(codes < 0, -1 - np.arange(len(codes)), codes)
        return np.unique(distinct, return_inverse=True)[1]

    def by_subject(self, values: Array, n_visits: int) -> Array:
        """Arrange the rows' values by subject and visit, with zeros at the missed visits."""
        subjects = self.subject_numbers()
        table = np.zeros((subjects.max() + 1, n_visits, *values.shape[1:]))
        table[subjects, self.visits] = values
        return table
