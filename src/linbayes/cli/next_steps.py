"""The commands that say what to do next: best, suggest and plan."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from itertools import product
from typing import Any

import click

import linbayes as lb
from linbayes.cli import options
from linbayes.cli.console import tell
from linbayes.cli.options import given
from linbayes.cli.output import load_model, protect, show_table
from linbayes.cli.questions import by_column, known_levels, question
from linbayes.errors import InputError

_MOST_PLANNED = 100_000
_choices = click.argument("choices", nargs=-1, required=True, metavar="FILE|COLUMN=VALUES...")


def _file_or_values(model: lb.Model, texts: Sequence[str]) -> str | dict[str, Sequence[object]]:
    """Read arguments as a file's name, or as each column's values.

    Those are a list for flour=rye,wheat, and a tuple of two ends for heat=150..200.
    """
    from linbayes.common.columns import match_name, typed_labels

    if len(texts) == 1 and ("=" not in texts[0] or os.path.exists(texts[0])):
        return texts[0]
    columns, known = model.columns, known_levels(model)
    values: dict[str, Sequence[object]] = {}
    for name, text in by_column("An option", texts):
        if name in values:
            raise InputError(f"{name} is given twice. Separate its values with commas.")
        kinds = [columns[match].kind for match in match_name(name, columns)]
        kind = kinds[0] if kinds else "number"
        if text.count("..") == 1 and text not in known:
            if kind not in ("number", "date"):
                raise InputError(f"{name} is a category. List its levels, with commas.")
            values[name] = tuple(end.strip() for end in text.split(".."))
        else:
            labels = options.listed([text], known) if text.strip() else []
            values[name] = labels if kind == "boolean" else typed_labels(labels, kind)
    return values


def _every_combination(lists: dict[str, Sequence[object]]) -> dict[str, Sequence[object]]:
    """Return the columns of a table that has a row for each combination of the lists' values."""
    if any(isinstance(values, tuple) for values in lists.values()):
        raise InputError("The rows of a plan take lists of values, and not ranges.")
    if math.prod(map(len, lists.values())) > _MOST_PLANNED:
        raise InputError(f"Those lists make over {_MOST_PLANNED:,} rows, which is too many.")
    rows = list(product(*lists.values()))
    return {name: [row[place] for row in rows] for place, name in enumerate(lists)}


@question
@_choices
@options.as_json
@options.of("best")
def best(model_file: str, choices: Sequence[str], as_json: bool, **rest: Any) -> None:
    """Rank options, from a file or as in flour=rye,wheat heat=150..200."""
    model = load_model(model_file)
    show_table(model.best(_file_or_values(model, choices), **given(rest)), as_json)


@question
@_choices
@options.as_json
@options.of("suggest")
def suggest(model_file: str, choices: Sequence[str], as_json: bool, **rest: Any) -> None:
    """Write a sheet of the rows to measure next, to fill in and give to update."""
    model, typed = load_model(model_file), given(rest)
    table, output = _file_or_values(model, choices), typed.pop("output", "-")
    if output == "-":
        show_table(model.suggest(table, blanks=True, **typed), as_json)
        return
    if as_json:
        raise InputError("Give --json or --output, not both.")
    protect(output, model_file)
    model.suggest(table, output=output, **typed)
    tell(f"Wrote {output}. Fill in its empty columns, and give it to update.")


@question
@click.argument("rows", nargs=-1, required=True, metavar="FILE|COLUMN=VALUES...")
@click.option(
    "--copies", multiple=True, required=True, metavar="NUMBERS", help="Of the rows, as in 1,5,20."
)
@options.as_json
@options.of("plan")
def plan(
    model_file: str,
    rows: Sequence[str],
    copies: Sequence[str],
    as_json: bool,
    **rest: Any,
) -> None:
    """Say what collecting copies of some rows would bring."""
    model, sizes = load_model(model_file), options.listed(copies)
    planned = _file_or_values(model, rows)
    if not isinstance(planned, str):
        planned = _every_combination(planned)
    # What isn't a whole number is passed on as text, for `plan` to refuse in its own words.
    numbers: list[Any] = [int(size) if size.isdecimal() else size for size in sizes]
    rest["options"] = _file_or_values(model, rest["options"]) if rest["options"] else None
    show_table(model.plan(planned, numbers, **given(rest)), as_json)


COMMANDS = (best, suggest, plan)
