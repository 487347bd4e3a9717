"""The command that searches a table for its model."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import click

import linbayes as lb
from linbayes.cli import options
from linbayes.cli.console import Command, located, tell
from linbayes.cli.options import given, listed
from linbayes.cli.output import protect, show_and_save
from linbayes.common.flags import flags_of
from linbayes.display.progress import progress_bar
from linbayes.errors import InputError, quoted
from linbayes.io.declared_options import ReadingOptions


@click.command(cls=Command)
@click.argument("data")
@click.argument("response")
@click.option("-o", "--output", metavar="MODEL.json", help="Save the model.")
@click.option("--report", metavar="REPORT.html", help="Also write its report.")
@click.option(
    "--focus",
    multiple=True,
    metavar="COLUMNS",
    help="Columns whose effects are the question. They and what predicts them are never shrunk.",
)
@click.option(
    "--shapes",
    multiple=True,
    metavar="COLUMN=SHAPE",
    help="Make a column's curve increasing or decreasing.",
)
@click.option("--pairs/--no-pairs", default=True, help="Look for columns that act together.")
@options.as_json
@options.level
@options.model
@options.reading
@options.cluster
def search(
    data: str,
    response: str,
    output: str | None,
    report: str | None,
    focus: Sequence[str],
    shapes: Sequence[str],
    pairs: bool,
    as_json: bool,
    level: float | None,
    workers: int | None,
    scheduler: str | None,
    **rest: Any,
) -> None:
    """Find a model of RESPONSE, which is a column or a formula such as "y ~ . - id"."""
    from linbayes.formula.expressions import column_node  # the help loads no NumPy

    protect(output, data)
    protect(report, data)
    if output and report and os.path.realpath(output) == os.path.realpath(report):
        raise InputError("The model and the report need two different files.")
    if report and data == "-":
        raise InputError("A report reads the data again, so give it as a file.")
    if "~" in data and "~" not in response and " " in data:
        raise InputError("The data comes first: linbayes search DATA RESPONSE")
    is_formula = "~" in response or "～" in response
    formula = response if is_formula else f"{column_node(response.strip('`')).text} ~ ."
    typed = given(rest)
    with located(data, workers, scheduler) as rows:
        model = lb.search(
            formula, rows, focus=listed(focus), shapes=_shapes(shapes), pairs=pairs, **typed
        )
    show_and_save(model, level, as_json, output)
    if report is not None:
        reading = {name: typed[name] for name in flags_of(ReadingOptions) if name in typed}
        with progress_bar():
            model.report(data, report, flags=True, **given({"level": level}), **reading)
        tell(f"Wrote the report to {report}")


def _shapes(texts: Sequence[str]) -> dict[str, str]:
    """Read --shapes, as in debt=increasing,income=decreasing."""
    shapes = {}
    for text in listed(texts):
        column, _, shape = (part.strip() for part in text.rpartition("="))
        if not column or column in shapes:
            raise InputError(
                f"--shapes takes each column once, as in debt=increasing. It got {quoted(text)}."
            )
        shapes[column] = shape
    return shapes
