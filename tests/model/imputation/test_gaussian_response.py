"""The chain that has Gibbs steps for the model of the response, and so need not refit it."""

import numpy as np
import polars as pl
import pytest

import linbayes as lb
from linbayes.model.imputation import imputer
from linbayes.model.imputation.runs import count_and_spacing
from tests.support import close


def visits(n_groups=150):
    rng, g = np.random.default_rng(0), np.repeat(np.arange(n_groups), 6)
    h, w, shift = (
        rng.integers(20, size=len(g)),
        rng.uniform(20, 200, len(g)),
        rng.normal(size=len(g)),
    )
    z = rng.normal(size=len(g))
    x = rng.normal(size=n_groups)[g] + rng.normal(size=len(g))
    y = 3 * x + 2 * x * z + 5 * shift + rng.normal(0, 3, n_groups)[g] + rng.normal(0, 2, 20)[h]
    y += rng.normal(0, 10 / np.sqrt(w))
    columns = {"x": 1000 * x, "z": z, "y": y, "g": g, "h": h, "w": w, "shift": 5 * shift}
    return pl.DataFrame(columns), rng.random(len(g)) < np.where(y > 0, 0.5, 0.1)


@pytest.mark.parametrize("intercept", ["", " - 1"])
def test_offsets_precisions_and_crossed_groups_are_followed(intercept, monkeypatch):
    """If the steps left out any of them, the holes would add its variance to the noise."""
    monkeypatch.setattr(imputer.Imputer.fitted, "__defaults__", (8,))
    monkeypatch.setattr(imputer, "by_refitting", None)
    data, lost = visits()
    formula = f"y ~ x + x:z + offset(shift) + (1 | g) + (1 | h){intercept}"
    options = {"weights": "w", "weight_type": "precision"}
    holed = data.with_columns(pl.when(pl.Series(~lost)).then("x"))
    imputed = lb.fit(formula, holed, "reml", impute=True, **options)
    complete = lb.fit(formula, data, "reml", **options)
    ours, exact = imputed.coefficients(), complete.coefficients()
    assert ((ours["estimate"] - exact["estimate"]).abs() < 2 * ours["std_error"]).all()
    close(imputed.stats["sigma"], complete.stats["sigma"], 0.08)


@pytest.mark.parametrize(
    ("share", "correlation", "expected"),
    [(0.0, 0.0, (20, 1)), (0.1, 0.1, (20, 1)), (0.32, 0.5, (26, 3)), (0.7, 0.9, (40, 8))],
)
def test_more_is_missing_so_more_imputations_lie_farther_apart(share, correlation, expected):
    rng, means = np.random.default_rng(0), np.zeros(20_000)
    for step, innovation in enumerate(rng.normal(size=len(means))):
        means[step] = correlation * means[step - 1] + innovation
    means *= np.sqrt(share) / means.std()
    assert count_and_spacing(means[:, None], np.full((len(means), 1), 1 - share), 40) == expected
