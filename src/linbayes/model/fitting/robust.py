"""Robust errors, and those of a sampling design, from one more pass over the rows."""

from __future__ import annotations

import math
import sys
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from operator import add
from typing import Any

import numpy as np

from linbayes.common.arrays import Matrix, Vector, or_one
from linbayes.common.columns import Categories, Chunk
from linbayes.common.notices import Notice
from linbayes.common.row_design import RowDesign
from linbayes.core.fits.fit import Fit, NewRows, linear
from linbayes.core.inference.sandwich import Sampling, Sandwich, at_own_scales
from linbayes.core.inference.score_sums import ClusterRange, Units
from linbayes.core.inference.wald import wald
from linbayes.core.methods.method import Method
from linbayes.core.posterior.predictor import Predictor
from linbayes.core.summaries.blocks import add_each
from linbayes.core.summaries.moments import check_square_fits
from linbayes.errors import InputError, counted, listing, quoted
from linbayes.formula.design import Design
from linbayes.model.data.complete_rows import UsableRows
from linbayes.model.data.subsample import all_rows
from linbayes.model.subjects.adjoining import find_adjoining
from linbayes.parallel.parts import LocalParts, Parts

_FEW_CLUSTERS = 30
_OF_LIKELIHOOD = ("log_likelihood", "reml_log_likelihood", "log_evidence", "aic", "bic")
NO_LIKELIHOOD = "Sampling weights give no likelihood or evidence. Compare models by validate."


@dataclass(frozen=True)
class _UnitReader:
    """Reads, from labelled rows, the units that were sampled and the strata that hold them."""

    design: Design
    row_design: RowDesign

    @property
    def grouping(self) -> int | None:
        """The place of the coarsest grouping, whose levels are then the clusters."""
        sizes = [group.n_levels for group in self.design.layout.groups]
        return int(np.argmin(sizes)) if sizes else None

    @property
    def name(self) -> str | None:
        """What the clusters are called, if there are any."""
        if self.grouping is not None:
            return self.design.layout.groups[self.grouping].name
        return self.row_design.unit

    @property
    def rows_in_strata(self) -> bool:
        """Whether each row is a cluster. A time to an event is, as its spans together would be."""
        return not self.name and bool(
            self.row_design.survey_strata or self.design.censored == "Surv"
        )

    def __call__(self, chunk: Chunk) -> Units:
        """Encode the rows, with the cluster or the stratum of each if they have one."""
        weights = self.row_design.working_weights
        units = Units.of(self.row_design, self.design.encode(chunk, weights, labelled=True))
        if self.name:
            return replace(units, clusters=self._clusters(chunk, units))
        if self.design.has_trials:
            copies = self._copies_of_trials(chunk)
            starts = np.flatnonzero(np.diff(chunk.numbers, prepend=-1))
            units = Units(units.rows, copies, np.asarray(units.rows.weight) / copies, starts)
            if self.row_design.sampled:
                units = replace(units, sampling_weights=np.asarray(chunk.columns[str(weights)]))
        if self.rows_in_strata:
            return replace(units, strata=self.row_design.strata_of(chunk))
        return units

    def _copies_of_trials(self, chunk: Chunk) -> Vector:
        """Return how many sampled units each row of trials stands for."""
        weights = self.row_design.weights
        if weights is None or self.design.proportion or not self.row_design.copies:
            return np.ones(len(chunk))
        return np.asarray(chunk.columns[weights])

    def _clusters(self, chunk: Chunk, units: Units) -> Categories:
        if self.grouping is None:
            return self.row_design.clusters_of(chunk)
        codes = units.rows.groups[self.grouping].codes.astype(np.float64)
        return self.row_design.clusters_of(chunk, Categories.of(codes, boolean=False))

    def stratum_sizes(self, chunk: Chunk) -> Counter[str]:
        """Count the sampled units in each stratum. A row of trials that was split counts once."""
        strata, weights = self.row_design.strata_of(chunk), self.row_design.weights
        if self.design.has_trials:
            is_first = np.diff(chunk.numbers, prepend=-1) != 0
            copies = self._copies_of_trials(chunk) * is_first
        elif weights is not None and self.row_design.copies:
            copies = np.asarray(chunk.columns[weights])
        else:
            copies = np.ones(len(chunk))
        sizes = np.bincount(strata.codes, copies, len(strata.labels))
        return Counter(dict(zip(strata.labels, sizes.tolist(), strict=True)))

    def weights_by_level(self, places: list[int], chunk: Chunk) -> tuple[Matrix, ...]:
        """Return, for each of these groupings, each level's total weight and its number of rows."""
        block, groups = self.design.encode(chunk), self.design.layout.groups
        weights = np.asarray(chunk.columns[str(self.row_design.working_weights)])
        sums = []
        for at in places:
            codes, n_levels = block.groups[at].codes, groups[at].n_levels
            totals = np.bincount(codes, weights, n_levels)
            counts = np.bincount(codes, minlength=n_levels)
            sums.append(np.array([totals, counts], np.float64))
        return tuple(sums)


