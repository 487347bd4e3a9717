"""Questions about the coefficients alone: contrasts, their covariance, and tests of terms."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import compress

import numpy as np
import polars as pl

from linbayes.common import checks
from linbayes.common.arrays import Matrix, row_squares
from linbayes.core.families.gaussian import Gaussian
from linbayes.core.fits.fit import ClassLabels, Columns, linear
from linbayes.core.inference.quantities import Quantity
from linbayes.core.inference.strata import between_group_dofs
from linbayes.core.inference.wald import WaldTest, smooth_test, wald
from linbayes.core.posterior.predictor import Predictor
from linbayes.core.priors.stated import Prior, term_place
from linbayes.core.summaries.moments import check_square_fits
from linbayes.errors import AbsentError, InputError
from linbayes.formula.terms.atoms import type_two
from linbayes.formula.terms.interaction import name_of
from linbayes.formula.terms.varying import Varying
from linbayes.model.questions import curves
from linbayes.model.questions.monotone import before_projection, is_flat
from linbayes.model.state import State


def outcomes(state: State, names: Sequence[str], n_rows_each: int) -> Columns:
    """Return the column that tells classes, causes or responses apart, where there are several."""
    labels = [name for name in names for _ in range(n_rows_each)]
    if len(names) < 2:
        return {}
    if state.causes:
        return {"cause": labels}
    return {"class": ClassLabels(labels)} if state.design.classes else {"response": labels}


def joined(tables: Sequence[Columns]) -> Columns:
    """Return the rows of several tables with the same columns, as one table."""
    return {key: [value for table in tables for value in table[key]] for key in tables[0]}


def contrast(
    state: State, weights: Mapping[str, float], level: float, part: str | None = None
) -> Columns:
    """Return a weighted sum of coefficients with its interval, for each class or response."""
    if not isinstance(weights, Mapping) or not weights:
        raise InputError('contrast takes a weight by term: contrast({"a": 1, "b": -1}).')
    if part is not None:
        weights = curves.of_part(state, weights, part)
    layout, name = state.layout, ""
    row = np.zeros((1, layout.n_slopes + 1))
    for term, weight in weights.items():
        weight = checks.number(f"The weight of {term}", weight, low=-math.inf)
        row[0, term_place(term, layout, "The contrast")] += weight
        multiple = term if abs(weight) == 1 else f"{abs(weight):g} * {term}"
        if name:
            name += f" - {multiple}" if weight < 0 else f" + {multiple}"
        else:
            name = f"-{multiple}" if weight < 0 else multiple
    if state.fit.curve is not None:
        return {"contrast": [name], **curves.contrast(state, row[0, 1:], level)}
    tables = []
    for predictor in linear(state.fit).predictors():
        rows = predictor.of_raw(layout, row)
        tables.append(Quantity(rows @ predictor.mean, rows).table(predictor, level))
    table = joined(tables)
    count = len(table["estimate"])
    labels = outcomes(state, layout.outcomes[-count:], 1)
    return {"contrast": [name] * count, **table, **labels}


def _reported_covariance(state: State, predictor: Predictor) -> Matrix:
    layout = state.layout
    rows = predictor.of_raw(layout, np.eye(layout.n_slopes + 1)[layout.reported])
    root = rows[:, : predictor.centred.size] @ predictor.root
    root[predictor.undetermined(rows)] = np.nan
    return np.asarray(root @ root.T)


def covariance(state: State) -> Columns:
    """Return the coefficients' covariance matrix, as a table with a row for each term."""
    layout = state.layout
    predictors = linear(state.fit).predictors()
    if state.fit.no_intervals:
        raise InputError(f"This fit has no covariance. {state.fit.no_intervals}")
    check_square_fits(predictors[0].centred.size, "A covariance matrix")
    if state.fit.curve is not None:
        matrix = curves.covariance(state)
    else:
        matrix = np.vstack([_reported_covariance(state, predictor) for predictor in predictors])
    terms = list(layout.terms)
    names = layout.outcomes[-(len(matrix) // len(terms)) :]
    headers = (
        terms if matrix.shape[1] == len(terms) else [f"{c}: {t}" for c in names for t in terms]
    )
    labels = outcomes(state, names, len(terms))
    headers = [f"{name}_" if name in ("term", *labels) else name for name in headers]
    return {"term": terms * len(names), **dict(zip(headers, matrix.T, strict=True)), **labels}


def anova(state: State) -> Columns:
    """Return a Wald test of each term of a classical fit: F if Gaussian, or else chi-square."""
    fit, predictors = state.fit, linear(state.fit).predictors()
    if fit.no_intervals:
        raise InputError(f"This fit has no tests. {fit.no_intervals}")
    if "p_value" not in fit.coefficients(state.layout, 0.95):
        raise InputError(
            f"anova is for classical fits with no penalty, and this is {state.name}. To ask "
            "whether a term is needed, use compare, with and without it."
        )
    named_tests = [pair for predictor in predictors for pair in _tests(state, predictor)]
    tests = [test for _, test in named_tests]
    df = np.array([test.df for test in tests], float if state.layout.smooths else int)
    statistic = np.array([test.chi_square for test in tests], float)
    if isinstance(predictors[0].family, Gaussian):
        statistic /= np.maximum(df, 1)
    table: Columns = {
        "term": pl.Series([name for name, _ in named_tests], dtype=pl.String),
        "df": df,
        "statistic": statistic,
        "p_value": np.array([test.p_value for test in tests], float),
    }
    if not state.design.classes:
        table |= outcomes(state, state.layout.outcomes, len(named_tests) // len(predictors))
    error_dofs = np.array([test.denominator for test in tests], float)
    if np.isfinite(error_dofs).any():
        table["df_error"] = np.where(np.isfinite(error_dofs), error_dofs, np.nan)
    return table


def _tests(state: State, predictor: Predictor) -> Iterator[tuple[str, WaldTest]]:
    """Test each plain term after those that do not contain it (type II), and then each smooth."""
    if predictor.is_curved:
        yield from curves.tests(state)
        return
    design, within = state.design, state.design.within_smooths
    terms = design.coding.terms
    plain = [t for t in terms if not t[0].node.is_penalised and name_of(t) not in within]
    for term, hypothesis in zip(plain, type_two(design.coding, plain), strict=True):
        yield name_of(term), wald(predictor, *hypothesis)
    yield from _smooth_tests(state, predictor)


def p_value_of_smooths(state: State, column: str) -> float | None:
    """Test whether a column's smooths are all flat. The result is None if it is in none.

    A Bayesian fit takes the same Wald test, on its posterior covariance (Wood, 2013).
    """
    if state.fit.no_intervals or not any(
        column in term.node.columns() for term in state.design.smooths
    ):
        return None
    if is_flat(state, column):
        return 1.0
    state = before_projection(state)  # the test is of a Gaussian
    (predictor,) = linear(state.fit).predictors()
    p_values = [test.p_value for _, test in _smooth_tests(state, predictor, column)]
    return min(min(p_values) * len(p_values), 1.0) if np.isfinite(p_values).all() else None


def _smooth_tests(
    state: State, predictor: Predictor, column: str | None = None
) -> Iterator[tuple[str, WaldTest]]:
    """Test each smooth, or each of those that hold a column."""
    design = state.design
    smooths = [term for term in design.smooths if column in (None, *term.node.columns())]
    edf, ranks = state.fit.statistics(state.layout)[0].get("edf", {}), state.fit.test_ranks()
    lines = sum(len(smooth.lines) for smooth in state.layout.smooths)
    residual_dof = max(state.fit.n - len(state.layout.terms) - sum(edf.values()) + lines, 1.0)
    between = between_group_dofs(predictor.posterior, state.layout, ranks)
    for smooth in smooths:
        grid = smooth.grid(100)
        for level, part in enumerate(smooth.smooths(0)):
            curve = design.smooth_columns(smooth, grid, level)
            if not smooth.node.is_varying_slope:  # which is tested against no slope at all
                curve -= curve.mean(axis=0)
            most_dof = min(residual_dof, between.get(part.name, math.inf))
            yield part.name, smooth_test(predictor, curve, ranks[part.name], most_dof)
    for piece in design.coding.pieces if column is None else ():
        if piece.owner[0].node.is_penalised and not piece.owner[0].node.is_smooth:
            for part in piece.owner[0].smooths(piece.start):
                columns = np.eye(design.layout.n_slopes)[part.columns]
                if isinstance(varying := piece.owner[0], Varying):
                    columns = varying.tested() @ columns
                yield part.name, smooth_test(predictor, columns, ranks[part.name], residual_dof)


def as_prior(state: State) -> Prior:
    """Return the posterior's mean and covariance, as a prior for another fit."""
    fit, layout = state.fit, state.layout
    if not state.bayesian or fit.no_intervals:
        raise AbsentError(f"posterior needs a Bayesian model, and this {state.name} fit has none.")
    if fit.curve is not None:
        raise AbsentError(
            "A curve's posterior is no Gaussian, so it is no Prior. Refit on all the rows."
        )
    if layout.visits:
        raise AbsentError(
            f"A Prior can't hold the covariance in {layout.visits.name}. Refit on all the rows."
        )
    if state.method.learns_scales(fit, layout):
        raise AbsentError(
            "This model learned some of its prior from the rows (groups, smooths, bases or "
            "shrink), so its posterior is no Prior. Use update, or refit."
        )
    if (
        linear(fit).n_predictors > 1
        and linear(fit).scales
        and not isinstance(linear(fit).family, Gaussian)
    ):
        raise AbsentError("This model has several linear predictors, and a Prior is of one.")
    most_outcomes = 2 if state.design.classes else 1
    if len(layout.outcomes) > most_outcomes:
        raise AbsentError("posterior needs one response, or two classes. Use update.")
    (predictor,) = linear(fit).predictors()
    width = layout.n_slopes + 1  # those of the noise come after the mean's
    root, mean = (
        layout.raw(centred[:width], predictor.centre[: width - 1])[layout.reported]
        for centred in (predictor.root, predictor.centred[0])
    )
    learned = row_squares(root) > 0  # a constant column has had no prior
    try:
        terms = list(compress(layout.terms, learned))
        return Prior.from_covariance(terms, mean[learned], root[learned] @ root[learned].T)
    except InputError as error:
        raise AbsentError(
            "These coefficients are too closely correlated to be written as a Prior. Centre the "
            "columns, or use update."
        ) from error
