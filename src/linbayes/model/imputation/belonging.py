"""Which rows belong together when holes are filled, and which columns are traits of groups."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import betaln

from linbayes.common.arrays import Indices, Mask, Vector
from linbayes.common.columns import Categories, Chunk, Column
from linbayes.common.row_design import RowDesign
from linbayes.core.methods.level_index import LevelIndex
from linbayes.core.summaries.timeline import Timeline, as_points, gaps_between
from linbayes.formula import evaluate
from linbayes.formula.design import Design
from linbayes.formula.expressions import Node
from linbayes.formula.terms.series import series_node

_COINCIDENCE = 1e-3  # the greatest chance that a column which is no trait looks like one


@dataclass(frozen=True)
class Belonging:
    """The groupings and paths of a table's rows."""

    terms: tuple[LevelIndex, ...]  # those that a column may follow, the coarsest first
    modelled: tuple[LevelIndex, ...]  # those among them that are the model's own terms
    clusters: tuple[LevelIndex, ...]  # those that only `cluster` or `subject` names
    subjects: LevelIndex | None
    traits: dict[str, LevelIndex]  # by column: the coarsest levels within which it is constant
    times: tuple[LevelIndex, ...]  # those that several series share, which a trait may follow
    trait_labels: dict[str, tuple[str, ...]]  # by trait: the columns that name its levels

    @staticmethod
    def of(design: Design, row_design: RowDesign, rows: Chunk, names: Sequence[str]) -> Belonging:
        """Find the groupings, series and traits of rows that are in their own order.

        The design need have learned nothing.
        """
        groupings, paths, times, of_group_terms = [], [], [], []
        labels: dict[int, tuple[str, ...]] = {}  # by the identity of a grouping or path
        followed: set[tuple[Node, ...]] = set()  # a trend and its seasons are one path
        for node in design.factors:
            grouping = node if node.is_grouping else None
            if node.is_series:
                grouping = series_node(node)
            codes = np.zeros(len(rows), np.intp)
            if grouping is not None:
                codes = numbered(evaluate.categories(grouping, rows, design.extents, design.kinds))
                groupings.append(LevelIndex.of_groups(codes))
                labels[id(groupings[-1])] = tuple(grouping.columns())
            if node.is_grouping and any(node == term.grouping for term in design.formula.varying):
                of_group_terms.append(codes)
            if node.is_series and node.children not in followed:
                followed.add(node.children)
                time = evaluate.numbers(node.children[0], rows, design.extents)
                paths += _path(codes, time)
                if codes.any():
                    times += _path(np.zeros_like(codes), time)
                for path in paths:
                    labels.setdefault(id(path), tuple(node.columns()))
                for path in times:
                    labels.setdefault(id(path), tuple(node.children[0].columns()))
        present = row_design.within(rows.columns)
        labelled = {}
        for option, name in present.label_columns.items():
            # Surveys number their clusters afresh in each stratum.
            if option == "cluster" and present.survey_strata:
                labelled[option] = LevelIndex.of_groups(numbered(present.clusters_of(rows)))
                labels[id(labelled[option])] = present.survey_strata, name
            elif option != "survey_strata":
                labelled[option] = LevelIndex.of_groups(numbered(rows.columns[name]))
                labels[id(labelled[option])] = (name,)
        in_formula = _distinct(groupings)
        every = _distinct([*in_formula, *labelled.values()])
        terms = (*sorted(every, key=len), *paths)
        traits = {}
        for name in names:
            seen, column = rows.complete([name]), rows.columns[name]
            holding = [term for term in (*terms, *times) if _is_trait(column, seen, term)]
            if holding:
                traits[name] = min(holding, key=len)
        with_effects = [
            grouping
            for grouping in in_formula
            if any(np.array_equal(grouping.codes, codes) for codes in of_group_terms)
        ]
        return Belonging(
            terms=terms,
            modelled=(*with_effects, *paths),
            clusters=tuple(every[len(in_formula) :]),
            subjects=labelled.get("subject"),
            traits=traits,
            times=tuple(times),
            trait_labels={name: labels[id(levels)] for name, levels in traits.items()},
        )

    def with_traits_shared(self, rows: Chunk) -> Chunk:
        """Fill each trait from any row of the same group that has it."""
        columns = dict(rows.columns)
        for name, groups in self.traits.items():
            seen = np.flatnonzero(rows.complete([name]))
            donors = np.full(len(groups), -1)
            donors[groups.codes[seen]] = seen
            donors = donors[groups.codes]
            columns[name] = columns[name][np.where(donors < 0, np.arange(len(rows)), donors)]
        return replace(rows, columns=columns)

    def terms_above(self, units: LevelIndex) -> list[LevelIndex]:
        """Return the groupings and paths that a trait of these units may follow."""
        return [
            term
            for term in (*self.terms, *(time for time in self.times if time is units))
            if units.is_constant(term.codes) and (term.is_series or len(term) < len(units))
        ]


