"""A design is a formula and what it learned from the data. It turns rows into a design matrix."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce
from itertools import product
from typing import TypeVar, cast

import numpy as np

from linbayes.common.arrays import Array, Indices, Mask, Matrix, Vector, with_zero_columns
from linbayes.common.columns import Chunk, Kind
from linbayes.common.labels import sorted_labels
from linbayes.core.summaries.blocks import Block, Responses
from linbayes.core.summaries.bounds import Bounds, midpoints
from linbayes.core.summaries.event_spread import EventSpread
from linbayes.core.summaries.layout import INTERCEPT, LargeCategory, Layout, TermColumns, labelled
from linbayes.core.summaries.margin import Margin
from linbayes.core.summaries.timeline import Timeline
from linbayes.errors import InputError, quoted
from linbayes.formula import dates, evaluate
from linbayes.formula.evaluate import Extent
from linbayes.formula.expressions import CENSORED, GROUPINGS, SERIES, SMOOTHS, Node
from linbayes.formula.functions import RESTRICTED
from linbayes.formula.holiday_calendar import HolidayCalendar
from linbayes.formula.knots import Counts
from linbayes.formula.learning import Wanted
from linbayes.formula.nulls import Nullable
from linbayes.formula.parser import Formula, Product, RandomEffect, parse
from linbayes.formula.powers import recoding
from linbayes.formula.responses import censoring, trials
from linbayes.formula.responses.logs import logged_response
from linbayes.formula.terms.coding import Coding
from linbayes.formula.terms.group import GroupTerm, Levels, NewLevel, nesting
from linbayes.formula.terms.interaction import name_of
from linbayes.formula.terms.kinds import term_for
from linbayes.formula.terms.origins import movable, with_origins
from linbayes.formula.terms.series import SeriesTerm, Times
from linbayes.formula.terms.smooth import Smooth
from linbayes.formula.terms.surface import Smoothing
from linbayes.formula.terms.symmetry import term_priors, with_own_priors
from linbayes.formula.terms.term import Learned, Term, standardised
from linbayes.formula.terms.varying import Varying, varying_ratios
from linbayes.formula.terms.visits import Visit, VisitTerm

_BLOCK_CELLS = 2**21  # 16 megabytes of float64

T = TypeVar("T")


def _of_formula(formula: str, by_name: Mapping[str, T]) -> dict[str, T]:
    """Return the entries of one further formula, without the label that starts their names."""
    label = labelled(formula, "")
    return {
        name.removeprefix(label): value for name, value in by_name.items() if name.startswith(label)
    }


def _ranged(term: Term) -> list[str]:
    """List a term's columns that have a range. Nothing lies beyond a month, a band or a cap."""
    unbounded = term.node.columns_outside(
        lambda part: part.ordered_labels or part.op in ("clip", "isna")
    )
    return [name for name in term.range_checked_columns() if name in unbounded]


