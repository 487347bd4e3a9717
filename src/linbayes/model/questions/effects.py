"""`means` and `effects`: predictions averaged over rows, with some columns set or shifted."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import combinations, groupby, product
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from scipy.linalg import block_diag

from linbayes.common import checks
from linbayes.common.arrays import Matrix, Vector, row_squares, runs
from linbayes.common.columns import Chunk, resolve_name, typed_labels
from linbayes.common.notices import announce
from linbayes.core.fits.fit import ClassLabels, Columns
from linbayes.core.inference import multiplicity
from linbayes.core.inference.averages import Totals
from linbayes.core.inference.lifetimes import Horizon
from linbayes.core.inference.quantities import Quantity
from linbayes.core.linalg.factor import triangularise
from linbayes.errors import InputError, listing
from linbayes.io.tables import Table
from linbayes.model.predicting.request import Request
from linbayes.model.questions.averaging import MOST_CELLS, Averaging, Cell
from linbayes.model.questions.coefficients import joined, outcomes
from linbayes.model.questions.monotone import keeps_direction
from linbayes.model.questions.settings import MOST_SETTINGS, FocalVariable, Setting
from linbayes.model.responses.options import require_times
from linbayes.model.state import State

if TYPE_CHECKING:
    from linbayes.core.inference.curve_means import ParameterMeans

_FEW_VALUES = 12
_MOST_TABULATED = 2**21  # numbers, in the gradients and draws of the areas tabulated at once
_PASSES_OF_A_SEARCH = 128  # about how many points it tries

MeansAlong = Callable[[Vector], Columns]
"""It takes values of one number to the table of `means`, less those values."""


@dataclass(frozen=True)
class Question:
    """The arguments that `means` and `effects` share."""

    column: str | Sequence[str] | None  # with None, the rows are averaged as they stand
    at: object = None
    by: str | Sequence[str] | None = None
    given: Mapping[str, object] | None = None
    groups: str | None = None  # which is "population" if a column is set, and else "known"
    weights: str | None = None
    units: str | None = None
    simultaneous: bool = False
    level: float = 0.95
    time: float | None = None
    within: float | None = None
    at_least: int | None = None  # of ordered classes: ask of this one and those above it together
    holds_calendar: bool = False  # each row keeps its own month and the like, as its date is set
    names_no_groups: bool = False  # the rows are made up, and stand for the groups' population
    part: str | None = None  # a curve's parameter, in place of its mean, or the one cause to tell


@dataclass(frozen=True)
class _Answer:
    """Some rows of the table: a quantity for each, and any estimates that replace their own."""

    cell: Cell
    quantities: list[Quantity]
    estimates: Vector | None
    rows: list[Columns] | None = None  # in place of the quantities, if they are tabulated already


class _Asked:
    """A question, checked against a model and a table."""

    def __init__(self, state: State, table: Table, question: Question, ratio: bool = False) -> None:
        """Check the question's columns and values, and prepare the rows to average over."""
        self.state, self.question = state, question
        checks.interval_level(question.level)
        column = question.column
        names = column if isinstance(column, list | tuple) else [cast(str, column)]
        names = [] if column is None else names
        self.population = bool(names)
        if question.groups is not None:
            groups = checks.choice("groups", question.groups, ("population", "known"))
            self.population = groups == "population"
        self.variables = [FocalVariable.of(state, name) for name in names]
        given = {} if question.given is None else question.given
        if not isinstance(given, Mapping):
            raise InputError('given takes a value by column, as in given={"week": 19}.')
        fixed = [FocalVariable.of(state, name) for name in given]
        pairs = zip(fixed, given.values(), strict=True)
        self.given = tuple((variable, variable.label(value, "given")) for variable, value in pairs)
        every = [variable.name for variable in (*self.variables, *fixed)]
        if (column is not None and not names) or len(set(every)) < len(every):
            raise InputError("Name at least one column to set, and each of them only once.")
        self.parameter = None if state.causes else question.part
        self.cause = None
        if state.causes and question.part is not None:
            self.cause = str(state.of_cause(question.part).cause)
        self.averaging = Averaging(
            request_of(state, question.units, ratio and self.parameter is None),
            table,
            every,
            question.by,
            horizon_of(state, question.time, question.within),
            question.weights,
        )
        if self.parameter is not None:
            from linbayes.model.questions.curves import parameter_of

            self.averaging.parameter = parameter_of(state, question.part)
            if question.units is not None:
                raise InputError("units is for the response, and part asks of a parameter.")
        if question.holds_calendar:
            self.averaging.hold_calendar()
        if both := [name for name in self.averaging.by if name in every[len(names) :]]:
            raise InputError(f"{both[0]} can't be both given and the column of by.")

    def require_mean(self, *, of_effects: bool) -> None:
        """Refuse means that the training rows deny, along any column that the question names."""
        names, averaging = [variable.name for variable in self.variables], self.averaging
        if averaging.horizon == Horizon() and averaging.parameter is None:
            columns = [*names, *sorted(averaging.asked.difference(names))]
            averaging.request.require_mean(columns, effects_of=names if of_effects else ())

    def require_dependence(self) -> None:
        """Refuse an effect on a curve's parameter that the model assumes to be none."""
        if self.parameter is not None:
            from linbayes.model.questions.curves import require_dependence

            for variable in self.variables:
                require_dependence(self.state, self.parameter, variable)

    def each_cell(self) -> Iterator[_Asked]:
        """Yield the same question of the rows of each value of `by` in turn."""
        for averaging in self.averaging.each_cell():
            asked = copy(self)
            asked.averaging = averaging
            yield asked

    def combinations(self) -> list[tuple[str, ...]]:
        """Return every combination of the focal variables' values, the first changing fastest."""
        at = self.question.at
        if not isinstance(at, Mapping):
            if at is not None and len(self.variables) > 1:
                raise InputError(
                    'With several columns, at is by column, as in at={"age": [30, 60]}.'
                )
            at = {self.variables[0].name: at}
        chosen = {FocalVariable.of(self.state, name).name: values for name, values in at.items()}
        if others := chosen.keys() - {variable.name for variable in self.variables}:
            raise InputError(f"at names {listing(sorted(others))}. To set that too, use given.")
        by_variable = [
            self._values(variable, chosen.get(variable.name)) for variable in self.variables
        ]
        if math.prod(map(len, by_variable)) > MOST_CELLS:
            raise InputError(f"That is over {MOST_CELLS:,} combinations. Choose fewer with at.")
        return [values[::-1] for values in product(*by_variable[::-1])]

    def _values(self, variable: FocalVariable, at: object) -> list[str]:
        """Return the values in `at`, or by default all of a variable's levels or few values."""
        if at is not None:
            return variable.checked(at)
        most = MOST_SETTINGS if variable.is_category else _FEW_VALUES
        example = "[1, 2]" if len(self.variables) == 1 else f'{{"{variable.name}": [1, 2]}}'
        text = (
            f"{variable.name} has too many values to try each. "
            f"Choose some with at, as in at={example}."
        )
        if len(variable.levels) > most or variable.kind == "date":
            raise InputError(text)
        return list(variable.levels) or self.averaging.present(variable.name, most, text)

    def cells(self, values: Sequence[tuple[str, ...]], **how: Any) -> Iterator[Cell]:
        """Return the averages at each combination of values, with the given columns set too."""
        settings = [
            Setting((*self.given, *zip(self.variables, labels, strict=False))) for labels in values
        ]
        cells = self.averaging.cells(
            settings,
            population=self.population,
            names_no_groups=self.question.names_no_groups,
            **how,
        )
        if self.averaging.parameter is not None:
            return map(_in_own_units, cells)
        if self.cause is not None:
            place = self.state.cause_names.index(self.cause)
            return (replace(cell, totals=[t.only(place) for t in cell.totals]) for cell in cells)
        if (first := self.question.at_least) is None:
            return cells
        return (
            replace(cell, totals=[totals.added_from(first) for totals in cell.totals])
            for cell in cells
        )

    def table(self, keys: Columns, answers: Iterable[_Answer], n_paired: int = 0) -> Columns:
        """Return the answers as a table, with intervals and p-values adjusted for multiplicity.

        `n_paired` counts the means, where the rows are all pairs of them.
        """
        level, largest = self.question.level, None
        if self.question.simultaneous:
            largest = _largest(self.state, answers := list(answers), n_paired)
        level_for = cache(partial(multiplicity.level_for_each, largest, level)) if largest else None
        tables = []
        for answer in answers:
            predictor = answer.cell.mean.predictor
            rows = list(answer.rows or [])
            for quantity in answer.quantities:
                row_level = level if level_for is None else level_for(_dof(quantity, answer.cell))
                rows.append(quantity.table(predictor, row_level))
            if answer.estimates is not None:
                for row, estimate in zip(rows, answer.estimates, strict=True):
                    row["estimate"] = np.where(np.isnan(row["estimate"]), np.nan, estimate)
            tables.append(_rows(self.state, keys, rows, answer.cell.labels, self.cause))
            if n_paired and largest is None and "p_value" in tables[-1]:
                by_class = tables[-1]["p_value"].reshape(-1, len(rows))
                tables[-1]["p_value"] = np.concatenate(list(map(multiplicity.holm, by_class)))
        table = joined(tables)
        if largest is not None and "p_value" in table:
            dofs = table.get("df", [math.inf] * len(table["p_value"]))
            adjust = partial(multiplicity.adjusted_p_value, largest)
            table["p_value"] = list(map(adjust, table["p_value"], dofs))
        if len(self.state.design.classes) > 2 and self.question.at_least is None:
            table["class"] = ClassLabels(table["class"])
        return table


