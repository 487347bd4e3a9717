import base64
import gzip
import json
import os
import random
import re
import warnings
from contextlib import nullcontext, suppress
from functools import cache
from pathlib import Path

import jsonschema
import numpy as np
import polars as pl
import pytest

import linbayes as lb
from linbayes.core.latent.strategy import forced
from linbayes.model.storage import migrations, schema
from linbayes.model.storage.records import Floats, Integers
from tests.model.curves.assays import CURVES, curve_call, with_readings
from tests.support import (
    CENSORED,
    CLASSIFIERS,
    COMPETING,
    LINEAR,
    MODELS,
    ROOT,
    SEVERAL,
    formula_for,
    quick_and_long,
    same_tables,
    table,
    wide_table,
)

GOLDEN = Path(__file__).parent / "golden"
SCHEMA = json.loads((ROOT / "docs" / "model-file.schema.json").read_text())
VALIDATOR = jsonschema.Draft202012Validator(SCHEMA)
DATA = with_readings(wide_table()).with_columns(id=pl.int_range(pl.len()).over("g"))
TERMS = "poly(a, 2) + gauss(b, 3) + g"
FORMAT_1 = {name: (formula_for(name, TERMS), name, {}) for name in LINEAR + CLASSIFIERS} | {
    "lasso-cv": ("y ~ a + b", "lasso", {"alpha": "cv", "standardize": False}),
    "ridge-loo": ("y + a ~ b + I(w > 1)", "ridge", {"alpha": "loo", "standardize": False}),
    "conjugate": ("y ~ a", "bayes-linear", {"prior": lb.NormalInverseGamma(0, 1, 2, 3)}),
    "stated": (
        "y ~ a + scale(b)",
        "bayes-linear",
        {"prior": lb.Prior({"a": (3, 1)}), "weights": "w", "weight_type": "count"},
    ),
    "deficient": ("y ~ a + I(2 * a)", "ols", {}),
    "multinomial": ("k ~ a * g", "bayes-logistic", {"check": True}),
    "student": (
        "k ~ a + b",
        "qda",
        {"predictive": "student", "shrinkage": "auto", "priors": [0.2, 0.3, 0.5]},
    ),
}
SAVED = (
    {name: (formula_for(name, TERMS), name, {}) for name in MODELS + CENSORED}
    | FORMAT_1
    | {
        name: (f"{y} ~ a + g{more}", *how)
        for name, (y, more, *how) in (SEVERAL | COMPETING).items()
    }
    | {name: curve_call(name, "a + g") for name in CURVES}
    | {
        "varying": ("Surv(u, e) ~ tv(a, k=4) + g", "cox", {}),
        "visits": ("y ~ a + us(g | id)", "reml", {}),
        "slopes": ("y ~ b + s(a, k=5) + (1 + b | h)", "reml", {}),
        "crossed": ("y ~ a + (1 | h) + (1 | g)", "bayes-linear", {"sigma": 2.0}),
        "iterative": ("y ~ a + (1 | h) + (1 | g)", "bayes-linear", {}),
        "sparse": ("y ~ a + (1 | h:g:k) + (1 | h:w:c:g)", "reml", {}),
        "noise": ("y ~ a + b", "bayes-linear", {"noise": "~ s(a, k=4) + g"}),
        "trials": (
            "cbind(m, o + 1) ~ a + offset(b / 4) + (1 | h)",
            "bayes-logistic",
            {"check": True},
        ),
        "robust": ("y ~ a + g", "ols", {"errors": "robust"}),
        "heavy": ("y ~ a + b", "bayes-student", {"df": 3}),
        "skewed": ("y ~ poly(a, 4)", "bayes-student", {"df": 1}),
        "nested": ("m ~ a + (1 | g/h)", "bayes-poisson", {}),
        "strata": ("Surv(u, e) ~ a + strata(g)", "cox", {"cluster": "h"}),
        "frailty": ("Surv(u / 2, u, e) ~ a + strata(g) + (1 | h)", "bayes-hazard", {}),
        "batches": ("Surv(u, e) ~ a + (1 | h)", "weibull", {}),
        "limits": ("between(lo, hi) ~ a", "bayes-linear", {}),
        "series": ("y ~ a + (1 | g) + ar1(b | g)", "bayes-linear", {}),
        "paths": ("m ~ a + ar1(w) + ar1(b | g)", "poisson", {}),
        "surface": ("y ~ te(a, b, k=4) + s(v, k=4):a", "reml", {}),
        "studies": ("y ~ a + (1 | h)", "bayes-linear", {"se": "v"}),
        "imputing": ("y ~ a + log(v) + g + (1 | h)", "bayes-linear", {"impute": True}),
        "imputing-reml": ("y ~ a + g + (1 | h)", "reml", {"impute": True}),
        "imputing-classes": ("c ~ a + b", "qda", {"impute": True}),
        "monotone": ("y ~ s(a, k=5, shape='increasing') + (1 | h)", "bayes-linear", {}),
        "uneven": ("y ~ a + (1 | h)", "reml", {"noise": "~ b"}),
    }
)
pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")


