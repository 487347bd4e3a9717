"""Numbers and users' text, made fit for a terminal."""

from __future__ import annotations

import math
import re
import shlex
from numbers import Integral, Real

from linbayes.errors import visible


def width(text: str) -> int:
    """In terminal cells: Chinese characters take two, and accents none."""
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def show(value: object) -> str:
    if value is None:
        return "-"
    if isinstance(value, bool) or not isinstance(value, Real):
        return visible(str(value))
    if isinstance(value, Integral):
        return f"{int(value):,}"
    number = float(value)
    if math.isnan(number):
        return "-"
    return f"{number:,.0f}" if 1e5 <= abs(number) < 1e9 else f"{number + 0.0:.5g}"


def with_flags(remedy: str) -> str:
    """A remedy's options as the command line takes them: --model negbin, for model="negbin"."""

    def flag(found: re.Match[str]) -> str:
        value = found[2] if re.fullmatch(r"[\w-]+", found[2]) else shlex.quote(found[2])
        return f"--{found[1]} {value}"

    text = re.sub(r'\b(model|noise|zeros|hurdle|errors)="(.*?)"(?=, with |$)', flag, remedy)
    return text.replace(", with --", " --") if text.startswith("--") else text
