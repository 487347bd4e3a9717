"""The design of a curve, which joins a design for each parameter that has a formula."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from linbayes.common.arrays import Matrix, Vector, dense
from linbayes.common.columns import Chunk
from linbayes.core.families.curves.named import NamedCurve
from linbayes.core.families.curves.tangent import (
    Curve,
    CurveBlock,
    CurveLayout,
    CurveParameter,
    CurvePoint,
)
from linbayes.core.summaries.layout import (
    Grouping,
    Layout,
    SmoothColumns,
    TermColumns,
    labelled,
)
from linbayes.errors import InputError
from linbayes.formula import evaluate
from linbayes.formula.curves.parser import CurveFormula, parse_curve
from linbayes.formula.design import Design
from linbayes.formula.expressions import Node
from linbayes.formula.parser import parse
from linbayes.formula.terms.term import Entries, Term


@dataclass(frozen=True)
class Input(Term):
    """One number that a curve reads from the rows."""

    low: float = 0.0  # these three are of the training rows
    least_positive: float = 1.0
    high: float = 1.0
    is_dose: bool = False

    def pace(self, x: Vector) -> Vector | float:
        """Step by a share of each value, since doses span decades, but never of over their span."""
        span = (self.high - self.low) or abs(self.high) or 1.0
        least = self.least_positive if self.low >= 0 else 1e-2 * span
        return 1 / np.clip(np.abs(x), min(least, span), span)

    def in_logs(self, x: Vector) -> Vector:
        """Return the logs of some doses, with 0 a little way below the least of the others."""
        return np.log(np.maximum(x, 0.0) + self.least_positive / 10)


@dataclass(frozen=True)
class Inputs(Term):
    """The factor that stands for a curve's inputs. It has no columns of its own."""

    ranges: Matrix | None = field(default=None, compare=False)  # as `CurvePoint.input_ranges`
    are_doses: bool = False

    def argument(self) -> None:
        return None

    def parts(self) -> list[Term]:
        if self.ranges is None:
            return [Input(node, self.learned) for node in self.node.children]
        pairs = zip(self.node.children, self.ranges.tolist(), strict=True)
        return [
            Input(node, self.learned, low, least, high, self.are_doses)
            for node, (low, least, high) in pairs
        ]

    def entries(self, chunk: Chunk) -> Entries:
        extents = self.learned.extents
        values = [evaluate.term_values(node, chunk, extents) for node in self.node.children]
        return Entries(np.array(values).T, np.arange(len(values))[None])


def names_in(key: str) -> list[str]:
    """Return the parameters that share one entry of `parameters`, as in "ka + clearance"."""
    return [name.strip() for name in key.split("+")]


