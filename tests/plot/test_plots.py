import io

import matplotlib.pyplot as plt
import numpy as np
import polars as pl
import pytest
from matplotlib.contour import ContourSet
from scipy import stats

import linbayes as lb
from linbayes.plot import style
from tests.support import close, no_warnings, table

DATA = table()


def line(ax, name):
    return next(line for line in ax.lines if line.get_label().startswith(name)).get_xydata()


def test_the_curve_and_its_bands_are_the_predictions():
    model, ax = lb.fit("y ~ poly(a, 3)", DATA), plt.gca()
    assert lb.plot.curve(model, DATA, level=0.8, ax=ax) is ax
    x, y = line(ax, "Fit").T
    expected = model.predict({"a": x}, level=0.8)
    close(y, expected["mean"])
    close(ax.collections[2].get_paths()[0].vertices[1:301, 1], expected["lower"])


def test_large_data_is_thinned():
    data = table(30_000).sort("a")
    points = lb.plot.residuals(lb.fit("y ~ a", data), data).collections[0].get_offsets()
    assert len(points) == 2000
    close(points[:, 0].mean(), data["y"].mean(), 0, 0.15)


@pytest.mark.filterwarnings("ignore:Far outside")  # the whole ellipse is drawn
def test_the_drawn_boundary_is_the_exact_one():
    model = lb.fit("c ~ a + b", DATA, "qda")
    loss = {"no": {"wait": 0, "act": 1}, "yes": {"wait": 3, "act": 0}}
    ax = lb.plot.regions(model, DATA, "b", "a", loss=loss)
    drawn = next(c for c in ax.collections if isinstance(c, ContourSet) and not c.filled)
    b, a = drawn.get_paths()[0].vertices.T
    close(model.predict({"a": a, "b": b})["p_yes"], 0.25, 0, 1e-3)


def test_thresholds_on_densities():
    loss = {0: {0: 0, 1: 0.5}, 1: {0: 1, 1: 0}}
    normals = [stats.norm(mean, 0.5**0.5) for mean in (0, 1)]
    for model in (lb.GaussianClassifier.from_params([0, 1], 0.5), lb.DensityClassifier(normals)):
        ax = lb.plot.densities(model, loss=loss)
        close([line(ax, name)[0, 0] for name in ("Least error", "Least risk")], [0.5, 0.1534264097])
        close(line(ax, "1")[:, 1], normals[1].pdf(line(ax, "1")[:, 0]) / 2)


def test_loss_against_threshold_meets_evaluate():
    model, loss = lb.fit("c ~ a", DATA), {"no": {"act": 1, "wait": 0}, "yes": {"act": 0, "wait": 3}}
    curve = lb.plot.thresholds(model, DATA, loss).lines[0].get_xydata()
    close(np.interp(0.25, *curve.T), model.evaluate(DATA, loss)["loss"])


def test_the_ridge_path_passes_through_the_fit():
    model = lb.fit("y ~ a + b", DATA, "ridge", alpha=30)
    alphas, slopes = line(lb.plot.path(model), "b").T[:, ::-1]
    close(
        np.interp(30, alphas, slopes),
        model.coefficients()["estimate"][2] * DATA["b"].std(ddof=0),
        1e-3,
    )


@pytest.mark.parametrize("name", ["$\\oops$ <b>", "_x", "年龄"])
def test_labels_are_drawn_as_they_are(name):
    if name == "年龄" and not style._chinese_font():
        pytest.skip("no Chinese font is installed")
    data = DATA.with_columns(pl.col("a").alias(name), pl.col("k").replace("p", name))
    model = lb.fit(f"k ~ `{name}` + b", data, "lda")
    for ax in (
        lb.plot.coefficients(model),
        lb.plot.regions(model, data),
        lb.plot.curve(model, data),
    ):
        with no_warnings(), plt.rc_context({"svg.fonttype": "none"}):
            ax.figure.savefig(image := io.StringIO(), format="svg")
        assert (
            image.getvalue().count(name.replace("<", "&lt;").replace(">", "&gt;") + "</text>") == 2
        )


def test_a_curve_takes_a_category_and_by():
    model = lb.fit("y ~ a * g", DATA)
    ax = lb.plot.curve(model, DATA, "a", by="g")
    x, y = line(ax, "g = north").T
    close(y, model.predict({"a": x, "g": ["north"] * len(x)})["mean"])
    ax = lb.plot.curve(model, DATA, "g")
    levels = [text.get_text() for text in ax.get_xticklabels()]
    rows = {"g": levels, "a": [DATA["a"].sort()[75]] * 3}
    close(line(ax, "Fit")[:, 1], model.predict(rows)["mean"])


def test_effects_and_an_explanation_are_drawn_as_they_are():
    model = lb.fit("c ~ a + b * g", DATA)
    found = model.effects("g", DATA, by="k")
    close(line(lb.plot.effects(found), "k q")[:, 0], found.filter(k="q")["estimate"])
    close(
        line(lb.plot.explanation(model, DATA, 7), "This row")[0, 0], sum(model.explain(DATA).row(7))
    )


def test_smooths_and_groups_are_drawn_as_they_are():
    model = lb.fit("y ~ s(a) + (1 | h)", DATA)
    x, y = lb.plot.smooth(model).lines[0].get_xydata().T
    expected = model.predict({"a": x, "h": ["h1"] * len(x)})["mean"]
    close(y, expected - expected.mean(), 0, 1e-9)
    close(lb.plot.groups(model).lines[0].get_xdata(), model.groups()["estimate"].sort())


def test_roc_and_net_benefit_meet_evaluate():
    model = lb.fit("c ~ a + b", DATA)
    x, y = line(lb.plot.roc(model, DATA), "The model").T
    close(np.diff(x) @ -(y[1:] + y[:-1]) / 2, model.evaluate(DATA)["auc"])
    cut, benefit = line(lb.plot.net_benefit(model, DATA), "The model")[100]
    counts = model.evaluate(DATA, threshold=cut)["confusion"]
    close(benefit, (counts["yes"]["yes"] - counts["no"]["yes"] * cut / (1 - cut)) / 150)


def test_regions_without_data_keep_their_layout():
    ax = lb.plot.regions(lb.GaussianClassifier.from_params([[50, 900], [52, 901]], np.eye(2)))
    with no_warnings():
        ax.figure.canvas.draw()
    assert ax.get_position().width > 0.7
