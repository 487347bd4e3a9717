"""The levels of a large grouping or series that a question is about.

The other levels are integrated out of the posterior, exactly. Draws and sums then cost in
proportion to the rows that were asked about, however many levels the model has.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass, replace

import numpy as np

from linbayes.core.linalg.arrays import Indices
from linbayes.core.summaries.blocks import Block, LevelRows
from linbayes.core.summaries.cross import Coefficients
from linbayes.core.summaries.structure import BlockStructure
from linbayes.core.summaries.timeline import NewPoints

USUAL_DRAWS = 2048
MOST_DRAWN_CELLS = 2**22  # draws times effects that are made at once: 32 MB


def levels_in(*blocks: Block) -> list[Indices]:
    """Return, for each grouping, the levels of these rows."""
    by_grouping = zip(*(block.groups for block in blocks), strict=True)
    return [np.unique(np.concatenate([rows.codes for rows in each])) for each in by_grouping]


@dataclass(frozen=True)
class KeptLevels:
    """Some levels of each grouping in the nest. The groupings in the border stay whole."""

    whole: BlockStructure
    levels: Mapping[int, Indices]  # sorted, by grouping, innermost first

    @staticmethod
    def of(
        whole: BlockStructure, wanted: Sequence[Indices], new: Sequence[Sized], n_draws: int
    ) -> KeptLevels | None:
        """Keep the wanted levels, the seen points around new ones, and the levels they lie in.

        The result is None where it is cheap to draw every level `n_draws` times.
        """
        n_effects = sum(whole.n_levels[at] * whole.n_terms[at] for at in whole.nest)
        if n_draws * n_effects <= MOST_DRAWN_CELLS:
            return None
        levels: dict[int, Indices] = {}
        outer = np.zeros(1, np.intp)  # rows that stand for their population point at level 0
        for depth, at in enumerate(whole.nest):
            needed = [np.zeros(1, np.intp), outer, wanted[at][wanted[at] < whole.n_levels[at]]]
            if isinstance(points := new[at], NewPoints):
                needed.append(points.neighbours.ravel())
            levels[at] = np.unique(np.concatenate(needed))
            if depth < len(whole.parents):
                outer = whole.parents[depth][levels[at]]
        return KeptLevels(whole, levels)

    @property
    def by_depth(self) -> list[Indices]:
        return list(self.levels.values())

    @property
    def structure(self) -> BlockStructure:
        """The structure that has the kept levels alone."""
        whole, kept = self.whole, self.by_depth
        n_levels = (
            len(self.levels[at]) if at in self.levels else n for at, n in enumerate(whole.n_levels)
        )
        parents = (
            np.searchsorted(outer, places[inner])
            for places, inner, outer in zip(whole.parents, kept, kept[1:], strict=False)
        )
        return replace(whole, n_levels=tuple(n_levels), parents=tuple(parents))

    def coefficients(self, every: Coefficients) -> Coefficients:
        pairs = zip(every.levels, self.by_depth, strict=True)
        return Coefficients(every.border, tuple(effects[..., kept] for effects, kept in pairs))

    def points(self, at: int, new: NewPoints) -> NewPoints:
        """Return a path's new points, with their neighbours numbered among the kept levels."""
        if at not in self.levels:
            return new
        return replace(new, neighbours=np.searchsorted(self.levels[at], new.neighbours))

    def renumbered(self, rows: Block) -> Block:
        """Number the rows' levels among the kept ones. New levels still follow the known."""
        groups = list(rows.groups)
        for at, kept in self.levels.items():
            group, n_levels = groups[at], self.whole.n_levels[at]
            is_new = group.codes >= n_levels
            places = np.minimum(np.searchsorted(kept, group.codes), len(kept) - 1)
            assert not group.z[~is_new & (kept[places] != group.codes)].any()
            codes = np.where(is_new, group.codes - n_levels + len(kept), places)
            new = self.points(at, group.new) if isinstance(group.new, NewPoints) else group.new
            groups[at] = LevelRows(codes, group.z, new)
        return replace(rows, groups=tuple(groups))
