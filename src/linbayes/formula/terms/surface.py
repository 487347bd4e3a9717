"""Smooths of two numbers: the surface `te(x, z)`, and the varying slope `s(x):z`."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.linalg import null_space

from linbayes.common.arrays import Matrix, Vector, dense
from linbayes.common.columns import Chunk
from linbayes.core.summaries.layout import SmoothColumns
from linbayes.errors import InputError
from linbayes.formula.expressions import Node, branch
from linbayes.formula.terms.smooth import MOST_KNOTS, Smooth
from linbayes.formula.terms.term import Entries, Term, numbers_as_entries, whole

_MOST_KNOTS = 50  # in each direction
_STRETCHES = (1 / 3,)  # one alone, as each multiplies the columns; see `Continuation`


def _centred(node: Node) -> Node:
    return branch(f"center({node.text})", "center", node)


class Product(Term):
    """Of two numbers, by way of one term for each."""

    basis = indexed = True

    def measured(self) -> list[Node]:
        return [node for part in self.parts() for node in part.measured()]

    def smoothed(self) -> list[Node]:
        return [node for part in self.parts() for node in part.smoothed()]

    def ranged(self) -> list[str]:
        return [name for part in self.parts() for name in part.ranged()]

    @property
    def width(self) -> int:
        return math.prod(part.width for part in self.parts())

    @property
    def filled(self) -> int:
        return math.prod(part.filled for part in self.parts())

    def entries(self, chunk: Chunk) -> Entries:
        return self._product(*(part.entries(chunk) for part in self.parts()))

    def _product(self, first: Entries, second: Entries) -> Entries:
        shape = first.values.shape[1] * second.values.shape[1], len(first.values)
        values = second.values.T[:, None] * first.values.T
        places = self.parts()[0].width * second.places.T[:, None] + first.places.T
        return Entries(
            values.reshape(shape).T, np.broadcast_to(places, values.shape).reshape(shape).T
        )


class Surface(Product):
    """Each direction has the B-splines of `s`, and a smoothness of its own."""

    arguments, n_inputs = ("k",), 2
    most_splines = _MOST_KNOTS

    @staticmethod
    def checked(options: dict[str, Any]) -> dict[str, Any]:
        options = options | {"k": options.get("k", 8), "grows": "k" not in options}
        whole(options["k"], "k, the number of B-splines in each direction,", _MOST_KNOTS, 4)
        return options

    @staticmethod
    def implied(node: Node) -> list[tuple[Node, ...]]:
        return [*((each,) for each in node.children), tuple(map(_centred, node.children))]

    @cached_property
    def margins(self) -> list[Smooth]:
        text, options = self.node.text, {**self.node.options, "stretches": _STRETCHES}
        nodes = (branch(f"{text} along {x.text}", "s", x, **options) for x in self.node.children)
        return [Smooth(node, self.learned) for node in nodes]

    def parts(self) -> list[Term]:
        return list(self.margins)

    def smooths(self, start: int) -> list[SmoothColumns]:
        for margin, other in (self.margins, self.margins[::-1]):
            if not margin.k:
                few, many = margin.argument().text, other.argument().text
                raise InputError(
                    f"{self.node.text} needs at least three values of {few}. With two, write "
                    f"s({many}, by={few})."
                )
        (first, across), (second, along) = (_eigenbasis(each) for each in self.margins)
        shares = np.column_stack([np.tile(across, len(along)), np.repeat(along, len(across))])
        bends, (x, z) = shares.any(axis=1), self.node.children
        return [
            SmoothColumns(
                self.node.name,
                range(start, start + self.width),
                dense(np.kron(second, first))[:, bends],
                tuple(f"{self.node.name} along {each.name}" for each in (x, z)),
                (x.name, z.name, _centred(x).name),
                shares[bends],
            )
        ]

    def grid(self, n: int) -> Matrix:
        """About 2n points, with a column for each direction."""
        sides = np.meshgrid(*(margin.grid(math.isqrt(2 * n)) for margin in self.margins))
        return np.column_stack([side.ravel() for side in sides])

    def factors_at(self, points: Matrix, level: int) -> dict[Node, Entries]:
        pairs = list(zip(self.margins, points.T, strict=True))
        found = {self.node: self._product(*(margin.at(x, 0) for margin, x in pairs))}
        for margin, x in pairs:
            found[margin.argument()] = numbers_as_entries(x)
            found[_centred(margin.argument())] = numbers_as_entries(x - margin.extent.mean)
        return found


def _eigenbasis(margin: Smooth) -> tuple[Matrix, Vector]:
    """Of a smooth's penalty, with its eigenvalues."""
    sds, flat = np.linalg.norm(margin.root, axis=0), null_space(margin.root.T)
    basis = margin.extended(np.hstack([flat, margin.root / sds]))
    unknown = np.ones(basis.shape[1] - flat.shape[1] - len(sds))
    return basis, np.concatenate([np.zeros(flat.shape[1]), sds**-2, unknown])


class VaryingSlope(Product):
    """A number times a constant and a smooth. Its node's children are the smooth's x, and z."""

    most_splines = MOST_KNOTS

    @staticmethod
    def node_of(smooth: Node, z: Node) -> Node:
        return branch(f"{smooth.text}:{z.text}", "s:", *smooth.children, z, **smooth.options)

    @staticmethod
    def implied(node: Node) -> list[tuple[Node, ...]]:
        x, z = node.children
        return [(z,)] if "period" in node.options else [(z,), (x, z)]

    @cached_property
    def curve(self) -> Smooth:
        return Smooth(replace(self.node, children=self.node.children[:1]), self.learned)

    @property
    def _square(self) -> Node:
        z = self.node.children[1]
        return branch(f"({z.text}) ** 2", "**", z, Node("2", "number", value=2.0))

    def parts(self) -> list[Term]:
        return [self.curve, Term(self.node.children[1], self.learned)]

    def measured(self) -> list[Node]:
        return [*super().measured(), self._square]

    def smooths(self, start: int) -> list[SmoothColumns]:
        (own,), size = self.curve.smooths(start), self.learned.extents[self._square.text].mean
        lines = tuple(":".join(node.name for node in term) for term in self.implied(self.node))
        return [replace(own, root=own.root / math.sqrt(size or 1.0), lines=lines)]

    def grid(self, n: int) -> Vector:
        return self.curve.grid(n)

    def factors_at(self, x: Vector, level: int) -> dict[Node, Entries]:
        """For a z of 1, which gives the slope."""
        return self.curve.factors_at(x, 0) | {self.node.children[1]: numbers_as_entries(1 + 0 * x)}


Smoothing = Smooth | Surface | VaryingSlope
