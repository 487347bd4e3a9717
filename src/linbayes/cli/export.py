"""The command that writes a model as SQL or Python."""

from __future__ import annotations

import sys
from typing import Any

import click

from linbayes.cli import options
from linbayes.cli.console import tell
from linbayes.cli.options import given
from linbayes.cli.output import load_model, protect
from linbayes.cli.questions import question
from linbayes.errors import InputError


@question
@click.option(
    "--to", "language", type=click.Choice(["sql", "python"]), required=True, help="What to write."
)
@click.option(
    "--dialect",
    metavar="NAME",
    help="For SQL: sqlite, duckdb, postgres, mysql, tsql, bigquery, snowflake, redshift, spark or "
    "trino. The default is sqlite.",
)
@click.option("-o", "--output", metavar="FILE", help="Write the text to this file.")
@options.of("to_sql")
def export(
    model_file: str, language: str, dialect: str | None, output: str | None, **rest: Any
) -> None:
    """Write a model as one SQL expression, or as Python that needs no package."""
    from linbayes.io.write import replacing

    if dialect is not None and language != "sql":
        raise InputError("--dialect is for --to sql.")
    model, output = load_model(model_file), None if output == "-" else output
    protect(output, model_file)
    if language == "sql":
        text = model.to_sql(dialect or "sqlite", **given(rest)) + "\n"
    else:
        text = model.to_python(**given(rest))
    if output is not None:
        with replacing(output) as file:
            file.write(text.encode())
        tell(f"Wrote {output}")
    elif sys.stdout.isatty() and not text.replace("\n", "").isprintable():
        raise InputError("A name or label has characters that a terminal can't show. Give -o FILE.")
    else:
        sys.stdout.buffer.write(text.encode())
