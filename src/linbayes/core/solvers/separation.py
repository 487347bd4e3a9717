"""Detecting separation, under which a logistic or Poisson likelihood has no finite maximum.

A margin is the linear predictor of a row's own class less that of a rival class. The classes are
separated if some direction of the coefficients makes no margin negative and at least one positive.
The separation is complete if every margin can be positive, and otherwise quasi-complete.

Such a direction solves a linear program with a constraint for each margin. Few of those bind, so
the program starts with none, and each pass over the rows adds the most violated (constraint
generation). A direction is a matrix with one row of [intercept, slopes] for each class.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from linbayes.common.arrays import (
    Indices,
    Mask,
    Matrix,
    Rows,
    Vector,
    is_sparse,
    or_one,
    shifted,
)
from linbayes.core.summaries.blocks import Block, Source
from linbayes.errors import SeparationError, listing, quoted

_TIE = 1e-10  # a negative margin this small beside the largest is rounding
_NEW_ROWS = 300  # the most constraints that one pass adds


class _Violations(NamedTuple):
    """The most negative margins that a direction leaves, at most one for each row."""

    margins: Vector
    constraints: Rows  # sparse; each row times the flattened direction gives one of those margins
    largest_margin: float  # of all the rows

    def merge(self, other: _Violations) -> _Violations:
        from scipy import sparse

        margins = np.concatenate([self.margins, other.margins])
        worst = np.argsort(margins)[:_NEW_ROWS]
        constraints = sparse.vstack([self.constraints, other.constraints], format="csr")
        largest = max(self.largest_margin, other.largest_margin)
        return _Violations(margins[worst], constraints[worst], largest)


class _Separator(NamedTuple):
    """A direction that makes no margin negative."""

    direction: Matrix
    largest_margin: float


@dataclass(frozen=True)
class _Margins:
    """The margins in units that no wild value can set.

    Each column is shifted and divided by its typical size, and then each row by its L1 norm.
    """

    shift: Vector
    scale: Vector
    intercept: float  # the value in the intercept's column: 1, or 0 if the model has none

    def of(self, direction: Matrix, x: Rows, y: Indices) -> Matrix:
        """Return the margins of shifted rows, shaped (rows, classes). A row's own class gets 0."""
        eta = x @ (direction[:, 1:] / self.scale).T + self.intercept * direction[:, 0]
        margins: Matrix = eta[np.arange(len(y)), y][:, None] - eta
        return margins / self._row_norms(x)[:, None]

    def _row_norms(self, x: Rows) -> Vector:
        return or_one(abs(x) @ (1 / self.scale) + self.intercept)

    def tied(self, direction: Matrix, floor: float, block: Block) -> tuple[Matrix, Vector]:
        """Find the margins that a direction leaves at or below `floor`.

        Return the gradient of their sum with respect to the direction, and their number among
        each class's rows.
        """
        gradient = np.zeros_like(direction)
        counts = np.zeros(len(direction))
        for piece in block.pieces():
            x, y = shifted(piece.x, self.shift), piece.y
            true_class = np.arange(len(y)), y
            is_tied = self.of(direction, x, y) <= floor
            is_tied[true_class] = False
            n_tied = is_tied.sum(axis=1)
            counts += np.bincount(y, n_tied, len(direction))
            # Each tied margin adds the true class's η to the sum, and subtracts its rival's.
            multipliers = np.where(is_tied, -1.0, 0.0)
            multipliers[true_class] = n_tied
            multipliers /= self._row_norms(x)[:, None]
            gradient[:, 0] += self.intercept * multipliers.sum(axis=0)
            gradient[:, 1:] += (x.T @ multipliers).T / self.scale
        return gradient, counts

    def violations(self, direction: Matrix, block: Block) -> _Violations:
        """Find the rows that a direction puts furthest on the wrong side, as new constraints."""
        from scipy import sparse

        tiles = ((shifted(piece.x, self.shift), piece.y) for piece in block.pieces())
        margins = np.concatenate([self.of(direction, x, y) for x, y in tiles])
        lowest, rival = margins.min(axis=1), margins.argmin(axis=1)
        rows = np.argsort(lowest)[:_NEW_ROWS]
        rows = rows[lowest[rows] < 0]
        x = shifted(block.take(rows).read(), self.shift)
        norms = self._row_norms(x)[:, None]
        x = x.multiply(1 / self.scale) if is_sparse(x) else x / self.scale
        design = sparse.hstack([np.full((len(rows), 1), self.intercept), sparse.csr_array(x)])
        one_hot = np.eye(len(direction))
        multipliers = (one_hot[block.y[rows]] - one_hot[rival[rows]]) / norms
        by_class = [
            sparse.diags_array(column, shape=(len(rows),) * 2) @ design for column in multipliers.T
        ]
        constraints = sparse.hstack(by_class, format="csr")
        return _Violations(lowest[rows], constraints, float(margins.max()))


