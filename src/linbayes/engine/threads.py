"""One thread a core over parts, with BLAS held to one thread meanwhile."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from itertools import chain, islice
from typing import Any, TypeVar

import scipy.linalg  # noqa: F401  (its BLAS must be loaded before the libraries are listed)
from threadpoolctl import ThreadpoolController

T = TypeVar("T")
U = TypeVar("U")

_WORKER_NAME = "linbayes-worker"
# Re-entrant, because an abandoned pass lets go of BLAS whenever it is collected.
_lock = threading.RLock()
_holders = 0
_found: list[int] = []


@cache
def _libraries() -> list[Any]:
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


def thread_count() -> int:
    """As many threads as the caller allows BLAS, so the usual limits apply to us too."""
    with _lock:
        allowed = _found if _holders else [library.num_threads for library in _libraries()]
        return min(allowed, default=os.cpu_count() or 1)


@contextmanager
def serial_blas() -> Iterator[None]:
    """Hold BLAS to one thread. The setting is global, so the last holder out restores it."""
    global _holders, _found
    with _lock:
        if not _holders:
            _found = [library.num_threads for library in _libraries()]
            for library in _libraries():
                library.set_num_threads(1)
        _holders += 1
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if not _holders:
                for library, threads in zip(_libraries(), _found, strict=True):
                    library.set_num_threads(threads)


@cache
def _pool(threads: int, process: int) -> ThreadPoolExecutor:
    """Kept, since new threads take milliseconds to spread over the cores. A fork gets its own."""
    return ThreadPoolExecutor(threads, _WORKER_NAME)


def ordered_map(work: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
    """Apply `work` in threads and yield in order, reading only a little ahead."""
    single = isinstance(items, list) and len(items) < 2
    # A worker that waited for other workers could wait for ever.
    if single or threading.current_thread().name.startswith(_WORKER_NAME):
        return map(work, items)
    return _threaded(work, items)


def _threaded(work: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
    remaining = iter(items)
    head = deque(islice(remaining, 2))
    threads = thread_count() if len(head) == 2 else 1
    # Popping lets go of the first items, which may be large.
    everything = chain((head.popleft() for _ in range(len(head))), remaining)
    if threads == 1:
        yield from map(work, everything)
        return
    pending: deque[Future[U]] = deque()
    with serial_blas():
        try:
            for item in everything:
                pending.append(_pool(threads, os.getpid()).submit(work, item))
                while pending and (len(pending) > threads or pending[0].done()):
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            for future in pending:
                future.cancel()
