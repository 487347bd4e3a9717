"""Dealing the counts of rows to folds at random, so that every fold has its share of each class."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from linbayes.core.common.columns import Chunk
from linbayes.core.linalg.arrays import Indices, Matrix, Vector
from linbayes.core.summaries.bounds import is_exact
from linbayes.engine.parts import Parts
from linbayes.formula import trials
from linbayes.formula.design import Design
from linbayes.formula.weights import weights_of

# No column of a table can have these names, as names are stripped.
PLACE, FOLD = " place", " fold"
_DECK = 2**16  # counts, after which the deal repeats itself


def with_column(chunk: Chunk, name: str, values: Any) -> Chunk:
    return replace(chunk, columns={**chunk.columns, name: values})


def placed(chunk: Chunk, before: int) -> Chunk:
    return with_column(chunk, PLACE, before + np.arange(len(chunk)))


def counts_of(chunk: Chunk, weights: str | None) -> Vector:
    """Return the weights of rows whose trials have been split by outcome."""
    name = trials.COUNT if trials.COUNT in chunk.columns else weights
    return np.ones(len(chunk)) if name is None else weights_of(name, chunk)


@dataclass(frozen=True)
class Deal:
    """A shuffled deck for each class, or for events and for censored rows.

    A row takes one card for each count, in the order of the rows, so a row of weight 2 is dealt as
    two neighbours would be.
    """

    design: Design
    weights: str | None
    n_folds: int
    seed: int
    starts: Mapping[
        int, Vector
    ]  # by each chunk's first place, the cards already taken of each deck
    sizes: Vector

    @staticmethod
    def of(
        pieces: Parts[Chunk], design: Design, weights: str | None, n_folds: int, seed: int
    ) -> Deal:
        """The pieces must know their places."""
        taken = pieces.fold(partial(_cards_taken, design, weights), operator.or_) or {}
        ends = np.cumsum([taken[first] for first in sorted(taken)], axis=0)
        starts = {first: end - taken[first] for first, end in zip(sorted(taken), ends, strict=True)}
        return Deal(design, weights, n_folds, seed, starts, ends[-1])

    def held(self, fold: int, chunk: Chunk) -> Vector:
        """Return the weight of each row that is in this fold."""
        counts, decks = counts_of(chunk, self.weights), _decks(self.design, chunk)
        cards, held = np.ceil(counts), np.zeros(len(chunk))
        for deck in np.unique(decks):
            own, size = decks == deck, int(min(self.sizes[deck], _DECK))
            so_far = _dealt_so_far(size, self.n_folds, self.seed)[fold]
            edges = self.starts[_first(chunk)][deck] + np.append(0.0, cards[own].cumsum())
            rounds, places = np.divmod(edges, size)
            held[own] = np.diff(rounds * so_far[-1] + so_far[places.astype(np.intp)])
        return np.minimum(held / cards, 1.0) * counts


def _first(chunk: Chunk) -> int:
    return int(np.asarray(chunk.columns[PLACE])[0])


def _decks(design: Design, chunk: Chunk) -> Indices:
    bounds = design.bounds(chunk)
    return design.response(chunk) if bounds is None else is_exact(bounds).astype(np.intp)


def _cards_taken(design: Design, weights: str | None, chunk: Chunk) -> dict[int, Vector]:
    cards, size = np.ceil(counts_of(chunk, weights)), max(len(design.classes), 2)
    return {_first(chunk): np.bincount(_decks(design, chunk), cards, size).astype(np.float64)}


@lru_cache(maxsize=64)
def _dealt_so_far(size: int, n_folds: int, seed: int) -> Matrix:
    """Return for each fold how many of a deck's first 0, 1, ... cards are its."""
    folds = np.random.default_rng(seed).permutation(size) % n_folds
    return np.pad((folds == np.arange(n_folds)[:, None]).cumsum(axis=1), ((0, 0), (1, 0)))
