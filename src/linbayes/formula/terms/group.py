"""`(1 + x | g)`: effects that vary by level. Levels stay as numbers, and never become columns."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from linbayes.common.arrays import Indices, Mask, dense
from linbayes.common.columns import Categories, Chunk
from linbayes.core.summaries.blocks import LevelRows
from linbayes.core.summaries.layout import INTERCEPT, Grouping, labelled
from linbayes.core.summaries.timeline import NewPoints, Timeline
from linbayes.errors import InputError
from linbayes.formula import evaluate
from linbayes.formula.expressions import Node, grouping_node
from linbayes.formula.terms.coding import Coding
from linbayes.formula.terms.term import Entries, Term

MOST_EFFECTS = 12
ABSENT = " absent"
"""What starts the level of rows whose table lacks a column. No real label starts with a space."""


class Levels(Term):
    """What stands to the right of the bar."""

    def ranged(self) -> list[str]:
        return []

    def argument(self) -> None:
        return None

    def labelled(self) -> list[Node]:
        return [self.node]

    @property
    def levels(self) -> tuple[str, ...]:
        return self.learned.levels[self.node.text]

    @cached_property
    def _places(self) -> dict[str, int]:
        return {level: at for at, level in enumerate(self.levels)}

    def places_of(self, labels: Sequence[str]) -> Indices:
        """-1 for a label that is not a level."""
        return evaluate.label_places(labels, self._places)

    @cached_property
    def _latest(self) -> list[tuple[Any, Any]]:
        """The blocks of one table share their labels, which need looking up only once."""
        return [(None, None)]

    def _labels(self, chunk: Chunk) -> Categories:
        """An absent column is one new value, within which the other columns still divide rows."""
        present = [c for c in self.node.children if chunk.columns.keys() >= set(c.columns())]
        if not present:
            return Categories(np.zeros(len(chunk), np.intp), (ABSENT,))
        node = grouping_node(tuple(present))
        values = evaluate.categories(node, chunk, self.learned.extents, self.learned.kinds)
        if len(present) == len(self.node.children):
            return values
        return Categories(values.codes, tuple(f"{ABSENT}:{label}" for label in values.labels))

    @property
    def timeline(self) -> Timeline | None:
        return None

    def is_known(self, chunk: Chunk) -> Mask:
        """Which rows are in a group, or a series, that it has seen."""
        return self.labels_of(chunk)[0] < len(self.levels)

    def unseen(self, chunk: Chunk) -> frozenset[Any]:
        """The levels of these rows that it lacks."""
        return frozenset(self.labels_of(chunk)[1])

    def new_groups(self, unseen: Iterable[Any]) -> frozenset[str]:
        """Of those, the ones that nothing is known of."""
        return frozenset(unseen)

    def codes(self, chunk: Chunk) -> tuple[Indices, NewPoints | tuple[str, ...]]:
        return self.labels_of(chunk)

    def labels_of(self, chunk: Chunk) -> tuple[Indices, tuple[str, ...]]:
        """Each row's level, and the new levels, which are numbered on from the known ones."""
        values = self._labels(chunk)
        labels, places = self._latest[0]
        if labels is not values.labels:
            places = self.places_of(values.labels)
            self._latest[0] = values.labels, places
        new = np.flatnonzero(places < 0)
        if len(new):
            places = places.copy()
            new = new[np.bincount(values.codes, minlength=len(places))[new] > 0]
            places[new] = len(self.levels) + np.arange(len(new))
        return places[values.codes], tuple(values.labels[at] for at in new)


@dataclass(frozen=True)
class GroupTerm:
    """All that varies by one grouping. Each part is a coding, and whether it is correlated."""

    levels: Levels
    parts: tuple[tuple[Coding, bool], ...]
    labels: tuple[str, ...]  # of each part's formula

    @property
    def is_path(self) -> bool:
        """Whether its levels are times."""
        return False

    @property
    def name(self) -> str:
        return self.levels.node.name

    @property
    def written(self) -> str:
        """What stands after the bar."""
        return ":".join(part.text for part in self.levels.node.children)

    @cached_property
    def grouping(self) -> Grouping:
        terms: list[str] = []
        labels: list[str] = []
        sets, shift, name = [], [], self.levels.node.name
        for (coding, correlated), label in zip(self.parts, self.labels, strict=True):
            first = len(terms)
            if coding.intercept:
                terms.append(labelled(label, INTERCEPT))
                shift.append(0.0)
            terms += (labelled(label, own) for own in coding.names)
            places = range(first, len(terms))
            labels += [label] * len(places)
            sets += [places] if correlated else [range(at, at + 1) for at in places]
            for piece in coding.pieces:
                # Beside a correlated intercept a shift changes nothing, and it saves digits.
                only = piece.factors[0]
                movable = correlated and coding.intercept and piece.factors == (only,)
                extent = only.learned.extents.get(only.node.text) if type(only) is Term else None
                shift += [extent.mean if extent and movable else 0.0] * piece.size
        if twice := [term for at, term in enumerate(terms) if term in terms[:at]]:
            raise InputError(
                f"{twice[0]} varies by {name} twice. For a slope that is uncorrelated with the "
                f"intercept, write (1 + x || {name}) or (0 + x | {name})."
            )
        if not 0 < len(terms) <= MOST_EFFECTS:
            raise InputError(
                f"{len(terms):,} effects vary by {name}, and it must be from 1 to {MOST_EFFECTS}. "
                f"For a category of many levels, write (1 | {name}:category)."
            )
        sets = [places for places in sets if places]
        return Grouping(
            name,
            self.levels.levels,
            tuple(terms),
            tuple(sets),
            np.array(shift),
            labels=tuple(labels),
        )

    def rows(self, chunk: Chunk, found: Mapping[Term, Entries]) -> LevelRows:
        z, at = np.ones((len(chunk), len(self.grouping.terms)), order="F"), 0
        for coding, _ in self.parts:
            if coding.intercept:
                at += 1
            z[:, at : at + len(coding.names)] = dense(coding.matrix(chunk, found)[0])
            at += len(coding.names)
        z -= self.grouping.shift
        codes, new = self.levels.codes(chunk)
        return LevelRows(codes, z, new)


def nesting(groupings: Sequence[Levels]) -> dict[tuple[int, int], Indices]:
    """Where one grouping has all of another's columns and more: its levels' outer levels."""
    found = {}
    for at, inner in enumerate(groupings):
        # The points of a series lie within whatever the series does.
        timeline = inner.timeline
        columns = inner.node.children[1:] if timeline else inner.node.children
        for other, outer in enumerate(groupings):
            if other == at or outer.timeline or not set(outer.node.children) <= set(columns):
                continue
            places = [columns.index(column) for column in outer.node.children]
            labels = evaluate.parts_of_labels(inner.levels, len(columns), places)
            if ((levels := outer.places_of(labels)) >= 0).all():
                found[at, other] = levels[timeline.series] if timeline else levels
    return found
