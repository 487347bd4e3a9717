"""Which groups a question holds at their own effects, and which stand for their population."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from linbayes.common.arrays import Indices, Mask, Matrix, Vector
from linbayes.common.columns import Chunk
from linbayes.core.families.curves.tangent import CurveBlock
from linbayes.core.inference.averages import WeightedRows
from linbayes.core.summaries.blocks import Block, LevelRows
from linbayes.formula.design import Design
from linbayes.formula.terms.group import GroupTerm
from linbayes.model.data.complete_rows import merge_levels
from linbayes.model.questions.settings import Setting

WAYS = ("population", "known", "new")


@dataclass(frozen=True)
class GroupsSeen:
    """The ways in which some rows treat their groups, and the levels that they bring."""

    ways: frozenset[str] = frozenset()
    new: dict[str, frozenset[str]] = field(default_factory=dict)  # levels, by grouping
    kept: dict[str, Indices] = field(default_factory=dict)  # the levels that keep their effects

    def merge(self, other: GroupsSeen) -> GroupsSeen:
        shared = self.kept.keys() & other.kept.keys()
        both = {name: np.union1d(self.kept[name], other.kept[name]) for name in shared}
        new = merge_levels(self.new, other.new)
        return GroupsSeen(self.ways | other.ways, new, self.kept | other.kept | both)

    def levels(self, design: Design) -> list[Indices]:
        return [self.kept.get(g.grouping.name, np.zeros(0, np.intp)) for g in design.groups]

    @property
    def population(self) -> bool:
        return "population" in self.ways

    def __str__(self) -> str:
        return " and ".join(way for way in WAYS if way in self.ways)


@dataclass(frozen=True)
class GroupRule:
    """Which groupings a question holds at their own effects."""

    design: Design
    settings: Sequence[Setting]
    keeps_effects: tuple[bool, ...]  # by grouping: whether each row keeps its own level's effect
    names_no_groups: bool = False  # a row without a level is of the population, and not a new group

    @staticmethod
    def of(
        design: Design, settings: Sequence[Setting], asked: Collection[str], population: bool
    ) -> GroupRule:
        """Keep the effects of a grouping whose columns are all asked about.

        A series keeps them if its time is asked about. Without `population`, every grouping does.
        A trend or a season always does.
        """
        nodes = (g.levels.node.children[0] if g.is_series else g.levels.node for g in design.groups)
        columns = (
            set(node.columns_outside(lambda part: part.text in asked and part.is_calendar))
            for node in nodes
        )
        keeps_effects = tuple(not population or needed <= set(asked) for needed in columns)
        pairs = zip(keeps_effects, design.groups, strict=True)
        return GroupRule(design, settings, tuple(keeps or not g.is_scatter for keeps, g in pairs))

    def has_one_group(self, by: Collection[str]) -> bool:
        """Say whether rows that are alike in these columns are alike in every grouping."""
        return all(set(group.levels.node.columns()) <= set(by) for group in self.design.groups)

    def _versions(self, group: GroupTerm, chunk: Chunk) -> list[Chunk]:
        """Return the rows under each setting, or once if no setting touches this grouping."""
        if any(group.levels.node in variable.nodes for variable, _ in self.settings[0].values):
            return [setting.applied(chunk) for setting in self.settings]
        return [chunk]

    def averaged(self, chunk: Chunk) -> list[Mask]:
        """Say, for each grouping, which rows stand for its population.

        A plot that had one treatment is still a known plot when the other is set.
        """
        masks = []
        for group, keeps_effects in zip(self.design.groups, self.keeps_effects, strict=True):
            known = np.zeros(len(chunk), dtype=bool)
            if not keeps_effects:
                known |= self.names_no_groups
                for rows in [chunk, *self._versions(group, chunk)]:
                    known |= group.levels.is_known(rows)
            masks.append(known)
        return masks

    def ways(self, chunk: Chunk) -> Matrix:
        """Count the groupings that each row treats in each of the `WAYS`, at the first setting."""
        counts = np.zeros((len(WAYS), len(chunk)))
        rows = self.settings[0].applied(chunk)
        for group, averaged in zip(self.design.groups, self.averaged(chunk), strict=True):
            is_known = group.levels.codes(rows)[0] < group.grouping.n_levels
            counts += [averaged, ~averaged & is_known, ~averaged & ~is_known]
        return counts

    def seen(self, chunk: Chunk) -> GroupsSeen:
        """Return which known and new levels these rows have, under the settings."""
        so_far = GroupsSeen()
        for group, averaged in zip(self.design.groups, self.averaged(chunk), strict=True):
            ways = {"population"} if averaged.any() else set()
            new: set[Any] = set()
            versions = [] if averaged.all() else self._versions(group, chunk.filter(~averaged))
            for rows in versions:
                new.update(group.levels.unseen(rows))
                codes = np.unique(group.levels.codes(rows)[0])
                so_far = so_far.merge(GroupsSeen(kept={group.grouping.name: codes}))
                if codes[0] < group.grouping.n_levels:
                    ways.add("known")
            if new:
                so_far = so_far.merge(
                    GroupsSeen(frozenset(["new"]), {group.grouping.name: frozenset(new)})
                )
            so_far = so_far.merge(GroupsSeen(frozenset(ways)))
        return so_far


def as_part(rows: Block, weight: Vector, averaged: Sequence[Mask]) -> WeightedRows:
    """Return the rows as part of an average, with the effects of averaged groups taken out."""
    if not any(mask.any() for mask in averaged):
        return WeightedRows(rows, weight)
    if isinstance(rows, CurveBlock):  # whose population varies in the parameters' own columns
        own_z = (z * mask[:, None] for z, mask in zip(rows.own_z, averaged, strict=True))
        return WeightedRows(rows.without_effects(averaged), weight, tuple(own_z))
    pairs = list(zip(rows.groups, averaged, strict=True))
    groups = (LevelRows(np.where(m, 0, g.codes), np.where(m[:, None], 0.0, g.z)) for g, m in pairs)
    population = tuple(np.where(mask[:, None], group.z, 0.0) for group, mask in pairs)
    return WeightedRows(replace(rows, groups=tuple(groups)), weight, population)
