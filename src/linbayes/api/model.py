"""The fitted model that `fit` and `load` return.

Its methods import what they alone need, so that a short command starts quickly.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple, Unpack, overload

import numpy as np
import polars as pl

from linbayes.api import options as declared
from linbayes.api.declared import question
from linbayes.api.exports import Exports
from linbayes.api.options import Path
from linbayes.api.questions import Questions
from linbayes.common import checks
from linbayes.common.columns import Kind
from linbayes.common.flags import flags_of
from linbayes.core.decision.loss import cost_table, zero_one
from linbayes.core.fits.fit import grouped, linear
from linbayes.core.inference.boundary import Boundary, boundary_of
from linbayes.core.inference.check import CHECK_DRAWS, PosteriorCheck
from linbayes.core.methods.method import checkable
from linbayes.core.priors.stated import NormalInverseGamma, Prior
from linbayes.display.evaluation import Scores
from linbayes.display.summary import Summary
from linbayes.errors import InputError, quoted
from linbayes.formula.curves.parser import CurveFormula
from linbayes.io.declared_options import ReadingOptions
from linbayes.io.interop import Data, Frame, as_one_row, is_pandas
from linbayes.io.options import Reading
from linbayes.io.paths import find_files, is_path
from linbayes.io.tables import Table
from linbayes.io.write import check_output, write_table
from linbayes.model.data.complete_rows import UsableRows
from linbayes.model.predicting import prediction
from linbayes.model.predicting.prediction import Prediction
from linbayes.model.predicting.request import LossLike, Request
from linbayes.model.subjects.asking import label_of_subjects
from linbayes.model.subjects.spans import joined
from linbayes.model.summary import statistics_of, summary_of
from linbayes.parallel.dask import is_dask
from linbayes.parallel.threads import threaded_pass

_MOST_DRAWN_NUMBERS = 2e8  # 1.6 GB
# The options that say what is asked of each row, and not how the rows are split or shown.
_OF_EACH_ROW = flags_of(
    declared.Level, declared.LossOption, declared.Outcomes, declared.GivenThreshold
)


def _require_one_way_out(output: Path | None, batches: bool) -> None:
    if batches and output is not None:
        raise InputError("Give batches or output, not both.")


def _in_kind_of(data: Data, frames: Iterator[pl.DataFrame]) -> Iterator[Frame]:
    """Yield a prediction's frames as they are or, for a pandas frame, as one pandas frame."""
    if is_pandas(data):  # which is in memory already, and whose index the answer takes
        yield prediction.aligned_pandas(pl.concat(list(frames), how="vertical_relaxed"), data)
    else:
        yield from frames


class Column(NamedTuple):
    """A column that a model reads."""

    kind: Kind
    levels: tuple[str, ...]  # of a category or a grouping
    is_predictor: bool


