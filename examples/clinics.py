"""A simulated trial in twelve clinics: the gain from treatment in those, and in a new one."""

import matplotlib.pyplot as plt
import numpy as np
import polars as pl

import linbayes as lb

rng = np.random.default_rng(0)
clinic, treated, age = rng.integers(12, size=600), rng.random(600) < 0.5, rng.normal(60, 10, 600)
log_odds = rng.normal(0, 0.8, 12)[clinic] + 0.9 * treated - 0.04 * (age - 60)
recovered = rng.logistic(size=600) < log_odds
trial = pl.DataFrame({"clinic": clinic, "treated": treated, "age": age, "recovered": recovered})

model = lb.fit("recovered ~ treated + age + (1 | clinic)", trial)
print(model.summary())
print(model.effects("treated", trial))
print(model.effects("treated", trial.drop("clinic")))

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4.4), layout="constrained")
lb.plot.groups(model, ax=left)
lb.plot.effects(model.means("treated", trial), ax=right)
plt.show()
