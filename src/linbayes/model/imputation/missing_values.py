"""The predictors that a model can fill in, and the values that could fill a row's holes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from linbayes.common.arrays import Indices, Mask, Matrix, Vector, log_softmax
from linbayes.common.columns import Chunk
from linbayes.core.integration.points import normal_points
from linbayes.core.predictive.mixed import Shares
from linbayes.errors import InputError, listing
from linbayes.formula import evaluate
from linbayes.formula.design import Design
from linbayes.formula.fillable import Fillable, Fillables
from linbayes.formula.terms.group import Levels
from linbayes.formula.terms.series import Times

if TYPE_CHECKING:
    from linbayes.core.families.covariate_levels import Conditioning, GroupMeans, SeriesEnds
    from linbayes.core.families.covariate_model import CovariateModel

_MOST_TRIED = 20_000  # combinations of the categories that one row lacks
_FEW_VERSIONS = 4  # combinations of them, each of which can afford a fine rule for the numbers

Tilt = Callable[[Indices, Indices], Vector]
"""A function of rows and codes for them: what their groups add to the log chance of those codes."""


class Fineness(NamedTuple):
    """How many values stand for one missing number, for several, and for the categories."""

    single: int
    several: int
    combinations: int


FINE, COARSE = Fineness(49, 128, 64), Fineness(7, 16, 16)


@dataclass(frozen=True)
class Imputation:
    """What a model keeps of the rows' holes: its covariate model, and no rows."""

    columns: tuple[Fillable, ...]
    covariate_model: CovariateModel
    n_filled: dict[str, int] = field(default_factory=dict)  # in training, by column
    n_imputations: int = 0
    missing_information: dict[str, float] = field(default_factory=dict)  # by coefficient
    groups: dict[str, GroupMeans] = field(default_factory=dict)  # by the grouping's text
    series: dict[str, SeriesEnds] = field(default_factory=dict)
    traits: dict[str, tuple[str, ...]] = field(default_factory=dict)  # their groups' columns
    n_shared: dict[str, int] = field(default_factory=dict)  # holes that the group's rows filled

    @cached_property
    def fillables(self) -> Fillables:
        return Fillables(self.columns)

    def incomplete(self, rows: Chunk) -> Mask:
        """Say which rows lack a predictor that can be filled."""
        return ~rows.complete(rows.columns.keys() & self.fillables.names)

    def _conditionings(self, design: Design, rows: Chunk) -> tuple[list[Conditioning], Tilt]:
        """Find what the rows' groups and series say of their numbers and of their categories."""
        groupings, paths = groupings_and_paths(design)
        known = [(means, groupings[text].labels_of(rows)[0]) for text, means in self.groups.items()]
        conditionings = [means.conditioning(levels) for means, levels in known]
        for text, ends in self.series.items():
            points, step = paths[text].points(rows)[0], paths[text].timeline.step
            conditionings.append(ends.conditioning(points.real.astype(np.intp), points.imag, step))

        def tilt(owners: Indices, codes: Indices) -> Vector:
            tilts = (means.tilt(levels[owners], codes) for means, levels in known)
            return sum(tilts, np.zeros(len(owners)))

        return conditionings, tilt

    def fillings(
        self, design: Design, rows: Chunk, fineness: Fineness = FINE, only: str | None = None
    ) -> tuple[Chunk, Shares]:
        """Return weighted versions of each row, a quadrature rule for the values that it lacks.

        With `only`, the holes of just that column are filled.
        """
        from linbayes.core.families.covariate_levels import models_by_stratum

        seen_codes, seen_values = self.fillables.read(rows)
        conditionings, tilt = self._conditionings(design, rows)
        offsets = sum((term.offsets for term in conditionings), np.zeros_like(seen_values))
        centred = seen_values - offsets
        parts = []
        for alike, covariate_model in models_by_stratum(
            self.covariate_model, conditionings, len(rows)
        ):
            owners, codes, weights = self._categories(
                covariate_model, alike, seen_codes, centred, tilt, fineness.combinations
            )
            wanted = self.fillables.off_heap(codes)
            if only is not None:
                numbers = [column.name for column in self.columns if column.is_number]
                wanted &= np.array([name == only for name in numbers], dtype=bool)
            crowded = np.bincount(owners)[owners] > _FEW_VERSIONS
            versions = _numbers(covariate_model, codes, centred[owners], wanted, crowded, fineness)
            places, values, on_rule = map(np.concatenate, zip(*versions, strict=True))
            order = np.argsort(places, kind="stable")
            places = places[order]
            parts.append(
                (owners[places], codes[places], values[order], weights[places] * on_rule[order])
            )
        owners, codes, values, weights = map(np.concatenate, zip(*parts, strict=True))
        order = np.argsort(owners, kind="stable")
        owners = owners[order]
        filled = self.fillables.written(
            rows.take(owners), codes[order], values[order] + offsets[owners], only
        )
        nodes = [
            node
            for node in design.partial_functions
            if filled.columns.keys() >= set(node.columns()) and only in (None, *node.columns())
        ]
        arguments = {name for node in nodes for name in node.columns()}
        kept = evaluate.defined(nodes, filled, design.extents) | ~filled.complete(arguments)
        kept |= np.bincount(owners, kept)[owners] == 0  # the fault is then named as in any row
        shares = Shares(owners[kept], weights[order][kept])
        return filled.filter(kept), shares.times(np.ones(int(kept.sum())))

    def _categories(
        self,
        covariate_model: CovariateModel,
        chosen_rows: Indices,
        codes: Indices,
        values: Matrix,
        tilt: Tilt,
        most: int,
    ) -> tuple[Indices, Indices, Vector]:
        """Complete these rows with every combination of the categories that they lack.

        Return each version's row, codes and chance. A row has at most `most` versions.
        """
        patterns, which = np.unique(codes[chosen_rows] < 0, axis=0, return_inverse=True)
        parts = []
        for at, pattern in enumerate(patterns):
            rows = chosen_rows[which.ravel() == at]
            counts = np.array(self.fillables.n_levels, int)[pattern]
            if (size := math.prod(counts.tolist())) > _MOST_TRIED:
                categories = (column.name for column in self.columns if column.n_levels)
                names = listing(compress(categories, pattern))
                raise InputError(
                    f"A row lacks {names}, whose combinations are too many to average over."
                )
            every = np.repeat(codes[rows], size, axis=0)
            every[:, pattern] = np.tile(
                np.indices(counts).reshape(len(counts), size).T, (len(rows), 1)
            )
            logs = covariate_model.log_density(every, np.repeat(values[rows], size, axis=0))
            logs += tilt(np.repeat(rows, size), every)
            weights = np.exp(log_softmax(logs.reshape(len(rows), size)))
            chosen = np.arange(size)
            if size > most:  # a systematic sample: evenly spaced along their running total
                running = weights.cumsum(axis=1) + np.arange(len(rows))[:, None]
                marks = np.arange(len(rows))[:, None] + (np.arange(most) + 0.5) / most
                chosen = np.searchsorted(running.ravel(), marks) % size
                weights = np.full(marks.shape, 1 / most)
            places = (size * np.arange(len(rows))[:, None] + chosen).ravel()
            owners = np.repeat(rows, weights.shape[1])
            parts.append((owners, every[places], np.maximum(weights.ravel(), 1e-300)))
        owners, codes, weights = map(np.concatenate, zip(*parts, strict=True))
        order = np.argsort(owners, kind="stable")
        return owners[order], codes[order], weights[order]


