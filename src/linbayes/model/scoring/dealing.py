"""Dealing the counts of rows to folds at random, so that every fold has its share of each class."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import cast

import numpy as np

from linbayes.common.arrays import Indices, Vector
from linbayes.common.columns import Categories, Chunk, Column
from linbayes.common.row_design import RowDesign
from linbayes.core.summaries.bounds import is_exact
from linbayes.formula.design import Design
from linbayes.formula.responses import trials
from linbayes.model.data.complete_rows import UsableRows
from linbayes.model.state import State
from linbayes.model.subjects.spans import is_first, subject_numbers
from linbayes.parallel.parts import Parts

# No column of a table can have these names, as names are stripped.
PLACE, FOLD = " place", " fold"
_DECK = 2**16  # counts, after which the deal repeats itself


def with_column(chunk: Chunk, name: str, values: Column | Indices) -> Chunk:
    return replace(chunk, columns={**chunk.columns, name: cast(Column, values)})


def placed(chunk: Chunk, before: int) -> Chunk:
    """Number the rows in the column `PLACE`, after those that came before."""
    return with_column(chunk, PLACE, before + np.arange(len(chunk)))


def counts_of(chunk: Chunk, weights: str | None) -> Vector:
    """Return the weights of rows whose trials have been split by outcome."""
    name = trials.COUNT if trials.COUNT in chunk.columns else weights
    return np.ones(len(chunk)) if name is None else np.asarray(chunk.columns[name])


@dataclass(frozen=True)
class Deck:
    """Shuffled cards that each name a fold, of which rows take one for each count."""

    n_cards: float
    n_folds: int
    seed: int

    @property
    def _folds(self) -> Indices:
        return _shuffled(int(min(self.n_cards, _DECK)), self.n_folds, self.seed)

    def folds_at(self, places: Indices) -> Indices:
        return self._folds[places % len(self._folds)]

    def n_of_fold(self, fold: int, start: float, cards: Vector) -> Vector:
        """Count this fold's cards in each of some successive hands."""
        of_fold = np.flatnonzero(self._folds == fold)
        rounds, places = np.divmod(start + np.append(0.0, cards.cumsum()), len(self._folds))
        return np.diff(rounds * len(of_fold) + np.searchsorted(of_fold, places))


def by_subject(deck: Deck, chunk: Chunk) -> Chunk:
    """Give all of a subject's spans one fold."""
    return with_column(chunk, FOLD, deck.folds_at(cast(Indices, subject_numbers(chunk))))


@dataclass(frozen=True)
class Clusters:
    """The clusters of some rows, each of which a fold takes whole."""

    labels_of: Callable[[Chunk], Categories]
    places: Mapping[str, int]

    @staticmethod
    def of(state: State, rows: UsableRows) -> Clusters | None:
        """Return None unless the rows name clusters, and the model can predict a new one.

        The subjects of repeated visits are such clusters.
        """
        row_design, new_rows = rows.row_design, state.fit.new_rows
        labels_of: Callable[[Chunk], Categories] = row_design.clusters_of
        if not (row_design.cluster and new_rows and new_rows.new_clusters):
            if (visits := state.design.visits) is None:
                return None
            labels_of = visits.subjects_of
        labels = rows.parts.fold(lambda chunk: labels_of(chunk).present(), operator.or_)
        return Clusters(labels_of, {label: k for k, label in enumerate(sorted(labels or ()))})

    def __len__(self) -> int:
        return len(self.places)

    def in_folds(self, count: int, seed: int, chunk: Chunk) -> Chunk:
        clusters = self.labels_of(chunk)
        places = np.array([self.places.get(label, -1) for label in clusters.labels], np.intp)
        return with_column(
            chunk, FOLD, Deck(len(self), count, seed).folds_at(places[clusters.codes])
        )


