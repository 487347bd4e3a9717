"""A forked child works, or is refused at once with the remedy. It never hangs."""

import os
import subprocess
import sys

import pytest

import linbayes as lb
from tests.support import table

SCRIPT = """
import os, signal, sys
import numpy as np, polars as pl, linbayes as lb

model, rows = lb.load("model.json"), {"a": [0.5, 1.0], "h": ["h1", "h2"], "c": ["no", "yes"]}
QUESTIONS = {
    "coefficients": lambda: (model.coefficients(), model.groups(), model.scales()),
    "summary": lambda: (str(model.summary()), model.stats, model.sample(3), model.covariance()),
    "predict": lambda: model.predict(rows),
    "loss": lambda: model.threshold(loss="loss.csv"),
    "best": lambda: model.best({"a": [0, 1], "h": ["h1", "h2"]}),
    "fit": lambda: lb.fit("a ~ 1", {"a": np.arange(50_000.0)}),
}

def in_children(stage):
    for name, ask in QUESTIONS.items():
        if not (child := os.fork()):
            signal.alarm(30)
            try:
                ask()
            except lb.InputError as error:
                os._exit(2 if "spawn" in str(error) and "forked" in str(error) else 3)
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        print(stage, name, {0: "works", 2: "refused"}.get(status, status), flush=True)

QUESTIONS["coefficients"](), QUESTIONS["summary"]()
in_children("loaded")
exec(sys.argv[1])
in_children("used")
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "use",
    [
        "model.predict(rows)",
        # Only Linux shows the threads that a program's own use of polars has started.
        *["pl.DataFrame(rows).sort('a')"] * (sys.platform == "linux"),
    ],
)
def test_a_preloaded_model_works_until_polars_has_run_in_the_parent(use, tmp_path):
    lb.fit("c ~ a + (1 | h)", table()).save(tmp_path / "model.json")
    (tmp_path / "loss.csv").write_text("truth,no,yes\nno,0,1\nyes,3,0\n")
    environment = os.environ | {"OMP_NUM_THREADS": "2", "OPENBLAS_NUM_THREADS": "2"}
    environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    command = [sys.executable, "-c", SCRIPT, use]
    shown = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=environment)
    needs_polars = ["predict", "loss", "best", "fit"]
    assert shown.stdout.splitlines() == [
        *(f"loaded {name} works" for name in ["coefficients", "summary", *needs_polars]),
        "used coefficients works",
        "used summary works",
        *(f"used {name} refused" for name in needs_polars),
    ], shown.stderr
