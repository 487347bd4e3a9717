"""A stepwise search for the columns, pairs and triples that the evidence supports.

Each round adds the terms whose Bayes factor beats their prior odds, gives more functions to those
that use them, and drops those that others have made idle. The odds are those of a beta-binomial
prior (Scott and Berger, 2010): the more candidates are left out, the more the next one must show.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations
from typing import NamedTuple, TypeAlias

import numpy as np

from linbayes.common.arrays import Matrix, Vector, or_one, with_ties
from linbayes.core.priors.flexible import FlexibleBasis, own_functions
from linbayes.core.selection.responses import WorkingResponse
from linbayes.core.selection.screening import product_gains
from linbayes.core.selection.working import WIDE_SD, Evidence, WorkingModel
from linbayes.core.summaries.margin import Margin
from linbayes.parallel.progress import report_step

Inputs: TypeAlias = tuple[int, ...]
"""A term is known by the numbers of its variables, in increasing order."""

_SIZES = {1: (1, 16, 32, 64), 2: (12, 36, 100), 3: (24, 72)}  # by the number of inputs
_LEVELS_TRIED = 200  # the commonest of a large category, which speak for the rest
_MOST_ROUNDS = 16
# A gain is taken at the best scale, which flatters it by about this much.
_FLATTERY = 1.5
_LEAST_GAIN, _LEAST_GAIN_OF_PRODUCT = 0.1, 2.0  # however good the prior odds
_POOLED_GAIN = 2.0  # of all the columns that are out, as one term. Noise passes it 1 time in 50.
_FOR_WEAK_EFFECTS = 2.0  # the leniency that follows
_GAIN_TO_GROW = 1.0
_SLACK = 1.0  # by which a term may fall short of what it needed to join, before it leaves
_PRICE_OF_COLUMN = 0.02  # in log evidence, so that a basis grows only if that is of some use
_FULL = 0.2  # the share of its functions that a term must use, before more are tried
_MOST_SINGLES, _MOST_PRODUCTS = 150, 24  # that are scored exactly in one round
_MOST_SCREENED = 100  # variables whose products are screened
_WIDEST_PRODUCT = 200  # columns, which ties between levels can lead to
_BATCH_CELLS = 2**22


@dataclass(frozen=True)
class Variable:
    """A column that a search may use."""

    margin: Margin
    values: Vector
    is_kept: bool = False  # its own term is never dropped
    in_products: bool = True

    def leading(self, count: int) -> Matrix:
        """Return the few functions of it that vary most, as (functions, rows)."""
        table = own_functions(self.margin)
        order = np.argsort(-(table**2 @ self.margin.shares).round(9), kind="stable")
        return self.margin.places(self.values).values(table[order[:count]])


class Chosen(NamedTuple):
    """A term that a search ended with."""

    inputs: Inputs
    size: int
    edf: float
    gain: float


@dataclass
class Stepwise:
    """A search in progress. The model may have terms of its own, which stay."""

    model: WorkingModel
    variables: Sequence[Variable]
    most_columns: int
    products: bool = True
    leniency: float = 0.0  # taken from the evidence that a single column needs
    sizes: dict[Inputs, int] = field(default_factory=dict)  # of the terms that are in the model
    _last_tried: dict[tuple[Inputs, int], int] = field(default_factory=dict)  # the round
    _round: int = 0

    def run(self, start: Sequence[Chosen] = ()) -> list[Chosen]:
        """Search from the terms in `start` until a round changes nothing, and return the terms."""
        for chosen in start:
            self._add(chosen.inputs, chosen.size, 0.3)
            self.model.refit(1)
        for number, variable in enumerate(self.variables):
            if variable.is_kept and (number,) not in self.sizes:
                self._add((number,), self._first_sizes((number,))[-1], 0.3)
        self.model.refit()
        for self._round in range(_MOST_ROUNDS):
            report_step(f"Searching for terms, with {len(self.sizes)} so far")
            before = dict(self.sizes)
            self._join(self._singles())
            if self.products and (self._round or self.sizes == before):
                self._join(self._screened_products())
            self.model.refit()
            self._resize()
            self._prune()
            if self.sizes == before and not self._relents():
                break
            self.model.refit(1)
        model = self.model
        return [
            Chosen(term, size, model.edf(term), model.gain_of(term))
            for term, size in self.sizes.items()
        ]

    def _relents(self) -> bool:
        """Ask less of single columns from now on, if those that are out matter together.

        Many weak effects can be plain as a whole, though none is alone. Noise seldom is.
        """
        used = {number for term in self.sizes for number in term}
        out = [self._leading[number][:2] for (number,) in self._singles() if number not in used]
        if (
            self.leniency < 0
            or self.leniency >= _FOR_WEAK_EFFECTS
            or len(out) < 2
            or not self.sizes
        ):
            return False
        (together,) = self.model.tried([np.vstack(out)])
        if together.gain > _POOLED_GAIN:
            self.leniency = _FOR_WEAK_EFFECTS
        return together.gain > _POOLED_GAIN

    def hold(self, term: Inputs, size: int) -> None:
        """Add a term that is neither shrunk nor dropped."""
        variables = [self.variables[number] for number in term]
        margins = [variable.margin for variable in variables]
        is_category = len(term) == 1 and margins[0].labels
        basis = FlexibleBasis.of(margins, None if is_category else size, shrunk=False)
        columns = basis.columns([variable.values for variable in variables])
        columns -= columns.mean(axis=1, keepdims=True)
        columns /= or_one(np.abs(columns).max(axis=1, keepdims=True))
        self.model.add(("fixed", term), columns, WIDE_SD, is_learned=False)

    def columns(self, term: Inputs, size: int) -> Matrix:
        """Return a term's columns, without any that no row reaches."""
        variables = [self.variables[number] for number in term]
        basis = FlexibleBasis.of([variable.margin for variable in variables], size)
        columns = basis.columns([variable.values for variable in variables])
        is_idle = len(term) == 1 and len(columns) > 1 and not columns[-1].any()
        return columns[:-1] if is_idle else columns

    def _ladder(self, term: Inputs) -> Sequence[int]:
        """List the sizes that a term may have, up to the first that holds all its functions."""
        margins = [self.variables[number].margin for number in term]
        if len(term) == 1 and margins[0].labels:
            return [_LEVELS_TRIED]
        sizes, most = _SIZES[len(term)], math.prod(len(own_functions(m)) for m in margins)
        if len(term) == 1:
            most = margins[0].n_values - 1
        return sizes[: 1 + sum(size < most for size in sizes)]

    def _first_sizes(self, term: Inputs) -> Sequence[int]:
        return self._ladder(term)[: 2 if len(term) == 1 else 1]

    def _add(self, term: Inputs, size: int, sd: float) -> None:
        self.model.add(term, self.columns(term, size), sd)
        self.sizes[term] = size

    def _drop(self, term: Inputs) -> None:
        self.model.drop(term)
        del self.sizes[term]

    def _needed(self, term: Inputs) -> float:
        """Return the gain that a term needs, from how many of its kind are in and are out."""
        others = [other for other in self.sizes if other != term]
        used = {number for other in others for number in other}
        n_in = sum(len(other) == len(term) for other in others)
        if len(term) == 1:
            if term[0] in used:  # a column that acts with another seldom does nothing alone
                return _LEAST_GAIN
            n_out = len(self.variables) - n_in
            needed = max(math.log(n_out / (n_in + 1)), 0.0) + _FLATTERY - self.leniency
            return max(needed, _LEAST_GAIN)
        n_new = len(set(term) - used)
        n_candidates = math.comb(len(used), len(term) - n_new) * math.comb(
            len(self.variables) - len(used), n_new
        )
        odds = math.log(max((n_candidates - n_in) / (1 if n_new else n_in + 1), 1.0))
        return max(odds + _FLATTERY * n_new, _LEAST_GAIN_OF_PRODUCT)

    def _singles(self) -> list[Inputs]:
        """List the variables that are out, or of very many, those that a quick score favours."""
        out = [number for number in range(len(self.variables)) if (number,) not in self.sizes]
        if len(out) > _MOST_SINGLES:
            gains = self._single_gains(out)
            out = [out[at] for at in _best_first(gains)[:_MOST_SINGLES]]
        return [(number,) for number in out]

    def _single_gains(self, numbers: Sequence[int]) -> Vector:
        ones = [np.ones((1, len(self.model.weights)))]
        return self._gains(ones, [self._leading[number] for number in numbers])[0]

    @cached_property
    def _leading(self) -> list[Matrix]:
        count = 5 if len(self.variables) <= _MOST_SCREENED / 2 else 3
        return [variable.leading(count) for variable in self.variables]

    def _gains(self, left: Sequence[Matrix], right: Sequence[Matrix]) -> Matrix:
        model, scores = self.model, self.model.scores
        return product_gains(left, right, model.weights, scores, scores**2 / model.response.copies)

    def _screened_products(self) -> list[Inputs]:
        """List the pairs, and the triples that extend a present pair, that look most promising."""
        used = {number for term in self.sizes for number in term}
        free = [at for at, variable in enumerate(self.variables) if variable.in_products]
        if len(free) < 2:
            return []
        if len(free) > _MOST_SCREENED:
            priorities = self._single_gains(free) + 1e9 * np.isin(free, list(used))
            free = sorted(free[at] for at in _best_first(priorities)[:_MOST_SCREENED])
        functions = [self._leading[number] for number in free]
        gains = self._gains(functions, functions)
        scored: dict[Inputs, float] = {
            (free[a], free[b]): gains[a, b] for a, b in combinations(range(len(free)), 2)
        }
        if pairs := [term for term in self.sizes if len(term) == 2]:
            thirds = [number for number in free if number in used]
            products = [self._leading_products(*pair) for pair in pairs]
            gains = self._gains(products, [self._leading[number][:3] for number in thirds])
            for pair, by_third in zip(pairs, gains, strict=True):
                for third, gain in zip(thirds, by_third, strict=True):
                    if third not in pair:
                        term = tuple(sorted((*pair, third)))
                        scored[term] = max(gain, scored.get(term, -math.inf))
        terms = [term for term in scored if term not in self.sizes and self._is_due(term, 0)]
        needed = {(len(term), len(set(term) - used)): term for term in terms}
        by_kind = {kind: self._needed(term) for kind, term in needed.items()}
        # The quick score understates a product that the model partly holds, so its odds count less.
        margins = [scored[term] - by_kind[len(term), len(set(term) - used)] / 2 for term in terms]
        chosen = [terms[at] for at in _best_first(margins)[:_MOST_PRODUCTS]]
        self._last_tried |= {(term, 0): self._round for term in chosen}
        return chosen

    def _leading_products(self, first: int, second: int) -> Matrix:
        a, b = self._leading[first], self._leading[second]
        return np.vstack([a[:3] * b[0], a[0] * b[1:3]])

    def _is_due(self, term: Inputs, size: int) -> bool:
        """Say whether a try is worth making, which it isn't if it failed in the last round."""
        return self._last_tried.get((term, size), -math.inf) < self._round - 1

    def _best_sizes(self, terms: Iterable[Inputs]) -> Iterator[tuple[Inputs, int, Evidence]]:
        """Yield each term with the first size that suits it best, and the evidence for that."""
        batch: dict[tuple[Inputs, int], Matrix] = {}
        results: dict[Inputs, list[tuple[int, Evidence]]] = {}

        def flush() -> None:
            tried = self.model.tried(list(batch.values())) if batch else []
            for (term, size), evidence in zip(batch, tried, strict=True):
                results.setdefault(term, []).append((size, evidence))
            batch.clear()

        for term in terms:
            for size in self._first_sizes(term):
                columns = self.columns(term, size)
                if len(columns) and (len(term) == 1 or len(columns) <= _WIDEST_PRODUCT):
                    batch[term, size] = columns
            if sum(columns.size for columns in batch.values()) > _BATCH_CELLS:
                flush()
        flush()
        for term, by_size in results.items():
            yield term, *max(by_size, key=lambda pair: pair[1].gain - _PRICE_OF_COLUMN * pair[0])

    def _join(self, terms: Sequence[Inputs]) -> None:
        """Add the best of these terms, one at a time, for as long as any has the evidence.

        A term's gain seldom rises as others join, so only the leader is scored again.
        """
        queue = {term: (size, evidence) for term, size, evidence in self._best_sizes(terms)}
        fresh = set(queue)
        while queue:
            margins = [evidence.gain - self._needed(term) for term, (_, evidence) in queue.items()]
            best = _best_first(margins)[0]
            if margins[best] <= 0:
                break
            term = list(queue)[best]
            size, evidence = queue[term]
            columns = self.columns(term, size)
            if term not in fresh:
                queue[term] = size, self.model.tried([columns])[0]
                fresh.add(term)
                continue
            del queue[term]
            if self.model.width + len(columns) <= self.most_columns:
                self._add(term, size, evidence.sd)
                fresh.clear()

    def _resize(self) -> None:
        """Try each term with more functions if it uses those it has, and a curve as a line."""
        gains = {term: self.model.gain_of(term) for term in self.sizes}
        for term in sorted(gains, key=lambda term: -round(gains[term], 6)):
            size, ladder, edf = self.sizes[term], self._ladder(term), self.model.edf(term)
            step = ladder.index(size)
            others = list(ladder[step + 1 : step + 2]) if size == 1 or edf > _FULL * size else []
            others += [1] if len(term) == step == 1 else []
            room = self.most_columns - self.model.width + size
            others = [other for other in others if other <= room and self._is_due(term, other)]
            if not others:
                continue
            self._last_tried |= {(term, other): self._round for other in others}
            sizes = [size, *others]
            tried = self.model.tried([self.columns(term, k) for k in sizes], instead_of=term)
            values = [e.gain - _PRICE_OF_COLUMN * k for e, k in zip(tried, sizes, strict=True)]
            values[0] += _SLACK / 2
            best = int(np.argmax(values))
            if sizes[best] > size:  # what it adds must not rest on a few rows
                (added,) = self.model.tried([self.columns(term, sizes[best])])
                best *= added.gain > _GAIN_TO_GROW
            if best:
                self._drop(term)
                self._add(term, sizes[best], tried[best].sd)

    def _prune(self) -> None:
        """Drop the weakest term, for as long as it falls clearly short."""
        while terms := [t for t in self.sizes if len(t) > 1 or not self.variables[t[0]].is_kept]:
            shortfalls = [self._needed(term) - self.model.gain_of(term) for term in terms]
            worst = _best_first(shortfalls)[0]
            if shortfalls[worst] <= _SLACK:
                break
            self._drop(terms[worst])


