"""A smooth whose `k` the user left open gets more knots for as long as its residuals bend."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, TypeVar, cast

import numpy as np

from linbayes.core.common.columns import Chunk
from linbayes.core.common.notices import Notice
from linbayes.core.fits.fit import Fit
from linbayes.core.fits.scaled import ScaledFit
from linbayes.core.inference.missed_bends import Bends, judged, missed_bends, row_scores, summands
from linbayes.core.linalg.arrays import Array, Indices, Matrix, Vector, dense
from linbayes.core.methods.method import Method
from linbayes.core.summaries.blocks import add_each
from linbayes.core.summaries.layout import labelled
from linbayes.errors import InputError
from linbayes.formula import evaluate
from linbayes.formula.design import Design
from linbayes.formula.terms.smooth import Smooth, b_splines
from linbayes.formula.terms.surface import Smoothing, Surface, VaryingSlope
from linbayes.model.rows import UsableRows

T = TypeVar("T")

MOST_COLUMNS = 3000  # of the whole design, over all classes
_MOST_IN_TERM = 1200
_DOUBLINGS_AHEAD = 3  # a fast wave may show only in a basis that is several times finer
_CELLS_PER_INTERVAL = 4
# A surface is tested in strips too, as a bend may cancel out across it.
_STRIPS, _WIDE_STRIPS = 12, 3
_MOST_TESTED_ALONE = 12  # curves of one term
# A needless try costs only a fit, so it takes less evidence than a second one, or a warning.
_CHANCE_TO_TRY, _CHANCE_TO_INSIST = 0.005, 1e-5
# Where a fit uses nearly all of its basis, a small misfit already makes the band too narrow.
_LEAST_SLACK, _CHANCE_WHEN_FULL = 0.15, 0.15
_LEAST_GAIN = 1.0  # in degrees of freedom, for which a larger basis is kept
# A much finer basis has another prior, which alone can add a degree of freedom or two.
_LEAST_GAIN_PER_SPLINE = 0.05


@dataclass(frozen=True)
class _Direction:
    """A curve, or one margin of a surface, that may grow."""

    formula: str  # the option that gave its formula, or "" for the first
    term: Smoothing
    curve: Smooth

    @property
    def name(self) -> str:
        return labelled(self.formula, self.curve.node.text)

    def allows(self, k: int) -> bool:
        width = self.term.width // self.curve.k * k
        return k == self.curve.k or (k <= self.term.most_splines and width <= _MOST_IN_TERM)

    @property
    def sizes(self) -> list[int]:
        """Return the present size, then some that halve its intervals. The last may be too large.

        A first fit may miss even what its own basis could follow: its knots may be in the wrong
        places, or its search may stop at a straight line. So the present size is tested too.
        """
        sizes = [self.curve.k]
        while self.curve.grows and len(sizes) <= _DOUBLINGS_AHEAD and self.allows(sizes[-1]):
            sizes.append(2 * sizes[-1] - (0 if self.curve.period else 3))
        return sizes

    def _strips(self, design: Design, chunk: Chunk) -> tuple[Indices | int, int]:
        """Return each row's level of `by`, or its strip of a surface, and how many there are."""
        if isinstance(self.term, Surface):
            (across,) = (each for each in self.term.margins if each != self.curve)
            return _cells(across, design, chunk, _STRIPS), _STRIPS
        by = self.curve.by
        return (by.entries(chunk).places[:, 0], by.width) if by else (0, 1)

    def sums(self, design: Design, chunk: Chunk, each: Array) -> Array:
        """Add up the rows' summands: shape (4, predictors, strips, cells)."""
        if isinstance(self.term, VaryingSlope):
            z = evaluate.term_values(self.term.node.children[1], chunk, design.extents)
            each = each * np.array([z, z**2, z**2, np.ones(len(z))])[:, None]
        n_cells = _n_cells(self.sizes[-1], bool(self.curve.period))
        strips, n_strips = self._strips(design, chunk)
        cells = strips * n_cells + _cells(self.curve.sized(self.curve.k), design, chunk, n_cells)
        sums = [np.bincount(cells, row, n_strips * n_cells) for row in each.reshape(-1, len(cells))]
        return np.reshape(sums, (*each.shape[:2], n_strips, n_cells))

    def bends(self, sums: Array, inflation: float) -> Bends:
        finest, nested = _nested_bases(tuple(self.sizes), bool(self.curve.period))
        tests, n_strips = [], sums.shape[2]
        for strips in sums.swapaxes(0, 1):
            pools = [strips, strips.sum(axis=1, keepdims=True)] if n_strips > 1 else [strips]
            if isinstance(self.term, Surface):
                pools.append(strips.reshape(len(strips), _WIDE_STRIPS, -1, len(finest)).sum(axis=2))
            for pool in pools:
                moments = missed_bends(pool, finest, nested, inflation)
                tests.append(moments.sum(axis=2, keepdims=True))
                if self.curve.by and 1 < pool.shape[1] <= _MOST_TESTED_ALONE:
                    tests.append(moments)
        return judged(np.concatenate(tests, axis=2))


