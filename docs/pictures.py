"""Redraws the manual's pictures from the code that it shows: `make pictures`.

Name some pages to redraw only theirs: `python docs/pictures.py docs/lesson.md`.
"""

import re
import runpy
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import matplotlib.pyplot as plt
from PIL import Image

from linbayes.cli.demo import save_data

DOCS = Path(__file__).resolve().parent


def run(page: Path) -> None:
    exec("\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)), {})


def keep_pictures(folder: Path) -> None:
    """Move the pictures that were drawn to a folder, with a palette that makes them small."""
    for picture in Path().glob("*.png"):
        with Image.open(picture) as image:
            image.convert("RGB").quantize(256).save(folder / picture.name, optimize=True)
        picture.unlink()
    plt.close("all")


def main(named: list[Path]) -> None:
    pages = named or [DOCS / "tutorial.md", DOCS / "lesson.md", *DOCS.glob("gallery/*.md")]
    plt.switch_backend("agg")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        save_data(".")
        for page in pages:
            run(page)
            keep_pictures(page.parent)
        if not named:
            example = runpy.run_path(str(DOCS.parent / "examples" / "screening.py"))
            example["figure"].savefig("screening.png")
            keep_pictures(DOCS)


if __name__ == "__main__":
    main([Path(name).resolve() for name in sys.argv[1:]])