@dataclass(frozen=True)
class RowCounts:
    """The number of counts that each row has, so that folds can share a row of several."""

    design: Design
    weights: str | None
    copies: bool  # the weights are counts

    @property
    def name(self) -> str | None:
        """The column of the counts, once any trials are split by outcome."""
        if not self.copies:
            return None
        return trials.COUNT if self.design.has_trials else self.weights

    def n_cards(self, chunk: Chunk) -> int:
        if self.name is None:
            return len(chunk)
        return int(np.ceil(counts_of(self.design.by_outcome(chunk, self.weights), self.name)).sum())

    def in_folds(self, deck: Deck, chunk: Chunk, before: int) -> Chunk:
        """Give each row its fold. One of several counts is repeated, with each fold's share."""
        if self.name is None:
            return with_column(chunk, FOLD, deck.folds_at(before + np.arange(len(chunk))))
        chunk = self.design.by_outcome(chunk, self.weights)
        counts = counts_of(chunk, self.name)
        cards = np.ceil(counts)
        rows, folds, shares = [], [], []
        for fold in range(deck.n_folds):
            n_dealt = deck.n_of_fold(fold, before, cards)
            in_fold = np.flatnonzero(n_dealt)
            rows.append(in_fold)
            folds.append(np.full(len(in_fold), fold))
            shares.append(n_dealt[in_fold] * (counts[in_fold] / cards[in_fold]))
        places = np.concatenate(rows)
        order = np.argsort(places, kind="stable")
        chunk = with_column(chunk.take(places[order]), FOLD, np.concatenate(folds)[order])
        return with_column(chunk, self.name, np.concatenate(shares)[order])


@dataclass(frozen=True)
class Deal:
    """A shuffled deck for each class, or for events and for censored rows.

    A row takes one card for each count, in the order of the rows, so a row of weight 2 is dealt as
    two neighbours would be.
    """

    design: Design
    row_design: RowDesign
    n_folds: int
    seed: int
    # By each chunk's first place, the cards already taken of each deck.
    starts: Mapping[int, Vector]
    sizes: Vector

    @staticmethod
    def of(
        pieces: Parts[Chunk], design: Design, row_design: RowDesign, n_folds: int, seed: int
    ) -> Deal:
        """Count the cards that each piece takes. The pieces must have the column `PLACE`."""
        taken = pieces.fold(partial(_cards_taken, design, row_design), operator.or_) or {}
        ends = np.cumsum([taken[first] for first in sorted(taken)], axis=0)
        starts = {first: end - taken[first] for first, end in zip(sorted(taken), ends, strict=True)}
        return Deal(design, row_design, n_folds, seed, starts, ends[-1])

    @property
    def weights(self) -> str | None:
        return self.row_design.working_weights

    def weight_in_fold(self, fold: int, chunk: Chunk) -> Vector:
        """Return the weight of each row that is in this fold."""
        counts, decks = counts_of(chunk, self.weights), _decks(self.design, chunk)
        if (subjects := subject_numbers(chunk)) is not None:
            folds = Deck(self.sizes[0], self.n_folds, self.seed).folds_at(subjects)
            return counts * (folds == fold)
        cards = _cards(self.row_design, chunk)
        n_dealt = np.zeros(len(chunk))
        for deck in np.unique(decks):
            in_deck = decks == deck
            shuffled = Deck(self.sizes[deck], self.n_folds, self.seed)
            start = self.starts[_first(chunk)][deck]
            n_dealt[in_deck] = shuffled.n_of_fold(fold, start, cards[in_deck])
        return np.minimum(n_dealt / cards, 1.0) * counts


def _first(chunk: Chunk) -> int:
    return int(np.asarray(chunk.columns[PLACE])[0])


def _decks(design: Design, chunk: Chunk) -> Indices:
    """Return each row's deck: its class, or whether it is exact and not censored."""
    if (bounds := design.bounds(chunk)) is not None:
        return is_exact(bounds).astype(np.intp)
    return design.response(chunk) if design.classes else np.zeros(len(chunk), np.intp)


def _cards(row_design: RowDesign, chunk: Chunk) -> Vector:
    """Count each row's cards: one for each count, or just one if its weight is of another kind."""
    counts = counts_of(chunk, row_design.working_weights)
    return np.ceil(counts) if row_design.copies else np.ones(len(chunk))


def _cards_taken(design: Design, row_design: RowDesign, chunk: Chunk) -> dict[int, Vector]:
    if subject_numbers(chunk) is not None:  # one card for each subject, from one deck
        return {_first(chunk): np.array([is_first(chunk).sum()], np.float64)}
    cards, size = _cards(row_design, chunk), max(len(design.classes), 2)
    return {_first(chunk): np.bincount(_decks(design, chunk), cards, size).astype(np.float64)}


@lru_cache(maxsize=64)
def _shuffled(size: int, n_folds: int, seed: int) -> Indices:
    return np.random.default_rng(seed).permutation(size) % n_folds
