"""The questions that a model answers with one small table."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import polars as pl

from linbayes.core.fits.fit import ClassLabels, Columns
from linbayes.display.results import as_frame
from linbayes.model.fitted import Fitted
from linbayes.model.state import State
from linbayes.sources.frames import Data, Frame, to_pandas
from linbayes.sources.reading import Reading


class Asked(Fitted):
    def __init__(self, state: State, *, pandas: bool = False) -> None:
        super().__init__(state)
        self._pandas = pandas

    def _table(self, columns: Columns) -> Frame:
        typed = {
            name: self._state.typed(v) for name, v in columns.items() if type(v) is ClassLabels
        }
        return self._frame(as_frame(columns | typed))

    def _frame(self, frame: pl.DataFrame) -> Frame:
        return to_pandas(frame) if self._pandas else frame

    def means(
        self,
        column: str | Sequence[str],
        data: Data,
        *,
        at: Any = None,
        by: str | None = None,
        given: Mapping[str, Any] | None = None,
        groups: str = "population",
        units: str | None = None,
        time: float | None = None,
        within: float | None = None,
        simultaneous: bool = False,
        level: float = 0.95,
        **reading: Any,
    ) -> Frame:
        """The mean prediction over `data`, with `column` set to each level or each value in `at`.

        The table has that column, then ``estimate, std_error, lower, upper``, in the response's
        units or as a probability.

        Parameters
        ----------
        column : str or list of str
            Several columns give every combination of their values.
        at : sequence, or mapping by column
            The levels or values to set.
        by : str
            A column within whose values to average.
        given : mapping by column
            Values at which to set other columns first.
        groups : {"population", "known"}
            Whether the rows' groups stand for their population, or keep their own effects.
        units : "original"
            For ``log(y) ~ ...``, gives the means of y.
        time, within : float
            For a model of times: the chance to outlast that time, or the mean time lived up to it.
        simultaneous : bool
            Intervals that hold for the whole table at once.

        Examples
        --------
        >>> from linbayes import fit
        >>> data = {"diet": list("aaabbb"), "gain": [4, 5, 6, 7, 8, 9]}
        >>> fit("gain ~ diet", data, "ols").means("diet", data)["estimate"].round(6).to_list()
        [5.0, 8.0]
        """
        from linbayes.model.questions import effects

        table = self._state.table(data, Reading.of(reading))
        question = effects.Question(
            column, at, by, given, groups, units, simultaneous, level, time, within
        )
        return self._table(effects.means(self._state, table, question))

    def effects(
        self,
        column: str | Sequence[str],
        data: Data,
        *,
        at: Any = None,
        by: str | None = None,
        given: Mapping[str, Any] | None = None,
        groups: str = "population",
        units: str | None = None,
        time: float | None = None,
        within: float | None = None,
        ratio: bool = False,
        pairs: bool = False,
        simultaneous: bool = False,
        level: float = 0.95,
        **reading: Any,
    ) -> Frame:
        """Differences between those `means`, each against the first. For a number, its mean slope.

        The table has ``contrast, estimate, std_error, lower, upper``, then ``p_value`` or
        ``p_positive``. Other arguments are as in `means`.

        Parameters
        ----------
        ratio : bool
            Divide the means: for ``log(y) ~ ...``, those of y. ``p_positive`` is then the
            probability of a ratio above 1.
        pairs : bool
            Compare all pairs, with Holm's adjustment of p-values.
        simultaneous : bool
            Intervals and p-values that hold for the whole table: Tukey's with `pairs`, and
            otherwise Dunnett's.

        Examples
        --------
        >>> from linbayes import fit
        >>> data = {"diet": list("aaabbb"), "gain": [4, 5, 6, 7, 8, 9]}
        >>> found = fit("gain ~ diet", data, "ols").effects("diet", data)
        >>> found["contrast"][0], round(found["estimate"][0], 6)
        ('b - a', 3.0)
        """
        from linbayes.model.questions import effects

        table = self._state.table(data, Reading.of(reading))
        question = effects.Question(
            column, at, by, given, groups, units, simultaneous, level, time, within
        )
        return self._table(effects.effects(self._state, table, question, ratio=ratio, pairs=pairs))

    def contrast(self, weights: Mapping[str, float], level: float = 0.95) -> Frame:
        """A weighted sum of coefficients, such as ``{"a": 1, "b": -1}``, as a row of `effects`."""
        from linbayes.model.questions import coefficients

        return self._table(coefficients.contrast(self._state, weights, level))

    def covariance(self) -> Frame:
        """Of the coefficients: term, and then a column for each term."""
        from linbayes.model.questions import coefficients

        return self._table(coefficients.covariance(self._state))

    def anova(self) -> Frame:
        """term, df, statistic, p_value: each term after all the others that don't contain it.

        The statistic is F for `ols` and `reml`, and Wald's chi-square otherwise. Where the test
        is by F, ``df_error`` comes last.
        """
        from linbayes.model.questions import coefficients

        return self._table(coefficients.anova(self._state))

    def best(
        self,
        options: Data,
        *,
        goal: str | float = "max",
        cost: str | None = None,
        level: float = 0.95,
        time: float | None = None,
        within: float | None = None,
        **reading: Any,
    ) -> Frame:
        """The options, least regret first, with ``estimate, lower, upper, p_best, regret``.

        `regret` is what taking an option is expected to lose against the truly best one.
        ``outside`` marks an option beyond the training rows, and ``on_edge`` one at an end of a
        range. Groups stand for their population, unless the options name them.

        Parameters
        ----------
        options : table, or mapping by column
            A mapping gives each column a list of values or a ``(low, high)`` range, and stands for
            every combination.
        goal : "max", "min" or float
            For the mean response, in its own units even if it was logged, or the event's
            probability. A number is a target.
        cost : str
            A column of the options, or arithmetic of them, that counts against the goal.
        time, within : float
            As in `means`.

        Examples
        --------
        >>> from linbayes import fit
        >>> data = {"heat": [1, 2, 3, 4, 5, 6, 7], "size": [2.1, 6.9, 10, 11.1, 9.9, 7, 2]}
        >>> round(fit("size ~ poly(heat, 2)", data).best({"heat": (1, 7)})["heat"][0], 1)
        4.0
        """
        from linbayes.model.questions import choices, next_steps

        choice = choices.Choice.of(self._state, Reading.of(reading), goal, cost, time, within)
        return self._frame(next_steps.best(choice, options, level))

    def suggest(
        self,
        options: Data,
        n: int = 1,
        *,
        goal: str | float | None = None,
        cost: str | None = None,
        time: float | None = None,
        within: float | None = None,
        **reading: Any,
    ) -> Frame:
        """The `n` rows to measure next, each with the ``gain`` that it adds to those before it.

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
        from linbayes.model.questions import choices, next_steps

        choice = choices.Choice.of(self._state, Reading.of(reading), goal, cost, time, within)
        return self._frame(next_steps.suggest(choice, options, n))

    def plan(
        self,
        rows: Data,
        copies: int | Sequence[int],
        *,
        term: str | None = None,
        options: Data = None,
        goal: str | float | None = None,
        cost: str | None = None,
        time: float | None = None,
        within: float | None = None,
        **reading: Any,
    ) -> Frame:
        """What each number of `copies` of `rows` would bring, were they collected.

        A group that the model has not seen is a new one in each copy.

        Parameters
        ----------
        term : str
            A coefficient. Gives its ``std_error`` afterwards, and ``p_clear``: the chance that its
            95% interval will then exclude 0.
        options, goal, cost, time, within
            Give the ``gain``, as in `suggest`.

        Examples
        --------
        >>> from linbayes import fit
        >>> data = {"diet": list("aaaabbbb"), "weight": [4, 5, 6, 5, 4, 8, 5, 7]}
        >>> found = fit("weight ~ diet", data).plan({"diet": ["a", "b"]}, [5, 50], term="diet[T.b]")
        >>> found["std_error"][1] < found["std_error"][0] / 2
        True
        """
        from linbayes.model.questions import choices, next_steps

        choice = choices.Choice.of(self._state, Reading.of(reading), goal, cost, time, within)
        return self._table(next_steps.plan(choice, rows, copies, term, options))
