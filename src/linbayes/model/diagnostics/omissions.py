"""Checks for what a formula may lack: a curve, a grouping, an interaction or a slope by group."""

from __future__ import annotations

from itertools import combinations

import numpy as np

from linbayes.common.arrays import Matrix
from linbayes.common.columns import Categories
from linbayes.errors import listing
from linbayes.formula.curves.design import CurveDesign
from linbayes.formula.expressions import column_node
from linbayes.formula.terms.group import GroupTerm
from linbayes.model.diagnostics.examination import SHARE, Examination
from linbayes.model.diagnostics.findings import Evidence, Finding, judged
from linbayes.model.diagnostics.remedies import Remedy

_MOST_PAIRED, _MOST_LEVELS, _MOST_DEGREES = 12, 12, 40
_FEWEST_LEVELS = 4  # of a grouping. With fewer, a category does as well.
_FEWEST_CLUSTERS = 10  # with fewer, their errors say next to nothing


def curve(exam: Examination) -> Finding | None:
    """Test each numeric predictor for a missed curve: a score test of a quartic in its ranks."""
    names = [name for name in exam.numbers if name not in exam.design.smoothed]
    if not names:
        return None
    # A curve may have no level of its own, as one that starts from 0, and can then miss that too.
    layout = exam.state.layout
    is_whole = not layout.has_scales and exam.plain_columns.shape[1] == layout.n_plain
    may_miss_level = isinstance(exam.design, CurveDesign) and is_whole
    given = exam.residuals.span(exam.plain_columns, has_level=not may_miss_level)
    level = np.ones((len(exam.counts), int(may_miss_level)))
    evidence = [
        exam.evidence(
            name,
            f"{exam.subject} bends with {name} in a way that the model misses",
            exam.residuals.pattern(np.hstack([level, exam.bends(name, 4)]), given, robust=True),
        )
        for name in names
    ]

    def explain(faults: list[Evidence]) -> tuple[str, Remedy]:
        bent = [fault.about for fault in faults]
        smooths = [f"s({column_node(name).text})" for name in bent[:3]]
        text = f"{exam.subject} bends with {listing(bent, most=3)} in a way that the model misses."
        return text, exam.adding(*smooths)

    clear = f"No missed curve shows in {listing(names, most=4)}."
    finding = judged("curve", evidence, exam.chance, if_clear=clear, if_fault=explain)
    can_bend = [name for name in names if len(np.unique(np.asarray(exam.rows.columns[name]))) > 2]
    if finding is None and can_bend:
        text = f"The fit leaves too little to test {listing(can_bend, most=4)} for a missed curve."
        return Finding("curve", "note", text)
    return finding


def groups(exam: Examination) -> Finding | None:
    """Test each unused column of labels for an intraclass correlation of the residuals."""
    least = 2 * SHARE if exam.in_units else SHARE
    evidence = []
    for name, codes in exam.unused.items():
        if len(np.unique(codes)) < len(codes):
            test, share = exam.residuals.within(codes)
            claim = f"rows with the same {name} are alike"
            evidence.append(Evidence(name, claim, test, share, share > least))

    def explain(faults: list[Evidence]) -> tuple[str, Remedy]:
        name = faults[0].about
        text = (
            f"Rows with the same {name} are alike: it accounts for {faults[0].size:.0%} of what "
            "the model leaves, and leaving it out makes some intervals too narrow."
        )
        return text, _remedy_for_groups(exam, name)

    names = listing([tested.about for tested in evidence if tested.test.name], most=4)
    clear = f"Rows are no more alike within {names} than across."
    return judged("groups", evidence, exam.chance, if_clear=clear, if_fault=explain)


def _remedy_for_groups(exam: Examination, name: str) -> Remedy:
    """Advise a group term, or clusters in a model with robust errors, or else a category."""
    column, written = exam.rows.columns[name], column_node(name).text
    n_levels = len(Categories.of(column, boolean=False).labels)
    rows = exam.state.row_design
    is_robust = rows.cluster or (exam.state.method.sandwiched and not rows.sampled)
    if not is_robust and n_levels >= _FEWEST_LEVELS:
        return exam.adding(f"(1 | {written})")
    if not rows.cluster and n_levels >= _FEWEST_CLUSTERS:
        return Remedy.setting(cluster=name)
    return Remedy((written if isinstance(column, Categories) else f"C({written})",))


def outcomes(exam: Examination) -> Finding | None:
    """Note the unused columns from which the response can be read off, as they may leak it."""
    if not exam.outcomes:
        return None
    text = (
        f"The response can be read off {listing(exam.outcomes, most=4)}, which may be an outcome "
        "and not a cause. Unless it is known beforehand, leave it out."
    )
    return Finding("outcomes", "note", text)


