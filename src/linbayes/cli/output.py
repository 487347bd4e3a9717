"""What the commands share in showing and writing their results."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

import linbayes as lb
from linbayes.cli.console import print_json, tell
from linbayes.cli.options import given
from linbayes.display.progress import progress_bar
from linbayes.errors import InputError

if TYPE_CHECKING:
    from linbayes.io.interop import Frame


def load_model(path: str) -> lb.Model:
    """Open a saved model, and refuse the file of a forecaster."""
    if not isinstance(model := lb.load(path), lb.Model):
        raise InputError(f"{path} holds fitted series. Use: linbayes forecast {path} --ahead N")
    return model


def protect(output: str | None, data: str, *others: str | None) -> None:
    """Refuse, before any work is done, an output that is bad or would replace an input."""
    from linbayes.io.paths import find_files
    from linbayes.io.write import check_output

    if output is not None:
        check_output(output, [*find_files(data), *filter(None, others)])


def plain_rows(table: Frame) -> list[dict[str, object]]:
    """Return a table's rows as dicts for JSON, with None for whatever is undefined."""
    from linbayes.display.results import plain
    from linbayes.io.interop import to_polars

    return [
        {name: plain(value) for name, value in row.items()} for row in to_polars(table).to_dicts()
    ]


def show_table(table: Frame, as_json: bool) -> None:
    """Print a table on standard output, as CSV or JSON."""
    from linbayes.io.interop import to_polars
    from linbayes.io.write import write_csv

    if as_json:
        print_json(plain_rows(table))
    else:
        write_csv(iter([to_polars(table)]), sys.stdout.buffer)


def write_rows(
    ask: Callable[..., Any], data: str, model_file: str, options: dict[str, Any]
) -> None:
    """Stream the answer of `predict` or `explain` to its file, or else to standard output."""
    from linbayes.io.write import write_csv
    from linbayes.parallel.threads import threaded_pass

    output = options.pop("output", "-")
    with progress_bar(), threaded_pass():
        if output == "-":
            write_csv(ask(data, batches=True, **options), sys.stdout.buffer)
        else:
            protect(output, data, model_file)
            ask(data, output=output, **options)


def show_and_save(
    model: lb.Model, level: float | None, as_json: bool, output: str | None = None
) -> None:
    """Print a model's summary as text or JSON, and save the model if there is an `output`."""
    at_level = given({"level": level})
    # The summary is made first, so that a bad level leaves no file.
    result = _description(model, at_level) if as_json else model.summary(**at_level)
    if output is not None:
        model.save(output)
    if as_json:
        print_json(result)
    else:
        click.echo(result)
    if output is not None:
        tell(f"Saved the model to {output}")


def _description(model: lb.Model, at_level: dict[str, Any]) -> dict[str, object]:
    """Return what --json prints of a model: its statistics, coefficients and any scales."""
    description: dict[str, object] = {
        "model": model.kind,
        "formula": model.formula,
        "stats": model.stats,
        "coefficients": plain_rows(model.coefficients(**at_level)),
    }
    from linbayes.formula.curves.design import CurveDesign
    from linbayes.model.fitted import state_of

    design = state_of(model).design
    if isinstance(design, CurveDesign) and (parts := design.of_parameters):
        tables = {name: model.coefficients(part=name, **at_level) for name in parts}
        description["parameters"] = {name: plain_rows(table) for name, table in tables.items()}
    stats = next(iter(model.stats.get("causes", {}).values()), model.stats)
    if stats.keys() & {"variance_share", "n_visits"}:
        description["scales"] = plain_rows(model.scales(**at_level))
    return description
