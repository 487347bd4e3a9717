"""The responses as they would be with other predictors held: partial residuals plus the fit."""

from __future__ import annotations

import numpy as np

from linbayes.common.arrays import Vector, or_one
from linbayes.common.columns import Chunk
from linbayes.core.fits.fit import of_numbers
from linbayes.core.summaries.blocks import Block
from linbayes.model.predicting.request import Request


def adjusted_responses(
    request: Request, rows: Chunk, typical: Block, outcome: int
) -> Vector | None:
    """Move each row's response by what the model makes of the change from `rows` to `typical`.

    The outcomes of two classes stay where they are. Censored rows, and those of more classes,
    have no height to draw, and give None.
    """
    design, fit = request.state.design, request.state.fit
    if design.classes:
        return design.observed_share(rows) if len(design.classes) == 2 else None
    if design.censored:
        return None
    y = design.response(rows)
    as_seen = design.encode(rows)
    family = request.state.method.response_family
    if family.link.linear and "noise" not in design.further:
        return request.as_response((y + fit.predict(typical) - fit.predict(as_seen))[:, outcome])
    # A ratio of means would blow up the rows that expect little, and leave every zero at zero.
    # So each row keeps its standardised residual.
    before, after = (of_numbers(fit).predictives(block)[outcome] for block in (as_seen, typical))
    sd_ratios = np.nan_to_num(after.std() / or_one(before.std()), nan=1.0, posinf=1.0)
    moved = after.mean + (y[:, outcome] - before.mean) * sd_ratios
    return request.as_response(np.clip(moved, family.response.low, family.response.high))


def dots_name(*, adjusted: bool) -> str:
    return "Data, adjusted" if adjusted else "Data"
