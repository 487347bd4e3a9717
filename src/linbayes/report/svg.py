"""A plot as SVG whose text stays text, so that the reader's browser supplies the glyphs.

Matplotlib offers that only through its global settings, which other threads share.
"""

from __future__ import annotations

import io
import re
import threading
from collections.abc import Callable
from typing import Any

from matplotlib import font_manager
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.backends.backend_svg import RendererSVG
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

_POINTS = 72
_ANCHORS = {"left": ("start", 0.0), "center": ("middle", 0.5), "right": ("end", 1.0)}
_drawing = threading.Lock()  # matplotlib's parser of mathematics is shared too


class _Renderer(RendererSVG):
    def get_text_width_height_descent(self, s: str, prop: Any, ismath: Any) -> Any:
        """A glyph that this system lacks is taken to be as wide as any."""
        if ismath is not True and not s.isascii():
            font = font_manager.get_font(font_manager.findfont(prop))
            s = "".join(c if font.get_char_index(ord(c)) else "W" for c in s)
        return super().get_text_width_height_descent(s, prop, ismath is True)

    def draw_tex(
        self, gc: Any, x: float, y: float, s: str, prop: Any, angle: float, **more: Any
    ) -> None:
        self.draw_text(gc, x, y, s, prop, angle, False, more.get("mtext"))

    def draw_text(
        self,
        gc: Any,
        x: float,
        y: float,
        s: str,
        prop: Any,
        angle: float,
        ismath: Any = False,
        mtext: Any = None,
    ) -> None:
        if ismath:
            super().draw_text(gc, x, y, s, prop, angle, ismath, mtext)
            return
        # The browser's font may be narrower, so the text is held by the side that it is aligned by.
        anchor, share = _ANCHORS[mtext.get_horizontalalignment() if mtext else "left"]
        attributes = {
            "transform": f"translate({x:.2f} {y:.2f}) rotate({-angle:g})",
            "x": f"{share * self.get_text_width_height_descent(s, prop, False)[0]:.2f}",
            "text-anchor": anchor,
            "font-family": "DejaVu Sans, Verdana, sans-serif",
            "font-size": f"{prop.get_size_in_points():.3g}",
            "fill": to_hex(gc.get_rgb()),
        }
        self.writer.element("text", s, attrib=attributes)


def _renderer(figure: Figure, output: io.StringIO) -> _Renderer:
    metadata = {"Date": None, "Creator": None, "Format": None, "Type": None}
    return _Renderer(figure.bbox.width, figure.bbox.height, output, metadata=metadata)


class _Canvas(FigureCanvasBase):
    def get_renderer(self) -> _Renderer:
        """For measuring."""
        return _renderer(self.figure, io.StringIO())


def as_svg(draw: Callable[..., Any], width: float, height: float) -> str:
    """`draw` takes the axes. The size is in inches."""
    with _drawing:
        figure, output = Figure((width, height), _POINTS, layout="constrained"), io.StringIO()
        _Canvas(figure)
        draw(ax=figure.add_subplot())
        figure.draw(renderer := _renderer(figure, output))
        renderer.finalize()
    # Its names for shapes are random, and the same rows should give the same page.
    names: dict[str, str] = {}
    return re.sub(
        r'(?<=[#"])(?:[pmh]|C\d+_\d+_|image)[0-9a-f]{10}(?=[")])',
        lambda found: names.setdefault(found[0], f"s{len(names)}"),
        output.getvalue(),
    )
