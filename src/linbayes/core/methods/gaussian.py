"""From one summary for each class to a Gaussian classifier."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np

from linbayes.core.common.notices import Notice
from linbayes.core.decision.loss import class_priors
from linbayes.core.fits.densities import STRUCTURES, FourthMoments, GaussianFit, Student
from linbayes.core.fits.tuning import Tuning
from linbayes.core.linalg.arrays import Array, Matrix, dense, finite_array
from linbayes.core.methods.method import ClassMethod
from linbayes.core.methods.singular_classes import near_singularity, singularity
from linbayes.core.methods.tuned_classes import Tuner
from linbayes.core.priors.stated import covariance_factor
from linbayes.core.solvers.blends import Blends
from linbayes.core.solvers.class_scatters import BY_CLASS, ClassScatters
from linbayes.core.solvers.covariance import Scatter, ledoit_wolf, pooled
from linbayes.core.solvers.start import Tally
from linbayes.core.solvers.tuning import (
    SHRINKAGES,
    TAIL_DOFS,
    Candidates,
    poolings_for,
    student_stretch,
)
from linbayes.core.summaries.blocks import Block, Source
from linbayes.core.summaries.layout import Layout
from linbayes.core.summaries.moments import (
    Groups,
    is_wide,
    merge_groups,
    summarise_groups,
    without_response,
)
from linbayes.errors import InputError, counted, listing, quoted

_MOST_CELLS = 2e8


@dataclass(frozen=True)
class _Estimate:
    covariance: str
    factors: list[Scatter]  # of the covariances: one for each class that has rows, or one for all
    notices: list[Notice]
    tuning: Tuning | None = None


@dataclass(frozen=True)
class GaussianClasses(ClassMethod[GaussianFit]):
    covariance: str
    priors: object  # anything that `class_priors` reads
    shrinkage: float | str | None
    ddof: float
    predictive: str
    # EM must keep to one rule from step to step: this tuning or, if `as_named`, the textbook's.
    tuning: Tuning | None = field(default=None, kw_only=True)
    as_named: bool = field(default=False, kw_only=True)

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
        if (tuning := fit.tuning) is None:
            return [STRUCTURES[fit.covariance]]
        steps = [f"pooled by {tuning.pooling:.2g}"] if 0 < tuning.pooling < 1 else []
        if tuning.shrinkage > SHRINKAGES[0]:
            steps.append(f"shrunk by {tuning.shrinkage:g} towards the pooled variances")
        whose = "The classes share one" if fit.shared else "Each class has its own"
        tails = (
            "" if fit.student is None else f", as t with {tuning.tail_dof:g} degrees of freedom,"
        )
        return [
            f"{whose} covariance{', ' if steps else ''}{' and '.join(steps)}. The densities{tails} "
            f"are raised to the power {tuning.power:.3g}. The log loss of left-out rows chose this."
        ]

    def rereads(self) -> bool:
        return "auto" in (self.shrinkage, self.covariance)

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
        source = source.kept() if self.rereads() else source
        groups = batch = summarise_groups(source, n_classes, _class_of, _features)
        if previous is not None:
            groups = merge_groups(previous.groups, batch)
        tails = _tails(source, groups, previous) if self.shrinkage == "auto" else ()
        present = [at for at, group in enumerate(groups) if group]
        if len(present) < 2 and not (partial and n_classes > 1):
            raise InputError(
                f"The response has only one class, {quoted(layout.outcomes[present[0]])}, among "
                "the rows used. A classifier needs at least two."
            )
        classes = ClassScatters(
            [group for group in groups if group],
            [tail for tail in tails if tail],
            [layout.outcomes[at] for at in present],
            layout.names,
        )
        estimate = self._estimate(classes, lambda own: Tuner(source, batch, groups, own, previous))
        # A class with no rows yet borrows the first class's shape; its probability is zero.
        slots = [present.index(at) if at in present else 0 for at in range(n_classes)]
        weights = np.array([group.weight if group else 0.0 for group in groups])
        n_rows, notices = sum(group.n_rows for group in classes.groups), estimate.notices
        if weights.sum() <= len(present) < n_rows:
            text = (
                f"Weights are counts, and these total {counted(weights.sum(), 'row')}: "
                "too few for inference."
            )
            notices = [*notices, Notice("data", text)]
        covariance, factors, tuning = estimate.covariance, estimate.factors, estimate.tuning
        roots, own = _stacked([factors[at] for at in slots] if covariance in BY_CLASS else factors)
        return GaussianFit(
            covariance,
            np.stack([classes.groups[slot].mean for slot in slots]),
            roots,
            weights / weights.sum() if stated is None else stated,
            self._student(estimate, classes, slots) if self.predictive == "student" else None,
            groups,
            tails,
            classes.statistics(None if tuning else covariance),
            own,
            tuning=tuning,
            n_rows=n_rows,
            weight=float(weights.sum()),
            notices=tuple(notices),
            classical=True,
        )

    def _estimate(self, classes: ClassScatters, tuner: Callable[[Blends], Tuner]) -> _Estimate:
        """Return the textbook's covariances or, where it has none that serve, chosen ones."""
        if self.tuning is not None:
            return self._tuned(classes, self._blends(classes), self.tuning, [])
        fault = ""
        if self.covariance != "auto":
            if self.shrinkage == "if-singular" and not self.as_named:
                fault = singularity(classes, self.covariance) or near_singularity(
                    classes, self.covariance, lambda: tuner(self._blends(classes))
                )
            if not fault:
                parts = self._factors(classes, self.covariance)
                return _Estimate(self.covariance, *self._mend(parts, classes, self.covariance))
        blends = self._blends(classes)
        candidates = Candidates(
            self._poolings(classes, blends),
            TAIL_DOFS if self.predictive == "student" else (math.inf,),
            SHRINKAGES if self.shrinkage == "if-singular" else (math.nan,),
        )
        tuning, notices = tuner(blends).tuning(candidates)
        remedy = (
            'So it was shrunk and tempered, by leave-one-out. The model "gaussian" may do better.'
        )
        notices += [Notice("rank", f"{fault} {remedy}")] if fault else []
        return self._tuned(classes, blends, tuning, notices)

    def _poolings(self, classes: ClassScatters, blends: Blends) -> tuple[float, ...]:
        if self.covariance != "auto":
            return (1.0 if self.covariance == "shared" else 0.0,)
        singular = (part.singular_columns.any() for part in classes.scatters("full"))
        return poolings_for(blends)[: -1 if not self.shrinkage and any(singular) else None]

    def _blends(self, classes: ClassScatters) -> Blends:
        raw, shrunk = classes.scatters("full"), self._factors(classes, "full")
        sd, idle = classes.shrinkage_target
        self._divisor(classes.scatters("shared")[0])
        means = np.array([group.mean for group in classes.groups])
        means[:, idle] = means[0, idle]  # their differences are rounding
        kept = [
            np.sum(a.root**2) / (np.sum(b.root**2) or 1.0) for a, b in zip(shrunk, raw, strict=True)
        ]
        live = [part.scaled(np.where(idle, 0.0, 1.0)) for part in shrunk]
        return Blends(means, live, np.array(kept), sd, self.ddof, max(int((~idle).sum()), 1))

    def _tuned(
        self, classes: ClassScatters, blends: Blends, tuning: Tuning, notices: list[Notice]
    ) -> _Estimate:
        covariance = "shared" if tuning.pooling == 1 else "full"
        parts = blends.covariances(tuning.pooling, tuning.shrinkage)
        factors, more = self._mend(parts, classes, covariance, scaled=True)
        kind = classes.nearest_kind(tuning) if self.covariance == "auto" else self.covariance
        return _Estimate(covariance, factors, notices + more, replace(tuning, nearest_kind=kind))

    def _divisor(self, part: Scatter) -> float:
        divisor = part.weight - self.ddof * part.n_means
        if divisor <= 0:
            raise InputError(
                f"ddof={self.ddof:g} leaves no degrees of freedom in a class of "
                f"{counted(part.weight / part.n_means, 'row')}. Weights are counts."
            )
        return divisor

    def _factors(self, classes: ClassScatters, covariance: str) -> list[Scatter]:
        """Return the scatters after the shrinkage that was asked for."""
        if self.shrinkage == "auto" and covariance in ("full", "shared"):
            rows = zip(classes.scatters("full"), classes.groups, classes.tails, strict=True)
            each = [part.shrunk(ledoit_wolf(group, tail), part.norms) for part, group, tail in rows]
            return each if covariance == "full" else [pooled(each)]
        parts = classes.scatters(covariance)
        if not self.shrinkage or isinstance(self.shrinkage, str):
            return parts
        averages = (np.full(len(p.offset), np.sqrt(np.mean(p.norms**2))) for p in parts)
        return [p.shrunk(self.shrinkage, sd) for p, sd in zip(parts, averages, strict=True)]

    def _mend(
        self,
        estimated: list[Scatter],
        classes: ClassScatters,
        covariance: str,
        *,
        scaled: bool = False,
    ) -> tuple[list[Scatter], list[Notice]]:
        """Return the covariances, with singular ones shrunk towards the pooled variances."""
        factors = [p if scaled else p.scaled(self._divisor(p) ** -0.5) for p in estimated]
        if not (scaled or any(part.singular_columns.any() for part in estimated)):
            return factors, []
        (target, idle), notices = classes.shrinkage_target, []
        for at, part in enumerate(estimated):
            singular, fault = part.singular_columns, partial(classes.fault, covariance, at, part)
            if singular.any() and not self.shrinkage:
                raise InputError(f'{fault()} Drop a column, or use shrinkage="if-singular".')
            factor = factors[at].scaled(np.where(idle, 0.0, 1.0))
            if (singular & ~idle).any():
                amount = len(idle) / (len(idle) + part.weight)
                factor = factor.shrunk(amount, target * ~idle)
                notices.append(Notice("rank", f"{fault()} It was shrunk by {amount:.2g}."))
            own = 0.0 if factor.own is None else factor.own
            factors[at] = replace(factor, own=np.where(idle, target, own))
        if idle.any():
            text = (
                "Constant in every row, and so of no use to the classifier: "
                f"{listing(np.array(classes.columns)[idle])}."
            )
            notices.append(Notice("rank", text))
        return factors, notices

    def _student(self, estimate: _Estimate, classes: ClassScatters, slots: list[int]) -> Student:
        """Return the chosen tails, or those of flat means and Jeffreys's prior on covariances."""
        if estimate.tuning is not None:
            dof = estimate.tuning.tail_dof
            return Student(np.full(len(slots), dof), np.full(len(slots), student_stretch(dof)))
        covariance, size, dofs, stretches = estimate.covariance, len(classes.columns), [], []
        for slot in slots:
            part = classes.scatters(covariance)[slot if covariance in BY_CLASS else 0]
            free = part.weight - part.n_means
            dof = max(free if covariance in ("diagonal", "spherical") else free - size + 1, 1.0)
            stretches.append((1 + 1 / classes.groups[slot].weight) * self._divisor(part) / dof)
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