@dataclass(frozen=True)
class Design:
    """A design is a formula with the levels, ranges and knots that its first fit learned.

    These are frozen, so new rows are coded as the training rows were. The main formula is for the
    mean. A further formula is for another parameter, such as the noise or the chance of a zero.
    """

    text: str
    columns: tuple[str, ...]  # those that the formula names, or that "." stood for
    not_in_dot: tuple[str, ...]
    kinds: dict[str, Kind]
    levels: dict[str, tuple[str, ...]]  # by factor, baseline first
    extents: dict[str, Extent]  # by the argument of a transform
    classes: tuple[str, ...]  # empty in regression
    centre_powers: bool  # a poly() that stands alone is fitted about its mean
    further: dict[str, str] = field(default_factory=dict)  # formulas by option, from their "~" on
    proportion: bool = False  # the response is a share of trials, which the weights count
    redundant: tuple[str, ...] = ()  # the groupings that are another one under a second name
    relative: bool = False  # a baseline hazard, or cut points, take the place of the intercept
    breaks: tuple[float, ...] | None = None  # between its pieces, where it has those
    events: EventSpread | None = None  # their times, where a hazard ratio varies with time
    timelines: dict[str, Timeline] = field(default_factory=dict)  # by series term
    ahead: Mapping[str, frozenset[NewLevel]] = field(default_factory=dict)  # see `expecting`
    origins: dict[str, float] = field(default_factory=dict)  # by factor; see `movable`
    is_further: bool = False  # it is one of those, whose group terms the first formula holds
    # The sizes of the smooths that grew, by name. In a further formula, names start as "noise: ".
    basis_sizes: dict[str, int] = field(default_factory=dict)
    # Those of them with the rough prior, and the number of cycles that stands out in each, or 0.
    rough_smooths: dict[str, float] = field(default_factory=dict)
    # For each end of those in the first formula: its trend's stretch, and its fine part's size.
    continuations: dict[str, list[float]] = field(default_factory=dict)
    statuses: censoring.Statuses | None = None  # of `Surv`, unless its status is plainly 0 or 1
    calendars: dict[str, HolidayCalendar] = field(default_factory=dict)  # by holiday term
    margins: dict[str, Margin] = field(default_factory=dict)  # by input of a flexible term
    # By flex term of a number that was never empty: its last column's value where it is.
    hole_sizes: dict[str, float] = field(default_factory=dict)
    # By two groupings that the rows nest, though the formula doesn't: each level's outer level.
    nesting: dict[str, dict[str, Indices]] = field(default_factory=dict, compare=False)

    @cached_property
    def formula(self) -> Formula:
        """The parsed formula. The main one holds the random effects of the further ones too."""
        main = parse(self.text, self.columns, self.not_in_dot)
        varying = [] if self.is_further else list(main.varying)
        for label, text in self.further.items():
            further = parse(f"{main.responses[0].text} {text}", self.columns, self.not_in_dot)
            varying += (replace(effect, label=label) for effect in further.varying)
        distinct = (effect for effect in varying if effect.grouping.name not in self.redundant)
        return replace(main, varying=tuple(distinct))

    @cached_property
    def of_further(self) -> dict[str, Design]:
        """The design of each further formula, by the name of its option."""
        response = self.formula.responses[0].text
        shared = replace(self, further={}, is_further=True)
        return {
            name: replace(
                shared,
                text=f"{response} {right_side}",
                basis_sizes=_of_formula(name, self.basis_sizes),
                rough_smooths=_of_formula(name, self.rough_smooths),
                continuations={},
                hole_sizes={},
            )
            for name, right_side in self.further.items()
        }

    @property
    def logged(self) -> tuple[str, float] | None:
        """The name of y and the shift, if the one response is log(y + shift), and else None."""
        response, *others = self.formula.responses
        return None if others or self.classes else logged_response(response)

    @property
    def has_trials(self) -> bool:
        """Whether the response is binomial: cbind(successes, failures), or a proportion."""
        return self.proportion or self.formula.responses[0].op == "cbind"

    @property
    def censored(self) -> str:
        """The function that a censored response is written with, or "" for any other response."""
        op = self.formula.responses[0].op
        return op if op in CENSORED else ""

    @cached_property
    def strata(self) -> tuple[str, ...]:
        """The labels of every combination of strata, with the last column's changing fastest."""
        by_column = [self.levels[node.text] for node in self.formula.strata]
        return tuple(map(":".join, product(*by_column))) if by_column else ()

    def row_counts(self, weights: str | None) -> Counts:
        """Return the function that counts a row with a response: its weight, times its trials."""
        response = self.formula.responses[0]
        if response.op != "cbind":
            return partial(trials.row_counts, None, weights)
        return partial(trials.weighted_total, response, weights)

    @cached_property
    def predictors(self) -> dict[str, Kind]:
        """The kind of each column that the right side of any of its formulas reads."""
        return {name: self.kinds[name] for node in self.factors for name in node.columns()}

    @cached_property
    def nullable(self) -> Nullable:
        """The columns that a row may lack, as the formula says what stands in for them."""
        return censoring.nullable([*self.formula.responses, *self.factors], self.statuses)

    @cached_property
    def local_clocks(self) -> dict[str, str]:
        """The dates that are read by their local clocks, as `dates.local_clocks` gives them."""
        return dates.local_clocks([*self.formula.responses, *self.factors], self.kinds)

    @cached_property
    def dispensable(self) -> set[str]:
        """The columns of groups and series alone, without which a row is in a new one."""
        needed = {
            name for node in self.factors if node.op not in GROUPINGS for name in node.columns()
        }
        return self.predictors.keys() - needed

    @property
    def heading(self) -> str:
        """The formula as a summary or a report shows it."""
        return self.text

    @cached_property
    def moving(self) -> set[str]:
        """The predictors that are more than an exposure or the name of a group."""
        return {
            name
            for node in self.factors
            if node.op not in (*GROUPINGS, "offset") and not node.is_visits
            for name in node.columns()
        }

    @cached_property
    def partial_functions(self) -> list[Node]:
        """The parts of its terms that some values of the predictors leave undefined."""
        parts = (part for node in self.factors for part in node.walk())
        parts = (part for part in parts if self.nullable.columns.isdisjoint(part.columns()))
        return list(dict.fromkeys(p for p in parts if p.op in RESTRICTED))

    def sources(self) -> list[set[str]]:
        """Return, for each column of the design matrix, the predictors that it is made from."""
        return [
            {name for factor in piece.factors for name in factor.node.columns()}
            for piece in self.coding.pieces
            for _ in range(piece.size)
        ]

    @cached_property
    def _own_factors(self) -> dict[Node, Term]:
        """The term for each factor of this formula, without those of the further formulas."""
        # A factor that is also in an interaction or a group term keeps its raw columns.
        raw = {factor for term in self.formula.terms if len(term) > 1 for factor in term}
        raw |= self._varying_factors
        centred = set(self.formula.factors()) - raw if self.centre_powers else ()
        origins = {}
        if self.origins:
            moved = {factor.node.text for factor in replace(self, origins={}).movable}
            origins = {text: origin for text, origin in self.origins.items() if text in moved}
        learned = Learned(
            self.kinds,
            self.levels,
            self.extents,
            centred=centred,
            events=self.events,
            timelines=self.timelines,
            ahead=self.ahead,
            origins=origins,
            basis_sizes=self.basis_sizes,
            rough_smooths=self.rough_smooths,
            continuations=self.continuations,
            calendars=self.calendars,
            margins=self.margins,
            hole_sizes=self.hole_sizes,
        )
        return {node: term_for(node, learned) for node in self.formula.factors()}

    @property
    def _varying_factors(self) -> set[Node]:
        """The factors whose effects vary by group."""
        effects = self.formula.varying
        return {factor for effect in effects for term in effect.terms for factor in term}

    @cached_property
    def movable(self) -> set[Term]:
        """The factors of interactions that may be fitted about any origin, and reported raw."""
        if not self.formula.intercept:
            return set()
        smoothed = {
            node for term in (*self.smooths, *self.over_time) for node in term.node.children
        }
        return movable(self.coding.terms, self.coding.pieces, self._varying_factors | smoothed)

    @cached_property
    def factors(self) -> dict[Node, Term]:
        """The term for each factor, including those of the further formulas."""
        terms = dict(self._own_factors)
        for design in self.of_further.values():
            terms |= {node: term for node, term in design.factors.items() if node not in terms}
        return terms

    def arguments(self) -> list[Node]:
        """List the expressions whose extents the terms and the responses need."""
        nodes = [node for term in self.factors.values() for node in term.measured()]
        nodes += [node for response in self.formula.responses for node in standardised(response)]
        slopes = (term[0] for effect in self.formula.varying for term in effect.terms)
        nodes += [node for node in slopes if type(self.factors[node]) is Term]
        return list(dict.fromkeys(nodes))

    def wanted(self) -> Wanted:
        """Return what the terms must learn from the rows before a fit."""
        terms = self.factors.values()
        return Wanted(
            self.arguments(),
            list(dict.fromkeys(node for term in terms for node in term.smoothed())),
            list(dict.fromkeys(node for term in terms for node in term.labelled())),
        )

    @cached_property
    def measured(self) -> list[str]:
        """The predictors that are used as numbers, and so can lie outside the training rows."""
        names = dict.fromkeys(name for term in self.factors.values() for name in _ranged(term))
        return [name for name in names if self.kinds[name] in ("number", "date")]

    @cached_property
    def smoothed(self) -> set[str]:
        """The predictors that a smooth is a function of, unless it is periodic."""
        parts = (part for term in self.factors.values() for part in term.parts())
        return {name for part in parts if isinstance(part, Smooth) for name in _ranged(part)}

    @cached_property
    def smooths(self) -> list[Smoothing]:
        """The formula's smooths: its curves, its varying slopes and its surfaces."""
        return [cast(Smoothing, self.factors[n]) for n in self.formula.factors() if n.op in SMOOTHS]

    @cached_property
    def over_time(self) -> list[Varying]:
        """The terms whose hazard ratios vary with time."""
        return [term for term in self.factors.values() if isinstance(term, Varying)]

    @cached_property
    def within_smooths(self) -> dict[str, str]:
        """The name of each term that is only a smooth's straight part, with that smooth's name."""
        smooth_names: dict[str, str] = {}
        for smooth in self.smooths:
            node = smooth.node
            implied = smooth.implied(node)
            lines = [set(term) for term in implied if node.op != "s" or node.children[0] in term]
            for term in self.formula.terms:
                if set(term) in lines:
                    smooth_names.setdefault(":".join(factor.name for factor in term), node.name)
        return smooth_names

    def _coded(self, terms: Sequence[Product], intercept: bool) -> Coding:
        products = tuple(tuple(self.factors[node] for node in term) for term in terms)
        return Coding(products, intercept)

    @cached_property
    def coding(self) -> Coding:
        """The coding of the fixed effects and the smooths as columns."""
        return self._coded(self.formula.terms, self.formula.intercept)

    @cached_property
    def groups(self) -> list[GroupTerm]:
        """The random effects, gathered into one term for each grouping or series."""
        by_grouping: dict[object, list[RandomEffect]] = {}
        for effect in self.formula.varying:
            key = effect if effect.grouping.op == SERIES else frozenset(effect.grouping.children)
            by_grouping.setdefault(key, []).append(effect)
        return list(map(self._group_term, by_grouping.values()))

    def _group_term(self, parts: list[RandomEffect]) -> GroupTerm:
        node = parts[0].grouping
        kind = SeriesTerm if node.op == SERIES else GroupTerm
        return kind(
            cast(Levels, self.factors[node]),
            tuple((self._coded(part.terms, part.intercept), part.correlated) for part in parts),
            tuple(part.label for part in parts),
        )

    @cached_property
    def visits(self) -> VisitTerm | None:
        """The term us(visit | id), if the formula has one."""
        if (node := self.formula.visits) is None:
            return None
        visit, subjects = cast(Visit, self.factors[node]), cast(Levels, self.factors[node.value])
        responses = tuple(self.formula.responses[0].columns())
        return VisitTerm(visit, subjects, node.labelled_part.name in self.moving, responses)

    @cached_property
    def layout(self) -> Layout:
        """What the columns mean, in the form that the fitting methods take.

        In a model with only fixed effects, a category of very many levels is marked, so that a
        method can absorb it.
        """
        layout = self._layout_of(self.coding)
        is_plain = layout.intercept and not (
            layout.has_scales
            or layout.formulas
            or layout.censored
            or self.is_further
            or self.relative
        )
        piece = self.coding.large_piece() if is_plain else None
        if piece is None:
            return layout
        rest = Coding(tuple(term for term in self.coding.terms if term != piece.owner), True)
        columns = range(piece.start, piece.start + piece.size)
        return replace(layout, large=LargeCategory(columns, self._layout_of(rest)))

    def _layout_of(self, coding: Coding) -> Layout:
        """Describe a coding's columns, followed by one for each piece of a baseline hazard."""
        formula, pieces = self.formula, coding.pieces
        if formula.intercept and INTERCEPT in coding.names:
            raise InputError(f'A column is called {quoted(INTERCEPT)}. Rename it, or add "- 1".')
        alone = [(piece.factors[0], piece.start) for piece in pieces if len(piece.factors) == 1]
        starts = {piece.owner: piece.start for piece in reversed(pieces)}
        stops = {piece.owner: piece.start + piece.size for piece in pieces}
        own_priors = with_own_priors(coding.terms, coding.intercept)
        polynomials = [powers for term, start in alone if (powers := term.recoding(start))]
        n_constants = 0 if self.breaks is None else (len(self.breaks) + 1) * (len(self.strata) or 1)
        return Layout(
            (*coding.names, *(f"baseline[{at + 1}]" for at in range(n_constants))),
            formula.intercept,
            self.classes or tuple(response.name for response in formula.responses),
            partial(term_priors, own_priors, pieces, coding.intercept) if own_priors else None,
            with_origins(recoding(polynomials), pieces),
            formula.responses[0].name,
            tuple(
                TermColumns(
                    name_of(term), range(starts[term], stop), any(factor.basis for factor in term)
                )
                for term, stop in stops.items()
            ),
            bool(formula.offsets),
            tuple(smooth for term, start in alone for smooth in term.smooths(start)),
            tuple(group.grouping for group in self.groups),
            {name: design.layout for name, design in self.of_further.items()},
            nesting=partial(nesting, [group.levels for group in self.groups], self.nesting),
            censored=self.censored,
            strata=self.strata,
            relative=self.relative,
            breaks=self.breaks,
            varying=varying_ratios(pieces, self.breaks),
            constants=range(len(coding.names), len(coding.names) + n_constants),
            visits=self.visits.layout if self.visits else None,
        )

    @property
    def sparse(self) -> bool:
        return self.coding.sparse

    @property
    def block_rows(self) -> int:
        """The number of rows to encode at a time."""
        width = max(self.coding.filled if self.sparse else self.layout.n_slopes, 8)
        # Each block gives sums for every level, so it needs several rows for each to pay its way.
        least = max([4 * width, *(8 * group.n_levels for group in self.layout.groups)])
        return max(_BLOCK_CELLS // width, min(least, 10**8 // width))

    def encode(self, chunk: Chunk, weights: str | None = None, *, labelled: bool = False) -> Block:
        """Encode complete rows as a block of the design matrix.

        If the rows are `labelled`, the block holds their response too. Rows of trials must first be
        split by `by_outcome`.
        """
        terms = self._own_factors
        entries = {
            term: term.entries(chunk) for node, term in terms.items() if node.op not in GROUPINGS
        }
        x, low = self.coding.matrix(chunk, entries)
        offsets = [entries[terms[node]].values[:, 0] for node in self.formula.offsets]
        weights = trials.COUNT if trials.COUNT in chunk.columns else weights
        bounds = self.bounds(chunk) if labelled else None
        if bounds is not None:
            y = midpoints(bounds)[:, None]
        elif labelled:
            y = self.response(chunk)
        else:
            y = np.empty((len(chunk), 0))
        return Block(
            with_zero_columns(x, len(self.layout.constants)),
            y,
            None if weights is None else np.asarray(chunk.columns[weights]),
            x_low=low,
            offset=reduce(np.add, offsets) if offsets else None,
            groups=tuple(group.rows(chunk, entries) for group in self.groups),
            further=tuple(design.encode(chunk) for design in self.of_further.values()),
            bounds=bounds,
            strata=self.strata_of(chunk),
            visits=self.visits.rows(chunk, labelled=labelled) if self.visits else None,
        )

    def strata_of(self, chunk: Chunk) -> Indices | None:
        """Return each row's place among the strata, or None if there are none."""
        strata = None
        for term in (self._own_factors[node] for node in self.formula.strata):
            codes = term.entries(chunk).places[:, 0]
            strata = codes if strata is None else strata * term.width + codes
        return strata

    def bounds(self, chunk: Chunk) -> Bounds | None:
        """Return each row's bounds on a censored response, or None if it is not censored."""
        response = self.formula.responses[0]
        return censoring.bounds(response, chunk, self.statuses) if self.censored else None

    def by_outcome(self, chunk: Chunk, weights: str | None) -> Chunk:
        """Split each row of trials into a weighted row for each class. Leave other rows alone."""
        if not self.has_trials:
            return chunk
        return trials.split(self.formula.responses[0], chunk, self.extents, weights)

    def response(self, chunk: Chunk) -> Responses:
        """Return the responses as (rows, responses), or for a classifier each row's class number.

        A censored response is given by the midpoint of its bounds.
        """
        responses = self.formula.responses
        if self.has_trials:
            return np.asarray(chunk.columns[trials.CLASS]).astype(np.intp)
        if (bounds := self.bounds(chunk)) is not None:
            return midpoints(bounds)[:, None]
        if not self.classes:
            return np.column_stack(
                [evaluate.numbers(node, chunk, self.extents) for node in responses]
            )
        values = evaluate.categories(responses[0], chunk, self.extents, self.kinds)
        return evaluate.level_numbers(responses[0].name, values, self.classes, chunk, "class")

    def smooth_columns(self, smooth: Smoothing, grid: Array, level: int) -> Matrix:
        """Return design rows on a grid that hold only one smooth and its straight part.

        `level` is the number of a level of the smooth's `by`. The shape is (points, slopes).
        """
        by_node = smooth.factors_at(grid, level)
        entries = {self.factors[node]: by_node[node] for node in by_node if node in self.factors}
        terms = [{smooth.node}, *map(set, smooth.implied(smooth.node))]
        if smooth.node.op == "te":
            terms.append(set(smooth.node.children))
        columns = np.zeros((len(grid), self.layout.n_slopes))
        chunk = Chunk({}, np.arange(len(grid)))
        for piece in self.coding.pieces:
            if piece.size and {factor.node for factor in piece.owner} in terms:
                values, places, _ = piece.entries(chunk, entries)
                np.put_along_axis(columns, piece.start + places, values, axis=1)
        return columns

    def observed_share(self, chunk: Chunk) -> Vector:
        """Return each row's observed share of the event, for a response of two classes."""
        if self.has_trials:
            return trials.share(self.formula.responses[0], chunk, self.extents)
        return self.response(chunk)

    def knows(self, chunk: Chunk) -> Mask:
        """Mark the rows in which every category has a level that was seen in training."""
        known = np.ones(len(chunk), dtype=bool)
        for node in (node for term in self.factors.values() for node in term.labelled()):
            if node.is_grouping:
                continue
            values = evaluate.categories(node, chunk, self.extents, self.kinds)
            places = {level: at for at, level in enumerate(self.levels[node.text])}
            known &= evaluate.label_places(values.labels, places)[values.codes] >= 0
        return known

    def new_levels(self, chunk: Chunk) -> dict[str, frozenset[NewLevel]]:
        """Return the unseen levels of each grouping that has any. A series' levels are points."""
        unseen = {group.name: group.levels.unseen(chunk) for group in self.groups}
        return {name: new for name, new in unseen.items() if new}

    def new_groups(self, new: Mapping[str, frozenset[NewLevel]]) -> dict[str, frozenset[str]]:
        """Return the labels of the wholly new groups and series among these new levels."""
        by_grouping = {
            group.name: group.levels.new_groups(new.get(group.name, ())) for group in self.groups
        }
        return {name: labels for name, labels in by_grouping.items() if labels}

    def with_levels(self, new: Mapping[str, frozenset[NewLevel]]) -> Design:
        """Return a design that also has these new groups and series, after those that it had."""
        levels = dict(self.levels)
        new_labels = self.new_groups(new)
        for group in sorted(
            (g for g in self.groups if g.name in new_labels), key=lambda g: g.is_series
        ):
            grouping = group.levels.series if isinstance(group.levels, Times) else group.levels
            if grouping is not None:
                known = levels[grouping.node.text]
                levels[grouping.node.text] = (
                    *known,
                    *sorted_labels(new_labels[group.name] - set(known)),
                )
        return replace(self, levels=levels)

    def expecting(self, new: Mapping[str, frozenset[NewLevel]]) -> Design:
        """Return a design in which every block numbers these new points of its series alike."""
        paths = (group for group in self.groups if group.is_series and group.name in new)
        ahead = {group.levels.node.text: new[group.name] for group in paths}
        return replace(self, ahead=ahead) if ahead else self

    def foreseeing(self, new: Mapping[str, frozenset[NewLevel]]) -> tuple[Design, list[Sized]]:
        """Return a design that numbers these new levels alike in every block.

        With it come the new levels of each grouping, in the order of `groups`.
        """
        design = self.with_levels(new).expecting(new)
        by_grouping: list[Sized] = []
        for group in design.groups:
            if isinstance(group.levels, Times) and group.levels.expected:
                points, _ = group.levels.expected
                by_grouping.append(points)
            else:
                by_grouping.append(new.get(group.name, ()))
        return design, by_grouping
