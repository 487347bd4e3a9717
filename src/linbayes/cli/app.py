"""The group of all commands, and those that fit, predict, score and report."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import click

import linbayes as lb
from linbayes.cli import forecasts, next_steps, options, questions
from linbayes.cli.console import Command, located, plain_messages, print_json, tell
from linbayes.cli.export import export
from linbayes.cli.options import given
from linbayes.cli.output import load_model, plain_rows, protect, show_and_save, write_rows
from linbayes.cli.search import search
from linbayes.cli.threshold import threshold, what_it_rests_on
from linbayes.display.progress import progress_bar
from linbayes.errors import InputError


class _Commands(click.Group):
    """The group of commands, which reports errors plainly and lists them in the order written."""

    command_class = Command

    def invoke(self, ctx: click.Context) -> object:
        with plain_messages():
            return super().invoke(ctx)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(lb.__version__, prog_name="linbayes", message="%(prog)s %(version)s")
def commands() -> None:
    """From a table to a posterior, to honest predictions, to the decision that costs least.

    DATA is a file (CSV, Parquet, Excel, Feather, JSON lines, Stata, SPSS, SAS or RDS), a folder of
    Parquet files, a quoted pattern such as "2026-*.csv", or "-" for standard input.
    Start with: linbayes demo
    """


def _show_scores(scores: lb.Scores, as_json: bool) -> None:
    from linbayes.display.evaluation import describe_evaluation

    if as_json:
        print_json(scores)
    else:
        click.echo(describe_evaluation(scores))


@commands.command()
@click.argument("data")
@click.argument("formula")
@click.option("-o", "--output", metavar="MODEL.json", help="Save the model.")
@options.as_json
@options.level
@options.model
@options.reading
@options.cluster
def fit(
    data: str,
    formula: str,
    output: str | None,
    as_json: bool,
    level: float | None,
    workers: int | None,
    scheduler: str | None,
    **rest: Any,
) -> None:
    """Fit a model, such as "y ~ age + poly(dose, 2) + site"."""
    if "~" in data and "~" not in formula and " " in data:
        raise InputError("The data comes first, and then the formula: linbayes fit DATA FORMULA")
    protect(output, data)
    with located(data, workers, scheduler) as rows:
        model = lb.fit(formula, rows, **given(rest))
    show_and_save(model, level, as_json, output)


commands.add_command(search)


@commands.command()
@click.argument("model_file", metavar="MODEL")
@click.argument("data")
@options.of("predict")
def predict(model_file: str, data: str, **rest: Any) -> None:
    """Predict each row as CSV and, with a loss, choose its action."""
    write_rows(load_model(model_file).predict, data, model_file, given(rest))


@commands.command()
@click.argument("model_file", metavar="MODEL")
@click.argument("data")
@click.option(
    "-o", "--output", metavar="MODEL.json", help="Save the new model. It may be MODEL itself."
)
@options.as_json
@options.level
@options.of("update")
@options.cluster
def update(
    model_file: str,
    data: str,
    output: str | None,
    as_json: bool,
    level: float | None,
    workers: int | None,
    scheduler: str | None,
    **rest: Any,
) -> None:
    """Add new rows to a saved model."""
    model = load_model(model_file)
    protect(output, data)
    with located(data, workers, scheduler) as rows:
        model = model.update(rows, **given(rest))
    show_and_save(model, level, as_json, output)
    if output is None:
        tell("The new model was not saved. Add -o to keep it.")


@commands.command()
@click.argument("model_file", metavar="MODEL")
@click.argument("data")
@options.as_json
@options.of("evaluate")
@options.cluster
def evaluate(
    model_file: str,
    data: str,
    as_json: bool,
    workers: int | None,
    scheduler: str | None,
    **rest: Any,
) -> None:
    """Score a model on rows whose response is known."""
    model = load_model(model_file)
    with located(data, workers, scheduler) as rows:
        scores = model.evaluate(rows, **given(rest))
    if isinstance(scores.get("threshold"), lb.Threshold):
        tell(what_it_rests_on(scores["threshold"]))
    _show_scores(scores, as_json)


@commands.command()
@click.argument("model_file", metavar="MODEL")
@click.argument("data")
@options.as_json
@options.of("validate")
@options.cluster
def validate(
    model_file: str,
    data: str,
    as_json: bool,
    workers: int | None,
    scheduler: str | None,
    **rest: Any,
) -> None:
    """Score a model on DATA out of sample, by leave-one-out or in folds."""
    model = load_model(model_file)
    with located(data, workers, scheduler) as rows:
        scores = model.validate(rows, **given(rest))
    _show_scores(scores, as_json)


@commands.command()
@click.argument("model_file", metavar="MODEL")
@click.argument("data")
@options.as_json
@options.of("diagnose")
def diagnose(model_file: str, data: str, as_json: bool, **rest: Any) -> None:
    """Say where DATA shows that a model is wrong, and what to change."""
    with progress_bar():
        table = load_model(model_file).diagnose(data, flags=not as_json, **given(rest))
    rows = table.sort("passed", maintain_order=True).to_dicts()
    if as_json:
        print_json(rows)
        return
    lines = []
    for row in rows:
        if row["passed"]:
            lines.append(f"Passed: {row['finding']}")
        else:
            lines.append(f"Found: {row['finding']} Try: {row['remedy']}")
    click.echo(lb.Summary("Diagnosis", lines or ["No check applies."]))


@commands.command()
@click.argument("data")
@click.argument("formulas", nargs=-1, required=True)
@options.as_json
@options.times
@options.model
@options.reading
@options.cluster
def compare(
    data: str,
    formulas: Sequence[str],
    as_json: bool,
    workers: int | None,
    scheduler: str | None,
    **rest: Any,
) -> None:
    """Compare formulas on the same rows, by evidence and leave-one-out.

    --model takes several with commas, such as poisson,negbin: for one formula, or one for each.
    """
    from linbayes.display.summary import Table

    with located(data, workers, scheduler) as rows:
        names = [name.strip() for name in rest["model"].replace("，", ",").split(",")]
        rest["model"] = names if len(names) > 1 else names[0]
        table = lb.compare(formulas, rows, **given(rest))
    if as_json:
        print_json(table.to_dicts())
        return
    notes = [note for note in dict.fromkeys(table["note"]) if note]
    shown = {
        column.name: column.to_list()
        for column in table.drop("note")
        if column.null_count() < len(column) or column.name == "log_evidence"
    }
    title = "Higher evidence and lower errors are better"
    click.echo(lb.Summary("Comparison", notes, [Table(title, shown)]))


@commands.command()
@click.argument("model_file", metavar="MODEL")
@options.as_json
@options.of("summary")
def summary(model_file: str, as_json: bool, level: float | None) -> None:
    """Describe a saved model, or the series that forecast saved."""
    if isinstance(saved := lb.load(model_file), lb.Model):
        show_and_save(saved, level, as_json)
    elif level is not None:
        raise InputError("A summary of series has no intervals, so --level can have no effect.")
    elif as_json:
        print_json(plain_rows(saved.choices()))
    else:
        click.echo(saved.summary())


for question in (threshold, *questions.COMMANDS, *next_steps.COMMANDS, export, *forecasts.COMMANDS):
    commands.add_command(question)


@commands.command()
@click.argument("model_file", metavar="MODEL")
@click.argument("data")
@click.option("-o", "--output", required=True, metavar="REPORT.html", help="The page to write.")
@options.of("report")
def report(model_file: str, data: str, output: str, **rest: Any) -> None:
    """Write one self-contained page: effects, validation, diagnosis, the decision and plots."""
    model = load_model(model_file)
    protect(output, data, model_file, rest["loss"])
    at = options.listed(rest["at"], questions.known_levels(model))
    rest |= {"at": at or None, "given": questions.given_values(rest["given"])}
    with progress_bar():
        model.report(data, output, flags=True, **given(rest))
    tell(f"Wrote the report to {output}")


@commands.command()
@click.option(
    "--save", metavar="FOLDER", help="Write the examples' data here, to try the other commands on."
)
def demo(save: str | None) -> None:
    """Run the main job on three small examples that ship with linbayes."""
    from linbayes.cli.demo import run_demo, save_data

    if save is None:
        run_demo()
    else:
        click.echo(f"Wrote {', '.join(save_data(save))}")
