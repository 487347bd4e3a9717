"""The machine, and the version of each peer that is installed."""

import os
import platform
import shutil
import subprocess
from importlib.metadata import distributions

PYTHON_PACKAGES = [
    "numpy",
    "polars",
    "scikit-learn",
    "glum",
    "gpboost",
    "lightgbm",
    "pyfixest",
    "dask-ml",
    "numpyro",
    "statsforecast",
]
R_PACKAGES = ["base", "lme4", "mgcv", "glmmTMB", "survival", "ordinal", "mice", "mmrm", "nlme"]
R_SCRIPT = """
found <- installed.packages()[, "Version"]
for (name in intersect(commandArgs(TRUE), names(found))) writeLines(paste(name, found[name]))
"""


def show() -> None:
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}")
    installed = {each.name.lower().replace("_", "-"): each.version for each in distributions()}
    print(", ".join(f"{name} {installed[name]}" for name in PYTHON_PACKAGES if name in installed))
    if shutil.which("Rscript"):
        command = ["Rscript", "-e", R_SCRIPT, *R_PACKAGES]
        lines = subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
        print("R:", ", ".join(lines))