def _outside(reader: _UnitReader, rows: UsableRows) -> Counter[str]:
    """Count the rows of weight 0 in each cluster or, without clusters, in each stratum."""
    row_design = reader.row_design
    if not (row_design.sampled and row_design.survey_strata) or reader.grouping is not None:
        return Counter()

    def of_chunk(chunk: Chunk) -> Counter[str]:
        units = row_design.clusters_of(chunk) if reader.name else row_design.strata_of(chunk)
        sizes = np.bincount(units.codes, minlength=len(units.labels))
        # The plus drops the labels that no row of the chunk has.
        return +Counter(dict(zip(units.labels, sizes.tolist(), strict=True)))

    return rows.outside().fold(of_chunk, add) or Counter()


def _sampling(
    reader: _UnitReader, pieces: Parts[Chunk], outside: Counter[str], predictor: Predictor
) -> Sampling:
    """Describe how the rows were sampled: their units, and strata's sizes or levels' weights."""
    sampling = Sampling(pieces.map(reader))
    if reader.rows_in_strata:
        sizes = +(pieces.fold(reader.stratum_sizes, add) or Counter())
        sizes += Counter({stratum: outside[stratum] for stratum in sizes})
        _require_two_each(reader, sizes)
        return replace(sampling, stratum_sizes=sizes)
    if reader.grouping is None:
        return replace(sampling, outside=frozenset(outside))
    assert predictor.as_mixture is not None
    nested = predictor.as_mixture.structure.nested_with(reader.grouping)
    sums = pieces.fold(partial(reader.weights_by_level, nested), add_each) or ()
    means = {at: totals / or_one(counts) for at, (totals, counts) in zip(nested, sums, strict=True)}
    return replace(sampling, level_weights=means)


def _require_two_each(reader: _UnitReader, sizes: Mapping[str, float]) -> None:
    """Refuse a stratum with fewer than two sampled units, from which no variance follows."""
    too_small = [stratum for stratum, size in sizes.items() if size < 2]
    if not too_small:
        return
    strata = reader.row_design.survey_strata
    if strata is not None:
        unit = f"level of {reader.name}" if reader.name else "row"
        raise InputError(
            f"The stratum {quoted(min(too_small))} of {strata} has only one {unit}, which can't "
            "show how they vary. Join it to a stratum that is like it."
        )
    if reader.name:
        raise InputError(
            f"{reader.name} has only one level, and clustered errors need many clusters."
        )
    raise InputError("Robust errors need more than one row.")


def under_design(fit: Fit, method: Method[Any], design: Design, rows: UsableRows) -> Fit:
    """Give a fit the errors and the statistics that its rows' design calls for."""
    if method.sandwiched:
        fit = _with_sandwich(fit, method, design, rows)
    return _without_likelihood(fit, design) if rows.row_design.sampled else fit


