"""Notices are a fit's warnings. A fit keeps them as values, so a saved model still has them."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Literal

from linbayes.errors import ConvergenceWarning, DataWarning, RankWarning, listing

CATEGORIES: Mapping[str, type[Warning]] = {
    "data": DataWarning,
    "rank": RankWarning,
    "convergence": ConvergenceWarning,
}

# A warning points past the frames of these modules. Our decorators put contextlib among them.
_INTERNAL_MODULES = ("linbayes.", "contextlib")


@dataclass(frozen=True)
class Notice:
    """The text of a warning, and the kind that picks its class from `CATEGORIES`."""

    kind: Literal["data", "rank", "convergence"]
    text: str
    # What it is about, where a later step of the same fit must know. A model file doesn't keep it.
    topic: Literal["small weights"] | None = field(default=None, compare=False)


_collector: ContextVar[list[Notice] | None] = ContextVar("notices", default=None)


@contextmanager
def kept_notices() -> Iterator[list[Notice]]:
    """Collect in a list, instead of warning, the notices that are announced within the block.

    This affects the current thread alone, whereas the filters of `warnings` are shared by all.
    """
    collected: list[Notice] = []
    token = _collector.set(collected)
    try:
        yield collected
    finally:
        _collector.reset(token)


def announce(
    notices: Iterable[Notice], categories: Mapping[str, type[Warning]] = CATEGORIES
) -> None:
    """Issue each notice as a warning at the user's own line, unless `kept_notices` is active."""
    if (collected := _collector.get()) is not None:
        collected.extend(notices)
        return
    for notice in notices:
        level, frame = 1, sys._getframe()
        while frame.f_back and frame.f_globals.get("__name__", "").startswith(_INTERNAL_MODULES):
            level, frame = level + 1, frame.f_back
        warnings.warn(notice.text, categories[notice.kind], stacklevel=level)


def dependent_columns(names: Iterable[str], *, settled: bool = False) -> Notice:
    """Return the notice that names aliased columns, which are constant or linearly dependent.

    `settled` says that a prior or a penalty chooses their coefficients.
    """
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
