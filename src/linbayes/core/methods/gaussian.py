"""From one summary for each class to a Gaussian classifier."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Self

import numpy as np

from linbayes.core.common.notices import Notice
from linbayes.core.decision.loss import class_priors
from linbayes.core.fits.densities import STRUCTURES, FourthMoments, GaussianFit, Student
from linbayes.core.linalg.arrays import Array, Matrix, Vector, dense, finite_array
from linbayes.core.linalg.span import varies
from linbayes.core.methods.method import ClassMethod
from linbayes.core.priors.stated import covariance_factor
from linbayes.core.solvers.covariance import (
    COMPARED,
    Scatter,
    compare_structures,
    ledoit_wolf,
    pooled,
    scatters,
)
from linbayes.core.solvers.start import Tally
from linbayes.core.summaries.blocks import Block, Source
from linbayes.core.summaries.layout import Layout
from linbayes.core.summaries.moments import (
    Groups,
    Moments,
    is_wide,
    merge_groups,
    summarise_groups,
    without_response,
)
from linbayes.errors import InputError, counted, listing, quoted

_MOST_CELLS = 2e8


@dataclass(frozen=True)
class GaussianClasses(ClassMethod[GaussianFit]):
    covariance: str
    priors: object  # anything that `class_priors` reads
    shrinkage: float | str | None
    ddof: float
    predictive: str

    def require_terms(self, layout: Layout) -> None:
        if layout.offset or layout.has_scales:
            raise InputError(
                "A Gaussian classifier has no linear predictor, so it takes no offset, groups or "
                "smooths. Use bayes-logistic."
            )

    def for_classes(self, classes: Sequence[str]) -> Self:
        listed = None if self.priors is None else class_priors(self.priors, classes).tolist()
        return replace(self, priors=listed)

    def describe(self, fit: GaussianFit, layout: Layout) -> list[str]:
        chosen = self.covariance == "auto" and bool(fit.groups)
        return [STRUCTURES[fit.covariance] + (" BIC chose this." if chosen else "")]

    def largest_array(self, layout: Layout, n_rows: int | None) -> int:
        return layout.n_slopes * min(n_rows or 0, layout.n_slopes)

    def fit(
        self, source: Source, previous: GaussianFit | None = None, *, partial: bool = False
    ) -> GaussianFit:
        """With `partial`, more rows will follow, so these needn't hold every class."""
        layout, n_classes = source.layout, len(source.layout.outcomes)
        _check_terms(layout)
        if len(layout.outcomes) * layout.n_slopes**2 > _MOST_CELLS:
            source = source.kept()
            if not is_wide(int(Tally.of(source).rows.sum()), layout.n_slopes):
                _check_size(n_classes, layout.n_slopes)
        stated = None if self.priors is None else class_priors(self.priors, layout.outcomes)
        if previous is not None and not previous.groups:
            raise InputError("A classifier made from known parameters can't be updated.")
        source = source.kept() if self.shrinkage == "auto" else source
        groups = summarise_groups(source, n_classes, _class_of, _features)
        if previous is not None:
            groups = merge_groups(previous.groups, groups)
        tails = _tails(source, groups, previous) if self.shrinkage == "auto" else ()
        present = [at for at, group in enumerate(groups) if group]
        if len(present) < 2 and not (partial and n_classes > 1):
            raise InputError(
                f"The response has only one class, {quoted(layout.outcomes[present[0]])}, among "
                "the rows used. A classifier needs at least two."
            )
        seen = [group for group in groups if group]
        found = {
            name: scatters(seen, name)
            for name in dict.fromkeys([*COMPARED, self.covariance])
            if name != "auto"
        }
        stats = compare_structures(seen, found)
        covariance = self.covariance
        if covariance == "auto":
            covariance = min(
                COMPARED, key=lambda name: np.nan_to_num(stats[f"bic_{name}"], nan=np.inf)
            )
        parts = found[covariance]
        names = (
            [layout.outcomes[at] for at in present]
            if covariance in ("full", "diagonal")
            else [None]
        )
        estimated = self._factors(parts, seen, [tail for tail in tails if tail], covariance)
        factors, notices = self._mend(estimated, seen, names, layout)
        # A class with no rows yet borrows the first class's shape; its probability is zero.
        slots = [present.index(at) if at in present else 0 for at in range(n_classes)]
        weights = np.array([group.weight if group else 0.0 for group in groups])
        if weights.sum() <= len(seen) < sum(group.n_rows for group in seen):
            text = (
                f"Weights are counts, and these total {counted(weights.sum(), 'row')}: "
                "too few for inference."
            )
            notices.append(Notice("data", text))
        roots, own = _stacked([factors[at] for at in slots] if names[0] is not None else factors)
        return GaussianFit(
            covariance,
            np.stack([seen[slot].mean for slot in slots]),
            roots,
            weights / weights.sum() if stated is None else stated,
            self._student(covariance, parts, seen, slots) if self.predictive == "student" else None,
            groups,
            tails,
            {
                "log_likelihood": stats[f"log_likelihood_{covariance}"],
                "bic": stats[f"bic_{covariance}"],
                **{name: value for name, value in stats.items() if name.startswith(("bic", "box"))},
            },
            own,
            n_rows=sum(group.n_rows for group in seen),
            weight=float(weights.sum()),
            notices=tuple(notices),
            classical=True,
        )

    def _divisor(self, part: Scatter) -> float:
        divisor = part.weight - self.ddof * part.n_means
        if divisor <= 0:
            raise InputError(
                f"ddof={self.ddof:g} leaves no degrees of freedom in a class of "
                f"{counted(part.weight / part.n_means, 'row')}. Weights are counts."
            )
        return divisor

    def _factors(
        self, parts: list[Scatter], seen: list[Moments], tails: list[FourthMoments], covariance: str
    ) -> list[Scatter]:
        """The scatters after the shrinkage that was asked for."""
        if self.shrinkage == "auto" and covariance in ("full", "shared"):
            each = [
                part.shrunk(ledoit_wolf(group, tail), part.norms)
                for part, group, tail in zip(scatters(seen, "full"), seen, tails, strict=True)
            ]
            return each if covariance == "full" else [pooled(each)]
        if not self.shrinkage or isinstance(self.shrinkage, str):
            return parts
        averages = (np.full(len(p.offset), np.sqrt(np.mean(p.norms**2))) for p in parts)
        return [p.shrunk(self.shrinkage, sd) for p, sd in zip(parts, averages, strict=True)]

    def _mend(
        self,
        estimated: list[Scatter],
        seen: list[Moments],
        names: list[Any],
        layout: Layout,
    ) -> tuple[list[Scatter], list[Notice]]:
        """Covariances, with singular ones shrunk towards the pooled variances."""
        factors = [part.scaled(self._divisor(part) ** -0.5) for part in estimated]
        if not any(part.singular_columns.any() for part in estimated):
            return factors, []
        target, idle = _shrinkage_target(seen)
        notices, columns = [], np.array(layout.names)
        for at, (part, name) in enumerate(zip(estimated, names, strict=True)):
            singular = part.singular_columns
            whose = (
                "The shared covariance"
                if name is None
                else f"The covariance of class {quoted(name)}"
            )
            fault = (
                f"{whose} ({counted(part.weight, 'row')}) is singular: "
                f"{listing(columns[singular])} {'is' if singular.sum() == 1 else 'are'} constant "
                f"or dependent within {'each class' if name is None else 'it'}."
            )
            if singular.any() and not self.shrinkage:
                raise InputError(f'{fault} Drop a column, or use shrinkage="if-singular".')
            factor = factors[at].scaled(1.0 * ~idle)
            if (singular & ~idle).any():
                amount = len(columns) / (len(columns) + part.weight)
                factor = factor.shrunk(amount, target * ~idle)
                notices.append(Notice("rank", f"{fault} It was shrunk by {amount:.2g}."))
            own = 0.0 if factor.own is None else factor.own
            factors[at] = replace(factor, own=np.where(idle, target, own))
        if idle.any():
            text = (
                "Constant in every row, and so of no use to the classifier: "
                f"{listing(columns[idle])}."
            )
            notices.append(Notice("rank", text))
        return factors, notices

    def _student(
        self, covariance: str, parts: list[Scatter], seen: list[Moments], slots: list[int]
    ) -> Student:
        """Under flat priors on the means and Jeffreys's on the covariances."""
        size, dofs, stretches = len(seen[0].mean), [], []
        for slot in slots:
            part = parts[slot if len(parts) > 1 else 0]
            free = part.weight - part.n_means
            dof = max(free if covariance in ("diagonal", "spherical") else free - size + 1, 1.0)
            stretches.append((1 + 1 / seen[slot].weight) * self._divisor(part) / dof)
            dofs.append(dof * size if covariance == "spherical" else dof)
        return Student(np.array(dofs), np.array(stretches))


