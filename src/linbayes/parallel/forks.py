"""This module tells whether polars can run in this process, which may be a fork of another.

Polars starts its threads on its first real work. A fork copies none of them, so a child would then
wait for them for ever. Our own threads are started anew in a child, and so are OpenBLAS's.
"""

from __future__ import annotations

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from linbayes.errors import InputError

_THREADS = Path("/proc/self/task")  # on Linux
_WORKER_NAME = re.compile(r"polars-\d+")


@dataclass
class _PolarsThreads:
    """This records whether polars has started its threads, and whether a fork has lost them."""

    started: bool = False
    lost: bool = False


_polars = _PolarsThreads()


def require_polars() -> None:
    """Refuse where polars would hang. Call this before any work that starts its threads."""
    if _polars.lost:
        raise InputError(
            "This process was forked after polars had started its threads, and polars would hang "
            "in it. Before a fork, a model may be loaded and its coefficients read, but nothing "
            "may be fitted or predicted. Do that in each worker (in gunicorn, drop --preload), or "
            'start the workers with spawn: multiprocessing.get_context("spawn").'
        )
    _polars.started = True


def _before_fork() -> None:
    """Note whether the program has used polars by itself, which its threads' names show."""
    if _polars.started:
        return
    for name_file in _THREADS.glob("*/comm"):
        with suppress(OSError):  # the thread has just ended
            _polars.started |= bool(_WORKER_NAME.match(name_file.read_text(errors="replace")))


def _in_child() -> None:
    _polars.lost = _polars.started


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)
