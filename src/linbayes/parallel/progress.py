"""Whoever started the work can hear through these callbacks how it is going."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar

watcher: ContextVar[Callable[[str, float], None] | None] = ContextVar("watcher", default=None)
"""This callback is given a file's name, and the share of it that has been read."""

step_watcher: ContextVar[Callable[[str, float | None], None] | None] = ContextVar(
    "step_watcher", default=None
)
"""This callback is given what a fit is doing and, if it is known, the share that is done."""


def report_progress(name: str, share: float) -> None:
    if (watch := watcher.get()) is not None:
        watch(name, share)


def report_step(doing: str, share: float | None = None) -> None:
    if (watch := step_watcher.get()) is not None:
        watch(doing, share)
