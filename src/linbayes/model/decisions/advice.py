"""`best`, `suggest` and `plan`: which option to take, what to run next, and how much of it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

import numpy as np
import polars as pl
from scipy.special import ndtri

from linbayes.common import checks
from linbayes.common.arrays import Array, Indices, Mask, Matrix, Vector
from linbayes.common.columns import Chunk, match_name
from linbayes.common.notices import Notice
from linbayes.core.decision import learning
from linbayes.core.decision.goals import Prospects
from linbayes.core.fits.fit import Columns
from linbayes.core.inference.averages import MeanResponse
from linbayes.core.inference.lifetimes import Horizon
from linbayes.core.inference.probability_best import compare_options, compare_values
from linbayes.core.inference.stacked_means import mean_response
from linbayes.core.inference.whitened_parameters import WhitenedParameters, touched
from linbayes.core.priors.stated import term_place
from linbayes.display.results import as_frame
from linbayes.errors import InputError, listing
from linbayes.io.interop import Data, as_one_row
from linbayes.model.data.subsample import in_own_order
from linbayes.model.decisions import optimise
from linbayes.model.decisions.candidates import Listed, listed
from linbayes.model.decisions.goal import Choice, ReferenceGrid, named_groups
from linbayes.model.decisions.valuation import ONE_ROW, Population
from linbayes.model.decisions.valued_options import ValuedOptions
from linbayes.model.state import State

_MOST_SUGGESTED, _MOST_SIZES = 500, 200
_PAIRS = 2**16  # of a row that might be measured and a row of the data that completes it
_ANSWERS = ("estimate", "lower", "upper", "p_best", "regret", "gain", "outside", "on_edge")


def _any(marks: Mapping[str, Mask], n: int) -> Mask:
    return np.asarray(np.any([np.zeros(n, bool), *marks.values()], axis=0))


def _beside(options: Listed, order: Indices, answers: Columns) -> pl.DataFrame:
    """Return the options in this order, beside their answers.

    An earlier answer's columns make way, and the model's own columns keep their names.
    """
    used = options.rows.columns
    kept = [
        column
        for column in options.frame
        if column.name not in _ANSWERS or match_name(column.name, used)
    ]
    frame = pl.DataFrame(kept)[order]
    return frame.hstack(
        as_frame({f"{name}_" if name in frame.columns else name: v for name, v in answers.items()})
    )


def _far(marks: Mapping[str, Mask], rows: Indices, subject: str) -> list[Notice]:
    """Give notice of the columns in which any of these rows lie outside the training rows."""
    if not (names := [name for name, is_outside in marks.items() if is_outside[rows].any()]):
        return []
    text = (
        f"{subject} outside the training rows in {listing(names)}, where the answer rests on the "
        "formula's shape alone."
    )
    return [Notice("data", text)]


def best(choice: Choice, given: Data, level: float) -> pl.DataFrame:
    """Rank the options by expected regret, each with its interval and its chance of being best."""
    level = checks.interval_level(level)
    if choice.goal is None:
        raise InputError('best needs a goal: "max", "min" or a number to aim for.')
    options, space = choice.options(given)
    rows, grouped = options.rows, choice.in_every_group(options.rows)
    grid, aim = ReferenceGrid.of(choice, grouped), (choice.goal, options.cost, level)
    if (averager := grid.averager(rows)) is None:
        grid.require_determined(rows)
        answers = compare_options(grid.mean, grid.part(rows), *aim)
    else:
        valued = ValuedOptions.of(averager, rows)
        grid.require_determined(valued.rows)
        answers = compare_values(grid.mean, valued.moved, valued.effort, *aim)
    order, outside = np.argsort(answers["regret"], kind="stable"), choice.outside(rows)
    answers["outside"] = _any(outside, len(rows))
    notices = _far(outside, order[:1], "The best option lies")
    if space is not None:
        edges = space.edges(rows)
        answers["on_edge"] = _any(edges, len(rows))
        if names := [name for name, column in edges.items() if column[order[0]]]:
            text = (
                f"The best point is on the edge of the range of {listing(names)}, so a better one "
                "may lie beyond it."
            )
            notices.append(Notice("data", text))
    grid.announce(grouped, notices)
    return _beside(options, order, {name: column[order] for name, column in answers.items()})


@dataclass(frozen=True)
class _Study:
    """Rows that might be measured, and options that those should tell about.

    Its unknowns are in three sets: those that all share, those of groups that are new with each
    copy of the rows, and those of groups that are new with each row.
    """

    grid: ReferenceGrid
    unknowns: WhitenedParameters
    rows: Listed
    options: Listed | None
    # Each of `rows` stands for a new row in one of these, which have the columns that it lacked.
    completing: Population

    @staticmethod
    def of(choice: Choice, rows: Listed, options: Listed | None) -> _Study:
        """Sort the unknowns that these rows and options depend on into the three sets."""
        for term in choice.state.design.over_time:
            raise InputError(
                f"suggest and plan take no ratio that varies with time, such as {term.node.name}. "
                f"Use best, or plan with {term.node.children[0].text} in its place."
            )
        valued = None if options is None else choice.in_every_group(options.rows)
        rows, completing = _completed(choice, rows)
        grid = ReferenceGrid.of(choice, valued, rows.rows)
        predictor, state = grid.mean.predictor, choice.state
        if state.fit.known_errors and state.weights not in rows.rows.columns:
            raise InputError(
                f"What a new row tells depends on its standard error. Give it as {state.weights}."
            )
        used = touched(predictor, grid.block(rows.rows))
        unseen, unnamed = _new_places(grid, rows.rows)
        shared = used & ~unseen
        if valued is not None:
            grid.require_determined(valued)
            shared |= touched(predictor, grid.part(valued).rows)
        grid.require_determined(rows.rows)
        sets = shared, used & ~shared & ~unnamed, used & ~shared & unnamed
        n_rows = max(len(rows), len(options or ()))
        censored = state.fit if state.design.censored and not state.method.has_baseline else None
        unknowns = WhitenedParameters.of(grid.mean, sets, n_rows, censored=censored)
        return _Study(grid, unknowns, rows, options, completing)

    @property
    def _watched(self) -> float | None:
        return self.grid.choice.horizon.time or self.grid.choice.horizon.within

    @property
    def _lasting(self) -> MeanResponse | None:
        state, predictor = self.grid.choice.state, self.grid.mean.predictor
        if not state.method.has_baseline:
            return None
        return mean_response(state.fit, predictor, lambda: 10**9, Horizon(self._watched))

    def measured(self) -> tuple[Array, Array]:
        """Return what each row would measure: of the shared unknowns, and of its copy's."""
        shared, of_copy, of_row = self.unknowns.spans
        watched = self._watched if self.grid.design.censored else None
        unknowns, new_rows = self.unknowns, self.grid.choice.state.fit.new_rows
        if new_rows is not None:
            unknowns = unknowns.with_cluster_effect(new_rows.cluster_sd)
        order = in_own_order(self.rows.rows)  # as some families' information is simulated
        rows = self.grid.block(self.rows.rows.take(order))
        loadings = unknowns.measured(rows, self._lasting, watched)[np.argsort(order)]
        # Trials share their row's group, where a weight stands for as many rows.
        counts = np.sqrt(self.rows.counts)[:, None, None]
        together = self.grid.design.has_trials or self.rows.clusters is not None
        loadings = loadings * counts if together else loadings
        if new_rows is not None:
            clusters = (
                np.arange(len(loadings)) if self.rows.clusters is None else self.rows.clusters
            )
            loadings = self.unknowns.as_counted(
                loadings,
                clusters,
                self.rows.counts if together else np.ones(len(loadings)),
                new_rows,
            )
        loadings = learning.without_own(loadings[:, :, : of_row.start], loadings[:, :, of_row])
        loadings = loadings if together else loadings * counts
        if (size := len(self.completing)) > 1:  # the information is averaged over those rows
            by_row = loadings.reshape(-1, size, *loadings.shape[1:])
            by_row = by_row * np.sqrt(self.completing.shares)[:, None, None]
            stacked = by_row.reshape(len(by_row), -1, loadings.shape[2])
            loadings = np.asarray(np.linalg.qr(stacked, mode="r"))
        return loadings[:, :, shared], loadings[:, :, of_copy]

    @cached_property
    def _valued(self) -> ValuedOptions | None:
        assert self.options is not None
        averager = self.grid.averager(self.options.rows)
        return None if averager is None else ValuedOptions.of(averager, self.options.rows)

    def prospects(self) -> Prospects:
        options, goal = self.options, self.grid.choice.goal
        assert options is not None and goal is not None
        if self._valued is not None:
            return self.unknowns.prospects_of_values(self._valued.moved, goal, options.cost)
        return self.unknowns.prospects(self.grid.part(options.rows), goal, options.cost)

    def scores(self) -> Matrix:
        """Return loadings whose squares add up to the options' mean variance of η."""
        assert self.options is not None
        n_options = len(self.options)
        sample = self.grid.choice.population(self.options.rows).thinned(_PAIRS // n_options)
        rows = self.grid.part(sample.beside(self.options.rows)).rows
        shares = np.tile(sample.shares, n_options) / n_options
        return self.unknowns.of_scores(rows, self._lasting) * np.sqrt(shares)[:, None]

    def announce(self, more: list[Notice]) -> None:
        """Give the study's notices, and say what is assumed of groups or weights that rows lack."""
        design, request = self.grid.design, self.grid.choice.request
        pairs = zip(design.groups, named_groups(design, self.rows.rows), strict=True)
        names = [group.name for group, named in pairs if not named]
        if (cluster := request.state.row_design.cluster) and self.rows.clusters is None:
            names.append(cluster)
        if names:
            text = (
                f"The new rows name no level of {listing(names)}, so each is taken to bring one "
                "of its own. For rows that share one, give that column."
            )
            more = [*more, Notice("data", text)]
        if request.state.weights not in self.rows.rows.columns:
            more = [*more, *request.assumed_weight()]
        valued = self.grid.choice.in_every_group(self.options.rows) if self.options else None
        self.grid.announce(valued, more)


def _completed(choice: Choice, new: Listed) -> tuple[Listed, Population]:
    """Repeat new rows in some rows of the data, if they lack a predictor that it has."""
    valuation, predictors = choice.valuation, choice.state.design.predictors
    if valuation is None or not any(map(valuation.supplies, predictors - new.rows.columns.keys())):
        return new, ONE_ROW
    # A run's own columns need not give the value, which is of the options alone.
    of_model = replace(choice, valuation=replace(valuation, text=None), populations={})
    is_an_option = valuation.text is None or bool(new.frame.width)
    population = (choice if is_an_option else of_model).population(new.rows)
    sample = population.thinned(max(_PAIRS // len(new), 16))
    repeated = np.repeat(np.arange(len(new)), len(sample))
    clusters = None if new.clusters is None else new.clusters[repeated]
    rows, counts, cost = sample.beside(new.rows), new.counts[repeated], new.cost[repeated]
    return Listed(new.frame, rows, counts, cost, clusters), sample


def _new_places(grid: ReferenceGrid, rows: Chunk) -> tuple[Mask, Mask]:
    """Mark, among all coefficients, the groups and series never seen, and the groupings unnamed."""
    predictor, before = grid.mean.predictor, grid.choice.state.layout.groups
    unseen = [np.zeros(predictor.centred.size, bool)]
    unnamed = [np.zeros(predictor.centred.size, bool)]
    groupings = zip(before, predictor.level_means, named_groups(grid.design, rows), strict=True)
    for index, (group, means, named) in enumerate(groupings):
        new = np.arange(means.shape[1]) >= means.shape[1] - predictor.n_new[index]
        if group.timeline is not None and new.any():
            new[new] = predictor.posterior.ahead[index].points.real >= len(group.levels)  # type: ignore[union-attr]
        unseen.append(np.tile(new, len(means)))
        unnamed.append(np.full(means.size, not named))
    return np.concatenate(unseen), np.concatenate(unnamed)


def suggest(choice: Choice, given: Data, n: int) -> pl.DataFrame:
    """Choose `n` runs: those most useful for the goal or, without one, the most informative."""
    n = checks.whole_number("n", n, high=_MOST_SUGGESTED)
    options, space = choice.options(given)
    candidates = options
    if space is not None:
        corners = choice.at(space, optimise.lattice(space.n_combinations, len(space.ranges)))
        both = pl.concat([options.frame, corners.frame], how="vertical_relaxed")
        candidates = choice.listed(both.unique(maintain_order=True))
    study = _Study.of(choice, candidates, options)
    measured = learning.without_own(*study.measured())
    if choice.goal is None:
        chosen, gains = learning.most_informative(study.scores(), measured, n)
    else:
        chosen, gains = learning.most_useful(study.prospects(), measured, n)
    outside = _any(choice.outside(candidates.rows), len(candidates))
    study.announce([])
    return _beside(candidates, chosen, {"gain": gains, "outside": outside[chosen]})


def require_no_results(state: State, output: str | os.PathLike[str]) -> None:
    """Refuse to write over a sheet that is filled in, as a loop of experiments reuses one name."""
    path = os.path.expanduser(output)
    if not os.path.isfile(path) or not os.path.getsize(path):
        return
    schema = state.table(output).schema
    for name in (name for node in state.design.formula.responses for name in node.columns()):
        if set(match_name(name, schema.kinds)) - schema.empty:
            raise InputError(
                f'"{output}" has values of {name} filled in, which would be lost. Choose another '
                "name."
            )


def as_sheet(state: State, suggested: pl.DataFrame) -> pl.DataFrame:
    """Return the suggested runs, with an empty column for all else that `update` will read."""
    responses = [name for node in state.design.formula.responses for name in node.columns()]
    others = [name for name in state.labelled_kinds(state.weights) if name not in responses]
    kept = [column for column in suggested if not match_name(column.name, dict.fromkeys(responses))]
    present = dict.fromkeys(column.name for column in kept)
    blank = [name for name in dict.fromkeys([*others, *responses]) if not match_name(name, present)]
    return pl.DataFrame(
        [*kept, *(pl.Series(name, [None] * len(suggested), pl.Float64) for name in blank)]
    )


def plan(choice: Choice, rows: Data, copies: object, term: str | None, given: Data) -> Columns:
    """Return what each number of copies of the rows would tell, of a term or about options."""
    state = choice.state
    asked: Iterable[object] = (
        [copies] if isinstance(copies, str) or not np.iterable(copies) else copies
    )
    some = islice(asked, _MOST_SIZES + 1)
    sizes = [checks.whole_number("copies", size, low=0, high=1e12) for size in some]
    if not 0 < len(sizes) <= _MOST_SIZES:
        raise InputError(f"copies takes from 1 to {_MOST_SIZES} numbers, as in [1, 2, 5, 10].")
    if given is None and (term is None or choice.goal is not None):
        raise InputError(
            "plan needs a term to measure, or options to choose among. A goal is for options."
        )
    place = None if term is None else term_place(term, state.layout, "plan")
    planned = listed(
        choice.request, as_one_row(rows), choice.reading, None, choice.valuation, shown=False
    )
    options = None if given is None else choice.options(given)[0]
    study = _Study.of(choice, planned, options)
    shared, of_copy = (
        loadings.reshape(loadings.shape[0] * loadings.shape[1], -1) for loadings in study.measured()
    )
    replicate = learning.Replicate.of(shared, of_copy)
    table: Columns = {"copies": sizes}
    if place is not None:
        table |= _of_term(study, replicate, place, sizes)
    if options is not None:
        table["gain"] = _gains(study, [replicate.directions(size) for size in sizes])
    study.announce(_far(choice.outside(planned.rows), np.arange(len(planned)), "Some new rows lie"))
    return table


def _of_term(study: _Study, replicate: learning.Replicate, place: int, sizes: list[int]) -> Columns:
    """Return a term's standard error afterwards, and the chance that its interval excludes 0."""
    layout, predictor = study.grid.choice.state.layout, study.grid.mean.predictor
    weights = predictor.of_raw(layout, np.eye(1, layout.n_slopes + 1, place))
    mean, z = float(weights[0] @ predictor.mean), float(ndtri(0.975))
    if predictor.is_curved:
        from linbayes.model.questions.curves import planned_term

        mean, weights = planned_term(study.grid.choice.state, place - 1, len(predictor.mean))
    if predictor.undetermined(weights).any():
        raise InputError("The fit leaves that term undetermined. Use a Bayesian model.")
    loadings = weights[0] @ study.unknowns.root[: weights.shape[1], study.unknowns.spans[0]]
    errors, chances = np.transpose([replicate.error_and_clear(mean, loadings, n, z) for n in sizes])
    return {"std_error": errors, "p_clear": chances}


def _gains(study: _Study, by_size: list[Matrix]) -> Vector | list[float]:
    """Return the expected gain at each size or, without a goal, the fall in variance."""
    if study.grid.choice.goal is None:
        return learning.variance_falls(study.scores(), np.array(by_size))
    prospects = study.prospects()
    prospects = prospects.take(learning.contenders(prospects))
    return [learning.gain(prospects, directions, directions[:0], 2**20) for directions in by_size]
