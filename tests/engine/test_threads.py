import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import linbayes as lb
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
