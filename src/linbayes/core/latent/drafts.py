"""Drafts, which are quick fits of one model to many tables that are nearly alike.

A draft starts its search where the last one ended, and stops it sooner. It takes few nodes, and no
refinement. Its errors are a small share of a standard error, and much the same in each table, so
one whole fit can correct the average of many drafts.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import numpy as np

from linbayes.common.arrays import Vector
from linbayes.core.integration.lattice import Proposal
from linbayes.core.integration.mode import Mode

_LEAST_CURVATURE = 0.25  # on a flatter plateau a search would stay, whatever its rows said


@dataclass
class Drafts:
    """Where the latest draft's searches ended, and how it placed its nodes, by what they sought."""

    modes: dict[Hashable, Mode] = field(default_factory=dict)
    proposals: dict[Hashable, Proposal] = field(default_factory=dict)  # with centres less the mode

    @contextmanager
    def drafting(self) -> Iterator[None]:
        """Make each latent model that this thread fits meanwhile the next of these drafts."""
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
