"""A row with a level that the model never saw can be taken as one of any level that it did."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from linbayes.common.arrays import Indices, Mask, Vector
from linbayes.common.columns import Categories, Chunk
from linbayes.core.predictive.mixed import Shares
from linbayes.formula import evaluate
from linbayes.formula.expressions import Node
from linbayes.formula.terms.category import Category
from linbayes.model.state import State

# Past this many combinations of several categories' levels, a balanced sample stands for them.
_MOST_COMBINATIONS = 2048
_VERSIONS_AT_ONCE = 2**15
_FILLINGS = 64  # about as many versions as imputation makes of a row


@dataclass(frozen=True)
class UnseenLevels:
    """This finds the rows with unseen levels, and gives each a version for every known one."""

    state: State

    @cached_property
    def _categories(self) -> list[Category]:
        """Each category once, however many terms and formulas have it."""
        design = self.state.design
        by_labels: dict[Node, Category] = {}
        for term in design.factors.values():
            if isinstance(term, Category):
                by_labels.setdefault(term.node.labelled_part, term)
        return list(by_labels.values())

    def _frequencies(self, category: Category) -> Vector:
        """Return the levels' shares of the training rows, which only a main effect records."""
        average = self.state.average
        for piece in self.state.design.coding.pieces:
            if average is not None and piece.factors == (category,):
                shares = average.slopes[piece.start : piece.start + piece.size]
                if piece.reduced:
                    shares = np.append(max(1 - shares.sum(), 0.0), shares)
                return shares / shares.sum()
        return np.full(category.width, 1 / category.width)

    def _places(self, category: Category, rows: Chunk) -> Indices:
        """Return the place of each row's level, which is -1 if it is unseen and 0 if empty."""
        design = self.state.design
        present = design.nullable.complete(rows, category.node.columns())
        values = evaluate.categories(
            category.node, rows.filter(present), design.extents, design.kinds
        )
        known = {level: at for at, level in enumerate(category.levels)}
        places = np.zeros(len(rows), np.intp)
        places[present] = evaluate.label_places(values.labels, known)[values.codes]
        return places

    def marks(self, rows: Chunk) -> Mask:
        """Mark the unseen levels, in an array of (rows, categories)."""
        places = [self._places(category, rows) for category in self._categories]
        return np.reshape(places, (len(places), len(rows))).T < 0

    def entries(self, rows: Chunk) -> Mask:
        """Mark the entries of the design matrix that rest on an unseen level: (rows, columns)."""
        coding = self.state.design.coding
        entries = np.zeros((len(rows), len(coding.names)), dtype=bool)
        for category, marked in zip(self._categories, self.marks(rows).T, strict=True):
            for piece in (piece for piece in coding.pieces if category in piece.factors):
                entries[marked, piece.start : piece.start + piece.size] = True
        return entries

    def rows_at_once(self, rows: Chunk) -> int:
        """Return how many of these rows to predict together, so that their versions fit."""
        widths = [self._categories[at].width for at in np.flatnonzero(self.marks(rows).any(axis=0))]
        n_versions = min(math.prod(widths), max([_MOST_COMBINATIONS, *widths]))
        return max(_VERSIONS_AT_ONCE // (n_versions * (_FILLINGS if self.state.fillable else 1)), 1)

    def versions(self, rows: Chunk) -> tuple[Chunk, Shares]:
        """Return each row at every known level, weighted by the levels' training frequencies."""
        marks = self.marks(rows)
        patterns, of_row = np.unique(marks, axis=0, return_inverse=True)
        by_pattern = [self._combinations(pattern) for pattern in patterns]
        chosen = [by_pattern[pattern] for pattern in of_row.ravel()]
        owners = np.repeat(np.arange(len(rows)), [len(weights) for _, weights in chosen])
        levels = np.vstack([levels for levels, _ in chosen])
        weights = np.concatenate([weights for _, weights in chosen])
        return self._at(rows.take(owners), marks[owners], levels), Shares(owners, weights)

    def standing_in(self, rows: Chunk) -> Chunk:
        """Return the rows with the first known level in place of each unseen one."""
        marks = self.marks(rows)
        return self._at(rows, marks, np.zeros(marks.shape, np.intp))

    def _at(self, rows: Chunk, marks: Mask, levels: Indices) -> Chunk:
        """Give the marked cells these levels."""
        columns = dict(rows.columns)
        for at in np.flatnonzero(marks.any(axis=0)):
            category = self._categories[at]
            codes = np.where(marks[:, at], levels[:, at], -1)
            part = category.node.labelled_part
            if part.is_column and isinstance(column := columns[part.name], Categories):
                # The column itself changes, so that imputation sees its levels and its holes.
                is_known = ~marks[:, at] & (column.codes >= 0)
                codes = np.where(is_known, self._places(category, rows), codes)
                columns[part.name] = Categories(codes, category.levels)
            else:
                columns[evaluate.level_name(part)] = Categories(codes, category.levels)
        return replace(rows, columns=columns)

    def _combinations(self, unseen: Mask) -> tuple[Indices, Vector]:
        """Return the marked categories' levels, as (versions, categories), and their weights.

        The categories are taken to be independent.
        """
        shares = [self._frequencies(self._categories[at]) for at in np.flatnonzero(unseen)]
        widths = list(map(len, shares))
        if len(shares) < 2 or math.prod(widths) <= _MOST_COMBINATIONS:
            places = np.indices(widths).reshape(len(widths), math.prod(widths))
            weights = np.ones(places.shape[1])
            for frequencies, its_places in zip(shares, places, strict=True):
                weights = weights * frequencies[its_places]
        else:  # a Latin hypercube
            rng = np.random.default_rng(0)
            points = (np.arange(_MOST_COMBINATIONS) + 0.5) / _MOST_COMBINATIONS
            places = np.array(
                [np.searchsorted(s.cumsum(), rng.permutation(points)) for s in shares]
            )
            weights = np.full(len(points), 1 / len(points))
        levels = np.zeros((len(weights), len(unseen)), np.intp)
        levels[:, unseen] = places.T
        return levels[weights > 0], weights[weights > 0]
