import inspect

import matplotlib.pyplot as plt
import numpy as np
import polars as pl
import pytest

import linbayes as lb
from tests.support import close, table

DATA = table(60).select("y", "c", "a", "b", days=pl.int_range(1, 61), died=pl.int_range(60) % 3 > 0)
WITH_DATA = [
    name
    for name in lb.plot.__all__
    if "data" in inspect.signature(getattr(lb.plot, name)).parameters
]
FITS = {
    ("c ~ a + b", "logistic"): ["calibration", "net_benefit", "regions", "roc", "thresholds"],
    ("Surv(days, died) ~ a", "cox"): ["schoenfeld", "survival"],
}


def drawn(ax):
    """All the coordinates of a figure's lines, marks and outlines."""
    arrays = [line.get_xydata() for line in ax.lines]
    for collection in ax.collections:
        arrays += [collection.get_offsets(), *(path.vertices for path in collection.get_paths())]
    plt.close(ax.figure)
    return np.vstack(arrays)


@pytest.mark.parametrize("name", [name for name in WITH_DATA if name != "forecast"])
def test_a_file_is_read_with_the_options_given(name, tmp_path):
    formula, kind = next(
        (fit for fit, names in FITS.items() if name in names), ("y ~ a + b", "ols")
    )
    model, plot = lb.fit(formula, DATA, kind), getattr(lb.plot, name)
    path = tmp_path / "headless.csv"
    DATA.write_csv(path, include_header=False)
    with pytest.raises(lb.InputError):
        plot(model, path)
    close(drawn(plot(model, path, names=DATA.columns)), drawn(plot(model, DATA)))


@pytest.mark.parametrize("name", WITH_DATA)
def test_a_misspelt_reading_option_is_answered_with_the_right_one(name):
    with pytest.raises(lb.InputError, match=rf'plot\.{name} has no option "sheets".*"sheet"\?'):
        getattr(lb.plot, name)(None, DATA, sheets=1)


def test_so_is_a_misspelt_option_of_the_plot_itself():
    with pytest.raises(lb.InputError, match='Did you mean "level"'):
        lb.plot.curve(None, DATA, levels=0.9)


def test_a_reading_option_that_can_have_no_effect_is_refused():
    model = lb.fit("y ~ a", DATA, "ols")
    with pytest.raises(lb.InputError, match="Without data, sheet can have no effect"):
        lb.plot.coefficients(model, sheet=1)
    with pytest.raises(lb.InputError, match="sheet can have no effect"):
        lb.plot.curve(model, DATA, sheet=1)
    estimator = lb.GaussianClassifier.from_params([[0, 0], [2, 1]], np.eye(2))
    with pytest.raises(lb.InputError, match="With an estimator, decimal can have no effect"):
        lb.plot.regions(estimator, (np.eye(2), [0, 1]), decimal=",")
