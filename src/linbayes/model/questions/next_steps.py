"""`best`, `suggest` and `plan`: which option to take, what to run next, and how much of it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import polars as pl
from scipy.special import ndtri

from linbayes.core.common import checks
from linbayes.core.common.columns import Chunk, match_name
from linbayes.core.common.notices import Notice
from linbayes.core.decision import learning
from linbayes.core.decision.goals import Prospects
from linbayes.core.fits.fit import Columns
from linbayes.core.inference.averages import MeanResponse
from linbayes.core.inference.contest import contest
from linbayes.core.inference.lifetimes import Horizon
from linbayes.core.inference.stacked_means import mean_response
from linbayes.core.inference.unknowns import Unknowns, touched
from linbayes.core.linalg.arrays import Array, Indices, Mask, Matrix
from linbayes.core.priors.stated import term_place
from linbayes.display.results import as_frame
from linbayes.errors import InputError, listing
from linbayes.model.questions import search
from linbayes.model.questions.choices import Choice, Scene, named_groups
from linbayes.model.questions.options import Listed, listed
from linbayes.model.sampling import in_own_order
from linbayes.model.state import State
from linbayes.sources.frames import as_one_row

_MOST_SUGGESTED, _MOST_SIZES = 500, 200
_ANSWERS = ("estimate", "lower", "upper", "p_best", "regret", "gain", "outside", "on_edge")


def _any(marks: Mapping[str, Mask], n: int) -> Mask:
    return np.asarray(np.any([np.zeros(n, bool), *marks.values()], axis=0))


def _beside(options: Listed, order: Indices, answers: Columns) -> pl.DataFrame:
    """An earlier answer's columns make way. The model's own keep their names."""
    used = options.rows.columns
    kept = [own for own in options.frame if own.name not in _ANSWERS or match_name(own.name, used)]
    frame = pl.DataFrame(kept)[order]
    return frame.hstack(
        as_frame({f"{name}_" if name in frame.columns else name: v for name, v in answers.items()})
    )


def _far(marks: Mapping[str, Mask], rows: Indices, subject: str) -> list[Notice]:
    if not (names := [name for name, own in marks.items() if own[rows].any()]):
        return []
    text = (
        f"{subject} outside the training rows in {listing(names)}, where the answer rests on the "
        "formula's shape alone."
    )
    return [Notice("data", text)]


def best(choice: Choice, given: Any, level: float) -> pl.DataFrame:
    level = checks.interval_level(level)
    if choice.goal is None:
        raise InputError('best needs a goal: "max", "min" or a number to aim for.')
    options, space = choice.options(given)
    rows, scene = options.rows, Scene.of(choice, options.rows)
    scene.require_determined(rows)
    found = contest(scene.mean, scene.part(rows), choice.goal, options.cost, level)
    order, outside = np.argsort(found["regret"], kind="stable"), choice.outside(rows)
    found["outside"], notices = (
        _any(outside, len(rows)),
        _far(outside, order[:1], "The best option lies"),
    )
    if space is not None:
        edges = space.edges(rows)
        found["on_edge"] = _any(edges, len(rows))
        if names := [name for name, own in edges.items() if own[order[0]]]:
            text = (
                f"The best point is on the edge of the range of {listing(names)}, so a better one "
                "may lie beyond it."
            )
            notices.append(Notice("data", text))
    scene.announce(rows, notices)
    return _beside(options, order, {name: own[order] for name, own in found.items()})


@dataclass(frozen=True)
class _Study:
    """Rows that might be measured, and options that those should tell about.

    Its unknowns are in three sets: those that all share, those of groups that are new with each
    copy of the rows, and those of groups that are new with each row.
    """

    scene: Scene
    unknowns: Unknowns
    rows: Listed
    options: Listed | None

    @staticmethod
    def of(choice: Choice, rows: Listed, options: Listed | None) -> _Study:
        valued = None if options is None else options.rows
        scene = Scene.of(choice, valued, rows.rows)
        predictor, state = scene.mean.predictor, choice.state
        if state.fit.known_errors and state.weights not in rows.rows.columns:
            raise InputError(
                f"What a new row tells depends on its standard error. Give it as {state.weights}."
            )
        used = touched(predictor, scene.block(rows.rows))
        unseen, unnamed = _new_places(scene, rows.rows)
        shared = used & ~unseen
        if valued is not None:
            scene.require_determined(valued)
            shared |= touched(predictor, scene.part(valued).rows)
        scene.require_determined(rows.rows)
        sets = shared, used & ~shared & ~unnamed, used & ~shared & unnamed
        n_rows = max(len(rows), len(options or ()))
        censored = state.fit if state.design.censored and not state.method.has_baseline else None
        unknowns = Unknowns.of(scene.mean, sets, n_rows, censored=censored)
        return _Study(scene, unknowns, rows, options)

    @property
    def _watched(self) -> float | None:
        return self.scene.choice.horizon.time or self.scene.choice.horizon.within

    @property
    def _lasting(self) -> MeanResponse | None:
        state, predictor = self.scene.choice.state, self.scene.mean.predictor
        if not state.method.has_baseline:
            return None
        return mean_response(state.fit, predictor, lambda: 10**9, Horizon(self._watched))

    def measured(self) -> tuple[Array, Array]:
        """What each row would measure: of the shared unknowns, and of its copy's."""
        shared, of_copy, of_row = self.unknowns.spans
        watched = self._watched if self.scene.design.censored else None
        unknowns, new_rows = self.unknowns, self.scene.choice.state.fit.new_rows
        if new_rows is not None:
            unknowns = unknowns.with_cluster_effect(new_rows.cluster_sd)
        order = in_own_order(self.rows.rows)  # as some families' information is simulated
        rows = self.scene.block(self.rows.rows.take(order))
        found = unknowns.measured(rows, self._lasting, watched)[np.argsort(order)]
        # Trials share their row's group, where a weight stands for as many rows.
        counts = np.sqrt(self.rows.counts)[:, None, None]
        together = self.scene.design.has_trials or self.rows.clusters is not None
        found = found * counts if together else found
        if new_rows is not None:
            clusters = np.arange(len(found)) if self.rows.clusters is None else self.rows.clusters
            found = self.unknowns.as_counted(
                found, clusters, self.rows.counts if together else np.ones(len(found)), new_rows
            )
        found = learning.without_own(found[:, :, : of_row.start], found[:, :, of_row])
        found = found if together else found * counts
        return found[:, :, shared], found[:, :, of_copy]

    def prospects(self) -> Prospects:
        options, goal = self.options, self.scene.choice.goal
        assert options is not None and goal is not None
        return self.unknowns.prospects(self.scene.part(options.rows), goal, options.cost)

    def scores(self) -> Matrix:
        """Loadings whose squares add up to the options' mean variance of η."""
        assert self.options is not None
        rows = self.scene.part(self.options.rows).rows
        return self.unknowns.of_scores(rows, self._lasting) / np.sqrt(len(rows))

    def announce(self, more: list[Notice]) -> None:
        design, request = self.scene.design, self.scene.choice.request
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
        self.scene.announce(self.options.rows if self.options else None, more)


