"""The commands that ask a saved model a question. Most print a table, as CSV or JSON."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import click

import linbayes as lb
from linbayes.cli import options
from linbayes.cli.boundary import boundary
from linbayes.cli.console import Command, located
from linbayes.cli.options import given
from linbayes.cli.output import load_model, show_table, write_rows
from linbayes.errors import InputError, quoted


def question(function: Callable[..., None]) -> click.Command:
    """Make a function into a command whose first argument is a saved model."""
    return click.command(cls=Command)(click.argument("model_file", metavar="MODEL")(function))


def _averaging(name: str) -> options.Decorator:
    """Return the arguments and flags of `means` or `effects`, whichever is named."""
    return options.together(
        click.argument("data"),
        click.argument("columns", nargs=-1, required=name != "means", metavar="COLUMN..."),
        options.as_json,
        options.of(name),
        options.cluster,
    )


def known_levels(model: lb.Model) -> set[str]:
    """Return the levels of all a model's columns, which are never split at their commas."""
    return {level for column in model.columns.values() for level in column.levels}


def by_column(flag: str, texts: Sequence[str]) -> list[tuple[str, str]]:
    """Split texts such as week=19 into a column and its value. Errors name the `flag`."""
    pairs = []
    for text in texts:
        name, equals, value = text.partition("=")
        if not equals:
            raise InputError(
                f"{flag} takes a column and its value, as in week=19. It got {quoted(text)}."
            )
        pairs.append((name.strip(), value))
    return pairs


def given_values(texts: Sequence[str]) -> dict[str, str] | None:
    fixed = dict(by_column("--given", texts))
    if len(fixed) < len(texts):
        raise InputError("--given names one column twice.")
    return fixed or None


def _average(
    name: str,
    model_file: str,
    data: str,
    columns: Sequence[str],
    as_json: bool,
    workers: int | None,
    scheduler: str | None,
    **rest: Any,
) -> None:
    """Run `means` or `effects`, whichever is named, and print its table."""
    model = load_model(model_file)
    predictors = [name for name, column in model.columns.items() if column.is_predictor]
    if (
        columns and data in predictors and not os.path.exists(data)
    ):  # in the order of the Python call
        data, columns = columns[-1], [data, *columns[:-1]]
    columns = options.listed(columns, predictors)
    known = known_levels(model)
    at: list[str] | dict[str, list[str]]
    if len(columns) <= 1:
        at = options.listed(rest["at"], known)
    else:
        at = {}
        for column, text in by_column("--at", rest["at"]):
            at.setdefault(column, []).extend(options.listed([text], known))
    rest |= {"at": at or None, "given": given_values(rest["given"])}
    with located(data, workers, scheduler) as rows:
        table = getattr(model, name)(columns or None, rows, **given(rest))
    show_table(table, as_json)


@question
@_averaging("means")
def means(**arguments: Any) -> None:
    """Average the predictions, with COLUMN set to each level or value.

    With no COLUMN, the rows are averaged as they stand, as in post-stratification.
    """
    _average("means", **arguments)


@question
@_averaging("effects")
def effects(**arguments: Any) -> None:
    """Compare the levels of COLUMN or, for a number, give its average slope."""
    _average("effects", **arguments)


@question
@click.argument("column")
@click.argument("values", nargs=-1, required=True, metavar="VALUE...")
@click.option("--data", metavar="FILE", help="Rows to average over, for the other columns.")
@options.as_json
@options.of("inverse")
def inverse(
    model_file: str, column: str, values: Sequence[str], as_json: bool, **rest: Any
) -> None:
    """Find the COLUMN at which the mean or the probability is each VALUE, such as an LD50.

    Put -- before a negative VALUE.
    """
    numbers = []
    for text in options.listed(values):
        try:
            numbers.append(float(text))
        except ValueError:
            raise InputError(
                f"inverse takes numbers, and got {quoted(text)}. Give any rows with --data."
            ) from None
    rest["given"] = given_values(rest["given"])
    show_table(load_model(model_file).inverse(column, numbers, **given(rest)), as_json)


@question
@click.argument("weights", nargs=-1, required=True, metavar="TERM=WEIGHT...")
@options.as_json
@options.of("contrast")
def contrast(model_file: str, weights: Sequence[str], as_json: bool, **rest: Any) -> None:
    """Estimate a weighted sum of coefficients, such as a=1 b=-1."""
    by_term = {}
    for text in weights:
        term, _, weight = text.rpartition("=")
        with suppress(ValueError):  # a weight that is no number leaves its term out
            by_term[term.strip()] = float(weight)
    if len(by_term) < len(weights):
        raise InputError("contrast takes each term once, with its weight, as in a=1 b=-1.")
    show_table(load_model(model_file).contrast(by_term, **given(rest)), as_json)


@question
@options.as_json
@options.of("coefficients")
def coefficients(model_file: str, as_json: bool, **rest: Any) -> None:
    """List the coefficients: of one formula, or at some times where they vary with time."""
    show_table(load_model(model_file).coefficients(**given(rest)), as_json)


@question
@options.as_json
def covariance(model_file: str, as_json: bool) -> None:
    """List the covariance of the coefficients."""
    show_table(load_model(model_file).covariance(), as_json)


@question
@options.as_json
def anova(model_file: str, as_json: bool) -> None:
    """Test each term of a classical model, by type II tests."""
    show_table(load_model(model_file).anova(), as_json)


@question
@click.argument("data")
@options.of("explain")
def explain(model_file: str, data: str, **rest: Any) -> None:
    """Split each row's linear predictor into a baseline and a part for each term."""
    write_rows(load_model(model_file).explain, data, model_file, given(rest))


@question
@options.as_json
@options.of("scales")
def scales(model_file: str, as_json: bool, **rest: Any) -> None:
    """List the sds and correlations of a model's groups and series."""
    show_table(load_model(model_file).scales(**given(rest)), as_json)


@question
@options.as_json
@options.of("groups")
def groups(model_file: str, as_json: bool, **rest: Any) -> None:
    """List the effects of each level of a model's groups."""
    show_table(load_model(model_file).groups(**given(rest)), as_json)


COMMANDS = (
    means,
    effects,
    inverse,
    coefficients,
    contrast,
    covariance,
    anova,
    explain,
    scales,
    groups,
    boundary,
)
