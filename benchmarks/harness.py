"""Timing, test data and the table that every group prints."""

import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np


def seconds(work: Callable[[], Any], budget: float = 2.5) -> float:
    """The best of as many runs as fit in the budget, and at least two unless one exceeds it."""
    time.sleep(0.2)  # lets the last contestant's BLAS threads stop spinning
    times: list[float] = []
    while sum(times) < budget and len(times) < 300:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def fastest(
    settings: Mapping[str, Iterable[Callable[[], Any]]], accurate: Callable[[Any], bool]
) -> tuple[str, float]:
    """The peer's fastest accurate setting. Each setting lists attempts from loose to tight."""
    found, missed = {}, {}
    for name, attempts in settings.items():
        for attempt in attempts:
            start = time.perf_counter()
            result = attempt()
            taken = time.perf_counter() - start
            if accurate(result):
                found[name] = taken if taken > 2.5 else min(taken, seconds(attempt, 1.5))
                break
            missed[f"{name} (never as accurate)"] = taken
    return min((found or missed).items(), key=lambda item: item[1])


def header() -> None:
    print("| Work | linbayes | Peer | Its time | Speed-up | Target |\n|---|---|---|---|---|---|")


def duration(value: float) -> str:
    return f"{value:.3g} s" if value >= 0.1 else f"{1000 * value:.3g} ms"


def row(work: str, ours: float, peer: str, theirs: float, target: float | None = None) -> None:
    ratio = theirs / ours
    verdict = "" if target is None else f"{target:.3g}" + ("" if ratio >= target else " (missed)")
    shown = f"{ratio:,.0f}" if ratio >= 100 else f"{ratio:.3g}"
    print(
        f"| {work} | {duration(ours)} | {peer} | {duration(theirs)} | {shown} | {verdict} |",
        flush=True,
    )


def optional(module: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        print(f"| ({module} is not installed: it comes with the bench extra) | | | | | |")
        return None


def columns(n: int, p: int, *, mixed: bool = True, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Neighbours correlated at 0.7, in units from 0.01 to 100; and the same standardised."""
    rng = np.random.default_rng(seed)
    gaps = np.abs(np.subtract.outer(np.arange(p), np.arange(p)))
    z = rng.standard_normal((n, p)) @ np.linalg.cholesky(0.7**gaps).T
    return (z + rng.normal(0, 2, p)) * 10 ** rng.uniform(-2, 2, p) if mixed else z, z


def response(z: np.ndarray) -> np.ndarray:
    rng = np.random.default_rng(1)
    return z @ rng.standard_normal(z.shape[1]) + 3 * rng.standard_normal(len(z))


def labels(z: np.ndarray, classes: int = 2, bias: float = 0.0) -> np.ndarray:
    rng = np.random.default_rng(1)
    scores = z @ rng.standard_normal((z.shape[1], classes)) / np.sqrt(z.shape[1])
    scores[:, 0] += bias
    return (scores + rng.gumbel(size=scores.shape)).argmax(axis=1)


def peak_megabytes(code: str, cap: int = 4) -> str:
    """Of a whole process that runs `code`, and may allocate `cap` gigabytes."""
    lines = [
        "import resource, warnings, linbayes as lb",
        f"resource.setrlimit(resource.RLIMIT_DATA, ({cap * 2**30},) * 2)",
        "warnings.simplefilter('ignore')",
        code,
        "print(next(x.split()[1] for x in open('/proc/self/status') if x.startswith('VmHWM')))",
    ]
    command, root = [sys.executable, "-c", "\n".join(lines)], Path(__file__).parents[1]
    done = subprocess.run(command, capture_output=True, text=True, cwd=root)
    if done.returncode:
        return f"failed ({done.stderr.strip().splitlines()[-1:]})"
    return f"{int(done.stdout.split()[-1]) / 1024:,.0f} MB"
