"""Simulated parts vary more at speed. How fast can the machine run before they leave tolerance?"""

import matplotlib.pyplot as plt
import numpy as np

import linbayes as lb

rng = np.random.default_rng(0)
speed = rng.uniform(100, 300, 400)
parts = {"speed": speed, "width": rng.normal(9.95 + speed / 4000, 0.02 * np.exp(speed / 150))}

model = lb.fit("width ~ speed", parts, noise="~ speed")
loss = {
    "narrow": {"ship": 20, "measure": 1},
    "good": {"ship": 0, "measure": 1},
    "wide": {"ship": 20, "measure": 1},
}
decided = model.predict(
    {"speed": [120, 200, 280]}, cuts=[9.8, 10.2], labels=list(loss), loss=loss, keep=["speed"]
)
print(decided.select("speed", "p_good", "action", "risk"))

lb.plot.curve(model, parts, "speed")
plt.show()
