"""`s(x)` is a cubic P-spline. Its straight part is a plain term, and this is what bends."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from linbayes.common import checks
from linbayes.common.arrays import Indices, Matrix, Vector
from linbayes.common.columns import Chunk
from linbayes.core.summaries.layout import SmoothColumns
from linbayes.errors import InputError
from linbayes.formula import evaluate
from linbayes.formula.evaluate import Extent
from linbayes.formula.expressions import Node
from linbayes.formula.knots import SmoothRank
from linbayes.formula.terms.category import Category
from linbayes.formula.terms.continuation import N_POINTS, UNLEARNED_ENDS, Continuation
from linbayes.formula.terms.term import Entries, Term, numbers_as_entries, whole

MOST_KNOTS = 320
_MOST_OWN_SCALES = 8  # levels; more of them share one scale, as each costs a dimension to integrate
_RANK_LINE = 3.0  # in units of τ: the next in the series of the bends' own sds
# The sd of a grown basis's second differences, in units of τ. A fast wave gives τ two modes, and
# this starts the search on the side of the one that follows the rows.
_GROWN_BEND = 3.0
# How many of a rough smooth's slowest bends keep a larger prior sd. There are two to a turn. Beside
# a cycle the fast bends may hold nothing, and they must not then drag down the others' τ.
_SLOW_BENDS, _SLOW_BENDS_BESIDE_CYCLE = 7, 16
_CYCLE_SD = 60.0  # of that cycle's amplitude, in units of τ
_STRETCHES = (1 / 17, 1 / 7, 1 / 3, 2 / 3)  # of the knots, over which an end's trend may be taken
_DIRECTIONS = {"increasing": 1, "decreasing": -1}
_CHORD, _SHORTEST_CHORD = 0.1, 3  # a share of the knots, and a number of them
# The four B-splines that cover an interval, by the power of the position within it.
_CUBICS = np.array([[1, -3, 3, -1], [4, 0, -6, 3], [1, 3, 3, -3], [0, 0, 0, 1]]) / 6


class Smooth(Term):
    """A smooth is k cubic B-splines whose coefficients' second differences are penalised.

    This is the P-spline of Eilers and Marx, with the penalty as a Gaussian prior of scale τ. A
    "bend" is an eigenvector of that penalty. With `by` there is a curve for each level, and with
    `period` the curve is cyclic. A `shape` leaves the columns and the prior as they are, and is
    imposed on the posterior.
    """

    arguments = ("k", "by", "period", "shape")
    basis = indexed = True
    most_splines = MOST_KNOTS

    @staticmethod
    def checked(options: dict[str, Any]) -> dict[str, Any]:
        options = options | {"k": options.get("k", 20), "grows": "k" not in options}
        whole(options["k"], "k, the number of B-splines,", MOST_KNOTS, 4)
        if "period" in options:
            checks.number("period", options["period"], strict=True)
        if "shape" in options:
            checks.choice("shape", options["shape"], tuple(_DIRECTIONS))
            if "period" in options:
                raise InputError("a curve that repeats can't keep a shape. Drop period or shape.")
        return options

    @staticmethod
    def implied(node: Node) -> list[tuple[Node, ...]]:
        """List the unpenalised terms: a line unless it is cyclic, and each level's own."""
        x, *by = node.children
        levels = [tuple(by)] if by else []
        return levels if "period" in node.options else [(x,), *levels, *((x, g) for g in by)]

    def range_checked_columns(self) -> list[str]:
        return [] if self.period else self.node.children[0].columns()

    def measured(self) -> list[Node]:
        return [self.node.children[0], *super().measured()]

    def smoothed(self) -> list[Node]:
        return [] if self.period else [self.node.children[0]]

    @property
    def period(self) -> float | None:
        return self.node.options.get("period")

    @property
    def direction(self) -> int:
        """1 if it may only rise, -1 if it may only fall, and otherwise 0."""
        return _DIRECTIONS.get(self.node.options.get("shape", ""), 0)

    @property
    def extent(self) -> Extent:
        return self.learned.extents[self.node.children[0].text]

    @property
    def by(self) -> Category | None:
        """The category whose levels each have a curve, if there is one."""
        return next((Category(node, self.learned) for node in self.node.children[1:]), None)

    @property
    def k(self) -> int:
        """The number of B-splines: at most two a distinct value, and 0 if nothing can bend."""
        distinct = self.extent.distinct
        if distinct <= (1 if self.period else 2):
            return 0
        return self._grown_size or int(min(self.node.options["k"], 2 * distinct))

    @property
    def _grown_size(self) -> int | None:
        return self.learned.basis_sizes.get(self.node.text)

    @property
    def grows(self) -> bool:
        """Whether a fit may give it more splines."""
        return bool(self.node.options["grows"] and self.k)

    @property
    def is_rough(self) -> bool:
        """Whether its fast bends all have the prior sd τ, which otherwise falls as they quicken."""
        return self.node.text in self.learned.rough_smooths

    def sized(self, k: int) -> Smooth:
        """Return this smooth as it would be, had it grown to k splines."""
        return replace(self, learned=replace(self.learned, basis_sizes={self.node.text: k}))

    @property
    def _stretches(self) -> tuple[float, ...]:
        """The shares of the knots that an end's trend may span. Only a grown smooth has any."""
        is_continued = self._grown_size and not (self.period or self.direction)
        return self.node.options.get("stretches", _STRETCHES) if is_continued else ()

    @cached_property
    def continuation(self) -> Continuation | None:
        """How it goes on beyond its range, unless that is along its tangent."""
        if not self._stretches:
            return None
        shares = np.linspace(0, 1, N_POINTS)
        grid = self.grid(N_POINTS)
        x = np.interp(shares, self.share(grid), self._within_range(grid))
        values, places, _ = b_splines(shares, self.k, cyclic=False)
        splines = np.zeros((N_POINTS, self.k))
        np.put_along_axis(splines, places, values, axis=1)
        cycles = self.learned.rough_smooths.get(self.node.text, 0.0) if self.rank is None else 0.0
        return Continuation(x, splines, self._stretches, cycles)

    def _within_range(self, x: Vector) -> Vector:
        """Rescale x so that its training range runs from 0 to 1."""
        return (x - self.extent.low) / (self.extent.high - self.extent.low)

    def extended(self, root: Matrix) -> Matrix:
        """Return a root of the prior covariance of a curve's columns, from the B-splines' root."""
        return root if self.continuation is None else self.continuation.extended(root)

    @property
    def n_columns(self) -> int:
        """The number of one curve's columns: its B-splines, and those that continue it."""
        return self.k + (self.continuation.n_columns if self.continuation else 0)

    @property
    def width(self) -> int:
        return self.n_columns * (self.by.width if self.by else 1)

    @property
    def filled(self) -> int:
        return 4

    @cached_property
    def rank(self) -> SmoothRank | None:
        """The scale on which the knots are even if the rows crowd together, and otherwise None."""
        extent = self.extent
        few_values = extent.distinct <= self.node.options["k"] and not self._grown_size
        if self.period or not extent.quantiles or few_values:
            return None
        return SmoothRank(extent.quantiles)

    def grid(self, n: int) -> Vector:
        """Return n points over the range or one period, which lie closer where the knots do."""
        low = self.extent.low
        if self.rank is None:
            return np.linspace(low, low + self.period if self.period else self.extent.high, n)
        known = np.unique(self.rank.quantiles)
        return np.interp(np.linspace(0, len(known) - 1, n), np.arange(len(known)), known)

    def argument(self) -> Node:
        return self.node.children[0]

    def pace(self, x: Vector) -> Vector | float:
        if self.rank is not None:
            return self.k * self.rank.slope(x)
        return self.k / (self.period or self.extent.high - self.extent.low or 1.0)

    @cached_property
    def root(self) -> Matrix:
        """A root R of the prior covariance of one curve's B-spline coefficients, for τ = 1.

        The coefficients are τ R z, with z standard normal. With D the matrix of second differences,
        R Rᵀ starts as the pseudo-inverse of the penalty DᵀD, and is then scaled. R has k rows, and
        its columns are orthogonal but for those of a cycle.
        """
        k = self.k
        identity = np.eye(k)
        root = np.zeros((k, 0))
        cycles = self.learned.rough_smooths.get(self.node.text)
        if k:
            wrapped = np.vstack([identity, identity[:2]]) if self.period else identity
            _, singular_values, right = np.linalg.svd(
                np.diff(wrapped, 2, axis=0), full_matrices=False
            )
            rank = k - (1 if self.period else 2)
            root = right[:rank].T / singular_values[:rank]  # the pseudo-inverse, up to a rotation
            if self.is_rough:
                n_slow = _SLOW_BENDS_BESIDE_CYCLE if cycles else _SLOW_BENDS
                root *= np.maximum(singular_values[:rank], singular_values[max(rank - n_slow, 0)])
            else:
                root *= _GROWN_BEND if self._grown_size else math.sqrt(k) / np.linalg.norm(root)
        if self.rank is not None:  # a line in the rank is a bend in x, which no plain term gives
            line = np.arange(k) - (k - 1) / 2
            size = np.linalg.norm(root) / math.sqrt(k) if self._grown_size else 1.0
            root = np.column_stack([root, _RANK_LINE * size * line / line.std()])
        if cycles:
            angles = math.tau * cycles * np.arange(k) / (k if self.period else k - 3)
            waves = _CYCLE_SD * np.column_stack([np.cos(angles), np.sin(angles)])
            # A drift in the wave lets the rows correct its frequency and amplitude.
            root = np.hstack([root, waves, waves * np.linspace(-1, 1, k)[:, None]])
        return root

    def smooths(self, start: int) -> list[SmoothColumns]:
        """Return the prior of each level's curve. Up to a few levels each have their own τ."""
        k = self.n_columns
        name = self.node.name
        root = self.extended(self.root)
        names = [f"{name}[{level}]" for level in self.by.levels] if self.by else [name]
        return [
            SmoothColumns(
                curve_name,
                range(start + at * k, start + (at + 1) * k),
                root,
                (curve_name if len(names) <= _MOST_OWN_SCALES else name,),
                () if self.period else (self.node.children[0].name,),
            )
            for at, curve_name in enumerate(names)
        ]

    def entries(self, chunk: Chunk) -> Entries:
        x = evaluate.term_values(self.node.children[0], chunk, self.learned.extents)
        return self.at(x, self.by.entries(chunk).places[:, 0] if self.by else 0)

    def factors_at(self, x: Vector, level: int) -> dict[Node, Entries]:
        """Return the entries at these x, in one level, of the smooth and the factors it implies."""
        line, *by = self.node.children
        entries = {self.node: self.at(x, level), line: numbers_as_entries(x)}
        for category in by:
            entries[category] = Entries(np.ones((len(x), 1)), np.full((len(x), 1), level))
        return entries

    def share(self, x: Vector) -> Vector:
        """Return how far along the knots each value lies, from 0 at the first to 1 at the last."""
        low, high = self.extent.low, self.extent.high
        if self.period:
            return np.mod((x - low) / self.period, 1.0)
        return (x - low) / (high - low) if self.rank is None else self.rank(x)

    def at(self, x: Vector, levels: Indices | int) -> Entries:
        """Evaluate the basis at x, in the columns of each row's level of `by`."""
        if not self.k:
            return Entries(np.zeros((len(x), 0)), np.zeros((1, 0), np.intp))
        share = self.share(x)
        entries = b_splines(share, self.k, cyclic=bool(self.period))
        if self.continuation is not None and (past := np.abs(share - share.clip(0, 1))).any():
            choices = self.learned.continuations.get(self.node.text, UNLEARNED_ENDS)
            entries = self.continuation.entries(
                entries, self._within_range(x), past * (self.k - 3), choices
            )
        elif self.direction and self._grown_size and (share != share.clip(0, 1)).any():
            entries = _along_chords(share, self.k)
        values, places, _ = entries
        return Entries(values, (places.T + self.n_columns * levels).T if self.by else places)


