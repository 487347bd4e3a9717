"""A fitted model in words, tables and statistics."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from linbayes.core.fits.causes import about, said_once
from linbayes.core.fits.fit import linear
from linbayes.core.inference.studies import pooled_and_new
from linbayes.display.describe import describe
from linbayes.display.results import plain, statistics
from linbayes.display.summary import Summary, Table
from linbayes.errors import counted, listing, quoted
from linbayes.model.imputation.missing_values import fillable_names
from linbayes.model.responses.over_time import log_ratios, usual_times
from linbayes.model.responses.registry import response_of
from linbayes.model.state import State


def statistics_of(state: State) -> dict[str, Any]:
    """Return the fit's statistics, with those of any posterior check and of any imputation."""
    stats = statistics(state.fit, state.layout)
    if state.causes:
        stats["causes"] = {cause.cause: statistics_of(cause) for cause in state.causes}
    if "event" in stats:
        stats["event"] = state.classes[1]
    if state.check is not None:
        stats["check"] = {name: plain(value) for name, value in asdict(state.check).items()}
    if state.findings is not None:
        stats |= {"term_sd": dict(state.findings.sds), "left_out": dict(state.findings.left_out)}
    if (imputation := state.imputation) is not None:
        stats["n_imputed"] = dict(Counter(imputation.n_shared) + Counter(imputation.n_filled))
        if imputation.n_imputations:
            stats["n_imputations"] = imputation.n_imputations
            stats["missing_information"] = {
                term: plain(share) for term, share in imputation.missing_information.items()
            }
    return {"n_rows": stats["n_rows"], "n_dropped": state.n_dropped, **stats}


def summary_of(state: State, level: float) -> Summary:
    """Return the description of the fit, with what is known of the rows that it came from."""
    if state.causes:
        return _of_causes(state, level)
    notes = _notes(state)
    if state.cause is not None:
        notes.append(
            f"This is the hazard of {quoted(state.cause)} alone, so its chances are those of a "
            "world without the other causes."
        )
    return _of_one_fit(state, level, notes)


def _of_causes(state: State, level: float) -> Summary:
    """Return the description of competing risks: what they share, and each cause's tables."""
    names = state.cause_names
    note = (
        f"The causes {listing(map(quoted, names), most=len(names))} compete, and each has a hazard "
        "of its own. A ratio is of one cause's rate, among rows with no event yet. The chance of a "
        "cause depends on all the hazards: for that, use predict, means or effects."
    )
    if state.layout.groups:
        note += " A group's effects on different causes are taken to be independent."
    each = [_of_one_fit(cause, level, [*_notes(cause), note]) for cause in state.causes]
    tables = [
        replace(table, title=about(name, table.title))
        for name, summary in zip(names, each, strict=True)
        for table in summary.tables
    ]
    sentences = said_once(names, [summary.sentences for summary in each])
    warnings = said_once(names, [summary.warnings for summary in each])
    return Summary(each[0].heading, sentences, tables, warnings)


def _of_one_fit(state: State, level: float, notes: list[str]) -> Summary:
    of_fit = describe(state.method, state.fit, state.layout, level, state.design.heading, notes)
    sentences = list(of_fit.sentences)
    if state.check:
        sentences.append(str(state.check))
    warnings = [*(notice.text for notice in state.notices), *of_fit.warnings]
    tables = of_fit.tables
    if state.findings is not None:
        sentences.append(
            f"A search of {counted(len(state.findings.candidates), 'column')} found this formula. "
            "A term's sd is that of its part of the linear predictor, over the rows."
        )
        tables = [*_of_search(state), *(t for t in tables if "degrees of freedom" not in t.columns)]
    return Summary(
        of_fit.heading,
        sentences,
        [*tables, *_over_time(state, level), *_studies(state, level), *_imputed(state)],
        warnings,
    )


def _of_search(state: State) -> list[Table]:
    """Tabulate the terms that a search found by how much they matter, and what it left out."""
    assert state.findings is not None
    sds, left_out = state.findings.sds, state.findings.left_out
    edf = state.fit.statistics(state.layout)[0].get("edf", {})
    dofs = [edf.get(name, math.nan) for name in sds]
    reasons = sorted(set(left_out.values()))
    names = [[name for name in left_out if left_out[name] == reason] for reason in reasons]
    tables = [
        Table(
            "Terms, by how much they matter",
            {"term": list(sds), "sd": list(sds.values()), "degrees of freedom": dofs},
        ),
        Table("Left out", {"why": reasons, "columns": [listing(n, most=8) for n in names]}),
    ]
    return [table for table, rows in zip(tables, (sds, left_out), strict=True) if rows]