def _stacked(parts: list[Scatter]) -> tuple[Array, Matrix | None]:
    """Triangular factors, or else short roots and their diagonals."""
    size = len(parts[0].offset)
    if all(part.thin for part in parts):
        most = max(len(part.root) for part in parts)
        roots = [np.pad(part.root, ((0, most - len(part.root)), (0, 0))) for part in parts]
        return np.stack(roots), np.array([part.own for part in parts])
    _check_size(len(parts), size)
    return np.stack([part.factor() for part in parts]), None


def _check_terms(layout: Layout) -> None:
    if not layout.intercept:
        raise InputError("A Gaussian classifier has no intercept to remove.")
    if not layout.n_slopes:
        raise InputError("A Gaussian classifier needs at least one predictor.")


def _check_size(n_classes: int, n_columns: int) -> None:
    if n_classes * n_columns**2 > _MOST_CELLS:
        raise InputError(
            f"A Gaussian classifier takes at most {_MOST_CELLS:,.0f} for classes x columns², and "
            f"there are {n_columns:,} columns. Use penalised logistic regression."
        )


def _class_of(block: Block) -> Any:
    return block.y


def _features(block: Block, group: int) -> Block:
    return without_response(block)


def _shrinkage_target(seen: list[Moments]) -> tuple[Vector, Any]:
    """The sd within classes, else between them; and the columns that have neither."""
    shared, whole = scatters(seen, "shared")[0], reduce(Moments.merge, seen)
    idle = ~varies(whole.factor, shared.offset)
    within = shared.norms / math.sqrt(whole.weight)
    target = np.where(varies(shared.root, shared.offset), within, whole.sd)
    return np.where(idle, np.maximum(np.abs(whole.mean), 1.0), target), idle


