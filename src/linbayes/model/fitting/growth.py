"""A smooth whose `k` the user left open gets more knots for as long as its residuals bend."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from linbayes.common.arrays import Indices
from linbayes.common.notices import Notice
from linbayes.core.fits.fit import Fit, linear
from linbayes.core.inference.missed_bends import Bends
from linbayes.core.methods.method import Method
from linbayes.errors import InputError
from linbayes.formula.design import Design
from linbayes.model.data.complete_rows import UsableRows
from linbayes.model.fitting.bend_tests import Direction, bend_tests, directions, smooths_edf
from linbayes.model.fitting.continuing import with_continuations

T = TypeVar("T")

MOST_COLUMNS = 3000  # of the whole design, over all classes
# A needless try costs only a fit, so it takes less evidence than a second one, or a warning.
_CHANCE_TO_TRY, _CHANCE_TO_INSIST = 0.005, 1e-5
# Where a fit uses nearly all of its basis, a small misfit already makes the band too narrow.
_LEAST_SLACK, _CHANCE_WHEN_FULL = 0.15, 0.15
_CHANCE_OF_CYCLE = 1e-3  # stricter than for a try, since the rows choose its frequency
_LEAST_GAIN = 1.0  # in degrees of freedom, for which a larger basis is kept
# A much finer basis has another prior, which alone can add a degree of freedom or two.
_LEAST_GAIN_PER_SPLINE = 0.05


_Tests = list[tuple[Direction, Bends]]
_Tried = set[tuple[str, int]]  # the names and sizes that gained nothing
_ROUGH = 0  # in the place of a size there, for the rough prior


def can_grow(design: Design) -> bool:
    return bool(directions(design))


def _plainly_missed(bends: Bends) -> Indices:
    """Return the places of the sizes whose bases plainly follow the residuals."""
    return np.flatnonzero(bends.p_values < _CHANCE_TO_INSIST)


def _wanted_sizes(direction: Direction, bends: Bends, tried: _Tried) -> list[int]:
    """Return the sizes that the residuals call for and no fit has had, the most promising first."""
    sizes = direction.sizes
    failed = [k for k in sizes if (direction.name, k) in tried]
    chances = np.full(len(sizes), _CHANCE_TO_TRY)
    if any(k > sizes[0] for k in failed):
        chances[:] = _CHANCE_TO_INSIST
    elif failed or bends.slack < _LEAST_SLACK:
        chances[1:2] = _CHANCE_WHEN_FULL
    order = [*(1 + np.argsort(-bends.strengths[1:])), 0]
    wanted = [sizes[place] for place in order if bends.p_values[place] < chances[place]]
    # A basis that only just resolves a wave needs huge second differences for it, so its fit may
    # take the wave for noise. A finer one follows it, though its own test shows nothing more.
    if len(missed := _plainly_missed(bends)):
        wanted += sizes[missed[0] + 1 :]
    return [k for k in wanted if k not in failed]


def _clearest_first(tests: _Tests) -> _Tests:
    """Order the tests by their strength, with those of the mean's formula ahead of any other."""
    return sorted(tests, key=lambda test: (bool(test[0].formula), -max(test[1].strengths)))


def _enlarged(design: Design, tests: _Tests, tried: _Tried, most_columns: int) -> Design:
    """Return the design with the sizes that the tests call for, as far as there is room."""
    enlarged = design
    leader: Direction | None = None  # the first to grow
    least = -np.inf  # the strength that any other needs to grow with it
    for direction, bends in _clearest_first(tests):
        # What one smooth misses can pass for a pattern in another, or in the noise or the zeros.
        if leader and (direction.formula != leader.formula or max(bends.strengths) < least):
            break
        for k in _wanted_sizes(direction, bends, tried):
            (current,) = (way for way in directions(enlarged) if way.name == direction.name)
            trial = replace(enlarged, basis_sizes=enlarged.basis_sizes | {direction.name: k})
            fits = current.allows(k) and _has_room(design, trial, most_columns)
            if fits and trial.basis_sizes != enlarged.basis_sizes:
                enlarged = trial
                leader = leader or direction
                least = max(least, max(bends.strengths) / 2)
                break
    return enlarged


def _roughened(design: Design, tests: _Tests, tried: _Tried, most_columns: int) -> Design:
    """Return the design with a rough prior for the smooth that leaves the clearest pattern.

    A penalty on second differences lets a fast cycle through only by letting the slower bends run
    free. In much noise that costs more evidence than the cycle gains, at every size.
    """
    for direction, bends in _clearest_first(tests):
        name = direction.name
        if not direction.curve.grows or direction.curve.is_rough or (name, _ROUGH) in tried:
            continue
        order = np.argsort(-bends.strengths)
        wanted = [(direction.sizes[i], 0.0) for i in order if bends.p_values[i] < _CHANCE_TO_TRY]
        if bends.cycle.p_value < _CHANCE_OF_CYCLE and direction.resolves(bends.cycle.turns):
            wanted.insert(0, (direction.size_for(bends.cycle.turns), bends.cycle.turns))
        for k, cycles in wanted:
            trial = replace(
                design,
                basis_sizes=design.basis_sizes | {name: k},
                rough_smooths=design.rough_smooths | {name: cycles},
            )
            if direction.allows(k) and _has_room(design, trial, most_columns):
                return trial
    return design