def _in_own_units(cell: Cell) -> Cell:
    """Take the means of a curve's parameter from the scale that it is fitted on to its own."""
    mean = cast("ParameterMeans", cell.mean)
    totals, estimates = zip(*map(mean.in_own_units, cell.totals), strict=True)
    return replace(cell, totals=list(totals), predicted=np.array(estimates))


def horizon_of(state: State, time: float | None, within: float | None) -> Horizon:
    """Return the time at which, or within which, a model of times is asked about."""
    given = {name: v for name, v in (("time", time), ("within", within)) if v is not None}
    for name in given:
        require_times(state, name)
    if len(given) > 1:
        raise InputError("Give time or within, not both.")
    if state.causes and not given:
        raise InputError(
            "The chance of a cause is by some time. Give time= for each cause's incidence then, "
            "or within= for the mean time lost to it up to then."
        )
    if state.method.has_baseline and not given:
        raise InputError(
            "A hazard model has no mean time, as some rows outlast the study. Give time= for the "
            "chance to outlast a time, or within= for the mean time lived up to it."
        )
    return Horizon(
        **{name: checks.number(name, value, strict=True) for name, value in given.items()}
    )


def request_of(state: State, units: str | None, ratio: bool) -> Request:
    """Return the request for these units. A ratio of a logged response is in its own units."""
    logged = state.design.logged
    if ratio and logged and not logged[1] and units is None and state.fit.no_intervals:
        request = Request(state, shift=0.0)  # the noise, which it lacks, would cancel
    else:
        request = Request.checked(state, units="original" if ratio and logged else units)
    if units is not None:
        checks.choice("units", units, ("original",))
    if request.shift is not None and not state.method.response_family.link.linear:
        raise InputError(
            f"The {state.name} model has a link of its own, so its response needs no log. For "
            "means in the response's units, fit it without one."
        )
    return request