def _best_first(values: Sequence[float] | Vector) -> list[int]:
    """Order the places by decreasing value, but keep the order of those that nearly tie."""
    return list(np.argsort(-with_ties(values), kind="stable").tolist())


def unexplained_by(variable: Variable, response: WorkingResponse) -> float:
    """Return about the share of the response's variance that one variable alone leaves.

    It is what remains about a line within each slot, allowing for the degrees of freedom spent.
    """
    slots, x = variable.margin.places(variable.values)
    slots, x = slots + (x == 1), x % 1  # the last knot has a slot of its own
    weights, y = response.weights, response.y - np.average(response.y, weights=response.weights)
    y = y / (np.abs(y).max() or 1.0)

    totals = np.bincount(slots, weights)[slots]

    def about_means(values: Vector) -> Vector:
        return values - np.bincount(slots, weights * values)[slots] / totals

    x, gaps = about_means(x), about_means(y)
    spreads, products = np.bincount(slots, weights * x * x), np.bincount(slots, weights * x * gaps)
    sloped = spreads > 1e-12 * weights.mean()
    left = weights @ gaps**2 - (products[sloped] ** 2 / spreads[sloped]).sum()
    n_left = response.n - len(np.unique(slots)) - sloped.sum()
    if n_left < response.n / 10:
        return 1.0
    return float(max(left, 0.0) / n_left * response.n / (weights @ y**2 or 1.0))
