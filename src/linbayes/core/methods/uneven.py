"""What a Gaussian response with `noise=` adds to the fit that every family shares: precisions."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

import numpy as np

from linbayes.core.families.gaussian import Gaussian
from linbayes.core.families.normal import Normal
from linbayes.core.fits.compound import CompoundFit
from linbayes.core.latent.gaussian_scales import require_replicates
from linbayes.core.latent.problem import needs_proper_noise
from linbayes.core.methods.compound import CompoundModel
from linbayes.core.methods.method import require_one_response
from linbayes.core.priors.stated import Prior
from linbayes.core.summaries.blocks import Block, Source
from linbayes.core.summaries.layout import Layout
from linbayes.errors import InputError, counted

_MANY_ROWS = 200  # from which log σ is so nearly Gaussian that it needs no nodes of its own


def require_rows(layout: Layout, n: float) -> None:
    """Refuse rows that are too few for the mean and the noise."""
    assert layout.noise is not None
    require_one_response(layout, "A model of the noise")
    require_replicates(layout, n)
    if n <= len(layout.terms) + len(layout.noise.terms):
        raise InputError(
            f"{counted(n, 'row')} is too few for {len(layout.terms)} coefficients of the mean and "
            f"{len(layout.noise.terms)} of the noise."
        )


def fit_uneven(name: str, source: Source, stated: Prior | None, precisions: bool) -> CompoundFit:
    """Return the posterior. Weights that are precisions divide the variance of `noise=`."""
    n_rows, weight = source.total(_rows_and_weight)
    n = n_rows if precisions else weight
    require_rows(source.layout, n)
    typical = weight / n  # precisions have units of their own, which the prior mustn't see
    if precisions:
        source = source.map(partial(_precisions_as_offsets, typical)).kept()
    free_level = n >= _MANY_ROWS and not needs_proper_noise(source.layout, n / 2)
    model = CompoundModel(name, Normal(), Normal(), source, free_level)
    fit = model.posterior(stated, "auto", typical)
    fit = fit.with_statistics([{"sigma": fit.responses[0].stats["sigma"] * math.sqrt(typical)}])
    return replace(fit, family=Gaussian(), precisions=precisions, weight=weight)


def _rows_and_weight(block: Block) -> tuple[int, float]:
    return len(block), block.total_weight


def _precisions_as_offsets(typical: float, block: Block) -> Block:
    if block.weight is None or block.noise is None:
        return block
    noise = replace(block.noise, offset=np.log(typical / block.weight) / 2, weight=None)
    return replace(block, weight=None, further=(noise,))
