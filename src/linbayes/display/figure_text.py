"""A user's names and values, made fit to stand in a figure."""

from __future__ import annotations

from linbayes.errors import visible


def label(text: object, most: int = 36) -> str:
    """Return the text in at most `most` characters, escaped so that it is drawn as it is.

    Matplotlib reads $...$ as mathematics, and hides a legend's entry that starts with "_".
    """
    shown = visible(str(text))
    if len(shown) > most:
        shown = f"{shown[: most // 2]}…{shown[1 - most // 2 :]}"
    if shown.startswith("_"):
        shown = f" {shown}"
    return shown.replace("$", r"\$")


def percent(level: float) -> str:
    """Return an interval's level as in "95%"."""
    return f"{100 * level:g}%"