def _with_sandwich(fit: Fit, method: Method[Any], design: Design, rows: UsableRows) -> Fit:
    """Replace the fit's covariance by Huber and White's sandwich, and mend its statistics.

    The sandwich is H⁻¹ M H⁻¹, where H is the information and the meat M is the variance of the
    scores, which are summed within clusters and centred within strata.
    """
    row_design = rows.row_design
    if fit.no_intervals:
        if method.asks_for_sandwich:
            raise InputError(f"This fit can have no robust or clustered errors. {fit.no_intervals}")
        return fit
    _require_subjects(design, rows)
    fit = at_own_scales(fit)
    predictors = linear(fit).predictors()
    check_square_fits(predictors[0].centred.size, "A sandwich covariance")
    if not all(np.isfinite(predictor.root).all() for predictor in predictors):
        raise InputError("There are too few rows for robust, clustered or survey errors.")
    if not (method.has_baseline or all(predictor.root.any() for predictor in predictors)):
        return fit  # it is exact, and its errors are zero by any rule
    reader = _UnitReader(design, row_design)
    pieces = rows.pieces(design, method.response_family)
    if design.visits:  # a subject's rows may lie in any of them
        pieces = LocalParts.of([all_rows(pieces, sys.maxsize, "A sandwich")])
    sampling = _sampling(reader, pieces, _outside(reader, rows), predictors[0])
    sandwiches = [Sandwich(fit, at, sampling) for at in range(len(predictors))]
    first = sandwiches[0]
    levels = [group.n_levels for group in design.layout.groups]
    if levels and first.n_clusters > min(levels):
        raise InputError(
            f"Some levels of {reader.name} lie in several strata of {row_design.survey_strata}, so "
            "they are not the units that were sampled. Drop the group term, or survey_strata."
        )
    if first.n_clusters:
        _require_two_each(reader, first.n_sampled)
    nested = _nested_terms(first, reader, pieces)
    meats, texts = _meats(sandwiches, reader, nested)
    from_design = row_design.sets_errors or reader.name or reader.rows_in_strata or design.visits
    dof = max(first.design_dof, 1.0) if from_design else None
    for sandwich, meat in zip(sandwiches, meats, strict=True):
        fit = sandwich.applied(fit, sandwich.covariance(meat), dof, design.layout)
    counts = {"n_clusters": first.n_clusters} if first.n_clusters else {}
    if row_design.survey_strata:
        counts["n_strata"] = len(sampling.stratum_sizes or first.clusters_by_stratum)
    by_response = []
    for predictor, old in zip(linear(fit).predictors(), fit.statistics(design.layout), strict=True):
        # A likelihood-ratio test rests on the model's own errors.
        voided = {"lr_p_value": math.nan} if "lr_p_value" in old else {}
        by_response.append(counts | voided | _overall_test(predictor, old | counts, design))
    new_rows = NewRows(share=rows.effective_share()) if design.groups else first.new_rows()
    new_rows = replace(new_rows, new_clusters=bool(row_design.cluster) and not nested)
    notices = (*fit.notices, *(Notice("data", text) for text in texts))
    return replace(linear(fit).with_statistics(by_response), notices=notices, new_rows=new_rows)


def _require_subjects(design: Design, rows: UsableRows) -> None:
    """Refuse spans that go on from each other, which a sandwich over rows would take apart."""
    response, row_design = design.formula.responses[0], rows.row_design
    spanned = design.censored == "Surv" and len(response.children) == 3
    if not spanned or row_design.cluster or row_design.subject is not None or design.groups:
        return
    if (adjoining := find_adjoining(design, rows.table)) is not None:
        raise InputError(
            "These rows look like spans of the same subjects, and robust errors must take each "
            f"subject whole. Give its column, as in subject={quoted(adjoining.label or 'id')}, or "
            "subject=False if each row is a subject of its own."
        )


def _without_likelihood(fit: Fit, design: Design) -> Fit:
    """Void the statistics that rest on a likelihood, since sampling weights give none."""
    by_response = [
        {name: math.nan for name in _OF_LIKELIHOOD if name in stats}
        for stats in fit.statistics(design.layout)
    ]
    return replace(fit.with_statistics(by_response), no_evidence=NO_LIKELIHOOD)


