"""Redraws the manual's pictures from the code that it shows: `make pictures`."""

import re
import runpy
import shutil
import tempfile
from contextlib import chdir
from pathlib import Path

import matplotlib.pyplot as plt

from linbayes.cli.demo import save_data

DOCS = Path(__file__).resolve().parent
plt.switch_backend("agg")

with tempfile.TemporaryDirectory() as folder, chdir(folder):
    save_data(".")
    tutorial = (DOCS / "tutorial.md").read_text("utf-8")
    exec("\n".join(re.findall(r"^```python\n(.*?)^```", tutorial, re.M | re.S)), {})
    runpy.run_path(str(DOCS.parent / "examples" / "screening.py"))["figure"].savefig(
        "screening.png"
    )
    for picture in Path().glob("*.png"):
        shutil.copy(picture, DOCS)
