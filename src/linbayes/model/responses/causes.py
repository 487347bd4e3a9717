"""A response that is the time until an event, which may be of any of several causes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import polars as pl

from linbayes.common.arrays import Array, Indices, Matrix, Vector
from linbayes.common.columns import Chunk
from linbayes.common.labels import find_label, label_of
from linbayes.core.decision.amounts import UnitLoss
from linbayes.core.decision.loss import Loss
from linbayes.core.fits.causes import CompetingFit
from linbayes.core.fits.fit import Columns, linear
from linbayes.core.predictive.protocol import Predictive
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.bounds import ROUNDING, is_exact
from linbayes.display.results import plain
from linbayes.errors import InputError, listing, quoted
from linbayes.formula.describing import time_with_unit
from linbayes.formula.responses import censoring
from linbayes.model.responses.decisions import decision_columns
from linbayes.model.responses.numbers import Numeric
from linbayes.model.responses.options import Options, as_loss_table
from linbayes.model.responses.times import HazardTimes
from linbayes.model.state import State
from linbayes.model.subjects.spans import is_first, one_row_each

if TYPE_CHECKING:
    from linbayes.core.decision.cause_scores import CauseScores, Subjects
    from linbayes.core.decision.scores import Report
    from linbayes.core.inference.incidences import CompetingHazards, Incidences
    from linbayes.model.predicting.request import Request

NO_EVENT = "no event"  # the outcome of a loss table that is none of the causes


class CompetingTimes(Numeric["CauseScores"]):
    """A time with a hazard for each cause. The forecast is each one's, as if it were alone."""

    is_censored = True
    has_total = False

    @staticmethod
    def describes(state: State) -> bool:
        return bool(state.causes)

    @cached_property
    def hazards(self) -> CompetingHazards:
        from linbayes.core.inference.incidences import CompetingHazards

        return CompetingHazards(cast(CompetingFit, self.state.fit))

    @property
    def outcomes(self) -> tuple[str, ...]:
        return (*self.state.cause_names, NO_EVENT)

    def categories(self, rows: Chunk) -> Indices:
        """Return 0 for a censored row, and otherwise the number of its cause from 1."""
        return censoring.endings(self.design.formula.responses[0], rows, self.design.statuses)

    def observed(self, rows: Chunk) -> Vector:
        return np.where(self.categories(rows) > 0, self.values(rows), np.nan)

    # Predictions

    def accept(self, request: Request, options: Options) -> Request:
        others = options.given_besides("times", "since", "quantiles", "loss")
        if others or isinstance(options.loss, UnitLoss):
            raise InputError(
                f"A model of several causes takes no {listing(others or ['UnitLoss'], last='or')}. "
                "Give times for the chance of each cause, and a table of losses over the causes "
                "for a decision."
            )
        request = super().accept(request, options._replace(loss=None))
        if options.loss is None:
            return request
        if len(request.times) != 1:
            raise InputError(
                "A loss over the causes is for what has happened by one time. Give it, as in "
                "times=[60] (--times 60)."
            )
        return replace(
            request, loss=self._over_outcomes(as_loss_table(options.loss, options.reading))
        )

    def _over_outcomes(self, loss: Loss) -> Loss:
        """Name a table's rows as the outcomes. The one row that is no cause is for no event."""
        causes = self.state.cause_names
        places = [find_label(label, causes) for label in loss.classes]
        if len(places) != len(causes) + 1 or set(places) != {None, *range(len(causes))}:
            raise InputError(
                f"The loss needs a row for each of {listing(map(quoted, causes))}, and one more, "
                f'such as "none", for no event by that time. It has '
                f"{listing(map(quoted, loss.classes))}."
            )
        labels = (NO_EVENT if place is None else causes[place] for place in places)
        rows = (dict(zip(loss.actions, costs, strict=True)) for costs in loss.costs)
        return Loss(dict(zip(labels, rows, strict=True)))

    def columns(self, request: Request, rows: Chunk, block: Block) -> tuple[Columns, int]:
        """Return the time of the first event, each outcome's chances, and any decision."""
        if request.unseen == "average":
            raise InputError(
                'A model of several causes takes no unseen="average". Give unseen="null", or fit '
                "the category as a group, as in (1 | g), whose levels may be new."
            )
        names, since = self._names(request), request.times_lasted(rows)
        values = np.empty((len(names), len(block)))
        for chosen, incidences in self.hazards.tiles(block):
            lasted = np.zeros(1) if since is None else np.nan_to_num(since[chosen])
            values[:, chosen] = _summaries(request, incidences, lasted)
        if since is not None:
            values[:, np.isnan(since)] = np.nan
        columns: Columns = dict(zip(names, values, strict=True))
        if request.loss is not None:
            keys = self._suffixes(request.times[0])
            chances = np.column_stack([columns[f"p_{key}"] for key in (*keys[1:], keys[0])])
            columns |= decision_columns(request, chances, rows)
        return columns, 1

    def _suffixes(self, time: float) -> list[str]:
        """Return the ends of the names of one time's columns: for no event, and for each cause."""
        label = label_of(time)
        return [f"after_{label}", *(f"{name}_by_{label}" for name in self.state.cause_names)]

    def _names(self, request: Request) -> list[str]:
        """List the names of the `_summaries`."""
        names = ["median", "lower", "upper", "median_lower", "median_upper"]
        for suffix in (suffix for time in request.times for suffix in self._suffixes(time)):
            names += [f"p_{suffix}", f"lower_{suffix}", f"upper_{suffix}"]
        return [*names, *(f"q_{label_of(probability)}" for probability in request.quantiles)]

    def output_row_labels(self, repeats: int) -> pl.Series:
        return pl.Series("cause", self.state.cause_names)

    def _chances(self, block: Block, since: Vector, times: Sequence[Vector]) -> Array:
        """Return each outcome's chance by some times of each row: (rows, times, outcomes)."""
        chances = np.empty((len(block), len(times), len(self.outcomes)))
        for chosen, incidences in self.hazards.tiles(block) if times else ():
            for at, time in enumerate(times):
                chances[chosen, at] = incidences.chances(since[chosen], time[chosen]).T
        return chances

    @property
    def typical_name(self) -> str:
        return "median"

    # Scores

    def forecast(self, request: Request, block: Block) -> list[Predictive]:
        pairs = zip(self.state.causes, block.further, strict=True)
        return [linear(cause.fit).predictives(own)[0] for cause, own in pairs]

    def score_sums(
        self, request: Request, rows: Chunk, block: Block, forecast: list[Predictive]
    ) -> CauseScores:
        from linbayes.core.decision.cause_scores import CauseScores

        hazards = tuple(
            HazardTimes(cause).score_sums(
                replace(request, state=cause, times=(), loss=None), rows, own, [predictive]
            )
            for cause, own, predictive in zip(
                self.state.causes, block.further, forecast, strict=True
            )
        )
        if (subjects := one_row_each(rows)) is None:
            return CauseScores(hazards, ())
        firsts = block.take(np.flatnonzero(is_first(rows)))
        return CauseScores(hazards, (self._subjects(request, subjects, firsts),))

    def _subjects(self, request: Request, rows: Chunk, block: Block) -> Subjects:
        """Predict each subject at its entry, from its first span."""
        from linbayes.core.decision.cause_scores import Subjects

        bounds, shape = self.design.bounds(rows), (len(rows), len(self.outcomes))
        assert bounds is not None
        times = [np.full(len(rows), time) for time in request.times]
        costs = np.zeros((*shape, 0)) if request.loss is None else request.cost_table(rows)
        return Subjects(
            bounds,
            self.categories(rows) - 1,
            block.weighted(np.ones(len(rows))),
            self._chances(block, bounds["entry"], times),
            np.broadcast_to(costs, (*shape, costs.shape[-1])),
        )

    def scores(self, request: Request, sums: CauseScores) -> Report:
        scores = sums.report(self.outcomes, request.times, request.loss)
        return {name: plain(value) for name, value in scores.items()}

    def n_subjects(self, sums: CauseScores) -> int:
        return sums.hazards[0].n_subjects

    def ranking_scores(
        self, request: Request, by_fit: Sequence[CauseScores], total: CauseScores
    ) -> Report:
        return {name: plain(value) for name, value in total.ranking(self.outcomes, by_fit).items()}

    def spans_under(self, forecast: list[Predictive], block: Block, which: int) -> Matrix:
        """Return the span of the first event's time, given that the row lasted until its entry."""
        assert block.bounds is not None
        last = cast(Vector, self.state.fit.last_times)[block.stratum]
        end, had_event = np.minimum(block.bounds["low"], last), is_exact(block.bounds)
        before = np.where(had_event, np.where(end > 0, end * (1 - 4 * ROUNDING), -1.0), end)
        lasting = self._chances(block, block.bounds["entry"], [before, end])[:, :, -1].T
        return np.array([1 - lasting[0], np.where(had_event, 1 - lasting[1], 1.0)])

    # Words

    @property
    def axis_label(self) -> str:
        return "Time"

    @property
    def subject(self) -> str:
        return f"when an event comes, and whether it is {self._causes_phrase('or')},"

    def _causes_phrase(self, last: str) -> str:
        return listing(map(quoted, self.state.cause_names), last=last)

    @property
    def assumptions(self) -> list[str]:
        return [
            f"The causes {self._causes_phrase('and')} compete: the first to come rules out the "
            "others. So a column can lower the chance of one cause by raising the rate of another."
        ]

    @property
    def dated_columns(self) -> list[str]:
        return HazardTimes(self.state).dated_columns

    def effect_subject(self, request: Request, effect: Mapping[str, Any]) -> str:
        time = time_with_unit(self.design, request.times[0])
        return f"the chance of {quoted(effect['cause'])} by {time}"

    def how_well(
        self, request: Request, scores: Report, level: float, baselines: Sequence[float]
    ) -> list[str]:
        shares = {name: scores[f"concordance_{name}"] for name in self.state.cause_names}
        phrases = [f"{quoted(n)} first {s:.0%} of the time" for n, s in shares.items() if s]
        if not phrases:
            return []
        return [
            f"Given two rows, it tells which has {listing(phrases)}, where a coin would manage 50%."
        ]


def _summaries(request: Request, incidences: Incidences, since: Vector) -> Matrix:
    """Return all that is asked of some rows: (summaries, rows)."""
    level = request.level or 0.95
    values = [incidences.quantile(since, p) for p in (0.5, (1 - level) / 2, (1 + level) / 2)]
    values += incidences.median_interval(since, level)
    for time in np.reshape(request.times, (-1, 1)):
        chances, ends = incidences.chances(since, time), incidences.intervals(since, time, level)
        chances[:-1, incidences.is_capped] = ends[:, :-1, incidences.is_capped] = np.nan
        for outcome in range(-1, len(chances) - 1):  # no event comes first
            values += [chances[outcome], *ends[:, outcome]]
    return np.array([*values, *(incidences.quantile(since, p) for p in request.quantiles)])
