"""Groups and smooths: the shared rules, dense algebra as a yardstick, and the edges."""

import json

import dask.dataframe as dd
import numpy as np
import polars as pl
import pytest

import linbayes as lb
from linbayes.formula import design
from tests.rates import assert_covers
from tests.references import group_coverage
from tests.support import (
    BAMBOO,
    WITH_SCALES,
    close,
    formula_for,
    no_warnings,
    run,
    same_models,
    same_tables,
    table,
)

DATA = table()
TERMS = "g + s(a, k=6) + (1 | h)"
every_model = pytest.mark.parametrize("model", WITH_SCALES)
gaussian = pytest.mark.parametrize("model", ["bayes-linear", "reml"])
pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")


def fit(model, data=DATA, terms=TERMS, **options):
    return lb.fit(formula_for(model, terms), data, model, **options)


def crossed(n, levels, seed=0):
    rng = np.random.default_rng(seed)
    p, q, x = rng.integers(0, levels[0], n), rng.integers(0, levels[1], n), rng.normal(3, 1, n)
    effects = rng.normal(size=(3, max(levels)))
    y = x + effects[0, p] + effects[1, p] * (x - 2) + effects[2, q] + rng.normal(size=n)
    return pl.DataFrame({"y": y, "x": x, "p": p, "q": q})


@every_model
def test_weights_blocks_order_and_units_change_nothing(model, monkeypatch):
    repeated = DATA[np.repeat(np.arange(150), DATA["w"])]
    expected = fit(model, repeated)
    same_models(fit(model, weights="w", weight_type="count"), expected, repeated, 1e-6)
    moved = repeated.with_columns(pl.col("a") * -1e5 + 3e7)
    same_tables(fit(model, moved).predict(moved), expected.predict(repeated), 1e-6)
    monkeypatch.setattr(design.Design, "block_rows", 97)
    same_models(fit(model, repeated.sort("h", "b")), expected, repeated, 1e-6)


@every_model
def test_term_order_changes_nothing(model):
    one, other = (
        fit(model, terms=terms).predict(DATA)
        for terms in ("s(a, k=5) + b + (1 | h) + (1 | g)", "(1 | g) + b + (1 | h) + s(a, k=5)")
    )
    same_tables(one, other, 1e-6)


@every_model
def test_files_and_dask_give_the_same_model(model, tmp_path):
    DATA[:70].write_csv(tmp_path / "1.csv")
    DATA[70:].write_csv(tmp_path / "2.csv")
    expected = fit(model)
    for source in (str(tmp_path / "*.csv"), dd.from_pandas(DATA.to_pandas(), npartitions=2)):
        same_models(fit(model, source), expected, DATA, 1e-6)


@pytest.mark.parametrize("levels", [(12, 7), (90, 70)])
def test_reml_is_generalised_least_squares_at_its_scales(levels):
    data = crossed(700, levels)
    model = lb.fit("y ~ x + (1 + x | p) + (1 | q)", data, "reml")
    y, x, p, q = data.to_numpy().T
    first, slope, correlation, second = model.scales()["estimate"]
    z = np.column_stack([np.ones(700), x])
    own = np.outer([first, slope], [first, slope]) * [[1, correlation], [correlation, 1]]
    between = (p[:, None] == p) * (z @ own @ z.T) + (q[:, None] == q) * second**2
    inverse = np.linalg.inv(between + model.stats["sigma"] ** 2 * np.eye(700))
    covariance = np.linalg.inv(z.T @ inverse @ z)
    residual = y - z @ (beta := covariance @ z.T @ inverse @ y)
    close(model.coefficients()["estimate"], beta, 1e-7)
    close(model.coefficients()["std_error"], np.sqrt(covariance.diagonal()), 1e-7)
    close(model.predict(data)["mean"], z @ beta + between @ inverse @ residual, 1e-6, 1e-7)
    effects = second**2 * np.bincount(q.astype(int), inverse @ residual)
    close(model.groups().filter(group="q")["estimate"], effects, 1e-6, 1e-8)


@pytest.mark.calibration
@gaussian
def test_intervals_cover_with_six_groups(model):
    effect, new_rows = group_coverage(model, 300, np.random.default_rng(1))
    assert_covers(effect)
    assert_covers(new_rows)


