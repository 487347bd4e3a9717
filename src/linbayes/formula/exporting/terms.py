"""Each kind of term as piecewise polynomials, and a design's columns times their coefficients.

A term's columns are the tensor product of a few axes. Along an axis, a weighted sum of the columns
is a sum of parts, and each part is a polynomial whose coefficients are looked up by an index.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np

from linbayes.common.arrays import Array, Vector
from linbayes.core.linalg.bumps import place_bumps
from linbayes.core.summaries.margin import Margin
from linbayes.errors import InputError
from linbayes.export import tree
from linbayes.export.tree import Expression, call
from linbayes.formula.exporting.parts import Axis, Part, weighing
from linbayes.formula.exporting.row import Row, whole_days
from linbayes.formula.exporting.splines import spline_axis
from linbayes.formula.expressions import Node
from linbayes.formula.terms.basis import Bumps, Polynomial
from linbayes.formula.terms.category import Category, Strata
from linbayes.formula.terms.coding import Coding
from linbayes.formula.terms.flex import Fixed, Flex
from linbayes.formula.terms.holiday import Holiday
from linbayes.formula.terms.interaction import Piece
from linbayes.formula.terms.smooth import Smooth
from linbayes.formula.terms.surface import Surface, VaryingSlope
from linbayes.formula.terms.term import Offset, Term

_FAR = 1e3  # what a column's centre may add to the intercept, before that would cost digits


def _number(row: Row, term: Term) -> list[Axis]:
    x = row.number(term.argument() or term.node) - (term.origin or 0.0)
    return [Axis(1, [Part(weighing(np.ones((1, 1, 1))), factor=x)])]


def _category(row: Row, term: Category) -> list[Axis]:
    coded = row.coded(term.node, term.levels)
    return [Axis(term.width, [Part(lambda slopes: coded.by_slot(slopes)[:, None], coded.index)])]


def _polynomial(row: Row, term: Polynomial) -> list[Axis]:
    powers = term.recoding(0)
    x = (row.number(term.argument()) - powers.centre) / 2.0**powers.exponent
    from_first_power = np.eye(term.width + 1)[None, :, 1:]
    return [Axis(term.width, [Part(weighing(from_first_power), variable=x)])]


def _bumps(row: Row, term: Bumps) -> list[Axis]:
    centres, width = place_bumps(term.extent.low, term.extent.high, **term.node.options)
    parts = []
    for centre, unit in zip(centres, np.eye(term.width), strict=True):
        distance = (row.number(term.argument()) - centre) / width
        is_bump = term.node.op == "gauss"
        value = tree.exp(-0.5 * distance * distance) if is_bump else tree.logistic(distance)
        parts.append(Part(weighing(unit[None, None]), factor=value))
    return [Axis(term.width, parts)]


def _smooth(row: Row, term: Smooth) -> list[Axis]:
    return [spline_axis(row, term), *(_category(row, term.by) if term.by else [])]


def _product(row: Row, term: Surface | VaryingSlope) -> list[Axis]:
    return [axis for part in term.parts() for axis in axes_of(row, part)]


def _covered_days(term: Holiday) -> Vector:
    calendar = term.columns.calendar
    years = (np.array([calendar.first_year, calendar.last_year + 1]) - 1970).astype("datetime64[Y]")
    return np.arange(*years.astype("datetime64[D]").astype(float))


def _holiday(row: Row, term: Holiday) -> list[Axis]:
    days = _covered_days(term)
    columns = term.columns.at(days)
    is_marked = columns.any(axis=1)
    index = tree.match(whole_days(row.number(term.date)), days[is_marked].tolist())
    by_slot = np.pad(columns[is_marked], ((0, 2), (0, 0)))
    return [Axis(term.width, [Part(weighing(by_slot[:, None]), index)])]


def _margin(row: Row, node: Node, margin: Margin, extends: bool) -> Axis:
    """Return one axis of a flexible term's table: a look-up, or a line between each two knots."""
    slots = np.eye(len(margin.shares))
    if margin.labels:
        coded = row.coded(node, margin.labels)
        return Axis(len(slots), [Part(lambda table: coded.by_slot(table)[:, None], coded.index)])
    x, has_value, knots = row.number(node), row.has_value(node), margin.knots
    index = tree.interval(x, knots, has_value)
    at_knots, level = slots[:-1], np.zeros((1, len(slots)))
    slopes = np.diff(at_knots, axis=0) / np.diff(knots)[:, None]
    below, above = (slopes[:1], slopes[-1:]) if extends and len(slopes) else (level, level)
    by_power = np.vstack([slots[:1], slots]), np.vstack([below, slopes, above, level])
    distance = tree.where(has_value, x - tree.table([index], [knots[0], *knots, 0.0]), 0)
    return Axis(len(slots), [Part(weighing(np.stack(by_power, axis=1)), index, distance)])


