"""Finding a direction that separates the classes, by linear programming on a few rows at a time.

A margin is a row's own class's η less another class's. The classes are separated if some
coefficients make no margin negative and at least one positive.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from linbayes.core.linalg.arrays import Mask, Matrix, Rows, Vector, is_sparse, or_one, shifted
from linbayes.core.summaries.blocks import Block, Source
from linbayes.errors import SeparationError, listing, quoted

_TIE = 1e-10  # a margin this small beside the largest is rounding
_NEW_ROWS = 300


@dataclass(frozen=True)
class _Rows:
    """Rows of unit length, in columns of typical size 1, so that no wild value sets the scale.

    A direction has one row of [intercept, slopes] for each class.
    """

    shift: Vector
    scale: Vector
    intercept: float

    def margins(self, direction: Matrix, x: Rows, y: Any) -> Matrix:
        eta = x @ (direction[:, 1:] / self.scale).T + self.intercept * direction[:, 0]
        margins: Matrix = eta[np.arange(len(y)), y][:, None] - eta
        return margins / self.lengths(x)[:, None]

    def lengths(self, x: Rows) -> Vector:
        return or_one(abs(x) @ (1 / self.scale) + self.intercept)

    def open_margins(self, found: Matrix, floor: float, block: Block) -> tuple[Matrix, Vector]:
        """The sum of the margins that `found` leaves at zero, as a linear form, and their count."""
        total, counts = np.zeros_like(found), np.zeros(len(found))
        for piece in block.pieces():
            x, y = shifted(piece.x, self.shift), piece.y
            signs = -1.0 * (self.margins(found, x, y) <= floor)
            signs[np.arange(len(y)), y] = 0.0
            counts -= np.bincount(y, signs.sum(axis=1), len(found))
            signs[np.arange(len(y)), y] = -signs.sum(axis=1)
            signs /= self.lengths(x)[:, None]
            total[:, 0] += self.intercept * signs.sum(axis=0)
            total[:, 1:] += (x.T @ signs).T / self.scale
        return total, counts

    def worst(self, direction: Matrix, block: Block) -> tuple[float, Vector, Any]:
        """The largest margin; the most negative ones, and their constraints."""
        from scipy import sparse

        tiles = ((shifted(piece.x, self.shift), piece.y) for piece in block.pieces())
        margins = np.concatenate([self.margins(direction, x, y) for x, y in tiles])
        lowest, rival = margins.min(axis=1), margins.argmin(axis=1)
        rows = np.argsort(lowest)[:_NEW_ROWS]
        rows = rows[lowest[rows] < 0]
        x = shifted(block.take(rows).read(), self.shift)
        lengths = self.lengths(x)[:, None]
        x = x.multiply(1 / self.scale) if is_sparse(x) else x / self.scale
        z = sparse.hstack([np.full((len(rows), 1), self.intercept), sparse.csr_array(x)])
        signs = (
            np.eye(len(direction))[block.y[rows]] - np.eye(len(direction))[rival[rows]]
        ) / lengths
        by_class = [sparse.diags_array(column, shape=(len(rows),) * 2) @ z for column in signs.T]
        return float(margins.max()), lowest[rows], sparse.hstack(by_class, format="csr")


def _merge_worst(
    a: tuple[float, Vector, Any], b: tuple[float, Vector, Any]
) -> tuple[float, Vector, Any]:
    from scipy import sparse

    lowest = np.concatenate([a[1], b[1]])
    keep = np.argsort(lowest)[:_NEW_ROWS]
    return max(a[0], b[0]), lowest[keep], sparse.vstack([a[2], b[2]], format="csr")[keep]


def _sparsest_direction(
    source: Source, rows: _Rows, goal: Matrix, allowed: Mask
) -> tuple[Matrix, float] | None:
    """The least L1 norm on the allowed columns with goal·direction = 1, and its largest margin."""
    from scipy import sparse
    from scipy.optimize import linprog

    cost = np.ones_like(goal)
    cost[:, 0] = 1e-6
    bounds = np.outer(np.tile(allowed, 2 * len(goal)), [0.0, 1.0])
    bounds[bounds > 0] = np.inf
    constraints, last = sparse.csr_array((0, goal.size)), None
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
        if result.x is None or (last is not None and np.array_equal(result.x, last)):
            return None
        last = result.x
        direction = (last[: goal.size] - last[goal.size :]).reshape(goal.shape)
        largest, lowest, new = source.fold(partial(rows.worst, direction), _merge_worst)
        if lowest.min(initial=0.0) >= -_TIE * largest:
            return direction, largest
        constraints = sparse.vstack([constraints, new], format="csr")
    return None


def _fewest_columns(
    source: Source, rows: _Rows, goal: Matrix, named: Mask
) -> tuple[Matrix, float] | None:
    """A direction that names no more columns than it needs, beyond those already named."""
    search = partial(_sparsest_direction, source, rows, goal)
    named = np.append(True, named[1:])
    if named[1:].any() and (answer := search(named)):
        return answer
    if (answer := search(np.ones_like(named))) is None:
        return None
    sizes = np.append(0.0, np.abs(answer[0][:, 1:]).max(axis=0))
    leading = named | (sizes > 0.1 * sizes.max())
    return answer if leading[sizes > 0].all() else search(leading) or answer


def _log_sizes(shift: Vector, block: Block) -> tuple[Vector, Vector]:
    """For each column: the sum of log |x| over the values that aren't zero, and their count."""
    logs, counts = np.zeros((2, len(shift)))
    for piece in block.pieces():
        x = abs(shifted(piece.x, shift))
        cells = x.data if is_sparse(x) else x
        counts += (x > 0).sum(axis=0)
        np.log(cells, out=cells, where=cells > 0)
        logs += x.sum(axis=0)
    return logs, counts


