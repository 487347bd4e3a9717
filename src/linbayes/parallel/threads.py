"""Parts are worked on in one thread for each core, with BLAS held to one thread meanwhile."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache
from itertools import chain, islice
from typing import TypeVar

import scipy.linalg  # noqa: F401  (its BLAS must be loaded before the libraries are listed)
from threadpoolctl import LibController, ThreadpoolController

T = TypeVar("T")
U = TypeVar("U")

_WORKER_NAME = "linbayes-worker"
_local = threading.local()
_holds: dict[int, int] = {}  # by thread: the count that BLAS had before it was held to one


@cache
def _libraries() -> list[LibController]:
    """List the controllers of the BLAS libraries that are loaded."""
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


@cache
def _lock(process: int) -> threading.Lock:
    """Return this process's lock. A fork gets its own, as another thread may have held the old."""
    return threading.Lock()


def _stated_limits() -> list[int]:
    """List the number of cores, and the limits on threads that the environment sets.

    These serve for a BLAS that threadpoolctl can't ask, such as Accelerate on macOS.
    """
    names = "VECLIB_MAXIMUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"
    texts = (os.environ.get(name, "").partition(",")[0].strip() for name in names)
    return [os.cpu_count() or 1, *(int(text) for text in texts if text.isdecimal() and int(text))]


def thread_count() -> int:
    """Return how many threads the caller allows BLAS, so that the usual limits apply to us too."""
    with _lock(os.getpid()):
        current_limit = min([library.num_threads for library in _libraries()] or _stated_limits())
        return _holds.get(threading.get_ident()) or max([current_limit, *_holds.values()])


@contextmanager
def serial_blas() -> Iterator[None]:
    """Hold BLAS to one thread. Only a thread that changed a limit puts it back.

    That is right whether the limit is the process's, as in OpenBLAS, or each thread's, as in MKL
    and OpenMP. And threadpoolctl may ignore any other thread while the first owns the limit.
    """
    this_thread = threading.get_ident()
    changed = []
    with _lock(os.getpid()):
        for library in _libraries():
            if (before := library.num_threads) > 1:
                library.set_num_threads(1)
                if library.num_threads == 1:
                    changed.append((library, before))
        if changed:
            _holds[this_thread] = min(before for _, before in changed)
    try:
        yield
    finally:
        with _lock(os.getpid()) if changed else nullcontext():
            for library, before in changed:
                library.set_num_threads(before)
                _holds.pop(this_thread, None)
            for library, _ in changed:  # or the user's own limits in other threads would be ignored
                if hasattr(library, "clear_controlling_thread"):
                    library.clear_controlling_thread()


@contextmanager
def threaded_pass() -> Iterator[None]:
    """Keep BLAS held to one thread until the block ends, once work within it goes to threads.

    The generator that runs the work can't hold it, as it may be left unfinished, and collected by
    another thread.
    """
    outer = getattr(_local, "stack", None)
    with ExitStack() as _local.stack:
        try:
            yield
        finally:
            _local.stack = outer


def serially(work: Callable[[T], U], item: T) -> U:
    """Do some work with BLAS on one thread."""
    with serial_blas():
        return work(item)


@cache
def _pool(threads: int, process: int) -> ThreadPoolExecutor:
    """Return a pool of threads, one for each size and process, so that a fork gets its own.

    It is kept, since new threads take milliseconds to spread over the cores.
    """
    return ThreadPoolExecutor(threads, _WORKER_NAME)


def ordered_map(work: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
    """Apply `work` in threads and yield in order, reading only a little ahead."""
    single = isinstance(items, list) and len(items) < 2
    # A worker that waited for other workers could wait for ever.
    if single or threading.current_thread().name.startswith(_WORKER_NAME):
        return map(work, items)
    return _threaded(work, items)


def _threaded(work: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
    """Yield the results of `work` in order, with at most one more item in hand than threads.

    If there is only one item or one thread, the work is done in the calling thread.
    """
    remaining = iter(items)
    head = deque(islice(remaining, 2))
    threads = thread_count() if len(head) == 2 else 1
    # Popping lets go of the first items, which may be large.
    everything = chain((head.popleft() for _ in range(len(head))), remaining)
    if threads == 1:
        yield from map(work, everything)
        return
    if (stack := getattr(_local, "stack", None)) is not None:
        stack.enter_context(serial_blas())
    pending: deque[Future[U]] = deque()
    try:
        for item in everything:
            pending.append(_pool(threads, os.getpid()).submit(serially, work, item))
            while pending and (len(pending) > threads or pending[0].done()):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()