@every_model
def test_a_new_group_is_named_and_brings_its_spread(model):
    found, row = fit(model), DATA[:1]
    known = found.predict(row, level=0.9)
    with pytest.warns(lb.DataWarning, match='1 new level: "far"'):
        new = found.predict(row.with_columns(h=pl.lit("far")), level=0.9)
    with pytest.warns(lb.DataWarning, match="no column for h"):
        same_tables(found.predict(row.drop("h"), level=0.9), new)
    link = (
        (lambda p: np.log(p / (1 - p)))
        if found.classes
        else np.log
        if "ratio" in found.coefficients()
        else np.array
    )
    assert np.ptp(link(new[:, -2:].to_numpy())) > np.ptp(link(known[:, -2:].to_numpy()))
    with pytest.warns(lb.DataWarning, match="new"):
        same_tables(found.predict(row.with_columns(h=None), level=0.9), new)


def test_draws_share_a_new_groups_effect_and_match_the_prediction():
    model = lb.fit("y ~ b + (1 | h)", DATA)
    rows = {"b": [0.0] * 4, "h": ["x", "x", "z", "h3"]}
    draws = model.sample(40_000, 1, data=rows)["mean"].to_numpy().reshape(-1, 4)
    close(draws[:, 0], draws[:, 1])
    assert 0 < np.corrcoef(draws.T)[0, 2] < 0.2
    ends = model.predict(rows)["mean_lower", "mean_upper"].to_numpy().T
    close(
        (np.quantile(draws, [0.025, 0.975], axis=0) - ends) / np.ptp(ends, axis=0),
        0 * ends,
        0,
        0.02,
    )
    events = lb.fit("c ~ b + (1 | h)", DATA)
    draws = events.sample(40_000, 1, data=rows)["mean"].to_numpy().reshape(-1, 4)
    close(draws.mean(axis=0), events.predict(rows)["p_yes"], 0, 0.006)


@gaussian
def test_an_update_adds_rows_and_groups(model, tmp_path):
    data = crossed(400, (15, 6)).sort("p")
    formula = "y ~ x + (1 + x | p) + (1 | q)"
    lb.fit(formula, data[:200], model).save(tmp_path / "m.json")
    found, whole = lb.load(tmp_path / "m.json").update(data[200:]), lb.fit(formula, data, model)
    same_models(found, whole, data, 1e-6)
    same_tables(found.groups(), whole.groups(), 1e-6)


def test_other_families_refuse_an_update():
    for model in set(WITH_SCALES) - {"bayes-linear", "reml"}:
        with pytest.raises(lb.InputError, match="Refit"):
            fit(model, terms="(1 | h)").update(DATA)


@pytest.mark.parametrize("model", ["ols", "ridge", "lasso", "gaussian", "lda", "qda"])
@pytest.mark.parametrize("terms", ["s(a)", "a + (1 | h)"])
def test_the_other_models_name_the_one_to_use(model, terms):
    with pytest.raises(lb.InputError, match=r"groups or smooths\. Use .*bayes-"):
        fit(model, terms=terms)


@pytest.mark.parametrize(
    ("short", "long"),
    [
        ("(a | h)", "(1 + a | h)"),
        ("(1 + a || h)", "(1 | h) + (0 + a | h)"),
        ("(1 | h/g)", "(1 | h) + (1 | h:g)"),
        ("I(sin(2 * pi * a))", "I(cos(2 * pi * a - pi / 2))"),
    ],
)
def test_spellings_of_one_model(short, long):
    one, other = (lb.fit(f"y ~ a + {terms}", DATA).predict(DATA) for terms in (short, long))
    same_tables(one, other, 1e-6)


def test_a_category_can_vary_by_group():
    found = lb.fit("y ~ g + (1 + g | h)", DATA, "reml").scales()
    assert found["term"][:3].to_list() == ["Intercept", "g[T.north]", "g[T.south]"]
    assert found["with"].is_null().to_list() == [True] * 3 + [False] * 3


def test_evidence_says_whether_a_slope_or_a_curve_is_needed():
    data = crossed(400, (15, 6))
    slopes = ["y ~ x + (1 | p)", "y ~ x + (1 + x | p)"]
    assert lb.compare(slopes, data)["probability"][1] > 0.99
    curves = ["y ~ a + b + g", "y ~ s(a) + b + g"]
    assert lb.compare(curves, DATA)["probability"][0] > 0.8
    bent = DATA.with_columns(pl.col("y") + 2 * (2 * pl.col("a")).sin())
    assert lb.compare(curves, bent)["probability"][1] > 0.99


