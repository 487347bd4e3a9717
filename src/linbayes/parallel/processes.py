"""Batches of work that holds Python's lock are spread over processes, or over Dask's workers."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

from linbayes.parallel.dask import has_cluster, import_dask, task
from linbayes.parallel.progress import report_step
from linbayes.parallel.threads import serially, thread_count

T = TypeVar("T")
U = TypeVar("U")

_WORTH_PROCESSES = 4.0  # seconds of work that is left. Starting them takes about one.
_TASKS_AT_ONCE = 256


def _on_dask(work: Callable[[T], U], batches: Sequence[T]) -> Iterator[U]:
    for start in range(0, len(batches), _TASKS_AT_ONCE):
        some = batches[start : start + _TASKS_AT_ONCE]
        yield from import_dask().compute(*(task(partial(serially, work, batch)) for batch in some))


def _on_this_machine(work: Callable[[T], U], batches: Sequence[T]) -> Iterator[U]:
    """Work here, until the pace shows that the rest is worth a process for each core."""
    spent = 0.0
    for done, batch in enumerate(batches):
        left, cores = len(batches) - done, thread_count()
        if done and min(left, cores) > 1 and spent / done * left > _WORTH_PROCESSES:
            from joblib import Parallel, delayed

            pool = Parallel(cores, return_as="generator", batch_size=1, max_nbytes=None)
            yield from pool(delayed(serially)(work, batch) for batch in batches[done:])
            return
        started = time.perf_counter()
        result = serially(work, batch)
        spent += time.perf_counter() - started
        yield result


def spread(
    work: Callable[[T], U], batches: Sequence[T], doing: str, *, on_dask: bool = False
) -> Iterator[U]:
    """Yield the work on each batch in order, and report the share done. Both must pickle."""
    run = _on_dask if on_dask or has_cluster() else _on_this_machine
    for done, result in enumerate(run(work, batches), 1):
        report_step(doing, done / len(batches))
        yield result
