"""Saying by name which groupings a design can't tell from each other, or from the rest of it."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import permutations

import numpy as np

from linbayes.common.columns import Chunk
from linbayes.common.notices import Notice
from linbayes.errors import InputError, counted
from linbayes.formula import evaluate
from linbayes.formula.design import Design
from linbayes.formula.terms.group import GroupTerm
from linbayes.formula.terms.interaction import name_of
from linbayes.formula.terms.term import Term
from linbayes.parallel.parts import Parts


def without_aliased_groupings(design: Design, rows: Parts[Chunk]) -> tuple[Design, list[Notice]]:
    """Drop each grouping that is another under a second name, and warn of all that are aliased."""
    _require_groups_of_subjects(design, rows)
    notices: list[Notice] = []
    redundant: list[str] = []
    for first, second in permutations(_plain(design), 2):
        kept, other = first.grouping, second.grouping
        shared = set(kept.terms) & set(other.terms)
        if not shared or len(kept.levels) != len(other.levels):
            continue
        if {kept.name, other.name} & set(redundant) or set(kept.terms) < set(other.terms):
            continue
        if not _determines(design, rows, [first.levels], second):
            continue
        same = f"{kept.name} and {other.name} are one grouping: they divide the rows alike."
        if shared == set(other.terms):
            redundant.append(other.name)
            notices.append(Notice("data", f"{same} It is fitted once, as {kept.name}."))
        elif kept.name < other.name:
            text = f"{same} How they share its spread means nothing. Put their terms under one."
            notices.append(Notice("data", text))
    design = _without(design, redundant)
    for group in _plain(design):
        notices += _also_fixed(design, rows, group)
    return design, notices


def _require_groups_of_subjects(design: Design, rows: Parts[Chunk]) -> None:
    """Refuse a grouping beside us() whose every level is one subject's."""
    if (visits := design.visits) is None:
        return
    for group in _plain(design):
        seen = rows.fold(
            partial(_combinations, design, [group.levels, visits.subjects]), operator.or_
        )
        if seen and len({level for level, _ in seen}) == len(seen):
            raise InputError(
                f"{visits.layout.name} already holds all that a subject's rows share, so a group "
                f"term for {group.name} can't be told from it. Drop that group term."
            )


def _plain(design: Design) -> list[GroupTerm]:
    return [group for group in design.groups if not group.is_series]


def _without(design: Design, groupings: Sequence[str]) -> Design:
    """Return the design without these groupings, or the columns and levels that only they use."""
    if not groupings:
        return design
    fewer = replace(design, redundant=tuple(groupings))
    unused = design.predictors.keys() - fewer.predictors.keys()
    kept = {node.text for node in fewer.wanted().labelled}
    return replace(
        fewer,
        kinds={name: kind for name, kind in design.kinds.items() if name not in unused},
        levels={text: levels for text, levels in design.levels.items() if text in kept},
    )


def _also_fixed(design: Design, rows: Parts[Chunk], group: GroupTerm) -> list[Notice]:
    """Warn if a plain term already gives each level its own value of what varies by the group."""
    varying = {frozenset(term) for coding, _ in group.parts for term in coding.terms}
    if any(coding.intercept for coding, _ in group.parts):
        varying.add(frozenset())
    name = group.grouping.name
    for term in design.coding.terms:
        categories = [factor for factor in term if factor.levels]
        n_cells = math.prod(len(factor.levels) for factor in categories)
        if n_cells < max(len(group.grouping.levels), 2):
            continue
        if frozenset(term) - set(categories) not in varying:
            continue
        if _determines(design, rows, categories, group):
            text = (
                f"{name} is a grouping, and the category {name_of(term)} already gives each of its "
                "levels a coefficient. The rows can't tell the two apart, so the spread between "
                "the groups and the errors of those coefficients mean nothing. Keep one of them."
            )
            return [Notice("data", text)]
    return []


def _determines(
    design: Design, rows: Parts[Chunk], factors: Sequence[Term], group: GroupTerm
) -> bool:
    """Say whether rows that agree in these factors are always in one level of the grouping."""
    seen = rows.fold(partial(_combinations, design, [*factors, group.levels]), operator.or_)
    return seen is not None and len({cell[:-1] for cell in seen}) == len(seen)


def _combinations(design: Design, factors: Sequence[Term], chunk: Chunk) -> set[tuple[str, ...]]:
    """Return the distinct combinations of these factors' labels."""
    columns = [evaluate.categories(f.node, chunk, design.extents, design.kinds) for f in factors]
    cells = np.zeros(len(chunk), np.intp)
    for column in columns:
        _, firsts, cells = np.unique(
            cells * len(column.labels) + column.codes, return_index=True, return_inverse=True
        )
    labels = (np.array(column.labels, object)[column.codes[firsts]] for column in columns)
    return set(zip(*labels, strict=True))


def too_few_for_slopes(design: Design, n: float) -> list[Notice]:
    """Warn of groups with as many correlated effects as rows, in a family with a dispersion."""
    notices = []
    for term, group in zip(design.groups, design.layout.groups, strict=True):
        size = max(map(len, group.sets))
        if size > 1 and n <= size * len(group.levels):
            text = (
                f"{group.name} has {size} correlated effects for each of its "
                f"{len(group.levels):,} levels, and there are only {counted(n, 'row')}. The spread "
                "of its slopes can't be told from the noise, so don't rely on either. Use "
                f"(1 | {group.name}), or more rows for each level."
            )
            if visit := _only_category(term):
                text += (
                    f" If a row is one visit of a subject, us({visit} | {term.written}) is the "
                    "same model without that noise, in reml or bayes-linear."
                )
            notices.append(Notice("data", text))
    return notices


def _only_category(group: GroupTerm) -> str | None:
    """Return the column of a category, if its levels are all that varies by this grouping."""
    factors = [factor for coding, _ in group.parts for term in coding.terms for factor in term]
    if len(factors) != 1 or not factors[0].levels:
        return None
    part = factors[0].node.labelled_part
    return part.text if part.is_column else None