def _has_room(design: Design, trial: Design, most_columns: int) -> bool:
    return _n_columns(trial) <= max(most_columns, _n_columns(design))


def _criterion(design: Design, fit: Fit) -> float:
    """Return the log likelihood of a fit with its smooths integrated out."""
    stats = fit.statistics(design.layout)[0]
    names = "log_evidence", "reml_log_likelihood", "log_likelihood"
    return next((float(stats[name]) for name in names if name in stats), math.nan)


def _n_columns(design: Design) -> int:
    n_predictors = 1 if design.relative else max(len(design.classes) - 1, 1)
    parts = design, *design.of_further.values()
    return n_predictors * sum(len(part.coding.names) for part in parts)


def _least_gain(design: Design, larger: Design) -> float:
    """Return the degrees of freedom that the larger design must add to be kept."""
    pairs = zip(directions(design), directions(larger), strict=True)
    added = max(new.curve.k - old.curve.k for old, new in pairs)
    return max(_LEAST_GAIN, _LEAST_GAIN_PER_SPLINE * added)


def _is_stuck(direction: Direction, bends: Bends, tried: _Tried) -> bool:
    """Tell whether the residuals plainly call for a size that there was no room for."""
    best = int(np.argmax(bends.strengths))
    is_untried = best > 0 and (direction.name, direction.sizes[best]) not in tried
    return is_untried and bends.p_values[best] < _CHANCE_TO_INSIST


def _at_limit(direction: Direction) -> Notice:
    """Warn of a smooth that needs more knots than it may have."""
    x = direction.curve.argument().text
    return Notice(
        "data",
        f"{direction.name} can't follow the rows with {direction.curve.k} B-splines, and grows no "
        f"further by itself, so its band is too narrow. If {x} is a time, add ar1({x}) or a "
        "smooth with a period. For a jump, add a term for it. Otherwise give k (at most "
        f"{direction.term.most_splines}), or fit parts of the range one at a time.",
    )


def _taken_for_noise(direction: Direction) -> Notice:
    """Warn of a pattern in the residuals that no larger basis would follow."""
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
        elif direction.curve.grows and (
            len(_plainly_missed(bends)) or bends.cycle.p_value < _CHANCE_TO_INSIST
        ):
            yield _taken_for_noise(direction)


def _misses_cycle(direction: Direction, bends: Bends) -> bool:
    """Tell whether the residuals hold a cycle that the rough prior would let through."""
    curve, cycle = direction.curve, bends.cycle
    has_cycle = bool(curve.learned.rough_smooths.get(curve.node.text))
    chance = _CHANCE_TO_INSIST if has_cycle else _CHANCE_OF_CYCLE
    return cycle.p_value < chance and direction.resolves(cycle.turns)


def _is_latent(fit: Fit) -> bool:
    return fit.regression is not None and fit.regression.scales is not None


def require_fine_enough(design: Design, method: Method[Any], rows: UsableRows, fit: Fit) -> None:
    """Refuse an update whose rows plainly call for more knots, which only a refit can add."""
    if not (any(way.curve.grows for way in directions(design)) and _is_latent(fit)):
        return
    for direction, bends in bend_tests(design, method, rows, fit):
        finer = zip(direction.sizes[1:], bends.p_values[1:], strict=True)
        is_coarse = any(direction.allows(k) and p < _CHANCE_TO_INSIST for k, p in finer)
        if is_coarse or _misses_cycle(direction, bends):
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
    """Fit, and refit with more knots while the residuals call for them and the fit uses them.

    Return the last design that was kept, what `fit_with` gave for it, and any warnings.
    """
    result = fit_with(design)
    if not (can_grow(design) and _is_latent(result[0])):
        return design, result, []
    tests, tried = list(bend_tests(design, method, rows, result[0])), _Tried()
    while True:
        larger = _enlarged(design, tests, tried, most_columns)
        if larger is design:
            larger = _roughened(design, tests, tried, most_columns)
        if larger is design:
            design = with_continuations(design, linear(result[0]))
            return design, result, list(_notices(tests, tried))
        trial = fit_with(larger)
        gain = smooths_edf(larger, trial[0]) - smooths_edf(design, result[0])
        is_used = gain >= _least_gain(design, larger)
        changes = larger.basis_sizes.items() - design.basis_sizes.items()
        for name in larger.rough_smooths.keys() - design.rough_smooths.keys():
            # A rough prior uses more degrees of freedom on any curve, so those alone prove nothing.
            is_used &= any(way.name == name and len(_plainly_missed(b)) for way, b in tests)
            is_used |= _criterion(larger, trial[0]) > _criterion(design, result[0])
            changes = {(name, _ROUGH)}
        if is_used:
            design, result, tried = larger, trial, _Tried()
            tests = list(bend_tests(design, method, rows, result[0]))
        else:
            tried |= changes
