"""Cox's proportional hazards regression, by maximum partial likelihood."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from scipy.special import chdtrc

from linbayes.common.arrays import Matrix, Vector, dense
from linbayes.common.notices import dependent_columns
from linbayes.core.families.piecewise import Hazard
from linbayes.core.fits.hazards import CoxBaseline
from linbayes.core.fits.history import History
from linbayes.core.fits.regression import RegressionFit, ResponseFit
from linbayes.core.linalg.factor import invert
from linbayes.core.methods.event_counts import count_events
from linbayes.core.methods.finite import FlatDesign
from linbayes.core.methods.hazards import HazardMethod, last_times
from linbayes.core.methods.laplace import likelihood_statistics
from linbayes.core.methods.latent_prior import summarise_columns
from linbayes.core.methods.method import refuse_update
from linbayes.core.posterior.shared_basis import SharedBasis
from linbayes.core.predictive.cox import StepBaseline
from linbayes.core.solvers.newton import newton
from linbayes.core.solvers.partial_likelihood import PartialLikelihood, RiskEvaluation
from linbayes.core.summaries.blocks import Block, Source
from linbayes.core.summaries.bounds import ROUNDING
from linbayes.core.summaries.concordance import concordance
from linbayes.core.summaries.layout import Layout
from linbayes.core.summaries.risk_sets import FARTHEST, RiskSets, RiskSums
from linbayes.errors import InputError
from linbayes.parallel.parts import LocalParts

MOST_CELLS = 50_000_000  # rows × (columns + 5), which the fit holds in memory
_MOST_STEPS = 60  # of Newton's method
_DECREMENT = 4e-10  # the relative Newton decrement at which it stops
_OFF_CENTRE = 10.0  # a log hazard ratio of the mean row to the median one, past which it is far

_Entry = TypeVar("_Entry", bound=np.generic)


class _Maximum(NamedTuple):
    """Where the search for the maximum of the partial likelihood ended."""

    slopes: Vector
    sums: RiskSums  # at those slopes
    factor: Matrix  # the upper Cholesky factor of the observed information
    null_log_likelihood: float  # with all the slopes at 0
    converged: bool


@dataclass(frozen=True)
class Cox(HazardMethod):
    """The `cox` model. It leaves the baseline free, and needs all its rows in memory."""

    with_scales = ("bayes-hazard",)

    def centres_powers(self, layout: Layout) -> bool:
        return True

    def describe(self, fit: RegressionFit, layout: Layout) -> list[str]:
        return [
            *super().describe(fit, layout),
            "The likelihood is the partial one, with Efron's rule for ties.",
        ]

    def fit(self, source: Source, previous: RegressionFit | None = None) -> RegressionFit:
        """Estimate the slopes, their covariance, and each stratum's cumulative baseline hazard.

        The search runs in whitened columns, (x - median) @ basis, which leave out any dependent
        directions. The intercept only takes the mean offset out of η.
        """
        if previous is not None:
            raise refuse_update(self.name, "the order of the events is")
        layout = source.layout
        rows = _in_memory(source)
        assert rows.bounds is not None
        source = replace(source, parts=LocalParts.of([rows]))
        counts = count_events(source)
        design = FlatDesign(summarise_columns(source).moments, layout, source=source)
        basis = design.span.basis * math.sqrt(design.moments.weight)
        # One far row can drag the mean so far that every other row's risk would overflow.
        median = np.median(rows.x, axis=0)
        weight = rows.weighted(np.ones(len(rows)))
        n_strata = len(layout.strata) or 1
        sets = RiskSets.of((rows.x - median) @ basis, rows.bounds, rows.stratum, n_strata, weight)
        offset = rows.plus_offset(np.zeros(len(rows)))
        mean_offset = weight @ offset / weight.sum()

        history = History()
        maximum = _maximise(sets, offset - mean_offset, history)
        centred = np.append(-mean_offset, basis @ maximum.slopes)
        root = np.pad(basis @ invert(maximum.factor), ((1, 0), (0, 0)))
        sds = design.moments.sd[: layout.n_slopes]
        if not maximum.converged and np.abs(maximum.sums.eta).max() > FARTHEST - 1:
            # Only the range of a float has stopped the column with the largest effect.
            root[1 + np.abs(centred[1:] * sds).argmax()] = np.inf
        design.require_finite(self.name, root, 1.0, converged=maximum.converged)
        stats = counts | _statistics(maximum, rows, counts["n_events"])
        notices = history.notices(maximum.converged, "Try bayes-hazard.")
        if design.span.directions is not None:
            notices.append(dependent_columns(np.array(layout.names)[design.span.dependent]))

        to_columns = dense(np.linalg.pinv(basis * sds[:, None])) * sds  # from the whitened ones
        centre, sums = _reference_row(maximum, design.centre, median, basis, to_columns)
        baselines = _baselines(sums, to_columns, last_times(source))
        row_gradients = sums.row_gradients().in_columns(to_columns) if self.sandwiched else None
        posterior = SharedBasis.single(root, 1.0, math.inf, design.null_space)
        return RegressionFit(
            centre,
            responses=(ResponseFit(centred, layout.raw(centred, centre), stats, posterior),),
            moments=None,
            family=Hazard(),
            outcome=CoxBaseline(baselines, row_gradients),
            method="maximum partial likelihood",
            n_rows=len(rows),
            weight=float(weight.sum()),
            notices=tuple(notices),
            classical=True,
        )


def _in_memory(source: Source) -> Block:
    """Gather all the rows into one dense block, or refuse them if they are too many."""
    n_columns = source.layout.n_slopes
    cells_in_row = n_columns + 5

    def merge(left: list[Block], right: list[Block]) -> list[Block]:
        if sum(map(len, left + right)) * cells_in_row > MOST_CELLS:
            raise InputError(
                f"cox holds its rows in memory, and with {n_columns:,} columns the limit is "
                f"{MOST_CELLS // cells_in_row:,} rows. bayes-hazard takes any number."
            )
        return left + right

    # The outer merge checks a source of one block too.
    blocks = merge(source.fold(lambda block: [block], merge), [])
    return Block(
        x=np.concatenate([dense(block.read()) for block in blocks]),
        y=np.concatenate([block.y for block in blocks]),
        weight=_joined([block.weight for block in blocks]),
        offset=_joined([block.offset for block in blocks]),
        bounds=_joined([block.bounds for block in blocks]),
        strata=_joined([block.strata for block in blocks]),
    )


def _joined(arrays: list[NDArray[_Entry] | None]) -> NDArray[_Entry] | None:
    """Concatenate a field that either all the blocks have, or none."""
    present = [array for array in arrays if array is not None]
    return np.concatenate(present) if present else None


def _maximise(sets: RiskSets, offset: Vector, history: History) -> _Maximum:
    """Maximise the partial likelihood by Newton's method, from slopes of 0."""
    objective = PartialLikelihood(sets, offset, sets.at(offset))
    optimum = newton(objective, np.zeros(len(sets.columns) - 1), history, _DECREMENT, _MOST_STEPS)
    last = optimum.evaluation
    assert isinstance(last, RiskEvaluation) and optimum.factor is not None
    null = objective.null.log_likelihood
    return _Maximum(last.point, last.sums, optimum.factor, null, optimum.converged)


