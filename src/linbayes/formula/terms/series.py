"""`f(t | g)` is a process in time for each series. Its levels are the points that rows are at.

The function f is any that `core.priors.registry` lists. Its node holds that name as its value.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import asdict
from functools import cached_property

import numpy as np

from linbayes.common.arrays import Indices, Mask
from linbayes.common.columns import Chunk
from linbayes.core.priors.series import Process
from linbayes.core.summaries.blocks import LevelRows
from linbayes.core.summaries.layout import Grouping, labelled
from linbayes.core.summaries.timeline import NewPoints, Points, Timeline, as_points
from linbayes.errors import InputError
from linbayes.formula import evaluate
from linbayes.formula.expressions import Node, grouping_node
from linbayes.formula.terms.group import ABSENT, GroupTerm, Levels
from linbayes.formula.terms.processes import process_for
from linbayes.formula.terms.term import Entries, Point, Term


def series_node(node: Node) -> Node | None:
    """Return the grouping g of f(t | g), or None if there is only one series."""
    return grouping_node(node.children[1:]) if node.children[1:] else None


class Times(Levels):
    """This is the grouping of a series term, whose effects vary by series and by time.

    Rows that lack the column of times are one point, of a new series.
    """

    def labelled(self) -> list[Node]:
        return []

    @cached_property
    def series(self) -> Levels | None:
        node = series_node(self.node)
        return None if node is None else Levels(node, self.learned)

    @property
    def levels(self) -> tuple[str, ...]:
        """The labels of its series."""
        return self.series.levels if self.series else ("",)

    @property
    def timeline(self) -> Timeline:
        return self.learned.timelines[self.node.text]

    @cached_property
    def process(self) -> Process:
        """Its process, with the arguments in steps of its timeline."""
        time = self.node.children[0].bare
        is_date = time.is_column and self.learned.kinds[time.value] == "date"
        return process_for(self.node, self.timeline.step, is_date=is_date)

    def points(self, chunk: Chunk) -> tuple[Points, tuple[str, ...]]:
        """Return each row's point, and the labels of new series, numbered on from the known."""
        time = self.node.children[0]
        if not chunk.columns.keys() >= set(time.columns()):
            times = np.full(len(chunk), self.timeline.typical_time)
            return as_points(np.full(len(chunk), len(self.levels)), times), (ABSENT,)
        series, new = self.series.labels_of(chunk) if self.series else (np.zeros(1, np.intp), ())
        return as_points(series, evaluate.numbers(time, chunk, self.learned.extents)), new

    def _labelled(self, points: Points, new: tuple[str, ...]) -> list[Point]:
        """Turn points with numbered series into pairs of a label and a time."""
        labels = np.array([*self.levels, *new], object)[points.real.astype(np.intp)]
        return list(zip(labels.tolist(), points.imag.tolist(), strict=True))

    def numbered(self, points: Iterable[Point]) -> tuple[Points, dict[str, int]]:
        """Return these points sorted, and each series' number. New series go in label order."""
        labels, times = zip(*points, strict=True)
        all_labels = (*self.levels, *sorted(set(labels) - set(self.levels)))
        numbers = {label: at for at, label in enumerate(all_labels)}
        series = np.array([numbers[label] for label in labels])
        return np.sort(as_points(series, np.array(times))), numbers

    def is_known(self, chunk: Chunk) -> Mask:
        return self.points(chunk)[0].real < len(self.levels)

    def unseen(self, chunk: Chunk) -> frozenset[Point]:
        points, new = self.points(chunk)
        _, seen = self.timeline.find(points)
        return frozenset(self._labelled(np.unique(points[~seen]), new))

    def new_groups(self, unseen: Iterable[Point]) -> frozenset[str]:
        return frozenset(label for label, _ in unseen) - set(self.levels)

    @cached_property
    def expected(self) -> tuple[NewPoints, dict[str, int]] | None:
        """The new points that all blocks must number alike, and their series' numbers, if any."""
        if not (expected := self.learned.ahead.get(self.node.text)):
            return None
        points, numbers = self.numbered(expected)
        return self.timeline.beside(points), numbers

    def codes(self, chunk: Chunk) -> tuple[Indices, NewPoints | tuple[str, ...]]:
        """Return each row's point number, and the new points, numbered on from the timeline's."""
        points, labels = self.points(chunk)
        codes, seen = self.timeline.find(points)
        if seen.all():
            return codes, ()
        points = points[~seen]
        if self.timeline.end is not None and points.imag.max() > self.timeline.end:
            raise InputError(
                "This model describes the past of a forecaster's series, and a row's "
                f"{self.node.children[0].name} is after its end. For later times use the "
                "forecaster's predict, whose intervals also allow for the response's scale and "
                "for changes in its noise. Or fit this model's formula yourself."
            )
        if self.expected is None:
            new = self.timeline.beside(np.unique(points))
        else:
            new, numbers = self.expected
            # A row that stands for its population may be in a series that no one expected.
            series = np.array([*range(len(self.levels)), *(numbers.get(x, 0) for x in labels)])
            points = as_points(series[points.real.astype(np.intp)], points.imag)
        codes[~seen] = len(self.timeline) + np.minimum(
            np.searchsorted(new.points, points), len(new) - 1
        )
        return codes, new


class SeriesTerm(GroupTerm):
    """This is a series in one formula. A level's effects are the states of its process."""

    levels: Times

    @property
    def is_series(self) -> bool:
        return True

    @property
    def is_scatter(self) -> bool:
        return self.levels.process.is_scatter

    @property
    def name(self) -> str:
        """Its name with its formula's label, as formulas share groupings but not series."""
        return labelled(self.labels[0], self.levels.node.name)

    @cached_property
    def _states(self) -> Mapping[str, float]:
        """The name of each state of the process, and its weight in the linear predictor."""
        return self.levels.process.states

    @cached_property
    def grouping(self) -> Grouping:
        """The states as effects, each in a set of its own, with the process as their prior."""
        label = self.labels[0]
        n_states = len(self._states)
        return Grouping(
            self.name,
            self.levels.levels,
            terms=tuple(labelled(label, state) for state in self._states),
            sets=tuple(range(state, state + 1) for state in range(n_states)),
            shift=np.zeros(n_states),
            labels=(label,) * n_states,
            timeline=self.levels.timeline,
            process=self.levels.node.value,
            options=asdict(self.levels.process),
            points=" | ".join(column.bare.text for column in self.levels.node.children),
        )

    def rows(self, chunk: Chunk, by_factor: Mapping[Term, Entries]) -> LevelRows:
        z = np.empty((len(chunk), len(self._states)), order="F")
        z[:] = list(self._states.values())
        codes, new = self.levels.codes(chunk)
        return LevelRows(codes, z, new)
