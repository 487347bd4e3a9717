"""This module fits Gaussian classifiers: linear, quadratic and regularised discriminant analysis.

Each class is N(μₖ, Σₖ), and P(k | x) ∝ p(x | k) P(k). The means and the scatters take one pass over
the rows. A named covariance is the textbook's estimate. With "auto", or where that estimate is
unusable, the covariances are pooled and shrunk by amounts that leave-one-out chooses.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from linbayes.common.arrays import Array, Indices, Matrix, dense, finite_array
from linbayes.common.notices import Notice
from linbayes.core.decision.loss import class_priors
from linbayes.core.fits.densities import STRUCTURES, FourthMoments, GaussianFit, Student
from linbayes.core.fits.tuning import Tuning
from linbayes.core.methods.class_covariances import (
    Shrinkage,
    blends_of,
    divisor,
    made_regular,
    posterior_predictive,
    shrunk_scatters,
)
from linbayes.core.methods.class_method import ClassMethod
from linbayes.core.methods.singular_classes import near_singularity, singularity
from linbayes.core.methods.tuned_classes import Tuner
from linbayes.core.priors.stated import covariance_factor
from linbayes.core.solvers.blends import Blends
from linbayes.core.solvers.class_scatters import BY_CLASS, ClassScatters
from linbayes.core.solvers.covariance import Scatter
from linbayes.core.solvers.start import ClassTally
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
from linbayes.errors import InputError, counted, quoted

_MOST_CELLS = 2e8  # classes × columns², which is 1.6 GB of triangular factors


@dataclass(frozen=True)
class _Estimate:
    """The classes' estimated covariances, and how they were reached."""

    kind: str  # "full", "diagonal", "shared" or "spherical"
    covariances: list[Scatter]  # one for each class that has rows, or one for all
    notices: list[Notice]
    tuning: Tuning | None = None


