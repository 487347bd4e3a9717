"""A fitted model in words, tables and statistics."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from linbayes.core.inference.studies import pooled_and_new
from linbayes.display.describe import describe
from linbayes.display.results import plain, statistics
from linbayes.display.summary import Summary, Table
from linbayes.errors import counted, listing
from linbayes.model.state import State


def statistics_of(state: State) -> dict[str, Any]:
    found = statistics(state.fit, state.layout)
    if "event" in found:
        found["event"] = state.classes[1]
    if state.check is not None:
        found["check"] = {name: plain(value) for name, value in asdict(state.check).items()}
    return {"n_rows": found["n_rows"], "n_dropped": state.n_dropped, **found}


def summary_of(state: State, level: float) -> Summary:
    found = describe(state.method, state.fit, state.layout, level, state.design.text, _notes(state))
    sentences = list(found.sentences)
    if state.check:
        sentences.append(str(state.check))
    warnings = [*(notice.text for notice in state.notices), *found.warnings]
    return Summary(found.heading, sentences, [*found.tables, *_studies(state, level)], warnings)


def _studies(state: State, level: float) -> list[Table]:
    fit: Any = state.fit
    if not (fit.known_errors and state.layout.plain_groups and state.average):
        return []
    where = " at their average columns" if state.layout.n_slopes else ""
    title = f"The studies{where}, with {100 * level:.6g}% intervals"
    return [Table(title, pooled_and_new(fit, state.layout, state.average, level))]


def _notes(state: State) -> list[str]:
    design, notes = state.design, []
    if state.n_dropped:
        causes = listing(f"{name} in {count:,}" for name, count in state.missing.items())
        why = f" (no value for {causes})" if causes else ""
        notes.append(f"Left out as incomplete: {counted(state.n_dropped, 'row')}{why}.")
    if dates := [name for name, kind in design.kinds.items() if kind == "date"]:
        notes.append(f"Dates ({listing(dates)}) count in days since 1970-01-01.")
    if design.logged:
        notes.append(
            "Coefficients, predictions and scores are on the log scale. "
            f'For {design.logged[0]} itself, predict with units="original".'
        )
    return notes
