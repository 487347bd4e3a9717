"""Simulated assays: two drugs on four plates, with a response of each kind."""

import numpy as np
import polars as pl

BY_DRUG = {"ed50": "~ drug"}
BY_PLATE = {"ed50": "~ drug + (1 | plate)"}
NEW = pl.DataFrame({"dose": [20.0, 20.0], "drug": ["a", "b"], "plate": ["p1", "other"], "u": 0.0})


def plates():
    """Drug a has an ED50 of 12, and drug b one of 48."""
    rng = np.random.default_rng(0)
    dose, plate = np.tile(np.append(0, 3.0 ** np.arange(7)), 8), np.repeat(np.arange(4), 16)
    drug = np.repeat(np.tile(["a", "b"], 4), 8)
    ed50 = np.where(drug == "a", 12, 48) * np.exp([-0.3, 0.3, 0.1, -0.1])[plate]
    share = dose**1.2 / (dose**1.2 + ed50**1.2)
    mean, chance = 10 + 90 * share, 0.1 + 0.8 * share
    y, dead = mean + rng.normal(0, 4, 64), rng.binomial(40, chance)
    columns = {
        "dose": dose,
        "drug": drug,
        "plate": [f"p{number}" for number in plate],
        "y": y,
        "count": rng.poisson(mean),
        "amount": mean * rng.gamma(50, 1 / 50, 64),
        "dead": dead,
        "alive": 40 - dead,
        "share": rng.beta(60 * chance, 60 * (1 - chance)),
        "lo": np.where(y < 15, np.nan, y),
        "hi": np.maximum(y, 15),
        "w": rng.integers(1, 4, 64),
        "u": rng.normal(size=64),
    }
    return pl.DataFrame(columns).fill_nan(None)


DATA = plates()


# For the tests of the rules: the formula, the parameters' formulas, the model, and any start.
# The 10 keeps `half` near 0, since a p-value of 1e-200 magnifies rounding in its df 350 times.
_WRITTEN = "reading ~ base + rise * dose / (dose + 10 * exp(half))"
_START = {"base": 0, "rise": 1, "half": 0}
CURVES = {
    "named": ("reading ~ hill(dose)", {"top": "~ {}"}, "ols", {}),
    "bayes-named": ("reading ~ hill(dose)", {"top": "~ {}"}, "bayes-linear", {}),
    "written": (_WRITTEN, {"rise": "~ {}", "base": "~ (1 | h)"}, "reml", {"start": _START}),
    "bayes-written": (
        _WRITTEN,
        {"rise": "~ {}", "base": "~ (1 | h)"},
        "bayes-linear",
        {"start": _START},
    ),
}


def curve_call(name, terms):
    """Return the formula, the model and the options of a curve whose height has these terms."""
    formula, parameters, model, options = CURVES[name]
    formulas = {key: text.format(terms) for key, text in parameters.items()}
    return formula, model, options | {"parameters": formulas}


def with_readings(data, seed=0):
    """Add doses to the usual table, and a reading that rises along them by 30 and its signal."""
    rng = np.random.default_rng([seed, 4])
    dose = rng.choice(np.append(0, 3.0 ** np.arange(7)), len(data))
    signal = 3 * (pl.col("a") - 0.7 * pl.col("b") + 0.5 * (pl.col("g") == "north"))
    of_group = pl.col("h").str.slice(1).cast(int).sin()
    rise = (30 + signal) * pl.Series(dose / (dose + 12))
    return data.with_columns(dose=dose, reading=rise + of_group + rng.normal(size=len(data)))
