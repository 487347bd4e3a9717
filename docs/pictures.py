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


def run(page: Path) -> None:
    exec("\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)), {})


def keep_pictures(folder: Path) -> None:
    for picture in Path().glob("*.png"):
        shutil.move(picture, folder / picture.name)


with tempfile.TemporaryDirectory() as folder, chdir(folder):
    save_data(".")
    run(DOCS / "tutorial.md")
    runpy.run_path(str(DOCS.parent / "examples" / "screening.py"))["figure"].savefig(
        "screening.png"
    )
    keep_pictures(DOCS)
    for page in DOCS.glob("gallery/*.md"):
        run(page)
    keep_pictures(DOCS / "gallery")
