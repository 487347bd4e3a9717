"""Every family takes a curve, and a curve obeys the rules and answers the questions."""

import json
import sqlite3

import numpy as np
import polars as pl
import pytest

import linbayes as lb
from linbayes import plot
from linbayes.formula.design import Design
from tests.model.curves.assays import BY_DRUG, BY_PLATE, DATA, NEW
from tests.support import close, numbers, run, same_tables

CASES = {
    "ols": ("y", "ols", {}),
    "bayes": ("y", "auto", {}),
    "reml": ("y", "reml", {"parameters": BY_PLATE}),
    "groups": ("y", "auto", {"parameters": BY_PLATE}),
    "joint": ("y", "reml", {"parameters": BY_DRUG | {"top + bottom": "~ (1 | plate)"}}),
    "smooth": ("y", "reml", {"parameters": BY_DRUG | {"top": "~ s(u, k=6)"}}),
    "noise": ("y", "auto", {"noise": "~ drug"}),
    "student": ("y", "bayes-student", {}),
    "limit": ("between(lo, hi)", "auto", {}),
    "tobit": ("between(lo, hi)", "tobit", {"parameters": BY_PLATE}),
    "trials": ("cbind(dead, alive)", "auto", {}),
    "logistic": ("cbind(dead, alive)", "logistic", {"parameters": BY_PLATE}),
    "poisson": ("count", "poisson", {}),
    "negbin": ("count", "bayes-negbin", {}),
    "gamma": ("amount", "gamma", {}),
    "beta": ("share", "bayes-beta", {}),
    "clusters": ("y", "ols", {"cluster": "plate"}),
}
pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")
main_cases = pytest.mark.parametrize("case", ["ols", "bayes", "reml", "groups", "poisson"])


def fitted(case, data=DATA, **more):
    response, model, options = CASES[case]
    return lb.fit(
        f"{response} ~ hill(dose)", data, model, **{"parameters": BY_DRUG} | options | more
    )


def potency(model):
    return numbers(model.coefficients(part="ed50")[1]["ratio", "ratio_lower", "ratio_upper"])[0]


@pytest.mark.parametrize("case", CASES)
def test_each_family_finds_the_potency_ratio_and_is_saved(case, tmp_path):
    model = fitted(case)
    ratio = potency(model)
    assert 2 < ratio[1] < 4.2 and 3.8 < ratio[2] < 8 and ratio[1] < ratio[0] < ratio[2]
    effect = model.effects("drug", DATA, part="ed50", ratio=True)
    close(numbers(effect["estimate", "lower", "upper"])[0], ratio, 0.02)
    contrast = model.contrast({"drug[T.b]": 1}, part="ed50")
    close(numbers(contrast["ratio", "ratio_lower", "ratio_upper"])[0], ratio, 0.02)
    assert model.evaluate(DATA.with_columns(plate=pl.col("plate").replace("p0", "new")))
    model.save(tmp_path / "m.json")
    loaded = lb.load(tmp_path / "m.json")
    same_tables(loaded.predict(NEW, level=0.9), model.predict(NEW, level=0.9), 1e-12)
    assert str(loaded.summary()) == str(model.summary())


@pytest.mark.parametrize("case", ["ols", "bayes", "groups", "trials"])
def test_the_shared_questions_answer(case, tmp_path):
    model = fitted(case)
    assert model.effects("drug", DATA)["upper"][0] < 0
    assert model.effects("dose", DATA.filter(pl.col("dose") > 0))["lower"][0] > 0
    assert model.best({"dose": [10, 30], "drug": ["a", "b"]}).row(0)[:2] == (30, "a")
    assert len(model.sample(5)) == 5 and model.diagnose(DATA).height
    model.validate(DATA, folds=3)
    model.report(DATA, tmp_path / "report.html")
    first = NEW.row(0, named=True)
    mean = model.predict(NEW[:1])["p_dead" if model.classes else "mean"][0]
    close(model.scorer()(first), mean, 0.01)
    query = f"select {model.to_sql('sqlite')} from (select 20.0 dose, 'a' drug, 'p1' plate)"
    close(sqlite3.connect(":memory:").execute(query).fetchone()[0], mean, 0.01)