def _statistics(maximum: _Maximum, rows: Block, n_events: float) -> dict[str, float]:
    """Return the likelihood's statistics, the concordance, and the test that all slopes are 0."""
    assert rows.bounds is not None
    log_likelihood = maximum.sums.log_likelihood
    n_slopes = len(maximum.slopes)
    statistic = max(2 * (log_likelihood - maximum.null_log_likelihood), 0.0)
    weight = maximum.sums.sets.weight
    return likelihood_statistics(log_likelihood, n_slopes, n_events) | {
        "concordance": concordance(maximum.sums.eta, rows.bounds, rows.stratum, weight),
        "lr_statistic": statistic,
        "lr_df": n_slopes,
        "lr_p_value": float(chdtrc(n_slopes, statistic)) if n_slopes else math.nan,
    }


def _reference_row(
    maximum: _Maximum, mean: Vector, median: Vector, basis: Matrix, to_columns: Matrix
) -> tuple[Vector, RiskSums]:
    """Return the row whose hazard is to be the baseline, and the risk sums about that row.

    It is the mean row, unless that is far from the median one, about which the search ran.
    """
    shift = (median - mean) @ basis
    log_ratio = shift @ maximum.slopes
    if abs(log_ratio) > _OFF_CENTRE:
        return mean + shift @ to_columns, maximum.sums
    sets = maximum.sums.sets
    about_mean = replace(sets, columns=sets.columns + np.append(0.0, shift)[:, None])
    return mean, about_mean.at(maximum.sums.eta + log_ratio)


def _baselines(sums: RiskSums, to_columns: Matrix, longest: Vector) -> tuple[StepBaseline, ...]:
    """Return each stratum's cumulative baseline hazard, as Breslow's with Efron's rule for ties.

    In the notation of `risk_sets`, an event time adds Σ c / S to the hazard, Σ c / S² to its
    variance, and Σ c m / S to minus its gradient in the slopes.
    """
    events = sums.sets.times
    steps = np.vstack([sums.efron(0, 1), sums.efron(0, 2), to_columns.T @ sums.means(0, 1)])
    by_stratum = np.split(events.running(steps), events.edges[1:-1], axis=1)
    return tuple(
        StepBaseline(
            times,
            hazards=totals[0],
            variances=totals[1],
            slopes=totals[2:].T,
            last=last,
            rounding=ROUNDING,
        )
        for times, totals, last in zip(events.times, by_stratum, longest.tolist(), strict=True)
    )
