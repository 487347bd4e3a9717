import json
import os
import random
import re
from pathlib import Path

import polars as pl
import pytest

import linbayes as lb
from linbayes.model import storage
from tests.support import MODELS, ROOT, formula_for, same_tables, table

GOLDEN = Path(__file__).parent / "golden"
DATA = table()
TERMS = "poly(a, 2) + gauss(b, 3) + g"
SAVED = {name: (formula_for(name, TERMS), name, {}) for name in MODELS} | {
    "lasso-cv": ("y ~ a + b", "lasso", {"alpha": "cv"}),
    "ridge-loo": ("y + a ~ b + I(w > 1)", "ridge", {"alpha": "loo"}),
    "conjugate": ("y ~ a", "bayes-linear", {"prior": lb.NormalInverseGamma(0, 1, 2, 3)}),
    "stated": (
        "y ~ a + scale(b)",
        "bayes-linear",
        {"prior": lb.Prior({"a": (3, 1)}), "weights": "w"},
    ),
    "deficient": ("y ~ a + I(2 * a)", "ols", {}),
    "multinomial": ("k ~ a * g", "bayes-logistic", {"check": True}),
    "student": (
        "k ~ a + b",
        "qda",
        {"predictive": "student", "shrinkage": "auto", "priors": [0.2, 0.3, 0.5]},
    ),
}
pytestmark = pytest.mark.filterwarnings("ignore::linbayes.RankWarning")


def fitted(name):
    formula, model, options = SAVED[name]
    return lb.fit(formula, DATA, model, **options)


@pytest.mark.parametrize("name", SAVED)
def test_loading_gives_identical_results(name, tmp_path):
    model = fitted(name)
    model.save(tmp_path / "m.json")
    loaded = lb.load(tmp_path / "m.json")
    assert loaded.predict(DATA).equals(model.predict(DATA))
    assert loaded.coefficients().equals(model.coefficients())
    assert (loaded.stats, loaded.summary()) == (model.stats, model.summary())


@pytest.mark.parametrize("name", SAVED)
def test_files_of_format_1_still_open_whole(name):
    """The golden files are never rewritten. A new format adds its own."""
    model, rows = lb.load(GOLDEN / "1" / f"{name}.json"), pl.read_csv(GOLDEN / "rows.csv")
    predicted = model.predict(rows)
    same_tables(predicted, pl.read_csv(GOLDEN / "1" / f"{name}.csv", schema=predicted.schema), 1e-9)
    if name not in ("logistic", "lasso-cv", "ridge-loo"):
        assert model.update(rows).stats["total_weight"] > model.stats["total_weight"]


def test_the_manual_lists_every_record_and_field():
    manual = (ROOT / "docs" / "model-file.md").read_text(encoding="utf-8")
    documented = {
        name: re.findall(r"`(\w+)`", fields)
        for name, fields in re.findall(r"^\| `(\w+)` \| ([^|]*)\|", manual, re.M)
    }

    def check(record):
        if "type" in record:
            assert documented[record["type"]] == list(record)[1:]
        return record

    for name in SAVED:
        json.loads(json.dumps(storage.encode(fitted(name)._state)), object_hook=check)


@pytest.mark.parametrize(("n_rows", "width"), [(20, 600), (200, 120)])
def test_large_models_hold_no_rows(n_rows, width, tmp_path):
    data = pl.DataFrame({f"x{at}": table(n_rows, at)["a"] for at in range(width)})
    model = lb.fit("x0 ~ .", data)
    model.save(tmp_path / "m.json")
    loaded = lb.load(tmp_path / "m.json")
    assert loaded.predict(data).equals(model.predict(data))
    assert not loaded._state.fit.moments.factor[1:, 0].any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:300], "truncated"),
        (lambda text: "", "empty"),
        (lambda text: "a,b\n1,2\n", "not a linbayes model"),
        (lambda text: text.replace('"n_rows": 150', '"n_rows": 151'), "edited"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "newer linbayes"),
        (lambda text: '{"a":' + "[" * 100_000, "not JSON"),
    ],
)
def test_bad_files_get_a_message(change, message, tmp_path):
    (tmp_path / "m.json").write_text(change((GOLDEN / "1" / "ols.json").read_text()))
    with pytest.raises(lb.InputError, match=message):
        lb.load(tmp_path / "m.json")


def test_reformatting_does_no_harm(tmp_path):
    document = json.loads((GOLDEN / "1" / "ols.json").read_text())
    (tmp_path / "m.json").write_text(
        json.dumps(document, indent=2, sort_keys=True), "utf-8-sig", newline="\r\n"
    )
    assert lb.load(tmp_path / "m.json").kind == "ols"


def test_fuzzed_files_load_or_raise_input_error(tmp_path):
    rng, refused = random.Random(0), 0
    junk = [
        None,
        True,
        -1,
        0,
        10**30,
        1e308,
        "",
        "nan",
        "y ~ __import__('os')",
        [],
        [[]],
        {},
        {"shape": [2], "values": [1]},
    ]
    texts = [path.read_text() for path in sorted((GOLDEN / "1").glob("*.json"))]
    for _ in range(1200):
        document = json.loads(rng.choice(texts))
        parent, key = document, "model"
        while isinstance(node := parent[key], dict | list) and node and rng.random() < 0.85:
            parent, key = (
                node,
                rng.choice(list(node) if isinstance(node, dict) else range(len(node))),
            )
        if rng.random() < 0.2:
            del parent[key]
        else:
            parent[key] = rng.choice(junk)
        document["checksum"] = storage.checksum(document.get("model"))
        (tmp_path / "m.json").write_text(json.dumps(document))
        try:
            lb.load(tmp_path / "m.json")
        except lb.InputError:
            refused += 1
    assert refused > 800


def test_an_interrupted_write_leaves_the_old_file(tmp_path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    (tmp_path / "m.json").write_text("old")
    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        fitted("ols").save(tmp_path / "m.json")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
