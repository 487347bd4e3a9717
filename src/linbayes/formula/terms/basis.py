"""`poly`, `gauss` and `sigmoid` each expand one number into several basis functions."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from linbayes.common.arrays import Matrix, Vector
from linbayes.common.columns import Chunk
from linbayes.core.linalg.bumps import MAX_BUMPS, MAX_DEGREE, bumps, place_bumps
from linbayes.errors import InputError
from linbayes.formula import evaluate
from linbayes.formula.evaluate import Extent
from linbayes.formula.expressions import Node
from linbayes.formula.powers import Powers
from linbayes.formula.terms.term import Entries, Term, whole


class Basis(Term, ABC):
    """A basis has one dense column for each of its functions of one number."""

    basis = True

    def measured(self) -> list[Node]:
        return [self.node.children[0], *super().measured()]

    def argument(self) -> Node:
        return self.node.children[0]

    def pace(self, x: Vector) -> Vector | float:
        return self.width / (self.extent.high - self.extent.low or 1.0)

    @property
    def extent(self) -> Extent:
        return self.learned.extents[self.node.children[0].text]

    @abstractmethod
    def functions(self, x: Vector) -> Matrix:
        """Evaluate the basis functions as they are reported, in an array of (rows, width)."""

    def _fitted(self, x: Vector) -> tuple[Matrix, Matrix | None]:
        """Return the columns that are fitted, and what rounding took from them if that is known."""
        return self.functions(x), None

    def entries(self, chunk: Chunk) -> Entries:
        values, low = self._fitted(
            evaluate.term_values(self.node.children[0], chunk, self.learned.extents)
        )
        evaluate.require_finite(self.node, values, chunk)
        return Entries(values, np.arange(self.width)[None], low)


class Polynomial(Basis):
    """`poly(x, degree)` is the raw powers x, x², ..., which may be fitted about a centre."""

    arguments = ("degree",)
    whitened = True

    @staticmethod
    def checked(options: dict[str, Any]) -> dict[str, Any]:
        whole(options.get("degree"), "the degree", MAX_DEGREE, least=0)
        return options

    @property
    def width(self) -> int:
        return int(self.node.options["degree"])

    @property
    def degree(self) -> int:
        return self.width

    def recoding(self, start: int) -> Powers:
        if self.node in self.learned.centred:
            return Powers.centred(start, self.width, self.extent)
        return Powers(start, self.width, self.origin or 0.0)

    def functions(self, x: Vector) -> Matrix:
        return Powers(0, self.width).columns(x)[0]

    def _fitted(self, x: Vector) -> tuple[Matrix, Matrix]:
        return self.recoding(0).columns(x)


class Bumps(Basis):
    """`gauss(x, n)` and `sigmoid(x, n)` are n bumps or steps, by default even over x's range."""

    arguments = ("n", "centres", "width")

    @staticmethod
    def checked(options: dict[str, Any]) -> dict[str, Any]:
        """Take a count or a list of centres as the first argument, and check that they agree."""
        options = dict(options)
        if isinstance(options.get("n"), list) and "centres" not in options:
            options["centres"] = options.pop("n")
        centres = options.get("centres")
        if centres is not None and not isinstance(centres, list):
            raise InputError("centres must be a list, such as [0, 5, 10].")
        count = options.setdefault("n", None if centres is None else len(centres))
        whole(count, "the number of basis functions", MAX_BUMPS)
        if centres is not None and count != len(centres):
            raise InputError(f"there are {len(centres)} centres for {count} basis functions.")
        return options

    @property
    def width(self) -> int:
        return int(self.node.options["n"])

    def functions(self, x: Vector) -> Matrix:
        placed = place_bumps(self.extent.low, self.extent.high, **self.node.options)
        return bumps("gauss" if self.node.op == "gauss" else "sigmoid", x, *placed)

    def pace(self, x: Vector) -> Vector | float:
        return 1 / place_bumps(self.extent.low, self.extent.high, **self.node.options)[1]
