"""All that a fitted model consists of. This is what a model file holds."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from linbayes.core.columns import Kind
from linbayes.core.labels import as_number
from linbayes.core.logistic.check import PosteriorCheck
from linbayes.core.methods import Fit, Method
from linbayes.core.notices import Notice
from linbayes.core.scatter import Reach
from linbayes.formula.design import Design
from linbayes.formula.evaluate import is_boolean


@dataclass(frozen=True)
class State:
    name: str
    design: Design
    weights: str | None
    method: Method
    fit: Fit
    n_dropped: int
    notices: tuple[Notice, ...]
    check: PosteriorCheck | None
    missing: dict[str, int] = field(default_factory=dict)  # dropped rows, by the empty column
    reach: dict[str, Reach] = field(default_factory=dict)  # of the numeric predictors, if known

    @property
    def precisions(self) -> bool:
        return self.weights is not None and getattr(self.method, "weight_type", "") == "precision"

    @cached_property
    def classes(self) -> list[Any]:
        """The class labels, in the type that the response had."""
        design, labels = self.design, list(self.design.classes)
        response = design.formula.responses[0]
        if is_boolean(response, design.kinds):
            return [label == "True" for label in labels]
        numbers = [as_number(label) for label in labels]
        if "text" in map(design.kinds.get, response.columns()) or None in numbers:
            return labels
        if all(label.removeprefix("-").isdecimal() and len(label) < 19 for label in labels):
            whole = [int(label) for label in labels]
            return whole if list(map(str, whole)) == labels else labels
        return numbers

    def labelled_kinds(self, weights: str | None) -> dict[str, Kind]:
        """What fitting or scoring reads: the predictors, the responses and these weights."""
        responses = {name for node in self.design.formula.responses for name in node.columns()}
        needed = {*responses, *self.design.predictors, weights}
        return {name: kind for name, kind in self.design.kinds.items() if name in needed}
