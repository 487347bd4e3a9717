"""A polynomial of high degree overfits. A penalty cures that, and the evidence avoids it."""

import matplotlib.pyplot as plt
import numpy as np

import linbayes as lb

rng = np.random.default_rng(7)


def noisy_sine(n):
    x = np.linspace(0, 1, n)
    return {"x": x, "y": np.sin(2 * np.pi * x) + rng.normal(0, 0.2, n)}


train, test = noisy_sine(15), noisy_sine(1000)
degrees = lb.compare([f"y ~ poly(x, {degree})" for degree in range(10)], train)
models = {
    "Degree 12, least squares": lb.fit("y ~ poly(x, 12)", train, "ols"),
    "Degree 12, ridge by leave-one-out": lb.fit("y ~ poly(x, 12)", train, "ridge", alpha="loo"),
    "The degree with most evidence": lb.fit(
        degrees["formula"][degrees["log_evidence"].arg_max()], train
    ),
}

figure, axes = plt.subplots(2, 2, figsize=(11, 8), layout="constrained")
for ax, (title, model) in zip(axes.flat, models.items(), strict=False):
    errors = [model.evaluate(data)["rmse"] for data in (train, test)]
    print(f"{title}: RMSE {errors[0]:.2f} on its own rows, {errors[1]:.2f} on new ones")
    lb.plot.curve(model, train, ax=ax).set_ylim(-2.2, 2.2)
    ax.set_title(title, loc="left")
lb.plot.comparison(degrees, ax=axes[1, 1])
plt.show()