@cache
def fitted(name):
    formula, model, options = SAVED[name]
    holes = DATA.with_columns(pl.when(pl.col("w") != 3).then(pl.col("a", "g")))
    with forced(factor="iterative") if name == "iterative" else nullcontext():
        return lb.fit(formula, holes if options.get("impute") else DATA, model, **options)


@pytest.mark.parametrize("name", SAVED)
def test_loading_gives_identical_results(name, tmp_path):
    model = fitted(name)
    model.save(tmp_path / "m.json")
    loaded = lb.load(tmp_path / "m.json")
    assert loaded.predict(DATA).equals(model.predict(DATA))
    assert loaded.coefficients().equals(model.coefficients())
    assert (loaded.stats, loaded.summary()) == (model.stats, model.summary())


@pytest.mark.parametrize("name", FORMAT_1)
def test_files_of_format_1_still_open_whole(name):
    """The golden files are never rewritten. A new format adds its own."""
    model, rows = lb.load(GOLDEN / "1" / f"{name}.json"), pl.read_csv(GOLDEN / "rows.csv")
    predicted = model.predict(rows)
    same_tables(predicted, pl.read_csv(GOLDEN / "1" / f"{name}.csv", schema=predicted.schema), 1e-9)
    if name not in ("logistic", "lasso-cv", "ridge-loo"):
        assert model.update(rows).stats["total_weight"] > model.stats["total_weight"]


@pytest.mark.parametrize(
    "path", sorted(GOLDEN.glob("*/*.json.gz")), ids=lambda path: f"{path.parent.name}-{path.name}"
)
def test_files_of_later_formats_still_open_whole(path, tmp_path):
    """Each holds a model file, some rows, and what the model then said."""
    golden = json.loads(gzip.decompress(path.read_bytes()))
    (tmp_path / "m.json").write_text(json.dumps(golden["file"]))
    model = lb.load(tmp_path / "m.json")
    for found, key in (model.predict(golden["rows"]), "predicted"), (model.coefficients(), "terms"):
        then = found.select(list(golden[key]))  # a table may since have gained columns
        same_tables(then, pl.DataFrame(golden[key], schema=then.schema), 1e-7)
    assert model.stats.keys() >= set(golden["statistics"])
    if golden["updates"]:
        assert model.update(golden["rows"]).stats["n_rows"] > model.stats["n_rows"]


def test_a_series_saved_without_fingerprints_counts_a_repeat_once(tmp_path):
    golden = json.loads(gzip.decompress((GOLDEN / "3" / "series.json.gz").read_bytes()))
    (tmp_path / "m.json").write_text(json.dumps(golden["file"]))
    model = lb.load(tmp_path / "m.json")
    with pytest.warns(lb.DataWarning, match="count once"):
        updated = model.update(golden["rows"])
    assert 0.5 < updated.stats["sigma"] / model.stats["sigma"] < 2


