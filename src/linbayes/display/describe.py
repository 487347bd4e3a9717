"""The summary of a fit, in words and tables."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from linbayes.core.fits.fit import Fit
from linbayes.core.methods import registry
from linbayes.core.methods.method import Method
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


def describe(
    method: Method[Any],
    fit: Fit,
    layout: Layout,
    level: float,
    formula: str = "",
    notes: Sequence[str] = (),
) -> Summary:
    stats, warned = statistics(fit, layout), [notice.text for notice in fit.notices]
    rows = f"Fitted on {counted(fit.n_rows, 'row')}"
    if fit.weight != fit.n_rows and not (fit.known_errors or method.row_design.sampled):
        rows += f" with weights that total {fit.weight:,.6g}"
    from_prior = stats.get("method") == "prior"
    unfitted = (
        "This is the prior alone, with no rows." if from_prior else "Made from known parameters."
    )
    reasons = [fit.no_intervals, fit.no_evidence if "log_evidence" in stats else None]
    sentences = [
        " ".join([f"{rows}." if fit.n_rows else unfitted, *notes]),
        *method.describe(fit, layout),
        *_errors(method, fit, layout),
        *(why for why in reasons if why and not any(why in text for text in warned)),
    ]
    # In a model of times σ multiplies the error of the log, and for Weibull it is no sd.
    labels = LABELS | {"sigma": "Scale of log time (sigma)"} if fit.of_times else LABELS
    tables = [
        *(Table(title, columns) for title, columns in fit.tables(layout, level).items()),
        _coefficients(fit, layout, level),
        fact_table("Fit", stats, layout.outcomes, labels),
    ]
    title = registry.MODELS[method.name].title + (f": {formula}" if formula else "")
    shown = [table for table in tables if any(map(len, table.columns.values()))]
    return Summary(title, sentences, shown, warned)


def _errors(method: Method[Any], fit: Fit, layout: Layout) -> list[str]:
    rows, stats, sentences = method.row_design, fit.statistics(layout)[0], []
    if rows.sampled:
        sentences.append(f"The weights in {rows.weights} are sampling weights, of any scale.")
    if fit.no_intervals or not method.sandwiched:
        return sentences
    within = (
        f", within {stats['n_strata']:,} strata of {rows.survey_strata}"
        if rows.survey_strata
        else ""
    )
    if "n_clusters" in stats:
        unit = (
            min(layout.groups, key=lambda group: group.n_levels).name
            if layout.groups
            else rows.unit
        )
        return [
            *sentences,
            f"Errors are clustered by {unit}, in {stats['n_clusters']:,} clusters{within}.",
        ]
    if within or layout.censored == "Surv":
        return [*sentences, f"Errors are the sandwich over rows{within}."]
    return [*sentences, "Errors are robust to uneven noise (HC3)."]


def fact_table(
    title: str,
    stats: Mapping[str, Any],
    responses: Sequence[str],
    labels: Mapping[str, str] = LABELS,
) -> Table:
    facts = {label: stats[key] for key, label in labels.items() if stats.get(key) is not None}
    briers = (key for key, value in stats.items() if key.startswith("brier_") and value is not None)
    facts |= {f"Brier score at {key.removeprefix('brier_')}": stats[key] for key in briers}
    if not any(isinstance(value, dict) for value in facts.values()):
        return Table.of_facts(title, facts)
    columns = {name: [values[name] for values in facts.values()] for name in responses}
    return Table(title, {"": list(facts), **columns})


def _coefficients(fit: Fit, layout: Layout, level: float) -> Table:
    columns, left_out = fit.coefficients(layout, level), {"t_value", "z_value"}
    kind = "confidence" if fit.classical else "credible"
    title = f"{fit.estimates}, with {100 * level:.6g}% {kind} intervals"
    if fit.no_intervals or not (fit.n_rows or np.isfinite(columns["lower"]).any()):
        title = fit.estimates
        left_out = set(columns) - {
            "response",
            "class",
            "term",
            "estimate",
            "odds_ratio",
            "ratio",
            "sd",
        }
    if np.isfinite(fit.statistics(layout)[0].get("df_residual", np.nan)):  # all rows have those
        left_out.add("df")
    # One column of a basis can't move while the others stay, so its ratio means nothing.
    bound = {layout.names[at] for owner in layout.owners if owner.basis for at in owner.columns}
    bound |= layout.lines
    alone = np.array([term not in bound for term in columns["term"]], dtype=bool)
    columns |= {name: np.where(alone, v, np.nan) for name, v in columns.items() if "ratio" in name}
    order = sorted(columns, key=lambda name: name not in ("response", "class"))
    initials = {"odds_ratio": "or", "hazard_ratio": "hr", "time_ratio": "tr"}
    short = {f"{k}_{end}": f"{v}_{end}" for k, v in initials.items() for end in ("lower", "upper")}
    return Table(
        title, {short.get(name, name): columns[name] for name in order if name not in left_out}
    )
