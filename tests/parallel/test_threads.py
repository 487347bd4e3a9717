import os
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import linbayes as lb
from linbayes.parallel import threads
from linbayes.parallel.parts import LocalParts
from tests.support import classification, close, regression


def blas_threads():
    return [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]


def test_blas_settings_are_left_as_found_by_concurrent_and_failing_fits():
    x, y = regression(60_000, 10)
    with threadpool_limits(3):
        before = blas_threads()
        with ThreadPoolExecutor(4) as pool:
            slopes = list(pool.map(lambda _: lb.Ridge().fit(x, y).coef_, range(12)))
        x[41_234, 7] = np.inf
        with pytest.raises(lb.InputError, match=r"x7 has an infinity \(row index 41234\)"):
            lb.Ridge().fit(x, y)
        assert blas_threads() == before
    close(slopes, [slopes[0]] * 12, 1e-13)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_fit_makes_no_copy_of_x(dtype):
    x, y = regression(150_000, 100)
    x, model = x.astype(dtype), lb.BayesianLinearRegression()
    tracemalloc.start()
    with threadpool_limits(2):
        model.fit(x, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.1 * x.nbytes


@pytest.mark.parametrize(
    "make", [lb.LogisticRegression, lb.BayesianLogisticRegression, lb.GaussianClassifier]
)
def test_thread_count_and_row_order_never_change_a_classifier(make):
    x, y = classification(70_000, 8, 3)
    with threadpool_limits(1):
        expected = make().fit(x, y).predict_proba(x[:50])
    order = np.argsort(y)
    with threadpool_limits(3):
        close(make().fit(x[order], y[order]).predict_proba(x[:50]), expected, 1e-8)


@pytest.mark.slow
def test_no_thread_keeps_blas_or_its_ownership():
    """With no limit of the test's own, which would make every other thread's setting idle."""
    code = """
import numpy as np, linbayes as lb
from concurrent.futures import ThreadPoolExecutor
from threadpoolctl import threadpool_info, threadpool_limits
def counts(): return {p["num_threads"] for p in threadpool_info() if p["user_api"] == "blas"}
x = np.random.default_rng(0).normal(size=(70_000, 10))
def work(at):
    lb.Ridge().fit(x[: 7000 * (1 + at % 10)], x[: 7000 * (1 + at % 10), 0]).predict(x)
def limited(_):
    with threadpool_limits(1): return counts()
work(9)
before = counts()
with ThreadPoolExecutor(4) as pool:
    list(pool.map(work, range(60)))
    assert counts() == before == {2}, counts()
    assert pool.submit(limited, 0).result() == {1} and limited(0) == {1}
try:
    rows = {"x": np.append(x[:, 0], np.inf).repeat(3), "y": 1.5}
    lb.fit("y ~ x", {"x": x[:, 0], "y": x[:, 1]}).predict(rows)
except lb.InputError as error:
    kept = error
assert kept and counts() == before
"""
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "2"}
    subprocess.run([sys.executable, "-c", code], check=True, env=environment)


def test_a_limit_that_belongs_to_each_thread_is_put_back_in_each(monkeypatch):
    class PerThread(threading.local):
        num_threads = 4

        def set_num_threads(self, count):
            self.num_threads = count

    library = PerThread()
    monkeypatch.setattr(threads, "_libraries", lambda: [library])
    assert LocalParts.of([0] * 9).fold(lambda _: library.num_threads, max) == 1
    after = [threads._pool(4, os.getpid()).submit(lambda: library.num_threads) for _ in range(9)]
    assert {library.num_threads, *(each.result() for each in after)} == {4}


@pytest.mark.slow
def test_a_fork_works_or_says_to_use_spawn():
    code = """
import os, signal, numpy as np, linbayes as lb
x = np.random.default_rng(0).normal(size=(70_000, 10))
rows = {"x": x[:, 0], "y": x[:, 1]}
lb.fit("y ~ x", rows), lb.Ridge().fit(x, x[:, 0])
if not (child := os.fork()):
    signal.alarm(30)
    print(lb.Ridge().fit(x, x[:, 0]).coef_[0].round(), flush=True)
    try:
        lb.fit("y ~ x", rows)
    except lb.InputError as error:
        print(error, flush=True)
    os._exit(0)
os.waitpid(child, 0)
"""
    shown = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert shown.startswith("1.0") and "spawn" in shown
