"""Checks for what a formula may lack: a log, extra zeros, an interaction or a slope by group."""

from __future__ import annotations

import math
from itertools import combinations

import numpy as np
from scipy.special import ndtr

from linbayes.core.common.columns import Categories
from linbayes.core.fits.fit import of_numbers
from linbayes.core.linalg.arrays import Matrix, Vector, dense, or_one
from linbayes.core.linalg.stacks import by_level
from linbayes.errors import counted, listing
from linbayes.formula.expressions import column_node
from linbayes.formula.terms.group import GroupTerm
from linbayes.model.checking.examination import SHARE, Examination, Finding

_MOST_PAIRED, _MOST_LEVELS, _MOST_DEGREES = 12, 12, 40
_LOG_GAIN, _LOG_GAIN_BY_ROW = 5.0, 0.02  # in the log likelihood
_FEWEST_ZEROS, _MORE_ZEROS = 5, 1.1


def needs_log(one: Examination) -> Finding | None:
    """Box and Cox's comparison of the two likelihoods, by least squares within any groups."""
    design, counts, block = one.design, one.counts, one.block
    if design.classes or design.censored or design.logged or not one.in_units:
        return None
    y = block.y[:, one.which]
    if (
        y.min() <= 0
        or block.offset is not None
        or one.state.fit.known_errors
        or block.x.shape[1] > 300
    ):
        return None
    logs = np.log(y)
    both = np.column_stack([y, math.exp(counts @ logs / counts.sum()) * logs, dense(block.x)])
    plain = [own.codes for own, g in zip(block.groups, design.groups, strict=True) if not g.is_path]
    codes = max(plain, key=lambda own: len(np.unique(own)), default=np.zeros(len(y), np.intp))
    weight = block.weighted(np.ones(len(y)))
    sums = by_level(codes, codes.max() + 1, np.vstack([weight, both.T * weight]))
    both = (both - (sums[1:] / or_one(sums[0])).T[codes]) * np.sqrt(weight)[:, None]
    x = both[:, 2:] / or_one(np.linalg.norm(both[:, 2:], axis=0))
    slopes, _, rank, _ = np.linalg.lstsq(x, both[:, :2], rcond=1e-9)
    as_is, logged = ((both[:, :2] - x @ slopes) ** 2).sum(axis=0)
    if (dof := counts.sum() - rank - len(np.unique(codes))) < 5 or not as_is > 1e-20 * (
        weight @ y**2
    ):
        return None
    gain = math.log(as_is / max(logged, 1e-300)) / 2
    if gain * dof < _LOG_GAIN or gain < _LOG_GAIN_BY_ROW:
        return "log", True, f"A log of {one.subject} would fit no better.", None
    response = design.formula.responses[one.which]
    text = (
        f"{one.subject} is fitted far better by its log: it changes by factors, and not by steps. "
        "Put that in its place before anything else, as it may mend the other findings."
    )
    return "log", False, text, f"log({response.text})"


def zeros(one: Examination) -> Finding | None:
    state, design, response = one.state, one.design, one.family.response
    if design.classes or design.censored or design.logged or state.fit.no_intervals:
        return None
    y = one.block.y[:, one.which]
    if y.min() != 0 or response.high < math.inf or state.fit.known_errors:
        return None
    seen, whole = one.counts @ (y == 0), not (y % 1).any()
    # Under a Gaussian, a zero stands for all that would be rounded to it, or lie below.
    top = np.diff(np.unique(y)).min(initial=1.0) / 2 if one.in_units else 0.0
    pieces = one.block.pieces(width=state.fit.width)
    each = (
        of_numbers(state.fit).laws(p)[one.which].cdf_and_sf(np.full(len(p), top))[0] for p in pieces
    )
    chances = np.concatenate(list(each))
    expected, sd = one.counts @ chances, math.sqrt(one.counts @ (chances * (1 - chances)))
    unlikely = ndtr((expected + 0.5 - seen) / max(sd, 1e-9)) < one.chance
    if not (
        unlikely and seen >= max(_FEWEST_ZEROS, _MORE_ZEROS * expected, 0.02 * one.counts.sum())
    ):
        return "zeros", True, "Zeros are no commoner than the model expects.", None
    bayes = "bayes-" if state.bayesian else ""
    if design.further.keys() & {"zeros", "hurdle"}:
        remedy = "Refit on rows like these."
    elif response.whole:
        remedy = 'zeros="~ 1"'
    else:
        remedy = f'hurdle="~ 1", with model="{bayes}{"negbin" if whole else "gamma"}"'
    text = (
        f"{one.subject} has {counted(round(seen), 'zero')}, where the model expects about "
        f"{expected:,.0f}. It understates the chance of a zero, and so misstates the rest."
    )
    return "zeros", False, text, remedy


