"""Made-up rows in which some predictors vary, and the others are held at typical values."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from linbayes.common.columns import Chunk, Kind
from linbayes.core.inference.averages import WeightedRows
from linbayes.core.summaries.blocks import Block
from linbayes.display.figure_text import label
from linbayes.formula.calendar_variables import calendar_variables
from linbayes.formula.design import Design
from linbayes.formula.expressions import Node
from linbayes.formula.responses import trials
from linbayes.model.questions.population import as_part
from linbayes.model.views.sample import Sample, Values, as_chunk

_MOST_NAMED = 6  # held predictors, in the note above a plot


@dataclass(frozen=True)
class TypicalRows:
    """The rows on which a picture evaluates a model. The sample says what is typical.

    Each method takes `varied`, the columns that are not held.
    """

    design: Design
    sample: Sample

    def typical_value(self, name: str) -> Values:
        """Return a number's median or a category's commonest level, as an array of one."""
        distinct, codes = np.unique(self.sample[name], return_inverse=True)
        is_category = distinct.dtype == object
        weights = np.bincount(codes, self.sample.get(trials.COUNT))
        if len(distinct) > 1:
            is_present = distinct != "" if is_category else ~np.isnan(distinct)
            weights = np.where(is_present, weights, 0)
        if is_category:
            return distinct[[weights.argmax()]]
        return distinct[[np.searchsorted(weights.cumsum(), weights.sum() / 2, side="right")]]

    def chunk(self, varied: Sample) -> Chunk:
        """Return the varied columns, with every other predictor at its typical value."""
        n_rows = len(next(iter(varied.values())))
        others = self.design.predictors.keys() & self.sample.keys() - varied.keys()
        typical = {name: np.repeat(self.typical_value(name), n_rows) for name in others}
        chunk = as_chunk({**typical, **varied})
        for name, part in calendar_variables(self.design).items():
            if name in varied:
                chunk = part.set_to(chunk.columns[name], chunk)
        return chunk

    def in_typical_group(self, varied: Sample) -> Block:
        """Encode the typical rows, with the effects of the groups that they name."""
        return self.design.encode(self.chunk(varied))

    def in_population(self, varied: Sample) -> WeightedRows:
        """Encode the typical rows to stand for all groups, unless the group is what varies."""
        rows = self.in_typical_group(varied)
        averaged = [np.full(len(rows), flag) for flag in self.averaged_groupings(varied)]
        return as_part(rows, np.ones(len(rows)), averaged)

    def in_average_group(self, varied: Sample) -> Block:
        """Encode the typical rows with no group effects, unless the group is what varies."""
        return self.in_population(varied).rows

    def averaged_groupings(self, varied: Collection[str]) -> list[bool]:
        """Say for each grouping whether these columns leave its level open."""
        return [
            bool(_held(group.levels.node, {*varied, *(() if group.is_scatter else self._timed)}))
            for group in self.design.groups
        ]

    @property
    def _timed(self) -> set[str]:
        """The columns of trends and seasons, which are held at a typical value like any other."""
        nodes = (group.levels.node for group in self.design.groups if not group.is_scatter)
        return {name for node in nodes for name in node.columns()} & self.sample.keys()

    def held_values(self, varied: Collection[str], fixed: Sample | None = None) -> str:
        """List the other predictors, as in "age = 54, sex = f". They are typical unless `fixed`."""
        fixed = fixed or {}
        skipped = self.design.dispensable - self._timed - fixed.keys() | set(varied)
        held = {name for node in self.design.factors for name in _held(node, varied)}
        names = [name for name in self.design.predictors if name in held - skipped]
        texts = []
        for name in names[:_MOST_NAMED]:
            values = fixed[name] if name in fixed else self.typical_value(name)
            value = _as_text(values[0], self.design.kinds[name])
            texts.append(f"{label(name, 14)}\xa0=\xa0{label(value, 14)}")
        if len(names) > _MOST_NAMED:
            texts.append(f"and {len(names) - _MOST_NAMED} more at their median or commonest")
        return ", ".join(texts)

    def note(
        self, varied: Collection[str], fixed: Sample | None = None, *, population: bool = False
    ) -> str:
        """Return the line above a plot that says what is held. It is empty if nothing is."""
        values = self.held_values(varied, fixed)
        if any(self.averaged_groupings({*varied, *(fixed or ())})):
            groups = "All groups" if population else "An average group"
            return f"{groups}, at {values}" if values else groups
        return f"At {values}" if values else ""


def _held(node: Node, varied: Collection[str]) -> set[str]:
    """Return a factor's columns that are not varied, nor only in calendar terms that are."""
    return set(node.columns_outside(lambda p: p.is_calendar and p.text in varied)) - set(varied)


def _as_text(value: str | float, kind: Kind) -> str:
    if isinstance(value, str):
        return value
    if kind == "date":
        return str(np.datetime64(round(value), "D"))
    if kind == "boolean":
        return str(bool(value))
    return f"{value:.0f}" if 1000 <= abs(value) < 1e9 else f"{value + 0.0:.3g}"
