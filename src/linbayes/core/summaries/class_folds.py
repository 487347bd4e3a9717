"""This module makes stratified folds for cross-validating a classifier.

Every fold has every row: a split only divides a row's weight between training and held out.
"""

from __future__ import annotations

import operator
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import cast

import numpy as np

from linbayes.common.arrays import Indices, Matrix, Vector
from linbayes.core.summaries.blocks import Block, Source
from linbayes.core.summaries.fingerprints import Fingerprints
from linbayes.core.summaries.layout import Layout
from linbayes.errors import InputError

Folds = list[tuple[Source, Source]]
"""Each fold is a pair of its training rows and its held-out rows."""

_NO_FOLD = -1  # the fold of a row that is never held out


def class_folds(source: Source, n_folds: int, repeated: Fingerprints | None) -> Folds:
    """Split the rows into training and held-out rows, once for each fold.

    Each class is dealt to the folds in row order. Whole-number weights are dealt one count at a
    time, like the rows that they stand for; any other weight stays with its row. With `repeated`,
    all the copies of a row go together. The only row of a class is never held out.
    """
    n_classes = len(source.layout.outcomes)
    source = source.kept()
    if repeated is not None:
        (class_sums,) = source.total(partial(_class_sums, source.layout, repeated))
        classes = np.round(class_sums / repeated.copies).astype(np.intp)
        totals = np.bincount(classes, minlength=n_classes).astype(np.float64)
        order = np.lexsort((repeated.first_rows, classes))
        folds = np.where(totals[classes] > 1, np.argsort(order) % n_folds, _NO_FOLD)
        dealt = source.map(partial(_with_shares_of_copies, source.layout, repeated, folds, n_folds))
    else:
        (n_fractional,) = source.total(_count_fractions)
        dealer = _Dealer(n_classes, n_folds, by_count=not n_fractional)
        source = source.numbered()
        by_block = source.fold(lambda block: {block.first: dealer.counts(block)}, operator.or_)
        *starts, totals = accumulate(by_block.values(), initial=np.zeros(n_classes))
        dealt = source.map(partial(dealer.deal, totals, dict(zip(by_block, starts, strict=True))))
    if (n_held := int(totals[totals > 1].sum())) < n_folds:
        raise InputError(
            f'C="cv" with {n_folds} folds needs at least {n_folds} distinct rows in classes of two '
            f"or more, and there are {n_held} (n_samples={int(totals.sum())}). Give C a number."
        )
    return _split(dealt, n_folds)


def given_folds(source: Source, fold_of: Indices) -> Folds:
    """Split the rows as `fold_of` says. A class that lies in one fold alone is never held out."""
    classes = source.fold(lambda block: block.y, np.append)
    n_folds = int(fold_of.max()) + 1
    present = np.zeros((len(source.layout.outcomes), n_folds), dtype=bool)
    present[classes, fold_of] = True
    fold_of = np.where(present.sum(axis=1)[classes] > 1, fold_of, _NO_FOLD)
    if fold_of.max() < 0:
        raise InputError("Each class lies in one fold of cv, so none can be scored. Shuffle them.")

    def deal(block: Block) -> Block:
        in_fold = fold_of[block.first : block.first + len(block)] == np.arange(n_folds)[:, None]
        return _with_shares(block, in_fold.astype(np.float64))

    return _split(source.numbered().map(deal), n_folds)


def _split(dealt: Source, n_folds: int) -> Folds:
    """Return the training and held-out rows of each fold, from a source of `_DealtBlock`."""
    dealt = dealt.kept()
    return [
        (dealt.map(partial(_training, fold)), dealt.map(partial(_held_out, fold)))
        for fold in range(n_folds)
    ]


@dataclass(frozen=True)
class _Dealer:
    """A dealer of each class's rows to the folds in turn, as cards are dealt to players."""

    n_classes: int
    n_folds: int
    by_count: bool  # whether a row of weight w is w cards, and not one

    def _cards(self, block: Block) -> Vector:
        """Return the number of cards that each row stands for."""
        if self.by_count and block.weight is not None:
            return np.round(block.weight)
        return np.ones(len(block))

    def counts(self, block: Block) -> Vector:
        """Return the block's number of cards in each class."""
        return np.bincount(block.y, self._cards(block), self.n_classes).astype(np.float64)

    def deal(self, totals: Vector, before: dict[int, Vector], block: Block) -> Block:
        """Deal a block, so that card number c goes to the fold c mod `n_folds`.

        `totals` counts each class's cards. `before` counts those in earlier blocks, by
        `Block.first`.
        """
        cards = self._cards(block)
        # Each class starts where the last one ended, so that small classes don't share a fold.
        dealt_totals = np.where(totals > 1, totals, 0.0)
        starts = np.cumsum(dealt_totals) - dealt_totals + before[block.first]
        ends = np.zeros(len(block))  # a row's cards are numbered from ends - cards, up to ends
        for label in range(self.n_classes):
            members = block.y == label
            ends[members] = starts[label] + np.cumsum(cards[members])
        folds = np.arange(self.n_folds)[:, None]
        dealt_after = np.ceil((ends - folds) / self.n_folds)
        dealt_before = np.ceil((ends - cards - folds) / self.n_folds)
        shares = np.where(totals[block.y] > 1, (dealt_after - dealt_before) / cards, 0.0)
        return _with_shares(block, shares)


@dataclass(frozen=True, kw_only=True)
class _DealtBlock(Block):
    """A block that knows how much of each row's weight each fold holds out."""

    held_weights: Matrix  # (folds, rows)


def _with_shares(block: Block, shares: Matrix) -> Block:
    """Return the block with these shares of its weights held out. They are (folds, rows)."""
    fields = {name: getattr(block, name) for name in Block.__dataclass_fields__}
    return _DealtBlock(**fields, held_weights=block.weighted(shares))


def _with_shares_of_copies(
    layout: Layout, repeated: Fingerprints, folds: Indices, n_folds: int, block: Block
) -> Block:
    """Hold out each row in the fold of the distinct row that it is a copy of."""
    in_fold = folds[repeated.places(layout, block)] == np.arange(n_folds)[:, None]
    return _with_shares(block, in_fold.astype(np.float64))


def _class_sums(layout: Layout, repeated: Fingerprints, block: Block) -> tuple[Vector]:
    """Sum the class numbers over each distinct row's copies, which all have the same class."""
    sums = np.bincount(repeated.places(layout, block), block.y, len(repeated))
    return (sums.astype(np.float64),)


def _count_fractions(block: Block) -> tuple[int]:
    """Count the rows whose weight is not a whole number."""
    if block.weight is None:
        return (0,)
    return (int((np.abs(block.weight - np.round(block.weight)) > 1e-9 * block.weight).sum()),)


def _training(fold: int, block: Block) -> Block:
    # A weight of 0 adds nothing to the likelihood, and costs less than copying the other rows.
    weight = 1.0 if block.weight is None else block.weight
    return replace(block, weight=weight - cast(_DealtBlock, block).held_weights[fold])


def _held_out(fold: int, block: Block) -> Block:
    return replace(block, weight=cast(_DealtBlock, block).held_weights[fold])
