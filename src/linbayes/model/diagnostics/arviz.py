"""`to_arviz`: draws, simulated responses and pointwise log likelihoods, in ArviZ's layout."""

from __future__ import annotations

from importlib import import_module
from typing import Any, cast

import numpy as np

from linbayes.common import checks
from linbayes.common.arrays import Array
from linbayes.common.notices import Notice, announce
from linbayes.core.fits.fit import ClassLabels, linear
from linbayes.core.inference.simulation import Simulation
from linbayes.errors import InputError, counted
from linbayes.io.tables import Table
from linbayes.model.data.subsample import all_rows
from linbayes.model.predicting.draws import simulated, simulation_for
from linbayes.model.predicting.request import Request
from linbayes.model.scoring.evaluation import labelled_rows
from linbayes.model.state import State
from linbayes.model.subjects.spans import one_row_each, subject_numbers, summed_by_subject

_CHAINS = 4  # the draws are independent, but ArviZ's diagnostics want several chains
_MOST_CELLS = 1e8


def _posterior(state: State, simulation: Simulation, n: int, entropy: int) -> dict[str, Array]:
    """Return the draws of each coefficient and hyperparameter: (draws,), or (draws, classes)."""
    layout, predictor = state.layout, simulation.predictor
    to_reported = predictor.of_raw(layout, np.eye(layout.n_slopes + 1)[layout.reported])
    coefficients = simulation.coefficients @ to_reported[:, : predictor.centred.size].T
    by_term = coefficients.reshape(n, -1, len(layout.terms)).T
    draws = {
        term: by_class[0] if len(by_class) == 1 else by_class.T
        for term, by_class in zip(layout.terms, by_term, strict=True)
    }
    if predictor.is_curved:
        from linbayes.model.questions.curves import reported_draws

        draws = reported_draws(state, simulation.coefficients)
    # From the same seed, the hyperparameters are those of the same draws.
    fit = state.fit
    if predictor.kept is not None:
        fit = linear(fit).of_levels(predictor.kept)
    for name, column in fit.sample(layout, n, np.random.default_rng(entropy)).items():
        if name not in draws and not isinstance(column, ClassLabels):
            draws[name] = column[:: len(column) // n]
    return draws


def _in_chains(variables: dict[str, Array]) -> dict[str, Array]:
    """Split the first axis, of draws, into chains and the draws of each."""
    return {
        _variable_name(name): draws.reshape(_CHAINS, -1, *draws.shape[1:])
        for name, draws in variables.items()
    }


def _variable_name(name: str) -> str:
    """Avoid the names of ArviZ's axes, and the "/" by which xarray tells paths apart."""
    if name in ("chain", "draw", "row", "class"):
        return f"{name}_"
    return name.replace("/", "∕")  # the division slash, which looks the same


def to_arviz(state: State, table: Table, draws: int, seed: int | None) -> Any:
    """Return ArviZ's container, whose type depends on its version, for these labelled rows."""
    try:
        arviz = import_module("arviz")
    except ImportError as error:
        raise InputError('to_arviz needs ArviZ, which comes with the "arviz" extra.') from error
    state.require_one_hazard()
    if not state.bayesian:
        raise InputError(
            f"to_arviz needs a Bayesian regression or logistic model, and this is {state.name}."
        )
    layout = state.layout
    if layout.visits:
        raise InputError(
            f"to_arviz gives each row a likelihood of its own, which {layout.visits.name} rules "
            "out. For draws, use sample, and to leave subjects out, use validate."
        )
    size = layout.n_slopes + 1 + sum(g.n_levels * len(g.terms) for g in layout.plain_groups)
    n = _CHAINS * checks.whole_number("draws", draws, high=_MOST_CELLS / _CHAINS / size)
    request = Request(state)
    response, usable = request.response, labelled_rows(request, table)
    rows = all_rows(usable.parts, int(_MOST_CELLS / n), f"With {n:,} draws, to_arviz")
    usable.pieces(state.design, state.method.response_family).fold(len, max)  # checks the responses
    rows = response.with_a_response(rows)
    if dropped := usable.census().n_dropped:
        announce([Notice("data", f"Left out as incomplete: {counted(dropped, 'row')}.")])
    entropy = cast(int, np.random.SeedSequence(seed).entropy)
    rng = np.random.default_rng(entropy)
    design, simulation = simulation_for(state, rows, n, rng, every_group=True)
    logs = response.log_likelihood(simulation, design, rows, usable.weights)
    if usable.weights is not None:
        logs = logs * response.row_counts(rows, usable.weights)[:, None]
    logs = summed_by_subject(subject_numbers(rows), logs)
    rows = one_row_each(rows) or rows
    posterior = _in_chains(_posterior(state, simulation, n, entropy))
    predictive = simulated(state, design, simulation, rows, rng)[1]
    name = _variable_name(response.name)
    groups = {
        "posterior": posterior,
        "posterior_predictive": _in_chains({response.name: predictive.T}),
        "log_likelihood": _in_chains({response.name: logs.T}),
        "observed_data": {name: response.observed(rows)},
    }
    dims = {term: ["class"] for term, by_chain in posterior.items() if by_chain.ndim > 2}
    coords: dict[str, object] = {"row": rows.numbers - 1}
    if dims:
        coords["class"] = list(response.outcomes[1:])
    dims[name] = ["row"]
    if arviz.__version__.startswith("0."):
        return arviz.from_dict(**groups, coords=coords, dims=dims)
    return arviz.from_dict(groups, coords=coords, dims=dims)
