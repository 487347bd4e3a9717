"""The commands that ask a saved model a question. Most print a table, as CSV or JSON."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any

import click

import linbayes as lb
from linbayes.cli import options
from linbayes.cli.boundary import boundary
from linbayes.cli.console import Command, located
from linbayes.cli.options import given
from linbayes.cli.output import protect, show_table, write_rows
from linbayes.errors import InputError, quoted


def question(function: Callable[..., None]) -> click.Command:
    return click.command(cls=Command)(click.argument("model_file", metavar="MODEL")(function))


def _averaging(function: Callable[..., None]) -> Callable[..., None]:
    return options.together(
        click.argument("data"),
        click.argument("columns", nargs=-1, required=True, metavar="COLUMN..."),
        click.option(
            "--at",
            multiple=True,
            metavar="VALUES",
            help="The levels or values to set. With several columns, COLUMN=VALUES.",
        ),
        click.option("--by", metavar="COLUMN", help="Average within each value of this column."),
        click.option(
            "--given", multiple=True, metavar="COLUMN=VALUE", help="Set this first. Repeatable."
        ),
        click.option(
            "--groups",
            metavar="known",
            help="Hold the rows' groups at their own effects. By default they stand for their "
            "population.",
        ),
        options.units,
        options.horizon,
        click.option(
            "--simultaneous", is_flag=True, help="Intervals and tests for the whole table at once."
        ),
        options.as_json,
        options.level,
        options.reading,
        options.cluster,
    )(function)


def by_column(flag: str, texts: Sequence[str]) -> list[tuple[str, str]]:
    for text in texts:
        if "=" not in text:
            raise InputError(
                f"{flag} takes a column and its value, as in week=19. It got {quoted(text)}."
            )
    return [(name.strip(), value) for name, _, value in (text.partition("=") for text in texts)]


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
    from linbayes.model.fitted import state_of

    model = lb.load(model_file)
    design = state_of(model).design
    if data in design.predictors and not os.path.exists(data):  # in the order of the Python call
        data, columns = columns[-1], [data, *columns[:-1]]
    columns = options.listed(columns, design.predictors)
    known = {level for levels in design.levels.values() for level in levels}
    if len(columns) == 1:
        at: Any = options.listed(rest["at"], known)
    else:
        at = {}
        for column, text in by_column("--at", rest["at"]):
            at.setdefault(column, []).extend(options.listed([text], known))
    fixed = dict(by_column("--given", rest["given"]))
    if len(fixed) < len(rest["given"]):
        raise InputError("--given names one column twice.")
    rest |= {"at": at or None, "given": fixed or None}
    with located(data, workers, scheduler) as rows:
        table = getattr(model, name)(columns, rows, **given(rest))
    show_table(table, as_json)


@question
@_averaging
def means(**arguments: Any) -> None:
    """Average the predictions, with COLUMN set to each level or value."""
    _average("means", **arguments)


@question
@_averaging
@click.option(
    "--ratio", is_flag=True, help="Divide the means, where otherwise they are subtracted."
)
@click.option("--pairs", is_flag=True, help="Compare all pairs, and not only each with the first.")
def effects(**arguments: Any) -> None:
    """Compare the levels of COLUMN or, for a number, give its average slope."""
    _average("effects", **arguments)


@question
@click.argument("weights", nargs=-1, required=True, metavar="TERM=WEIGHT...")
@options.as_json
@options.level
def contrast(model_file: str, weights: Sequence[str], as_json: bool, level: float) -> None:
    """Estimate a weighted sum of coefficients, such as a=1 b=-1."""
    try:
        by_term = {
            text.rpartition("=")[0].strip(): float(text.rpartition("=")[2]) for text in weights
        }
    except ValueError:
        by_term = {}
    if len(by_term) < len(weights):
        raise InputError("contrast takes each term once, with its weight, as in a=1 b=-1.")
    show_table(lb.load(model_file).contrast(by_term, level), as_json)


@question
@options.as_json
def covariance(model_file: str, as_json: bool) -> None:
    """List the covariance of the coefficients."""
    show_table(lb.load(model_file).covariance(), as_json)


@question
@options.as_json
def anova(model_file: str, as_json: bool) -> None:
    """Test each term of a classical model, by type II tests."""
    show_table(lb.load(model_file).anova(), as_json)


@question
@click.argument("data")
@options.by_row
@options.reading
def explain(
    model_file: str, data: str, output: str | None, keep: Sequence[str], **rest: Any
) -> None:
    """Split each row's linear predictor into a baseline and a part for each term."""
    from linbayes.model.fitted import state_of
    from linbayes.model.predicting.request import Request
    from linbayes.model.questions.explain import Explanation
    from linbayes.sources.reading import Reading

    output = None if output == "-" else output
    protect(output, data, model_file)
    state = state_of(lb.load(model_file))
    write_rows(
        Explanation(Request(state)), state.table(data, Reading.of(given(rest))), keep, output
    )


@question
@options.as_json
@options.level
def scales(model_file: str, as_json: bool, level: float) -> None:
    """List the sds and correlations of a model's groups and series."""
    show_table(lb.load(model_file).scales(level), as_json)


@question
@options.as_json
@options.level
def groups(model_file: str, as_json: bool, level: float) -> None:
    """List the effects of each level of a model's groups."""
    show_table(lb.load(model_file).groups(level), as_json)


COMMANDS = (means, effects, contrast, covariance, anova, explain, scales, groups, boundary)
