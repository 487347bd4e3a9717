"""Cox's proportional hazards regression, by maximum partial likelihood."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import block_diag
from scipy.special import chdtrc

from linbayes.common.arrays import Matrix, Vector, dense, row_squares
from linbayes.common.notices import dependent_columns
from linbayes.core.families.piecewise import Hazard
from linbayes.core.fits.hazards import CoxBaseline
from linbayes.core.fits.history import History
from linbayes.core.fits.regression import RegressionFit, ResponseFit
from linbayes.core.latent.integral import by_smooth
from linbayes.core.methods.cox_maximum import Maximum, maximise
from linbayes.core.methods.event_counts import count_events
from linbayes.core.methods.finite import UNBOUNDED, FlatDesign
from linbayes.core.methods.hazards import HazardMethod, first_entry_sentences, last_times
from linbayes.core.methods.laplace import likelihood_statistics
from linbayes.core.methods.latent_prior import summarise_columns
from linbayes.core.methods.method import refuse_update, scale_sentences
from linbayes.core.posterior.hyperparameters import Hyperparameters
from linbayes.core.posterior.shared_basis import NullSpace, SharedBasis
from linbayes.core.predictive.cox import StepBaseline
from linbayes.core.priors.learned import DensePrior
from linbayes.core.summaries.blocks import Block, Source
from linbayes.core.summaries.bounds import ROUNDING
from linbayes.core.summaries.concordance import RiskShifts, concordant_pairs, share_of_pairs
from linbayes.core.summaries.layout import Layout
from linbayes.core.summaries.risk_sets import FARTHEST, RiskSets, RiskSums
from linbayes.core.summaries.varying_risk_sets import VaryingRiskSets, VaryingSums
from linbayes.errors import InputError, SeparationError
from linbayes.parallel.parts import LocalParts

MOST_CELLS = 50_000_000  # rows × (columns + 5), which the fit holds in memory
_OFF_CENTRE = 10.0  # a log hazard ratio of the mean row to the median one, past which it is far

_Entry = TypeVar("_Entry", bound=np.generic)


@dataclass(frozen=True)
class Cox(HazardMethod):
    """The `cox` model. It leaves the baseline free, and needs all its rows in memory."""

    with_scales = ("bayes-hazard",)

    def takes_smooths(self) -> bool:
        return True

    def centres_powers(self, layout: Layout) -> bool:
        return True

    def describe(self, fit: RegressionFit, layout: Layout) -> list[str]:
        return [
            *super().describe(fit, layout),
            "The likelihood is the partial one, with Efron's rule for ties.",
            *first_entry_sentences(fit.outcome.baseline),
            *scale_sentences(layout, "are learned from the rows, and the intervals allow for that"),
        ]

    def fit(self, source: Source, previous: RegressionFit | None = None) -> RegressionFit:
        """Estimate the slopes, their covariance, and each stratum's cumulative baseline hazard.

        The search runs in whitened columns, (x - median) @ basis, which leave out any dependent
        directions. A smooth's are those in which its prior is standard. The intercept only takes
        the mean offset out of η.
        """
        if previous is not None:
            raise refuse_update(self.name, "the order of the events is")
        layout = source.layout
        rows = _in_memory(source)
        source = replace(source, parts=LocalParts.of([rows]))
        counts, columns = count_events(source), summarise_columns(source)
        design = FlatDesign(columns.moments, layout.plain, source=source)
        prior = _prior(design.span.basis * math.sqrt(design.moments.weight), layout)
        basis = prior.basis[1:]
        # One far row can drag the mean so far that every other row's risk would overflow.
        median = np.median(rows.x, axis=0)
        sets = _risk_sets(rows, median, basis, layout)
        weight = rows.weighted(np.ones(len(rows)))
        offset = rows.plus_offset(np.zeros(len(rows)))
        mean_offset = weight @ offset / weight.sum()
        offset = offset - mean_offset

        history = History()
        maximum = maximise(sets, offset, prior, history)
        centred = np.append(-mean_offset, basis @ maximum.slopes)
        root = np.pad(basis @ maximum.root, ((1, 0), (0, 0)))
        _require_finite_trends(maximum, layout)
        sds = np.ones(layout.n_slopes)
        sds[: layout.n_plain] = design.moments.sd[: layout.n_plain]
        if not maximum.converged and np.abs(maximum.sums.eta).max() > FARTHEST - 1:
            # Only the range of a float has stopped the column with the largest effect.
            root[1 + np.abs(centred[1:] * sds)[: layout.n_plain].argmax()] = np.inf
        design.require_finite(self.name, root, 1.0, converged=maximum.converged)
        stats = counts | _statistics(maximum, rows, counts["n_events"])
        notices = history.notices(maximum.converged, "Try bayes-hazard.")
        if design.span.directions is not None:
            names = np.array(design.layout.names)
            notices.append(dependent_columns(names[design.span.dependent]))

        to_columns = _to_columns(basis, sds, layout)
        shift = (median - columns.means(layout)) @ basis
        centre, sums = columns.means(layout), maximum.sums
        if abs(shift @ maximum.slopes) > _OFF_CENTRE:  # the median row's hazard is the baseline
            centre = centre + shift @ to_columns
        else:
            sums = sets.moved(shift).with_slopes(offset, maximum.slopes)
        are_sampled = self.sandwiched and self.row_design.sampled
        baselines = _baselines(sums, to_columns, _watched(source, rows), are_sampled=are_sampled)
        outcome = CoxBaseline(baselines, varying=layout.varying)
        if self.sandwiched:
            outcome = replace(outcome, row_gradients=sums.row_gradients().in_columns(to_columns))
        if self.sandwiched and maximum.smooths is not None:
            information = to_columns.T @ maximum.smooths.information @ to_columns
            outcome = replace(outcome, information=information)
        posterior = SharedBasis.single(root, 1.0, math.inf, _null_space(design, layout))
        return RegressionFit(
            centre,
            responses=(ResponseFit(centred, layout.raw(centred, centre), stats, posterior),),
            moments=None,
            family=Hazard(),
            outcome=outcome,
            scales=_degrees_of_freedom(maximum, layout),
            method=f"maximum {'penalised ' if layout.smooths else ''}partial likelihood",
            n_rows=len(rows),
            weight=float(weight.sum()),
            notices=tuple(notices),
            classical=True,
        )


def _prior(whitening: Matrix, layout: Layout) -> DensePrior:
    """Return the smooths' prior, after the plain terms' whitened coordinates, which are flat."""
    size = whitening.shape[1]
    basis = np.pad(whitening, ((1, 0), (0, 0)))
    plain = DensePrior(np.zeros(len(basis)), basis, np.zeros(size), (None,) * size)
    return plain.completed(layout, np.zeros(layout.n_slopes))


def _risk_sets(
    rows: Block, centre: Vector, basis: Matrix, layout: Layout
) -> RiskSets | VaryingRiskSets:
    """Return the risk sets, whose slopes are the coordinates of `basis`."""
    assert rows.bounds is not None
    varying, weight = layout.varying, rows.weighted(np.ones(len(rows)))
    n_fixed = basis.shape[1] - (0 if varying is None else len(varying.owners))
    x = (rows.x - centre) @ basis[:, :n_fixed]
    sets = RiskSets.of(x, rows.bounds, rows.stratum, len(layout.strata) or 1, weight)
    if varying is None:
        return sets
    root = basis[varying.columns, n_fixed:]
    return VaryingRiskSets.of(sets, rows.stratum, varying, varying.z(rows.x), root)


def _to_columns(basis: Matrix, sds: Vector, layout: Layout) -> Matrix:
    """Return the matrix that takes rows from the whitened columns back to the design's."""
    n_whitened = basis.shape[1] - sum(smooth.root.shape[1] for smooth in layout.smooths)
    sds = sds[: layout.n_plain]
    of_plain = np.linalg.pinv(basis[: layout.n_plain, :n_whitened] * sds[:, None]) * sds
    return dense(block_diag(of_plain, *(np.linalg.pinv(s.root) for s in layout.smooths)))


