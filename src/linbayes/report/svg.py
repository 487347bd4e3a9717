"""A plot as SVG whose text stays text, so that the reader's browser supplies the glyphs."""

from __future__ import annotations

import base64
import io
import threading
import warnings
from collections.abc import Callable

import matplotlib
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure

_NO_METADATA = dict.fromkeys(["Date", "Creator", "Format", "Type"])
_drawing = threading.Lock()  # matplotlib's settings are shared between threads


def as_svg(draw: Callable[..., object], width: float, height: float) -> str:
    """Return the picture that `draw` makes on the axes that it is given. The size is in inches."""
    output = io.StringIO()
    # The salt fixes the names of shapes, so that the same rows give the same page.
    settings = matplotlib.rc_context(
        {"svg.fonttype": "none", "svg.hashsalt": "linbayes", "text.usetex": False}
    )
    with _drawing, settings, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure((width, height), layout="constrained")
        canvas = FigureCanvasSVG(figure)
        draw(ax=figure.add_subplot())
        # `savefig` would draw it all twice, the first time only for the layout.
        canvas.print_svg(output, metadata=_NO_METADATA)  # type: ignore[no-untyped-call]
    return output.getvalue()


def as_image(draw: Callable[..., object], width: float, height: float) -> str:
    """Return that picture as the source of an image within a page."""
    image = as_svg(draw, width, height).encode()
    return "data:image/svg+xml;base64," + base64.b64encode(image).decode()
