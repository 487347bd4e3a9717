"""Our own times beside those of an earlier commit, in one run.

Each version has a process of its own, and they take turns, so that a busy moment slows both.
"""

import os
import subprocess
import sys
import tempfile
import warnings
from concurrent.futures import Executor, ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

from benchmarks.harness import duration, seconds

ROOT = Path(__file__).parents[1]
MOST_RATIO = 1.1
_MOST_TURNS, _SECONDS_A_TURN = 4, 0.3


def _use_source(folder: Path) -> None:
    """Make this process, and any that it starts, import linbayes from that folder."""
    sys.path.insert(0, str(folder))
    os.environ["PYTHONPATH"] = str(folder)
    warnings.simplefilter("ignore")


def _names() -> list[str]:
    from benchmarks.routes import WORK

    return list(WORK)


def _timed(name: str) -> float:
    from benchmarks.routes import prepared

    return seconds(prepared(name), _SECONDS_A_TURN)


def _process_with(folder: Path) -> Executor:
    return ProcessPoolExecutor(1, get_context("spawn"), partial(_use_source, folder))


def _best_times(name: str, now: Executor, before: Executor) -> tuple[float, float]:
    """Return each version's best time. Work that looks slower gets further turns."""
    times_now, times_before = [], []
    for turn in range(_MOST_TURNS):
        times_before.append(before.submit(_timed, name).result())
        times_now.append(now.submit(_timed, name).result())
        # A first call also pays for imports, which matter little beside a second of work.
        is_warm = turn > 0 or min(times_before) > 1
        if is_warm and min(times_now) <= MOST_RATIO * min(times_before):
            break
    return min(times_now), min(times_before)


def run(commit: str, words: list[str]) -> None:
    """Time all the work, or that which has any of these words in its name."""
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", commit, "src"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        with _process_with(ROOT / "src") as now, _process_with(Path(folder) / "src") as before:
            print(f"| Work | Now | At {commit} | Ratio |\n|---|---|---|---|")
            for name in now.submit(_names).result():
                if words and not any(word in name for word in words):
                    continue
                time_now, time_before = _best_times(name, now, before)
                ratio = time_now / time_before
                verdict = " (slower)" if ratio > MOST_RATIO else ""
                cells = name, duration(time_now), duration(time_before), f"{ratio:.2f}{verdict}"
                print(f"| {' | '.join(cells)} |", flush=True)
