import base64
import html
import re
import shutil

import polars as pl
import pytest
from playwright.sync_api import sync_playwright

import linbayes as lb
from linbayes.model.scoring import held_out
from tests.support import (
    CLASSIFIERS,
    GAUSSIAN_CLASSIFIERS,
    MODELS,
    formula_for,
    run,
    table,
    wide_table,
)

MARKUP = "<script>document.title='run'</script>$\\x$"


def report(folder, data, formula, *flags, model="auto"):
    data.write_parquet(folder / "a.parquet")
    lb.fit(formula, data, model).save(folder / "m.json")
    run("report", folder / "m.json", folder / "a.parquet", "-o", folder / "r.html", *flags)
    return folder / "r.html"


ALONG = ["The fit along a", "The fit along b", "The fit along g"]
SURVIVAL = ["Survival", "Survival by a", ALONG[0]]
RESIDUALS = ["Observed against fitted", "Residuals"]
CLASSES = ["Calibration", "Probabilities by true class"]
EVENTS = [*CLASSES, "Events caught against false alarms", "Net benefit", "Loss against threshold"]


def plain_plots(model):
    if model in GAUSSIAN_CLASSIFIERS:
        return [*ALONG[:2], "Decision regions", *EVENTS]
    if model in CLASSIFIERS:
        return [*ALONG, "Decision regions", *EVENTS]
    if model in ("ridge", "lasso"):
        return [*ALONG, *RESIDUALS, "Regularisation path"]
    return [*ALONG, *RESIDUALS]


PAGES = [
    *((model, formula_for(model), plain_plots(model)) for model in MODELS),
    ("auto", "Surv(u, e) ~ a + g", [*SURVIVAL, "Survival by g", ALONG[2]]),
    ("cox", "Surv(u, e) ~ a + strata(g)", [*SURVIVAL, "Survival by g", ALONG[2]]),
    ("bayes-weibull", "Surv(u, e) ~ a", SURVIVAL),
    ("tobit", "between(lo, hi) ~ a", [ALONG[0]]),
    ("bayes-ordinal", "r ~ a", [ALONG[0], *CLASSES]),
    ("tweedie", "vz ~ g", [ALONG[2], *RESIDUALS]),
    ("auto", "y ~ 1", RESIDUALS),
    ("auto", "k ~ g", ["The fit along g", *CLASSES]),
    ("auto", "y + b ~ a", ["The fit along a", *RESIDUALS]),
    ("auto", "c ~ day", ["The fit along day", *EVENTS]),
    ("qda", "k ~ a", ["The fit along a", "Class densities", *CLASSES]),
    (
        "auto",
        "y ~ s(a) + (1 + b | h)",
        [
            "The fit along a",
            "The fit along b",
            "The smooth s(a)",
            "The levels of h: Intercept",
            "The levels of h: b",
            *RESIDUALS,
        ],
    ),
    (
        "auto",
        "c ~ s(a) + (1 | h)",
        ["The fit along a", "The smooth s(a)", "The levels of h: Intercept", *EVENTS],
    ),
]


@pytest.mark.parametrize(
    ("model", "formula", "titles"), PAGES, ids=[f"{m}: {f}" for m, f, _ in PAGES]
)
def test_every_model_gets_the_plots_that_suit_it(model, formula, titles, tmp_path, monkeypatch):
    monkeypatch.setattr(held_out, "_MOST_REFITS", 3)  # the scores play no part here
    monkeypatch.setattr(held_out, "_BATCHES", 3)
    day = pl.date(2026, 1, 1) + pl.duration(days=pl.int_range(150))
    data = wide_table().with_columns(day=day)
    page = report(tmp_path, data, formula, model=model).read_text(encoding="utf-8")
    images = re.findall(r'alt="([^"]+)" src="data:image/svg\+xml;base64,([^"]+)"', page)
    *found, estimates = (html.unescape(title) for title, _ in images)
    simulates = model not in ("lasso", *GAUSSIAN_CLASSIFIERS) and formula[0] != "c"
    checks = ["The data against the model's simulations"] * (simulates and "y + b" not in formula)
    checks += ["Quantile residuals"] * (model != "lasso" and formula[0] != "c")
    checks += ["Does the hazard ratio hold over time?"] * (
        formula[0] == "S" and "weibull" not in model
    )
    is_bayesian = model == "auto" or model.startswith("bayes-")
    has_plain_slope = re.search(r"[~+] ([abg]|day)\b(?! \|)", formula)
    checks += ["Priors and posteriors"] * (is_bayesian and bool(has_plain_slope))
    assert sorted(found) == sorted([*titles, *checks])
    assert estimates in ("Coefficients", "Class means")
    drawings = {base64.b64decode(image).decode() for _, image in images}
    assert len(drawings) == len(images)
    for text in (re.sub(r'base64,[^"]+', "", page), *drawings):
        assert not re.search(r"""(?:(?:href|src)\s*=|url\(|@import)\s*["']?(?:https?:)?//""", text)


