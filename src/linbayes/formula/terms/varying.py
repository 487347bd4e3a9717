"""`tv(x)` is a log hazard ratio that varies with time. Its mean over the events is a plain term."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from linbayes.common.arrays import Matrix, Vector, dense
from linbayes.common.columns import Chunk
from linbayes.core.priors.default import SLOPE_SD
from linbayes.core.summaries.event_spread import EventSpread
from linbayes.core.summaries.layout import OVER_TIME, SmoothColumns
from linbayes.core.summaries.varying import VaryingRatios
from linbayes.formula import evaluate
from linbayes.formula.evaluate import Extent
from linbayes.formula.expressions import Node, branch, column_node
from linbayes.formula.terms.category import Category
from linbayes.formula.terms.interaction import Piece
from linbayes.formula.terms.smooth import Smooth
from linbayes.formula.terms.term import Entries, Learned, Term, whole

_MOST_SPLINES = 30
# A test takes the directions of greatest variance. This factor puts a curve's trend among them.
_TREND_FIRST = 100.0
_DEFAULT_SPLINES = 10, 20  # between these, the cube root of the number of events


class Varying(Term):
    """This is x times a P-spline in time: a line, and bends whose scale τ is learned.

    A category has a curve for each level but its baseline. They share τ, and any two levels differ
    by a curve with the same prior. The columns are 0 in every row, as they depend on the time.
    """

    arguments = ("k",)
    basis = indexed = True

    @staticmethod
    def checked(options: dict[str, Any]) -> dict[str, Any]:
        if "k" in options:
            whole(options["k"], "k, the number of B-splines,", _MOST_SPLINES, 4)
        return options

    @staticmethod
    def implied(node: Node) -> list[tuple[Node, ...]]:
        return [node.children]

    @cached_property
    def category(self) -> Category | None:
        (x,) = self.node.children
        is_category = x.makes_category or evaluate.is_categorical(x, self.learned.kinds)
        return Category(x, self.learned) if is_category else None

    def range_checked_columns(self) -> list[str]:
        return []

    def measured(self) -> list[Node]:
        return [*(() if self.category else self.node.children), *super().measured()]

    def argument(self) -> None:
        return None

    @property
    def _events(self) -> EventSpread:
        assert self.learned.events is not None
        return self.learned.events

    @property
    def _extent(self) -> Extent:
        return self.learned.extents[self.node.children[0].text]

    @property
    def centre(self) -> float:
        """What is taken from each of x's columns. For a category it favours no level."""
        return 1 / self.category.width if self.category else self._extent.mean

    @property
    def n_curves(self) -> int:
        """The number of its curves, which is 0 until the times of the events are learned."""
        if self.learned.events is None:
            return 0
        return self.category.width - 1 if self.category else 1

    @cached_property
    def _smooth(self) -> Smooth:
        """The smooth of a time's position, which runs from 0 to 1."""
        default = np.clip(round(sum(self._events.counts) ** (1 / 3)), *_DEFAULT_SPLINES)
        time = column_node("time")
        node = branch("s(time)", "s", time, k=self.node.options.get("k", int(default)))
        extent = Extent(0.5, 0.5, 0.0, 1.0, len(self._events.times))
        return Smooth(node, Learned({}, {}, {time.text: extent}))

    def _uncentred(self, times: Vector) -> Matrix:
        positions = self._events.position(times)
        values, places, _ = self._smooth.at(positions, 0)
        bends = np.einsum("rs,rsb->rb", values, self._smooth.root[places])
        return np.column_stack([positions, bends])

    def functions(self, times: Vector) -> Matrix:
        """Return one curve's basis at these times. Each function's mean over the events is 0.

        The first is the line, whose sd over the events is 1.
        """
        at_events, counts = self._uncentred(np.array(self._events.times)), self._events.counts
        mean = np.average(at_events, axis=0, weights=counts)
        functions = self._uncentred(times) - mean
        functions[:, 0] /= math.sqrt(np.average((at_events[:, 0] - mean[0]) ** 2, weights=counts))
        return functions

    @property
    def n_functions(self) -> int:
        return 1 + self._smooth.root.shape[1]

    @property
    def width(self) -> int:
        return self.n_curves and self.n_curves * self.n_functions

    @property
    def filled(self) -> int:
        return 0

    def entries(self, chunk: Chunk) -> Entries:
        return Entries(np.zeros((len(chunk), 0)), np.zeros((1, 0), np.intp))

    @property
    def units(self) -> Matrix:
        """A root of the curves' prior covariance with each other, which is free of x's unit."""
        if self.category:
            return dense(np.linalg.cholesky((1 + np.eye(self.n_curves)) / 2))
        return np.array([[1 / (self._extent.sd or 1.0)]])

    def smooths(self, start: int) -> list[SmoothColumns]:
        """Return the prior. The lines have the weak prior of a slope, and come first."""
        if not self.width:
            return []
        line, bends = np.split(np.eye(self.n_functions), [1], axis=1)
        root = np.hstack([np.kron(self.units, SLOPE_SD * line), np.kron(self.units, bends)])
        name, columns = self.node.name, range(start, start + self.width)
        return [
            SmoothColumns(name, columns, root, (name,), (), kind=OVER_TIME, n_weak=self.n_curves)
        ]

    def tested(self) -> Matrix:
        """Return the sums of its coefficients that are 0 if no ratio varies, for a test.

        They are the curves at the events, in a form that no choice of baseline changes.
        """
        weights = np.sqrt(self._events.counts)[:, None]
        at_events = np.linalg.qr(weights * self.functions(np.array(self._events.times)), mode="r")
        at_events[0] *= _TREND_FIRST
        return dense(np.kron(np.linalg.inv(self.units), at_events))


def curves_of(pieces: Sequence[Piece]) -> list[tuple[Varying, int, int]]:
    """List each curve's term, its plain column in the design, and the first column of its own."""
    starts = {piece.owner[0].node: piece.start for piece in pieces if len(piece.owner) == 1}
    terms = [piece.owner[0] for piece in pieces if isinstance(piece.owner[0], Varying)]
    return [
        (term, starts[term.node.children[0]] + at, starts[term.node] + at * term.n_functions)
        for term in terms
        for at in range(term.n_curves)
    ]


def varying_ratios(pieces: Sequence[Piece], breaks: Sequence[float] | None) -> VaryingRatios | None:
    """Gather a design's curves. The periods are a baseline's pieces, if it has such `breaks`."""
    if not (curves := curves_of(pieces)):
        return None
    terms, sources, starts = zip(*curves, strict=True)
    events = terms[0].learned.events
    assert events is not None
    between = events.breaks() if breaks is None else np.array(breaks, float)
    return VaryingRatios(
        sources=np.array(sources),
        centres=np.array([term.centre for term in terms]),
        first_column=starts[0],
        owners=np.repeat(np.arange(len(terms)), [term.n_functions for term in terms]),
        basis=np.hstack([events.by_period(term.functions, between) for term in terms]),
        breaks=between,
    )
