"""A progress bar, for a person who is watching: on a terminal or in a notebook."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from linbayes.errors import visible
from linbayes.parallel.progress import step_watcher, watcher

if TYPE_CHECKING:
    from rich.progress import Progress

PATIENCE = 2.0  # seconds of fitting, before the bar appears


def is_watched() -> bool:
    """Say whether standard error goes to a terminal or a notebook."""
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


@contextmanager
def progress_bar(*, files: bool = True) -> Iterator[None]:
    """Show a bar within the block, once a fit takes a while.

    With `files`, it also appears once a file proves too long to read in one go.
    """
    bar: Progress | None = None
    started = time.monotonic()

    def show(doing: str, share: float | None) -> None:
        nonlocal bar
        if bar is None:
            bar = stack.enter_context(_new_bar())
            bar.add_task("")
        (task,) = bar.tasks
        task.total, task.start_time = None if share is None else 1.0, started
        done, is_new = min(share or 0.0, 0.99), task.description != doing
        bar.update(task.id, description=doing, completed=done, refresh=is_new)

    def on_file_progress(name: str, share: float) -> None:
        if share < 1:
            show(f"Reading {visible(name)}", share)
        elif bar is not None:
            show("Working", None)

    def on_fit_progress(doing: str, share: float | None) -> None:
        if bar is not None or time.monotonic() - started >= PATIENCE:
            show(doing, share)

    with ExitStack() as stack:
        if is_watched() and step_watcher.get() is None:
            stack.callback(step_watcher.reset, step_watcher.set(on_fit_progress))
            if files:
                stack.callback(watcher.reset, watcher.set(on_file_progress))
        yield


def _new_bar() -> Progress:
    """Make a bar on standard error, which disappears when it is done."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    doing = TextColumn("{task.description}", markup=False)
    columns = doing, BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    return Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
