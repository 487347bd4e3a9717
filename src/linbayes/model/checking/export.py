"""`to_arviz`: draws, simulated responses and pointwise log likelihoods, in ArviZ's layout."""

from __future__ import annotations

from importlib import import_module
from typing import Any

import numpy as np
from scipy.special import betaln, xlogy

from linbayes.core.common import checks
from linbayes.core.common.columns import Chunk
from linbayes.core.common.notices import Notice, announce
from linbayes.core.fits.fit import ClassLabels, linear
from linbayes.core.inference.simulation import Simulation
from linbayes.core.linalg.arrays import Array, Matrix
from linbayes.core.summaries.blocks import one_response
from linbayes.errors import InputError, counted
from linbayes.formula.design import Design
from linbayes.model.checking.residuals import observed
from linbayes.model.checking.scoring import labelled_rows
from linbayes.model.predicting.draws import simulated, simulation_for, trials_of
from linbayes.model.predicting.request import Request
from linbayes.model.sampling import all_rows
from linbayes.model.state import State
from linbayes.model.subjects.spans import one_row_each, subject_numbers, summed_by_subject
from linbayes.sources.tables import Table

_CHAINS = 4  # the draws are independent, but ArviZ's diagnostics want several chains
_MOST_CELLS = 1e8


def _posterior(state: State, simulation: Simulation, n: int, entropy: int) -> dict[str, Array]:
    layout, predictor = state.layout, simulation.predictor
    weights = predictor.of_raw(layout, np.eye(layout.n_slopes + 1)[layout.reported])
    values = simulation.coefficients @ weights[:, : predictor.centred.size].T
    by_term = values.reshape(n, -1, len(layout.terms)).T
    found = {
        t: own[0] if len(own) == 1 else own.T for t, own in zip(layout.terms, by_term, strict=True)
    }
    # From the same seed, the scales are those of the same draws.
    fit = state.fit
    if predictor.kept is not None:
        fit = linear(fit).of_levels(predictor.kept)
    for name, own in fit.sample(layout, n, np.random.default_rng(entropy)).items():
        if name not in found and not isinstance(own, ClassLabels):
            found[name] = own[:: len(own) // n]
    return found


def _log_likelihood(
    state: State, design: Design, simulation: Simulation, rows: Chunk, weights: str | None
) -> Matrix:
    if (size := trials_of(state, rows)) is None:
        block = design.encode(rows, weights, labelled=True)
        found = simulation.log_likelihood(
            state.fit, block if design.classes else one_response(block, 0)
        )
    else:
        chances = simulation.chances(design.encode(rows))
        wins = (design.observed_share(rows) * size)[:, None]
        losses = size[:, None] - wins
        ways = -np.log1p(size[:, None]) - betaln(wins + 1, losses + 1)
        found = ways + xlogy(losses, chances[0]) + xlogy(wins, chances[1])
    if weights is None or state.precisions or design.proportion:
        return found
    return found * np.asarray(rows.columns[weights])[:, None]


def _variable_name(name: str) -> str:
    """Avoid the names of ArviZ's axes, and the "/" by which xarray tells paths apart."""
    if name in ("chain", "draw", "row", "class"):
        return f"{name}_"
    return name.replace("/", "∕")  # the division slash, which looks the same


def to_arviz(state: State, table: Table, draws: int, seed: int | None) -> Any:
    try:
        arviz = import_module("arviz")
    except ImportError as error:
        raise InputError('to_arviz needs ArviZ, which comes with the "arviz" extra.') from error
    if not state.bayesian:
        raise InputError(
            f"to_arviz needs a Bayesian regression or logistic model, and this is {state.name}."
        )
    layout = state.layout
    size = layout.n_slopes + 1 + sum(g.n_levels * len(g.terms) for g in layout.plain_groups)
    n = _CHAINS * checks.whole_number("draws", draws, high=_MOST_CELLS / _CHAINS / size)
    usable = labelled_rows(Request(state), table)
    rows = all_rows(usable.parts, int(_MOST_CELLS / n), f"With {n:,} draws, to_arviz")
    usable.pieces(state.design, state.method.response_family).fold(len, max)  # checks the responses
    if (size_of := trials_of(state, rows)) is not None:
        rows = rows.filter(size_of > 0)
    if dropped := usable.census().n_dropped:
        announce([Notice("data", f"Left out as incomplete: {counted(dropped, 'row')}.")])
    entropy: Any = np.random.SeedSequence(seed).entropy
    rng = np.random.default_rng(entropy)
    design, simulation = simulation_for(state, rows, n, rng, every_group=True)
    name = state.layout.response if design.classes else state.layout.outcomes[0]
    logs = _log_likelihood(state, design, simulation, rows, usable.weights)
    logs, rows = summed_by_subject(subject_numbers(rows), logs), one_row_each(rows) or rows
    by_draw = {
        "posterior": _posterior(state, simulation, n, entropy),
        "posterior_predictive": {name: simulated(state, design, simulation, rows, rng)[1].T},
        "log_likelihood": {name: logs.T},
    }
    groups = {
        group: {_variable_name(k): v.reshape(_CHAINS, -1, *v.shape[1:]) for k, v in own.items()}
        for group, own in by_draw.items()
    }
    (name,) = groups["log_likelihood"]
    groups["observed_data"] = {name: observed(state, rows)}
    dims = {term: ["class"] for term, own in groups["posterior"].items() if own.ndim > 2}
    coords = {"row": rows.numbers - 1} | ({"class": list(design.classes[1:])} if dims else {})
    axes = {"coords": coords, "dims": dims | {name: ["row"]}}
    if arviz.__version__.startswith("0."):
        return arviz.from_dict(**groups, **axes)
    return arviz.from_dict(groups, **axes)
