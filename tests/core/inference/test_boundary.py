import numpy as np
import pytest
from scipy import stats

import linbayes as lb
from tests.support import close

known = lb.GaussianClassifier.from_params
I2 = np.eye(2)


def test_the_two_gaussian_example():
    model, loss = known([0, 1], [0.5, 0.5]), lb.Loss({0: {0: 0, 1: 0.5}, 1: {0: 1, 1: 0}})
    close([*model.boundary(0, 1).roots, model.bayes_error()], [0.5, 0.2397500611], 0, 1e-10)
    close(
        [*model.boundary(0, 1, loss).roots, model.bayes_risk(loss)],
        [0.1534264097, 0.1613318743],
        0,
        1e-10,
    )


KINDS = [
    ("line", [[0, 0], [2, 1]], [I2, I2], [0.3, 0.7]),
    ("ellipse", [[0, 0], [1, 0]], [I2, np.diag([4, 9])], None),
    ("hyperbola", [[0, 0], [1, 0]], [np.diag([1, 4]), np.diag([4, 1])], None),
    ("parabola", [[0, 0], [2, 0]], [I2, np.diag([1, 4])], None),
    ("parallel lines", [[0, 0], [0, 1]], [I2, np.diag([1, 4])], None),
    ("intersecting lines", [[0, 0], [0, 0]], [np.diag([1, 4]), np.diag([4, 1])], None),
    ("point", [[0, 0], [0, 0]], [I2, 4 * I2], [0.2, 0.8]),
    ("empty", [[0, 0], [0, 0]], [I2, 4 * I2], [0.1, 0.9]),
    ("everywhere", [[0, 0], [0, 0]], [I2, I2], None),
]


@pytest.mark.parametrize(("kind", "means", "covariances", "priors"), KINDS)
def test_each_kind_of_boundary_in_any_units(kind, means, covariances, priors):
    for mixing, shift in [(I2, 0), (np.array([[1e-6, 2e5], [3e-6, -1e5]]), [1e-3, 1e8])]:
        model = known(means @ mixing + shift, [mixing.T @ c @ mixing for c in covariances], priors)
        assert model.boundary(0, 1).kind == kind
    model = known(means, covariances, priors)
    boundary = model.boundary(0, 1)
    points = []
    for direction in np.random.default_rng(0).normal(size=(20, 2)):
        start = np.array([0.3, 0.1])
        along = [
            direction @ boundary.quadratic @ direction,
            (2 * start @ boundary.quadratic + boundary.linear) @ direction,
            boundary(start)[0],
        ]
        points += [start + t.real * direction for t in np.roots(along) if not t.imag]
    if kind in ("point", "everywhere"):
        points = [[0, 0]]
    assert bool(points) == (kind != "empty")
    if points:
        close(model.predict_proba(np.array(points)), 0.5, 1e-7)


def test_the_hyperplane_and_its_equation():
    covariance, gap = np.array([[2, 0.5], [0.5, 1]]), np.array([-2.0, -1.0])
    boundary = known([[0, 0], [2, 1]], covariance, [0.3, 0.7]).boundary(0, 1)
    w = np.linalg.solve(covariance, gap)
    close(boundary.w, w)
    close(boundary.x0, -gap / 2 - np.log(3 / 7) * gap / (gap @ w))
    assert (
        known([[0, 0], [2, 0]], [I2, np.diag([1, 4])]).boundary(0, 1).equation
        == "-0.375*x1^2 - 2*x0 + 2.69315 = 0"
    )


@pytest.mark.parametrize("size", [1, 2, 3, 10, 200])
@pytest.mark.parametrize(("ratio", "distance"), [(1.2, 0), (4, 0), (4, 2), (1e4, 1), (1.001, 1)])
def test_bayes_error_against_the_noncentral_chi_square(size, ratio, distance):
    mean = np.full(size, distance / np.sqrt(size))
    model = known([0 * mean, mean], [np.eye(size), ratio * np.eye(size)], [0.6, 0.4])
    centre = distance / (ratio - 1)  # class 0 wins inside a ball this far behind its mean
    radius2 = (size * np.log(ratio) + 2 * np.log(1.5)) * ratio / (ratio - 1) + ratio * centre**2
    outside = stats.ncx2.sf(radius2, size, centre**2)
    inside = stats.ncx2.cdf(radius2 / ratio, size, (centre + distance) ** 2 / ratio)
    close(model.bayes_error(), 0.6 * outside + 0.4 * inside, 0, 1e-8)


@pytest.mark.parametrize(("kind", "means", "covariances", "priors"), KINDS)
def test_bayes_risk_with_a_refer_action_against_a_grid(kind, means, covariances, priors):
    model = known(means, covariances, priors)
    loss = lb.Loss({0: {"a": 0, "refer": 0.3, "b": 1}, 1: {"a": 2, "refer": 0.3, "b": 0}})
    axis = np.linspace(-20, 20, 1500)
    grid = np.stack(np.meshgrid(axis, axis + 0.003), -1).reshape(-1, 2)
    joint = (
        np.column_stack(
            [
                stats.multivariate_normal(m, c).pdf(grid)
                for m, c in zip(means, covariances, strict=True)
            ]
        )
        * model.priors_
    )
    cell = (axis[1] - axis[0]) ** 2
    close(model.bayes_risk(loss), (joint @ loss.costs).min(axis=1).sum() * cell, 0, 2e-5)
    close(model.bayes_error(), joint.min(axis=1).sum() * cell, 0, 2e-5)


def test_bayes_error_of_three_classes_meets_its_tolerance():
    error = known([[0, 0], [2, 0], [4, 0]], I2).bayes_error(tol=1e-4)
    assert type(error) is float
    close(error, 4 / 3 * stats.norm.cdf(-1), 0, 1e-4)