def _null_space(design: FlatDesign, layout: Layout) -> NullSpace | None:
    """Return the directions that the rows leave open, none of which has a smooth's columns."""
    if (plain := design.null_space) is None:
        return None
    more = 0, layout.n_slopes - layout.n_plain
    return replace(plain, scale=np.pad(plain.scale, more), seen=np.pad(plain.seen, (more, (0, 0))))


def _require_finite_trends(maximum: Maximum, layout: Layout) -> None:
    """Refuse a ratio whose line in time, which has no penalty, is unbounded."""
    start = len(maximum.slopes) - sum(smooth.root.shape[1] for smooth in layout.smooths)
    for smooth in layout.smooths:
        if not (row_squares(maximum.root[start : start + smooth.n_weak]) < UNBOUNDED**2).all():
            raise SeparationError(
                f"The cox model has no finite estimate for {smooth.name}: the rows are fitted ever "
                "better as its trend steepens, or say nothing of it. Drop it, or use bayes-hazard."
            )
        start += smooth.root.shape[1]


def _degrees_of_freedom(maximum: Maximum, layout: Layout) -> Hyperparameters | None:
    """Return each smooth's effective degrees of freedom, and the rank of its test."""
    if not layout.smooths:
        return None
    shares = (
        np.ones((2, len(maximum.slopes))) if maximum.smooths is None else maximum.smooths.shares
    )
    edf, ranks = (by_smooth(layout, of_each) for of_each in shares)
    return Hyperparameters(np.zeros(0), np.zeros((0, 0)), np.zeros(0), edf, {}, ranks)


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


