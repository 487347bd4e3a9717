"""`inverse`: the value of a column at which the mean is a given one, such as an LD50."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from linbayes.common import checks
from linbayes.common.arrays import Array, Vector, finite_array, runs
from linbayes.common.columns import Chunk, match_name, typed_labels
from linbayes.common.notices import Notice, announce, kept_notices
from linbayes.core.fits.fit import Columns
from linbayes.core.inference.crossings import Crossing, crossings
from linbayes.errors import InputError, listing, quoted
from linbayes.io.tables import Table
from linbayes.model.predicting.outside import Outside
from linbayes.model.predicting.request import Request
from linbayes.model.questions.coefficients import outcomes
from linbayes.model.questions.effects import (
    MeansAlong,
    Question,
    horizon_of,
    means_along,
    request_of,
)
from linbayes.model.questions.settings import FocalVariable, Setting
from linbayes.model.state import State

MOST_VALUES = 10_000
_POINTS_AT_ONCE = 200
_ENDS = ("estimate", "lower", "upper")
_LEAST_MEAN, _LEAST_COMPLEMENT = 1e-290, 1e-12  # nearer to its bound, a mean has lost its digits
_MICROSECONDS_IN_A_DAY = 86_400e6


@dataclass(frozen=True)
class _Curves:
    """The model's means along one column: a curve for each class, cause or response."""

    means: MeansAlong
    labels: Columns  # a row for each curve
    n_curves: int
    bounds: tuple[float, float]  # of any mean

    @staticmethod
    def of(means: MeansAlong, point: float, bounds: tuple[float, float]) -> _Curves:
        """Ask at one point, so that a fault in the question is raised as itself."""
        table = means(np.array([point]))
        labels = {k: column for k, column in table.items() if k not in (*_ENDS, "std_error", "df")}
        return _Curves(means, labels, len(table["estimate"]), bounds)

    def bands(self, points: Vector) -> Array:
        """Return each curve's estimates and ends, as `crossings` takes them."""
        bands = np.concatenate([self._at(run) for run in runs(points, _POINTS_AT_ONCE)], axis=2)
        bands[:, ~np.isfinite(bands[0])] = np.nan
        low, high = self.bounds
        bands[1:, (bands[0] - low < _LEAST_MEAN) | (high - bands[0] < _LEAST_COMPLEMENT)] = np.nan
        return bands

    def _at(self, points: Vector) -> Array:
        """Return the bands at a few points, with NaN at those where a term is undefined."""
        try:
            with np.errstate(all="ignore"):  # the search goes far out, where terms may overflow
                table = self.means(points)
        except InputError:
            if len(points) == 1:
                return np.full((3, self.n_curves, 1), np.nan)
            return np.concatenate([self._at(half) for half in np.array_split(points, 2)], axis=2)
        return np.array([table[name] for name in _ENDS], float).reshape(3, -1, len(points))


def inverse(
    state: State,
    table: Table | None,
    values: ArrayLike,
    question: Question,
    *,
    between: Sequence[object] | None = None,
    readings: int | None = None,
) -> Columns:
    """Return where the mean is each of `values`, with the interval from inverting its band."""
    variable = _focal_number(state, question.column)
    if question.part is not None and not state.causes:
        raise InputError("Here part names one of several causes, and this model has none. Drop it.")
    low, high = _searched_range(state, variable, between)
    is_chance = bool(state.design.classes) or question.time is not None
    targets = _checked_values(values, is_chance=is_chance)
    support = state.method.response_family.response
    bounds = (0.0, 1.0) if is_chance else (support.low, support.high)
    with kept_notices() as of_table:
        means, by_cell = _means_of(state, table, variable, question, readings)
    announce(of_table)
    with kept_notices():  # the points that are only tried on the way are no news
        # Each value of `by` has a search of its own, as it needs no other's points.
        cells = [_Curves.of(own, (low + high) / 2, bounds) for own in by_cell]
        cells = cells or [_Curves.of(means, (low + high) / 2, bounds)]  # which says why
        how = {"extends": between is None, "is_smooth": variable.name in state.design.smoothed}
        by_curve = [c for cell in cells for c in crossings(cell.bands, targets, low, high, **how)]
    found = [crossing for of_curve in by_curve for crossing in of_curve]
    labels: Columns = {
        name: _repeated([cell.labels[name] for cell in cells], len(targets))
        for name in cells[0].labels
    }
    if "value" in labels:
        raise InputError("Two columns of the answer would have one name. Rename one in the data.")
    answer: Columns = {"value": np.tile(targets, len(by_curve))}
    noun, why_open = (
        "probability" if is_chance else "mean",
        _why_open(state, variable, question, readings),
    )
    words = _Words(variable, noun, (low, high), between is None, why_open)
    words.tell(found, answer["value"], labels)
    estimates = np.array([crossing.estimate for crossing in found])
    points, at_once = estimates[np.isfinite(estimates)], _POINTS_AT_ONCE
    if len(cells) > 1 and len(points):  # only the ends can add a warning
        points, at_once = np.unique([points.min(), points.max()]), 1
    with kept_notices() as of_estimates:
        for run in runs(points, at_once):
            means(run)
    announce(dict.fromkeys(of_estimates))
    for name in _ENDS:
        answer[name] = _typed(variable, np.array([getattr(crossing, name) for crossing in found]))
    return answer | labels


