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

from linbayes.common.arrays import Indices, Matrix, Rows, dense, is_sparse
from linbayes.core.summaries.blocks import Block, LevelRows
from linbayes.core.summaries.layout import INTERCEPT, Grouping, Layout, labelled


def class_mixing(n_predictors: int) -> Matrix:
    """Return the matrix that takes independent values to log odds against the first class.

    It is the Cholesky factor of (I + 11ᵀ) / 2, so the log odds of every pair have variance 1.
    """
    return dense(np.linalg.cholesky((np.eye(n_predictors) + 1) / 2))


def side_by_side(parts: Sequence[Rows]) -> Rows:
    """Join sets of columns. The result is sparse if the first set is."""
    if not is_sparse(parts[0]):
        return np.asfortranarray(np.hstack([dense(part) for part in parts]))
    from scipy.sparse import csr_array, hstack

    return hstack([csr_array(part) for part in parts], format="csr")


@dataclass(frozen=True)
class Stacking:
    """The linear predictors that share one design, and the coefficients that each has."""

    names: tuple[str, ...]  # of the predictors after the first: formulas, and then constants
    widths: tuple[int, ...]  # of every predictor's slopes
    of_terms: tuple[Indices, ...]  # for each grouping, its terms' predictors
    shared: bool = False  # each has the first's formula, as with classes
    n_cuts: int = 0  # the last are cut points

    @staticmethod
    def of(layout: Layout, constants: Sequence[str], n_cuts: int = 0) -> Stacking:
        """Return the stacking of a model's formulas, followed by these constant predictors."""
        names = (*layout.formulas, *constants)
        widths = [formula.n_slopes for formula in (layout, *layout.formulas.values())]
        numbers = {name: number for number, name in enumerate(names, 1)}  # any other is the mean's
        of_terms = (
            np.array([numbers.get(label, 0) for label in group.labels], np.intp)
            for group in layout.groups
        )
        return Stacking(names, (*widths, *[0] * len(constants)), tuple(of_terms), False, n_cuts)

    @staticmethod
    def of_classes(layout: Layout) -> Stacking:
        """Return the stacking in which each class after the first repeats the one formula."""
        size = len(layout.outcomes) - 1
        of_terms = tuple(np.repeat(np.arange(size), len(group.terms)) for group in layout.groups)
        return Stacking(layout.outcomes[2:], (layout.n_slopes,) * size, of_terms, True)

    @cached_property
    def places(self) -> list[slice]:
        """The place of each predictor's [intercept, slopes] among the plain coefficients."""
        edges = accumulate((width + 1 for width in self.widths), initial=0)
        return [slice(*ends) for ends in pairwise(edges)]

    def columns(self, rows: Block) -> list[Rows]:
        """Return each predictor's columns, without its intercept."""
        first = rows.read()
        if self.shared:
            return [first] * len(self.widths)
        of_formulas = [first, *(further.read() for further in rows.further)]
        return of_formulas + [np.zeros((len(rows), 0))] * (len(self.widths) - len(of_formulas))

    def groups(self, rows: Block) -> tuple[LevelRows, ...]:
        """Return the rows' groupings, with the terms of every predictor."""
        return tuple(replace(group, z=self.tiled(group.z)) for group in rows.groups)

    def tiled(self, z: Matrix) -> Matrix:
        """Repeat a grouping's columns for each predictor, if they share the formula."""
        return np.tile(z, len(self.widths)) if self.shared else z

    def joined(self, rows: Block) -> Block:
        """Return the rows in the one design."""
        first, *others = self.columns(rows)
        ones = np.ones((len(rows), 1))
        x = side_by_side([first, *(part for columns in others for part in (ones, columns))])
        return replace(rows, x=x, rows=None, x_low=None, further=(), groups=self.groups(rows))

    def whole(self, layout: Layout) -> Layout:
        """Return the layout of the one design, from that of the first formula."""
        if layout.further or not self.names:
            return layout
        names, smooths, further = list(layout.names), list(layout.smooths), []
        n_constants = len(self.names) - self.n_cuts
        for number, (name, place) in enumerate(zip(self.names, self.places[1:], strict=True)):
            formula = layout if self.shared else layout.formulas.get(name, Layout(()))
            names += [labelled(name, INTERCEPT) if number < n_constants else name]
            names += (labelled(name, column) for column in formula.names)
            further.append((formula, place))
            for smooth in formula.smooths:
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
        """Give each grouping its terms once for each class, if the predictors share the formula."""
        if not self.shared:
            return layout
        return replace(
            layout, groups=tuple(_by_class(g, layout.outcomes[1:]) for g in layout.groups)
        )


def _by_class(group: Grouping, classes: Sequence[str]) -> Grouping:
    """Return a grouping whose terms are repeated for each of these classes."""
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
