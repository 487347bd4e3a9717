"""The questions that a model answers with one small table."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Unpack

import polars as pl
from numpy.typing import ArrayLike

from linbayes.api import options as declared
from linbayes.api.declared import question
from linbayes.api.frames import answered
from linbayes.core.fits.causes import by_cause
from linbayes.core.fits.fit import ClassLabels, Columns
from linbayes.display.results import as_frame
from linbayes.errors import InputError
from linbayes.io.interop import Data, Frame
from linbayes.io.options import Reading
from linbayes.io.paths import find_files, is_path
from linbayes.io.write import check_output, write_table
from linbayes.model.fitted import Fitted
from linbayes.model.state import State

if TYPE_CHECKING:
    from linbayes.model.decisions.goal import Choice


def _if_table(options: Data, aim: Mapping[str, Any]) -> Data:
    """Return the call's table. A mapping of lists and ranges says nothing of a kind of frame."""
    return aim["data"] if isinstance(options, Mapping) else options


def _choice(state: State, options: Data, aim: Mapping[str, Any]) -> Choice:
    """Return the choice among options that a call's goal, cost, horizon and value describe."""
    from linbayes.model.decisions.goal import Choice

    reading, value, data = Reading.split(aim)[0], aim["value"], aim["data"]
    table = None
    if data is not None:  # of a file and a frame, the file is what the options for reading are for
        table = state.table(data, reading if is_path(data) or not is_path(options) else Reading())
        reading = reading if is_path(options) else Reading()
    goal = "max" if aim["goal"] is None and value is not None else aim["goal"]
    return Choice.of(state, reading, goal, aim["cost"], aim["time"], aim["within"], value, table)