def _flexible(row: Row, term: Flex) -> list[Axis]:
    pairs = zip(term.node.children, term.margins, strict=True)
    return [_margin(row, node, margin, term.extends) for node, margin in pairs]


AXES: Mapping[type[Term], Callable[[Row, Any], list[Axis]]] = {
    Term: _number,
    Offset: _number,
    Category: _category,
    Strata: _category,
    Polynomial: _polynomial,
    Bumps: _bumps,
    Smooth: _smooth,
    Surface: _product,
    VaryingSlope: _product,
    Holiday: _holiday,
    Flex: _flexible,
    Fixed: _flexible,
}
"""The axes of each kind of term, with the one whose columns change fastest first."""


def axes_of(row: Row, term: Term) -> list[Axis]:
    if type(term) not in AXES:
        raise InputError(f"{term.node.name} can't be exported. Use predict, or fit without it.")
    return AXES[type(term)](row, term)


def is_usable(row: Row) -> Expression:
    """Return the condition that `predict` has an answer for the row, by its cells alone."""
    design = row.design
    terms = [term for node, term in design.factors.items() if not node.is_grouping]
    if design.visits and design.visits.in_formula:  # a slope has a mean between the visits too
        terms = [term for term in terms if not term.node.is_visits]
    categories = [term for term in terms if isinstance(term, Category)]
    # A known level is a cell that is present.
    labelled = [term.node.labelled_part for term in categories]
    conditions = [row.has_required_cells([node.name for node in labelled if node.is_column])]
    for term in terms:
        conditions += [row.has_value(term.node), row.is_defined(term.node)]
        if isinstance(term, Holiday):
            day, days = whole_days(row.number(term.date)), _covered_days(term)
            conditions += [call(">=", day, days[0]), call("<=", day, days[-1])]
    conditions += (row.coded(term.node, term.levels).is_known for term in categories)
    return tree.all_of(conditions)


def linear_sum(row: Row, coding: Coding, slopes: Vector, centre: Vector) -> Iterator[Expression]:
    """Yield what adds up to (columns - centre) @ slopes, in one row."""
    for piece in (piece for piece in coding.pieces if piece.size):
        own, middle = (
            vector[piece.start : piece.start + piece.size] for vector in (slopes, centre)
        )
        if piece.size == 1 and abs(own @ middle) > _FAR:
            yield (piece_value(row, piece, np.ones(1)) - middle[0]) * own[0]
        elif own.any():
            yield tree.constant(-float(own @ middle))
            yield piece_value(row, piece, own)


def piece_value(row: Row, piece: Piece, slopes: Vector) -> Expression:
    """Return a piece's columns times these coefficients."""
    axes = [axis for factor in piece.factors for axis in axes_of(row, factor)]
    if isinstance(first := piece.factors[0], Flex):  # which stands alone, and tabulates itself
        by_axis = first.table(slopes)
    else:
        baselines = [(int(factor in piece.reduced), 0) for factor in piece.factors]
        by_factor = np.pad(slopes.reshape(piece.widths, order="F"), baselines)
        by_axis = by_factor.reshape([axis.width for axis in axes], order="F")
    return tree.total(_product_of(parts, by_axis) for parts in product(*(a.parts for a in axes)))


def _product_of(parts: Sequence[Part], coefficients: Array) -> Expression:
    """Return the tensor product of one part from each axis, times the coefficients."""
    for part in parts:  # each turns the first axis into two, its slots and its powers, at the end
        coefficients = np.moveaxis(part.tabulate(coefficients), (0, 1), (-2, -1))
    indices = [part.slot for part in parts if part.slot is not None]

    def from_part(at: int, powers: tuple[int, ...]) -> Expression:
        if at == len(parts):
            slots = (0 if part.slot is None else slice(None) for part in parts)
            places = tuple(place for pair in zip(slots, powers, strict=True) for place in pair)
            return tree.table(indices, coefficients[places])
        by_power = [from_part(at + 1, (*powers, j)) for j in range(coefficients.shape[2 * at + 1])]
        variable = parts[at].variable
        return by_power[0] if variable is None else tree.polynomial(variable, by_power)

    value = from_part(0, ())
    variables = [part.variable for part in parts if part.variable is not None]
    if variables and all(part.is_short for part in parts):
        value = tree.by_cases(value, indices)
    for part in parts:
        value = value * part.factor
    return value
