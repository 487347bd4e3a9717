"""The sandwich over subjects, in a model of repeated visits."""

import numpy as np
import polars as pl
import pytest

import linbayes as lb
from linbayes.core.inference import visit_scores
from tests.rates import assert_covers, holds
from tests.support import close, quick_and_long, same_tables
from tests.trials import FORMULA, trial

DATA = trial(30, holes=0.1)
PRECISIONS = {"weights": "w", "weight_type": "precision"}


# From R's mmrm: the errors of before, arm and the last interaction.
@pytest.mark.parametrize(
    ("options", "empirical", "jackknife"),
    [
        ({}, [0.15369608, 0.92265657, 1.20343157], [0.18126891, 1.03351303, 1.32970554]),
        (PRECISIONS, [0.14330733, 0.92313997, 1.29966015], [0.17225426, 1.05083785, 1.45989697]),
    ],
)
def test_errors_match_the_empirical_ones_of_mmrm(options, empirical, jackknife):
    clustered = lb.fit(FORMULA, DATA, "reml", cluster="id", **options).coefficients()
    close(clustered["std_error"][[1, 2, 8]] * np.sqrt(29 / 30), empirical, 1e-4)
    robust = lb.fit(FORMULA, DATA, "reml", errors="robust", **options).coefficients()
    close(robust["std_error"][[1, 2, 8]], jackknife, 1e-4)
    assert (robust["df"] == 29).all() and (clustered["df"] == 29).all()


def test_files_tiles_and_saving_change_nothing(tmp_path, monkeypatch):
    expected = lb.fit(FORMULA, DATA, "reml", errors="robust").effects("arm", DATA, by="visit")
    for (visit,), rows in DATA.group_by("visit"):
        rows.write_parquet(tmp_path / f"{visit}.parquet")
    monkeypatch.setattr(visit_scores, "TILE_CELLS", 70)
    model = lb.fit(FORMULA, str(tmp_path / "*.parquet"), "reml", errors="robust")
    model.save(tmp_path / "m.json")
    same_tables(lb.load(tmp_path / "m.json").effects("arm", DATA, by="visit"), expected, 1e-5)


def uneven(n, seed):
    """The treated arm has a third of the subjects, and thrice the noise."""
    data = trial(n * 3 // 2, seed=seed).filter(pl.col("id") % 4 != 1)
    noise = (pl.col("y") - pl.col("mean")) * (1 + 2 * (pl.col("id") % 2))
    return data.with_columns(y=pl.col("mean") + noise)


@pytest.mark.parametrize("options", [{"errors": "robust"}, {"cluster": "id"}])
def test_with_many_subjects_the_bayesian_errors_agree(options):
    data = uneven(400, 0)
    bayesian, classical = (
        lb.fit(FORMULA, data, name, **options).coefficients()["std_error"]
        for name in ("bayes-linear", "reml")
    )
    close(bayesian, classical, 0.03)
    assert classical[2] > 1.15 * lb.fit(FORMULA, data, "reml").coefficients()["std_error"][2]


@quick_and_long("repeats, level", (40, 0.8), (400, 0.95))
def test_robust_intervals_cover_where_the_arms_differ_in_noise(repeats, level):
    held = []
    for seed in range(repeats):
        model = lb.fit(FORMULA, data := uneven(48, seed), "reml", errors="robust")
        effects = model.effects("arm", data, by="visit", level=level)
        held.append(holds(effects, [0.75, 1.5, 2.25, 3]))
    assert_covers(held, level)
