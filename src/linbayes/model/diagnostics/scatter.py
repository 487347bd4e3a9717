"""Checks of how the rows scatter about the model: evenly, with light tails, and as it allows.

Each remedy keeps the question. One that would estimate a median in place of a mean is given only
where the two agree, or says so.
"""

from __future__ import annotations

import math

import numpy as np
from scipy.special import bdtr, chdtrc

from linbayes.common.arrays import dense, or_one
from linbayes.common.columns import Categories
from linbayes.core.inference.residual_tests import Residuals, ResidualTest
from linbayes.core.inference.studies import heterogeneity
from linbayes.core.linalg.stacks import by_level
from linbayes.core.summaries.blocks import less_offset
from linbayes.core.summaries.visits import MOST_VISITS
from linbayes.formula.curves.design import CurveDesign
from linbayes.formula.expressions import column_node
from linbayes.model.diagnostics.examination import SHARE, Examination
from linbayes.model.diagnostics.findings import CHANCE, USUAL_CHANCE, Evidence, Finding, judged
from linbayes.model.diagnostics.remedies import Remedy
from linbayes.model.diagnostics.zeros import model_of_amounts, remedy_for_amounts

# What a log of the response must add to the log likelihood: in all, and for each row.
_LOG_GAIN, _LOG_GAIN_BY_ROW = 5.0, 0.02
_MOST_LOG_COLUMNS = 300
_LOG_SD_PER_SCORE = 1.2  # how a log sd moves with the normal score of a residual's size
_SKEWED = 0.15  # Hinkley's skewness, which is 0.56 for an exponential distribution
_MOSTLY, _NEARLY_ALL = 0.7, 0.85  # shares of the far residuals, on one side
_FEWEST_IN_A_TAIL = 3
_ROBUST = Remedy.setting(errors="robust")
STUDENT = Remedy.setting(model="bayes-student")


def needs_log(exam: Examination) -> Finding | None:
    """Make Box and Cox's comparison of y and log y, by least squares within any groups."""
    design, counts, block = exam.design, exam.counts, exam.block
    if not exam.response.is_exact_number or design.logged or not exam.has_plain_noise:
        return None
    if design.visits:  # an sd that grows over the visits would pass for one that grows with y
        return None
    y = block.y[:, exam.which]
    if y.min() <= 0 or block.offset is not None or block.x.shape[1] > _MOST_LOG_COLUMNS:
        return None
    logs = np.log(y)
    columns = np.column_stack([y, math.exp(counts @ logs / counts.sum()) * logs, dense(block.x)])
    pairs = zip(block.groups, design.groups, strict=True)
    groupings = [rows.codes for rows, group in pairs if not group.is_series]
    codes = max(groupings, key=lambda c: len(np.unique(c)), default=np.zeros(len(y), np.intp))
    weight = block.weighted(np.ones(len(y)))
    sums = by_level(codes, codes.max() + 1, np.vstack([weight, columns.T * weight]))
    columns = (columns - (sums[1:] / or_one(sums[0])).T[codes]) * np.sqrt(weight)[:, None]
    x = columns[:, 2:] / or_one(np.linalg.norm(columns[:, 2:], axis=0))
    slopes, _, rank, _ = np.linalg.lstsq(x, columns[:, :2], rcond=1e-9)
    as_is, logged = ((columns[:, :2] - x @ slopes) ** 2).sum(axis=0)
    dof = counts.sum() - rank - len(np.unique(codes))
    if dof < 5 or not as_is > 1e-20 * (weight @ y**2):
        return None
    gain = math.log(as_is / max(logged, 1e-300)) / 2
    # The best power gains at least as much as the log, so this bounds the p-value of that test.
    statistic = 2 * gain * dof
    test = ResidualTest(
        statistic, float(chdtrc(1, max(statistic, 0.0))), "Twice the log likelihood ratio"
    )
    responses = [node.text for node in design.formula.responses]
    responses[exam.which] = f"log({responses[exam.which]})"
    is_large = gain >= _LOG_GAIN_BY_ROW
    text = (
        f"{exam.subject} is fitted far better by its log: it changes by factors, and not by steps. "
        "Put that in its place before anything else, as it may mend the other findings. The "
        "coefficients are then of its median, and not its mean. For factors on the mean, keep "
        f"{exam.subject} and use the model {model_of_amounts(exam)}."
    )
    return judged(
        "log",
        [Evidence(exam.subject, f"a log of {exam.subject} would fit better", test, gain, is_large)],
        float(chdtrc(1, 2 * _LOG_GAIN)),
        if_clear=f"A log of {exam.subject} would not clearly fit better.",
        if_fault=lambda _: (text, Remedy(response=" + ".join(responses))),
    )