def _along_chords(share: Vector, k: int) -> Entries:
    """Return B-splines that go on beyond each end with the mean slope of their last stretch.

    On fine knots a tangent follows the last wiggle. A chord doesn't, and it keeps a curve monotone.
    """
    within = share.clip(0, 1)
    values, places, _ = b_splines(within, k, cyclic=False)
    length = max(round(_CHORD * (k - 3)), _SHORTEST_CHORD)
    chords = np.abs(share - within) * (k - 3) / length
    is_upper = share > 0.5
    values[np.arange(len(share)), np.where(is_upper, 2, 1)] += chords  # the B-spline at that end
    inner = np.where(is_upper, places[:, 2] - length, places[:, 1] + length)
    return Entries(np.column_stack([values, -chords]), np.column_stack([places, inner]))


def b_splines(share: Vector, k: int, *, cyclic: bool) -> Entries:
    """Return the four of k cubic B-splines, on even knots from 0 to 1, that cover each share."""
    n_intervals = k if cyclic else k - 3
    position = share * n_intervals
    inside = np.clip(position, 0, n_intervals)
    interval = np.minimum(inside.astype(np.intp), n_intervals - 1)
    t = inside - interval
    powers = np.ones((4, len(share)))
    for degree in range(1, 4):
        np.multiply(powers[degree - 1], t, out=powers[degree])
    if (beyond := position - inside).any():  # it goes on along its tangent
        powers[1:] += np.arange(1, 4)[:, None] * powers[:-1] * beyond
    places = interval + np.arange(4)[:, None]
    return Entries((_CUBICS @ powers).T, (places % k if cyclic else places).T)