def typical_sizes(source: Source, shift: Vector) -> Vector:
    """Each column's geometric mean distance from `shift`, which one wild value barely moves."""
    logs, counts = source.total(partial(_log_sizes, shift))
    return np.exp(logs / or_one(counts))


def _separating(source: Source, shift: Vector) -> tuple[Mask, Vector]:
    """The coefficients that separating directions use, and by class the margins left at zero."""
    layout = source.layout
    rows = _Rows(shift, typical_sizes(source, shift), float(layout.intercept))
    found, floor = np.zeros((len(layout.outcomes), layout.n_slopes + 1)), 0.0
    used: Mask = np.zeros(found.shape, dtype=bool)
    for _ in range(8):
        goal, still_open = source.total(partial(rows.open_margins, found, floor))
        if not still_open.any():
            break
        answer = _fewest_columns(source, rows, goal / still_open.sum(), used.sum(axis=0) > 0)
        if answer is None:
            break
        direction = answer[0] / answer[1]
        found, floor = found + direction, 1e-8
        used |= np.abs(direction) > 1e-9 * np.abs(direction).max()
    return used, still_open


def _as_classes(block: Block) -> Block:
    """A zero may fall for ever. Any other count must stay put, which is to be in both classes."""
    some = np.flatnonzero(block.y > 0)
    both = block.take(np.append(np.arange(len(block)), some))
    return replace(both, y=np.repeat([0, 1], [len(block), len(some)]))


def reject_zeros_apart(source: Source, shift: Vector, model: str) -> None:
    """The same for counts: raise if some columns single out rows that are all zero."""
    layout = replace(source.layout, outcomes=("0", "1"))
    used, _ = _separating(replace(source.map(_as_classes), layout=layout), shift)
    if used.any():
        raise SeparationError(
            "The counts are all zero in the rows that "
            f"{listing(np.array(layout.names)[used[:, 1:].any(axis=0)])} "
            f"can single out, so the likelihood has no finite maximum. Use a prior: bayes-{model}."
        )


def reject_separation(source: Source, shift: Vector) -> None:
    """Raise `SeparationError` if, and only if, a separating direction exists."""
    layout, (used, still_open) = source.layout, _separating(source, shift)
    if not used.any():
        return
    columns = listing(np.array(layout.names)[used[:, 1:].any(axis=0)])
    if len(layout.outcomes) == 2:
        apart = f"The classes {listing(map(quoted, layout.outcomes))} are"
    else:
        alone = np.array(layout.outcomes)[
            (used[:, 1:].any(axis=1) if still_open.all() else still_open == 0)
        ]
        apart = f"Some classes ({listing(map(quoted, alone))}) are"
    raise SeparationError(
        f"{apart} separated{', for some rows,' if still_open.all() else ''} by {columns}, so the "
        "likelihood has no finite maximum. Use a prior (the bayes-logistic model, "
        "BayesianLogisticRegression), or a penalty (a finite C)."
    )
