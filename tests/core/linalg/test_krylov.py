"""Conjugate gradients and Lanczos's functions, against an eigendecomposition."""

import numpy as np

from linbayes.core.linalg.krylov import conjugate_gradients
from tests.support import close


def test_solutions_and_functions_of_a_matrix():
    rng = np.random.default_rng(0)
    axes, values = np.linalg.qr(rng.normal(size=(200, 200)))[0], rng.uniform(0.2, 3, 200)
    # The last columns need no step, and one.
    sizes = np.array([1, 1e-9, 1e9, 1, 1])
    right = np.column_stack([rng.normal(size=(200, 3)), np.zeros(200), axes[:, 0]]) * sizes

    def of_matrix(function):
        return axes * function(values) @ axes.T

    krylov = conjugate_gradients(of_matrix(np.abs).__matmul__, right, 1e-11, keeps_residuals=True)
    for found, function in (krylov.solution, np.reciprocal), (krylov.applied(np.sqrt), np.sqrt):
        np.testing.assert_allclose(found / sizes, of_matrix(function) @ right / sizes, atol=1e-9)
    close(krylov.quadratic_forms(np.log), (right * (of_matrix(np.log) @ right)).sum(axis=0), 1e-9)


def test_a_column_stops_where_the_curvature_is_negative():
    krylov = conjugate_gradients(np.diag([2.0, -1.0]).__matmul__, np.eye(2), 1e-9)
    assert krylov.solution.tolist() == [[0.5, 0.0], [0.0, 0.0]]
