"""The same data in polynomial, Gaussian and sigmoid bases."""

import matplotlib.pyplot as plt
import numpy as np

import linbayes as lb

rng = np.random.default_rng(0)
x = rng.uniform(-1, 1, 50)
data = {"x": x, "y": np.tanh(6 * x) + 0.5 * np.cos(4 * x) + rng.normal(0, 0.2, 50)}
formulas = ["y ~ poly(x, 7)", "y ~ gauss(x, 7)", "y ~ sigmoid(x, 7, width=0.1)"]

figure, axes = plt.subplots(2, 3, figsize=(13, 7), layout="constrained")
for (top, bottom), formula in zip(axes.T, formulas, strict=True):
    model = lb.fit(formula, data)
    lb.plot.basis(model, ax=top).set_title(formula, loc="left")
    lb.plot.curve(model, data, ax=bottom)

print(lb.compare(formulas, data).select("formula", "log_evidence", "probability", "loo_rmse"))
plt.show()
