"""A model file holds what docs/model-file.md says that it reveals, and no more."""

import json

import numpy as np
import polars as pl
import pytest

import linbayes as lb
from linbayes.model.fitted import state_of
from tests.model.curves.assays import CURVES, curve_call, with_readings
from tests.support import CENSORED, COMPETING, MODELS, SEVERAL, close, formula_for, wide_table

pytestmark = pytest.mark.filterwarnings("ignore::linbayes.errors.DataWarning")

N = 211  # more than any list that a file holds for another reason, and a prime
DATA = with_readings(wide_table(N)).with_columns(
    t=pl.int_range(N),
    holed=pl.when(pl.int_range(N) % 9 > 0).then("b"),
    secret_column=pl.format("secret{}", pl.int_range(N)),
    clinic=pl.format("secret{}", pl.int_range(N) % 30),
)
KINDS = {name: (formula_for(name), name, {}) for name in MODELS + CENSORED}
KINDS |= {
    f"{name}*": (f"{y} ~ a + b + g{more}", model, options)
    for name, (y, more, model, options) in (SEVERAL | COMPETING).items()
}
KINDS |= {name: curve_call(name, "a + g") for name in CURVES}
KINDS |= {
    "groups": ("y ~ s(a) + (1 | h)", "bayes-linear", {}),
    "clusters": ("y ~ a + b", "ols", {"cluster": "clinic"}),
    "imputed": ("y ~ a + holed", "ols", {"impute": True}),
    "left out": ("y ~ a + b", "bayes-linear", {"loo": True}),
}


def saved(model, folder):
    model.save(folder / "model.json")
    return json.loads((folder / "model.json").read_text())["model"]


def leaves(content, path=""):
    if isinstance(content, dict | list):
        for key, part in content.items() if isinstance(content, dict) else enumerate(content):
            yield from leaves(part, f"{path}.{key}" if isinstance(key, str) else path)
    else:
        yield path, content


def places_of(values, content):
    """The keys under which more than a few of these values stand."""
    wanted, found = set(np.round(values, 11)), {}
    for path, leaf in leaves(content):
        if type(leaf) is float and round(leaf, 11) in wanted:
            found.setdefault(path, set()).add(leaf)
    return {path for path, each in found.items() if len(each) > 3}


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_has_no_list_by_row_and_no_label_that_the_formula_lacks(kind, tmp_path):
    formula, name, options = KINDS[kind]
    content = saved(lb.fit(formula, DATA, name, **options), tmp_path)
    assert "secret" not in json.dumps(content)
    by_row = {
        path for path, leaf in leaves(content) if path.endswith("shape") and leaf % N == 0 < leaf
    }
    assert not by_row
    times = {"cox": {".fit.outcome.baselines.times.values"}, "bayes-hazard": BREAKS}.get(
        kind, set()
    )
    if kind.removesuffix("*") in COMPETING:  # each cause has what a model of its own has
        of_one = BREAKS | {".fit.outcome.baselines.times.values"}
        times = {*BREAKS, *(f".fit.causes{path}" for path in of_one)}
    assert places_of(DATA["u"].to_numpy(), content) <= times
    for column in "a", "b", "y", "v", "s", "reading":
        places = places_of(DATA[column].to_numpy(), content)
        assert not {path for path in places if ".extents." not in path}


BREAKS = {".design.baseline_breaks", ".fit.outcome.breaks.values"}


def test_the_predictions_of_a_series_determine_its_responses(tmp_path):
    """So no file that gives those predictions can keep them secret, as the manual says."""
    rng = np.random.default_rng(0)
    y = rng.normal(size=N).cumsum() / 3 + rng.normal(size=N)
    lb.fit("y ~ ar1(t)", {"t": np.arange(N), "y": y}, "reml").save(tmp_path / "model.json")
    model = lb.load(tmp_path / "model.json")
    sd, correlation = model.scales()["estimate"][:2]
    smoothed = model.predict({"t": np.arange(N)})["mean"].to_numpy()
    path = smoothed - model.coefficients()["estimate"][0]
    covariance = sd**2 * correlation ** np.abs(np.subtract.outer(np.arange(N), np.arange(N)))
    close(smoothed + model.stats["sigma"] ** 2 * np.linalg.solve(covariance, path), y, 0, 1e-5)


def wide_fit(x, y):
    return lb.fit("y ~ .", {"y": y, **{f"x{at}": column for at, column in enumerate(x.T)}})


def test_fingerprints_show_neither_equal_responses_nor_the_order_of_the_rows(tmp_path):
    x, y = np.random.default_rng(0).normal(size=(12, 20)), np.arange(12) % 3 + 0.5
    forward, backward = (
        saved(wide_fit(x[::step], y[::step]), tmp_path)["fit"]["repeats"] for step in (1, -1)
    )
    assert forward == backward
    assert len(set(forward["fingerprints"]["responses"]["values"])) == 12


def test_a_saved_series_is_updated_as_the_model_in_memory_is(tmp_path):
    first, later = DATA[:150], pl.concat([DATA[150:], DATA[140:143]])
    model = lb.fit("y ~ a + ar1(t)", first)
    model.save(tmp_path / "model.json")
    updated = lb.load(tmp_path / "model.json").update(later)
    assert state_of(updated).fit.repeats.fingerprints.copies.sum() == N + 3
    assert updated.predict(DATA).equals(model.update(later).predict(DATA))