@main_cases
def test_units_do_not_matter(case):
    scaled = DATA.with_columns(pl.col("dose") * 1e-9, pl.col("y") * -1e6 + 1e9)
    one, other = fitted(case), fitted(case, scaled)
    close(potency(other), potency(one), 1e-6 if case in ("ols", "poisson") else 0.01)
    ed50s = [m.coefficients(part="ed50")["ratio"][0] for m in (one, other)]
    close(ed50s[1] * 1e9, ed50s[0], 0.01)


@main_cases
def test_the_baseline_does_not_matter(case):
    turned = potency(fitted(case, baseline={"drug": "b"}))
    close(1 / turned[[0, 2, 1]], potency(fitted(case)), 0.01)


@main_cases
def test_weights_are_counts(case):
    repeated = fitted(case, DATA[np.repeat(np.arange(64), DATA["w"])])
    close(potency(fitted(case, weights="w", weight_type="count")), potency(repeated), 1e-4)


@main_cases
def test_any_split_or_order_gives_the_whole(case, monkeypatch, tmp_path):
    expected = potency(fitted(case))
    DATA.sample(fraction=1, shuffle=True, seed=0).write_csv(tmp_path / "rows.csv")
    monkeypatch.setattr(Design, "block_rows", 7)
    close(potency(fitted(case, tmp_path / "rows.csv")), expected, 1e-4)


def test_dask_gives_the_same():
    parts = pytest.importorskip("dask.dataframe").from_pandas(DATA.to_pandas(), npartitions=2)
    close(potency(fitted("ols", parts)), potency(fitted("ols")), 1e-7)


def test_a_curve_that_is_a_line_is_the_linear_model():
    curve = lb.fit("y ~ a + b * u", DATA, "ols", start={"a": 0, "b": 1})
    line = lb.fit("y ~ u", DATA, "ols")
    close(numbers(curve.coefficients()), numbers(line.coefficients()), 1e-7)
    same_tables(curve.predict(DATA, level=0.9), line.predict(DATA, level=0.9))


@pytest.mark.parametrize("name", ["arctan", "tanh", "expit", "log2", "log10"])
def test_new_functions_have_exact_derivatives_and_are_exported(name):
    formula, rows = f"y ~ a * {name}(b * dose + 1) + c", DATA.filter(pl.col("dose") < 100)
    model = lb.fit(formula, rows, "ols", start={"a": 50, "b": 0.03, "c": 0})
    function = getattr(np, name, lambda z: 1 / (1 + np.exp(-z)))
    (a, b, _), x = model.coefficients()["estimate"], rows["dose"].to_numpy()
    slope = a * function(complex(b, 1e-20) * x + 1).imag / 1e-20
    jacobian = np.column_stack([function(b * x + 1), slope, 1 + 0 * x])
    errors = model.stats["sigma"] * np.sqrt(np.linalg.inv(jacobian.T @ jacobian).diagonal())
    close(model.coefficients()["std_error"], errors, 1e-6)
    close(model.scorer()({"dose": 20.0}), model.predict(NEW)["mean"][0])


@pytest.mark.parametrize("model", ["ols", "auto"])
def test_the_ed50_is_the_inverse_at_halfway(model):
    fit = lb.fit("y ~ hill(dose, bottom=10, top=100)", DATA.filter(drug="a"), model)
    ed50, inverse = fit.coefficients().filter(term="ed50"), fit.inverse("dose", 55)
    columns = ["estimate", "lower", "upper"]
    close(numbers(inverse[columns]), numbers(ed50[columns]), 0.01)


def test_a_positive_parameter_has_a_positive_interval():
    rows = {"x": [0, 1, 2, 3, 4, 5], "y": [0.1, 1.2, 1.1, 2.6, 2.2, 2.9]}
    km = lb.fit("y ~ michaelis(x)", rows, "ols").coefficients().row(1, named=True)
    assert km["estimate"] - 2 * km["std_error"] < 0 < km["lower"]


def test_suggest_fills_the_gap_in_the_doses():
    rows = DATA.filter(pl.col("drug") == "a", ~pl.col("dose").is_in([9.0, 27.0]))
    chosen = lb.fit("y ~ hill(dose)", rows).suggest({"dose": (0, 729)}, 2)["dose"]
    assert chosen.is_between(3, 81, closed="none").all()


