"""The command that shows where a saved classifier's decision changes."""

from __future__ import annotations

from collections.abc import Sequence

import click

import linbayes as lb
from linbayes.cli import options
from linbayes.cli.console import Command, print_json
from linbayes.cli.output import load_model
from linbayes.errors import InputError, quoted, visible

_ARRAYS = ("quadratic", "linear", "w", "x0", "roots")


def _description(surface: lb.Boundary, columns: list[str]) -> dict[str, object]:
    """Return what --json prints of a boundary, with its arrays as lists."""
    description: dict[str, object] = {
        "classes": list(surface.classes),
        "kind": surface.kind,
        "equation": surface.equation,
        "columns": columns,
        "constant": surface.constant,
    }
    for name in _ARRAYS:
        array = getattr(surface, name)
        description[name] = None if array is None else array.tolist()
    return description


@click.command(cls=Command)
@click.argument("model_file", metavar="MODEL")
@click.argument("classes", nargs=-1, metavar="[CLASS CLASS]")
@options.of("boundary")
@options.as_json
def boundary(model_file: str, classes: Sequence[str], loss: str | None, as_json: bool) -> None:
    """Show where two classes tie, or where a loss changes the action."""
    if len(classes) not in (0, 2):
        raise InputError("boundary takes two classes, or none if the model has only two.")
    model = load_model(model_file)
    first, second = classes or (None, None)
    surface = model.boundary(first, second, loss)
    columns = [term for term in dict.fromkeys(model.coefficients()["term"]) if term != "Intercept"]
    if as_json:
        print_json(_description(surface, columns))
        return
    winner, other = map(quoted, surface.classes)
    click.echo(f"The boundary between {winner} and {other}: {surface.kind}")
    click.echo(visible(surface.equation))
    where = f"{winner} wins" if loss is None else f"the action that suits {winner} costs less"
    click.echo(f"The left side is positive where {where}.")
    if surface.roots is not None and len(surface.roots):
        (column,) = columns
        roots = ", ".join(f"{root:.10g}" for root in surface.roots)
        click.echo(f"Thresholds of {visible(column)}: {roots}")
