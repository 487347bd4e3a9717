"""Choosing how to approximate a latent Gaussian model, from its sizes and its family's traits.

Each threshold is here, beside the reason for it. Sizes are total weights and counts of
coefficients, so the source of the rows and their order never change the choice. A step that is
taken because of what the fit finds gives a changed `Strategy`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from linbayes.common.notices import Notice
from linbayes.core.factors.level_sums import LevelSums, sum_levels, unit_information
from linbayes.core.factors.registry import settled_structure, structure_for
from linbayes.core.factors.structure import Structure
from linbayes.core.families.distributional import DistributionalFamily
from linbayes.core.families.edges import Edged
from linbayes.core.families.family import Averageable, Family, Tiltable
from linbayes.core.families.joint import JointFamily
from linbayes.core.families.softmax import Softmax
from linbayes.core.fits.strategy import Approximation, Reason, Refinement, Strategy
from linbayes.core.summaries.blocks import Source
from linbayes.core.summaries.layout import Layout

# Expectation propagation takes several times the passes of the corrected Laplace approximation.
# Past this weight the two agree, and past these coefficients each pass is costly.
_MOST_EP_WEIGHT = 10_000
_MOST_EP_COEFFICIENTS = 500
# Classes and counts keep EP wherever they have few rows for each unknown. Laplace's approximation
# shrinks the sd of such groups, however many they are. In a logistic model of 500 columns, the two
# differ by 0.2 posterior sds at 6 rows a column, and by up to 0.09 at 20.
_ROWS_FOR_EACH_EFFECT = 30
_ROWS_FOR_EACH_COLUMN = 40
_MOST_WEIGHT_WITH_FEW_FOR_EACH = 500_000  # EP keeps four numbers for each row and node
# A covariance of this many coefficients takes 288 MB a copy.
WIDEST_POSTERIOR = 6000

# The mean's correction is a first-order term, which overshoots once it passes one posterior sd.
_LONGEST_CORRECTION = 1.0
# A bias in a grouping's sd, in its posterior sds and for each effect of a level, that may stay.
# Quadrature costs a pass over the rows for each of its points.
_TOLERATED_BIAS = 0.15
# Over two posterior sds of a log sd that is known this well, the slopes follow it in a line.
_SHARP_SCALE = 0.06
# With fewer other coefficients than this share of √weight, their mode is as good as their mean.
_FEW_OTHERS = 0.06
# The third cumulants cost the cube of the coefficients for each row.
_MOST_SKEWED_COEFFICIENTS = 12
# Importance sampling has a budget of rows x points, beyond which the posterior is nearly Gaussian.
# Under Gaussian noise it is so from 40 rows a coefficient. Past 12 coefficients, 2,048 points leave
# an error of 5% in some sd, so there are more. Past 20, too few of those would count.
_SAMPLED_ROWS = 2000 * 2048
_PLENTY_FOR_EACH = 40
_FEW_POINTS, _MANY_POINTS = 2048, 8192
_MOST_COEFFICIENTS_FOR_FEW_POINTS = 12
_MOST_SAMPLED_COEFFICIENTS = 20

# From this many rows, log σ is so nearly Gaussian that it needs no nodes of its own.
_ROWS_FOR_FREE_NOISE_LEVEL = 200
# Fitting the rows again at each node costs about weight x ((coefficients + 30)(d + 1))² for d
# hyperparameters. Past this cost the rows are so many that their sites hardly change with those.
_MOST_REFITTING = 2e7
_COST_OF_A_ROW = 30  # of evaluating its likelihood, in columns
# Budgets, in the numbers that factors hold.
_CHEAP_CELLS = 2**16  # a batch of factors this small costs little more than one
_NODE_CELLS = 2**21  # of all the nodes in the integral
_KEPT_CELLS = 2**24  # of the nodes that a fit keeps: 128 MB
_POOLED_CELLS = 8000  # of their different informations, which a model file must hold
# Budgets for fitting the rows again at each node.
_REFITTED_ROWS = 2**19  # rows x nodes
_QUADRATURE_ROWS = 2**23  # rows x nodes x points of the rule
_FEWEST_REFITS, _MOST_REFITS = 3, 251
# Flexible terms come in dozens, each with a scale. From this many rows their mode will do, as the
# errors of so many scales average out, and σ is known to a few percent.
_ROWS_FOR_MODE = 100
_MOST_INTEGRATED = 4  # scales, where the rows are fewer and there is a dispersion to learn
# In this many dimensions, a t proposal about the mode misses the sds' long tails towards zero.
_COPULA_FROM = 5
# With this many rows the average information is as good as the observed one.
_ROWS_TO_STOP_EARLY = 20_000

# The error of Laplace's evidence falls as 1 / weight, and is negligible past this.
_MOST_WEIGHT_FOR_CLOSER_EVIDENCE = 10_000
_MOST_SERIES_WORK = 1e10  # rows x classes x coefficients³, which is about half a second
# Importance sampling is better than a large term of the series only in few dimensions.
_MOST_COEFFICIENTS_FOR_LARGE_SERIES = 30
_MOST_CELLS_FOR_LARGE_SERIES = 3000  # rows x classes, each of which is evaluated at 8,192 points
_MOST_WORK_FOR_VARIATIONAL = 9e4  # rows x classes x coefficients

EP_FAILED = Notice(
    "convergence", 'Expectation propagation did not settle, so method="corrected" was used.'
)

_forced_fields: list[dict[str, Any]] = [{}]


@contextmanager
def forced(**fields: Any) -> Iterator[None]:
    """Give these fields to every strategy that is chosen meanwhile, in any thread. It is for tests.

    An `approximation` is taken as if the user had asked for it. To force quadrature or the closest
    Gaussian, or to forbid them, set `tolerated_bias` or `longest_correction`.
    """
    _forced_fields.append(_forced_fields[-1] | fields)
    try:
        yield
    finally:
        _forced_fields.pop()


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """What the choice of a strategy knows of a model, besides its family."""

    weight: float  # the number of observations
    n_rows: int
    n_coefficients: int  # of all the predictors, without the largest chain of groupings
    structure: Structure | None = None  # None for a classifier whose posterior is one Gaussian
    n_prior_hyperparameters: int = 0
    learns_dispersion: bool = False
    has_scales: bool = False  # whether it has groups, series or smooths
    has_flexible_terms: bool = False
    free_noise_level: bool = False
    has_posterior_already: bool = False  # as in an update, which the mode alone can't continue

    @property
    def takes_mode(self) -> bool:
        is_ample = self.weight >= _ROWS_FOR_MODE or self.n_prior_hyperparameters > _MOST_INTEGRATED
        return self.has_flexible_terms and (is_ample or not self.learns_dispersion)

    @property
    def n_hyperparameters(self) -> int:
        return self.n_prior_hyperparameters + int(self.learns_dispersion)


def chosen_structure(layout: Layout, source: Source) -> Structure:
    """Return the arrangement of the coefficients, which must be known before a model has sizes.

    Large crossed groupings cost it a pass over the rows, to see how they are linked.
    """
    kind = _forced_fields[-1].get("factor")
    structure = structure_for(layout, source.sparse, kind=kind)
    information = partial(unit_information, structure, source)
    return settled_structure(structure, layout, source.sparse, information, kind is not None)


def chosen_sums(
    source: Source, previous: LevelSums | None = None, *, known: bool = False
) -> LevelSums:
    """Return a Gaussian response's sums, in the arrangement that is chosen as they are taken."""
    return sum_levels(source, previous, known=known, kind=_forced_fields[-1].get("factor"))


