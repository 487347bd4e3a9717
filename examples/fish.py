"""Salmon or sea bass, by length. Bass in a tin of salmon costs more than the reverse."""

import matplotlib.pyplot as plt

import linbayes as lb

fish = lb.GaussianClassifier.from_params(
    [50, 62], [36, 49], priors=[0.6, 0.4], classes=["salmon", "sea bass"]
)
loss = lb.Loss({"salmon": {"salmon": 0, "sea bass": 1}, "sea bass": {"salmon": 5, "sea bass": 0}})

fewest_errors = fish.boundary("salmon", "sea bass").roots[-1]
least_risk = fish.boundary("salmon", "sea bass", loss).roots[-1]
print(
    f"Fewest errors: bass above {fewest_errors:.1f} cm, wrong {fish.bayes_error():.1%} of the time"
)
print(f"Least risk:    bass above {least_risk:.1f} cm, at {fish.bayes_risk(loss):.3f} a fish")

lb.plot.densities(fish, loss=loss).set_xlabel("Length (cm)")
plt.show()