def _noise_evidence(exam: Examination) -> list[Evidence]:
    """Return the evidence along each column, which outranks that along the mean."""
    return [
        Evidence(
            name or "the mean",
            f"the scatter of {exam.subject} changes with {name or 'its mean'}",
            pattern.test,
            pattern.share + bool(name),
            pattern.share > 2 * SHARE,
        )
        for name, pattern in exam.noise_patterns.items()
    ]


def _noise_terms_so_far(exam: Examination) -> list[str]:
    formula = exam.design.further.get("noise", "").removeprefix("~")
    return [term.strip() for term in formula.split("+")]


def _noise_term(exam: Examination, name: str) -> str:
    """Write the term for the noise's formula: the column, or a smooth of it if a line won't do.

    Noise that changes with the mean gets every column.
    """
    if name not in exam.noise_patterns:
        return " + ".join(column_node(column).text for column in exam.noise_patterns if column)
    sizes, term = exam.residual_sizes, column_node(name).text
    if name not in exam.numbers:
        return term
    if term in _noise_terms_so_far(exam):
        return f"s({term})"
    straight = sizes.pattern(exam.bends(name, 1), sizes.span(np.zeros((len(exam.counts), 0))))
    return f"s({term})" if straight.share < 0.8 * exam.noise_patterns[name].share else term


def _as_visits(exam: Examination, name: str) -> Remedy | None:
    """Advise us() in place of a random intercept whose levels each have one row at each value."""
    state, design = exam.state, exam.design
    is_plain = not (design.visits or design.further or state.weights or state.imputation)
    if not (is_plain and state.method.takes_visits and name in exam.rows.columns):
        return None
    if isinstance(design, CurveDesign) or state.layout.paths:
        return None
    if state.method.known_sigma or len(exam.counts) != len(exam.rows):
        return None
    visits = Categories.of(exam.rows.columns[name], boolean=False)
    for group, rows in zip(design.groups, exam.block.groups, strict=True):
        n_cells = len(np.unique(rows.codes * len(visits.labels) + visits.codes))
        is_simple = all(part.is_column for part in group.levels.node.children)
        if is_simple and n_cells == len(visits.codes) and len(visits.labels) <= MOST_VISITS:
            terms = (v.text for v in design.formula.varying if v.grouping == group.levels.node)
            return Remedy((f"us({column_node(name).text} | {group.written})",), tuple(terms))
    return None


def uneven_noise(exam: Examination) -> Finding | None:
    """Test for heteroscedasticity along each column and along the fitted mean.

    This is a test of Breusch and Pagan's kind, on the normal scores of the residuals' sizes.
    """

    def explain(faults: list[Evidence]) -> tuple[str, Remedy]:
        so_far = exam.design.further.get("noise")
        term = _noise_term(exam, faults[0].about)
        model = {} if exam.state.takes("noise") else {"model": "bayes-linear"}
        remedy = Remedy.setting(noise=f"{so_far} + {term}" if so_far else f"~ {term}", **model)
        if set(term.split(" + ")) <= set(_noise_terms_so_far(exam)):  # so its shape is at fault
            remedy = _remedy_for_skew(exam)
        remedy = _as_visits(exam, faults[0].about) or remedy
        claim = faults[0].claim
        return (
            f"{claim[0].upper()}{claim[1:]}, so intervals are too wide in some places and too "
            "narrow in others.",
            remedy,
        )

    clear = "The noise is as even as the model takes it to be."
    return judged(
        "uneven noise", _noise_evidence(exam), exam.chance, if_clear=clear, if_fault=explain
    )


def is_skewed(exam: Examination) -> bool:
    """Say whether the residuals lean to one side, by quantiles that no single row can move."""
    order = np.argsort(exam.studentised)
    running = np.cumsum(exam.counts[order])
    places = np.searchsorted(running, np.array([0.05, 0.5, 0.95]) * running[-1])
    low, middle, high = exam.studentised[order][places]
    # The second bound is about twice this measure's standard error under heavy tails.
    return bool(
        abs(high + low - 2 * middle) > max(_SKEWED, 3 / math.sqrt(running[-1])) * (high - low)
    )


def _has_one_tail(exam: Examination) -> bool:
    """Say whether the residuals that lie beyond two sds, or beyond three, are mostly on one side.

    A few must nearly all be there. Of many, a smaller share will do, if a sign test is sure of it.
    """
    z = exam.studentised - np.average(exam.studentised, weights=exam.counts)
    z = z / math.sqrt(np.average(z**2, weights=exam.counts) or 1.0)
    for n_sds in 2, 3:
        fewer, more = sorted(float(exam.counts @ (side * z > n_sds)) for side in (-1, 1))
        is_sure = 2 * bdtr(round(fewer), max(round(fewer + more), 1), 0.5) < CHANCE
        if is_sure and more >= _MOSTLY * (fewer + more):
            return True
        if n_sds == 2 and more >= max(_NEARLY_ALL * (fewer + more), _FEWEST_IN_A_TAIL):
            return True
    return False