def _repeated(columns: Sequence[Sequence[object]], times: int) -> Sequence[object]:
    """Join columns and repeat each label, in a list of their type, since that marks classes."""
    labels = [label for column in columns for label in column for _ in range(times)]
    return type(columns[0])(labels) if isinstance(columns[0], list) else labels


def _why_open(
    state: State, variable: FocalVariable, question: Question, readings: int | None
) -> str:
    """Say why an interval may have no end, and what would give it one."""
    if readings is None:
        return "as the curve may be flat there. More rows, over a wider range, would."
    given = {name for key in question.given or {} for name in match_name(key, state.design.kinds)}
    for effect in state.design.formula.varying:
        sloped = {name for term in effect.terms for factor in term for name in factor.columns()}
        unset = [name for name in effect.grouping.columns() if name not in given]
        if unset and (variable.name in sloped or state.fit.curve is not None):
            return (
                f"as a reading is of a new {listing(unset)}, whose own curve may be flat there. "
                "Name a known one in given or, for the mean curve, leave readings out."
            )
    return (
        "as the curve may be flat there, or change by less than a reading's noise. More readings, "
        "or more rows over a wider range, may."
    )


def _focal_number(state: State, column: object) -> FocalVariable:
    """Return the predictor to solve for, which must have a mean at every value."""
    if not isinstance(column, str):
        raise InputError("inverse solves for one column. Set any others with given.")
    variable = FocalVariable.of(state, column)
    if variable.is_category or variable.calendar:
        raise InputError(
            f"{variable.name} is a category, so it has no values between its levels. inverse needs "
            "a number. To compare the levels, use means."
        )
    for part in (part for node in variable.nodes for part in node.walk()):
        if (part.is_series or part.is_calendar) and variable.name in part.columns():
            raise InputError(
                f"{variable.name} enters through {part.text}, which moves by steps of time, so "
                "there is no curve to invert. Use means, with some times in at."
            )
    return variable


def _searched_range(
    state: State, variable: FocalVariable, between: Sequence[object] | None
) -> tuple[float, float]:
    """Return the range that was given, or else that of the training rows."""
    if between is None:
        trained = state.training_ranges.get(variable.name)
        if trained is None or not -math.inf < trained.low < trained.high < math.inf:
            raise InputError(
                f"This model keeps no range of {variable.name}. Say where to look, as in "
                "between=(0, 10)."
            )
        return trained.low, trained.high
    is_pair = not isinstance(between, str) and np.iterable(between) and len(between) == 2
    ends = [variable.number(variable.label(end, "between")) for end in between] if is_pair else []
    match ends:
        case [float(low), float(high)] if -math.inf < low < high < math.inf:
            return low, high
    raise InputError("between takes a low value and then a higher one, as in between=(0, 10).")


def _checked_values(values: ArrayLike, *, is_chance: bool) -> Vector:
    targets = np.atleast_1d(finite_array("values", values))
    if targets.ndim != 1 or not 0 < len(targets) <= MOST_VALUES:
        raise InputError(f"values takes a number, or a list of up to {MOST_VALUES:,}.")
    if is_chance and (outside := targets[(targets <= 0) | (targets >= 1)]).size:
        raise InputError(
            f"The probability never crosses {outside[0]:g}. Give values strictly between 0 and 1, "
            "such as 0.5 for an LD50."
        )
    return targets