def frees_noise_level(n_observations: float) -> bool:
    """Say whether log σ may be a coefficient, which must be known before a model has a prior."""
    by_size = n_observations >= _ROWS_FOR_FREE_NOISE_LEVEL
    return bool(_forced_fields[-1].get("free_noise_level", by_size))


def choose_strategy(family: Family | None, sizes: Sizes, asked: str = "auto") -> Strategy:
    """Return the strategy for a model. `asked` is "auto", or the approximation that it must have.

    The family is None for a Gaussian response whose rows are summed, and so need no approximation.
    """
    forced_fields = dict(_forced_fields[-1])
    asked = forced_fields.pop("approximation", asked)
    approximation, reason = _approximation(family, sizes)
    has_choice = approximation not in (Approximation.EXACT, Approximation.MODE)
    if has_choice and asked not in ("auto", approximation):
        approximation, reason = Approximation(asked), Reason.ASKED

    structure = sizes.structure
    cells = sizes.n_coefficients**2 if structure is None else structure.cells
    n_others = sizes.n_coefficients if structure is None else structure.n_beside_innermost
    n_points = sizes.n_hyperparameters + 1
    refitting = sizes.weight * ((sizes.n_coefficients + _COST_OF_A_ROW) * n_points) ** 2
    refits = family is not None and sizes.n_hyperparameters > 0
    strategy = Strategy(
        approximation=approximation,
        reason=reason,
        starts_on_sample=structure is None and approximation is not Approximation.MODE,
        mends_overshoot=_can_mend_overshoot(family, sizes),
        longest_correction=_LONGEST_CORRECTION,
        tolerated_bias=_TOLERATED_BIAS,
        averages_others=n_others > _FEW_OTHERS * math.sqrt(sizes.weight),
        refinement=_refinement(family, sizes, approximation),
        importance_points=_importance_points(sizes),
        takes_mode=sizes.takes_mode,
        holds_sites=refits and (sizes.takes_mode or refitting > _MOST_REFITTING),
        sharp_scale=_SHARP_SCALE,
        cheap_factors=cells * n_points <= _CHEAP_CELLS,
        stops_early=sizes.weight >= _ROWS_TO_STOP_EARLY,
        most_nodes=_NODE_CELLS / cells,
        most_refits=min(max(_REFITTED_ROWS / sizes.weight, _FEWEST_REFITS), _MOST_REFITS),
        most_kept_nodes=_KEPT_CELLS // cells,
        most_informations=max(_POOLED_CELLS // cells, 1),
        copula_from=_COPULA_FROM,
    )
    if isinstance(family, Softmax) and structure is None:
        strategy = _with_closer_evidence(strategy, len(family.coding), sizes)
    # These two were settled, and forced, as the model was built.
    forced_fields["factor"] = "dense" if structure is None else structure.kind
    forced_fields["free_noise_level"] = sizes.free_noise_level
    return replace(strategy, **forced_fields)


def _approximation(family: Family | None, sizes: Sizes) -> tuple[Approximation, Reason]:
    """Return the approximation that "auto" stands for, and why."""
    if family is None:
        return Approximation.EXACT, Reason.GAUSSIAN_RESPONSE
    can_take_mode = sizes.structure is None and not sizes.has_posterior_already
    if can_take_mode and sizes.n_coefficients > WIDEST_POSTERIOR:
        return Approximation.MODE, Reason.TOO_WIDE
    if not isinstance(family, Tiltable):
        return Approximation.CORRECTED, Reason.NO_EP
    # Shrunk so hard, a flexible term's many columns are few unknowns, and need no EP.
    is_small = sizes.weight <= _MOST_EP_WEIGHT and sizes.n_coefficients <= _MOST_EP_COEFFICIENTS
    if is_small and not (sizes.takes_mode and sizes.weight >= _ROWS_FOR_MODE):
        return Approximation.EP, Reason.SMALL_MODEL
    if family.response.whole and sizes.weight < _MOST_WEIGHT_WITH_FEW_FOR_EACH:
        structure = sizes.structure
        if structure and sizes.weight < _ROWS_FOR_EACH_EFFECT * structure.n_innermost_effects:
            return Approximation.EP, Reason.SMALL_GROUPS
        n_columns = sizes.n_coefficients if structure is None else structure.n_columns
        if sizes.weight < _ROWS_FOR_EACH_COLUMN * n_columns and not sizes.takes_mode:
            return Approximation.EP, Reason.FEW_ROWS_FOR_EACH
        if isinstance(family.link, Edged) and sizes.n_coefficients <= _MOST_EP_COEFFICIENTS:
            return Approximation.EP, Reason.LINK_HAS_EDGE
    if sizes.weight > _MOST_EP_WEIGHT:
        return Approximation.CORRECTED, Reason.MANY_ROWS
    return Approximation.CORRECTED, Reason.MANY_COEFFICIENTS


def _can_mend_overshoot(family: Family | None, sizes: Sizes) -> bool:
    """Say whether the loss can be averaged over a Gaussian. For classes that takes one node."""
    if isinstance(family, Softmax):
        return not sizes.has_scales and not sizes.n_hyperparameters
    return not sizes.has_scales and isinstance(family, Averageable)


def _refinement(family: Family | None, sizes: Sizes, approximation: Approximation) -> Refinement:
    """Choose the step that gives a small posterior, under a fixed prior, more than two moments."""
    if family is None or sizes.n_prior_hyperparameters:
        return Refinement.NONE
    if approximation is Approximation.EP and isinstance(family.link, Edged):
        # Near an edge, the sites of a few like events leave the posterior's sd a tenth too small,
        # and the quadrature of its third cumulants would reach past the edge.
        is_few = sizes.weight <= _SAMPLED_ROWS / _importance_points(sizes)
        is_narrow = sizes.n_coefficients <= _MOST_SAMPLED_COEFFICIENTS
        has_groups = sizes.structure is not None and sizes.structure.n_levels
        return Refinement.IMPORTANCE if is_few and is_narrow and not has_groups else Refinement.NONE
    if sizes.structure is None:
        return Refinement.NONE
    if approximation is Approximation.EP and not family.log_concave:
        is_small = sizes.n_coefficients <= _MOST_SKEWED_COEFFICIENTS
        return Refinement.SKEW if is_small else Refinement.NONE
    if approximation is not Approximation.CORRECTED or not isinstance(family, JointFamily):
        return Refinement.NONE
    most_weight = _SAMPLED_ROWS / _importance_points(sizes)
    if isinstance(family, DistributionalFamily) and family.is_gaussian:
        most_weight = min(most_weight, _PLENTY_FOR_EACH * sizes.n_coefficients)
    is_small = sizes.n_coefficients <= _MOST_SAMPLED_COEFFICIENTS and sizes.weight <= most_weight
    return Refinement.IMPORTANCE if is_small and not family.costly_density else Refinement.NONE


def _importance_points(sizes: Sizes) -> int:
    is_narrow = sizes.n_coefficients <= _MOST_COEFFICIENTS_FOR_FEW_POINTS
    return _FEW_POINTS if is_narrow else _MANY_POINTS


def _with_closer_evidence(strategy: Strategy, n_classes: int, sizes: Sizes) -> Strategy:
    """Allow those improvements on Laplace's evidence that a model of classes can afford."""
    if strategy.approximation is not Approximation.CORRECTED:
        return strategy
    if sizes.weight > _MOST_WEIGHT_FOR_CLOSER_EVIDENCE:
        return strategy
    cells = max(sizes.weight, sizes.n_rows) * n_classes
    is_narrow = sizes.n_coefficients <= _MOST_COEFFICIENTS_FOR_LARGE_SERIES
    return replace(
        strategy,
        evidence_series=cells * sizes.n_coefficients**3 <= _MOST_SERIES_WORK,
        samples_large_series=is_narrow and cells <= _MOST_CELLS_FOR_LARGE_SERIES,
        samples_variational=cells * sizes.n_coefficients <= _MOST_WORK_FOR_VARIATIONAL,
    )


def after_failed_ep(strategy: Strategy) -> Strategy:
    """Return the strategy to fall back on where expectation propagation did not settle."""
    corrected = strategy.using(Approximation.CORRECTED, Reason.EP_FAILED)
    return replace(corrected, refinement=Refinement.NONE)


def with_quadrature(strategy: Strategy, weight: float, n_points: int) -> Strategy:
    """Return the strategy for thin levels, each of which takes a rule of so many points.

    Sites can't be held here: they would hide how the slopes grow with the grouping's sd.
    """
    affordable = max(_QUADRATURE_ROWS / weight / n_points, _FEWEST_REFITS)
    return replace(
        strategy.using(Approximation.QUADRATURE, Reason.THIN_LEVELS),
        holds_sites=False,
        most_refits=min(strategy.most_refits, affordable),
    )
