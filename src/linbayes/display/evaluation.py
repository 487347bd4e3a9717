"""An evaluation, in words and tables."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from linbayes.display.describe import LABELS, fact_table
from linbayes.display.summary import Summary, Table
from linbayes.errors import counted, listing, quoted

# A classifier's precision has a table of its own, and is not the beta family's.
_SCORE_LABELS = {key: label for key, label in LABELS.items() if key != "precision"}
_SCORE_LABELS["deviance"] = "Mean deviance"


class Scores(dict[str, Any]):
    """The dictionary of scores from `evaluate` or `validate`. It shows as tables in a notebook.

    Examples
    --------
    >>> Scores(n_rows=3, rmse=0.5)["rmse"]
    0.5
    """

    def _repr_html_(self) -> str:
        return describe_evaluation(self)._repr_html_()


def _unit(scores: Mapping[str, Any]) -> str:
    """Name what was scored: subjects, where one may have several rows, or else rows."""
    return "subject" if "n_subjects" in scores else "row"


def _split_sentence(scores: Mapping[str, Any]) -> str:
    """Say how a validation split the rows, after a space. An evaluation has no such sentence."""
    if "folds" not in scores:
        return ""
    folds, by = scores["folds"], scores.get("by")
    if after := scores.get("after"):
        return (
            f" They are the later half by {after}, in {counted(folds, 'fold')}, and each fold was "
            "predicted from earlier rows alone."
        )
    if folds == "loo":
        left_out = f"level of {by}" if by else _unit(scores)
        return f" Each {left_out} was predicted by a fit without it."
    apart = f", with no level of {by} in two" if by else ""
    return f" They were split into {folds} folds{apart}, and each was predicted from the others."


def class_shares(priors: Mapping[Any, float]) -> str:
    """List class frequencies in words, as in ``90% "a" and 10% "b"``."""
    return listing(f"{100 * share:.3g}% {quoted(label)}" for label, share in priors.items())


def _opening(scores: Mapping[str, Any]) -> str:
    """Return the sentences that say which rows were scored, and how."""
    sentence = f"Scored on {counted(scores.get('n_subjects', scores['n_rows']), _unit(scores))}."
    sentence += _split_sentence(scores)
    if scores.get("n_unpredicted"):
        sentence += (
            f" Left out as no other rows speak for them: {counted(scores['n_unpredicted'], 'row')}."
        )
    if scores.get("n_dropped"):
        sentence += f" Left out as incomplete: {counted(scores['n_dropped'], 'row')}."
    if scores.get("coverage") is not None:
        sentence += f" Coverage is of {100 * scores['level']:.6g}% prediction intervals."
    if priors := scores.get("priors"):
        sentence += f" The rows were reweighted to {class_shares(priors)}."
    if "threshold" in scores:
        sentence += (
            f" The event is predicted at a probability of {scores['threshold']:.6g} or more."
        )
    if "loss_threshold" in scores:
        sentence += f" The loss implies a threshold of {scores['loss_threshold']:.6g}."
    return sentence


def describe_evaluation(scores: Mapping[str, Any]) -> Summary:
    """Return the scores from `evaluate` or `validate` in words and tables."""
    responses = list(scores["rmse"]) if isinstance(scores.get("rmse"), dict) else []
    tables = [fact_table("Scores", scores, responses, _SCORE_LABELS)]
    if "confusion" in scores:
        tables.append(
            _cross_table("Confusion (columns are the predicted class)", scores["confusion"])
        )
        tables.append(_precision_and_recall(scores))
    if "loss_at_mean" in scores:
        costs = {
            "Least-risk amount": scores["loss"],
            "Choosing the predicted mean": scores["loss_at_mean"],
            "What the model expected": scores["risk"],
        }
        tables.append(Table.of_facts("Realised loss for each row, on average", costs))
    elif "loss" in scores:
        losses = {
            "Least-risk action": scores["loss"],
            "Acting on the most probable class": scores["loss_most_probable"],
            f"Always {quoted(scores['best_constant_action'])}": scores["loss_best_constant"],
        }
        tables.append(Table.of_facts("Realised loss for each row, on average", losses))
        tables.append(_cross_table("Actions taken", scores["actions"]))
    for name, title in ("calibration", "Calibration"), ("lift", "By predicted rate, lowest first"):
        if bins := scores.get(name):
            tables.append(Table(title, {key: [row[key] for row in bins] for key in bins[0]}))
    return Summary("Validation" if "folds" in scores else "Evaluation", [_opening(scores)], tables)


def _precision_and_recall(scores: Mapping[str, Any]) -> Table:
    """Tabulate the precision and recall of each class or, with two classes, of the event."""
    rows = scores.get("by_class") or [{"class": list(scores["confusion"])[1], **scores}]
    columns: dict[str, list[object]] = {"class": [str(row["class"]) for row in rows]}
    for name in ("precision", "recall"):
        columns |= {
            key: [row[key] for row in rows] for key in (name, f"{name}_lower", f"{name}_upper")
        }
    title = (
        f"Precision and recall of the predicted class, with {100 * scores['level']:.6g}% intervals"
    )
    return Table(title, columns)


def _cross_table(title: str, counts: Mapping[Any, Mapping[Any, float]]) -> Table:
    """Tabulate counts that are given by true class, and then by predicted class or action."""
    headers = next(iter(counts.values()))
    columns = {f" {header}": [row[header] for row in counts.values()] for header in headers}
    return Table(title, {"true class": list(map(str, counts)), **columns})