def _dof(quantity: Quantity, cell: Cell) -> float:
    """Return the least degrees of freedom over the classes.

    They are rounded to six figures, so that rows which are alike share the work.
    """
    dof = np.min(quantity.error_distribution(cell.mean.predictor).dof)
    return float(f"{dof:.6g}")


def _largest(state: State, answers: list[_Answer], n_paired: int) -> multiplicity.Largest:
    """Return the distribution of the largest |t| among the rows, for simultaneous intervals."""
    if n_paired and len(answers) == 1 and len(answers[0].quantities[0].value) == 1:
        return multiplicity.AllPairs(n_paired)
    by_response: dict[int, list[_Answer]] = {}
    for answer in answers:
        by_response.setdefault(id(answer.cell.mean), []).append(answer)
    if sum(len(q.value) for answer in answers for q in answer.quantities) > MOST_CELLS:
        raise InputError(f"simultaneous takes at most {MOST_CELLS:,} rows. Choose fewer with at.")
    blocks = []
    for of_response in by_response.values():
        predictor = of_response[0].cell.mean.predictor
        quantities = [quantity for answer in of_response for quantity in answer.quantities]
        if state.causes:  # whose errors are all in their changes
            changes = np.vstack([cast(Matrix, quantity.changes) for quantity in quantities])
            blocks.append(triangularise(changes[row_squares(changes) > 0].T).T)
            continue
        gradients = np.vstack([quantity.gradient for quantity in quantities])
        if predictor.posterior is None:
            raise InputError("simultaneous needs intervals, and this fit has none.")
        blocks.append(predictor.loadings(gradients[~predictor.undetermined(gradients)]))
    return multiplicity.Correlated.of(block_diag(*blocks))