class Questions(Fitted):
    """The methods of `Model` that average its predictions, test its terms or choose an option."""

    def __init__(self, state: State, *, inputs: Sequence[str] = ()) -> None:
        super().__init__(state)
        self._inputs = tuple(map(os.path.abspath, inputs))

    def _answered(self, frame: pl.DataFrame, data: Data = None) -> Frame:
        """Return a frame in the kind of the call's `data`, or else of the training data."""
        return answered(frame, data, fitted_on_pandas=self._state.fitted_on_pandas)

    def _table(self, columns: Columns, data: Data = None) -> Frame:
        """Return columns as the caller's kind of frame, with classes in the response's own type."""
        classes = {
            name: self._state.typed(values)
            for name, values in columns.items()
            if type(values) is ClassLabels
        }
        return self._answered(as_frame(columns | classes), data)

    def _of_each_hazard(self, ask: Callable[[State], Columns]) -> Columns:
        """Return a table about the coefficients, or those of several causes, one under another."""
        state = self._state
        return (
            by_cause(state.cause_names, [*map(ask, state.causes)]) if state.causes else ask(state)
        )

    @question
    def means(
        self, column: str | Sequence[str] | None, data: Data, **options: Unpack[declared.Means]
    ) -> Frame:
        """Average the predictions over `data`, with `column` set to each level or value in `at`.

        The table has that column, then ``estimate, std_error, lower, upper``, in the response's
        units or as a probability. Several columns give every combination of their values. With
        several causes it is of each one's incidence, and has a column ``cause``.

        With None for the column, the rows are averaged as they stand, each in its own groups. That
        is post-stratification (MRP): `data` is a census, `weights` its counts and `by` its areas.

        Examples
        --------
        >>> from linbayes import fit
        >>> data = {"diet": list("aaabbb"), "gain": [4, 5, 6, 7, 8, 9]}
        >>> fit("gain ~ diet", data, "ols").means("diet", data)["estimate"].round(6).to_list()
        [5.0, 8.0]
        """
        from linbayes.model.questions import effects

        reading, asked = Reading.split(options)
        table = self._state.table(data, reading)
        question = effects.Question(column, **asked)
        return self._table(effects.means(self._state, table, question), data)

    @question
    def effects(
        self, column: str | Sequence[str], data: Data, **options: Unpack[declared.Effects]
    ) -> Frame:
        """Compare each of the `means` with the first or, for a number, give its mean slope.

        The table has ``contrast, estimate, std_error, lower, upper``, then ``p_value`` or
        ``p_positive``. For a `ratio`, that is the probability of one above 1, and a logged response
        has the ratio of its own means.

        Examples
        --------
        >>> from linbayes import fit
        >>> data = {"diet": list("aaabbb"), "gain": [4, 5, 6, 7, 8, 9]}
        >>> table = fit("gain ~ diet", data, "ols").effects("diet", data)
        >>> table["contrast"][0], round(table["estimate"][0], 6)
        ('b - a', 3.0)
        """
        from linbayes.model.questions import effects

        reading, asked = Reading.split(options)
        how = {name: asked.pop(name) for name in ("ratio", "pairs")}
        table, question = self._state.table(data, reading), effects.Question(column, **asked)
        return self._table(effects.effects(self._state, table, question, **how), data)

    @question
    def inverse(
        self, column: str, values: ArrayLike, data: Data = None, **options: Unpack[declared.Inverse]
    ) -> Frame:
        """Find the `column` at which the mean, or the probability, is each of `values`.

        This is an LD50, or inverse prediction from a calibration curve. The table has ``value,
        estimate, lower, upper``. The interval is where the band of `means` holds the value, as in
        Fieller's method, so it includes no noise unless `readings` is given. Other columns are
        `given`, or averaged over the rows of `data`.

        Examples
        --------
        >>> from linbayes import fit
        >>> data = {"dose": [1, 2, 4, 8, 16], "dead": [2, 5, 10, 15, 18]}
        >>> model = fit("cbind(dead, 20 - dead) ~ log(dose)", data, "logistic")
        >>> [round(number, 2) for number in model.inverse("dose", 0.5).row(0)]
        [0.5, 4.0, 2.87, 5.58]
        """
        from linbayes.model.questions import effects, inverse

        reading, asked = Reading.split(options)
        if data is None and reading != Reading():
            raise InputError("The options for reading a file can have no effect without data.")
        how = {name: asked.pop(name) for name in ("between", "readings")}
        table = None if data is None else self._state.table(data, reading)
        question = effects.Question(column, **asked)
        return self._table(inverse.inverse(self._state, table, values, question, **how), data)

    @question
    def contrast(
        self, weights: Mapping[str, float], level: float = 0.95, *, part: str | None = None
    ) -> Frame:
        """Estimate a weighted sum of coefficients, such as ``{"a": 1, "b": -1}``.

        The table has one row, with the columns of `effects`. For terms in the formula of a curve's
        parameter that is fitted on the log scale, it also has their ``ratio`` and its interval.
        """
        from linbayes.model.questions import coefficients

        if part is not None and self._state.causes:
            return self._table(coefficients.contrast(self._state.of_cause(part), weights, level))
        return self._table(
            self._of_each_hazard(lambda own: coefficients.contrast(own, weights, level, part))
        )

    @question
    def covariance(self) -> Frame:
        """Return the coefficients' covariance as a table: ``term``, and a column for each term."""
        from linbayes.model.questions import coefficients

        return self._table(self._of_each_hazard(coefficients.covariance))

    @question
    def anova(self) -> Frame:
        """Test each term after all the others that don't contain it (type II tests).

        The table has ``term, df, statistic, p_value``. Each is a Wald test. The statistic is F
        where the coefficients have t tests, and ``df_error`` then comes last. Otherwise it is
        chi-square.
        """
        from linbayes.model.questions import coefficients

        return self._table(self._of_each_hazard(coefficients.anova))

    @question
    def best(self, options: Data, **aim: Unpack[declared.Best]) -> Frame:
        """Rank the options, least regret first, with ``estimate, lower, upper, p_best, regret``.

        `regret` is what taking an option is expected to lose against the truly best one.
        ``outside`` marks an option beyond the training rows, and ``on_edge`` one at an end of a
        range. Groups stand for their population, unless the options name them.

        `options` is a table, or a mapping that gives each column a list of values or a ``(low,
        high)`` range, and stands for every combination. The default goal is "max". With `value`
        or `data`, the estimate is of that value, averaged over those rows.

        Examples
        --------
        >>> from linbayes import fit
        >>> data = {"heat": [1, 2, 3, 4, 5, 6, 7], "size": [2.1, 6.9, 10, 11.1, 9.9, 7, 2]}
        >>> round(fit("size ~ poly(heat, 2)", data).best({"heat": (1, 7)})["heat"][0], 1)
        4.0
        """
        from linbayes.model.decisions import advice

        goal = "max" if aim["goal"] is None else aim["goal"]
        choice = _choice(self._state, options, {**aim, "goal": goal})
        return self._answered(advice.best(choice, options, aim["level"]), _if_table(options, aim))

    @question
    def suggest(self, options: Data, n: int = 1, **aim: Unpack[declared.Suggest]) -> Frame | None:
        """Choose the `n` rows to measure next, each with the ``gain`` it adds to those before it.

        With a `goal`, that is the expected rise in the value of the option that will be chosen.
        Without, it is the fall in the linear predictor's variance, averaged over the options.
        Arguments are as in `best`. A new row of a survival model is watched for `time` or `within`.

        Examples
        --------
        >>> from linbayes import fit
        >>> data = {"diet": list("aaaaabb"), "weight": [4, 5, 6, 5, 4, 8, 3]}
        >>> fit("weight ~ diet", data).suggest({"diet": ["a", "b"]})["diet"][0]
        'b'
        """
        from linbayes.model.decisions import advice

        state, output = self._state, aim["output"]
        if output is not None:
            paths = (table for table in (options, aim["data"]) if is_path(table))
            check_output(output, [*self._inputs, *(f for path in paths for f in find_files(path))])
            advice.require_no_results(state, output)
        rows = advice.suggest(_choice(self._state, options, aim), options, n)
        if output is None:
            frame = advice.as_sheet(state, rows) if aim["blanks"] else rows
            return self._answered(frame, _if_table(options, aim))
        write_table(iter([advice.as_sheet(state, rows)]), output)
        return None

    @question
    def plan(self, rows: Data, copies: int | Sequence[int], **aim: Unpack[declared.Plan]) -> Frame:
        """Return a table of what each number of `copies` of `rows` would bring, if collected.

        A group that the model has not seen is a new one in each copy. A `term` gives ``std_error``
        and ``p_clear``, and `options` give the ``gain``, as in `suggest`.

        Examples
        --------
        >>> from linbayes import fit
        >>> data = {"diet": list("aaaabbbb"), "weight": [4, 5, 6, 5, 4, 8, 5, 7]}
        >>> table = fit("weight ~ diet", data).plan({"diet": ["a", "b"]}, [5, 50], term="diet[T.b]")
        >>> table["std_error"][1] < table["std_error"][0] / 2
        True
        """
        from linbayes.model.decisions import advice

        choice = _choice(self._state, rows, aim)
        table = advice.plan(choice, rows, copies, aim["term"], aim["options"])
        return self._table(table, _if_table(rows, aim))