def _contrasts(one: Examination, name: str) -> Matrix | None:
    """A number's ranks, or a category's levels but one. None if it has too many."""
    if name in one.design.measured:
        return one.bends(name, 1)
    labels = Categories.of(one.rows.columns[name], boolean=False)
    present = np.unique(labels.codes)
    return (
        (labels.codes[:, None] == present[1:]) * 1.0 if 1 < len(present) <= _MOST_LEVELS else None
    )


def _leading(one: Examination) -> dict[str, Matrix]:
    """Those of the predictors that the fit follows most."""
    names = [name for name in one.design.predictors if name in one.moving]
    each = {n: own for n in names[: 8 * _MOST_PAIRED] if (own := _contrasts(one, n)) is not None}
    gaps = one.fitted - one.counts @ one.fitted / one.counts.sum()
    sizes = {name: np.abs((one.counts * gaps) @ own).max() for name, own in each.items()}
    chosen = sorted(each, key=lambda name: -sizes[name])[:_MOST_PAIRED]
    return {name: own for name, own in each.items() if name in chosen}


def _written(one: Examination, name: str) -> str:
    """As the formula has it, where that is one column of the design or a category."""
    nodes = (node for node in one.design.factors if node.columns() == [name])
    plain = next((node for node in nodes if node.op in ("C", "log", "sqrt", "scale")), None)
    return (plain or column_node(name)).text


def interaction(one: Examination) -> Finding | None:
    design = one.design
    together = [{n for own in term for n in own.node.columns()} for term in design.coding.terms]
    strata = {name for node in design.formula.strata for name in node.columns()}
    each = {n: own for n, own in _leading(one).items() if n in set().union(*together) - strata}
    pairs = [
        (a, b)
        for a, b in combinations(each, 2)
        if each[a].shape[1] * each[b].shape[1] <= _MOST_DEGREES
        and not any({a, b} <= own for own in together)
    ]
    if not pairs:
        return None
    # A missed curve in either of two related columns would pass for their product.
    curves = [one.bends(name, 3) for name in each if name in design.measured]
    given, found = one.residuals.span(np.hstack([one.plain_columns, *curves, *each.values()])), {}
    for a, b in pairs:
        products = (each[a][:, :, None] * each[b][:, None]).reshape(len(one.rows), -1)
        pattern = one.residuals.pattern(products, given, robust=True)
        if one.matters(pattern, len(pairs)):
            found[a, b] = pattern.share
    if not found:
        return (
            "interaction",
            True,
            "No two columns act together in a way that the model misses.",
            None,
        )
    a, b = max(found, key=found.__getitem__)
    text = f"The effect of {a} depends on {b}, and the model takes it to be the same throughout."
    return "interaction", False, text, f"{_written(one, a)}:{_written(one, b)}"


def _varying(group: GroupTerm) -> dict[str, list[str]]:
    """By the text of each term whose slope varies already, its columns."""
    terms = (term for coding, _ in group.parts for term in coding.terms)
    return {
        ":".join(own.node.text for own in term): [n for own in term for n in own.node.columns()]
        for term in terms
    }


def slopes(one: Examination) -> Finding | None:
    each: dict[str, Vector] = {n: x[:, 0] for n, x in _leading(one).items() if x.shape[1] == 1}
    tests, groups = {}, {group.name: group for group in one.design.groups if not group.is_path}
    for group, rows in zip(one.design.groups, one.block.groups, strict=True):
        taken = {name for names in _varying(group).values() for name in names}
        if group.is_path or "" not in group.labels or not len(np.unique(rows.codes)) >= 3:
            continue
        for name in each.keys() - taken - set(group.levels.node.columns()):
            if (test := one.residuals.slopes_within(rows.codes, each[name]))[0] < 1:
                tests[name, group.name] = test
    if not tests:
        return None
    found = [
        key
        for key, (p, share) in sorted(tests.items())
        if p * len(tests) < one.chance and share > 2 * SHARE
    ]
    if not found:
        names = listing(sorted({name for _, name in tests}), most=4)
        return "slopes", True, f"No slope differs between the levels of {names}.", None
    name, grouping = max(found, key=lambda key: tests[key][1])
    terms = " + ".join(["1", *_varying(groups[grouping]), _written(one, name)])
    text = (
        f"The effect of {name} differs between the levels of {grouping}, so its interval is too "
        f"narrow. Change the term for {grouping}."
    )
    return "slopes", False, text, f"({terms} | {groups[grouping].written})"
