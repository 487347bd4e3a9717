"""Refusing a fit that lies at the edge of its link's range, where coefficients lose their sense."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from linbayes.core.families.edges import Edged
from linbayes.core.families.links import Link
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.solvers.separation import reject_zeros_apart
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
    raise SeparationError(_at_edge(link.name, f"{noun} of {ends}", _remedy(fit)))


@contextmanager
def separation_as_edge(link: Link, source: Source) -> Iterator[None]:
    """Say that separated classes put a fit at the edge, where the link gets there at a finite η.

    Under the log link, rows with no events still have no finite maximum.
    """
    try:
        yield
    except SeparationError as error:
        if link.ratio:
            try:
                reject_zeros_apart(source, np.zeros(source.layout.n_slopes), "")
            except SeparationError:
                raise error from None
        ends = "1" if link.ratio else "0 or 1"
        remedy = _without_link(link, "Use bayes-logistic with no link")
        raise SeparationError(_at_edge(link.name, f"probability of {ends}", remedy)) from None


def _at_edge(link: str, reached: str, remedy: str) -> str:
    return (
        f'With link="{link}", this fit is at the edge of its range: it gives some rows a '
        f"{reached}, or would go past that, so its coefficients and their intervals can't be "
        f"trusted. {remedy}"
    )


def _without_link(link: Link, opening: str = "Drop link") -> str:
    asked = "with ratio=True for the ratio" if link.ratio else "for the difference"
    return f"{opening}, and ask effects {asked}, averaged over the rows."


def _remedy(fit: RegressionFit) -> str:
    is_ratio, remedy = bool(fit.family.link.ratio), _without_link(fit.family.link)
    if fit.classical and fit.scales is not None:
        return f"{remedy} Or try the Bayesian model, which small groups push to the edge less."
    if fit.outcome.classes is None or fit.scales is not None or not is_ratio:
        return remedy
    return f'{remedy} Or fit poisson to a response of 0 and 1, with errors="robust".'


def _rows_at_edges(fit: RegressionFit, link: Edged, block: Block) -> tuple[int, int]:
    low, high = link.edges
    pieces = block.pieces(width=fit.width)
    if fit.n_predictors > 1:  # the second is a Tweedie's power
        eta = np.concatenate([fit.joint.eta(rows)[0] for rows in pieces])
    else:
        eta = np.concatenate([fit.linear_predictor(rows, 0) for rows in pieces])
    outside = eta[~link.is_inside(eta) & (block.weighted(np.ones(len(block))) > 0)]
    n_low = int((np.abs(outside - low) < np.abs(outside - high)).sum())
    return n_low, len(outside) - n_low