def _new_places(scene: Scene, rows: Chunk) -> tuple[Mask, Mask]:
    """In the flat vector: the groups and series never seen, and the groupings left unnamed."""
    predictor, before = scene.mean.predictor, scene.choice.state.layout.groups
    unseen, unnamed = (
        [np.zeros(predictor.centred.size, bool)],
        [np.zeros(predictor.centred.size, bool)],
    )
    each = zip(before, predictor.level_means, named_groups(scene.design, rows), strict=True)
    for at, (group, means, named) in enumerate(each):
        new = np.arange(means.shape[1]) >= means.shape[1] - predictor.n_new[at]
        if group.timeline is not None and new.any():
            new[new] = predictor.posterior.ahead[at].points.real >= len(group.levels)  # type: ignore[union-attr]
        unseen.append(np.tile(new, len(means)))
        unnamed.append(np.full(means.size, not named))
    return np.concatenate(unseen), np.concatenate(unnamed)


def suggest(choice: Choice, given: Any, n: int) -> pl.DataFrame:
    n = checks.whole_number("n", n, high=_MOST_SUGGESTED)
    options, space = choice.options(given)
    candidates = options
    if space is not None:
        corners = choice.at(space, search.lattice(space.n_combinations, len(space.ranges)))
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
    """With an empty column for all else that `update` will read."""
    responses = [name for node in state.design.formula.responses for name in node.columns()]
    others = [name for name in state.labelled_kinds(state.weights) if name not in responses]
    kept = [own for own in suggested if not match_name(own.name, dict.fromkeys(responses))]
    present = dict.fromkeys(own.name for own in kept)
    blank = [name for name in dict.fromkeys([*others, *responses]) if not match_name(name, present)]
    return pl.DataFrame(
        [*kept, *(pl.Series(name, [None] * len(suggested), pl.Float64) for name in blank)]
    )


def plan(choice: Choice, rows: Any, copies: Any, term: str | None, given: Any) -> Columns:
    state = choice.state
    asked: Any = [copies] if isinstance(copies, str) or not np.iterable(copies) else copies
    some = islice(asked, _MOST_SIZES + 1)
    sizes = [checks.whole_number("copies", own, low=0, high=1e12) for own in some]
    if not 0 < len(sizes) <= _MOST_SIZES:
        raise InputError(f"copies takes from 1 to {_MOST_SIZES} numbers, as in [1, 2, 5, 10].")
    if given is None and (term is None or choice.goal is not None):
        raise InputError(
            "plan needs a term to measure, or options to choose among. A goal is for options."
        )
    place = None if term is None else term_place(term, state.layout, "plan")
    planned = listed(choice.request, as_one_row(rows), choice.reading, shown=False)
    options = None if given is None else choice.options(given)[0]
    study = _Study.of(choice, planned, options)
    shared, own = (each.reshape(each.shape[0] * each.shape[1], -1) for each in study.measured())
    replicate, table = learning.Replicate.of(shared, own), {"copies": sizes}
    if place is not None:
        table |= _of_term(study, replicate, place, sizes)
    if options is not None:
        table["gain"] = _gains(study, [replicate.directions(size) for size in sizes])
    study.announce(_far(choice.outside(planned.rows), np.arange(len(planned)), "Some new rows lie"))
    return table


def _of_term(study: _Study, replicate: learning.Replicate, place: int, sizes: list[int]) -> Columns:
    layout, predictor = study.scene.choice.state.layout, study.scene.mean.predictor
    weights = predictor.of_raw(layout, np.eye(1, layout.n_slopes + 1, place))
    if predictor.undetermined(weights).any():
        raise InputError("The fit leaves that term undetermined. Use a Bayesian model.")
    loadings = weights[0] @ study.unknowns.root[: weights.shape[1], study.unknowns.spans[0]]
    mean, z = float(weights[0] @ predictor.mean), float(ndtri(0.975))
    errors, chances = np.transpose([replicate.error_and_clear(mean, loadings, n, z) for n in sizes])
    return {"std_error": errors, "p_clear": chances}


def _gains(study: _Study, each: list[Matrix]) -> Any:
    if study.scene.choice.goal is None:
        return learning.variance_falls(study.scores(), np.array(each))
    prospects = study.prospects()
    prospects = prospects.take(learning.contenders(prospects))
    return [learning.gain(prospects, own, own[:0], 2**20) for own in each]
