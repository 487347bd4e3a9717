"""How much bamboo a giant panda eats in a night, in the two halves of the year."""

from importlib.resources import files

import matplotlib.pyplot as plt
import polars as pl

import linbayes as lb

data = pl.read_csv((files("linbayes") / "data" / "bamboo.csv").read_bytes())
formula = "intake ~ sex + age + weight + month"

figure, axes = plt.subplots(1, 2, figsize=(10, 4.4), sharey=True, layout="constrained")
for ax, (first, last) in zip(axes, [(1, 6), (7, 12)], strict=True):
    season = data.filter(pl.col("month").is_between(first, last))
    print(f"Months {first} to {last}\n{lb.fit(formula, season, 'ols').summary()}\n")
    lb.plot.curve(lb.fit(formula, season), season, "month", ax=ax).set_title(
        f"Months {first} to {last}", loc="left"
    )

# One formula can hold both seasons, and the evidence says how much of that is needed.
formulas = [
    formula,
    f"{formula} + I(month > 6)",
    "intake ~ (sex + age + weight + month) * I(month > 6)",
]
print(lb.compare(formulas, data).select("n_terms", "log_evidence", "probability", "loo_rmse"))
plt.show()
