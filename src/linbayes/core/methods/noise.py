"""A Gaussian response whose log σ has a formula too: one latent model of two linear predictors."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from linbayes.core.families.gaussian import Gaussian, GaussianNoise
from linbayes.core.fits.regression import ResponseFit
from linbayes.core.fits.scaled import ScaledFit
from linbayes.core.latent.gaussian_scales import require_replicates
from linbayes.core.methods.latent import (
    LatentModel,
    default_prior,
    placed,
    scaled_fit,
    summarise_columns,
)
from linbayes.core.methods.method import require_one_response
from linbayes.core.posterior.conditionals import Conditionals
from linbayes.core.posterior.factored import Factored
from linbayes.core.posterior.scales import Scales
from linbayes.core.priors.learned import weak_prior
from linbayes.core.priors.stated import Prior
from linbayes.core.summaries.blocks import Block, Source
from linbayes.core.summaries.layout import Layout
from linbayes.core.summaries.level_sums import ColumnSummary
from linbayes.core.summaries.structure import BlockStructure
from linbayes.errors import InputError, counted

LABEL = "noise: "


def noise_rows(precisions: bool, block: Block) -> Block:
    """In the design of log σ, with each row's count."""
    assert block.noise is not None
    return replace(block.noise, y=np.zeros(len(block)), weight=None if precisions else block.weight)


def _precisions_as_offsets(block: Block) -> Block:
    if block.weight is None or block.noise is None:
        return block
    return replace(
        block, weight=None, further=(replace(block.noise, offset=np.log(block.weight) / -2),)
    )


def require_rows(layout: Layout, n: float) -> None:
    assert layout.noise is not None
    require_one_response(layout, "A model of the noise")
    require_replicates(layout, n)
    if n <= len(layout.terms) + len(layout.noise.terms):
        raise InputError(
            f"{counted(n, 'row')} is too few for {len(layout.terms)} coefficients of the mean and "
            f"{len(layout.noise.terms)} of the noise."
        )


def summarise_noise(source: Source, precisions: bool) -> ColumnSummary:
    assert source.layout.noise is not None
    rows = source.map(partial(noise_rows, precisions))
    return summarise_columns(replace(rows, layout=source.layout.noise, sparse=False))


def fit_with_noise(source: Source, stated: Prior | None, precisions: bool) -> ScaledFit:
    layout, source = source.layout, source.kept()
    assert layout.noise is not None
    require_one_response(layout, "A model of the noise")
    columns, own = summarise_columns(source), summarise_noise(source, precisions)
    require_rows(layout, own.moments.weight)
    mean = default_prior(Gaussian(), layout, columns, stated, source.sparse, own.moments.weight)
    noise = placed(weak_prior(own.moments, layout.noise.plain, None), layout.noise, own, False)
    priors = [mean, noise := replace(noise, label=LABEL)]
    # Precisions have units of their own, so this is for a row of average weight.
    family = GaussianNoise(mean.unit * math.sqrt(columns.moments.weight / own.moments.weight))
    rows = source.map(_precisions_as_offsets) if precisions else source
    model = LatentModel.under(family, rows, priors, "corrected")
    found = model.integrated()

    # Given the scales, the two predictors are uncorrelated, so each can keep its own posterior.
    joint, structure = found.posterior, BlockStructure.of(layout.noise, False)
    first, second = cast(Conditionals, joint.nodes).split(len(layout.groups) + 1)
    ones, edf = np.ones(len(joint.weights)), found.scales.edf
    of_noise = Factored(structure, joint.weights, ones, second)
    centred = of_noise.mean.border[0]
    own_edf = {name.removeprefix(LABEL): v for name, v in edf.items() if name.startswith(LABEL)}
    noise_fit = ScaledFit(
        noise.shift,
        (ResponseFit(centred, layout.noise.raw(centred, noise.shift), {}, of_noise),),
        None,
        scales=Scales(np.ones(1), np.ones((1, 1)), np.ones(1), own_edf, {}),
        n_rows=own.moments.n_rows,
        weight=own.moments.weight,
    )
    sigma = math.exp(centred[0] + (own.means(layout.noise) - noise.shift) @ centred[1:])
    problem = replace(model.problem, family=Gaussian(), unit=sigma, learns_dispersion=False)
    mean_edf = {name: value for name, value in edf.items() if not name.startswith(LABEL)}
    scales = replace(found.scales, edf=mean_edf, shares=found.shares(problem))
    of_mean = replace(found, posterior=replace(joint, dispersions=ones, nodes=first), scales=scales)
    fit = scaled_fit(problem, of_mean, noise=noise_fit, method="corrected", precisions=precisions)
    stats = {"sigma": sigma, "log_evidence": found.log_evidence + math.log(2)}  # dσ²/σ² = 2 d log σ
    return replace(fit, responses=(replace(fit.responses[0], stats=stats),), moments=None)