@dataclass(frozen=True)
class CurveDesign(Design):
    """A design whose columns are tangent to a curve, at the `point` that its fit found."""

    start: dict[str, float] = field(default_factory=dict)
    parameters: dict[str, str] = field(default_factory=dict)  # formulas, from their "~" on
    point: CurvePoint | None = field(default=None, compare=False)

    @staticmethod
    def of(design: Design, **more: object) -> CurveDesign:
        """Return a plain design as a curve's, with these further fields."""
        return CurveDesign(**_plain_fields(design) | more)  # type: ignore[arg-type]

    def at(self, point: CurvePoint) -> CurveDesign:
        """Return a design that had no point at this one, without parsing its formulas again."""
        design = replace(self, point=point)
        vars(design).update(
            formula=self.formula,
            of_parameters=self.of_parameters,
            of_further=self.of_further,
            layout=self.layout.at(point),
        )
        return design

    @property
    def heading(self) -> str:
        return "; ".join([self.text, *map(" ".join, self.parameters.items())])

    @cached_property
    def _right_sides(self) -> dict[str, str]:
        """The formula of each parameter that has one."""
        return {name: text for key, text in self.parameters.items() for name in names_in(key)}

    @cached_property
    def formula(self) -> CurveFormula:
        """The parsed curve, which holds the random effects of every other formula."""
        main = parse_curve(self.text, self.columns, tuple(self.start))
        varying = []
        for label, text in (self._right_sides | self.further).items():
            other = parse(f"{main.responses[0].text} {text}", self.columns, self.not_in_dot)
            varying += [replace(effect, label=label) for effect in other.varying]
        distinct = (effect for effect in varying if effect.grouping.name not in self.redundant)
        return replace(main, varying=tuple(distinct)) if varying else main

    def _designs(self, right_sides: Mapping[str, str]) -> dict[str, Design]:
        response = self.formula.responses[0].text
        shared = {"further": {}, "is_further": True}
        return {
            name: Design(**_plain_fields(self) | shared | {"text": f"{response} {text}"})  # type: ignore[arg-type]
            for name, text in right_sides.items()
        }

    @cached_property
    def of_further(self) -> dict[str, Design]:
        return self._designs(self.further)

    @cached_property
    def of_parameters(self) -> dict[str, Design]:
        """The design of each parameter that has a formula."""
        return self._designs(self._right_sides)

    @cached_property
    def _own_factors(self) -> dict[Node, Term]:
        terms, node = super()._own_factors, self.formula.node
        ranges = None if self.point is None else self.point.input_ranges
        return terms | {node: Inputs(node, terms[node].learned, ranges, self.of_doses)}

    @property
    def of_doses(self) -> bool:
        """Whether it is a named curve of doses, which are never negative."""
        function = self.formula.function
        return isinstance(function, NamedCurve) and function.of_doses

    @cached_property
    def factors(self) -> dict[Node, Term]:
        terms = dict(self._own_factors)
        for design in (*self.of_parameters.values(), *self.of_further.values()):
            terms |= {node: term for node, term in design.factors.items() if node not in terms}
        return terms

    def with_terms(self, terms: str, columns: set[str]) -> str:
        """Write one parameter's formula with these terms of these columns added, as an example.

        It is that of a parameter which has such a column already, or else of the curve's position.
        One that already varies by such a grouping comes last.
        """
        function = self.formula.function
        users = [name for name, own in self.of_parameters.items() if columns & set(own.predictors)]
        shapes = function.shapes if isinstance(function, NamedCurve) else ()
        grouped = {v.label for v in self.formula.varying if columns & set(v.grouping.columns())}
        ranked = (name for name in (*users, *shapes, *function.names) if name in function.names)
        name = min(ranked, key=lambda name: name in grouped)
        so_far = self._right_sides.get(name)
        return f"{name} {so_far} + {terms}" if so_far else f"{name} ~ {terms}"

    def sources(self) -> list[set[str]]:
        return [set(self.moving) for _ in self.layout.names]

    @cached_property
    def layout(self) -> CurveLayout:
        """The columns of the tangent design: each parameter's plain ones, and then the smooths'."""
        base, function = self._layout_of(self.coding), self.formula.function
        own = {name: design.layout for name, design in self.of_parameters.items()}
        names: list[str] = []
        parameters, owners, terms, smooths = [], [], [], []
        for number, name in enumerate(function.names):
            start, layout = len(names), own.get(name)
            names += [name] if layout is None else [labelled(name, t) for t in layout.terms]
            constant = np.ones(1) if layout is None else _constant(name, self.of_parameters[name])
            parameters.append(CurveParameter(name, layout, slice(start, len(names)), constant))
            owners += [number] * len(constant)
            if layout is not None:
                plain = (term for term in layout.owners if term.columns.stop <= layout.n_plain)
                terms += [_moved_term(name, term, start + layout.intercept) for term in plain]
        for number, name in enumerate(function.names):
            if (layout := own.get(name)) is not None:
                by = len(names) - layout.n_plain
                smooths += [_moved_smooth(name, smooth, by) for smooth in layout.smooths]
                names += [labelled(name, column) for column in layout.names[layout.n_plain :]]
                owners += [number] * (len(names) - len(owners))
        places = {name: number for number, name in enumerate(function.names)}
        term_owners = (np.array([places.get(x, -1) for x in g.labels]) for g in base.groups)
        changed: dict[str, Any] = {
            "names": tuple(names),
            "owners": tuple(terms),
            "offset": True,
            "smooths": tuple(smooths),
            "groups": tuple(_with_joint_sets(group, self.parameters) for group in base.groups),
            "constants": range(0),
            "curve": Curve(function, tuple(parameters), np.array(owners), tuple(term_owners)),
        }
        layout = CurveLayout(**{f.name: getattr(base, f.name) for f in fields(Layout)} | changed)
        return layout if self.point is None else layout.at(self.point)

    def encode(
        self, chunk: Chunk, weights: str | None = None, *, labelled: bool = False
    ) -> CurveBlock:
        """Encode rows as the tangent design's or, before a fit, as the parameters' own columns."""
        block = super().encode(chunk, weights, labelled=labelled)
        curve, node = self.layout.curve, self.formula.node
        inputs = self._own_factors[node].entries(chunk).values
        self._require_doses(inputs, chunk)
        x = np.ones((len(chunk), len(curve.owners)))
        for number, parameter in enumerate(curve.parameters):
            if parameter.layout is not None:
                places = np.flatnonzero(curve.owners == number)[int(parameter.layout.intercept) :]
                x[:, places] = dense(self.of_parameters[parameter.name].encode(chunk).x)
        own_z = tuple(group.z for group in block.groups)
        rows = CurveBlock.around(block, x=x, curve=curve, inputs=inputs, own_x=x, own_z=own_z)
        if self.point is None:
            return rows
        rows = rows.tangent(self.point)
        assert rows.offset is not None
        if not (is_defined := np.isfinite(rows.offset)).all():
            what = "infinite or undefined" if self.point.link == "identity" else "impossible"
            raise InputError(
                f"The fitted curve is {what} in "
                f"{evaluate.row_of(node, chunk, int(is_defined.argmin()))}. Drop such rows, or "
                "change the formula."
            )
        return rows

    def _require_doses(self, inputs: Matrix, chunk: Chunk) -> None:
        """Refuse a negative dose. In the differences for a slope, one may be a hair below 0."""
        function, (x, *_) = self.formula.function, self.formula.node.children
        if not (self.of_doses and (inputs < 0).any()):
            return
        assert isinstance(function, NamedCurve)
        values = evaluate.numbers(x, chunk, self.extents)
        if (values < 0).any():
            at = int(values.argmin())
            raise InputError(
                f"{x.name} is {values[at]:g} in {chunk.row(at)}, but {function.name}() takes "
                "doses of 0 or more. If that is the log of a dose, undo it, as in "
                f"{function.name}(10 ** {x.text})."
            )
        if "slope" in function.shapes:
            raise InputError(
                f"{function.name}() may have no finite slope where {x.name} is 0, so there is no "
                "average slope. Give two values in at."
            )


