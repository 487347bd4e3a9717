"""One self-contained page about a model and some labelled rows."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from linbayes.common.notices import kept_notices
from linbayes.core.decision.loss import Loss
from linbayes.display.evaluation import Scores, class_shares, describe_evaluation
from linbayes.display.summary import Table as DisplayTable
from linbayes.errors import InputError, listing
from linbayes.io.tables import Table
from linbayes.model.data.subsample import SampledTable
from linbayes.model.diagnostics.diagnosis import findings_of, sampled
from linbayes.model.diagnostics.findings import Finding
from linbayes.model.fitted import Fitted
from linbayes.model.predicting.request import Request
from linbayes.model.summary import summary_of
from linbayes.report import findings
from linbayes.report.asked import Asked, Wanted
from linbayes.report.asked_section import opening
from linbayes.report.decision import decision
from linbayes.report.effect_words import effect_sentences
from linbayes.report.effects import largest_effects, with_a_time
from linbayes.report.figures import pictures, pictures_of
from linbayes.report.rendering import write_page
from linbayes.report.scores import harder_scores, split_kinds, usual_scores

_GLOSSARY = {
    "Interval": (
        "A range that holds the truth as often as its percentage says, if the model is right."
    ),
    "Coefficient": (
        "The change in the model's score for one unit of a term, with the others held. Inside an "
        "interaction or a polynomial, it is not the effect of a column."
    ),
    "Standard error": "The typical size of an estimate's error.",
    "Odds ratio": "The factor by which the odds of the event change for one unit of a column.",
    "Risk ratio": "The factor by which the chance of the event changes for one unit of a column.",
    "Risk difference": "The change in the chance of the event for one unit of a column.",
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
    "Precision": "Of the rows that are predicted to be of a class, the share that are.",
    "Recall": "Of the rows that are of a class, the share that are predicted to be.",
    "Calibration": "Whether things happen as often as their stated probability.",
    "Log evidence": "How well the model foresaw the rows. It serves only to compare models.",
    "Degrees of freedom": "Of a smooth, how much it bends: 1 is a straight line.",
    "Prior": "What the model assumed before it saw the rows.",
}


def _fault(finding: Finding, formula: str, as_flags: bool) -> dict[str, str]:
    """Return a fault's words, with the whole formula where its remedy changes that."""
    assert finding.remedy is not None
    changed = finding.remedy.applied_to(formula)
    return {
        "text": finding.text,
        "remedy": finding.remedy.written(as_flags=as_flags),
        "formula": "" if changed == formula else changed,
    }


def _clear_checks(checked: Sequence[Finding]) -> list[str]:
    """Name once each check that found nothing, in any of the causes' hazards."""
    doubted = {finding.check for finding in checked if finding.verdict in ("doubt", "fault")}
    clear = dict.fromkeys(finding.check for finding in checked if finding.verdict == "clear")
    return [check for check in clear if check not in doubted]


def _sample_sentence(table: SampledTable) -> str:
    if table.n_read <= len(table.rows):
        return ""
    used, read = len(table.rows), table.n_read
    return f"Scores, checks and plots use a random {used:,} of the {read:,} rows."


def _reweighting(scores: Scores) -> list[str]:
    if "priors" not in scores:
        return []
    return [
        f"Scores, costs and their plots are for rows that are {class_shares(scores['priors'])}. "
        "Effects and checks are for the rows as they were given."
    ]


def _loss_table(loss: Loss) -> DisplayTable:
    costs = {
        f" {action}": [row[at] for row in loss.costs] for at, action in enumerate(loss.actions)
    }
    return DisplayTable("The loss table", {"true class": list(map(str, loss.classes)), **costs})


def write_report(
    model: Fitted,
    request: Request,
    data: Table,
    output: str | os.PathLike[str],
    level: float,
    title: str | None,
    by: str | None,
    after: str | None,
    *,
    as_flags: bool,
    wanted: Wanted | None = None,
) -> None:
    """Score, check and draw a model on some labelled rows, and write all that as one HTML page.

    If one effect is `wanted`, the page opens with it, and tells of no others.
    """
    if title is not None and not (isinstance(title, str) and title.strip()):
        raise InputError("title must be some text.")
    state = request.state
    table = sampled(request, data, split_kinds(state, data, by, after))
    chosen = request if wanted is None else wanted.timed(request)
    request, asked = with_a_time(chosen, table), None
    with kept_notices() as notices:
        if wanted is not None:
            asked = Asked.of(wanted, request, data, table, level, has_own_time=bool(chosen.times))
        one_effect = None if asked is None else opening(asked)
        scores, how = usual_scores(request, table)
    with kept_notices():  # each is said above, or is about the folds alone
        harder = harder_scores(request, table, by, after)
        checked = findings_of(state, table)
        effects = largest_effects(request, table, level) if asked is None else []
        if asked is None:
            columns = [effect.variable.name for effect in effects]
            drawn = list(pictures(model, request, table, level, columns))
        else:
            column, is_set = asked.variable.name, bool(asked.settings)
            drawn = list(pictures_of(model, request, table, level, column, is_set=is_set))
        decided = decision(request, table, scores, harder)
        usual = findings.how_well(request, scores, level, findings.baseline_errors(request, table))
    summary, evaluation = summary_of(state, level), describe_evaluation(scores)
    tables = list(evaluation.tables)
    if request.loss:
        tables.append(_loss_table(request.loss))
    faults = [
        _fault(finding, state.design.text, as_flags) for finding in checked if not finding.passed
    ]
    words = (
        f"{summary} {evaluation}".casefold()
        .replace("_", " ")
        .replace("std error", "standard error")
    )
    write_page(
        "page.html",
        output,
        title=title or (one_effect and one_effect.heading),
        asked=one_effect,
        kind=summary.heading.removesuffix(f": {state.design.heading}"),
        formula=state.design.heading,
        warnings=dict.fromkeys([*summary.warnings, *(notice.text for notice in notices)]),
        fitted=findings.what_was_fitted(state),
        effects=[effect_sentences(request, effect, level) for effect in effects],
        predicts=[
            " ".join([*usual, how, *_reweighting(scores)]),
            *(findings.how_well_when(request, test, level) for test in harder),
        ],
        faults=faults,
        doubts=[finding.text for finding in checked if finding.verdict == "doubt"],
        passed=[finding.text for finding in checked if finding.verdict in ("clear", "note")],
        tested=listing(_clear_checks(checked), most=20),
        decision=decided,
        pictures=drawn,
        sections=[
            ("The model in detail", summary.sentences, summary.tables),
            ("The scores in detail", evaluation.sentences, tables),
        ],
        glossary={
            word: meaning
            for word, meaning in _GLOSSARY.items()
            if (state.design.classes or word != "Precision")
            and re.search(rf"(?<!odds )(?<!risk )(?<!hazard )(?<!time )\b{word.casefold()}", words)
        },
        sample=_sample_sentence(table),
    )
