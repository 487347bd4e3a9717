"""The tables that a regression fit reports: its estimates, its statistics and its groups."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from linbayes.common.labels import sorted_labels
from linbayes.core.families.gaussian import Gaussian
from linbayes.core.fits.fit import Columns
from linbayes.core.integration.mixture import Mixture
from linbayes.core.posterior.posterior import estimate_table
from linbayes.core.posterior.scale_errors import for_new_rows
from linbayes.core.summaries.blocks import Block, LevelRows, blank_row
from linbayes.core.summaries.layout import Layout
from linbayes.errors import InputError

if TYPE_CHECKING:
    from linbayes.core.fits.regression import RegressionFit, ResponseFit

PART_TITLES = {
    "noise": "Log of the spread",
    "zeros": "Log odds of an extra zero",
    "hurdle": "Log odds of a zero",
}
_GAUSSIAN_TITLES = PART_TITLES | {"noise": "Log of the noise sd"}


def _errors(fit: RegressionFit, layout: Layout, response: ResponseFit) -> Mixture:
    """Return the posterior of each raw coefficient about its estimate."""
    if response.posterior is None:
        return Mixture.single(np.full(len(response.coefficients), np.nan))
    errors = response.posterior.of_coefficients(layout, fit.centre)
    if not fit.classical and response.posterior.dispersions.any():
        of_constant_column = ~(errors.squares.any(axis=1) | errors.offsets.any(axis=1))
        errors.squares[of_constant_column] = np.nan
    return fit.outcome.coefficient_errors(fit, errors)


def estimates(
    fit: RegressionFit, layout: Layout, response: ResponseFit, level: float, ratio: str
) -> Columns:
    """Tabulate every raw coefficient of a response. `ratio` names their exponentials, if any."""
    errors = _errors(fit, layout, response)
    test = ""
    if fit.outcome.has_tests(fit):
        plugs_in_dispersion = (
            fit.family.dispersion_parameter is not None and fit.dispersion_root is None
        )
        test = "t" if plugs_in_dispersion or np.isfinite(errors.dof).any() else "z"
    table = estimate_table(response.coefficients, errors, level, test=test, ratio=ratio)
    if ratio:
        for name in (ratio, f"{ratio}_lower", f"{ratio}_upper"):
            table[name][layout.cuts] = np.nan
    return table


def without_idle_ratios(table: Columns, layout: Layout) -> Columns:
    """Empty the ratios of the columns that can't move alone, as those mean nothing."""
    in_bases = layout.in_bases
    is_idle = np.array([term in in_bases for term in table["term"]], dtype=bool)
    ratios = (name for name in table if "ratio" in name)
    return table | {name: np.where(is_idle, np.nan, table[name]) for name in ratios}


def predictor_table(
    fit: RegressionFit, layout: Layout, level: float, number: int, ratio: str
) -> Columns:
    """Tabulate the coefficients of one predictor, counted from 0."""
    whole = fit.stacking.whole(layout)
    formula = whole.further[number - 1][0] if number else layout.plain
    place = fit.stacking.places[number]
    reported = np.arange(place.start, place.stop)[formula.reported]
    table = estimates(fit, whole, fit.responses[0], level, ratio)
    return {"term": list(formula.terms)} | {name: table[name][reported] for name in table}


def fit_statistics(fit: RegressionFit, layout: Layout) -> dict[str, Any]:
    """Return the statistics that all a fit's responses share."""
    stats: dict[str, Any] = {}
    if not layout.intercept and "r_squared" in fit.responses[0].stats:
        stats["r_squared_centred"] = fit.spans_constant
    if fit.variance_test is not None and fit.is_widened:
        stats["variance_ratio"] = fit.variance_test.ratio
    if fit.method:
        stats["converged"] = all(notice.kind != "convergence" for notice in fit.notices)
        stats["method"] = fit.method
    if fit.scales is None:
        return stats
    if layout.plain_groups:
        stats["n_groups"] = {group.name: group.n_levels for group in layout.plain_groups}
    if layout.paths:
        stats["time_step"] = {series.name: series.times.step for series in layout.paths}
    if layout.groups:
        shares = fit.scales.shares.items()  # NaN for a grouping that the mean lacks
        stats["variance_share"] = {name: None if np.isnan(v) else v for name, v in shares}
    if fit.scales.edf:
        stats["edf"] = dict(fit.scales.edf)
    return stats


