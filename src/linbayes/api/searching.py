"""`search`: from a raw table to a model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from linbayes.api.fitting import fitted_by
from linbayes.api.model import Model
from linbayes.core.methods.registry import check_name
from linbayes.io.interop import Data
from linbayes.io.options import Reading
from linbayes.model.searching.search import search_table
from linbayes.model.spec import Search, Spec


def search(
    formula: str,
    data: Data,
    model: str = "auto",
    *,
    focus: str | Sequence[str] | None = None,
    shapes: Mapping[str, str] | None = None,
    pairs: bool = True,
    weights: str | None = None,
    **options: Any,
) -> Model:
    """Find the columns, curves, groups and pairs that the evidence supports, and fit them.

    The result is an ordinary `Model`, whose `formula` can be read, edited and given to `fit`. It
    predicts every row, whatever is empty or new. Its `validate` repeats the search in each fold.

    Parameters
    ----------
    formula : str
        Such as ``"y ~ . - id"``. Each bare column is a candidate. Any other term, such as
        ``offset(log(exposure))`` or ``(1 | site)``, stays as it is written.
    data : path, glob, frame or dict of columns
        As in `fit`. It may have empty cells, text, dates and identifiers.
    model : str
        "auto" takes a measurement or classes, as in `fit`. For counts and amounts, name a Bayesian
        model such as "bayes-negbin", "bayes-gamma" or "bayes-tweedie".
    focus : str or list of str, optional
        Columns whose effects are the question. They are never dropped or shrunk, and neither is a
        column that predicts one of them.
    shapes : dict, optional
        "increasing" or "decreasing", by column. The shape holds in every prediction.
    pairs : bool
        Whether to look for columns that act together, in twos and threes.
    weights : str or None
        The column of weights, as in `fit`.
    **options
        Those of `fit`.

    Examples
    --------
    >>> import numpy as np
    >>> x, noise, error = np.random.default_rng(0).normal(size=(3, 500))
    >>> data = {"id": np.arange(500), "x": x, "noise": noise, "y": np.sin(2 * x) + error / 2}
    >>> search("y ~ .", data).formula
    'y ~ flex(x)'
    """
    check_name(model)
    reading, options = Reading.split(options)
    spec = Spec.of(formula, model, weights, options)
    asked = Search.of(formula, focus, shapes, pairs)
    return fitted_by(search_table, replace(spec, search=asked), data, reading)
