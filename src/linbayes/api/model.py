"""The fitted model that `fit` and `load` return.

Its methods import what they alone need, so that a short command starts quickly.
"""

from __future__ import annotations

import os
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, overload

import numpy as np
import polars as pl

from linbayes.api.questions import Asked
from linbayes.core.common import checks
from linbayes.core.common.notices import Notice, announce
from linbayes.core.decision.loss import ClassPriors, cost_table, zero_one
from linbayes.core.fits.densities import densities
from linbayes.core.fits.fit import grouped, linear
from linbayes.core.inference.boundary import Boundary, boundary_of
from linbayes.core.inference.check import CHECK_DRAWS, PosteriorCheck
from linbayes.core.methods.method import checkable
from linbayes.core.priors.stated import NormalInverseGamma, Prior
from linbayes.display.evaluation import Scores
from linbayes.display.summary import Summary
from linbayes.engine.cluster import is_dask
from linbayes.engine.threads import threaded_pass
from linbayes.errors import InputError, quoted
from linbayes.model.fitting.updating import updated
from linbayes.model.predicting import prediction
from linbayes.model.predicting.prediction import Prediction
from linbayes.model.predicting.request import LossLike, Request
from linbayes.model.rows import UsableRows
from linbayes.model.state import State
from linbayes.model.subjects.asking import label_of_subjects
from linbayes.model.subjects.spans import joined
from linbayes.model.summary import statistics_of, summary_of
from linbayes.sources.files import find_files, is_path
from linbayes.sources.frames import Data, Frame, as_one_row, is_pandas, to_pandas
from linbayes.sources.output import check_output, write_table
from linbayes.sources.reading import Reading
from linbayes.sources.tables import Table

Path = str | os.PathLike[str]