def _remedy_for_skew(exam: Examination) -> Remedy:
    """Name a model that still estimates the mean."""
    y = exam.block.y[:, exam.which]
    if y.min() < 0 or exam.design.logged or exam.counts @ exam.studentised**3 < 0:
        takes_errors = exam.state.takes("errors")
        return _ROBUST if takes_errors else Remedy.setting(model="ols", errors="robust")
    return remedy_for_amounts(exam)


def heavy_tails(exam: Examination) -> Finding | None:
    """Test the residuals' kurtosis, once any clearly uneven noise has been divided out."""
    if not (exam.has_plain_noise and exam.family.log_concave):
        return None
    if (fit := exam.state.fit.regression) and fit.outcome.noise_shape:
        return None  # its noise has the residuals' own shape
    z = exam.studentised
    noise = _noise_evidence(exam)
    uneven = [
        tested
        for tested in noise
        if tested.is_large and tested.test.p_value * len(noise) < exam.chance
    ]
    if uneven:  # which would pass for heavy tails
        name = max(uneven, key=lambda tested: tested.size).about
        pattern = exam.noise_patterns[name if name in exam.noise_patterns else ""]
        z = z / np.exp(_LOG_SD_PER_SCORE * pattern.fitted)
    test, excess = Residuals(z, exam.residuals.sharpness, exam.counts).kurtosis()
    claim = f"large errors in {exam.subject} are commoner than a Gaussian allows"
    opening = f"L{claim[1:]}"
    if not (is_skewed(exam) or _has_one_tail(exam)):
        text = (
            f"{opening}, and they pull the fit. They are about as common on either side, so "
            "Student noise, which follows the median, estimates the same effects more precisely."
        )
        remedy = STUDENT
    else:
        text = (
            f"{opening}, mostly on one side. So its mean differs from its median, and a model that "
            "discounts those rows would no longer estimate the mean."
        )
        remedy = _remedy_for_skew(exam)
    finding = judged(
        "heavy tails",
        [Evidence(exam.subject, claim, test, excess, excess >= 1)],
        exam.chance,
        if_clear="Large errors are no commoner than the model expects.",
        if_fault=lambda _: (text, remedy),
    )
    if finding and finding.remedy == _ROBUST and exam.state.method.sandwiched:
        text = (
            f"{opening}. The coefficients' errors allow for that, but a new row's interval doesn't."
        )
        return Finding(finding.check, "doubt", text, None, finding.statistic, finding.p_value)
    return finding


def overdispersion(exam: Examination) -> Finding | None:
    """Judge Dean's test of counts or trials, and name a model that allows their variance."""
    if (evidence := exam.overdispersion) is None:
        return None
    state = exam.state
    if not exam.has_several_trials:
        remedy = Remedy.setting(model="bayes-negbin" if state.bayesian else "negbin")
    elif state.method.sandwiched:
        return None  # its errors already rest on the rows' own variance
    elif state.fit.classical and not state.layout.groups:
        remedy = _ROBUST
    else:
        remedy = Remedy(("(1 | row)",), new_column="row is a column that numbers the rows")
    return judged(
        "overdispersion",
        [evidence],
        CHANCE / 2.75,  # z = 2.8, since a sum of squares has a longer tail than a Gaussian
        if_clear="The counts vary no more than the model allows.",
        if_fault=lambda _: (f"{evidence.claim}, so its intervals are too narrow.", remedy),
    )


def studies(exam: Examination) -> Finding | None:
    """Test a common effect by Cochran's Q."""
    block, layout = exam.block, exam.state.layout
    if not exam.state.fit.known_errors or layout.has_scales or block.weight is None:
        return None
    x = np.column_stack([np.full(len(block), float(layout.intercept)), dense(block.x)])
    x[:, 1:] -= x[:, :1] * x[:, 1:].mean(axis=0)
    q, dof, p_value = heterogeneity(x, less_offset(block).y[:, exam.which], block.weight)
    test = ResidualTest(q, p_value, f"Cochran's Q on {dof} degrees of freedom")

    def explain(_: list[Evidence]) -> tuple[str, Remedy]:
        text = (
            f"The studies disagree by more than their errors allow (Q = {q:.3g}): "
            f"{1 - dof / q:.0%} of their variation is real, so the intervals are too narrow."
        )
        for name, codes in exam.unused.items():
            if len(np.unique(codes)) == len(codes):
                return text, Remedy((f"(1 | {column_node(name).text})",))
        return text, Remedy(("(1 | study)",), new_column="study is a column that names each study")

    return judged(
        "heterogeneity",
        [Evidence("the studies", "the studies disagree", test, q, True)],
        USUAL_CHANCE,  # this test has little power, and a wrong common effect misleads badly
        if_clear="The studies differ no more than their errors allow.",
        if_fault=explain,
    )
