"""The checks of `diagnose`. A finding must be unlikely by chance, and large enough to matter."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import ndtri

from linbayes.core.common.columns import Categories, Chunk
from linbayes.core.inference.misfit import Pattern, Residuals, bends, ranked
from linbayes.core.inference.studies import heterogeneity
from linbayes.core.linalg.arrays import Indices, Matrix, Vector, dense
from linbayes.core.summaries.blocks import Block, less_offset
from linbayes.errors import listing
from linbayes.formula.expressions import column_node
from linbayes.model.checking.outcomes import determines
from linbayes.model.state import State

CHANCE = 0.007  # for each check, over all the columns that it tries
_DISAGREE = 0.05
MOST_COLUMNS, _MOST_ADJUSTED = 50, 300
SHARE, _IN_ETA = 0.01, 0.1  # of the residual variance; in log or log-odds units

Finding = tuple[str, bool, str, str | None]
"""The check, whether it passed, what it found, and the remedy."""


def _all_differ(codes: Indices) -> bool:
    return len(np.unique(codes)) == len(codes)


@dataclass
class Examination:
    """Of one response, or one class against the rest."""

    state: State
    rows: Chunk
    block: Block
    subject: str
    residuals: Residuals
    fitted: Vector
    leverage: Vector | None  # where the rows are those that it was fitted on
    trials: Vector | None = None
    shape: Vector | None = None  # of any uneven noise that was found, as a log sd
    chance: float = CHANCE

    def __post_init__(self) -> None:
        self.family, self.design = self.state.method.response_family, self.state.design
        self.in_units = self.family.link.linear
        self.counts, outcomes = self.residuals.counts, self.state.layout.outcomes
        if self.leverage is not None and self.state.layout.has_scales:
            spent = np.maximum(self.counts, 1.0) @ self.leverage - self.state.layout.n_plain - 1
            self.residuals = replace(self.residuals, spent=max(float(spent), 0.0))
        row_design = self.state.row_design.within(self.rows.columns)
        if row_design.cluster and len(self.counts) == len(self.rows):
            units = Categories.of(self.rows.columns[row_design.cluster], boolean=False)
            clusters = row_design.clusters_of(self.rows, units).codes
            self.residuals = replace(self.residuals, clusters=clusters)
        self.which = outcomes.index(self.subject) if self.subject in outcomes else 0
        # No pattern can be sought along a column that the formula lets be empty.
        self.moving = self.design.moving - self.design.nullable.columns
        self.numbers = [name for name in self.design.measured if name in self.moving][:MOST_COLUMNS]

    def matters(self, found: Pattern, n_tried: int) -> bool:
        large = found.share > SHARE or (
            not self.in_units and self.residuals.in_eta(found.share) > _IN_ETA
        )
        return large and found.p_value * n_tried < self.chance

    def bends(self, name: str, degree: int) -> Matrix:
        return bends(np.asarray(self.rows.columns[name]), self.counts, degree)

    @cached_property
    def plain_columns(self) -> Matrix:
        """Those of the design that a test allows for, unless they are too many."""
        plain = self.state.layout.n_plain
        return dense(self.block.x[:, : plain if plain <= _MOST_ADJUSTED else 0])

    def curve(self) -> Finding | None:
        names = [name for name in self.numbers if name not in self.design.smoothed]
        if not names:
            return None
        given = self.residuals.span(self.plain_columns)
        each = {n: self.residuals.pattern(self.bends(n, 4), given, robust=True) for n in names}
        found = [
            n
            for n in sorted(each, key=lambda n: -each[n].share)
            if self.matters(each[n], len(each))
        ]
        if not found:
            return "curve", True, f"No missed curve shows in {listing(names, most=4)}.", None
        method, written = self.state.method, [column_node(name).text for name in found[:3]]
        remedy = " + ".join(f"s({name})" for name in written)
        if not method.takes_scales():
            remedy += self.with_scales()
        return (
            "curve",
            False,
            f"{self.subject} bends with {listing(found, most=3)} in a way that the model misses.",
            remedy,
        )

    def with_scales(self) -> str:
        """Return the end of a remedy that needs groups or smooths, if the model takes none."""
        method = self.state.method
        name = "bayes-logistic" if self.design.classes else method.with_scales[-1]
        return "" if method.takes_scales() else f', with model="{name}"'

    def _studentised(self) -> Vector:
        slack = 1.0 if self.leverage is None else np.maximum(1 - self.leverage, 0.05)
        return self.residuals.z / np.sqrt(slack)

    def noise(self) -> Finding | None:
        if (
            not (self.in_units and self.design.moving)
            or self.design.censored
            or self.state.fit.known_errors
        ):
            return None
        sizes = ndtri(ranked(np.abs(self._studentised()), self.counts))
        spread = Residuals(
            sizes, np.ones(len(sizes)), self.counts, clusters=self.residuals.clusters
        )
        given, bases = (
            spread.span(np.zeros((len(sizes), 0))),
            {n: self.bends(n, 3) for n in self.numbers},
        )
        for name in sorted(self.moving - set(self.design.measured))[:MOST_COLUMNS]:
            labels = Categories.of(self.rows.columns[name], boolean=False)
            if len(labels.labels) <= 30:
                bases[name] = np.eye(len(labels.labels))[labels.codes]
        bases |= {"": bends(self.fitted, self.counts, 2)} if len(bases) > 1 else {}
        each = {name: spread.pattern(basis, given) for name, basis in bases.items()}
        found = [
            n
            for n, p in each.items()
            if p.share > 2 * SHARE and p.p_value * len(each) < self.chance
        ]
        if not found:
            return "uneven noise", True, "The noise is as even as the model takes it to be.", None
        name = max(found, key=lambda name: (bool(name), each[name].share))
        self.shape = each[name].fitted
        term = (
            column_node(name).text if name else " + ".join(column_node(n).text for n in bases if n)
        )
        if (
            name in self.numbers
            and spread.pattern(bases[name][:, :1], given).share < 0.8 * each[name].share
        ):
            term = f"s({term})"
        so_far = self.design.further.get("noise")
        remedy = f'noise="{f"{so_far} +" if so_far else "~"} {term}"'
        if not self.state.takes("noise"):
            remedy += ', with model="bayes-linear"'
        text = (
            f"The scatter of {self.subject} changes with {name or 'its mean'}, so intervals are "
            "too wide in some places and too narrow in others."
        )
        return "uneven noise", False, text, remedy

    def tails(self) -> Finding | None:
        if (
            not (self.in_units and self.family.log_concave)
            or self.design.censored
            or self.state.fit.known_errors
        ):
            return None
        # A log sd moves by about 1.2 for each unit of the normal score of a residual's size.
        z = self._studentised() / (1.0 if self.shape is None else np.exp(1.2 * self.shape))
        p_value, excess = replace(self.residuals, z=z).kurtosis()
        if p_value >= self.chance or excess < 1:
            return "heavy tails", True, "Large errors are no commoner than the model expects.", None
        text = (
            f"Large errors in {self.subject} are commoner than a Gaussian allows, and they pull "
            "the fit."
        )
        return "heavy tails", False, text, 'model="bayes-student"'

    def dispersion(self) -> Finding | None:
        z = self.residuals.z
        if self.trials is not None and (self.trials > 1).any():
            skew = 1 - 2 * self.fitted
            if self.state.fit.classical and not self.state.layout.groups:
                remedy = 'errors="robust"'
            else:
                remedy = "(1 | row), where row is a column that numbers the rows"
        elif self.family.response.whole and self.family.spread is None and not self.design.classes:
            skew = np.ones(len(z))
            remedy = 'model="bayes-negbin"' if self.state.bayesian else 'model="negbin"'
        else:
            return None
        # Less its part that is linear in z, a square has a variance of 2 however small the mean.
        weight = self.counts * np.minimum(self.residuals.sharpness**2, 1.0)
        terms = z**2 - 1 - skew * z / self.residuals.sharpness
        excess, ratio = weight @ terms, 1 + weight @ terms / weight.sum()
        squares = 2 + 0 * z
        if self.design.further:  # with extra zeros that doesn't hold, so the rows tell it
            terms, weight = z**2 - 1, self.counts
            excess, ratio, squares = weight @ terms, 1 + weight @ terms / weight.sum(), terms**2
        if excess < 2.8 * math.sqrt(weight**2 @ (squares / self.counts)) or ratio < 1.15:
            return "overdispersion", True, "The counts vary no more than the model allows.", None
        text = (
            f"{self.subject} varies {ratio:.3g} times as much as the model allows, so its "
            "intervals are too narrow."
        )
        # The checks that follow allow for it.
        self.residuals = replace(self.residuals, z=z / math.sqrt(ratio))
        return "overdispersion", False, text, remedy

    def studies(self) -> Finding | None:
        block = self.block
        if not self.state.fit.known_errors or self.state.layout.has_scales or block.weight is None:
            return None
        x = np.column_stack(
            [np.full(len(block), float(self.state.layout.intercept)), dense(block.x)]
        )
        x[:, 1:] -= x[:, :1] * x[:, 1:].mean(axis=0)
        y = less_offset(block).y[:, self.which]
        q, dof, p_value = heterogeneity(x, y, block.weight)
        # This test has little power, and a common effect that is wrong misleads badly.
        if p_value >= _DISAGREE:
            return (
                "heterogeneity",
                True,
                "The studies differ no more than their errors allow.",
                None,
            )
        text = (
            f"The studies disagree by more than their errors allow (Q = {q:.3g} on {dof} degrees "
            f"of freedom): {1 - dof / q:.0%} of their variation is real, so the intervals are too "
            "narrow."
        )
        own = next((name for name, codes in self.unused.items() if _all_differ(codes)), None)
        remedy = "(1 | study), where study is a column that names each study"
        return "heterogeneity", False, text, f"(1 | {column_node(own).text})" if own else remedy

    @cached_property
    def _labels(self) -> dict[str, Indices]:
        used = {*self.design.kinds, *self.state.row_design.columns}
        columns = ((n, v) for n, v in self.rows.columns.items() if n not in used)
        return {
            name: values.codes + 1 for name, values in columns if isinstance(values, Categories)
        }

    @cached_property
    def _outcomes(self) -> list[str]:
        labels = self._labels.items()
        return [
            name for name, codes in labels if determines(self.state, self.rows, codes, self.counts)
        ]

    @property
    def unused(self) -> dict[str, Indices]:
        """The codes of the columns of labels that the model leaves out, and might take in."""
        return {name: codes for name, codes in self._labels.items() if name not in self._outcomes}

    def outcomes(self) -> Finding | None:
        if not self._outcomes:
            return None
        text = (
            f"The response can be read off {listing(self._outcomes, most=4)}, which may be an "
            "outcome and not a cause. Unless it is known beforehand, leave it out."
        )
        return "outcomes", True, text, None

    def groups(self) -> Finding | None:
        each = {
            n: self.residuals.within(own) for n, own in self.unused.items() if not _all_differ(own)
        }
        if not each:
            return None
        least = (2 if self.in_units else 1) * SHARE
        found = [
            n for n, (p, share) in each.items() if p * len(each) < self.chance and share > least
        ]
        if not found:
            return (
                "groups",
                True,
                f"Rows are no more alike within {listing(each, most=4)} than across.",
                None,
            )
        name = max(found, key=lambda name: each[name][1])
        few = len(Categories.of(self.rows.columns[name], boolean=False).labels) < 4
        written = column_node(name).text
        remedy = f"+ {written}" if few else f"(1 | {written}){self.with_scales()}"
        text = (
            f"Rows with the same {name} are alike: it accounts for {each[name][1]:.0%} of what the "
            "model leaves, and leaving it out makes some intervals too narrow."
        )
        return "groups", False, text, remedy

    def influence(self) -> Finding | None:
        # A path follows every row, and that moves nothing else.
        if self.leverage is None or self.design.censored or self.state.layout.paths:
            return None
        leverage, z = np.minimum(self.leverage, 0.999), self._studentised()
        cook = z**2 * leverage / (1 - leverage) / max(self.counts @ leverage, 1.0)
        # With few rows an outlier inflates the noise that it is judged by, so the bar is low.
        found = np.flatnonzero(
            (cook > 1) & (np.abs(z) > (2.5 if self.in_units else 3.5)) & (self.leverage < 0.999)
        )
        if not len(found):
            return "influence", True, "The fit doesn't turn on any one row.", None
        names = listing(self.rows.numbers[found[np.argsort(-cook[found])]], most=5)
        text = (
            f"The fit turns on {'row' if len(found) == 1 else 'rows'} {names}: without "
            f"{'it' if len(found) == 1 else 'any one'}, the coefficients move by "
            "more than their errors."
        )
        return (
            "influence",
            False,
            text,
            'model="bayes-student"'
            if self.in_units and not self.state.fit.known_errors
            else f"Check {'row' if len(found) == 1 else 'rows'} {names}.",
        )
