"""The commands that say what to do next: best, suggest and plan."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import click

import linbayes as lb
from linbayes.cli import options
from linbayes.cli.console import tell
from linbayes.cli.options import given
from linbayes.cli.output import protect, show_table, write_frames
from linbayes.cli.questions import by_column, question
from linbayes.errors import InputError

_aim = options.together(
    click.option(
        "--goal",
        metavar="max|min|TARGET",
        callback=options.number_or_word,
        help="For the mean response, or the event's probability.",
    ),
    click.option("--cost", metavar="COLUMN", help="What counts against the goal."),
    options.horizon,
    options.as_json,
    options.reading,
)
_choices = click.argument("choices", nargs=-1, required=True, metavar="FILE|COLUMN=VALUES...")


def _table(model: Any, texts: Sequence[str]) -> Any:
    """A file, or lists and ranges such as flour=rye,wheat and heat=150..200."""
    from linbayes.core.common.columns import match_name, typed_labels
    from linbayes.model.fitted import state_of

    if len(texts) == 1 and ("=" not in texts[0] or os.path.exists(texts[0])):
        return texts[0]
    design, found = state_of(model).design, dict[str, Any]()
    known = {level for levels in design.levels.values() for level in levels}
    for name, text in by_column("An option", texts):
        if name in found:
            raise InputError(f"{name} is given twice. Separate its values with commas.")
        kind: Any = next((design.kinds[own] for own in match_name(name, design.kinds)), "number")
        if text.count("..") == 1 and text not in known:
            if kind not in ("number", "date"):
                raise InputError(f"{name} is a category. List its levels, with commas.")
            found[name] = tuple(end.strip() for end in text.split(".."))
        else:
            labels = options.listed([text], known) if text.strip() else []
            found[name] = labels if kind == "boolean" else typed_labels(labels, kind)
    return found


@question
@_choices
@options.level
@_aim
def best(model_file: str, choices: Sequence[str], as_json: bool, **rest: Any) -> None:
    """Rank options, from a file or as in flour=rye,wheat heat=150..200."""
    model = lb.load(model_file)
    show_table(model.best(_table(model, choices), **given(rest)), as_json)


def _protect_results(state: Any, output: str) -> None:
    """A loop of experiments uses one name again and again."""
    from linbayes.core.common.columns import match_name

    if not os.path.isfile(os.path.expanduser(output)) or not os.path.getsize(
        os.path.expanduser(output)
    ):
        return
    schema = state.table(output).schema
    for name in (name for node in state.design.formula.responses for name in node.columns()):
        if set(match_name(name, schema.kinds)) - schema.empty:
            raise InputError(
                f'"{output}" has values of {name} filled in, which would be lost. Choose another '
                "name."
            )


@question
@_choices
@click.option("-n", "--n", type=int, default=1, help="How many rows. The default is 1.")
@click.option("-o", "--output", metavar="FILE", help="Write .csv, .csv.gz, .parquet or .xlsx.")
@_aim
def suggest(
    model_file: str, choices: Sequence[str], output: str | None, as_json: bool, **rest: Any
) -> None:
    """Write a sheet of the rows to measure next, to fill in and give to update."""
    from linbayes.model.fitted import state_of
    from linbayes.model.questions.next_steps import as_sheet

    model, output = lb.load(model_file), None if output == "-" else output
    table = _table(model, choices)
    if output is not None:
        if as_json:
            raise InputError("Give --json or --output, not both.")
        protect(output, table if isinstance(table, str) else model_file, model_file)
        _protect_results(state_of(model), output)
    sheet = as_sheet(state_of(model), model.suggest(table, **given(rest)))
    if output is None:
        show_table(sheet, as_json)
        return
    write_frames(iter([sheet]), output)
    tell(f"Wrote {output}. Fill in its empty columns, and give it to update.")


@question
@click.argument("rows", nargs=-1, required=True, metavar="FILE|COLUMN=VALUES...")
@click.option(
    "--copies", multiple=True, required=True, metavar="NUMBERS", help="Of the rows, as in 1,5,20."
)
@click.option("--term", help="A coefficient, whose error afterwards is wanted.")
@click.option(
    "--options", "choices", multiple=True, metavar="FILE|COLUMN=VALUES", help="To choose among."
)
@_aim
def plan(
    model_file: str,
    rows: Sequence[str],
    copies: Sequence[str],
    choices: Sequence[str],
    as_json: bool,
    **rest: Any,
) -> None:
    """Say what collecting copies of some rows would bring."""
    from linbayes.model.questions.options import every_combination

    model, sizes = lb.load(model_file), options.listed(copies)
    planned = _table(model, rows)
    if not isinstance(planned, str):
        if any(isinstance(values, tuple) for values in planned.values()):
            raise InputError("The rows of a plan take lists of values, and not ranges.")
        planned = every_combination(planned)
    numbers: Any = [int(size) if size.isdecimal() else size for size in sizes]
    among = _table(model, choices) if choices else None
    show_table(model.plan(planned, numbers, options=among, **given(rest)), as_json)


COMMANDS = (best, suggest, plan)