def _tails(
    source: Source, groups: Groups, previous: GaussianFit | None
) -> tuple[FourthMoments | None, ...]:
    earlier = previous.tails if previous else (None,) * len(groups)
    if len(earlier) != len(groups):
        raise InputError('shrinkage="auto" must be set from the first rows on.')
    origins = [
        tail.origin if tail else group.mean if group else np.zeros(0)
        for tail, group in zip(earlier, groups, strict=True)
    ]

    def with_squares(block: Block, group: int) -> Block:
        gap = dense(block.read()) - origins[group]
        return Block(gap, gap**2, block.weight)

    found = summarise_groups(source, len(groups), _class_of, with_squares)
    merged = merge_groups(tuple(tail.moments if tail else None for tail in earlier), found)
    return tuple(
        FourthMoments(origin, m) if m else None for origin, m in zip(origins, merged, strict=True)
    )


def from_parameters(means: Any, covariances: Any, priors: Any, classes: Any) -> GaussianFit:
    """Means of shape (classes, p), or (classes,); one covariance for each class, or one for all."""
    centres = finite_array("means", means)
    spreads = finite_array("covariances", covariances)
    centres = centres[:, None] if centres.ndim == 1 else centres
    if centres.ndim != 2 or len(centres) < 2 or not centres.size:
        raise InputError("means must hold one row for each of at least two classes.")
    n_classes, size = centres.shape
    labels = list(range(n_classes) if classes is None else classes)
    if len(labels) != n_classes or len(set(labels)) != n_classes:
        raise InputError(f"classes must be {n_classes} distinct labels, one for each mean.")
    if size == 1 and spreads.size in (1, n_classes):
        spreads = spreads.reshape(-1, 1, 1)
    elif spreads.ndim < 3:
        spreads = (spreads * np.eye(size) if spreads.ndim == 0 else spreads)[None]
    if len(spreads) not in (1, n_classes):
        raise InputError(f"covariances must be one matrix, or {n_classes}: one for each class.")
    names = [f"The covariance of class {quoted(label)}" for label in labels]
    names = names if len(spreads) > 1 else ["The covariance"]
    factors = np.stack(
        [covariance_factor(*pair, size) for pair in zip(names, spreads, strict=True)]
    )
    shared = bool((factors == factors[0]).all())
    shares = np.full(n_classes, 1 / n_classes) if priors is None else class_priors(priors, labels)
    covariance, factors = ("shared", factors[:1]) if shared else ("full", factors)
    return GaussianFit(covariance, centres, factors, shares, n_rows=0, weight=0.0, classical=True)