def _plain_fields(design: Design) -> dict[str, object]:
    return {part.name: getattr(design, part.name) for part in fields(Design)}


def _constant(name: str, design: Design) -> Vector:
    """Return the combination of a parameter's plain columns that is 1 in every row."""
    constant = np.zeros(len(design.layout.terms))
    if design.layout.intercept:
        constant[0] = 1.0
        return constant
    for piece in design.coding.pieces:
        if piece.size and piece.size == math.prod(len(part.levels) for part in piece.factors):
            constant[piece.start : piece.start + piece.size] = 1.0
            return constant
    raise InputError(
        f'The formula of {name} needs an intercept, or a category in its place, as in "~ 0 + g".'
    )


def _shifted(columns: range, by: int) -> range:
    return range(columns.start + by, columns.stop + by)


def _moved_term(name: str, term: TermColumns, by: int) -> TermColumns:
    return replace(term, name=labelled(name, term.name), columns=_shifted(term.columns, by))


def _moved_smooth(name: str, smooth: SmoothColumns, by: int) -> SmoothColumns:
    return replace(
        smooth,
        name=labelled(name, smooth.name),
        columns=_shifted(smooth.columns, by),
        scales=tuple(labelled(name, scale) for scale in smooth.scales),
    )


def _with_joint_sets(group: Grouping, keys: Sequence[str] | Mapping[str, str]) -> Grouping:
    """Correlate the effects of the parameters that share one entry of `parameters`."""
    sets = list(group.sets)
    for names in (names_in(key) for key in keys if "+" in key):
        terms = [at for at, label in enumerate(group.labels) if label in names]
        if not all(map(group.is_intercept, terms)) or any(b - a > 1 for a, b in pairwise(terms)):
            raise InputError(
                f"Parameters that share a formula take only (1 | {group.name}). For slopes that "
                "vary, give each parameter a formula of its own."
            )
        if terms:
            others = [places for places in sets if places.start not in terms]
            sets = sorted([*others, range(terms[0], terms[-1] + 1)], key=lambda s: s.start)
    return replace(group, sets=tuple(sets))