@gaussian
def test_smooths_by_level_and_periodic(model):
    rng = np.random.default_rng(0)
    x, g = rng.uniform(0, 36, 900), rng.integers(0, 2, 900)
    truth = np.where(g, np.sin(x * np.pi / 6), 0.5)
    data = {"x": x, "g": np.array(["u", "v"])[g], "y": truth + rng.normal(0, 0.2, 900)}
    for term in ("s(x, by=g)", "s(x, by=g, period=12)"):
        found = lb.fit(f"y ~ {term}", data, model)
        assert np.std(found.predict(data)["mean"].to_numpy() - truth) < 0.06
        flat, wavy = found.stats["edf"].values()
        assert flat < 4 < wavy
    with no_warnings():
        far = found.predict({"x": [1.0, 1201.0], "g": ["v", "v"]})
    same_tables(far[0], far[1])


@gaussian
def test_a_smooth_goes_on_as_a_line_and_shrinks_to_one(model):
    found = lb.fit("y ~ s(a)", DATA.with_columns(pl.col("y") + pl.col("a") ** 2), model)
    with pytest.warns(lb.DataWarning, match="goes on as a line"):
        beyond = found.predict({"a": [4.0, 5.0, 6.0]})["mean"]
    close(np.diff(beyond, 2), [0], 0, 1e-9)
    two = DATA.with_columns(pl.col("a").sign())
    line, curve = (lb.fit(f"y ~ {a} + (1 | h)", two, model) for a in ("a", "s(a)"))
    same_tables(curve.predict(two), line.predict(two), 1e-6)
    assert 1 <= lb.fit("y ~ s(w)", DATA, model).stats["edf"]["s(w)"] <= 3


def test_each_basis_term_learns_its_own_scale():
    data = table(300).with_columns(y=(2 * pl.col("a")).sin() + pl.col("w") / 30)
    for start in ("", "0 + "):
        found = lb.fit(f"y ~ {start}gauss(a, 12) + gauss(b, 12)", data).coefficients()
        needed, idle = np.abs(found["estimate"][-24:].to_numpy()).reshape(2, 12).mean(axis=1)
        assert idle < needed / 30


@gaussian
def test_groups_that_cannot_be_learned_are_refused(model):
    with pytest.raises(lb.InputError, match="only one level"):
        fit(model, DATA.with_columns(h=pl.lit("all")))
    with pytest.raises(lb.InputError, match="With one row"):
        fit(model, DATA.with_columns(h=pl.int_range(150)))
    holes = DATA.with_columns(pl.when(pl.int_range(150) > 3).then("h"))
    assert "4 rows (no value for h in 4)" in fit(model, holes).summary()


def test_a_search_that_is_cut_short_says_so(monkeypatch):
    monkeypatch.setattr("linbayes.core.integration.mode.MOST_STEPS", 1)
    with pytest.warns(lb.ConvergenceWarning, match="did not converge"):
        fit("reml")


def test_the_pandas_from_the_command_line(tmp_path):
    saved = tmp_path / "m.json"
    formula = "intake ~ sex + s(month) + (1 | panda)"
    shown = run("fit", BAMBOO, formula, "-o", saved).stdout
    assert all(text in shown for text in ("share of variance", "sd(Intercept)", "s(month)"))
    assert run("scales", saved).stdout.startswith("group,term,with,estimate,lower,upper")
    assert len(json.loads(run("groups", saved, "--json").stdout)) == 4
    run("report", saved, BAMBOO, "-o", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "The smooth s(month)" in page and "The levels of panda" in page


@gaussian
@pytest.mark.parametrize("noise", [1e-2, 1e-4])
def test_groups_that_dwarf_the_noise(model, noise):
    rng, g = np.random.default_rng(0), np.repeat(np.arange(40), 2)
    y = rng.normal(size=40)[g] + noise * rng.normal(size=80)
    found = lb.fit("y ~ (1 | g)", {"y": y, "g": g}, model)
    close(found.stats["sigma"], np.sqrt(np.mean(np.diff(y)[::2] ** 2) / 2), 0.02)
    close(found.coefficients()["std_error"], [y[::2].std(ddof=1) / 40**0.5], 0.04)


def test_a_warning_points_at_the_caller():
    model = lb.fit("y ~ a + (1 | h)", table())
    with pytest.warns(lb.DataWarning, match="new group") as caught:
        model.predict({"a": [0.0]})
    assert caught[0].filename == __file__