def summary_tables(fit: RegressionFit, layout: Layout, level: float) -> dict[str, Columns]:
    """Return, by title, the tables of groups, series, smooths and further formulas."""
    if fit.scales is None:
        return {}
    (stats,) = fit.statistics(layout)
    shares = fit.scales.shares
    tables: dict[str, Columns] = {}
    if layout.plain_groups:
        tables["Groups"] = {
            "group": list(stats["n_groups"]),
            "levels": list(stats["n_groups"].values()),
            "share of variance": [shares[name] for name in stats["n_groups"]],
        }
    if layout.paths:
        tables["Series"] = {
            "term": [path.name for path in layout.paths],
            "series": [len(path.levels) for path in layout.paths],
            "times": [path.n_levels for path in layout.paths],
            "step": list(stats["time_step"].values()),
            "share of variance": [shares[path.name] for path in layout.paths],
        }
    if layout.groups:
        kinds = {"between groups": layout.plain_groups, "in time": layout.paths}
        where = " and ".join(kind for kind, present in kinds.items() if present)
        title = f"Spread {where}, with {100 * level:.6g}% intervals"
        tables[title] = _labelled_scales(fit, layout, level)
    if visits := fit.outcome.visit_noise:
        tables |= visits.tables(layout, level)
    if edf := stats.get("edf"):
        shrunk = dict.fromkeys(smooth.kind for smooth in fit.laid_out(layout).smooths)
        title = " and ".join(shrunk).capitalize() or "Smooths"
        tables[title] = {
            "smooth" if title == "Smooths" else "term": list(edf),
            "degrees of freedom": list(edf.values()),
        }
    titles = _GAUSSIAN_TITLES if isinstance(fit.family, Gaussian) else PART_TITLES
    parts = fit.parts(layout, level)
    return tables | {titles[name]: parts[name] for name in layout.formulas if name in parts}


def _labelled_scales(fit: RegressionFit, layout: Layout, level: float) -> Columns:
    """Return the groupings' hyperparameters, with terms such as sd(x) and cor(x, z)."""
    from linbayes.core.posterior.hyperparameters import reported_hyperparameters

    assert fit.scales is not None
    table: Columns = fit.scales.table(layout, level)
    del table["with"]
    return table | {"term": [named.label for named in reported_hyperparameters(layout)]}


def group_effects(fit: RegressionFit, layout: Layout, level: float) -> Columns:
    """Tabulate each effect of each level of the groupings that are not series."""
    if layout.visits and not layout.plain_groups:
        raise InputError(
            f"{layout.visits.name} gives no subject an effect of its own. For its sds and "
            f"correlations, use scales. For such effects, fit (1 | {layout.visits.subject})."
        )
    if not layout.plain_groups:
        raise InputError("This model has a series, and no groups. For its path, use explain.")
    tables = []
    for number, group in enumerate(layout.groups):
        if group.timeline:
            continue
        code_of = {name: code for code, name in enumerate(group.levels)}
        names = sorted_labels(group.levels)
        codes = np.repeat([code_of[name] for name in names], len(group.terms))
        # Each of these rows holds nothing but one effect of one level.
        blank = blank_row(layout).take(np.zeros(len(codes), np.intp))
        groups = list(blank.groups)
        groups[number] = LevelRows(codes, np.tile(group.to_raw, (len(names), 1)))
        rows = replace(blank, groups=tuple(groups))
        pieces = [_effects(fit, piece, level) for piece in rows.pieces(width=fit.width)]
        labels = {
            "group": [group.name] * len(codes),
            "level": [name for name in names for _ in group.terms],
            "term": list(group.terms) * len(names),
        }
        tables.append(labels | {key: np.concatenate([p[key] for p in pieces]) for key in pieces[0]})
    return {key: [value for table in tables for value in table[key]] for key in tables[0]}


def _effects(fit: RegressionFit, rows: Block, level: float) -> Columns:
    """Tabulate what the groupings add to these rows, with its errors."""
    posterior = for_new_rows(fit.posterior)
    errors = posterior.of_rows(rows, 0 * fit.centre, intercept=0.0)
    table = estimate_table(np.asarray(fit.posterior.group_eta(rows)), errors, level)
    if not fit.classical:
        return table
    if posterior is not fit.posterior:  # an average over the scales is no t distribution
        return table | {"df": np.full(len(rows), np.nan)}
    return table | {
        "std_error": np.sqrt(errors.squares[:, 0]),
        "df": np.broadcast_to(errors.dof, len(rows)),
    }
