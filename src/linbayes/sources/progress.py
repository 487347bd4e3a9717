"""A way for whoever started the work to hear how much of a file has been read."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar

watcher: ContextVar[Callable[[str, float], None] | None] = ContextVar("watcher", default=None)


def report_progress(name: str, share: float) -> None:
    if (watch := watcher.get()) is not None:
        watch(name, share)