class Model(Questions, Exports):
    """A fitted formula, which never changes. Get one from `fit` or `load`.

    Methods that take `data` also take the reading options of `fit`. A call that is given a
    pandas frame answers with one, and so does a call without data if the model was fitted on one.
    Any other answers with a polars frame.

    Examples
    --------
    >>> from linbayes import Loss, fit
    >>> model = fit("ill ~ dose", {"dose": [1, 2, 3, 4, 5, 6], "ill": [0, 0, 1, 0, 1, 1]})
    >>> loss = Loss({0: {"home": 0, "monitor": 1}, 1: {"home": 3, "monitor": 1}})
    >>> model.predict({"dose": [1, 4]}, loss=loss)["action"].to_list()
    ['home', 'monitor']
    """

    def __repr__(self) -> str:
        return f"Model({self.kind}: {self.formula!r})"

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    @property
    def kind(self) -> str:
        """The model's name, such as "bayes-linear"."""
        return self._state.method.name

    @property
    def formula(self) -> str:
        """The formula that was fitted, as text."""
        return self._state.design.text

    @property
    def classes(self) -> list[Any] | None:
        """The class labels, or None for a regression. Of two, the second is the event."""
        return list(self._state.classes) if self._state.design.classes else None

    @property
    def causes(self) -> list[str] | None:
        """The labels of the causes that compete, or None if there is at most one kind of event."""
        return list(self._state.cause_names) or None

    def cause(self, name: Hashable) -> Model:
        """Return the hazard of one of several causes, as a model of its own.

        The other causes count as censoring, so its chances are those of a world without them.

        Examples
        --------
        >>> from linbayes import fit
        >>> data = {"days": range(1, 31), "end": ["relapse", "death", "alive"] * 10}
        >>> model = fit("Surv(days, end) ~ 1", data, "cox", censored="alive")
        >>> model.causes, model.cause("death").stats["n_events"]
        (['death', 'relapse'], 10)
        """
        return Model(self._state.of_cause(name), inputs=self._inputs)

    @property
    def columns(self) -> dict[str, Column]:
        """The columns that the model reads, each with its ``kind, levels, is_predictor``."""
        from linbayes.model.questions.settings import FocalVariable

        design = self._state.design
        levels = {name: FocalVariable.of(self._state, name).levels for name in design.predictors}
        return {
            name: Column(kind, levels.get(name, ()), name in levels)
            for name, kind in design.kinds.items()
        }

    @property
    def stats(self) -> dict[str, Any]:
        """The fit's statistics by name. One that is undefined is None."""
        return statistics_of(self._state)

    @property
    def posterior(self) -> NormalInverseGamma | Prior:
        """The next prior, for a Bayesian model that has learned no scale.

        After a `NormalInverseGamma` it is another. Otherwise it is a `Prior` with the posterior's
        mean and covariance, which says nothing of the noise or dispersion.
        """
        from linbayes.model.questions import coefficients

        conjugates = self._state.fit.conjugates()
        return conjugates[0] if len(conjugates) == 1 else coefficients.as_prior(self._state)

    @question
    def coefficients(
        self, level: float = 0.95, *, part: str | None = None, times: Sequence[float] | None = None
    ) -> Frame:
        """Return a table of the coefficients, with intervals of probability `level`.

        Its columns are ``term, estimate, std_error, lower, upper``, and then what suits the model.
        `part` names another of the model's formulas, such as "noise", a curve's "ed50" or a cause.
        In a hazard model that has ``tv(x)``, `times` gives a row for each term at each such time,
        with a ``time`` column.
        """
        fit, layout = self._state.fit, self._state.layout
        if part is not None and self._state.causes:
            return self.cause(part).coefficients(level, times=times)
        if part is None and times is not None:
            from linbayes.model.responses.over_time import coefficients_at

            return self._table(self._of_each_hazard(lambda own: coefficients_at(own, times, level)))
        if part is None:
            return self._table(fit.coefficients(layout, level))
        if not isinstance(part, str) or part not in (parts := fit.parts(layout, level)):
            raise InputError(f"This model has no formula for {quoted(part)}.")
        return self._table(parts[part])

    @question
    def scales(self, level: float = 0.95) -> Frame:
        """Return a table of each group sd and each correlation, with its interval.

        Its columns are ``group, term, with, estimate, lower, upper``, where `with` is a
        correlation's other term. Bayesian estimates are posterior medians. With us(visit | id),
        the visits' sds and correlations are listed as those of a grouping `id`.
        """
        table = self._of_each_hazard(
            lambda state: grouped(state.fit, state.layout).group_scales(state.layout, level)
        )
        return self._table(table | {"with": pl.Series(table["with"], dtype=pl.String)})

    @question
    def groups(self, level: float = 0.95) -> Frame:
        """Return a table of how each level of each group differs: its random effects.

        Its columns are ``group, level, term, estimate, std_error, lower, upper``. Levels have the
        type of the ids, unless they are of several kinds or are nested.
        """
        table = self._of_each_hazard(
            lambda state: grouped(state.fit, state.layout).group_effects(state.layout, level)
        )
        return self._table(table | {"level": self._state.typed_levels(table["level"])})

    @overload
    def explain(self, data: Data, *, output: Path, **options: Unpack[declared.Explain]) -> None: ...
    @overload
    def explain(
        self, data: Data, *, batches: Literal[True], **options: Unpack[declared.Explain]
    ) -> Iterator[Frame]: ...
    @overload
    def explain(self, data: Data, **options: Unpack[declared.Explain]) -> Frame: ...
    @question
    def explain(
        self,
        data: Data,
        *,
        output: Path | None = None,
        batches: bool = False,
        **options: Unpack[declared.Explain],
    ) -> Frame | Iterator[Frame] | None:
        """Split each row's score into a ``baseline`` and a column for each term, which sum to it.

        The score is the linear predictor, such as the log odds. The baseline is that of the average
        training row.
        """
        from linbayes.model.questions.explain import Explanation

        _require_one_way_out(output, batches)
        if not self._state.causes:
            linear(self._state.fit)  # a model that has no score is refused before any rows are read
        if isinstance(self._state.design.formula, CurveFormula):
            raise InputError(
                "A curve is no sum of terms, so it has no parts to explain. Use effects for what a "
                "column does to it, or with part= to one of its parameters."
            )
        answer, reading = Explanation(Request(self._state)), Reading.split(options)[0]
        data = as_one_row(data)
        table = self._state.table(data, reading)
        return self._by_row(answer, data, table, options["keep"], output, batches)

    @question
    def summary(self, level: float = 0.95) -> Summary:
        """Describe the model in words and tables. In a notebook the result shows as HTML."""
        return summary_of(self._state, level)

    @overload
    def predict(self, data: Data, *, output: Path, **options: Unpack[declared.Predict]) -> None: ...
    @overload
    def predict(
        self, data: Data, *, batches: Literal[True], **options: Unpack[declared.Predict]
    ) -> Iterator[Frame]: ...
    @overload
    def predict(self, data: Data, **options: Unpack[declared.Predict]) -> Frame: ...
    @question
    def predict(
        self,
        data: Data,
        *,
        output: Path | None = None,
        batches: bool = False,
        **options: Unpack[declared.Predict],
    ) -> Frame | Iterator[Frame] | None:
        """Predict each row of `data`, in order. One that is incomplete and not imputed gets nulls.

        Regression gives ``mean, std, lower, upper`` for a new observation, and ``mean_lower,
        mean_upper``. Classifiers give ``predicted`` and ``p_<label>``. A Dask frame stays lazy.
        In a survival model, ``lower, upper`` bound a new row's own time, and ``median`` has the
        interval ``median_lower, median_upper``. A hazard model has no ``mean`` or ``std``, and is
        null past its last time.

        A `loss` adds ``action`` and ``risk``. In regression it is a `UnitLoss`, or a `Loss` over
        the `labels`. With several causes it is over those and "none", by one of `times`. Other
        options add columns named for their values: ``lower_<label>`` and ``upper_<label>`` for a
        classifier's `level`, ``q_<probability>``, ``p_<label>`` for each range, ``p_after_<time>``
        and any ``p_<cause>_by_<time>`` with their intervals, and ``worth_<column>``. With `output`,
        the result is streamed to that file, and None is returned.
        """
        _require_one_way_out(output, batches)
        reading, asked = Reading.split(options)
        keep, by, weights = (asked.pop(name) for name in ("keep", "by", "weights"))
        total, history = asked["total"], asked.pop("history")
        request = Request.checked(self._state, reading=reading, **asked)
        data = as_one_row(data)
        table = self._state.table(data, reading)
        self._protect(output, table, options["loss"])
        if history is not None:
            history = self._state.table(as_one_row(history), reading)
            self._protect(output, history)
            request = request.given_history(history, table, total=total)
        if not total and by is None and weights is None:
            return self._by_row(Prediction(request), data, table, keep, output, batches)
        from linbayes.model.predicting.totals import totals

        if request.unseen:
            raise InputError(
                "A total needs known levels, so it takes no unseen. Fit the category as a group, "
                "as in (1 | g), whose levels may be new."
            )
        frame = totals(request, table, by, total=total, keep=keep, weights=weights)
        if output is not None:
            write_table(iter([frame]), output)
            return None
        frame = self._answered(frame, data)
        return iter([frame]) if batches else frame

    def _protect(self, output: Path | None, table: Table, loss: LossLike | None = None) -> None:
        """Refuse to write over any file that the answer rests on."""
        if output is not None:
            losses = find_files(loss) if is_path(loss) else []
            check_output(output, [*table.paths, *self._inputs, *losses])

    def _by_row(
        self,
        answer: Prediction,
        data: Data,
        table: Table,
        keep: Sequence[str],
        output: Path | None,
        batches: bool,
    ) -> Frame | Iterator[Frame] | None:
        """Answer each row: lazily for Dask, in `batches`, to the file `output`, or in a frame."""
        keep = [keep] if isinstance(keep, str) else keep
        if is_dask(data):
            if output is not None or batches:
                raise InputError(
                    "Predictions for a Dask frame are lazy. Write them with to_parquet or to_csv."
                )
            return prediction.predicted_lazily(answer, table, keep, data)
        frames = prediction.predicted_frames(answer, table, keep)
        if batches:
            return _in_kind_of(data, frames)
        with threaded_pass():
            if output is not None:
                self._protect(output, table)
                write_table(frames, output)
                return None
            frame = pl.concat(list(frames), how="vertical_relaxed")
        return prediction.aligned_pandas(frame, data) if is_pandas(data) else frame

    @question
    def evaluate(
        self, data: Data, loss: LossLike | None = None, **options: Unpack[declared.Evaluate]
    ) -> Scores:
        """Score the model on labelled rows. Each score is an average over the rows.

        Regression gives rmse, mae, log_score and coverage. Classifiers give accuracy, log_loss,
        brier, auc, calibration_error, confusion and calibration, and the event's precision and
        recall with their intervals, or by_class for more classes; with a loss, also loss,
        loss_most_probable, loss_best_constant, best_constant_action and actions. With `priors`,
        both the probabilities and the rows are reweighted to those class frequencies. `cuts`,
        `labels` and `units` are as in `predict`, and a `UnitLoss` adds loss, loss_at_mean and risk.
        Counts and amounts add deviance, gini, actual_to_expected and its table by rate, lift.
        A censored response gives log_score, concordance and, with `times`, ``brier_<time>``.
        Several causes add ``concordance_<cause>`` and ``brier_<cause>_by_<time>``.
        """
        from linbayes.model.scoring import evaluation
        from linbayes.workflows import thresholds

        request, table = self._scored(data, {**options, "loss": loss})
        request = replace(request, lift=True)
        target = options["precision"], options["recall"], options["confidence"]
        if any(value is not None for value in target):
            if request.threshold is not None or loss is not None:
                raise InputError("Give one of a threshold, a loss, and a precision or a recall.")
            request = replace(request, threshold=thresholds.threshold(request, table, *target))
        return evaluation.evaluate(request, table)

    def _scored(self, data: Data, options: Mapping[str, Any]) -> tuple[Request, Table]:
        """Return what is asked of each labelled row, and those rows."""
        reading, asked = Reading.split(options)
        about_rows = {name: asked[name] for name in _OF_EACH_ROW if name in asked}
        request = Request.checked(self._state, reading=reading, **about_rows)
        return request, self._state.table(data, reading)

    @question
    def validate(self, data: Data, **options: Unpack[declared.Validate]) -> Scores:
        """Score as `evaluate` does, with each row predicted by this model fitted to other rows.

        For classes it adds auc_lower, auc_upper, calibration_slope and calibration_intercept.
        The AUC and the concordance compare only rows that one and the same fit left out.

        Examples
        --------
        >>> from linbayes import fit
        >>> data = {"x": [1, 2, 3, 4, 5, 6], "y": [1.2, 1.9, 3.3, 3.8, 5.1, 6.2]}
        >>> model = fit("y ~ x", data, "ols")
        >>> model.validate(data)["rmse"] > model.evaluate(data)["rmse"]
        True
        """
        from linbayes.workflows.validation import validate

        request, table = self._scored(data, options)
        folds, by, seed = options["folds"], options["by"], options["seed"]
        return validate(replace(request, lift=True), table, folds, by, seed, after=options["after"])

    @question
    def diagnose(self, data: Data, **options: Unpack[declared.Diagnose]) -> Frame:
        """Return a table of checks, which says where the rows show a fault in the model.

        Its columns are ``check, passed, finding, remedy, statistic, p_value``. Of more than 20,000
        rows, it looks at a random sample of that many, and at samples of whole groups and of runs
        in time.
        """
        from linbayes.model.diagnostics.diagnosis import diagnose

        table = diagnose(self._state, self._opened(data, options), as_flags=options["flags"])
        return self._table(table, data)

    @question
    def report(self, data: Data, path: Path, **options: Unpack[declared.Report]) -> None:
        """Write a report as one HTML page that works offline. Options are as in `evaluate`.

        Beside the usual error and cost, it gives those for a new level of `by` and for rows later
        in `after`, as `validate` does. By default those are the model's own grouping and date.

        With `of`, the page opens with that column's effect and the checks, and only lists the
        others. `time` is the time of a survival model, or the visit of one with ``us(visit | id)``.
        """
        from linbayes.report.asked import Wanted
        from linbayes.report.page import write_report

        wanted = Wanted.checked(options)
        request, table = self._scored(data, options)
        self._protect(path, table, options["loss"])
        write_report(
            self,
            request,
            table,
            path,
            checks.interval_level(options["level"]),
            options["title"],
            options["by"],
            options["after"],
            as_flags=options["flags"],
            wanted=wanted,
        )

    @question
    def threshold(self, data: Data = None, **options: Unpack[declared.FindThreshold]) -> float:
        """Return a threshold on the event's probability.

        It is the one that `loss` implies, or a `Threshold` that meets a target on new rows.
        If `data` is the model's own training rows, each is scored as if it were left out. Rows that
        are too few for the target are refused. Give `predict` the same `priors`.
        """
        from linbayes.workflows.thresholds import threshold

        reading = Reading.split(options)[0]
        request = Request.checked(
            self._state, loss=options["loss"], priors=options["priors"], reading=reading
        )
        target = options["precision"], options["recall"], options["confidence"]
        if (data is None) == (request.loss is None):
            raise InputError("Give either a loss, or data with a wanted precision or recall.")
        if request.loss is None:
            return threshold(request, self._state.table(data, reading), *target)
        if any(value is not None for value in target):
            raise InputError(
                "A loss implies its own threshold. Precision, recall and confidence are for data, "
                "and not for a loss."
            )
        return request.loss.threshold(self._state.design.classes[1])

    def _opened(self, data: Data, reading: ReadingOptions) -> Table:
        """Open the data as a table, with these options for reading it."""
        return self._state.table(data, Reading.split(reading)[0])

    def _rows(self, data: Data, reading: ReadingOptions) -> UsableRows:
        """Return the rows of the data that the model can be fitted to, with weights and labels."""
        state, table = self._state, self._opened(data, reading)
        kinds = label_of_subjects(state, table) | state.labelled_kinds(state.weights)
        rows = UsableRows(
            table, kinds, state.row_design, measure=True, nullable=state.design.nullable
        )
        return joined(state.design, rows)

    @question
    def update(self, data: Data, **reading: Unpack[ReadingOptions]) -> Model:
        """Return a new model that has also seen these rows, with the same levels and bases.

        Only groups may have new levels, and series new times.
        """
        from linbayes.model.fitting.updating import updated

        state, rows = self._state, self._rows(data, reading)
        inputs = [*self._inputs, *rows.table.paths]
        return Model(
            replace(updated(state, rows), fitted_on_pandas=state.fitted_on_pandas), inputs=inputs
        )

    @question
    def check(
        self,
        data: Data,
        *,
        draws: int = CHECK_DRAWS,
        seed: int | None = 0,
        **reading: Unpack[ReadingOptions],
    ) -> PosteriorCheck:
        """Test an approximate posterior by importance sampling, given the rows it was fitted on."""
        state, rows = self._state, self._rows(data, reading)
        if isinstance(state.design.formula, CurveFormula):
            from linbayes.model.fitting.curves import NO_CHECK

            raise InputError(NO_CHECK)
        state.require_one_hazard()
        if state.imputation and state.imputation.n_filled:
            raise InputError("check needs complete rows, and this model filled some in.")
        source = rows.source(state.design, state.method.response_family)
        result = checkable(state.method).check(state.fit, source, draws, seed)
        # The evidence of rows of trials includes their binomial coefficients.
        log_orderings = rows.trials(state.design).log_orderings
        return replace(result, log_evidence=result.log_evidence + log_orderings)

    @question
    def sample(
        self,
        n: int,
        seed: int | None = None,
        *,
        data: Data = None,
        responses: bool = False,
        **reading: Unpack[ReadingOptions],
    ) -> Frame:
        """Draw the coefficients and scales, a column for each. A Gaussian classifier draws rows.

        With `data`, the columns are ``draw, row, mean``: draws of each row's mean response, or its
        event's probability. Rows of one new group share its effect. `responses` adds a simulated
        ``response``, which is never censored, but is null past a hazard model's last time.
        """
        from linbayes.model.predicting.draws import drawn_rows

        state = self._state
        groups = state.layout.groups
        sizes = [group.n_levels * len(group.terms) for group in groups]
        # Of the largest grouping, only the levels that the answer needs are drawn.
        is_partial = data is not None or bool(groups and groups[np.argmax(sizes)].timeline)
        n_effects = sum(sizes) - (max(sizes, default=0) if is_partial else 0)
        n = checks.whole_number(
            "n", n, high=_MOST_DRAWN_NUMBERS / (state.layout.n_slopes + n_effects + 1)
        )
        if data is not None:
            state.require_one_hazard()
            table = self._opened(data, reading)
            return self._table(drawn_rows(state, table, n, seed, responses=bool(responses)), data)
        if responses:
            raise InputError("responses are simulated for rows, so give those as data.")
        return self._table(state.fit.sample(state.layout, n, np.random.default_rng(seed)))

    @question
    def to_arviz(
        self,
        data: Data,
        *,
        draws: int = 1000,
        seed: int | None = 0,
        **reading: Unpack[ReadingOptions],
    ) -> Any:
        """Export the posterior to ArviZ, with these rows' simulated responses and log likelihoods.

        It has four chains of `draws` independent draws, and needs the ``arviz`` extra.
        """
        from linbayes.model.diagnostics.arviz import to_arviz

        return to_arviz(self._state, self._opened(data, reading), draws, seed)

    @question
    def boundary(
        self, a: Hashable = None, b: Hashable = None, loss: LossLike | None = None
    ) -> Boundary:
        """Find where two classes tie, or a loss changes the action, in the design's columns."""
        state = self._state
        if not state.design.classes:
            raise InputError("A boundary needs a logistic or Gaussian classifier.")
        if isinstance(state.design.formula, CurveFormula):
            raise InputError("A curve has no flat boundary. For where it crosses, use inverse.")
        costs = Request.checked(state, loss=loss).loss
        return boundary_of(state.fit, state.layout, state.classes, (a, b), costs)

    def bayes_error(self, *, tol: float = 1e-4) -> float:
        """Return a Gaussian classifier's least error rate, if rows came from its Gaussians.

        Real classes seldom do, so set it beside the error that `validate` finds.
        """
        return self.bayes_risk(None, tol=tol)

    def bayes_risk(self, loss: LossLike | None, *, tol: float = 1e-4) -> float:
        """Return a Gaussian classifier's least possible mean loss, if the model is true."""
        from linbayes.core.fits.densities import densities
        from linbayes.core.inference.risk import bayes_risk

        fit, classes = densities(self._state.fit), self._state.design.classes
        costs = Request.checked(self._state, loss=loss).loss or zero_one(classes)
        return bayes_risk(fit, cost_table(costs, classes), tol)

    def save(self, path: Path) -> None:
        """Write the model as JSON. An existing file is replaced only once the new one is whole."""
        from linbayes.model.storage import files

        check_output(path, self._inputs)
        files.write(self._state, path)


def load(path: Path) -> Any:
    """Open a saved `Model` or `Forecaster`. Nothing in the file is executed.

    Examples
    --------
    >>> from linbayes import fit
    >>> from tempfile import TemporaryDirectory
    >>> with TemporaryDirectory() as folder:
    ...     fit("y ~ x", {"x": [1, 2, 3, 4], "y": [2.0, 3.9, 6.1, 8.0]}).save(f"{folder}/m.json")
    ...     load(f"{folder}/m.json")
    Model(bayes-linear: 'y ~ x')
    """
    from linbayes.model.storage import files

    document = files.read_document(path)
    if document["format"] == files.FORECASTER:
        from linbayes.api.forecasting import load_forecaster

        return load_forecaster(document, path)
    model = Model(files.state_in(document, path))
    with files.damage_reported(path):
        model.summary()
    return model