@dataclass(frozen=True)
class GaussianClasses(ClassMethod[GaussianFit]):
    """The method behind the models gaussian, lda and qda."""

    covariance: str  # a kind of covariance, or "auto"
    priors: object  # anything that `class_priors` reads, or None for the rows' own frequencies
    shrinkage: Shrinkage
    ddof: float  # taken from a covariance's divisor for each mean that was estimated
    predictive: str  # "plugin" for Gaussian densities, or "student"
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
        """Return the method with any priors checked, and listed in the order of these classes."""
        listed = None if self.priors is None else class_priors(self.priors, classes).tolist()
        return replace(self, priors=listed)

    def describe(self, fit: GaussianFit, layout: Layout) -> list[str]:
        """Say what covariances the classes have, and what tuning chose."""
        if (tuning := fit.tuning) is None:
            return [STRUCTURES[fit.covariance]]
        steps = []
        if 0 < tuning.pooling < 1:
            steps.append(f"pooled by {tuning.pooling:.2g}")
        if tuning.shrinkage > SHRINKAGES[0]:
            steps.append(f"shrunk by {tuning.shrinkage:g} towards the pooled variances")
        whose = "The classes share one" if fit.shared else "Each class has its own"
        tails = ""
        if fit.student is not None:
            tails = f", as t with {tuning.tail_dof:g} degrees of freedom,"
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
        """Fit the classes to these rows and to those of any previous fit.

        With `partial`, more rows will follow, so these needn't hold every class.
        """
        layout, n_classes = source.layout, len(source.layout.outcomes)
        _check_terms(layout)
        if n_classes * layout.n_slopes**2 > _MOST_CELLS:
            source = source.kept()
            if not is_wide(int(ClassTally.of(source).rows.sum()), layout.n_slopes):
                _check_size(n_classes, layout.n_slopes)
        stated = None if self.priors is None else class_priors(self.priors, layout.outcomes)
        if previous is not None and not previous.groups:
            raise InputError("A classifier made from known parameters can't be updated.")
        source = source.kept() if self.rereads() else source
        batch = summarise_groups(source, n_classes, _class_of, _features)
        groups = batch if previous is None else merge_groups(previous.groups, batch)
        tails = _fourth_moments(source, groups, previous) if self.shrinkage == "auto" else ()
        present = [k for k, group in enumerate(groups) if group]
        if len(present) < 2 and not (partial and n_classes > 1):
            raise InputError(
                f"The response has only one class, {quoted(layout.outcomes[present[0]])}, among "
                "the rows used. A classifier needs at least two."
            )
        classes = ClassScatters(
            [group for group in groups if group],
            [tail for tail in tails if tail],
            [layout.outcomes[k] for k in present],
            layout.names,
        )
        estimate = self._estimate(
            classes, lambda blends: Tuner(source, batch, groups, blends, previous)
        )
        # A class with no rows yet borrows the first class's shape; its probability is zero.
        slots = [present.index(k) if k in present else 0 for k in range(n_classes)]
        weights = np.array([group.weight if group else 0.0 for group in groups])
        n_rows = sum(group.n_rows for group in classes.groups)
        covariances = estimate.covariances
        if estimate.kind in BY_CLASS:
            covariances = [covariances[slot] for slot in slots]
        factors, diagonals = _stacked_factors(covariances)
        return GaussianFit(
            covariance=estimate.kind,
            means=np.stack([classes.groups[slot].mean for slot in slots]),
            factors=factors,
            class_priors=weights / weights.sum() if stated is None else stated,
            student=self._student(estimate, classes, slots),
            groups=groups,
            tails=tails,
            stats=classes.statistics(None if estimate.tuning else estimate.kind),
            independent_sds=diagonals,
            tuning=estimate.tuning,
            n_rows=n_rows,
            weight=float(weights.sum()),
            notices=(*estimate.notices, *_weight_notices(weights.sum(), len(present), n_rows)),
            classical=True,
        )

    def _estimate(self, classes: ClassScatters, tuner: Callable[[Blends], Tuner]) -> _Estimate:
        """Return the textbook's covariances or, where none is named or usable, tuned ones."""
        if self.tuning is not None:
            return self._tuned(classes, self._blends(classes), self.tuning, [])
        fault = ""
        if self.covariance != "auto":
            if self.shrinkage == "if-singular" and not self.as_named:
                fault = singularity(classes, self.covariance) or near_singularity(
                    classes, self.covariance, lambda: tuner(self._blends(classes))
                )
            if not fault:
                return self._textbook(classes)
        blends = self._blends(classes)
        candidates = Candidates(
            self._poolings(classes, blends),
            TAIL_DOFS if self.predictive == "student" else (math.inf,),
            SHRINKAGES if self.shrinkage == "if-singular" else (math.nan,),
        )
        tuning, notices = tuner(blends).tuning(candidates)
        if fault:
            text = (
                f"{fault} So it was shrunk and tempered, by leave-one-out. "
                'The model "gaussian" may do better.'
            )
            notices.append(Notice("rank", text))
        return self._tuned(classes, blends, tuning, notices)

    def _textbook(self, classes: ClassScatters) -> _Estimate:
        """Return the named kind of covariance: each scatter over its degrees of freedom."""
        kind = self.covariance
        scatters = shrunk_scatters(classes, kind, self.shrinkage)
        covariances = [scatter.scaled(divisor(scatter, self.ddof) ** -0.5) for scatter in scatters]
        if not any(scatter.singular_columns.any() for scatter in scatters):
            return _Estimate(kind, covariances, [])
        covariances, notices = made_regular(covariances, scatters, classes, kind, self.shrinkage)
        return _Estimate(kind, covariances, notices)

    def _poolings(self, classes: ClassScatters, blends: Blends) -> tuple[float, ...]:
        """Return the poolings to try, from 1 (one shared covariance) down to 0 (none shared)."""
        if self.covariance != "auto":
            return (1.0 if self.covariance == "shared" else 0.0,)
        poolings = poolings_for(blends)
        singular = (scatter.singular_columns.any() for scatter in classes.scatters("full"))
        if not self.shrinkage and any(singular):
            return poolings[:-1]  # with neither pooling nor shrinkage, it would stay singular
        return poolings

    def _blends(self, classes: ClassScatters) -> Blends:
        return blends_of(classes, self.shrinkage, self.ddof)

    def _tuned(
        self, classes: ClassScatters, blends: Blends, tuning: Tuning, notices: list[Notice]
    ) -> _Estimate:
        """Return the covariances at a tuning's pooling and shrinkage."""
        kind = "shared" if tuning.pooling == 1 else "full"
        blended = blends.covariances(tuning.pooling, tuning.shrinkage)
        covariances, repairs = made_regular(blended, blended, classes, kind, self.shrinkage)
        nearest = classes.nearest_kind(tuning) if self.covariance == "auto" else self.covariance
        return _Estimate(
            kind, covariances, notices + repairs, replace(tuning, nearest_kind=nearest)
        )

    def _student(
        self, estimate: _Estimate, classes: ClassScatters, slots: list[int]
    ) -> Student | None:
        """Return the t of a new row, if one was asked for: as tuned, or the posterior's own."""
        if self.predictive != "student":
            return None
        if estimate.tuning is None:
            return posterior_predictive(classes, estimate.kind, slots, self.ddof)
        dof = estimate.tuning.tail_dof
        return Student(np.full(len(slots), dof), np.full(len(slots), student_stretch(dof)))


