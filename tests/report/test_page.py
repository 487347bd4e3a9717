import base64
import re
import shutil

import polars as pl
import pytest
from playwright.sync_api import sync_playwright

import linbayes as lb
from tests.support import MODELS, formula_for, run, table

MARKUP = "<script>document.title='run'</script>$\\x$"


def report(folder, data, formula, *flags, model="auto"):
    data.write_parquet(folder / "a.parquet")
    lb.fit(formula, data, model).save(folder / "m.json")
    run("report", folder / "m.json", folder / "a.parquet", "-o", folder / "r.html", *flags)
    return folder / "r.html"


@pytest.mark.parametrize(
    ("model", "formula"),
    [(model, formula_for(model)) for model in MODELS]
    + [("auto", f) for f in ("y ~ 1", "k ~ g", "y + b ~ a", "c ~ day")]
    + [("qda", "k ~ a")],
)
def test_every_model_gets_three_plots_or_more(model, formula, tmp_path):
    data = table().with_columns(day=pl.date(2026, 1, 1) + pl.duration(days=pl.int_range(150)))
    page = report(tmp_path, data, formula, model=model).read_text(encoding="utf-8")
    images = re.findall(r'src="data:image/svg\+xml;base64,([^"]+)"', page)
    drawings = {base64.b64decode(image).decode() for image in images}
    assert len(drawings) >= 3
    for text in (re.sub(r'base64,[^"]+', "", page), *drawings):
        assert not re.search(r"""(?:(?:href|src)\s*=|url\(|@import)\s*["']?(?:https?:)?//""", text)


def test_notebooks_get_escaped_html():
    html = (
        lb.fit("y ~ g", table().with_columns(pl.col("g").replace("south", "z<i>")))
        .summary()
        ._repr_html_()
    )
    assert "<table>" in html and "z&lt;i&gt;" in html and "<i>" not in html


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