@pytest.mark.parametrize("name", FORMAT_1)
def test_a_migrated_file_is_whole_and_updates_as_a_fresh_fit_does(name, tmp_path, monkeypatch):
    formula, model, options = SAVED[name]
    if name == "multinomial":  # that release's prior was on the raw product of a and g
        monkeypatch.setattr("linbayes.core.priors.centring.centre_of", lambda *_: np.zeros(1))
    then = {"bayes-linear": {"prior": "shrink"}, "gaussian": {"covariance": "full"}}
    then["bayes-logistic"] = {"prior": "weak"}
    old, fresh = (
        lb.load(GOLDEN / "1" / f"{name}.json"),
        lb.fit(formula, DATA, model, **options | then.get(name, {})),
    )
    old.save(tmp_path / "m.json")
    again = lb.load(tmp_path / "m.json")
    assert (again.summary(), again.stats) == (old.summary(), old.stats)
    assert old.stats.keys() == fresh.stats.keys() - {"penalty_at_limit"}
    if name == "lasso-cv":  # that release stopped at its hundredth alpha, and the path now goes on
        assert old.stats["alpha"] > fresh.stats["alpha"]
        assert old.stats["cv_rmse"] > fresh.stats["cv_rmse"]
        fresh = lb.fit(formula, DATA, model, alpha=old.stats["alpha"])
    else:
        assert old.summary().split("\n\n")[0] == fresh.summary().split("\n\n")[0]
    # That golden file stopped EP at another sweep: the release's own fresh fit is 2e-5 from it.
    rtol = 5e-5 if name == "bayes-logistic" else 1e-7
    pairs = [(again, fresh)]
    if name not in ("logistic", "lasso-cv", "ridge-loo"):
        pairs.append((again.update(table(seed=1)), fresh.update(table(seed=1))))
    for one, other in pairs:
        # An odds ratio magnifies that by its logarithm, which is compared itself.
        ratios = pl.selectors.starts_with("odds_ratio")
        same_tables(one.coefficients().drop(ratios), other.coefficients().drop(ratios), rtol)
        # A fresh fit averages many classes over fewer points, within their stated tolerance.
        fewer = name == "multinomial" and one is again
        same_tables(one.predict(DATA), other.predict(DATA), 1e-3 if fewer else rtol)


def test_columns_named_as_the_keys_of_format_1_migrate(tmp_path):
    text = (GOLDEN / "1" / "stated.json").read_text()
    for old, new in (('"b"', '"type"'), ("scale(b)", "scale(type)"), ('"w"', '"weight"')):
        text = text.replace(old, new)
    document = json.loads(text)
    document["checksum"] = migrations.checksum_in(1, document["model"])
    (tmp_path / "m.json").write_text(json.dumps(document))
    found = lb.load(tmp_path / "m.json").update(DATA.rename({"b": "type", "w": "weight"}))
    assert found.predict(DATA.rename({"b": "type"})).equals(
        lb.load(GOLDEN / "1" / "stated.json").update(DATA).predict(DATA)
    )


def test_the_schema_is_the_one_that_is_written_down():
    assert schema.json_schema() == SCHEMA
    records = {name: record for name, record in SCHEMA["$defs"].items() if "properties" in record}
    assert [name for name, record in records.items() if not record.get("description")] == []
    manual = (ROOT / "docs" / "model-file.md").read_text(encoding="utf-8")
    first_cells = re.findall(r"^\| (`[^|]*)\|", manual.partition("## Records")[2], re.M)
    keys = set(re.findall(r"`(\w+)`", " ".join(first_cells)))
    assert keys and keys <= records["ModelRecord"]["properties"].keys()


def outline(node):
    """Return a document's keys, types and short texts, which are all that the schema speaks of."""
    if isinstance(node, dict):
        return tuple((key, outline(value)) for key, value in node.items())
    if isinstance(node, list):
        return frozenset(map(outline, node))
    return node if isinstance(node, str) and len(node) < 30 else type(node)


def without_repeats(node):
    """Keep one entry of each outline in every list, since the validator is slow on long ones."""
    if isinstance(node, dict):
        return {key: without_repeats(value) for key, value in node.items()}
    if isinstance(node, list):
        return [without_repeats(entry) for entry in {outline(one): one for one in node}.values()]
    return node