def _rows(
    state: State, keys: Columns, tables: list[Columns], more: Columns, cause: str | None
) -> Columns:
    """Return a row for each of the tables, and for each class where there are more than two."""
    table = {name: np.stack([t[name] for t in tables], axis=1).ravel() for name in tables[0]}
    n_classes = len(tables[0]["estimate"])
    labels = outcomes(state, state.cause_names or state.design.classes[:n_classes], len(tables))
    if cause is not None:
        labels = {"cause": [cause] * len(tables)}
    labels |= {name: [value] * (n_classes * len(tables)) for name, value in more.items()}
    if "df" in table and "df" in (*keys, *labels):  # a column of the data keeps its name
        table["df_"] = table.pop("df")
    if len({*keys, *table, *labels}) < len(keys) + len(table) + len(labels):
        raise InputError("Two columns of the answer would have one name. Rename one in the data.")
    return {**{name: list(values) * n_classes for name, values in keys.items()}, **table, **labels}


def means(state: State, table: Table, question: Question) -> Columns:
    """Return the mean response over the rows, at each value of the focal variables."""
    asked = _Asked(state, table, question)
    asked.require_mean(of_effects=False)
    if question.column is None:
        return _post_stratified(asked)
    values = asked.combinations()
    keys = {
        variable.name: typed_labels(labels, variable.kind)
        for variable, labels in zip(asked.variables, zip(*values, strict=True), strict=True)
    }
    return _means_at(asked, values, keys)