def _leading(exam: Examination) -> dict[str, Matrix]:
    """Return the contrasts of the predictors that the fit follows most."""
    names = [name for name in exam.design.predictors if name in exam.moving][: 8 * _MOST_PAIRED]
    contrasts = {name: exam.contrasts(name, _MOST_LEVELS) for name in names}
    columns = {name: x for name, x in contrasts.items() if x is not None}
    gaps = exam.fitted - exam.counts @ exam.fitted / exam.counts.sum()
    sizes = {name: np.abs((exam.counts * gaps) @ x).max() for name, x in columns.items()}
    chosen = sorted(columns, key=lambda name: -sizes[name])[:_MOST_PAIRED]
    return {name: x for name, x in columns.items() if name in chosen}


def interaction(exam: Examination) -> Finding | None:
    """Test the product of each pair of leading predictors that no term has, by a score test."""
    design = exam.design
    together = [{n for f in term for n in f.node.columns()} for term in design.coding.terms]
    strata = {name for node in design.formula.strata for name in node.columns()}
    in_terms = set().union(*together) - strata
    columns = {name: x for name, x in _leading(exam).items() if name in in_terms}
    pairs = {
        f"{exam.written(a)}:{exam.written(b)}": (a, b)
        for a, b in combinations(columns, 2)
        if columns[a].shape[1] * columns[b].shape[1] <= _MOST_DEGREES
        and not any({a, b} <= names for names in together)
    }
    if not pairs:
        return None
    # A missed curve in either of two related columns would pass for their product.
    curves = [exam.bends(name, 3) for name in columns if name in design.measured]
    given = exam.residuals.span(np.hstack([exam.plain_columns, *curves, *columns.values()]))
    evidence = []
    for term, (a, b) in pairs.items():
        products = (columns[a][:, :, None] * columns[b][:, None]).reshape(len(exam.rows), -1)
        pattern = exam.residuals.pattern(products, given, robust=True)
        evidence.append(exam.evidence(term, f"the effect of {a} depends on {b}", pattern))
    if not any(tested.test.name for tested in evidence):
        return Finding("interaction", "note", "The fit leaves too little to test an interaction.")
    return judged(
        "interaction",
        evidence,
        exam.chance,
        if_clear="No missed interaction shows between two columns.",
        if_fault=lambda faults: (
            f"T{faults[0].claim[1:]}, and the model takes it to be the same throughout.",
            Remedy((faults[0].about,)),
        ),
    )


def _varying(group: GroupTerm) -> dict[str, list[str]]:
    """Return the columns of each term whose slope varies already, by that term's text."""
    terms = (term for coding, _ in group.parts for term in coding.terms)
    return {
        ":".join(f.node.text for f in term): [name for f in term for name in f.node.columns()]
        for term in terms
    }


def _terms_of(exam: Examination, group: GroupTerm) -> tuple[str, ...]:
    """Return the terms of the mean's formula that vary by this grouping."""
    varying = exam.design.formula.varying
    return tuple(v.text for v in varying if v.grouping == group.levels.node and not v.label)


def slopes(exam: Examination) -> Finding | None:
    """Test whether a leading predictor needs a random slope in a grouping of the model."""
    columns = {name: x[:, 0] for name, x in _leading(exam).items() if x.shape[1] == 1}
    evidence, groupings = [], {}
    for group, rows in zip(exam.design.groups, exam.block.groups, strict=True):
        if group.is_series or "" not in group.labels or len(np.unique(rows.codes)) < 3:
            continue
        varying = {name for names in _varying(group).values() for name in names}
        for name in sorted(columns.keys() - varying - set(group.levels.node.columns())):
            test, share = exam.residuals.slopes_within(rows.codes, columns[name])
            term = f"({' + '.join(['1', *_varying(group), exam.written(name)])} | {group.written})"
            claim = f"the effect of {name} differs between the levels of {group.name}"
            if test.name:
                evidence.append(Evidence(term, claim, test, share, share > 2 * SHARE))
                groupings[term] = group
    names = listing(sorted({group.name for group in groupings.values()}), most=4)
    return judged(
        "slopes",
        evidence,
        exam.chance,
        if_clear=f"No slope is seen to differ between the levels of {names}.",
        if_fault=lambda faults: (
            f"T{faults[0].claim[1:]}, so its interval is too narrow. Change the term for "
            f"{groupings[faults[0].about].name}.",
            Remedy((faults[0].about,), _terms_of(exam, groupings[faults[0].about])),
        ),
    )
