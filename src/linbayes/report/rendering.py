"""A page is filled in from a template of this package, which escapes all that it is given."""

from __future__ import annotations

import os

from jinja2 import Environment, PackageLoader

from linbayes import __version__
from linbayes.errors import visible
from linbayes.io.write import replacing


def write_page(template: str, output: str | os.PathLike[str], **values: object) -> None:
    loader = PackageLoader("linbayes.report", "")
    environment = Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["visible"] = visible
    page = environment.get_template(template).render(version=__version__, **values)
    with replacing(output) as file:
        file.write(page.encode())