def _post_stratified(asked: _Asked) -> Columns:
    """Return the average of the rows as they stand, within each of up to 10,000 values of `by`."""
    question = asked.question
    if question.at is not None:
        raise InputError("at gives the values of a column to set, and no column was named.")
    if question.simultaneous:  # which needs all the areas in one posterior
        return _means_at(asked, [()], {})
    # Areas that share a posterior are tabulated together, which takes little longer than for one.
    by_mean = groupby(asked.cells([()], areas=True), lambda cell: id(cell.mean))
    batches = (list(cells) for _, cells in by_mean)
    answers = (
        answer
        for cells in batches
        for some in runs(cells, _MOST_TABULATED // _n_numbers(cells[0]))
        for answer in _tabulated(some, question.level)
    )
    return _without_tests(asked.table({}, answers), {})


def _n_numbers(cell: Cell) -> int:
    return cell.totals[0].gradient.size + cell.totals[0].remainder.size


def _tabulated(cells: Sequence[Cell], level: float) -> Iterator[_Answer]:
    """Yield the answer for each of some cells, which have one setting and one mean response."""
    mean, together = cells[0].mean, Totals.joined([cell.totals[0] for cell in cells])
    table = Quantity.of(together, mean, mean.link).table(mean.predictor, level)
    by_cell = {name: np.reshape(column, (len(cells), -1)) for name, column in table.items()}
    for place, cell in enumerate(cells):
        yield _Answer(cell, [], cell.predicted, [{k: rows[place] for k, rows in by_cell.items()}])


def means_along(
    state: State, table: Table, question: Question
) -> tuple[MeansAlong, Iterable[MeansAlong]]:
    """Return the means along one number: for all the rows, and for each value of `by` alone.

    They are for a search, which asks many times, so each call takes fewer posterior draws.
    """
    asked = _Asked(state, table, question)
    asked.require_mean(of_effects=False)
    asked.averaging.rows.keep()
    asked.averaging.n_passes = _PASSES_OF_A_SEARCH
    return partial(_along, asked), (partial(_along, own) for own in asked.each_cell())


def _along(asked: _Asked, points: Vector) -> Columns:
    return _means_at(asked, [(repr(point),) for point in points.tolist()], {})


def _means_at(asked: _Asked, values: Sequence[tuple[str, ...]], keys: Columns) -> Columns:
    answers = (
        _Answer(
            cell,
            [Quantity.of(totals, cell.mean, cell.mean.link) for totals in cell.totals],
            cell.predicted,
        )
        for cell in asked.cells(values)
    )
    return _without_tests(asked.table(keys, answers), keys)


def _without_tests(table: Columns, keys: Columns) -> Columns:
    tests = {"p_value", "p_positive"} - keys.keys()
    return {name: column for name, column in table.items() if name not in tests}


def effects(
    state: State, table: Table, question: Question, *, ratio: bool = False, pairs: bool = False
) -> Columns:
    """Return the differences or ratios between those means, or the average slope of a number."""
    if question.column is None:
        raise InputError("An effect is of some column, so name one. For plain averages, use means.")
    asked = _Asked(state, table, question, ratio)
    asked.require_mean(of_effects=True)
    asked.require_dependence()
    variable, *others = asked.variables
    is_of_number = question.at is None and not (variable.is_category or others)
    if is_of_number and (ratio or pairs):
        text = f"{variable.name} is a number, so ratio and pairs need values in at."
        asked.averaging.present(variable.name, _FEW_VALUES, text)
    elif is_of_number:
        if (parameter := asked.averaging.parameter) and not parameter[1].linear:
            raise InputError(
                f"{question.part} is fitted on the {parameter[1].scale} scale, so it has no one "
                f"slope. Give two values of {variable.name} in at."
            )
        resolve_name(variable.name, table.schema.kinds)
        announce(variable.jumps())
        if variable.name in state.design.nullable.set_aside:
            rows = asked.averaging.rows
            rows.parts = rows.parts.map(partial(_having, variable.name))
        slopes = (
            _Answer(cell, [Quantity.of(cell.totals[0], cell.mean)], cell.predicted)
            for cell in asked.cells([()], slope_of=variable.name)
        )
        if keeps_direction(state, variable.name, at_every_value=True):
            slopes = (_one_signed(slope) for slope in slopes)
        return asked.table({"contrast": ["slope"]}, slopes)
    values = asked.combinations()
    if len(set(values)) < max(len(values), 2):
        names = listing(variable.name for variable in asked.variables)
        raise InputError(f"An effect needs two or more values of {names}, all different.")
    compared = [(a, b) for a, b in combinations(range(len(values)), 2) if pairs or not a]
    if len(compared) > MOST_CELLS:
        raise InputError(f"That is more than {MOST_CELLS:,} pairs. Choose some levels with at.")
    answers = (_compared(cell, compared, ratio) for cell in asked.cells(values, ratio=ratio))
    if not others and keeps_direction(state, variable.name, at_every_value=False):
        answers = (_one_signed(answer) for answer in answers)
    labels, sign = [", ".join(combination) for combination in values], "/" if ratio else "-"
    keys = {"contrast": [f"{labels[b]} {sign} {labels[a]}" for a, b in compared]}
    return asked.table(keys, answers, len(values) if pairs else 0)


def _one_signed(answer: _Answer) -> _Answer:
    """Mark the effects of a column whose curve is monotone."""
    return replace(answer, quantities=[replace(q, one_signed=True) for q in answer.quantities])


def _having(column: str, chunk: Chunk) -> Chunk | None:
    """Return the rows that have a value of this column, as only they have a slope in it."""
    rows = chunk.filter(chunk.complete([column]))
    return rows if len(rows) else None


def _compared(cell: Cell, pairs: list[tuple[int, int]], ratio: bool) -> _Answer:
    """Return the second mean of each pair against the first."""
    totals, mean, predicted = cell.totals, cell.mean, cell.predicted
    if ratio:
        ratios = [Quantity.ratio(totals[b], totals[a], mean) for a, b in pairs]
        estimates = (
            None if predicted is None else np.array([predicted[b] / predicted[a] for a, b in pairs])
        )
        return _Answer(cell, ratios, estimates)
    gaps = None if predicted is None else np.array([predicted[b] - predicted[a] for a, b in pairs])
    return _Answer(cell, [Quantity.of(totals[b] - totals[a], mean) for a, b in pairs], gaps)