_Tests = list[tuple[_Direction, Bends]]
_Tried = set[tuple[str, int]]  # the names and sizes that gained nothing


def _n_cells(k: int, cyclic: bool) -> int:
    return _CELLS_PER_INTERVAL * (k if cyclic else k - 3)


def _cells(curve: Smooth, design: Design, chunk: Chunk, count: int) -> Indices:
    share = curve.share(evaluate.term_values(curve.argument(), chunk, design.extents))
    # Evenly spaced values lie on the edges of cells, where rounding must not decide.
    return np.clip(share * count + 1e-6, 0, count - 1).astype(np.intp)


@cache
def _nested_bases(sizes: tuple[int, ...], cyclic: bool) -> tuple[Matrix, list[Matrix]]:
    """Return the last basis at the cells, and in terms of it a constant and each basis."""
    n_cells = _n_cells(sizes[-1], cyclic)
    centres: Vector = (np.arange(n_cells) + 0.5) / n_cells
    bases: list[Matrix] = [np.ones((n_cells, 1))]
    for k in sizes:
        values, places, _ = b_splines(centres, k, cyclic=cyclic)
        bases.append(np.zeros((n_cells, k)))
        np.put_along_axis(bases[-1], places, values, axis=1)
    finest = bases[-1]
    gram = finest.T @ finest
    return finest, [dense(np.linalg.solve(gram, finest.T @ basis)) for basis in bases]


def _directions(design: Design) -> list[_Direction]:
    return [
        _Direction(formula, term, curve)
        for formula, part in {"": design, **design.of_further}.items()
        for term in part.smooths
        for curve in term.parts()
        if isinstance(curve, Smooth) and curve.k
    ]


def can_grow(design: Design) -> bool:
    return bool(_directions(design))


def _sums(design: Design, fit: ScaledFit, weights: str | None, chunk: Chunk) -> tuple[Array, ...]:
    block = design.encode(chunk, weights, labelled=True)
    counts, typical = None if fit.precisions else block.weight, fit.responses[0].centred[0]
    with np.errstate(all="ignore"):  # a fit without noise has no finite scores, and no misfit
        scores = row_scores(fit, block, list(design.further))
        each = {name: summands(part, counts, typical) for name, part in scores.items()}
        return tuple(way.sums(design, chunk, each[way.formula]) for way in _directions(design))


def _degrees_of_freedom(design: Design, fit: Fit) -> float:
    return float(sum(fit.statistics(design.layout)[0].get("edf", {}).values()))


def _tests(
    design: Design, method: Method[Any], rows: UsableRows, fit: Fit
) -> Iterator[tuple[_Direction, Bends]]:
    work = partial(_sums, design, cast(ScaledFit, fit), rows.weights)
    sums = rows.pieces(design, method.response_family).fold(work, add_each) or ()
    inflation = fit.n / max(fit.n - _degrees_of_freedom(design, fit), 1.0)
    if design.layout.paths:  # what a path leaves can vary up to twice as much at low frequencies
        inflation *= 2
    for direction, each in zip(_directions(design), sums, strict=False):
        if np.isfinite(each).all():
            yield direction, direction.bends(each, inflation)


def _plainly_missed(bends: Bends) -> Indices:
    """Return the places of the sizes whose bases plainly follow the residuals."""
    return np.flatnonzero(bends.p_values < _CHANCE_TO_INSIST)


def _wanted_sizes(direction: _Direction, bends: Bends, tried: _Tried) -> list[int]:
    """Return the sizes that the residuals call for and no fit has had, the most promising first."""
    sizes = direction.sizes
    failed = [k for k in sizes if (direction.name, k) in tried]
    chances = np.full(len(sizes), _CHANCE_TO_TRY)
    if any(k > sizes[0] for k in failed):
        chances[:] = _CHANCE_TO_INSIST
    elif failed or bends.slack < _LEAST_SLACK:
        chances[1:2] = _CHANCE_WHEN_FULL
    order = [*(1 + np.argsort(-bends.strengths[1:])), 0]
    wanted = [sizes[at] for at in order if bends.p_values[at] < chances[at]]
    # A basis that only just resolves a wave needs huge second differences for it, so its fit may
    # take the wave for noise. A finer one follows it, though its own test shows nothing more.
    if len(missed := _plainly_missed(bends)):
        wanted += sizes[missed[0] + 1 :]
    return [k for k in wanted if k not in failed]