def _over_time(state: State, level: float) -> list[Table]:
    """Tabulate the hazard ratios that vary with time, early, midway and late among the events."""
    if (varying := state.layout.varying) is None:
        return []
    layout, tables = state.layout, []
    are_curved = np.isin(np.array(layout.names)[varying.sources], list(layout.in_bases))
    for of_change in np.unique(are_curved).tolist():
        columns = varying.sources[are_curved == of_change]
        table = log_ratios(state, columns, usual_times(state), level, of_change=of_change)
        title, heading = "Hazard ratios over time", "hazard ratio"
        if of_change:
            title, heading = "Factors on a curved effect's hazard ratio for one unit", "factor"
        shown = {"term": table["term"], "time": table["time"], heading: table["hazard_ratio"]}
        shown |= {end: table[f"hazard_ratio_{end}"] for end in ("lower", "upper")}
        tables.append(Table(f"{title}, with {100 * level:.6g}% intervals", shown))
    return tables


def _imputed(state: State) -> list[Table]:
    """Tabulate the values that were imputed, and the fraction of missing information."""
    if state.imputation is None or not (counts := state.imputation.n_filled):
        return []
    shares = [count / state.fit.n_rows for count in counts.values()]
    tables = [
        Table("Filled in", {"column": list(counts), "rows": list(counts.values()), "share": shares})
    ]
    if lost := state.imputation.missing_information:
        title = "The share of each coefficient's variance that is due to the missing values"
        tables.append(
            Table(title, {"term": list(lost), "missing information": list(lost.values())})
        )
    return tables


def holes_sentence(state: State) -> list[str]:
    """Say what was imputed or, where over a tenth of the rows were dropped, that it could be."""
    if (imputation := state.imputation) is None:
        fillable = fillable_names(state.design, state.row_design.columns)
        lost = min(sum(state.missing.get(name, 0) for name in fillable), state.n_dropped)
        many = lost and 10 * state.n_dropped > state.fit.n_rows + state.n_dropped
        remedy = "To keep those that lack only a predictor, give impute=True (--impute)."
        return (
            [remedy] if many and not (state.fit.no_intervals or state.causes or state.cause) else []
        )
    shared, drawn = Counter(imputation.n_shared), Counter(imputation.n_filled)
    sentences = []
    if not (imputation.n_imputations or state.fit.densities):
        shared, drawn = shared + drawn, Counter()
    if shared:
        sentences.append(f"Filled in from other rows of the same group: {_by_column(shared)}.")
    if drawn:
        how = f"{imputation.n_imputations} imputations" if imputation.n_imputations else "EM"
        sentences.append(
            f"Filled in by {how}: {_by_column(drawn)}. Rows are taken to be missing at random: "
            "given the response and the other columns, a hole says nothing of its value."
        )
    return sentences or ["Nothing was missing, and a new row may lack a predictor."]


def _by_column(counts: Counter[str]) -> str:
    return listing(f"{name} in {counted(n, 'row')}" for name, n in counts.items())


def _studies(state: State, level: float) -> list[Table]:
    """Tabulate a meta-analysis: the pooled estimate, and the prediction for a new study."""
    if not (state.fit.known_errors and state.layout.plain_groups and state.average):
        return []
    where = " at their average columns" if state.layout.n_slopes else ""
    title = f"The studies{where}, with {100 * level:.6g}% intervals"
    return [Table(title, pooled_and_new(linear(state.fit), state.layout, state.average, level))]


def _notes(state: State) -> list[str]:
    """Return the sentences about which rows were used, and the scale of the answers."""
    design, stats = state.design, state.fit.statistics(state.layout)[0]
    notes = []
    if "n_spans" in stats:
        spans, subjects = counted(stats["n_spans"], "span"), counted(stats["n_subjects"], "subject")
        were_joined = stats["n_spans"] > state.fit.n_rows
        joining = ", joined where they adjoin and are alike" if were_joined else ""
        notes.append(f"They are {spans} of {subjects}{joining}.")
    if state.n_dropped:
        causes = listing(f"{name} in {count:,}" for name, count in state.missing.items())
        why = f" (no value for {causes})" if causes else ""
        notes.append(f"Left out as incomplete: {counted(state.n_dropped, 'row')}{why}.")
    if "n_visits" in stats:
        subjects = counted(stats["n_subjects"], "subject")
        notes.append(f"There are {subjects}, at up to {stats['n_visits']} visits.")
    notes += holes_sentence(state)
    if dates := response_of(state).dated_columns:
        notes.append(f"Dates ({listing(dates)}) count in days since 1970-01-01.")
    if design.censored and state.method.response_family.of_times:
        notes.append(
            "In predict, lower and upper bound a new row's own time, and median_lower and "
            "median_upper are the interval of the median."
        )
    if design.logged:
        notes.append(
            "Coefficients, predictions and scores are on the log scale. "
            f'For {design.logged[0]} itself, predict with units="original".'
        )
    if (retransformation := state.retransformation) is not None:
        if retransformation.denied_share:
            notes.append("Some rows deny the means that follow from its logs. Its quantiles stand.")
        elif retransformation.smeared_noise is not None:
            notes.append("The noise is not Gaussian, so means in those units use Duan's smearing.")
    return notes
