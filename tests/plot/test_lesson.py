"""The plots of errors, penalties and closed boundaries."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.contour import ContourSet
from scipy import stats

import linbayes as lb
from tests.plot.test_plots import line
from tests.support import close, table

DATA = table()


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.mark.parametrize(
    ("formula", "x"), [("y ~ poly(a, 3)", None), ("y ~ a * b + g", "g"), ("y ~ 1", "b")]
)
def test_the_segments_are_the_residuals(formula, x):
    model = lb.fit(formula, DATA, "ols")
    segments = np.array(lb.plot.errors(model, DATA, x).collections[-1].get_segments())
    close(segments[:, 1, 1] - segments[:, 0, 1], DATA["y"] - model.predict(DATA)["mean"], 0, 1e-9)
    close(segments[:, 0, 0], segments[:, 1, 0])


@pytest.mark.parametrize(
    ("formula", "x", "axis"),
    [
        ("y ~ 1", None, "Row number"),
        ("y ~ 1", "a", "a"),
        ("y ~ poly(b, 0)", None, "b"),
        ("y ~ 1 + (1 | h)", "a", "a"),
    ],
)
def test_a_constant_is_a_level_line(formula, x, axis):
    model = lb.fit(formula, DATA)
    ax = lb.plot.curve(model, DATA, x)
    assert ax.get_xlabel() == axis
    close(line(ax, "Fit")[:, 1], model.coefficients()["estimate"][0])
    close(ax.collections[0].get_offsets()[:, 0], DATA[axis] if axis in DATA else np.arange(1, 151))


def test_a_constant_probability_is_a_level_line():
    ax = lb.plot.curve(lb.fit("c ~ 1", DATA, "logistic"), DATA, "a")
    close(line(ax, "Fit")[:, 1], (DATA["c"] == "yes").mean())


@pytest.mark.parametrize(
    ("model", "name", "l1_ratio"),
    [
        (lb.Ridge(alpha=80), "L2", 0),
        (lb.Lasso(alpha=0.3), "L1", 1),
        (lb.Lasso(alpha=0.3, l1_ratio=0.4), "Elastic", 0.4),
    ],
)
def test_the_contours_touch_at_the_fit(model, name, l1_ratio):
    x, y = DATA["a", "b"].to_numpy(), DATA["y"].to_numpy()

    def rss(slopes):
        return np.var(y - np.atleast_2d(slopes) @ x.T, axis=1)

    def size(slopes):
        return (l1_ratio * abs(slopes) + (1 - l1_ratio) * slopes**2 / 2).sum(axis=-1)

    ax = lb.plot.penalty(model.fit(x, y))
    close(line(ax, "Least squares")[0], lb.LinearRegression().fit(x, y).coef_)
    close(rss(line(ax, "Squared error")), rss(model.coef_)[0])
    close(size(line(ax, name)), size(model.coef_))
    assert 1 - 1e-9 < rss(line(ax, name)).min() / rss(model.coef_)[0] < 1.001


def test_contours_need_a_penalty_and_two_slopes():
    with pytest.raises(lb.InputError, match="ridge or lasso"):
        lb.plot.penalty(lb.fit("y ~ a + b", DATA, "ols"))
    with pytest.raises(lb.InputError, match="two slopes"):
        lb.plot.penalty(lb.fit("y ~ a", DATA, "ridge"))


@pytest.mark.parametrize("variance", [1.1, 1.2, 2, 9])
def test_a_circle_is_round_and_whole(variance):
    model = lb.GaussianClassifier.from_params([[0, 0], [2, 0]], [np.eye(2), variance * np.eye(2)])
    ax = lb.plot.regions(model)
    ax.figure.canvas.draw()
    drawn = next(c for c in ax.collections if isinstance(c, ContourSet) and not c.filled)
    points = drawn.get_paths()[0].vertices
    centre = 2 / (1 - variance)
    radius = np.sqrt(centre**2 + (4 + 2 * variance * np.log(variance)) / (variance - 1))
    close(np.ptp(points, axis=0), 2 * radius, 2e-3)
    close(*np.ptp(ax.transData.transform(points), axis=0), 2e-3)


def test_columns_in_other_units_fill_the_axes():
    model = lb.GaussianClassifier.from_params([[0, 0], [2, 100]], np.diag([1, 1e4]))
    assert lb.plot.regions(model).get_aspect() == "auto"
    assert lb.plot.regions(model, equal=True).get_aspect() == 1


def test_counts_and_disjoint_densities_are_cut_where_their_boundary_is():
    for laws in ([stats.poisson(3), stats.poisson(7)], [stats.uniform(), stats.uniform(2, 2)]):
        model = lb.DensityClassifier(laws)
        cut = line(lb.plot.densities(model), "Least error")[0, 0]
        close(cut, model.boundary(0, 1).roots[0], 0, 0.01)
