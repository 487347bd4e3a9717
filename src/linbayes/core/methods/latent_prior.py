"""The prior of a latent model's first predictor: the default, or one that the user states."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from linbayes.core.factors.structure import MOST_DENSE_COLUMNS
from linbayes.core.families.family import Family
from linbayes.core.methods.default_rules import n_basis_columns
from linbayes.core.methods.response_summary import ResponseSummary, summarise_response
from linbayes.core.methods.wider_prior import kept_apart
from linbayes.core.priors.default import SLOPE_SD
from linbayes.core.priors.learned import (
    SHARED_SCALE,
    DensePrior,
    PredictorPrior,
    weak_prior,
    with_one_scale,
)
from linbayes.core.priors.stated import Prior, prior_positions
from linbayes.core.priors.unbounded import narrowed
from linbayes.core.solvers.likelihood import needed_shift
from linbayes.core.summaries.blocks import Source
from linbayes.core.summaries.layout import Layout
from linbayes.core.summaries.level_sums import ColumnSummary
from linbayes.errors import InputError

_FEWEST_SHARING = 3  # columns, from which the default may learn one scale for them all


def summarise_columns(source: Source) -> ColumnSummary:
    """Return the moments of the columns and the response, in one pass over the rows."""
    return source.fold(partial(ColumnSummary.of, source.layout), ColumnSummary.merge)


def constant_response(layout: Layout) -> InputError:
    return InputError(
        f"{layout.outcomes[0]} is constant, or has only one sample, so there is no scatter to "
        "model."
    )


def prior_for_rows(
    family: Family,
    source: Source,
    stated: Prior | None,
    response: ResponseSummary | None = None,
    *,
    learn_bases: bool = True,
) -> PredictorPrior:
    """Return the prior of the mean's predictor: the `stated` one, or else the default.

    Classifiers pass `response`, which is otherwise computed from the rows. With `learn_bases`, the
    default gives each basis term a scale to learn.
    """
    layout = source.layout
    columns = summarise_columns(source)
    response = response or summarise_response(family, source, columns)
    plain = _plain_prior(family, layout, columns, stated, response, learn_bases)
    if stated is None and _shares_one_scale(family, layout, response.n_informative):
        plain = with_one_scale(plain, level=layout.intercept)
        shared = with_smooths_and_shift(plain, layout, columns, source.sparse, response.size)
        return with_skewed_apart(shared, source, response.n_informative)
    if stated is None and response.informative is not None:
        plain = narrowed(plain, source, columns.moments, response.informative)
    return with_smooths_and_shift(plain, layout, columns, source.sparse, response.size)


def with_skewed_apart(
    prior: PredictorPrior, source: Source, n_informative: float
) -> PredictorPrior:
    """Move skewed columns from the shared scale to the weak prior, which can be widened."""
    dense = prior.dense
    is_shared = np.array([owner == SHARED_SCALE for owner in dense.owners], bool)
    if not is_shared.any():
        return prior
    is_apart = is_shared.copy()
    is_apart[is_shared] = kept_apart(source, prior.shift, dense.basis[1:, is_shared], n_informative)
    pairs = zip(is_apart, dense.owners, strict=True)
    owners = tuple(None if apart else owner for apart, owner in pairs)
    basis = dense.basis * np.where(is_apart, SLOPE_SD, 1.0)
    return replace(prior, dense=replace(dense, basis=basis, owners=owners))


def _plain_prior(
    family: Family,
    layout: Layout,
    columns: ColumnSummary,
    stated: Prior | None,
    response: ResponseSummary,
    learn_bases: bool,
) -> DensePrior:
    """Return the prior of the intercept and the plain slopes, about the columns' means.

    The plain slopes are those of the columns that come before the smooths'.
    """
    if not response.size:
        raise constant_response(layout)
    level, level_sd = response.level or (0.0, family.link.intercept_sd)
    prior = weak_prior(
        columns.moments,
        layout.plain,
        stated,
        size=response.size,
        intercept_sd=level_sd,
        learn_bases=learn_bases and stated is None,
        n_informative=response.n_informative,
    )
    names_intercept = stated is not None and 0 in prior_positions(stated, layout.plain)
    if family.link.linear and not prior.precision.all():
        level = columns.moments.mean[-1]  # the intercept is flat, so its mean may save digits
    elif names_intercept or not level or not layout.intercept:
        return prior
    return replace(prior, mean=np.append(level, prior.mean[1:]))


def _shares_one_scale(family: Family, layout: Layout, n_informative: float) -> bool:
    """Say whether the slopes under a log link learn one scale, because the rows are few.

    Each direction that the rows leave to the weak prior multiplies a new row's mean by about 20.
    """
    n_weak = layout.n_plain - n_basis_columns(layout)
    return family.link.mean_can_diverge and n_weak >= _FEWEST_SHARING and 2 * n_weak > n_informative


def with_smooths_and_shift(
    plain: DensePrior, layout: Layout, columns: ColumnSummary, sparse: bool, unit: float = 1.0
) -> PredictorPrior:
    """Add the smooths' priors, and move the whole to a shift that leaves sparse columns sparse."""
    n_plain = layout.n_plain
    centre = columns.means(layout) if layout.intercept else np.zeros(layout.n_slopes)
    shift = np.zeros(layout.n_slopes)
    shift[:n_plain] = centre[:n_plain]
    if sparse and layout.n_slopes > MOST_DENSE_COLUMNS:
        sd = columns.moments.sd[:n_plain]
        shift[:n_plain] = needed_shift(centre[:n_plain], sd, everything=False)
    return PredictorPrior(plain.completed(layout, shift - centre), layout, columns, shift, unit)