def _sparsest_direction(
    source: Source, margins: _Margins, goal: Matrix, allowed: Mask
) -> _Separator | None:
    """Find the direction d of least L1 norm with Σ goal × d = 1 and no negative margin, if any.

    It may use only the `allowed` coefficients of each class. The program's variables are the
    positive and the negative parts of d.
    """
    from scipy import sparse
    from scipy.optimize import linprog

    cost = np.ones_like(goal)
    cost[:, 0] = 1e-6  # the intercepts are all but free
    upper_bounds = np.where(np.tile(allowed, 2 * len(goal)), np.inf, 0.0)
    bounds = np.column_stack([np.zeros(len(upper_bounds)), upper_bounds])
    constraints = sparse.csr_array((0, goal.size))
    solution = None
    for _ in range(500):
        result = linprog(
            np.tile(cost.ravel(), 2),
            # Scaling the rows up makes the solver's own tolerance finer than ours.
            A_ub=sparse.hstack([-constraints, constraints]) * 1e3,
            b_ub=np.zeros(constraints.shape[0]),
            A_eq=np.append(goal, -goal)[None],
            b_eq=[1.0],
            bounds=bounds,
            options={"primal_feasibility_tolerance": 1e-9},
        )
        if result.x is None or (solution is not None and np.array_equal(result.x, solution)):
            return None
        solution = result.x
        direction = (solution[: goal.size] - solution[goal.size :]).reshape(goal.shape)
        violations = source.fold(partial(margins.violations, direction), _Violations.merge)
        if violations.margins.min(initial=0.0) >= -_TIE * violations.largest_margin:
            return _Separator(direction, violations.largest_margin)
        constraints = sparse.vstack([constraints, violations.constraints], format="csr")
    return None


def _with_fewest_columns(
    source: Source, margins: _Margins, goal: Matrix, already_used: Mask
) -> _Separator | None:
    """Find a separating direction that adds few columns to those that a message already names.

    It tries those alone, and then all the columns. An answer from all of them is tried again
    without the new columns whose slopes are under a tenth of the largest.
    """
    search = partial(_sparsest_direction, source, margins, goal)
    named = np.append(True, already_used[1:])
    if named[1:].any() and (separator := search(named)) is not None:
        return separator
    separator = search(np.ones_like(named))
    if separator is None:
        return None
    sizes = np.append(0.0, np.abs(separator.direction[:, 1:]).max(axis=0))
    leading = named | (sizes > 0.1 * sizes.max())
    if leading[sizes > 0].all():
        return separator
    simpler = search(leading)
    return separator if simpler is None else simpler


def _log_sizes(shift: Vector, block: Block) -> tuple[Vector, Vector]:
    """Return each column's sum of log |x - shift| where that is finite, and the number of terms."""
    logs, counts = np.zeros((2, len(shift)))
    for piece in block.pieces():
        x = abs(shifted(piece.x, shift))
        cells = x.data if is_sparse(x) else x
        counts += (x > 0).sum(axis=0)
        np.log(cells, out=cells, where=cells > 0)  # which changes x
        logs += x.sum(axis=0)
    return logs, counts


def typical_sizes(source: Source, shift: Vector) -> Vector:
    """Return each column's geometric mean distance from `shift`, which a wild value barely moves.

    Distances of zero are left out.
    """
    logs, counts = source.total(partial(_log_sizes, shift))
    return np.exp(logs / or_one(counts))


def _find_separation(source: Source, shift: Vector) -> tuple[Mask, Vector]:
    """Add up separating directions, each of which must lift some margins that are still tied.

    Return a mask of the coefficients that they use, which marks none if there is no separation.
    Also return the number of margins that were last found tied among each class's rows.
    """
    layout = source.layout
    margins = _Margins(shift, typical_sizes(source, shift), float(layout.intercept))
    combined = np.zeros((len(layout.outcomes), layout.n_slopes + 1))
    used: Mask = np.zeros(combined.shape, dtype=bool)
    floor = 0.0
    for _ in range(8):
        gradient, n_tied = source.total(partial(margins.tied, combined, floor))
        if not n_tied.any():
            break
        goal = gradient / n_tied.sum()
        separator = _with_fewest_columns(source, margins, goal, used.sum(axis=0) > 0)
        if separator is None:
            break
        direction = separator.direction / separator.largest_margin
        combined = combined + direction
        floor = 1e-8  # margins are no longer exactly zero, so this allows for rounding
        used |= np.abs(direction) > 1e-9 * np.abs(direction).max()
    return used, n_tied


def _counts_as_classes(block: Block) -> Block:
    """Recast counts as two classes that are separated just when the counts have no maximum.

    The η of a zero may fall without end, so its row is in class 0. That of any other count must
    stay where it is, so its row is in both classes.
    """
    positive = np.flatnonzero(block.y > 0)
    rows = block.take(np.append(np.arange(len(block)), positive))
    return replace(rows, y=np.repeat([0, 1], [len(block), len(positive)]))


def reject_zeros_apart(source: Source, shift: Vector, model: str) -> None:
    """Raise `SeparationError` if some columns can single out rows whose counts are all zero."""
    layout = replace(source.layout, outcomes=("0", "1"))
    used, _ = _find_separation(replace(source.map(_counts_as_classes), layout=layout), shift)
    if used.any():
        raise SeparationError(
            "The counts are all zero in the rows that "
            f"{listing(np.array(layout.names)[used[:, 1:].any(axis=0)])} "
            f"can single out, so the likelihood has no finite maximum. Use a prior: bayes-{model}."
        )


def reject_separation(source: Source, shift: Vector) -> None:
    """Raise `SeparationError` if, and only if, a separating direction exists."""
    layout = source.layout
    used, n_tied = _find_separation(source, shift)
    if not used.any():
        return
    columns = listing(np.array(layout.names)[used[:, 1:].any(axis=0)])
    all_have_ties = n_tied.all()
    if len(layout.outcomes) == 2:
        subject = f"The classes {listing(map(quoted, layout.outcomes))} are"
    else:
        is_named = used[:, 1:].any(axis=1) if all_have_ties else n_tied == 0
        subject = f"Some classes ({listing(map(quoted, np.array(layout.outcomes)[is_named]))}) are"
    raise SeparationError(
        f"{subject} separated{', for some rows,' if all_have_ties else ''} by {columns}, so the "
        "likelihood has no finite maximum. Use a prior (the bayes-logistic model, "
        "BayesianLogisticRegression), or a penalty (a finite C)."
    )