@pytest.mark.parametrize(("least", "scale"), [(0, "symlog"), (1, "log")])
def test_the_plot_has_doses_in_logs_and_marks_each_ed50(least, scale):
    rows = DATA.filter(pl.col("dose") >= least)
    model = fitted("ols", rows)
    ax = plot.curve(model, rows, by="drug")
    marks = [np.ravel(line.get_xdata())[0] for line in ax.lines if line.get_marker() == "D"]
    assert ax.get_xscale() == scale
    close(marks, model.means("drug", rows, part="ed50")["estimate"])


def test_remedies_are_those_that_a_curve_can_take():
    rows = DATA["dose", "drug", "y"]
    remedies = lb.fit("y ~ hill(dose)", rows).diagnose(rows)["remedy"].to_list()
    assert 'drug in a parameter\'s formula, as in "ed50 ~ drug"' in remedies
    wrong = lb.fit("y ~ a + b * dose", rows, "ols", start={"a": 0, "b": 1})
    assert any("Another curve" in str(remedy) for remedy in wrong.diagnose(rows)["remedy"])


def test_the_remedy_for_overdispersed_trials_names_a_parameter_and_mends_them():
    rng, dose = np.random.default_rng(0), DATA["dose"].to_numpy()
    dead = rng.binomial(40, dose / (dose + 20 * rng.lognormal(0, 0.8, 64)))
    rows = pl.DataFrame({"dose": dose, "dead": dead, "alive": 40 - dead})
    formula = "cbind(dead, alive) ~ hill(dose, bottom=0, top=1)"
    remedies = dict(lb.fit(formula, rows).diagnose(rows)["check", "remedy"].rows())
    assert remedies["overdispersion"] == (
        '(1 | row) in a parameter\'s formula, as in "ed50 ~ (1 | row)", where row is a column '
        "that numbers the rows"
    )
    rows = rows.with_row_index("row")
    mended = lb.fit(formula, rows, parameters={"ed50": "~ (1 | row)"}).diagnose(rows)
    assert mended.filter(check="overdispersion")["passed"].item()


@pytest.mark.parametrize(
    ("fault", "formula", "check", "remedy"),
    [
        (4 * pl.col("u") ** 2, "~ u", "curve", 'as in "top ~ u + s(u)"'),
        (20 * (pl.col("time") / 3).sin(), "~ (1 | plate)", "serial correlation", "in place of the"),
    ],
)
def test_a_remedy_allows_for_the_parameters_formulas(fault, formula, check, remedy):
    rows = DATA.with_row_index("time").select("dose", "plate", "u", "time", pl.col("y") + 3 * fault)
    model = lb.fit("y ~ hill(dose)", rows, "reml", parameters={"top": formula})
    assert remedy in model.diagnose(rows).filter(check=check)["remedy"].item()


def test_the_command_line_takes_a_curve(tmp_path):
    DATA.write_csv(rows := tmp_path / "rows.csv")
    formula, saved = "y ~ b + t * dose / (dose + exp(m))", tmp_path / "m.json"
    options = "--start", "b=1,t=50,m=2", "--parameters", "m ~ drug", "--model", "ols"
    printed = json.loads(run("fit", rows, formula, *options, "-o", saved, "--json").stdout)
    assert printed["parameters"]["m"][1]["term"] == "drug[T.b]"
    assert 1 < lb.load(saved).coefficients(part="m")["estimate"][1] < 1.8
    assert "b - a" in run("effects", saved, rows, "drug", "--part", "m").output


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda model: model.update(DATA), "Refit"),
        (lambda model: lb.search(model.formula, DATA), "search takes no curve"),
        (lambda model: model.explain(DATA), "Use effects"),
        (lambda model: model.effects("drug", DATA, part="ic50"), 'no parameter "ic50"'),
        (lambda model: plot.prior(model), "summary lists its priors"),
    ],
)
def test_what_a_curve_cannot_answer_is_refused_by_name(ask, message):
    with pytest.raises(lb.InputError, match=message):
        ask(fitted("bayes"))
