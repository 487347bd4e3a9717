"""The smooths of two numbers are the surface `te(x, z)` and the varying slope `s(x):z`."""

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
    """This is a tensor product of two terms, each of which is a function of one number."""

    basis = indexed = True

    def measured(self) -> list[Node]:
        return [node for part in self.parts() for node in part.measured()]

    def smoothed(self) -> list[Node]:
        return [node for part in self.parts() for node in part.smoothed()]

    def range_checked_columns(self) -> list[str]:
        return [name for part in self.parts() for name in part.range_checked_columns()]

    @property
    def width(self) -> int:
        return math.prod(part.width for part in self.parts())

    @property
    def filled(self) -> int:
        return math.prod(part.filled for part in self.parts())

    def entries(self, chunk: Chunk) -> Entries:
        return self._product(*(part.entries(chunk) for part in self.parts()))

    def _product(self, first: Entries, second: Entries) -> Entries:
        """Return the row-wise Kronecker product, with the first part's columns changing fastest."""
        shape = first.values.shape[1] * second.values.shape[1], len(first.values)
        values = second.values.T[:, None] * first.values.T
        places = self.parts()[0].width * second.places.T[:, None] + first.places.T
        return Entries(
            values.reshape(shape).T, np.broadcast_to(places, values.shape).reshape(shape).T
        )


class Surface(Product):
    """A surface is a tensor-product P-spline, with a smoothness τ for each direction."""

    arguments, n_inputs = ("k",), 2
    most_splines = _MOST_KNOTS

    @staticmethod
    def checked(options: dict[str, Any]) -> dict[str, Any]:
        options = options | {"k": options.get("k", 8), "grows": "k" not in options}
        whole(options["k"], "k, the number of B-splines in each direction,", _MOST_KNOTS, 4)
        return options

    @staticmethod
    def implied(node: Node) -> list[tuple[Node, ...]]:
        """List the unpenalised terms: x, z, and the product of the two once they are centred."""
        return [*((child,) for child in node.children), tuple(map(_centred, node.children))]

    @cached_property
    def margins(self) -> list[Smooth]:
        """The smooth along each of the two directions."""
        text = self.node.text
        options = {**self.node.options, "stretches": _STRETCHES}
        nodes = (branch(f"{text} along {x.text}", "s", x, **options) for x in self.node.children)
        return [Smooth(node, self.learned) for node in nodes]

    def parts(self) -> list[Term]:
        return list(self.margins)

    def smooths(self, start: int) -> list[SmoothColumns]:
        """Return the surface's prior, in the Kronecker product of the margins' eigenbases.

        A direction with the eigenvalues λ₁ and λ₂ has the precision λ₁ / τ₁² + λ₂ / τ₂². Those in
        which both are 0 are left to the plain terms.
        """
        for margin, other in (self.margins, self.margins[::-1]):
            if not margin.k:
                few, many = margin.argument().text, other.argument().text
                raise InputError(
                    f"{self.node.text} needs at least three values of {few}. With two, write "
                    f"s({many}, by={few})."
                )
        (first, first_eigenvalues), (second, second_eigenvalues) = map(_eigenbasis, self.margins)
        shares = np.column_stack(
            [
                np.tile(first_eigenvalues, len(second_eigenvalues)),
                np.repeat(second_eigenvalues, len(first_eigenvalues)),
            ]
        )
        is_penalised = shares.any(axis=1)
        x, z = self.node.children
        return [
            SmoothColumns(
                self.node.name,
                range(start, start + self.width),
                dense(np.kron(second, first))[:, is_penalised],
                tuple(f"{self.node.name} along {axis.name}" for axis in (x, z)),
                (x.name, z.name, _centred(x).name),
                shares[is_penalised],
            )
        ]

    def grid(self, n: int) -> Matrix:
        """Return a square grid of about 2n points, with a column for each direction."""
        sides = np.meshgrid(*(margin.grid(math.isqrt(2 * n)) for margin in self.margins))
        return np.column_stack([side.ravel() for side in sides])

    def factors_at(self, points: Matrix, level: int) -> dict[Node, Entries]:
        """Return the entries at these points of the surface and of the factors that it implies."""
        pairs = list(zip(self.margins, points.T, strict=True))
        entries = {self.node: self._product(*(margin.at(x, 0) for margin, x in pairs))}
        for margin, x in pairs:
            entries[margin.argument()] = numbers_as_entries(x)
            entries[_centred(margin.argument())] = numbers_as_entries(x - margin.extent.mean)
        return entries


def _eigenbasis(margin: Smooth) -> tuple[Matrix, Vector]:
    """Return the eigenvectors of a smooth's penalty, by column, and their eigenvalues.

    The unpenalised ones come first. The unknown fine parts of a continuation come last, with
    eigenvalues of 1.
    """
    sds = np.linalg.norm(margin.root, axis=0)
    flat = null_space(margin.root.T)
    basis = margin.extended(np.hstack([flat, margin.root / sds]))
    unknown = np.ones(basis.shape[1] - flat.shape[1] - len(sds))
    return basis, np.concatenate([np.zeros(flat.shape[1]), sds**-2, unknown])


class VaryingSlope(Product):
    """A varying coefficient is z times a smooth of x. Its node's children are x and z."""

    most_splines = MOST_KNOTS

    @staticmethod
    def node_of(smooth: Node, z: Node) -> Node:
        """Return the one node that stands for the product s(x):z."""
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
        """Return the curve's prior over z's root mean square, so that τ is free of z's unit."""
        (prior,) = self.curve.smooths(start)
        mean_square = self.learned.extents[self._square.text].mean
        lines = tuple(":".join(node.name for node in term) for term in self.implied(self.node))
        return [replace(prior, root=prior.root / math.sqrt(mean_square or 1.0), lines=lines)]

    def grid(self, n: int) -> Vector:
        return self.curve.grid(n)

    def factors_at(self, x: Vector, level: int) -> dict[Node, Entries]:
        """Return the factors' entries at these x and at z = 1, where the term is the slope."""
        return self.curve.factors_at(x, 0) | {self.node.children[1]: numbers_as_entries(1 + 0 * x)}


Smoothing = Smooth | Surface | VaryingSlope
