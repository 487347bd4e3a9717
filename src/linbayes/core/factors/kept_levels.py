"""The levels of a large grouping or series that a question is about.

The other levels are integrated out of the posterior, exactly. Draws and sums then cost in
proportion to the rows that were asked about, however many levels the model has.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass, replace

import numpy as np

from linbayes.common.arrays import Indices
from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.factors.structure import Structure
from linbayes.core.summaries.blocks import Block, LevelRows
from linbayes.core.summaries.timeline import NewPoints

USUAL_DRAWS = 2048
MOST_DRAWN_CELLS = 2**22  # draws times effects that are made at once: 32 MB


def levels_in(*blocks: Block) -> list[Indices]:
    """Return, for each grouping, the levels of these rows."""
    by_grouping = zip(*(block.groups for block in blocks), strict=True)
    return [np.unique(np.concatenate([rows.codes for rows in groups])) for groups in by_grouping]


@dataclass(frozen=True)
class KeptLevels:
    """Some levels of each eliminated grouping. The groupings in the dense block stay whole."""

    whole: Structure
    levels: Mapping[int, Indices]  # sorted, by grouping, innermost first

    @staticmethod
    def of(
        whole: Structure, wanted: Sequence[Indices], new: Sequence[Sized], n_draws: int
    ) -> KeptLevels | None:
        """Keep the wanted levels, the seen points around new ones, and the levels they lie in.

        The result is None where it is cheap to draw every level `n_draws` times. It never is
        in a stack of series, which takes several passes for each draw.
        """
        n_effects = sum(
            whole.n_levels[grouping] * whole.n_terms[grouping] for grouping in whole.eliminated
        )
        if n_draws * n_effects <= MOST_DRAWN_CELLS and whole.readings is None:
            return None
        levels: dict[int, Indices] = {}
        outer = np.zeros(1, np.intp)  # rows that stand for their population point at level 0
        for depth, grouping in enumerate(whole.eliminated):
            needed = [
                np.zeros(1, np.intp),
                outer,
                wanted[grouping][wanted[grouping] < whole.n_levels[grouping]],
            ]
            if isinstance(points := new[grouping], NewPoints):
                needed.append(points.neighbours.ravel())
            levels[grouping] = np.unique(np.concatenate(needed))
            if depth < len(whole.outer_levels):
                outer = whole.outer_levels[depth][levels[grouping]]
        return KeptLevels(whole, levels)

    @property
    def structure(self) -> Structure:
        """The structure that has the kept levels alone."""
        whole, kept = self.whole, list(self.levels.values())
        n_levels = (
            len(self.levels[grouping]) if grouping in self.levels else n
            for grouping, n in enumerate(whole.n_levels)
        )
        outer_levels = (
            np.searchsorted(outer, places[inner])
            for places, inner, outer in zip(whole.outer_levels, kept, kept[1:], strict=False)
        )
        return replace(whole, n_levels=tuple(n_levels), outer_levels=tuple(outer_levels))

    def coefficients(self, every: Coefficients) -> Coefficients:
        """Leave out the effects of the other levels."""
        pairs = zip(every.level_blocks, list(self.levels.values()), strict=True)
        return Coefficients(every.dense_block, tuple(effects[..., kept] for effects, kept in pairs))

    def points(self, grouping: int, new: NewPoints) -> NewPoints:
        """Return a series' new points, with their neighbours numbered among the kept levels."""
        if grouping not in self.levels:
            return new
        return replace(new, neighbours=np.searchsorted(self.levels[grouping], new.neighbours))

    def renumbered(self, rows: Block) -> Block:
        """Number the rows' levels among the kept ones. New levels still follow the known."""
        groups = list(rows.groups)
        for grouping, kept in self.levels.items():
            group, n_levels = groups[grouping], self.whole.n_levels[grouping]
            is_new = group.codes >= n_levels
            places = np.minimum(np.searchsorted(kept, group.codes), len(kept) - 1)
            assert not group.z[~is_new & (kept[places] != group.codes)].any()
            codes = np.where(is_new, group.codes - n_levels + len(kept), places)
            new = (
                self.points(grouping, group.new) if isinstance(group.new, NewPoints) else group.new
            )
            groups[grouping] = LevelRows(codes, group.z, new)
        return replace(rows, groups=tuple(groups))
