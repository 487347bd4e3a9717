"""How several linear predictors stand in one vector of coefficients, and so in one design.

The dense coefficients are [intercept, slopes] for each predictor in turn. Each term of a grouping
belongs to one predictor.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np

from linbayes.core.linalg.arrays import Array, Indices, Matrix, Rows, dense, is_sparse
from linbayes.core.summaries.blocks import Block, LevelRows
from linbayes.core.summaries.cross import Coefficients
from linbayes.core.summaries.layout import INTERCEPT, Grouping, Layout, labelled
from linbayes.core.summaries.structure import BlockStructure


def class_mixing(n_predictors: int) -> Matrix:
    """From independent values to log odds against the first class, with all pairs alike."""
    return dense(np.linalg.cholesky((np.eye(n_predictors) + 1) / 2))


def side_by_side(parts: Sequence[Rows]) -> Rows:
    if not is_sparse(parts[0]):
        return np.asfortranarray(np.hstack([dense(part) for part in parts]))
    from scipy.sparse import csr_array, hstack

    return hstack([csr_array(part) for part in parts], format="csr")


@dataclass(frozen=True)
class Stacking:
    names: tuple[str, ...]  # of the predictors after the first: formulas, and then constants
    widths: tuple[int, ...]  # of every predictor's slopes
    of_terms: tuple[Indices, ...]  # for each grouping, its terms' predictors
    shared: bool = False  # each has the first's formula, as with classes
    n_cuts: int = 0  # the last are cut points

    @staticmethod
    def of(layout: Layout, constants: Sequence[str], n_cuts: int = 0) -> Stacking:
        names = (*layout.formulas, *constants)
        widths = [own.n_slopes for own in (layout, *layout.formulas.values())]
        of_terms = (
            np.array([("", *names).index(label) for label in group.labels], np.intp)
            for group in layout.groups
        )
        return Stacking(names, (*widths, *[0] * len(constants)), tuple(of_terms), False, n_cuts)

    @staticmethod
    def of_classes(layout: Layout) -> Stacking:
        size = len(layout.outcomes) - 1
        of_terms = tuple(np.repeat(np.arange(size), len(group.terms)) for group in layout.groups)
        return Stacking(layout.outcomes[2:], (layout.n_slopes,) * size, of_terms, True)

    @cached_property
    def places(self) -> list[slice]:
        edges = accumulate((width + 1 for width in self.widths), initial=0)
        return [slice(*ends) for ends in pairwise(edges)]

    def columns(self, rows: Block) -> list[Rows]:
        """Each predictor's own, without its intercept."""
        own = rows.read()
        if self.shared:
            return [own] * len(self.widths)
        each = [own, *(further.read() for further in rows.further)]
        return each + [np.zeros((len(rows), 0))] * (len(self.widths) - len(each))

    def groups(self, rows: Block) -> tuple[LevelRows, ...]:
        return tuple(replace(group, z=self.tiled(group.z)) for group in rows.groups)

    def tiled(self, z: Matrix) -> Matrix:
        return np.tile(z, len(self.widths)) if self.shared else z

    def joined(self, rows: Block) -> Block:
        """Return the rows in the one design."""
        first, *others = self.columns(rows)
        ones = np.ones((len(rows), 1))
        x = side_by_side([first, *(part for own in others for part in (ones, own))])
        return replace(rows, x=x, rows=None, x_low=None, further=(), groups=self.groups(rows))

    def whole(self, layout: Layout) -> Layout:
        """That design's layout, from the formula's."""
        if layout.further or not self.names:
            return layout
        names, smooths, further = list(layout.names), list(layout.smooths), []
        n_constants = len(self.names) - self.n_cuts
        for at, (name, place) in enumerate(zip(self.names, self.places[1:], strict=True)):
            own = layout if self.shared else layout.formulas.get(name, Layout(()))
            names += [labelled(name, INTERCEPT) if at < n_constants else name]
            names += (labelled(name, column) for column in own.names)
            further.append((own, place))
            for smooth in own.smooths:
                columns = range(
                    place.start + smooth.columns.start, place.start + smooth.columns.stop
                )
                title = smooth.name if self.shared else labelled(name, smooth.name)
                smooths.append(replace(smooth, name=title, columns=columns))
        return replace(
            self.with_class_groups(layout),
            names=tuple(names),
            smooths=tuple(smooths),
            large=None,
            constants=range(layout.n_slopes, len(names)),
            further=tuple(further),
            cuts=range(len(names) + 1 - self.n_cuts, len(names) + 1),
        )

    def with_class_groups(self, layout: Layout) -> Layout:
        if not self.shared:
            return layout
        return replace(
            layout, groups=tuple(_by_class(g, layout.outcomes[1:]) for g in layout.groups)
        )

    def owners(self, structure: BlockStructure) -> Owners:
        own = np.repeat(np.arange(len(self.widths)), np.add(self.widths, 1))
        outside = (np.repeat(self.of_terms[at], structure.n_levels[at]) for at in structure.places)
        nested = tuple(self.of_terms[at] for at in structure.nest)
        return Owners(np.concatenate([own, *outside]), nested)


def _by_class(group: Grouping, classes: Sequence[str]) -> Grouping:
    if group.mixing is not None:
        return group
    size, copies = len(group.terms), range(len(classes))
    return replace(
        group,
        terms=tuple(labelled(label, term) for label in classes for term in group.terms),
        sets=tuple(
            range(s.start + k * size, s.stop + k * size) for k in copies for s in group.sets
        ),
        shift=np.tile(group.shift, len(classes)),
        labels=tuple(label for label in classes for _ in group.terms),
        mixing=class_mixing(len(classes)),
    )


@dataclass(frozen=True)
class Owners:
    """For arranged rows: the predictor of each column of the border, and each term of the nest."""

    border: Indices
    nest: tuple[Indices, ...]

    @cached_property
    def columns(self) -> list[Indices]:
        return [np.flatnonzero(self.border == at) for at in range(self.border.max() + 1)]

    def rows_of(self, rows: Block, at: int) -> Block:
        """With one predictor's columns alone, and no groups if none of the nest's terms is its."""
        columns = self.columns[at]
        unbroken = columns[-1] - columns[0] + 1 == len(columns)
        x = rows.x[:, slice(columns[0], columns[-1] + 1) if unbroken else columns]
        masks = [own == at for own in self.nest]
        groups = (LevelRows(g.codes, g.z * own) for g, own in zip(rows.groups, masks, strict=True))
        between = (
            own.of_terms(masks[0] if own.starts is None else self.border[own.starts] == at)
            for own in rows.between
        )
        nested = tuple(groups) if any(map(np.any, masks)) else ()
        return replace(rows, x=x, groups=nested, between=tuple(between))

    def eta(self, rows: Block, coefficients: Coefficients) -> Array:
        """Without offsets: shape (predictors, nodes, rows)."""
        found = []
        for at, columns in enumerate(self.columns):
            own = self.rows_of(rows, at)
            levels = coefficients.levels if own.groups else ()
            found.append(Coefficients(coefficients.border[:, columns], levels).eta(own))
        return np.array(found)
