"""A ratio is given only where its column can move alone, and drifts are mended worst first."""

import numpy as np
import polars as pl
import pytest

import linbayes as lb
from linbayes.display.describe import _coefficient_table
from tests.core.methods.test_varying_ratios import lives
from tests.support import HAZARDS, close

pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")


@pytest.mark.parametrize(
    "response, model, ratio",
    [("Surv(t, d)", "cox", "hazard_ratio"), ("d", "logistic", "odds_ratio")],
)
@pytest.mark.parametrize("curve", ["s(w)", "poly(w, 2)"])
def test_a_summary_gives_a_part_of_a_curve_no_ratio(response, model, ratio, curve):
    fit = lb.fit(f"{response} ~ arm + {curve}", lives(300), model)
    shown = _coefficient_table(fit._state.fit, fit._state.layout, 0.95).columns
    table = pl.DataFrame(shown, nan_to_null=True)
    of_curve, of_arm = table.filter(pl.col("term").str.contains("w")), table.filter(term="arm[T.b]")
    assert of_curve[ratio].null_count() == len(of_curve)
    assert len(of_curve) and not of_curve["estimate"].null_count()
    close(of_arm[ratio], np.exp(of_arm["estimate"]))


@pytest.mark.parametrize("name", HAZARDS)
def test_time_gives_a_smooth_a_factor_and_no_ratio(name):
    model = lb.fit("Surv(t, d) ~ s(w) + tv(w) + tv(arm)", lives(300), name)
    ax = lb.plot.hazard_ratio(model, "w")
    assert ax.get_ylabel() == "Factor on the hazard ratio of w"
    time, factor = ax.lines[0].get_xydata()[50]
    table = model.coefficients(times=[time])
    assert table.filter(pl.col("hazard_ratio").is_null())["term"].to_list() == ["w"]
    at_time, average = (t.filter(term="w")["estimate"] for t in (table, model.coefficients()))
    close(np.log(factor), at_time - average)
    summary = str(model.summary())
    assert "Factors on a curved effect's" in summary and "Hazard ratios over time" in summary


def test_the_remedy_for_drift_has_each_term_with_the_plainest_first():
    """The category has the larger statistic, and with its seven contrasts the larger p-value."""
    rng = np.random.default_rng(1)
    x, g = rng.normal(size=600), rng.integers(8, size=600)
    t = rng.exponential(size=600) ** np.exp(0.2 * x + 0.2 * (-1) ** g)
    data = pl.DataFrame({"t": t, "d": True, "x": x, "g": np.array(list("abcdefgh"))[g]})
    model = lb.fit("Surv(t, d) ~ g + x", data, "cox")
    (found,) = model.diagnose(data).filter(check="proportional hazards").to_dicts()
    assert found["remedy"] == "tv(x) + tv(g)"