def _meats(
    sandwiches: list[Sandwich], reader: _UnitReader, nested: list[str]
) -> tuple[list[Matrix], list[str]]:
    """Return the variance of each response's scores, and what is to be said of them."""
    first = sandwiches[0]
    meats = [sandwich.meat for sandwich in sandwiches]
    texts = []
    fit, design, row_design = first.fit, reader.design, reader.row_design
    if count := first.sums.n_alone:
        unit = "subject" if design.visits else "row"
        texts.append(
            f"Robust errors are undefined for {counted(count, unit)} that alone fix a "
            "coefficient, so the model's own variance stands in there."
        )
    if not first.n_clusters:
        return meats, texts
    if first.n_clusters < _FEW_CLUSTERS and row_design.cluster:
        instead = f"A group term, (1 | {reader.name}), suits few clusters better."
        if design.visits and design.visits.subject_columns == [reader.name]:
            instead = 'In place of cluster, errors="robust" suits few subjects better.'
        texts.append(
            f"{reader.name} has only {first.n_clusters} clusters. With fewer than {_FEW_CLUSTERS}, "
            f"clustered errors tend to be too small. {instead}"
        )
    residual_dof = fit.statistics(design.layout)[0].get("df_residual")
    surveyed = row_design.sampled or row_design.survey_strata
    if first.predictor.family.link.linear and not (surveyed or design.layout.has_scales):
        # This is the usual correction of clustered errors in a linear model, (n - 1) / (n - k).
        residual_dof = residual_dof or fit.n - first.n_spent
        meats = [meat * (fit.n - 1) / max(residual_dof, 1) for meat in meats]
    if nested:
        meats = list(map(Sandwich.with_own_variance, sandwiches, meats))
        texts.append(
            f"{listing(nested)} is nested in the clusters of {reader.name}: some of its "
            "coefficients rest on one cluster alone, and have no clustered error. The model's own "
            "variance stands in there, so don't rely on their tests."
        )
    return meats, texts


def _nested_terms(sandwich: Sandwich, reader: _UnitReader, pieces: Parts[Chunk]) -> list[str]:
    """Name the terms with a column, or a baseline, that only one cluster has."""
    design = reader.design
    if design.groups or not (sandwich.n_clusters and sandwich.unmeasured.size):
        return []
    ranges = pieces.fold(partial(_cluster_ranges, reader), add_each) or ()
    columns, baselines, strata = (cluster_range.confined for cluster_range in ranges)
    owners = zip(design.layout.owners, baselines, strict=True)
    names = [owner.name for owner, alone in owners if alone or columns[owner.columns].any()]
    if strata.any():
        names.append(f"strata({', '.join(node.name for node in design.formula.strata)})")
    return names


def _cluster_ranges(reader: _UnitReader, chunk: Chunk) -> tuple[ClusterRange, ...]:
    """Find the range of clusters in which each column, term's baseline level and stratum occurs."""
    units, owners = reader(chunk), reader.design.layout.owners
    assert units.clusters is not None
    x = units.rows.x
    baselines = np.zeros((len(chunk), len(owners)), dtype=bool)
    for at, owner in enumerate(owners):
        columns = x[:, owner.columns.start : owner.columns.stop]
        if (columns != 0).sum() == (columns == 1).sum():  # dummies, and not a measurement
            baselines[:, at] = np.ravel((columns != 0).sum(axis=1)) == 0
    # Only a baseline in pieces has coefficients for its strata.
    n_strata = 0 if reader.design.breaks is None else len(reader.design.strata)
    strata = units.rows.stratum[:, None] == np.arange(n_strata)
    return tuple(ClusterRange.of(columns, units.clusters) for columns in (x, baselines, strata))


def _overall_test(
    predictor: Predictor, stats: dict[str, float], design: Design
) -> dict[str, float]:
    """Return the Wald F test of all the slopes, under the new errors."""
    if "f_statistic" not in stats:
        return {}
    if stats.get("n_clusters", math.inf) < stats["rank"]:  # too few to test every slope
        return {"f_statistic": math.nan, "f_p_value": math.nan}
    slopes = np.eye(design.layout.n_slopes)
    test = wald(predictor, slopes, slopes[:0])
    if not test.df or stats.get("r_squared_centred"):  # then the constant is among the slopes
        return {"f_statistic": math.nan, "f_p_value": math.nan}
    return {"f_statistic": test.chi_square / test.df, "f_p_value": test.p_value}