def _means_of(
    state: State,
    table: Table | None,
    variable: FocalVariable,
    question: Question,
    readings: int | None,
) -> tuple[MeansAlong, Iterable[MeansAlong]]:
    """Return what `means_along` does: of the table, or else of the row that `given` describes."""
    given = {} if question.given is None else question.given
    if not isinstance(given, Mapping):
        raise InputError('given takes a value by column, as in given={"week": 19}.')
    weight: dict[str, float] = {}
    if readings is not None:
        given, weight = _without_precision(state, variable, given)
    fixed = [(FocalVariable.of(state, name), value) for name, value in given.items()]
    named = [variable.name, *(other.name for other, _ in fixed)]
    if len(set(named)) < len(named):
        raise InputError(f"Name each column only once, and leave {variable.name} out of given.")
    design = state.design
    timed = {name for g in design.groups if not g.is_scatter for name in g.levels.node.columns()}
    needed = (name for name in design.predictors if name in timed or name not in design.dispensable)
    unset = [name for name in needed if name not in named]
    if readings is not None or state.fit.densities is not None:
        _require_one_row(unset, question)
        setting = Setting(tuple((other, other.label(value, "given")) for other, value in fixed))
        request = _request_of_row(state, question, readings)
        of_row = partial(_of_one_row, request, variable, setting, weight, readings)
        return of_row, [of_row]
    if table is None:
        rows: Columns = {"one row, whose columns are all set": [0]}
        by = [FocalVariable.of(state, name) for name in checks.column_names("by", question.by)]
        if categories := [column for column in by if column.levels]:
            crossed = zip(*product(*(column.levels for column in categories)), strict=True)
            pairs = zip(categories, crossed, strict=True)
            rows = {column.name: typed_labels(labels, column.kind) for column, labels in pairs}
        if unset := [name for name in unset if name not in rows]:
            raise InputError(
                f"The answer depends on {listing(unset)}. Set that with given, as in "
                f"given={{{quoted(unset[0])}: ...}}, or give data to average over."
            )
        if question.groups == "known" or question.weights or len(categories) < len(by):
            raise InputError(
                'weights, groups="known", and by for anything but a category, need data.'
            )
        table = state.table(pl.DataFrame(rows))
        question = replace(question, names_no_groups=True)
    return means_along(state, table, question)


def _without_precision(
    state: State, variable: FocalVariable, given: Mapping[str, object]
) -> tuple[Mapping[str, object], dict[str, float]]:
    """Take from `given` the weight of a reading, which a model of precisions must be told."""
    if not (state.precisions and state.weights) or state.fit.no_intervals or state.fit.known_errors:
        return given, {}
    if state.weights == variable.name:  # each point that is tried is then its own weight
        return given, {}
    if not (names := match_name(state.weights, given)):
        raise InputError(
            "The weights are precisions, so the noise of a reading depends on its own. "
            f"Give that, as in given={{{quoted(state.weights)}: ...}}."
        )
    weight = checks.number(state.weights, given[names[0]], strict=True)
    if state.weights not in state.design.predictors:
        given = {name: value for name, value in given.items() if name != names[0]}
    return given, {state.weights: weight}


def _require_one_row(unset: list[str], question: Question) -> None:
    """Refuse a question that leaves open which row it is about."""
    if unset or question.by is not None or question.weights or question.groups == "known":
        names = listing(unset) or "its group"
        raise InputError(
            "A reading, like a Gaussian classifier's probability, is of one row, so it takes no "
            f"average, by or groups. Set {names} with given."
        )


def _request_of_row(state: State, question: Question, readings: int | None) -> Request:
    """Return the request for one row's distribution, if the model has the kind that is wanted."""
    level = checks.interval_level(question.level)
    is_chance = state.design.classes or state.method.has_baseline
    if readings is not None:
        checks.whole_number("readings", readings)
    if readings and (is_chance or question.time is not None or question.within is not None):
        raise InputError(
            "readings is for a measured number, such as an absorbance, and not for a probability "
            "or for a question with time or within. Leave it out."
        )
    horizon_of(state, question.time, question.within)  # which a classifier refuses
    if readings and (state.fit.no_intervals or state.fit.known_errors):
        reason = state.fit.no_intervals or "Its rows came with their own errors."
        raise InputError(f"readings needs the noise of a new row, and this fit has none. {reason}")
    request = replace(request_of(state, question.units, False), level=level)
    request.require_mean()
    return request