def _weight_notices(weight: float, n_classes: int, n_rows: int) -> list[Notice]:
    """Warn if more rows than classes weigh no more than one row for each class."""
    if not weight <= n_classes < n_rows:
        return []
    text = f"Weights are counts, and these total {counted(weight, 'row')}: too few for inference."
    return [Notice("data", text, "small weights")]


def _stacked_factors(covariances: list[Scatter]) -> tuple[Array, Matrix | None]:
    """Return the covariances' triangular factors, (covariances, p, p), and None.

    If each is a low-rank matrix plus a diagonal, return their short roots, padded to one height,
    and the roots of their diagonals, (covariances, p).
    """
    if all(covariance.low_rank for covariance in covariances):
        roots = [covariance.root for covariance in covariances]
        height = max(map(len, roots))
        padded = [np.pad(root, ((0, height - len(root)), (0, 0))) for root in roots]
        return np.stack(padded), np.array(
            [covariance.independent_sds for covariance in covariances]
        )
    _check_size(len(covariances), len(covariances[0].offset))
    return np.stack([covariance.factor() for covariance in covariances]), None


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


def _class_of(block: Block) -> Indices:
    return block.y


def _features(block: Block, group: int) -> Block:
    return without_response(block)


def _fourth_moments(
    source: Source, groups: Groups, previous: GaussianFit | None
) -> tuple[FourthMoments | None, ...]:
    """Return each class's moments of [d, d²], with d = x - origin, for Ledoit-Wolf shrinkage.

    A class's origin is its mean in the first batch that held it, so that later batches merge.
    """
    earlier = previous.tails if previous else (None,) * len(groups)
    if len(earlier) != len(groups):
        raise InputError('shrinkage="auto" must be set from the first rows on.')
    origins = []
    for tail, group in zip(earlier, groups, strict=True):
        if tail is not None:
            origins.append(tail.origin)
        else:
            origins.append(np.zeros(0) if group is None else group.mean)

    def with_squares(block: Block, group: int) -> Block:
        gap = dense(block.read()) - origins[group]
        return Block(gap, gap**2, block.weight)

    batch = summarise_groups(source, len(groups), _class_of, with_squares)
    merged = merge_groups(tuple(tail.moments if tail else None for tail in earlier), batch)
    return tuple(
        FourthMoments(origin, moments) if moments else None
        for origin, moments in zip(origins, merged, strict=True)
    )


def from_parameters(
    means: ArrayLike, covariances: ArrayLike, priors: object, classes: Iterable[Hashable] | None
) -> GaussianFit:
    """Make a classifier from known parameters, with no rows behind it.

    `means` is (classes, p), or (classes,) for one column. `covariances` is one matrix for each
    class, one for all, or a number for that multiple of the identity. Priors are equal by default.
    """
    centres = finite_array("means", means)
    matrices = finite_array("covariances", covariances)
    centres = centres[:, None] if centres.ndim == 1 else centres
    if centres.ndim != 2 or len(centres) < 2 or not centres.size:
        raise InputError("means must hold one row for each of at least two classes.")
    n_classes, n_columns = centres.shape
    labels = list(range(n_classes) if classes is None else classes)
    if len(labels) != n_classes or len(set(labels)) != n_classes:
        raise InputError(f"classes must be {n_classes} distinct labels, one for each mean.")
    if n_columns == 1 and matrices.size in (1, n_classes):
        matrices = matrices.reshape(-1, 1, 1)
    elif matrices.ndim < 3:
        matrices = (matrices * np.eye(n_columns) if matrices.ndim == 0 else matrices)[None]
    if len(matrices) not in (1, n_classes):
        raise InputError(f"covariances must be one matrix, or {n_classes}: one for each class.")
    names = [f"The covariance of class {quoted(label)}" for label in labels]
    names = names if len(matrices) > 1 else ["The covariance"]
    factors = np.stack(
        [covariance_factor(*pair, n_columns) for pair in zip(names, matrices, strict=True)]
    )
    shares = np.full(n_classes, 1 / n_classes) if priors is None else class_priors(priors, labels)
    kind = "full"
    if (factors == factors[0]).all():
        kind, factors = "shared", factors[:1]
    return GaussianFit(kind, centres, factors, shares, n_rows=0, weight=0.0, classical=True)
