"""`explain`: what each term adds to a row's linear predictor, against the average training row."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import compress

import numpy as np

from linbayes.common.arrays import Matrix, affine
from linbayes.common.columns import Chunk, Kind
from linbayes.core.fits.fit import Columns, linear
from linbayes.core.posterior.predictor import Predictor
from linbayes.core.summaries.average import Average
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.layout import INTERCEPT
from linbayes.io.tables import Table
from linbayes.model.predicting.prediction import Prediction
from linbayes.model.predicting.request import Request
from linbayes.model.state import State


def _average(state: State, predictor: Predictor) -> Average:
    if state.average is not None:
        return state.average
    # Without a recorded average row, the summary's mean or else the centre stands for it.
    moments = linear(state.fit).moments
    slopes = predictor.centre if moments is None else moments.mean[: len(predictor.centre)]
    return Average(1.0, slopes, 0.0, np.zeros(0), ())


def contributions(state: State, predictor: Predictor, rows: Block) -> dict[str, Matrix]:
    """Return each term's part of the linear predictor, less its part in the average row.

    Each has the shape (rows, reported predictors). The baseline comes first.
    """
    design, average = state.design, _average(state, predictor)
    size = design.layout.n_slopes
    by_term: dict[str, Matrix] = {}
    reported = (predictor.contrasts @ predictor.centred).T[: size + 1]
    baseline = affine(average.slopes[None], predictor.centre[:size], reported)
    if state.ordinal:  # the cut points are beside the raw columns
        baseline -= design.layout.raw(reported, predictor.centre[:size])[0]
    # A ratio that varies with time counts by its average, which its plain term holds.
    merged = {term.node.name: term.node.children[0].name for term in design.over_time}
    merged = {name: design.within_smooths.get(x, x) for name, x in merged.items()}
    merged |= design.within_smooths
    for owner in state.layout.owners:
        columns = slice(owner.columns.start, owner.columns.stop)
        part = affine(
            rows.x[:, columns],
            average.slopes[columns],
            np.pad(reported[1:][columns], ((1, 0), (0, 0))),
        )
        name = merged.get(owner.name, owner.name)
        by_term[name] = by_term.get(name, 0.0) + part
    predictor = predictor.expecting([group.new for group in rows.groups])
    parts = zip(
        design.layout.groups, rows.groups, predictor.level_means, average.groups, strict=True
    )
    for group, level_rows, effects, typical in parts:
        if not (kept := np.array(group.labels) == "").any():
            continue
        # By class, if it has several.
        effects = effects.reshape(-1, len(typical), effects.shape[1]) * kept[:, None]
        part = (effects[:, :, level_rows.codes] * level_rows.z.T).sum(axis=1).T
        mean = np.tensordot(effects[:, :, : typical.shape[1]], typical)
        terms = " + ".join(
            "1" if term == INTERCEPT else term for term in compress(group.terms, kept)
        )
        name = group.name if group.timeline else f"({terms} | {group.name})"
        by_term[name] = part - mean
        baseline = baseline + mean
    if rows.offset is not None:
        name = " + ".join(node.name for node in design.formula.offsets)
        # Adding 0 times the baseline gives the offset a column for each predictor.
        by_term[name] = rows.offset[:, None] - average.offset + 0 * baseline
        baseline = baseline + average.offset
    taken = ("baseline", "class", "response", *(["cause"] if state.cause else []))
    by_term = {f"{name}_" if name in taken else name: part for name, part in by_term.items()}
    return {"baseline": np.repeat(baseline, len(rows), axis=0), **by_term}


@dataclass(frozen=True)
class Explanation(Prediction):
    """A prediction whose columns are the terms' contributions."""

    def kinds(self, table: Table) -> dict[str, Kind]:
        return self.request.present(self.request.state.design.predictors, table)

    def columns(self, rows: Chunk) -> tuple[Columns, int]:
        """Return the contributions, and how many lines of them each row has."""
        state = self.request.state
        if state.causes:  # each has a line, for its own log hazard
            each = [Explanation(Request(cause)).columns(rows)[0] for cause in state.causes]
            lines = {name: np.column_stack([own[name] for own in each]) for name in each[0]}
            return {name: part.ravel() for name, part in lines.items()}, len(each)
        shares = None
        if state.imputation and state.imputation.incomplete(rows).any():
            rows, shares = state.imputation.fillings(state.design, rows)
        block = state.design.encode(rows)
        by_predictor = [
            contributions(state, predictor, block) for predictor in linear(state.fit).predictors()
        ]
        parts = {
            name: np.hstack([by_term[name] for by_term in by_predictor]) for name in by_predictor[0]
        }
        if shares is not None:
            parts = {name: shares.mean(part) for name, part in parts.items()}
        return {name: part.ravel() for name, part in parts.items()}, parts["baseline"].shape[1]
