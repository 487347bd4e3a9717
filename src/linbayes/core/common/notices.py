"""What a fit wants its user to know. Fits keep these, so a saved model still says them."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal

from linbayes.errors import ConvergenceWarning, DataWarning, RankWarning, listing

CATEGORIES: Mapping[str, type[Warning]] = {
    "data": DataWarning,
    "rank": RankWarning,
    "convergence": ConvergenceWarning,
}

_OURS = ("linbayes.", "contextlib")  # which runs between our own functions, as a decorator


@dataclass(frozen=True)
class Notice:
    kind: Literal["data", "rank", "convergence"]
    text: str


_kept: ContextVar[list[Notice] | None] = ContextVar("notices", default=None)


@contextmanager
def kept_notices() -> Iterator[list[Notice]]:
    """In place of warnings, and for this thread alone: the filters of `warnings` are shared."""
    token = _kept.set(found := list[Notice]())
    try:
        yield found
    finally:
        _kept.reset(token)


def announce(
    notices: Iterable[Notice], categories: Mapping[str, type[Warning]] = CATEGORIES
) -> None:
    """Warn, pointing at the user's own line."""
    if (kept := _kept.get()) is not None:
        kept += notices
        return
    for notice in notices:
        level, frame = 1, sys._getframe()
        while frame.f_back and frame.f_globals.get("__name__", "").startswith(_OURS):
            level, frame = level + 1, frame.f_back
        warnings.warn(notice.text, categories[notice.kind], stacklevel=level)


def dependent_columns(names: Iterable[str], *, settled: bool = False) -> Notice:
    """Name aliased columns. They are `settled` where a prior or a penalty picks their fit."""
    outcome = (
        "the prior or the penalty alone decides each one. Drop one."
        if settled
        else "this is the minimum-norm fit, with no tests or intervals for them. Drop one."
    )
    return Notice(
        "rank",
        f"These columns are constant or linearly dependent: {listing(names)}. Their effects "
        f"can't be told apart, so {outcome}",
    )
