"""The summary of a fit, in words and tables."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from linbayes.core.families.curves.tangent import CurveLayout
from linbayes.core.fits.fit import Fit
from linbayes.core.fits.tables import without_idle_ratios
from linbayes.core.methods.method import Method
from linbayes.core.methods.strategy_sentences import factor_sentences
from linbayes.core.summaries.layout import Layout
from linbayes.display.results import statistics
from linbayes.display.summary import Summary, Table
from linbayes.errors import counted

LABELS = {
    "n_events": "Events",
    "n_censored": "Censored rows",
    "n_zeros": "Zeros",
    "n_at_ends": "Rows at 0 or 1",
    "concordance": "Concordance",
    "sigma": "Noise sd (sigma)",
    "theta": "Theta (variance is mean + mean² / theta)",
    "shape": "Shape (variance is mean² / shape)",
    "precision": "Precision (variance is mean (1 - mean) / (1 + precision))",
    "dispersion": "Dispersion (variance is that times mean ** power)",
    "power": "Power",
    "prior_widening": "Largest factor on a slope's prior sd",
    "slope_sd": "Prior sd of a standardised slope, as learned",
    "ml_variance": "Maximum-likelihood variance",
    "df_residual": "Residual degrees of freedom",
    "effective_df": "Effective degrees of freedom",
    "n_nonzero": "Non-zero slopes",
    "r_squared": "R-squared",
    "adj_r_squared": "Adjusted R-squared",
    "pseudo_r_squared": "McFadden's R-squared",
    "f_statistic": "F statistic",
    "f_p_value": "F test p-value",
    "lr_statistic": "Likelihood-ratio statistic",
    "lr_df": "Likelihood-ratio degrees of freedom",
    "lr_p_value": "Likelihood-ratio p-value",
    "log_likelihood": "Log-likelihood",
    "reml_log_likelihood": "Restricted log-likelihood",
    "log_evidence": "Log evidence",
    "aic": "AIC",
    "bic": "BIC",
    "box_m": "Box's M",
    "box_m_p_value": "Box's M p-value",
    "cv_rmse": "Cross-validated RMSE",
    "cv_log_loss": "Cross-validated log loss",
    "loo_rmse": "Leave-one-out RMSE",
    "loo_log_score": "Leave-one-out log score",
    "rmse": "RMSE",
    "mae": "Mean absolute error",
    "log_score": "Log score (higher is better)",
    "coverage": "Interval coverage",
    "gini": "Gini coefficient",
    "actual_to_expected": "Actual over expected",
    "accuracy": "Accuracy",
    "log_loss": "Log loss",
    "brier": "Brier score",
    "ranked_probability_score": "Ranked probability score",
    "auc": "AUC",
    "auc_lower": "AUC, lower end",
    "auc_upper": "AUC, upper end",
    "calibration_error": "Calibration error",
    "calibration_slope": "Calibration slope (1 is right)",
    "calibration_intercept": "Calibration intercept (0 is right)",
}
_SHOWN_WITHOUT_INTERVALS = {"response", "class", "term", "estimate", "sd"}
_SHOWN_WITHOUT_INTERVALS |= {"odds_ratio", "risk_ratio", "ratio"}
_SHORT_HEADERS = {
    "odds_ratio_lower": "or_lower",
    "odds_ratio_upper": "or_upper",
    "risk_ratio_lower": "rr_lower",
    "risk_ratio_upper": "rr_upper",
    "hazard_ratio_lower": "hr_lower",
    "hazard_ratio_upper": "hr_upper",
    "time_ratio_lower": "tr_lower",
    "time_ratio_upper": "tr_upper",
}


def describe(
    method: Method[Any],
    fit: Fit,
    layout: Layout,
    level: float,
    formula: str = "",
    notes: Sequence[str] = (),
) -> Summary:
    """Return a fit's summary: how it was fitted, its tables, and its warnings.

    `level` is the probability of the intervals. `notes` follow the sentence that counts the rows.
    """
    stats = statistics(fit, layout)
    warnings = [notice.text for notice in fit.notices]
    sentences = [
        " ".join([_rows_sentence(method, fit, stats), *notes]),
        *_method_sentences(method, fit, layout),
        *factor_sentences(fit.regression.strategy if fit.regression else None),
        *_error_sentences(method, fit, layout),
    ]
    # Say why there are no intervals or no evidence, unless a warning says so.
    for reason in (fit.no_intervals, fit.no_evidence if "log_evidence" in stats else None):
        if reason and not any(reason in warning for warning in warnings):
            sentences.append(reason)
    # In a model of times σ multiplies the error of the log, and for Weibull it is no sd.
    labels = LABELS | {"sigma": "Scale of log time (sigma)"} if fit.of_times else LABELS
    tables = [
        *(Table(title, columns) for title, columns in fit.tables(layout, level).items()),
        _coefficient_table(fit, layout, level),
        fact_table("Fit", stats, layout.outcomes, labels),
    ]
    kind = method.title if fit.curve is None else method.entry.title_of_curve
    title = f"{kind}: {formula}" if formula else kind
    with_rows = [table for table in tables if any(map(len, table.columns.values()))]
    return Summary(title, sentences, with_rows, warnings)


def _method_sentences(method: Method[Any], fit: Fit, layout: Layout) -> list[str]:
    if fit.curve is not None and isinstance(layout, CurveLayout):
        from linbayes.core.methods.curves.sentences import curve_sentences

        return curve_sentences(method, fit.curve, layout)
    return method.describe(fit, layout)


def _rows_sentence(method: Method[Any], fit: Fit, stats: Mapping[str, object]) -> str:
    """Say how many rows were fitted or, if none were, where the fit came from."""
    if not fit.n_rows:
        if stats.get("method") == "prior":
            return "This is the prior alone, with no rows."
        return "Made from known parameters."
    rows = counted(fit.n_rows, "row")
    if fit.weight != fit.n_rows and not (fit.known_errors or method.row_design.sampled):
        return f"Fitted on {rows} with weights that total {fit.weight:,.6g}."
    return f"Fitted on {rows}."


def _error_sentences(method: Method[Any], fit: Fit, layout: Layout) -> list[str]:
    """Return the sentences about sampling weights, and about robust or clustered errors."""
    rows, stats = method.row_design, fit.statistics(layout)[0]
    sentences = []
    if rows.sampled:
        sentences.append(f"The weights in {rows.weights} are sampling weights, of any scale.")
    if fit.no_intervals or not method.sandwiched:
        return sentences
    within = ""
    if rows.survey_strata:
        within = f", within {stats['n_strata']:,} strata of {rows.survey_strata}"
    if "n_clusters" in stats:
        unit = rows.unit
        if layout.groups:
            unit = min(layout.groups, key=lambda group: group.n_levels).name
        clusters = f"{stats['n_clusters']:,} clusters"
        sentences.append(f"Errors are clustered by {unit}, in {clusters}{within}.")
    elif within or layout.censored == "Surv":
        sentences.append(f"Errors are the sandwich over rows{within}.")
    elif layout.visits:
        sentences.append("Errors are the sandwich over subjects, with a jackknife's correction.")
    else:
        sentences.append("Errors are robust to uneven noise (HC3).")
    return sentences


def _label_of_score(key: str) -> str | None:
    """Return the label of a score whose name holds a time or a cause."""
    score, _, rest = key.partition("_")
    if score == "brier" and rest:
        cause, _, time = rest.rpartition("_by_")
        return f"Brier score of {cause} by {time}" if cause else f"Brier score at {time}"
    return f"Concordance of {rest}" if score == "concordance" and rest else None


def fact_table(
    title: str,
    stats: Mapping[str, Any],
    responses: Sequence[str],
    labels: Mapping[str, str] = LABELS,
) -> Table:
    """Tabulate the statistics that have labels and values, with a column for each response."""
    facts = {label: stats[key] for key, label in labels.items() if stats.get(key) is not None}
    named = ((_label_of_score(key), value) for key, value in stats.items() if value is not None)
    facts |= {label: value for label, value in named if label}
    if not any(isinstance(value, dict) for value in facts.values()):
        return Table.of_facts(title, facts)
    columns = {name: [values[name] for values in facts.values()] for name in responses}
    return Table(title, {"": list(facts), **columns})


def _coefficient_table(fit: Fit, layout: Layout, level: float) -> Table:
    """Tabulate the coefficients, without the columns that would tell a reader nothing."""
    columns = without_idle_ratios(fit.coefficients(layout, level), layout)
    if fit.no_intervals or not (fit.n_rows or np.isfinite(columns["lower"]).any()):
        title = fit.estimates
        left_out = set(columns) - _SHOWN_WITHOUT_INTERVALS
    else:
        kind = "confidence" if fit.classical else "credible"
        title = f"{fit.estimates}, with {100 * level:.6g}% {kind} intervals"
        left_out = {"t_value", "z_value"}
    if np.isfinite(fit.statistics(layout)[0].get("df_residual", np.nan)):  # all rows have those
        left_out.add("df")
    order = sorted(columns, key=lambda name: name not in ("response", "class"))
    shown = [name for name in order if name not in left_out]
    return Table(title, {_SHORT_HEADERS.get(name, name): columns[name] for name in shown})
