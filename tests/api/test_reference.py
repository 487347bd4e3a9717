"""The signatures in docs/api.md are those of the code."""

import inspect
import re

import pytest

import linbayes as lb
from linbayes.io.options import READING_OPTIONS
from tests.support import ROOT

PAGE = (ROOT / "docs" / "api.md").read_text("utf-8")
METHODS = PAGE[PAGE.index("| `Model` has") : PAGE.index("## Forecasts")]
FORECASTS = PAGE[PAGE.index("## Forecasts") : PAGE.index("## Estimators")]
PLOTS = PAGE[PAGE.index("## Plots") :]
SAID_ONCE_FOR_ALL = {"self", "ax", "reading", *READING_OPTIONS}
CALLS = [
    pytest.param(method, METHODS, id=f"Model.{name}")
    for name, method in inspect.getmembers(lb.Model, inspect.isfunction)
    if not name.startswith("_")
] + [pytest.param(getattr(lb.plot, name), PLOTS, id=f"plot.{name}") for name in lb.plot.__all__]
CALLS += [
    pytest.param(call, FORECASTS, id=call.__qualname__)
    for name, call in [*vars(lb.Forecaster).items(), *inspect.getmembers(lb, inspect.isfunction)]
    if name in ("forecast", "backtest") or (name[0] != "_" and hasattr(lb.Forecaster, name))
]
CALLS += [
    pytest.param(call, PAGE, id=call.__name__)
    for call in (lb.fit, lb.search, lb.compare, lb.load, lb.Forecaster)
]


def names_in(listing):
    """Return the arguments in a part of a signature, without their defaults or ``**options``."""
    return re.findall(r"\w+", re.sub(r"=[^,]*|\*\*\w+", "", listing))


@pytest.mark.parametrize(("call", "section"), CALLS)
def test_the_page_gives_every_argument(call, section):
    parameters = inspect.signature(call).parameters.values()
    parameters = [p for p in parameters if p.name not in SAID_ONCE_FOR_ALL]
    positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    keywords = {p.name for p in parameters if p.kind is p.KEYWORD_ONLY}

    # `predict` is listed twice, for regression and for classes.
    listings = re.findall(rf"`{call.__name__}\((.*?)\)`", section)
    assert listings
    listed_keywords = set()
    for listing in listings:
        before_star, _, after_star = listing.partition("*")
        assert names_in(before_star) == positional
        listed_keywords.update(names_in(after_star))
    assert listed_keywords == keywords
