"""Two Gaussian classes meet on an ellipse, a hyperbola or a parabola."""

import matplotlib.pyplot as plt
import numpy as np

import linbayes as lb

variances = [([1, 1], [4, 9]), ([1, 4], [4, 1]), ([1, 1], [1, 4])]

figure, axes = plt.subplots(1, 3, figsize=(13, 4.6), layout="constrained")
for ax, pair in zip(axes, variances, strict=True):
    model = lb.GaussianClassifier.from_params([[0, 0], [2, 0]], [np.diag(v) for v in pair])
    boundary = model.boundary(0, 1)
    print(f"{boundary.kind}: {boundary.equation}  (Bayes error {model.bayes_error():.4f})")
    lb.plot.regions(model, model.sample(200, seed=0), ax=ax).set_title(boundary.kind, loc="left")
plt.show()