@pytest.mark.parametrize("name", SAVED)
def test_a_file_follows_the_schema_and_reads_without_our_code(name, tmp_path):
    model = fitted(name)
    model.save(tmp_path / "m.json")
    document = json.loads((tmp_path / "m.json").read_text())
    VALIDATOR.validate(without_repeats(document))
    assert document["written_by"] == f"linbayes {lb.__version__}"
    assert document["model"]["design"]["formula"] == model.formula
    found = [(row["term"], row["estimate"]) for row in document["model"]["estimates"]]
    expected = model.coefficients()["term", "estimate"].rows()
    for part in SAVED[name][2].get("parameters", ()):  # each stands in its place in the curve
        table = model.coefficients(part=part)
        expected += [(f"{part}: {term}", value) for term, value in table["term", "estimate"].rows()]
    assert (sorted(found) == sorted(expected)) if name in CURVES else found == expected
    del document["model"]["fit"]["n_rows"]
    assert not VALIDATOR.is_valid(without_repeats(document))


@pytest.mark.parametrize(("n_rows", "width"), [(20, 600), (200, 120)])
def test_large_models_hold_no_rows(n_rows, width, tmp_path):
    data = pl.DataFrame({f"x{at}": table(n_rows, at)["a"] for at in range(width)})
    model = lb.fit("x0 ~ .", data)
    model.save(tmp_path / "m.json")
    loaded = lb.load(tmp_path / "m.json")
    assert loaded.predict(data).equals(model.predict(data))
    arrays = []

    def collect(record):
        if "base64" in record or "values" in record:
            cells = record.get("values") or np.frombuffer(
                base64.b64decode(record.get("base64", ""))
            )
            arrays.append(np.reshape(cells, record["shape"]))
        return record

    json.loads((tmp_path / "m.json").read_text(), object_hook=collect)
    # The gap between two rows survives any centring, and so shows a copy of them in any disguise.
    gap = np.diff(data.drop("x0").to_numpy()[-2:], axis=0)[0]
    tables = [a for each in arrays if each.ndim == 2 for a in (each, each.T) if a.shape[1] == width]
    gaps = [np.diff(a, axis=0)[:, side] for a in tables for side in (slice(1, None), slice(-1))]
    assert gaps and not any(np.isclose(found, gap).all(axis=1).any() for found in gaps)


def many_rows(n, n_smooths=0, n_groups=20):
    rng = np.random.default_rng(0)
    x, z, g = rng.random((n_smooths + 1, n)), rng.normal(size=n), np.arange(n) % n_groups
    eta = np.sin(4 * x[::2]).mean(axis=0) + rng.normal(0, 0.5, n_groups)[g] * (1 + z / 2)
    columns = {f"x{at}": column for at, column in enumerate(x)}
    return columns | {"z": z, "g": g, "y": eta + rng.normal(size=n), "m": rng.poisson(np.exp(eta))}


@pytest.mark.parametrize(
    ("formula", "model", "sizes", "megabytes"),
    [
        ("y ~ s(x0) + z + (1 + z | g)", "bayes-linear", (200,), 0.4),
        ("m ~ s(x0) + z + (1 + z | g)", "bayes-poisson", (200,), 0.4),
        ("y ~ " + " + ".join(f"s(x{at})" for at in range(20)), "bayes-linear", (3000, 19), 8),
        ("y ~ z + (1 + z | g)", "bayes-linear", (250_000, 0, 50_000), 25),
    ],
    ids=["gaussian", "poisson", "20 smooths", "50,000 groups"],
)
def test_a_files_size_follows_the_model(formula, model, sizes, megabytes, tmp_path):
    lb.fit(formula, many_rows(*sizes), model).save(tmp_path / "m.json")
    assert (tmp_path / "m.json").stat().st_size < megabytes * 1e6


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:300], "truncated"),
        (lambda text: "", "empty"),
        (lambda text: "a,b\n1,2\n", "not a linbayes model"),
        (lambda text: text.replace('"n_rows": 150', '"n_rows": 151'), "edited"),
        (lambda text: text.replace('"version": 1', '"version": 5'), "newer linbayes"),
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


