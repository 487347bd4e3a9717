"""`compare`: several formulas on the same rows, in one table."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from linbayes.api.frames import answered
from linbayes.core.methods.registry import check_name
from linbayes.errors import InputError
from linbayes.io.interop import Data, Frame
from linbayes.io.open import open_table
from linbayes.io.options import Reading
from linbayes.model.spec import require_known_options
from linbayes.workflows.comparison import comparison, specs_to_compare


def compare(
    formulas: Sequence[str],
    data: Data,
    model: str | Sequence[str] = "auto",
    *,
    weights: str | None = None,
    **options: Any,
) -> Frame:
    """Fit each formula to the rows that are complete for all of them. Options are as in `fit`.

    The table has one row for each formula, in order: ``formula, n_terms, n_rows, log_evidence,
    probability`` (the posterior's, from equal priors), ``loo_rmse, loo_log_score, aic, bic``,
    ``note``, and ``loo_difference, loo_difference_se``: how far the log score is below the best,
    with its standard error. What can't be compared is null, and the note gives the reason.
    Classical fits add ``p_value``: the likelihood-ratio test against the nearest earlier formula
    that is nested with it.
    A censored response adds ``loo_concordance`` and, with `times`, ``loo_brier_<time>``.
    Several causes add the same for each.
    Responses such as ``y`` and ``log(y)`` are compared on the scale of y, by adding the Jacobian.

    `model` may be a list, such as ``["poisson", "negbin"]``: one for each formula, or several for
    one formula. The table then has a ``model`` column, and an option goes to those that take it.

    Examples
    --------
    >>> data = {"x": [0, 1, 2, 3, 4, 5, 6], "y": [9.1, 3.9, 1.2, 0.1, 0.9, 4.1, 8.8]}
    >>> compare(["y ~ x", "y ~ poly(x, 2)"], data)["probability"].round(3).to_list()
    [0.0, 1.0]
    """
    pairs = _paired(formulas, model)
    reading, options = Reading.split(options)
    require_known_options(options, [name for _, name in pairs], ["times"])
    times = options.pop("times", None)
    specs = specs_to_compare(pairs, weights, options)
    table = open_table(data, reading)
    frame = comparison(specs, table, times, name_models=not isinstance(model, str))
    return answered(frame, data)


def _paired(formulas: Sequence[str], model: str | Sequence[str]) -> list[tuple[str, str]]:
    """Pair each formula with a model's name. One of either serves for all of the other."""
    names: list[Any] = list(model) if isinstance(model, list | tuple) and model else [model]
    for name in names:
        check_name(name)
    formulas = [formulas] if isinstance(formulas, str) and len(names) > 1 else formulas
    if isinstance(formulas, str) or not len(formulas):
        raise InputError("compare takes a list of formulas.")
    count = max(len(formulas), len(names))
    if len(formulas) not in (1, count) or len(names) not in (1, count):
        raise InputError(
            f"There are {len(names)} models for {len(formulas)} formulas. Give one model, one "
            "formula, or a model for each formula."
        )
    return [(formulas[row % len(formulas)], names[row % len(names)]) for row in range(count)]
