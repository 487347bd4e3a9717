"""The main findings, in plain words."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from linbayes.errors import counted, listing, quoted
from linbayes.model.model import Model, state_of


def findings(model: Model, scores: Mapping[str, Any], level: float) -> list[str]:
    rows, percent = counted(scores["n_rows"], "row"), f"{100 * level:g}%"
    outcomes = state_of(model).design.layout.outcomes
    sentences = _clear_terms(model, level)
    for name, share in model.stats.get("variance_share", {}).items():
        sentences.append(
            f"Differences between the levels of {name} make up about {share:.0%} of the variation "
            "that the other terms leave."
        )
    if model.classes:
        commonest = max(sum(row.values()) for row in scores["confusion"].values())
        total = sum(sum(row.values()) for row in scores["confusion"].values())
        sentences.append(
            f"On these {rows}, the most probable class is right {scores['accuracy']:.1%} of the "
            f"time. Always guessing the commonest class would be right {commonest / total:.1%} of "
            "the time."
        )
    for name in () if model.classes else outcomes:
        rmse, coverage = (
            scores[key] if len(outcomes) == 1 else scores[key][name] for key in ("rmse", "coverage")
        )
        covered = (
            ""
            if coverage is None
            else f", and {coverage:.1%} of the values lie in their {percent} interval"
        )
        sentences.append(
            f"On these {rows}, predictions of {name} typically miss by {rmse:.3g}{covered}."
        )
    if "loss" in scores:
        sentences.append(
            f"Taking the action of least risk costs {scores['loss']:.3g} a row. Acting on the most "
            f"probable class costs {scores['loss_most_probable']:.3g}, and always choosing "
            f"{quoted(scores['best_constant_action'])} costs {scores['loss_best_constant']:.3g}."
        )
    if scores["n_rows"] == model.stats["n_rows"]:
        sentences.append(
            "If these are the rows that the model was fitted on, new rows will score somewhat "
            "worse."
        )
    return sentences


def _clear_terms(model: Model, level: float) -> list[str]:
    state = state_of(model)
    table = state.fit.coefficients(state.layout, level)
    # One basis function can't move while the others stay fixed, so its sign says nothing.
    alone = [at for owner in state.layout.owners if not owner.basis for at in owner.columns]
    alone = [at for at in alone if state.layout.names[at] not in state.layout.lines]
    slopes = np.array(alone, np.intp) + state.layout.intercept
    if (
        "class" in table
        or "response" in table
        or not any(math.isfinite(table["lower"][at]) for at in slopes)
    ):
        return []
    outcomes = state.design.layout.outcomes
    subject = f"the chance of {quoted(outcomes[1])}" if model.classes else outcomes[0]
    terms, sentences = np.array(table["term"])[slopes], []
    for verb, clear in (("rises", table["lower"] > 0), ("falls", table["upper"] < 0)):
        if clear[slopes].any():
            sentences.append(
                f"With the other terms fixed, {subject} {verb} with "
                f"{listing(terms[clear[slopes]], most=6)}."
            )
    return sentences or [
        f"The {100 * level:g}% intervals leave the sign of {listing(terms, most=6)} open."
    ]
