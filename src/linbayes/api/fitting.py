"""`fit`: from a formula and data to a model."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from linbayes.api.model import Model
from linbayes.common.notices import announce
from linbayes.core.methods.registry import check_name
from linbayes.display.progress import progress_bar
from linbayes.io.interop import Data, is_pandas
from linbayes.io.open import open_table
from linbayes.io.options import Reading
from linbayes.io.tables import Table
from linbayes.model.fitting.fit import fit_table
from linbayes.model.fitting.no_rows import blank_table
from linbayes.model.spec import Spec
from linbayes.model.state import State


def fit(
    formula: str, data: Data, model: str = "auto", *, weights: str | None = None, **options: Any
) -> Model:
    """Fit a model to a table.

    Parameters
    ----------
    formula : str
        Such as ``"low ~ age + poly(weight, 2) + race * smoke"``, or with a smooth and a group,
        ``"y ~ s(age) + (1 | site)"``. A curve is named, as in ``"y ~ hill(dose)"``, or written out,
        as in ``"y ~ a * exp(-b * t)"`` with ``start={"a": 10, "b": 0.1}``. Any of its parameters
        may have a formula, as in ``parameters={"ed50": "~ drug + (1 | plate)"}``.
    data : path, glob, frame or dict of columns
        CSV, Parquet, Excel, Feather, JSON lines, Stata, SPSS, SAS or RDS files; a polars, pandas,
        Arrow or Dask frame. With a stated `prior`, None or a table with no rows gives the model
        of that prior alone.
    model : str
        For numbers: "bayes-linear", "ols", "ridge", "lasso", "reml" or "bayes-student". For counts,
        amounts, shares and times: "poisson", "negbin", "gamma", "tweedie", "beta", "weibull" or
        "lognormal", each also with "bayes-" before it. For ``Surv(time, event)``, also
        "bayes-hazard" or "cox"; for ``between(lo, hi)``, also "tobit". For classes:
        "bayes-logistic", "logistic", "gaussian", "lda" or "qda"; for ordered ones, "bayes-ordinal"
        or "ordinal". "auto" is "bayes-hazard" for ``Surv``, "bayes-ordinal" given `order`,
        "bayes-logistic" for a response of text, booleans, trials or two whole numbers, and
        otherwise "bayes-linear". An option that only one of them takes settles it.
    weights : str or None
        The column of weights. Say what they are with ``weight_type``: "count", "precision" or
        "sampling". A proportion's trials need no kind.
    **options
        The matching estimator's options (but `C` is infinite by default); ``baseline={column:
        level}``; ``event=label``; ``order=[lowest, ...]``; ``link="probit"``, ``"cloglog"``,
        ``"log"`` or ``"identity"``; ``power=1.5`` for a fixed Tweedie power; ``noise="~ x"`` for
        noise that varies; ``zeros="~ x"`` or ``hurdle="~ x"`` for extra zeros;
        ``errors="robust"`` or ``"classical"``; ``cluster=column`` and ``survey_strata=column``;
        ``se=column`` for known errors;
        ``subject=column`` for spans of ``Surv``, and ``censored=[value, ...]`` for its
        status, whose other values are causes that compete; ``impute=True`` to keep rows that lack a
        predictor; ``check=True`` to test an approximate posterior; and the reading options `sheet`,
        `encoding`, `separator`, `decimal`, `date_format`, `skip_rows`, `missing`, `names` and
        `comment`.

    Examples
    --------
    >>> data = {"dose": [1, 2, 3, 4, 5], "effect": [2.1, 3.9, 6.2, 7.8, 10.1]}
    >>> fit("effect ~ dose", data, "ols").coefficients()["estimate"].round(2).to_list()
    [0.05, 1.99]
    """
    check_name(model)
    if data is None:
        data = blank_table(formula, options)
    reading, options = Reading.split(options)
    return fitted_by(fit_table, Spec.of(formula, model, weights, options), data, reading)


def fitted_by(
    route: Callable[[Spec, Table], State], spec: Spec, data: Data, reading: Reading
) -> Model:
    """Open the data, fit it by some route, and give the warnings."""
    table = open_table(data, reading)
    with progress_bar(files=False):
        state = route(spec, table)
    if spec.loo:
        from linbayes.workflows.row_scores import with_refitted_leave_one_out

        state = with_refitted_leave_one_out(state, table)
    # The table announced its own notices as it was read.
    notices = (*state.notices, *state.fit.notices)
    announce(notice for notice in notices if notice not in table.notices)
    return Model(replace(state, fitted_on_pandas=is_pandas(data)), inputs=table.paths)
