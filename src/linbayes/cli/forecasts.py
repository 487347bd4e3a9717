"""The commands that forecast series, and score such forecasts."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

import linbayes as lb
from linbayes.cli import options
from linbayes.cli.console import Command, located, tell
from linbayes.cli.options import given
from linbayes.cli.output import protect, show_table
from linbayes.errors import InputError, listing

if TYPE_CHECKING:
    from linbayes.io.interop import Frame

_OF_A_FIT = ("time", "by", "holidays")

_shared = options.together(
    click.option("--time", metavar="COLUMN", help="The column of dates or numbers."),
    click.option("--ahead", type=int, required=True, help="The number of steps to forecast."),
    click.option("--by", metavar="COLUMNS", help="The columns that tell the series apart."),
    click.option("--holidays", metavar="COUNTRY", help="Whose holidays matter, as in US or DE-BY."),
    options.level,
    options.quantiles,
    options.unit_costs,
    click.option("--total", is_flag=True, help="Add up the steps ahead."),
    click.option("--total-over", metavar="COLUMNS", help="Add up over these columns of --by."),
    click.option("-o", "--output", metavar="FILE", help="Write a CSV, Parquet or Excel file."),
    options.as_json,
    options.reading,
    options.cluster,
)


def _typed(rest: dict[str, Any], time: str | None) -> dict[str, Any]:
    """Return the options as Python takes them, where one `total` names all that is summed over."""
    typed = given(rest)
    if over := typed.pop("total_over", None):
        typed["total"] = [*options.listed([over]), *([time] if typed.get("total") else [])]
    return typed


def _check_outputs(data: str, as_json: bool, output: str | None, *others: str | None) -> None:
    from linbayes.io.formats.detect import require_writable

    if as_json and output is not None:
        raise InputError("Give --json or --output, not both.")
    paths = [path for path in (output, *others) if path not in (None, "-")]
    if len(set(paths)) < len(paths):
        raise InputError("Two outputs have one name. Give each its own.")
    for path in paths:
        protect(path, data)
    if output is not None:
        require_writable(output)


def _write(table: Frame, output: str | None, as_json: bool) -> None:
    from linbayes.io.interop import to_polars
    from linbayes.io.write import write_table

    if output in (None, "-"):
        show_table(table, as_json)
    else:
        write_table(iter([to_polars(table)]), output)
        tell(f"Wrote {output}")


def _require_time(time: str | None) -> None:
    if time is None:
        raise InputError("Name the column of dates or numbers, with --time.")


@click.command(cls=Command)
@click.argument("data")
@click.argument("response", required=False)
@click.option("--naive", is_flag=True, help="Add the value one season earlier.")
@click.option("--report", metavar="PAGE.html", help="Also write a page, with plots.")
@click.option("--save", metavar="FILE.json", help="Save the fitted series, to give as DATA later.")
@click.option(
    "--future", metavar="FILE", help="With saved series: their future regressors and costs."
)
@_shared
def forecast(
    data: str,
    response: str | None,
    report: str | None,
    save: str | None,
    future: str | None,
    output: str | None,
    as_json: bool,
    workers: int | None,
    scheduler: str | None,
    **rest: Any,
) -> None:
    """Forecast RESPONSE, a column or a formula such as "sold ~ price", for each series.

    Without RESPONSE, DATA is a file from --save.
    """
    from linbayes.api.forecasting import fit_and_forecast, forecast_of
    from linbayes.model.forecasting.fitted import forecasts_of
    from linbayes.model.forecasting.summary import in_brief

    _check_outputs(data, as_json, output, report, save)
    if response is None:
        forecaster = _saved(data, [name for name in _OF_A_FIT if rest[name] is not None])
        for path in (output, report, save) if future else ():
            protect(path, future or data)
        time = forecasts_of(forecaster).question.time
        with located(data, workers, scheduler):
            table = forecast_of(forecaster, future, report, _typed(rest, time))
    else:
        _require_time(rest["time"])
        if future is not None:
            raise InputError("--future is for saved series. Put the future rows in DATA itself.")
        with located(data, workers, scheduler) as rows:
            forecaster, table = fit_and_forecast(rows, response, report, _typed(rest, rest["time"]))
    tell(in_brief(forecasts_of(forecaster)))
    _write(table, output, as_json)
    if report is not None:
        tell(f"Wrote the page to {report}")
    if save is not None:
        forecaster.save(save)
        tell(f"Saved the fitted series to {save}")


def _saved(path: str, idle: list[str]) -> lb.Forecaster:
    """Open saved series, and refuse the flags that only a fit can take."""
    if idle:
        flags = listing(f"--{name}" for name in idle)
        raise InputError(
            f"With {flags}, name the column to forecast: linbayes forecast DATA RESPONSE"
        )
    if not isinstance(saved := lb.load(path), lb.Forecaster):
        raise InputError(f"{path} holds a model, and no series. Use linbayes predict.")
    return saved


@click.command(cls=Command)
@click.argument("data")
@click.argument("response")
@click.option(
    "--origins",
    metavar="N|TIMES",
    help="How many origins to take, or their times. The default is 5.",
)
@click.option("--detail", is_flag=True, help="Give every forecast, with what came to pass.")
@_shared
def backtest(
    data: str,
    response: str,
    origins: str | None,
    output: str | None,
    as_json: bool,
    workers: int | None,
    scheduler: str | None,
    **rest: Any,
) -> None:
    """Score forecasts from earlier origins, beside the seasonal naive forecast.

    One origin that is a whole number, such as a year, takes a comma after it.
    """
    _check_outputs(data, as_json, output)
    _require_time(rest["time"])
    typed = _typed(rest, rest["time"])
    if origins is not None:
        stated = list(filter(None, options.listed([origins])))
        typed["origins"] = int(origins) if origins.isdecimal() else stated
    with located(data, workers, scheduler) as rows:
        table = lb.backtest(rows, response, **typed)
    _write(table, output, as_json)


COMMANDS = (forecast, backtest)
