"""A way for whoever started the work to hear how it is going."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar

watcher: ContextVar[Callable[[str, float], None] | None] = ContextVar("watcher", default=None)
"""It hears a file's name, and the share of it that has been read."""

step_watcher: ContextVar[Callable[[str, float | None], None] | None] = ContextVar(
    "step_watcher", default=None
)
"""It hears what a fit is doing and, where that is known, the share of it that is done."""


def report_progress(name: str, share: float) -> None:
    if (watch := watcher.get()) is not None:
        watch(name, share)


def report_step(doing: str, share: float | None = None) -> None:
    if (watch := step_watcher.get()) is not None:
        watch(doing, share)
