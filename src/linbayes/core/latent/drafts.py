"""Drafts, which are quick fits of one model to many tables that are nearly alike.

A draft starts its search where the last one ended, and stops it sooner. It takes few nodes, and no
refinement. Its errors are a small share of a standard error, and much the same in each table, so
one whole fit can correct the average of many drafts.

Where the tables have the same rows, most drafts need no search at all. `carried` takes their
hyperparameters from an earlier table, the anchor.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy as np

from linbayes.common.arrays import Vector
from linbayes.core.integration.lattice import Proposal
from linbayes.core.integration.mode import Mode

_LEAST_CURVATURE = 0.25  # on a flatter plateau a search would stay, whatever its rows said
_FIRST_RENEWAL = 8  # drafts, after which the anchors are found again, and then at each doubling

A = TypeVar("A")


@dataclass
class Slot(Generic[A]):
    """The place of one search's anchor."""

    anchor: A | None = None


@dataclass
class Anchors:
    """The anchors of a run of tables with the same rows: one for each search that a fit makes."""

    slots: dict[tuple[type, int], Slot[Any]] = field(default_factory=dict)
    n_searches: Counter[type] = field(default_factory=Counter)  # so far, for the latest table
    n_tables: int = 0

    def begin_table(self) -> None:
        """Start on the next table. The anchors are dropped now and then, so that none sways all."""
        if self.n_tables >= _FIRST_RENEWAL and self.n_tables.bit_count() == 1:
            self.slots.clear()
        self.n_tables += 1
        self.n_searches.clear()


@dataclass
class Drafts:
    """Where the latest draft's searches ended, and how it placed its nodes, by what they sought."""

    modes: dict[Hashable, Mode] = field(default_factory=dict)
    proposals: dict[Hashable, Proposal] = field(default_factory=dict)  # with centres less the mode
    anchors: Anchors | None = None

    @contextmanager
    def drafting(self) -> Iterator[None]:
        """Make each latent model that this thread fits meanwhile the next of these drafts.

        With `anchors`, those must all be fitted to one table.
        """
        if self.anchors is not None:
            self.anchors.begin_table()
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current: ContextVar[Drafts | None] = ContextVar("drafts", default=None)


def current_drafts() -> Drafts | None:
    return _current.get()


def is_draft() -> bool:
    return _current.get() is not None


def next_slot(kind: type[A]) -> Slot[A] | None:
    """Return the slot of the table's next search of this kind, if the drafts have anchors."""
    drafts = _current.get()
    if drafts is None or (anchors := drafts.anchors) is None:
        return None
    anchors.n_searches[kind] += 1
    return anchors.slots.setdefault((kind, anchors.n_searches[kind]), Slot())


def resumed(search: Hashable, start: Vector) -> Vector:
    """Return where a search is to start: at the last draft's mode, as far as that was clear."""
    drafts = _current.get()
    last = None if drafts is None else drafts.modes.get((search, len(start)))
    if last is None:
        return start
    return np.where(last.curvature.diagonal() > _LEAST_CURVATURE, last.point, start)


def remember(search: Hashable, mode: Mode) -> None:
    """Keep the mode that a draft has found, for the next to start from."""
    if (drafts := _current.get()) is not None and mode.converged:
        drafts.modes[search, len(mode.point)] = mode
