"""`(1 + x | g)` is a random effect. Its levels stay as numbers, and never become columns."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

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
"""This starts the level of rows whose table lacks a column. No real label starts with a space."""
EMPTY = "(empty)"
"""This is the level of rows to predict whose cell in the column is empty."""

NewLevel: TypeAlias = Any
"""An unseen level is a label for a grouping, and a `Point` for a series. They are never mixed."""


class Levels(Term):
    """This is the grouping factor, which stands to the right of the bar."""

    def range_checked_columns(self) -> list[str]:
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
        """Return each label's place among the levels, or -1 if it is not one of them."""
        return evaluate.label_places(labels, self._places)

    @cached_property
    def _latest(self) -> list[tuple[tuple[str, ...] | None, Indices]]:
        """The labels last looked up, and their places. The blocks of one table share labels."""
        return [(None, np.zeros(0, np.intp))]

    def _labels(self, chunk: Chunk) -> Categories:
        """Return each row's label.

        An absent column counts as one new value, within which the other columns still divide rows.
        """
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
        """The times of a series term. An ordinary grouping has none."""
        return None

    def is_known(self, chunk: Chunk) -> Mask:
        """Mark the rows that are in a group, or a series, that was seen in training."""
        return self.labels_of(chunk)[0] < len(self.levels)

    def unseen(self, chunk: Chunk) -> frozenset[NewLevel]:
        """Return the levels of these rows that were not seen in training."""
        return frozenset(self.labels_of(chunk)[1])

    def new_groups(self, unseen: Iterable[NewLevel]) -> frozenset[str]:
        """Return the labels of the wholly new groups or series among these unseen levels."""
        return frozenset(unseen)

    def codes(self, chunk: Chunk) -> tuple[Indices, NewPoints | tuple[str, ...]]:
        """Return each row's level number, and the new levels. A series' levels are its points."""
        return self.labels_of(chunk)

    def labels_of(self, chunk: Chunk) -> tuple[Indices, tuple[str, ...]]:
        """Return each row's level number, and the new labels, numbered on from the known ones."""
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
    """A group term holds all the random effects that vary by one grouping."""

    levels: Levels
    parts: tuple[tuple[Coding, bool], ...]  # each one's effects, and whether they are correlated
    labels: tuple[str, ...]  # of each part's formula

    @property
    def is_series(self) -> bool:
        """Whether its levels are times."""
        return False

    @property
    def is_scatter(self) -> bool:
        """Whether its levels stand for a population, which questions may average over."""
        return True

    @property
    def name(self) -> str:
        return self.levels.node.name

    @property
    def written(self) -> str:
        """What stands after the bar."""
        return ":".join(part.text for part in self.levels.node.children)

    @cached_property
    def grouping(self) -> Grouping:
        """The effects that each level has, which of them are correlated, and their shifts."""
        terms: list[str] = []
        labels: list[str] = []
        sets = []
        shift = []
        name = self.levels.node.name
        for (coding, correlated), label in zip(self.parts, self.labels, strict=True):
            first = len(terms)
            if coding.intercept:
                terms.append(labelled(label, INTERCEPT))
                shift.append(0.0)
            terms += (labelled(label, column) for column in coding.names)
            places = range(first, len(terms))
            labels += [label] * len(places)
            if correlated:
                sets.append(places)
            else:
                sets += [range(at, at + 1) for at in places]
            for piece in coding.pieces:
                # Beside a correlated intercept a shift changes nothing, and it saves digits.
                factor = piece.factors[0]
                movable = correlated and coding.intercept and piece.factors == (factor,)
                extent = (
                    factor.learned.extents.get(factor.node.text) if type(factor) is Term else None
                )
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

    def rows(self, chunk: Chunk, by_factor: Mapping[Term, Entries]) -> LevelRows:
        """Return each row's level, and its covariates z of the random effects, (rows, effects)."""
        z = np.ones((len(chunk), len(self.grouping.terms)), order="F")
        at = 0
        for coding, _ in self.parts:
            if coding.intercept:
                at += 1
            z[:, at : at + len(coding.names)] = dense(coding.matrix(chunk, by_factor)[0])
            at += len(coding.names)
        z -= self.grouping.shift
        codes, new = self.levels.codes(chunk)
        return LevelRows(codes, z, new)


def nesting(
    groupings: Sequence[Levels], found: Mapping[str, Mapping[str, Indices]]
) -> dict[tuple[int, int], Indices]:
    """List the groupings that have all of another's columns, or were `found` to lie within it.

    The result maps the places (inner, outer) of each such pair to every inner level's outer level.
    """
    outer_levels = {}
    for inner_at, inner in enumerate(groupings):
        # The points of a series lie within whatever the series does.
        timeline = inner.timeline
        columns = inner.node.children[1:] if timeline else inner.node.children
        for outer_at, outer in enumerate(groupings):
            if outer_at == inner_at or outer.timeline:
                continue
            levels = found.get(grouping_node(columns).text, {}).get(outer.node.text)
            if set(outer.node.children) <= set(columns):
                places = [columns.index(column) for column in outer.node.children]
                labels = evaluate.parts_of_labels(inner.levels, len(columns), places)
                levels = outer.places_of(labels)
            if levels is not None and (levels >= 0).all():
                outer_levels[inner_at, outer_at] = levels[timeline.series] if timeline else levels
    return outer_levels