def _of_one_row(
    request: Request,
    variable: FocalVariable,
    setting: Setting,
    weight: Mapping[str, float],
    readings: int | None,
    x: Vector,
) -> Columns:
    """Return one row's prediction at each x, with the band of the mean of so many new readings."""
    state = request.state
    columns = {name: np.full(len(x), value) for name, value in weight.items()}
    rows = setting.applied(Chunk(columns | {variable.name: x}, np.arange(1, len(x) + 1)))
    block = state.with_precisions(state.design.encode(rows), rows)
    announce(Outside.of(state, rows).notices(state))
    if readings is None:  # a Gaussian classifier, which has no intervals
        chances = np.exp(request.log_proba(block)).T
        chances = chances[1:] if len(chances) == 2 else chances
        table = dict.fromkeys(_ENDS, np.full(chances.size, np.nan)) | {"estimate": chances.ravel()}
        return table | outcomes(state, state.design.classes[-len(chances) :], len(x))
    assert request.level is not None
    bands = [
        _band_of_average(
            predictive.mean,
            predictive.mean_interval(request.level),
            predictive.interval(request.level),
            readings,
        )
        for predictive in request.predictives(block)
    ]
    table = dict(zip(_ENDS, np.hstack(bands), strict=True))
    return table | outcomes(state, state.layout.outcomes, len(x))


def _band_of_average(
    mean: Vector, of_mean: tuple[Vector, Vector], of_one: tuple[Vector, Vector], count: int
) -> Array:
    """Return the mean, and the ends for an average of `count` rows, from those for one and for all.

    The noise's part of the squared half-width falls as 1 / count, and by the Cornish-Fisher
    expansion so does the shift that its skew gives both ends. For Gaussian noise this is exact.
    """
    if count == 1:
        return np.array([mean, *of_one])
    ends, shares = np.array([of_mean, of_one]), np.array([count - 1, 1]) / count
    middle = shares @ ends.mean(axis=1)
    half_width = np.sqrt(shares @ (ends[:, 1] - ends[:, 0]) ** 2) / 2
    return np.array([mean, middle - half_width, middle + half_width])


def _typed(variable: FocalVariable, numbers: Vector) -> Vector | pl.Series:
    """Return days as times, if the column holds dates. One past any calendar is then null."""
    if variable.kind != "date":
        return numbers
    ticks = np.where(np.abs(numbers) < 7e5, np.rint(numbers * _MICROSECONDS_IN_A_DAY), np.nan)
    return pl.Series(ticks, nan_to_null=True).cast(pl.Int64).cast(pl.Datetime("us"))


@dataclass(frozen=True)
class _Words:
    """The sentences that name a value with no crossing or several, and an end with no bound."""

    variable: FocalVariable
    noun: str  # "mean" or "probability"
    searched: tuple[float, float]
    extends: bool
    why_open: str

    def tell(self, found: list[Crossing], values: Vector, labels: Columns) -> None:
        """Warn of each kind of trouble once. If no value has an answer, that is an error."""
        by_kind: dict[str, list[str]] = {}
        for row, crossing in enumerate(found):
            of = [f"{k} = {quoted(column[row])}" for k, column in labels.items() if k != "groups"]
            value = f"{values[row]:.6g}" + (f" (for {listing(of)})" if of else "")
            if trouble := self._trouble(crossing, value):
                by_kind.setdefault(trouble[0], []).append(trouble[1])
        texts = [
            f"{kind}: {first}" + (f" The same goes for {len(rest):,} more." if rest else "")
            for kind, (first, *rest) in by_kind.items()
        ]
        if all(len(crossing.places) != 1 for crossing in found):
            raise InputError(" ".join(texts))
        announce(Notice("data", text) for text in texts)

    def _shown(self, number: float) -> str:
        if self.variable.kind == "date" and abs(number) < 7e5:
            return str(np.datetime64(math.floor(number), "D"))
        return f"{number:.6g}"

    def _trouble(self, crossing: Crossing, value: str) -> tuple[str, str] | None:
        name, (low, high) = self.variable.name, map(self._shown, self.searched)
        if math.isnan(crossing.reach[0]):
            return "No crossing", f"the rows leave the {self.noun} undetermined along {name}."
        if not crossing.places:
            beyond = ", and it doesn't reach that value further out" if self.extends else ""
            return "No crossing", (
                f"the {self.noun} is never {value}. As {name} goes from {low} to {high} it stays "
                f"between {crossing.reach[0]:.6g} and {crossing.reach[1]:.6g}{beyond}, unless by a "
                "jump."
            )
        if len(crossing.places) > 1:
            return "Several crossings", (
                f"the {self.noun} is {value} where {name} is "
                f"{listing(map(self._shown, crossing.places))}. Choose one with "
                "between=(low, high) (--between)."
            )
        if not any(crossing.is_open):
            return None
        side = {(True, False): "from below", (False, True): "from above"}.get(
            crossing.is_open, "on either side"
        )
        where = "" if self.extends else f" between {low} and {high}"
        return "Unbounded", (
            f"the rows don't bound the {name} at which the {self.noun} is {value} {side}{where}, "
            f"{self.why_open}"
        )