def numbered(column: Column) -> Indices:
    """Number the values as they first appear, whatever the source called them."""
    values = column.codes if isinstance(column, Categories) else column
    _, firsts, codes = np.unique(values, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(firsts))[codes]


def _path(series: Indices, times: Vector) -> list[LevelIndex]:
    """Index the rows by series and time. The list is empty if no series has two times."""
    points, codes = np.unique(as_points(series, times), return_inverse=True)
    if not np.isfinite(gaps_between(points)).any():
        return []
    timeline = Timeline.of(points)
    return [LevelIndex(codes, timeline.gaps, timeline.has_whole_steps)]


def _distinct(groupings: Iterable[LevelIndex]) -> list[LevelIndex]:
    """Leave out repeats, and any that holds all the rows or one row in each level."""
    kept: list[LevelIndex] = []
    for grouping in groupings:
        repeated = any(np.array_equal(grouping.codes, other.codes) for other in kept)
        if 1 < len(grouping) < len(grouping.codes) and not repeated:
            kept.append(grouping)
    return kept


def _log_choose(n: int, k: int) -> float:
    return float(-math.log(n + 1) - betaln(n - k + 1, k + 1))


def _log_chance_of_spread(n_values: int, n_reached: int, groups: LevelIndex) -> float:
    """Bound the log chance that values in rows taken at random reach at least so many groups.

    Some `n_reached` of them must then lie in different groups, which is likeliest where the groups
    are of one size (Maclaurin's inequality).
    """
    n_rows = len(groups.codes)
    apart = _log_choose(len(groups), n_reached) + n_reached * math.log(n_rows / len(groups))
    return min(_log_choose(n_values, n_reached) + apart - _log_choose(n_rows, n_reached), 0.0)


def _is_trait(column: Column, seen: Mask, groups: LevelIndex) -> bool:
    """Say whether no group has two values of a column, and that is too much to be chance.

    Many rows agree with their group, or the values are spread over more groups than holes at random
    would leave. A column that was recorded once for each group is a trait, however few they are.
    """
    values = (column.codes if isinstance(column, Categories) else column)[seen]
    with_values = groups.take(np.flatnonzero(seen))
    if not len(values) or not with_values.is_constant(values):
        return False
    firsts = np.unique(with_values.codes, return_index=True)[1]
    counts = np.unique(values[firsts], return_counts=True)[1]
    if len(counts) < 2:
        return False
    if len(values) == len(firsts) == len(groups) < len(seen):
        return True
    agreement = (counts @ (counts - 1) + 1) / (len(firsts) * (len(firsts) - 1) + 1)
    given_the_holes = (len(values) - len(firsts)) * math.log(agreement)
    given_the_holes += _log_chance_of_spread(len(values), len(firsts), groups)
    # For each group: the mean of agreement ** (values - 1), over a binomial number of values.
    empty = (1 - seen.mean()) ** groups.sizes
    agreeing = ((1 - seen.mean() * (1 - agreement)) ** groups.sizes - empty) / agreement
    with_holes_at_random = np.log(np.maximum(empty + agreeing, 1e-300)).sum()
    return min(given_the_holes, with_holes_at_random) < math.log(_COINCIDENCE)
