"""Simulated claims for each year insured. They vary more than Poisson allows, and bend with age."""

import matplotlib.pyplot as plt
import numpy as np

import linbayes as lb

rng = np.random.default_rng(0)
age, years = rng.uniform(18, 80, 1500), rng.uniform(1, 5, 1500)
rate = 0.3 + 1.2 * np.exp(-(age - 18) / 7) + 0.4 * np.exp((age - 80) / 8)
policies = {
    "age": age,
    "years": years,
    "claims": rng.poisson(years * rate * rng.gamma(2, 0.5, 1500)),
}

formula = "claims ~ s(age) + offset(log(years))"
print(lb.fit(formula, policies, "bayes-poisson").diagnose(policies).filter(passed=False)["remedy"])
model = lb.fit(formula, policies, "bayes-negbin")
print(model.effects("age", policies, at=[50, 20], ratio=True))
new = {"age": [20, 50], "years": [3, 3]}
print(model.predict(new, cuts=[0, 3], labels=["none", "some", "many"], keep=["age"]))

lb.plot.smooth(model, "age")
plt.show()
