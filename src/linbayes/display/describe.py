"""The summary of a fit, in words and tables."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from linbayes.core.gaussian.estimate import GaussianClasses
from linbayes.core.gaussian.fit import GaussianFit
from linbayes.core.layout import Layout
from linbayes.core.linear.bayes import BayesLinear
from linbayes.core.linear.fit import LinearFit
from linbayes.core.linear.lasso import LassoPenalty
from linbayes.core.linear.least_squares import LeastSquares
from linbayes.core.linear.ridge import RidgePenalty
from linbayes.core.logistic.bayes import BayesLogistic
from linbayes.core.logistic.fit import LogisticFit
from linbayes.core.logistic.frequentist import Logistic
from linbayes.core.methods import Fit, Method
from linbayes.core.priors import Prior
from linbayes.display.results import coefficient_columns, statistics
from linbayes.display.summary import Summary, Table
from linbayes.errors import counted, listing, quoted

_TITLES: dict[type, str] = {
    LeastSquares: "Least squares",
    RidgePenalty: "Ridge regression",
    LassoPenalty: "Lasso",
    BayesLinear: "Bayesian linear regression",
    Logistic: "Logistic regression",
    BayesLogistic: "Bayesian logistic regression",
    GaussianClasses: "Gaussian classifier",
}
LABELS = {
    "sigma": "Noise sd (sigma)",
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
    "log_evidence": "Log evidence",
    "aic": "AIC",
    "bic": "BIC",
    "box_m": "Box's M",
    "box_m_p_value": "Box's M p-value",
    "cv_rmse": "Cross-validated RMSE",
    "loo_rmse": "Leave-one-out RMSE",
    "loo_log_score": "Leave-one-out log score",
    "rmse": "RMSE",
    "mae": "Mean absolute error",
    "log_score": "Log score (higher is better)",
    "coverage": "Interval coverage",
    "accuracy": "Accuracy",
    "log_loss": "Log loss",
    "brier": "Brier score",
    "auc": "AUC",
    "calibration_error": "Calibration error",
}
_STRUCTURES = {
    "full": "Each class has its own covariance (QDA).",
    "shared": "The classes share one covariance (LDA).",
    "diagonal": "Each class has its own variances, and no correlations.",
    "spherical": "All classes and columns share one variance.",
}
_POSTERIORS = {
    "ep": "expectation propagation",
    "corrected": "the Laplace approximation with a corrected mean",
    "laplace": "the Laplace approximation",
    "mode": "its mode alone",
}


def describe(
    method: Method,
    fit: Fit,
    layout: Layout,
    level: float,
    formula: str = "",
    notes: Sequence[str] = (),
) -> Summary:
    stats = statistics(fit, layout)
    rows = f"Fitted on {counted(fit.n_rows, 'row')}"
    if stats["total_weight"] != fit.n_rows:
        rows += f" with weights that total {stats['total_weight']:,.6g}"
    sentences = [" ".join([f"{rows}." if fit.n_rows else "Made from known parameters.", *notes])]
    tables = [_coefficients(method, fit, layout, level), fact_table("Fit", stats, layout.outcomes)]
    if isinstance(fit, LinearFit):
        sentences += _regression(method, fit, layout, stats)
    elif isinstance(fit, LogisticFit):
        sentences += _logistic(method, fit, layout)
    else:
        chosen = (
            " BIC chose this." if getattr(method, "covariance", "") == "auto" and fit.groups else ""
        )
        sentences.append(_STRUCTURES[fit.covariance] + chosen)
        tables = [*_classes(fit, layout, stats), *tables]
    title = _TITLES[type(method)] + (f": {formula}" if formula else "")
    shown = [table for table in tables if any(map(len, table.columns.values()))]
    return Summary(title, sentences, shown, [notice.text for notice in fit.notices])


def fact_table(title: str, stats: Mapping[str, Any], responses: Sequence[str]) -> Table:
    facts = {label: stats[key] for key, label in LABELS.items() if stats.get(key) is not None}
    if not any(isinstance(value, dict) for value in facts.values()):
        return Table.of_facts(title, facts)
    columns = {name: [values[name] for values in facts.values()] for name in responses}
    return Table(title, {"": list(facts), **columns})


def _coefficients(method: Method, fit: Fit, layout: Layout, level: float) -> Table:
    columns = coefficient_columns(method, fit, layout, level)
    left_out = {"t_value", "z_value"}
    noun = "Class means" if isinstance(fit, GaussianFit) else "Coefficients"
    kind = (
        "credible"
        if isinstance(method, BayesLinear | BayesLogistic | RidgePenalty)
        else "confidence"
    )
    title = f"{noun}, with {100 * level:.6g}% {kind} intervals"
    if getattr(fit, "no_intervals", None) or not fit.n_rows:
        title = noun
        left_out = set(columns) - {"response", "class", "term", "estimate", "odds_ratio", "sd"}
    order = sorted(columns, key=lambda name: name not in ("response", "class"))
    short = {"odds_ratio_lower": "or_lower", "odds_ratio_upper": "or_upper"}
    return Table(
        title, {short.get(name, name): columns[name] for name in order if name not in left_out}
    )


def _stated(prior: Prior) -> str:
    return f"Prior: as stated for {listing(prior.terms)}, and the default for any other term."


def _regression(
    method: Method, fit: LinearFit, layout: Layout, stats: Mapping[str, Any]
) -> list[str]:
    sentences = []
    if isinstance(method, RidgePenalty | LassoPenalty):
        alphas = listing(
            dict.fromkeys(f"{response.stats['alpha']:.5g}" for response in fit.responses)
        )
        how = {"loo": ", chosen by exact leave-one-out", "cv": ", chosen by cross-validation"}
        mix = f", l1_ratio = {method.l1_ratio:g}" if isinstance(method, LassoPenalty) else ""
        sentences.append(f"Penalty: alpha = {alphas}{how.get(str(method.alpha), '')}{mix}.")
    elif isinstance(method, BayesLinear):
        n = fit.weight if method.weight_type == "count" else fit.n_rows
        if method.shrinks(n, layout):
            why = " It was chosen as the columns outnumber half the rows." * (
                method.prior == "weak"
            )
            sentences.append(f"Prior: shrink, which learns one scale for all the slopes.{why}")
        elif method.prior == "weak":
            sentences.append(
                "Prior: weak, sd 2.5 on the slopes of standardised columns and response."
            )
        elif isinstance(method.prior, Prior):
            sentences.append(_stated(method.prior))
        else:
            sentences.append("Prior: normal-inverse-gamma.")
        sentences += ["The noise is taken as known."] if method.sigma else []
    if getattr(method, "weight_type", "") == "precision":
        sentences.append("Weights are precisions, so sigma is that of a row of weight 1.")
    if not (layout.intercept or fit.spans_constant):
        sentences.append(
            "With no intercept, R-squared is uncentred: it compares the fit with zero."
        )
    reasons = [fit.no_intervals, fit.no_evidence if "log_evidence" in stats else None]
    warned = [notice.text for notice in fit.notices]
    return sentences + [why for why in reasons if why and not any(why in text for text in warned)]


def _logistic(method: Method, fit: LogisticFit, layout: Layout) -> list[str]:
    first, second, *_ = map(quoted, layout.outcomes)
    if len(layout.outcomes) == 2:
        sentences = [
            f"The event is {second}: coefficients are log odds of {second} against {first}."
        ]
    elif len(fit.centred) == len(layout.outcomes):
        sentences = ["Coefficients are each class's own score."]
    else:
        sentences = [f"Coefficients are log odds of each class against {first}."]
    if isinstance(method, BayesLogistic):
        default = "Prior: the default, sd 2.5 on the slopes of standardised columns."
        sentences.append(_stated(method.prior) if method.prior else default)
        sentences.append(f"The posterior is given by {_POSTERIORS[fit.method]}.")
    elif isinstance(method, Logistic):
        name = {0: "L2", 1: "L1"}.get(
            method.l1_ratio, f"elastic net, l1_ratio = {method.l1_ratio:g}"
        )  # type: ignore[call-overload]
        penalty = f"{name}, C = {method.C:g}" if method.penalised else "none (maximum likelihood)"
        ending = "Converged" if fit.converged else "Did not converge"
        sentences.append(
            f"Penalty: {penalty}. {ending} in {counted(fit.stats['n_iter'], 'iteration')}."
        )
    if fit.no_intervals and not fit.notices:
        sentences.append(fit.no_intervals)
    return sentences


def _classes(fit: GaussianFit, layout: Layout, stats: Mapping[str, Any]) -> list[Table]:
    counts = {"count": fit.class_weights} if fit.groups else {}
    columns: dict[str, Any] = {"class": layout.outcomes, **counts, "prior": fit.class_priors}
    names = [name for name in _STRUCTURES if f"bic_{name}" in stats]
    comparison = {
        "covariance": names,
        "BIC": [stats[f"bic_{name}"] for name in names],
        "": [
            "used" if name == fit.covariance else "singular" * (stats[f"bic_{name}"] is None)
            for name in names
        ],
    }
    return [
        Table("Classes", columns),
        Table("Covariances compared (lower BIC is better)", comparison),
    ]
