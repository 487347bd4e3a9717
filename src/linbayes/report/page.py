"""One self-contained page about a model and some labelled rows."""

from __future__ import annotations

import warnings
from importlib.resources import files
from typing import Any

from jinja2 import Environment

from linbayes import __version__
from linbayes.display.evaluation import describe_evaluation
from linbayes.display.summary import Table
from linbayes.errors import DataWarning, visible
from linbayes.model.model import Model, state_of
from linbayes.model.prediction import Request
from linbayes.report.figures import pictures
from linbayes.report.findings import findings
from linbayes.sources.opening import open_table
from linbayes.sources.output import replacing
from linbayes.sources.reading import Reading


def write_report(
    model: Model, data: Any, output: str, *, loss: Any = None, level: float = 0.95, **reading: Any
) -> None:
    options = Reading.of(reading)
    loss, table = (
        Request.checked(state_of(model), level, loss, None, None, options).loss,
        open_table(data, options),
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", DataWarning)
        scores = model.evaluate(table, loss, level=0.95 if model.classes else level)
    summary = model.summary(level)
    evaluation = describe_evaluation(scores, state_of(model).design.layout.outcomes)
    tables = list(evaluation.tables)
    if loss is not None:
        costs = {
            f" {action}": [row[at] for row in loss.costs] for at, action in enumerate(loss.actions)
        }
        tables.append(
            Table("The loss table", {"true class": list(map(str, loss.classes)), **costs})
        )
    environment = Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["visible"] = visible
    template = environment.from_string((files("linbayes.report") / "page.html").read_text("utf-8"))
    page = template.render(
        title=summary.heading.removesuffix(f": {model.formula}"),
        formula=model.formula,
        warnings=[
            *summary.warnings,
            *(str(w.message) for w in caught if issubclass(w.category, DataWarning)),
        ],
        findings=findings(model, scores, level),
        pictures=list(pictures(model, table, loss, level)),
        sections=[
            ("The model", summary.sentences, summary.tables),
            ("On these rows", evaluation.sentences, tables),
        ],
        version=__version__,
    )
    with replacing(output) as file:
        file.write(page.encode())