class Model(Asked):
    """A fitted formula, which never changes. Get one from `fit` or `load`.

    Methods that take `data` also take the reading options of `fit`. Tables come back as polars
    frames, or as pandas frames if the data was one.

    Examples
    --------
    >>> from linbayes import Loss, fit
    >>> model = fit("ill ~ dose", {"dose": [1, 2, 3, 4, 5, 6], "ill": [0, 0, 1, 0, 1, 1]})
    >>> loss = Loss({0: {"home": 0, "monitor": 1}, 1: {"home": 3, "monitor": 1}})
    >>> model.predict({"dose": [1, 4]}, loss=loss)["action"].to_list()
    ['home', 'monitor']
    """

    def __init__(self, state: State, *, pandas: bool = False, inputs: Sequence[str] = ()) -> None:
        super().__init__(state, pandas=pandas)
        self._inputs = tuple(map(os.path.abspath, inputs))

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
        return self._state.design.text

    @property
    def classes(self) -> list[Any] | None:
        """The class labels; of two, the second is the event. None for a regression."""
        return list(self._state.classes) if self._state.design.classes else None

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

    def coefficients(self, level: float = 0.95, *, part: str | None = None) -> Frame:
        """term, estimate, std_error, lower, upper, and then what suits the model.

        `part` names another of the model's formulas, such as "noise".
        """
        fit, layout = self._state.fit, self._state.layout
        if part is None:
            return self._table(fit.coefficients(layout, level))
        if not isinstance(part, str) or part not in (parts := fit.parts(layout, level)):
            raise InputError(f"This model has no formula for {quoted(part)}.")
        return self._table(parts[part])

    def scales(self, level: float = 0.95) -> Frame:
        """group, term, with, estimate, lower, upper: each group sd, and each correlation.

        `with` is a correlation's other term. Bayesian estimates are posterior medians.
        """
        layout = self._state.layout
        table = grouped(self._state.fit, layout).group_scales(layout, level)
        return self._table(table | {"with": pl.Series(table["with"], dtype=pl.String)})

    def groups(self, level: float = 0.95) -> Frame:
        """group, level, term, estimate, std_error, lower, upper: how each level differs."""
        layout = self._state.layout
        return self._table(grouped(self._state.fit, layout).group_effects(layout, level))

    @overload
    def explain(self, data: Data, *, output: Path, **options: Any) -> None: ...

    @overload
    def explain(self, data: Data, **options: Any) -> Frame: ...

    def explain(
        self, data: Data, *, keep: Sequence[str] = (), output: Path | None = None, **reading: Any
    ) -> Frame | None:
        """For each row: ``baseline`` and a column for each term, which add up to its score.

        The score is the linear predictor, such as the log odds. The baseline is that of the average
        training row. `keep` and `output` are as in `predict`.
        """
        from linbayes.model.questions.explain import Explanation

        linear(
            self._state.fit
        ).predictors()  # a model that has none is refused before any rows are read
        return self._by_row(
            Explanation(Request(self._state)), data, Reading.of(reading), keep, output
        )

    def summary(self, level: float = 0.95) -> Summary:
        """The model in words and tables. In a notebook it shows as HTML."""
        return summary_of(self._state, level)

    @overload
    def predict(self, data: Data, *, output: Path, **options: Any) -> None: ...

    @overload
    def predict(self, data: Data, **options: Any) -> Frame: ...

    def predict(
        self,
        data: Data,
        *,
        level: float | None = None,
        loss: LossLike | None = None,
        priors: ClassPriors | None = None,
        threshold: float | None = None,
        quantiles: Sequence[float] | None = None,
        cuts: Sequence[float] | None = None,
        labels: Sequence[Any] | None = None,
        units: str | None = None,
        times: Sequence[float] | None = None,
        since: str | None = None,
        worth: Sequence[str] | None = None,
        total: bool = False,
        by: str | None = None,
        keep: Sequence[str] = (),
        output: Path | None = None,
        **reading: Any,
    ) -> Frame | None:
        """One row for each row of `data`, in order, null if it is incomplete and not imputed.

        Regression gives ``mean, std, lower, upper`` for a new observation, and ``mean_lower,
        mean_upper``. Classifiers give ``predicted`` and ``p_<label>``. A Dask frame stays lazy.
        A hazard model has ``median`` for ``mean`` and no ``std``, and is null past its last time.

        Parameters
        ----------
        level : float
            Of the intervals: 0.95 by default in regression. Giving it to a logistic model adds
            ``lower_<label>`` and ``upper_<label>``.
        loss : Loss, the path of a loss file, or UnitLoss
            Adds ``action`` and ``risk``. In regression, a `Loss` is over the `labels`.
        priors : mapping by class
            The class frequencies where the model is used.
        threshold : float
            Predict the event when its probability is at least this.
        quantiles : sequence of float
            Adds ``q_<probability>`` of a new row.
        cuts, labels : sequences
            Adds ``p_<label>`` for each range. A cut belongs to the range below it.
        units : "original"
            For ``log(y) ~ ...``, gives everything in the units of y. A mean is smeared if the
            residuals are not Gaussian, and is null where the training rows deny it.
        times : sequence of float
            For a model of times, adds ``p_after_<time>, lower_after_<time>, upper_after_<time>``.
        since : str
            A column of times that the rows have already lasted. Every answer is given that.
        worth : sequence of str
            With a loss and ``impute=True``, adds ``worth_<column>``: how far measuring it would
            lower the row's risk, on average.
        total : bool
            One row for the sum of the rows' responses, allowing for what they share.
        by : str
            With `total`, one for each value of this column.
        keep : sequence of str
            Columns to copy to the result.
        output : path
            Stream the result to this CSV, Parquet or Excel file, and return None.
        """
        options = Reading.of(reading)
        of_numbers = {"quantiles": quantiles, "cuts": cuts, "labels": labels, "units": units}
        of_numbers |= {"times": times, "since": since, "worth": worth}
        request = Request.checked(
            self._state, level, loss, priors, threshold, options, **of_numbers
        )
        inputs = find_files(loss) if is_path(loss) else []
        if not total and by is None:
            return self._by_row(Prediction(request), data, options, keep, output, inputs)
        from linbayes.model.predicting.totals import totals

        table = self._state.table(as_one_row(data), options)
        if output is not None:
            check_output(output, [*table.paths, *self._inputs, *inputs])
        frame = totals(request, table, by, total=total, keep=keep)
        if output is not None:
            write_table(iter([frame]), output)
            return None
        return to_pandas(frame) if is_pandas(data) else frame

    @threaded_pass()
    def _by_row(
        self,
        answer: Prediction,
        data: Data,
        reading: Reading,
        keep: Sequence[str],
        output: Path | None,
        inputs: Sequence[str] = (),
    ) -> Frame | None:
        data = as_one_row(data)
        table, keep = self._state.table(data, reading), [keep] if isinstance(keep, str) else keep
        if is_dask(data):
            if output is not None:
                raise InputError(
                    "Predictions for a Dask frame are lazy. Write them with to_parquet or to_csv."
                )
            return prediction.predicted_lazily(answer, table, keep, data)
        frames = prediction.predicted_frames(answer, table, keep)
        if output is not None:
            check_output(output, [*table.paths, *self._inputs, *inputs])
            write_table(frames, output)
            return None
        frame = pl.concat(list(frames), how="vertical_relaxed")
        return prediction.aligned_pandas(frame, data) if is_pandas(data) else frame

    def evaluate(
        self,
        data: Data,
        loss: LossLike | None = None,
        *,
        level: float = 0.95,
        priors: ClassPriors | None = None,
        threshold: float | None = None,
        **options: Any,
    ) -> Scores:
        """Scores on labelled rows, each an average over the rows.

        Regression gives rmse, mae, log_score and coverage. Classifiers give accuracy, log_loss,
        brier, auc, calibration_error, confusion and calibration, and the event's precision and
        recall with their intervals, or by_class for more classes; with a loss, also loss,
        loss_most_probable, loss_best_constant, best_constant_action and actions. With `priors`,
        both the probabilities and the rows are reweighted to those class frequencies. `cuts`,
        `labels` and `units` are as in `predict`, and a `UnitLoss` adds loss, loss_at_mean and risk.
        A censored response gives log_score, concordance and, with `times`, ``brier_<time>``.
        """
        from linbayes.model.checking import scoring

        return scoring.evaluate(*self._scored(data, level, loss, priors, threshold, options))

    def _scored(
        self,
        data: Data,
        level: float,
        loss: Any,
        priors: Any,
        threshold: Any,
        options: dict[str, Any],
    ) -> tuple[Request, Table]:
        of_numbers = {name: options.get(name) for name in ("cuts", "labels", "units", "times")}
        reading = Reading.of({k: v for k, v in options.items() if k not in of_numbers})
        request = Request.checked(
            self._state, level, loss, priors, threshold, reading, **of_numbers
        )
        return request, self._state.table(data, reading)

    def validate(
        self,
        data: Data,
        *,
        folds: int | str = "loo",
        by: str | None = None,
        after: str | None = None,
        loss: LossLike | None = None,
        seed: int | None = 0,
        level: float = 0.95,
        priors: ClassPriors | None = None,
        threshold: float | None = None,
        **options: Any,
    ) -> Scores:
        """What `evaluate` gives, with each row predicted by this model fitted to the other rows.

        For classes it adds auc_lower, auc_upper, calibration_slope and calibration_intercept.
        The AUC and the concordance compare only rows that one and the same fit left out.

        Parameters
        ----------
        folds : "loo" or int
            Leave out one row at a time, or split the rows into this many folds.
        by : str
            A column whose levels are never split. With "loo", one level is left out at a time.
        after : str
            A column of times. The later half of the rows is scored, in five folds unless `folds` is
            a number, and each fold is predicted from earlier rows alone.
        seed : int
            Of the split.

        Examples
        --------
        >>> from linbayes import fit
        >>> data = {"x": [1, 2, 3, 4, 5, 6], "y": [1.2, 1.9, 3.3, 3.8, 5.1, 6.2]}
        >>> model = fit("y ~ x", data, "ols")
        >>> model.validate(data)["rmse"] > model.evaluate(data)["rmse"]
        True
        """
        from linbayes.model.checking.validation import validate

        request, table = self._scored(data, level, loss, priors, threshold, options)
        return validate(request, table, folds, by, seed, after=after)

    def diagnose(self, data: Data, **reading: Any) -> Frame:
        """check, passed, finding, remedy, statistic, p_value: where the rows show a fault.

        Of more than 20,000 rows, it looks at a random sample of that many, and at samples of whole
        groups and of runs in time.
        """
        from linbayes.model.checking.diagnosis import diagnose

        return self._table(diagnose(self._state, self._state.table(data, Reading.of(reading))))

    def report(
        self,
        data: Data,
        path: Path,
        *,
        loss: LossLike | None = None,
        level: float = 0.95,
        priors: ClassPriors | None = None,
        title: str | None = None,
        by: str | None = None,
        after: str | None = None,
        **options: Any,
    ) -> None:
        """Write one page that works offline. Options are as in `evaluate`.

        Beside the usual error and cost, it gives those for a new level of `by` and for rows later
        in `after`, as `validate` does. By default those are the model's own grouping and date.
        """
        from linbayes.report.page import write_report

        request, table = self._scored(data, level, loss, priors, None, options)
        check_output(
            path, [*table.paths, *self._inputs, *(find_files(loss) if is_path(loss) else [])]
        )
        write_report(self, request, table, path, checks.interval_level(level), title, by, after)

    def threshold(
        self,
        data: Data = None,
        *,
        loss: LossLike | None = None,
        precision: float | None = None,
        recall: float | None = None,
        confidence: float | None = None,
        priors: ClassPriors | None = None,
        **reading: Any,
    ) -> float:
        """A threshold on the event's probability.

        It is the one that `loss` implies, or a `Threshold` that meets a target on new rows.

        Parameters
        ----------
        data : labelled rows
            If they are the model's own training rows, each is scored as if it were left out.
        precision, recall : float
            The target, which holds on average. Rows that are too few for it are refused.
        confidence : float
            The chance with which the target is to hold, in place of on average.
        priors : mapping by class
            The class frequencies where the model is used. Give `predict` the same.
        """
        from linbayes.model.checking.thresholds import threshold

        options = Reading.of(reading)
        request = Request.checked(self._state, None, loss, priors, None, options)
        if (data is None) == (request.loss is None):
            raise InputError("Give either a loss, or data with a wanted precision or recall.")
        if request.loss is not None:
            if confidence is not None:
                raise InputError("confidence is for a precision or a recall, and not for a loss.")
            if precision is not None or recall is not None:
                announce([Notice("data", "With a loss, precision and recall have no effect.")])
            return request.loss.threshold(self._state.design.classes[1])
        return threshold(request, self._state.table(data, options), precision, recall, confidence)

    def _rows(self, data: Data, reading: dict[str, Any]) -> UsableRows:
        state, table = self._state, self._state.table(data, Reading.of(reading))
        kinds = label_of_subjects(state, table) | state.labelled_kinds(state.weights)
        rows = UsableRows(
            table, kinds, state.row_design, measure=True, nullable=state.design.nullable
        )
        return joined(state.design, rows)

    def update(self, data: Data, **reading: Any) -> Model:
        """A new model that has also seen these rows, with the same levels and bases.

        Only groups may have new levels, and series new times.
        """
        state, rows = self._state, self._rows(data, reading)
        inputs = [*self._inputs, *rows.table.paths]
        return Model(updated(state, rows), pandas=self._pandas, inputs=inputs)

    def check(
        self, data: Data, *, draws: int = CHECK_DRAWS, seed: int | None = 0, **reading: Any
    ) -> PosteriorCheck:
        """Test an approximate posterior by importance sampling, given the rows it was fitted on."""
        state, rows = self._state, self._rows(data, reading)
        if state.imputation and state.imputation.n_filled:
            raise InputError("check needs complete rows, and this model filled some in.")
        source = rows.source(state.design, state.method.response_family)
        found = checkable(state.method).check(state.fit, source, draws, seed)
        return replace(found, log_evidence=found.log_evidence + rows.trials(state.design)[2])

    def sample(
        self,
        n: int,
        seed: int | None = None,
        *,
        data: Data = None,
        responses: bool = False,
        **reading: Any,
    ) -> Frame:
        """Draws of the coefficients and scales, by column. A Gaussian classifier draws rows.

        With `data`, the columns are ``draw, row, mean``: draws of each row's mean response, or its
        event's probability. Rows of one new group share its effect. `responses` adds a simulated
        ``response``, which is never censored, but is null past a hazard model's last time.
        """
        from linbayes.model.predicting.draws import drawn_rows

        state, options = self._state, Reading.of(reading)
        groups = state.layout.groups
        sizes = [group.n_levels * len(group.terms) for group in groups]
        # Of the largest grouping, only the levels that the answer needs are drawn.
        is_partial = data is not None or bool(groups and groups[np.argmax(sizes)].timeline)
        effects = sum(sizes) - (max(sizes, default=0) if is_partial else 0)
        n = checks.whole_number("n", n, high=2e8 / (state.layout.n_slopes + effects + 1))
        if data is not None:
            table = state.table(data, options)
            return self._table(drawn_rows(state, table, n, seed, responses=bool(responses)))
        if responses:
            raise InputError("responses are simulated for rows, so give those as data.")
        return self._table(state.fit.sample(state.layout, n, np.random.default_rng(seed)))

    def to_arviz(
        self, data: Data, *, draws: int = 1000, seed: int | None = 0, **reading: Any
    ) -> Any:
        """For ArviZ: the posterior, with simulated responses and log likelihoods for these rows.

        It has four chains of `draws` independent draws, and needs the ``arviz`` extra.
        """
        from linbayes.model.checking.export import to_arviz

        return to_arviz(self._state, self._state.table(data, Reading.of(reading)), draws, seed)

    def boundary(
        self, a: Hashable = None, b: Hashable = None, loss: LossLike | None = None
    ) -> Boundary:
        """Where two classes tie, or where a loss changes the action, in the design's columns."""
        state = self._state
        if not state.design.classes:
            raise InputError("A boundary needs a logistic or Gaussian classifier.")
        costs = Request.checked(state, loss=loss).loss
        return boundary_of(state.fit, state.layout, state.classes, (a, b), costs)

    def bayes_error(self, *, tol: float = 1e-4) -> float:
        """For a Gaussian classifier: the least error rate, if rows came from its Gaussians.

        Real classes seldom do, so set it beside the error that `validate` finds.
        """
        return self.bayes_risk(None, tol=tol)

    def bayes_risk(self, loss: LossLike | None, *, tol: float = 1e-4) -> float:
        """For a Gaussian classifier: the least possible mean loss, if the model is true."""
        from linbayes.core.inference.risk import bayes_risk

        fit, classes = densities(self._state.fit), self._state.design.classes
        costs = Request.checked(self._state, loss=loss).loss or zero_one(classes)
        return bayes_risk(fit, cost_table(costs, classes), tol)

    def save(self, path: Path) -> None:
        """Write the model as JSON. An existing file is replaced only once the new one is whole."""
        from linbayes.model.file import storage

        check_output(path, self._inputs)
        storage.write(self._state, path)


def load(path: Path) -> Model:
    """Open a saved model. Nothing in the file is executed.

    Examples
    --------
    >>> from linbayes import fit
    >>> from tempfile import TemporaryDirectory
    >>> with TemporaryDirectory() as folder:
    ...     fit("y ~ x", {"x": [1, 2, 3, 4], "y": [2.0, 3.9, 6.1, 8.0]}).save(f"{folder}/m.json")
    ...     load(f"{folder}/m.json")
    Model(bayes-linear: 'y ~ x')
    """
    from linbayes.model.file import storage

    model = Model(storage.read(path))
    with storage.damage_reported(path):
        model.summary()
    return model