def test_notebooks_get_escaped_html():
    shown = (
        lb.fit("y ~ g", table().with_columns(pl.col("g").replace("south", "z<i>")))
        .summary()
        ._repr_html_()
    )
    assert "<table>" in shown and "z&lt;i&gt;" in shown and "<i>" not in shown


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::linbayes.DataWarning")
def test_the_report_in_a_browser(tmp_path):
    if (chromium := shutil.which("chromium") or shutil.which("google-chrome")) is None:
        pytest.skip("Chromium is not on the PATH")
    data = table().with_columns(
        pl.col("g").replace({"south": MARKUP, "north": "East"}), pl.col("c").replace("yes", "是")
    )
    (tmp_path / "loss.csv").write_text(",wait,<b>act\nno,0,1\n是,4,1\n", encoding="utf-8")
    path = report(
        tmp_path, data, 'c ~ a + b + C(g, baseline="east")', "--loss", tmp_path / "loss.csv"
    )
    with sync_playwright() as playwright:
        page, requests = playwright.chromium.launch(executable_path=chromium).new_page(), []
        page.on("request", lambda request: requests.append(request.url))
        for width in (1280, 360):
            page.set_viewport_size({"width": width, "height": 800})
            page.goto(path.as_uri())
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            sizes = page.evaluate("[...document.images].map(i => i.naturalWidth && i.width)")
            assert len(sizes) >= 3 and min(sizes) > 300
        text = page.inner_text("body")
        assert MARKUP in text and "<b>act" in text and "letter case" in text
        assert page.locator("script, b").count() == 0
    assert {url for url in requests if not url.startswith("data:")} == {path.as_uri()}


def opening(model, data, path, **options):
    model.report(data, path, **options)
    page = path.read_text(encoding="utf-8")
    return html.unescape(page[page.index("<main>") : page.index("<h2>Plots")])


@pytest.mark.filterwarnings("ignore::linbayes.DataWarning")
def test_the_report_opens_with_effects_validation_faults_and_the_decision(tmp_path):
    data = table()["a", "g", "y"].with_columns(pl.col("y") + 3 * pl.col("a") ** 2)
    model, loss = lb.fit("y ~ a + g", data, "ols"), lb.UnitLoss(3, 1)
    text, scores = (
        opening(model, data, tmp_path / "r.html", loss=loss),
        model.validate(data, loss=loss),
    )
    effect = model.effects("g", data).sort(pl.col("estimate").abs())[-1]
    assert f"y is {abs(effect['estimate'][0]):.3g}" in text and "<code>s(a)" in text
    assert f"miss by {scores['rmse']:.3g}" in text and "as if the model had never seen it" in text
    assert "enough 75% of the time" in text and f"cost {scores['loss']:.3g} a row" in text
    other = opening(model, table(seed=1), tmp_path / "r.html")
    assert "not the very rows" in other and f"{model.evaluate(table(seed=1))['rmse']:.3g}" in other


def test_the_rule_for_classes_and_a_sample_of_many_rows(tmp_path):
    data = table(30_000)["a", "b", "c"]
    model = lb.fit("c ~ poly(a, 2) + b", data)
    loss = {"no": {"go": 0, "test": 1, "treat": 4}, "yes": {"go": 20, "test": 5, "treat": 1}}
    text = opening(model, data, tmp_path / "r.html", loss=loss)
    assert 'choose "go"; from 6.25%, "test"; from 42.9%, "treat"' in text
    assert "percentage points" in text and "never seen it" in text
    assert "a random 20,000 of the 30,000 rows" in (tmp_path / "r.html").read_text(encoding="utf-8")
    (row,) = (line for line in model.summary().splitlines() if "poly(a, 2)[2]" in line)
    assert row.split()[-3:] == ["-"] * 3


def test_a_report_never_replaces_its_data(tmp_path):
    table().write_csv(path := tmp_path / "rows.csv")
    with pytest.raises(lb.InputError, match="also an input"):
        lb.fit("y ~ a", table()).report(path, path)
