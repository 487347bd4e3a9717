"""One self-contained page about a model and some labelled rows."""

from __future__ import annotations

import math
import re
import warnings
from importlib.resources import files
from typing import Any

from jinja2 import Environment

from linbayes import __version__
from linbayes.core.decision.loss import Loss
from linbayes.core.inference.leave_one_out import fixed_parameters
from linbayes.display.evaluation import Scores, describe_evaluation
from linbayes.display.results import as_frame
from linbayes.display.summary import Table
from linbayes.errors import DataWarning, InputError, visible
from linbayes.model.checking.diagnosis import diagnose, from_training, sampled
from linbayes.model.checking.scoring import evaluate
from linbayes.model.checking.validation import validate
from linbayes.model.fitted import Fitted
from linbayes.model.predicting.request import Request
from linbayes.model.sampling import SampledTable
from linbayes.model.summary import summary_of
from linbayes.report import findings
from linbayes.report.figures import pictures
from linbayes.sources.output import replacing

_FOLDS = 10
_GLOSSARY = {
    "Interval": (
        "A range that holds the truth as often as its percentage says, if the model is right."
    ),
    "Coefficient": (
        "The change in the model's score for one unit of a column, with the others held."
    ),
    "Standard error": "The typical size of an estimate's error.",
    "Odds ratio": "The factor by which the odds of the event change for one unit of a column.",
    "Hazard ratio": "The factor by which the rate of events changes for one unit of a column.",
    "Time ratio": "The factor by which every time is stretched for one unit of a column.",
    "Censored": "Of a row whose value is known only to lie beyond a limit, or between two.",
    "Concordance": "How often two rows are put in the right order. Chance is 0.5.",
    "Ratio": "The factor by which the mean changes for one unit of a column.",
    "RMSE": "The root of the mean squared error: the size of a typical miss.",
    "Log score": "How much probability the model gave to what happened. Higher is better.",
    "Log loss": "How surprised the model was by what happened. Lower is better.",
    "Ranked probability": "A Brier score that counts near misses less. Lower is better.",
    "Brier": "The mean squared error of the stated probabilities. Lower is better.",
    "AUC": "How often an event is given a higher probability than another row. Chance is 0.5.",
    "Calibration": "Whether things happen as often as their stated probability.",
    "Log evidence": "How well the model foresaw the rows. It serves only to compare models.",
    "Degrees of freedom": "Of a smooth, how much it bends: 1 is a straight line.",
    "Prior": "What the model assumed before it saw the rows.",
}


def _scores(request: Request, table: SampledTable) -> tuple[Scores, str]:
    """Out of sample if that can be had, and a sentence that says how."""
    state, sampled_only = request.state, table.n_read > len(table.rows)
    if not from_training(request, table):
        return evaluate(request, table), "These are not the very rows that the model learned from."
    fixed = fixed_parameters(state.fit)
    try:
        filled = bool(state.imputation and state.imputation.n_filled)
        if filled or math.isinf(fixed) or (fixed > 0.01 * state.fit.n and not sampled_only):
            found = validate(request, table, min(_FOLDS, state.fit.n_rows), None, 0)
            return found, "Each row was predicted by a fit to the other nine tenths of the rows."
        # Errors of another kind leave no leverages to go by, so that fit is made again.
        found = validate(
            request, table, "loo", None, 0, refits=not sampled_only or state.method.sandwiched
        )
    except InputError:
        how = "These rows are too few to hold any out, so new rows will score worse."
        return evaluate(request, table), how
    how = "Each row was predicted as if the model had never seen it."
    if state.layout.plain_groups:
        how += " For a new group, expect larger misses."
    if state.layout.paths:
        how += " For later times, expect larger misses."
    return found, how


def _sample_sentence(table: SampledTable) -> str:
    if table.n_read <= len(table.rows):
        return ""
    used, read = len(table.rows), table.n_read
    return f"Scores, checks and plots use a random {used:,} of the {read:,} rows."


def _loss_table(loss: Loss) -> Table:
    costs = {
        f" {action}": [row[at] for row in loss.costs] for at, action in enumerate(loss.actions)
    }
    return Table("The loss table", {"true class": list(map(str, loss.classes)), **costs})


def write_report(model: Fitted, request: Request, data: Any, output: Any, level: float) -> None:
    state, table = request.state, sampled(request, data)
    request = findings.with_a_time(request, table)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", DataWarning)
        scores, how = _scores(request, table)
    with warnings.catch_warnings(action="ignore", category=DataWarning):  # each is said above
        checked = as_frame(diagnose(state, table)).to_dicts()
        effects = findings.largest_effects(request, table, level)
        drawn = list(pictures(model, request, table, level, effects))
    summary, evaluation = summary_of(state, level), describe_evaluation(scores)
    tables = [*evaluation.tables, *([_loss_table(request.loss)] if request.loss else [])]
    words = (
        f"{summary} {evaluation}".casefold()
        .replace("_", " ")
        .replace("std error", "standard error")
    )
    environment = Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["visible"] = visible
    template = environment.from_string((files("linbayes.report") / "page.html").read_text("utf-8"))
    page = template.render(
        title=summary.heading.removesuffix(f": {state.design.text}"),
        formula=state.design.text,
        warnings=[
            *summary.warnings,
            *(str(w.message) for w in caught if issubclass(w.category, DataWarning)),
        ],
        fitted=findings.what_was_fitted(state),
        effects=[findings.effect_sentence(request, row, level) for row in effects],
        predicts=[
            *findings.how_well(state, scores | {"units": request.shift is not None}, level),
            how,
        ],
        faults=[row for row in checked if not row["passed"]],
        passed=[row["finding"] for row in checked if row["passed"]],
        decision=findings.decision(request, scores),
        pictures=drawn,
        sections=[
            ("The model in detail", summary.sentences, summary.tables),
            ("The scores in detail", evaluation.sentences, tables),
        ],
        glossary={
            k: v
            for k, v in _GLOSSARY.items()
            if re.search(rf"(?<!odds )(?<!hazard )(?<!time )\b{k.casefold()}", words)
        },
        sample=_sample_sentence(table),
        version=__version__,
    )
    with replacing(output) as file:
        file.write(page.encode())