RESPELLINGS = {
    "as JavaScript does": {"parse_float": lambda t: int(v) if (v := float(t)).is_integer() else v},
    "with every number a float": {"parse_int": float},
}


@pytest.mark.parametrize("how", RESPELLINGS)
@pytest.mark.parametrize("name", ["ols", "lasso-cv", "slopes", "sparse", "multinomial", "student"])
def test_respelled_numbers_do_no_harm_but_an_edit_still_shows(name, how, tmp_path):
    model, path = fitted(name), tmp_path / "m.json"
    model.save(path)
    document = json.loads(text := path.read_text(), **RESPELLINGS[how])
    assert json.dumps(document) != text.strip()
    path.write_text(json.dumps(document, indent=1))
    with warnings.catch_warnings(action="error"):
        loaded = lb.load(path)
    assert loaded.predict(DATA).equals(model.predict(DATA))
    assert (loaded.stats, loaded.summary()) == (model.stats, model.summary())
    document["model"]["n_dropped"] += 1
    path.write_text(json.dumps(document))
    with pytest.raises(lb.InputError, match="edited"):
        lb.load(path)


@pytest.mark.parametrize("how", RESPELLINGS)
def test_a_respelled_file_of_an_earlier_format_opens_with_a_warning(how, tmp_path):
    text = (GOLDEN / "1" / "ols.json").read_text()
    (tmp_path / "m.json").write_text(json.dumps(json.loads(text, **RESPELLINGS[how])))
    with pytest.warns(lb.DataWarning, match="respelled"):
        loaded = lb.load(tmp_path / "m.json")
    assert loaded.summary() == lb.load(GOLDEN / "1" / "ols.json").summary()


@pytest.mark.parametrize("version", [1, 2, 3, 4])
@quick_and_long("repeats", (60,), (1200,))
def test_fuzzed_files_load_or_raise_input_error(version, repeats, tmp_path):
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
    texts = [
        path.read_text()
        if version == 1
        else json.dumps(json.loads(gzip.decompress(path.read_bytes()))["file"])
        for path in sorted(GOLDEN.glob(f"{version}/*.json*"))
    ]
    for _ in range(repeats):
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
        document["checksum"] = migrations.checksum_in(version, document.get("model"))
        (tmp_path / "m.json").write_text(json.dumps(document))
        try:
            model = lb.load(tmp_path / "m.json")
        except lb.InputError:
            refused += 1
            continue
        # What loads must work, or say why not.
        with suppress(lb.InputError), warnings.catch_warnings(action="ignore"):
            assert model.predict(DATA.head(3)).height >= 3
            assert model.stats and len(model.coefficients())
    assert refused > 2 * repeats / 3


def test_an_interrupted_write_leaves_the_old_file(tmp_path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    (tmp_path / "m.json").write_text("old")
    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        fitted("ols").save(tmp_path / "m.json")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_clustered_model_of_format_3_is_validated_by_whole_clusters(tmp_path):
    golden = json.loads(gzip.decompress((GOLDEN / "3" / "strata.json.gz").read_bytes()))
    (tmp_path / "m.json").write_text(json.dumps(golden["file"]))
    model, cluster = lb.load(tmp_path / "m.json"), golden["file"]["model"]["options"]["cluster"]
    expected = model.validate(DATA, folds=3, by=cluster)
    assert model.validate(DATA, folds=3) == expected | {"by": None}


@pytest.mark.parametrize("size", [10_000, 10_001, 100_001])
def test_long_arrays_come_back_exactly_and_damage_is_found(size):
    rng = np.random.default_rng(0)
    floats = np.append(rng.normal(size=size - 2), [-0.0, 1e-310]).reshape(-1, 1)
    for kind, array in (Floats, floats), (Integers, rng.integers(-5, 2**40, size)):
        record = kind.of(array)
        assert record.value().tobytes() == array.tobytes()
        if record.packed is not None:
            for damaged in record.packed[:-999], record.packed[::-1]:
                with pytest.raises(ValueError, match=r"damaged|reshape"):
                    kind(record.shape, packed=damaged).value()
    assert (Floats.of(floats).packed is not None) == (size > 100_000)