def _numbers(
    covariate_model: CovariateModel,
    codes: Indices,
    values: Matrix,
    wanted: Mask,
    crowded: Mask,
    fineness: Fineness,
) -> Iterator[tuple[Indices, Matrix, Vector]]:
    """Spread the `wanted` numbers that rows lack over a rule, a coarser one for `crowded` rows."""
    for joint in covariate_model.conditionals(codes, values, np.isnan(values)):
        for given in joint.marginals(wanted):
            for divisor, at in ((1, ~crowded[given.rows]), (4, crowded[given.rows])):
                z, shares = _rule(given.columns.shape[1], fineness, divisor)
                moved = given.mean[at, None] + np.einsum("nij,qj->nqi", given.root[at], z)
                rows = np.repeat(given.rows[at], len(shares))
                columns = np.repeat(given.columns[at], len(shares), axis=0)
                versions = values[rows]
                np.put_along_axis(versions, columns, moved.reshape(columns.shape), axis=1)
                yield rows, versions, np.tile(shares, at.sum())


def _rule(size: int, fineness: Fineness, divisor: int) -> tuple[Matrix, Vector]:
    """Return the nodes and weights of a rule for `size` standard normal variables."""
    from linbayes.core.families.covariate_model import normal_grid

    if size == 0:
        return np.zeros((1, 0)), np.ones(1)
    if size == 1:
        return normal_grid(max(fineness.single // divisor, 5) | 1)  # an odd number of nodes
    points = normal_points(fineness.several // divisor, size)
    return points, np.full(len(points), 1 / len(points))


def groupings_and_paths(design: Design) -> tuple[dict[str, Levels], dict[str, Times]]:
    """Return a design's groupings and its series' times, by text. Series are a grouping too."""
    every = [group.levels for group in design.groups]
    # A trend and its seasons are one path, for which the first of them stands.
    by_points = {term.node.children: term for term in every[::-1] if isinstance(term, Times)}
    paths = {term.node.text: term for term in every if by_points.get(term.node.children) is term}
    plain = (term.series if isinstance(term, Times) else term for term in every)
    return {term.node.text: term for term in plain if term is not None}, paths


def fillable_names(design: Design, others: Sequence[str | None] = ()) -> list[str]:
    """Name the predictors that a row may lack: no grouping, stratum, offset, time or date.

    Only a date that a calendar term reads is barred, since no guess at it could tell the weekday.
    """
    fixed = [
        node
        for node in design.factors
        if node.is_grouping or node.is_series or node.is_offset or node.is_strata
    ]
    fixed += (part for node in design.factors for part in node.walk() if part.is_calendar)
    needed = {name for node in (*fixed, *design.formula.responses) for name in node.columns()}
    needed |= design.nullable.columns
    return [name for name in design.predictors if name not in needed and name not in others]
