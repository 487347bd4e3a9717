"""The command that finds a saved classifier's threshold."""

from __future__ import annotations

from typing import Any

import click

import linbayes as lb
from linbayes.cli import options
from linbayes.cli.console import Command, located, print_json, tell
from linbayes.cli.options import given
from linbayes.cli.output import load_model
from linbayes.errors import counted


def what_it_rests_on(cut: lb.Threshold) -> str:
    """Say how many events a threshold was found from."""
    return f"The threshold rests on {counted(cut.n_events, 'event')}."


@click.command(cls=Command)
@click.argument("model_file", metavar="MODEL")
@click.argument("data", required=False)
@options.as_json
@options.of("threshold")
@options.cluster
def threshold(
    model_file: str,
    data: str | None,
    as_json: bool,
    workers: int | None,
    scheduler: str | None,
    **rest: Any,
) -> None:
    """Find the threshold that gives a recall or a precision on new rows, or that a loss implies."""
    model = load_model(model_file)
    if data is None:
        cut = model.threshold(**given(rest))
    else:
        with located(data, workers, scheduler) as rows:
            cut = model.threshold(rows, **given(rest))
    if as_json:
        print_json({"threshold": float(cut), **getattr(cut, "__dict__", {})})
        return
    click.echo(repr(float(cut)))
    if isinstance(cut, lb.Threshold):
        tell(what_it_rests_on(cut))