def _statistics(maximum: Maximum, rows: Block, n_events: float) -> dict[str, float]:
    """Return the likelihood's statistics, the concordance, and the test that all slopes are 0."""
    assert rows.bounds is not None
    sums, n_parameters = maximum.sums, maximum.n_parameters
    statistic = max(2 * (maximum.log_likelihood - maximum.null_log_likelihood), 0.0)
    weight, count = rows.weighted(np.ones(len(rows))), concordant_pairs
    if isinstance(sums, VaryingSums):
        count = RiskShifts(sums.rows.varying, sums.rows.z, sums.curves).concordant_pairs
    pairs = count(sums.row_eta, rows.bounds, rows.stratum, weight)
    return likelihood_statistics(maximum.log_likelihood, n_parameters, n_events) | {
        "concordance": share_of_pairs(pairs, weight),
        "lr_statistic": statistic,
        "lr_df": n_parameters,
        "lr_p_value": float(chdtrc(n_parameters, statistic)) if n_parameters else math.nan,
    }


def _watched(source: Source, rows: Block) -> Matrix:
    """Return a row for each stratum, with its earliest entry and the longest time watched."""
    assert rows.bounds is not None
    last = last_times(source)
    first = last.copy()
    np.minimum.at(first, rows.stratum, rows.bounds["entry"])
    return np.column_stack([np.maximum(first, 0.0), last])


def _baselines(
    sums: RiskSums, to_columns: Matrix, watched: Matrix, *, are_sampled: bool
) -> tuple[StepBaseline, ...]:
    """Return each stratum's cumulative baseline hazard, as Breslow's with Efron's rule for ties.

    In the notation of `risk_sets`, an event time adds Σ c / S to the hazard, Σ c / S² to its
    variance, and Σ c m / S to minus its gradient in the slopes. A variance has the square of a
    sampling weight, where c has the weight itself.
    """
    events = sums.sets.times
    steps = np.vstack([sums.efron(0, 1), sums.efron(0, 2), to_columns.T @ sums.means(0, 1)])
    if are_sampled:
        spans = sums.sets.spans
        squares = np.bincount(spans.last[spans.events] - 1, sums.sets.weight[spans.events] ** 2)
        steps[1] *= squares / sums.efron(0, 0)
    by_stratum = np.split(events.running(steps), events.edges[1:-1], axis=1)
    return tuple(
        StepBaseline(
            times,
            hazards=totals[0],
            variances=totals[1],
            slopes=totals[2:].T,
            last=last,
            rounding=ROUNDING,
            first=first,
        )
        for times, totals, (first, last) in zip(
            events.times, by_stratum, watched.tolist(), strict=True
        )
    )