def _enlarged(design: Design, tests: _Tests, tried: _Tried, most_columns: int) -> Design:
    """Return the design with the sizes that the tests call for, as far as there is room."""
    enlarged, leader, least = design, None, -np.inf
    for direction, bends in sorted(tests, key=lambda t: (bool(t[0].formula), -max(t[1].strengths))):
        # What one smooth misses can pass for a pattern in another, or in the noise or the zeros.
        if leader and (direction.formula != leader.formula or max(bends.strengths) < least):
            break
        for k in _wanted_sizes(direction, bends, tried):
            (current,) = (way for way in _directions(enlarged) if way.name == direction.name)
            trial = replace(enlarged, basis_sizes=enlarged.basis_sizes | {direction.name: k})
            fits = current.allows(k) and _n_columns(trial) <= max(most_columns, _n_columns(design))
            if fits and trial.basis_sizes != enlarged.basis_sizes:
                enlarged, leader = trial, leader or direction
                least = max(least, max(bends.strengths) / 2)
                break
    return enlarged


def _n_columns(design: Design) -> int:
    n_predictors = 1 if design.relative else max(len(design.classes) - 1, 1)
    parts = design, *design.of_further.values()
    return n_predictors * sum(len(part.coding.names) for part in parts)


def _least_gain(design: Design, larger: Design) -> float:
    """Return the degrees of freedom that the larger design must add to be kept."""
    pairs = zip(_directions(design), _directions(larger), strict=True)
    added = max(new.curve.k - old.curve.k for old, new in pairs)
    return max(_LEAST_GAIN, _LEAST_GAIN_PER_SPLINE * added)


def _is_stuck(direction: _Direction, bends: Bends, tried: _Tried) -> bool:
    """Tell whether the residuals plainly call for a size that there was no room for."""
    best = int(np.argmax(bends.strengths))
    is_untried = best > 0 and (direction.name, direction.sizes[best]) not in tried
    return is_untried and bends.p_values[best] < _CHANCE_TO_INSIST


def _at_limit(direction: _Direction) -> Notice:
    x = direction.curve.argument().text
    return Notice(
        "data",
        f"{direction.name} can't follow the rows with {direction.curve.k} B-splines, and grows no "
        f"further by itself, so its band is too narrow. If {x} is a time, add ar1({x}) or a "
        "smooth with a period. For a jump, add a term for it. Otherwise give k (at most "
        f"{direction.term.most_splines}), or fit parts of the range one at a time.",
    )


def _taken_for_noise(direction: _Direction) -> Notice:
    x = direction.curve.argument().text
    return Notice(
        "data",
        f"{direction.name} takes a fast pattern along {x} for noise, even with more B-splines, so "
        f"its curve and band leave that pattern out. If it repeats, add a smooth of {x} with a "
        f"period. If {x} is a time, add ar1({x}).",
    )


def _notices(tests: _Tests, tried: _Tried) -> Iterator[Notice]:
    """Yield a warning for each smooth whose residuals still bend when growth has ended."""
    for direction, bends in tests:
        if _is_stuck(direction, bends, tried):
            yield _at_limit(direction)
        elif direction.curve.grows and len(_plainly_missed(bends)):
            yield _taken_for_noise(direction)


def require_fine_enough(design: Design, method: Method[Any], rows: UsableRows, fit: Fit) -> None:
    """Refuse an update whose rows plainly call for more knots, which only a refit can add."""
    if not (any(way.curve.grows for way in _directions(design)) and isinstance(fit, ScaledFit)):
        return
    for direction, bends in _tests(design, method, rows, fit):
        finer = zip(direction.sizes[1:], bends.p_values[1:], strict=True)
        if any(direction.allows(k) and p_value < _CHANCE_TO_INSIST for k, p_value in finer):
            raise InputError(
                f"The new rows bend more finely than the {direction.curve.k} B-splines of "
                f"{direction.name} can, and an update can't add more. Refit on all the rows."
            )


def fit_growing(
    design: Design,
    method: Method[Any],
    rows: UsableRows,
    fit_with: Callable[[Design], tuple[Fit, T]],
    most_columns: int = MOST_COLUMNS,
) -> tuple[Design, tuple[Fit, T], list[Notice]]:
    """Fit, and refit with more knots while the residuals call for them and the fit uses them."""
    result = fit_with(design)
    if not (can_grow(design) and isinstance(result[0], ScaledFit)):
        return design, result, []
    tests, tried = list(_tests(design, method, rows, result[0])), _Tried()
    while (larger := _enlarged(design, tests, tried, most_columns)) is not design:
        trial = fit_with(larger)
        gain = _degrees_of_freedom(larger, trial[0]) - _degrees_of_freedom(design, result[0])
        if gain < _least_gain(design, larger):
            tried |= larger.basis_sizes.items() - design.basis_sizes.items()
        else:
            design, result, tried = larger, trial, _Tried()
            tests = list(_tests(design, method, rows, result[0]))
    return design, result, list(_notices(tests, tried))
