"""Screening simulated patients: doubtful cases are tested again."""

import matplotlib.pyplot as plt
import numpy as np

import linbayes as lb

rng = np.random.default_rng(1)


def patients(n):
    age, marker = rng.uniform(30, 80, n), rng.normal(5, 1.5, n)
    ill = rng.logistic(size=n) < -1.5 + 0.06 * (age - 55) + 1.2 * (marker - 5)
    return {"age": age, "marker": marker, "status": np.where(ill, "ill", "healthy")}


train, test = patients(250), patients(5000)
model = lb.fit("status ~ age + marker", train)
loss = lb.Loss(
    {
        "healthy": {"discharge": 0, "retest": 1, "treat": 5},
        "ill": {"discharge": 12, "retest": 2, "treat": 0},
    }
)

scores = model.evaluate(test, loss)
print(f"Least risk costs {scores['loss']:.2f} a patient.")
print(f"Acting on the most probable class costs {scores['loss_most_probable']:.2f}.")
print(model.predict(test, loss=loss)["action"].value_counts(sort=True))

figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4.4), layout="constrained")
lb.plot.curve(model, train, "marker", ax=left)
lb.plot.regions(model, train, "marker", "age", loss=loss, ax=right)
plt.show()
