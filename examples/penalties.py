"""The lasso's contour has corners, where a slope is exactly zero. That of ridge has none."""

import matplotlib.pyplot as plt
import numpy as np

import linbayes as lb

rng = np.random.default_rng(1)
a, noise, other = rng.normal(size=(3, 60))
b = 0.4 * a + other
data = {"a": a, "b": b, "y": 2 * a + 0.3 * b + noise}

figure, axes = plt.subplots(1, 3, figsize=(13, 4.8), layout="constrained")
lb.plot.errors(lb.fit("y ~ a", data, "ols"), data, ax=axes[0])
for ax, (kind, alpha) in zip(axes[1:], [("ridge", 50), ("lasso", 1.0)], strict=True):
    model = lb.fit("y ~ a + b", data, kind, alpha=alpha)
    print(f"{kind}: slopes", *(f"{slope:.2f}" for slope in model.coefficients()["estimate"][1:]))
    lb.plot.penalty(model, ax=ax).set_title(kind, loc="left")
plt.show()
