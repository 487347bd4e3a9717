"""Refusing a fit that lies at the edge of its link's range, where coefficients lose their sense."""

from __future__ import annotations

from functools import partial

import numpy as np

from linbayes.core.families.edges import Edged
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.summaries.blocks import Block, Source
from linbayes.errors import SeparationError


def require_inside(fit: RegressionFit, source: Source) -> None:
    """Refuse a fit that gives some training row the least or the greatest mean that there is.

    A maximum there is no root of the score, so its errors are wrong. And past the edge a row's mean
    no longer moves with its terms, so in a posterior too a coefficient is no ratio or difference.
    """
    link = fit.family.link
    if not isinstance(link, Edged):
        return
    at_low, at_high = source.total(partial(_rows_at_edges, fit, link))
    if not at_low + at_high:
        return
    ends = " or ".join(end for end, count in (("0", at_low), ("1", at_high)) if count)
    noun = "mean" if fit.outcome.classes is None else "probability"
    raise SeparationError(
        f'With link="{link.name}", this fit is at the edge of its range: it gives some rows a '
        f"{noun} of {ends}, or would go past that, so its coefficients and their intervals can't "
        f"be trusted. {_remedy(fit)}"
    )


def _remedy(fit: RegressionFit) -> str:
    is_ratio = bool(fit.family.link.ratio)
    asked = "with ratio=True for the ratio" if is_ratio else "for the difference"
    remedy = f"Drop link, and ask effects {asked}, averaged over the rows."
    if fit.classical and fit.scales is not None:
        return f"{remedy} Or try the Bayesian model, which small groups push to the edge less."
    if fit.outcome.classes is None or fit.scales is not None or not is_ratio:
        return remedy
    return f'{remedy} Or fit poisson to a response of 0 and 1, with errors="robust".'


def _rows_at_edges(fit: RegressionFit, link: Edged, block: Block) -> tuple[int, int]:
    low, high = link.edges
    eta = np.concatenate([fit.linear_predictor(rows, 0) for rows in block.pieces(width=fit.width)])
    outside = eta[~link.is_inside(eta) & (block.weighted(np.ones(len(block))) > 0)]
    n_low = int((np.abs(outside - low) < np.abs(outside - high)).sum())
    return n_low, len(outside) - n_low
