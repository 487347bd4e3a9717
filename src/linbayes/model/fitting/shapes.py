"""Making the smooths that have a `shape` monotone.

The model is first fitted with free smooths. Where the rows plainly go against a shape, the curve is
tied flat and the model is fitted again, so that the noise and the other terms allow for that. Its
posterior is then projected on the monotone curves.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
from scipy.linalg import block_diag

from linbayes.common.arrays import Indices, Mask, Matrix, Vector
from linbayes.common.notices import Notice
from linbayes.core.fits.fit import Fit, linear
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.methods import registry
from linbayes.core.methods.method import Method
from linbayes.core.posterior.projection import (
    misfits,
    nearest_rises,
    projected,
    root_of_rises,
    unsmoothed_root,
)
from linbayes.core.summaries.layout import Layout, SmoothColumns
from linbayes.errors import InputError, listing
from linbayes.formula.design import Design
from linbayes.formula.expressions import Node
from linbayes.formula.terms.smooth import Smooth
from linbayes.model.spec import Spec

_MOST_RISES = 1500  # each drawn curve costs up to their cube
_MOST_REFITS = 5
# The chi-square of a stretch that the rows plainly contradict, and the z of a fall that is named.
# A truth that is flat passes both in a few fits of a thousand.
_PLAIN_MISFIT, _PLAIN_FALL = 13.0, 3.5
_FURTHER_MISFIT = 6.0  # for which a stretch that is already flat is made longer
_RINGING = 0.2  # of a step: the most that a free smooth dips beside it
_BAYESIAN_TWINS = {"cox": "bayes-hazard", "ordinal": "bayes-ordinal"}


def monotone_smooths(design: Design) -> list[Smooth]:
    """List the smooths of a design's own formula that have a shape."""
    return [term for term in design.smooths if isinstance(term, Smooth) and term.direction]


def require_shapes_hold(design: Design, method: Method[Any], spec: Spec) -> None:
    """Refuse a shape that this model, or another of its terms, would break."""
    for label, part in {"": design, **design.of_further}.items():
        for node in (term.node for term in part.smooths if "shape" in term.node.options):
            if node.is_varying_slope:
                raise InputError(
                    f"{node.name} can't have a shape, as its direction turns with the sign of "
                    f"{node.children[1].name}. Drop shape, or give a category as by."
                )
            if label:
                raise InputError(
                    f"{node.name} can't have a shape in {label}. Only the first formula takes "
                    "one, so drop shape there."
                )
    for term in monotone_smooths(design):
        _require_model(term.node.name, design, method, spec)
        _require_alone(term, design, method)
    if sum(term.width for term in monotone_smooths(design)) > _MOST_RISES:
        raise InputError(
            f"The smooths with a shape have over {_MOST_RISES:,} B-splines in all. Give them a "
            "smaller k, or fewer levels of by."
        )


def _require_model(name: str, design: Design, method: Method[Any], spec: Spec) -> None:
    if len(design.classes) > 2 and not method.is_ordinal:
        raise InputError(
            f"{name} has no direction among classes that have no order. Use bayes-ordinal, or "
            "model one class against the rest."
        )
    if not method.bayesian:
        twin = "bayes-logistic" if design.classes else "bayes-linear"
        if f"bayes-{method.name}" in registry.MODELS:
            twin = f"bayes-{method.name}"
        raise InputError(
            f"The {method.name} model takes no shape, as in {name}: standard errors don't hold "
            f"where a curve is flat. Use {_BAYESIAN_TWINS.get(method.name, twin)}."
        )
    if visits := design.formula.visits:
        raise InputError(f"{visits.text} can't go with a shape, as in {name}. Drop the shape.")
    if spec.loo or spec.check:
        raise InputError(f"loo and check take no shape, as in {name}. Use validate.")


def _require_alone(term: Smooth, design: Design, method: Method[Any]) -> None:
    """Refuse other terms that move the mean whenever a monotone smooth's argument moves."""
    own = [{term.node}, *map(set, term.implied(term.node))]
    formula = design.formula
    products = [product for product in formula.terms if set(product) not in own]
    products += [(node,) for node in (*formula.offsets, *formula.strata)]
    others = [(":".join(node.name for node in product), product) for product in products]
    noise_moves_mean = method.response_family.of_times or design.logged is not None
    for effect in formula.varying:
        if effect.label != "noise" or noise_moves_mean:
            name = effect.grouping.name if effect.grouping.is_series else effect.text
            others.append((name, (effect.grouping, *(n for t in effect.terms for n in t))))
    for label, part in design.of_further.items():
        if label != "noise" or noise_moves_mean:
            others.append((f"the formula of {label}", tuple(part.formula.factors())))
    columns = set(term.argument().columns())
    shared = {name: columns & _moved_by(nodes) for name, nodes in others}
    if columns <= set().union(*shared.values()):
        # A smooth comes after its straight part, which the user may never have written.
        name = [name for name in shared if shared[name]][-1]
        raise InputError(
            f"{term.node.name} would not keep its shape, as {listing(sorted(shared[name]))} is "
            f"also in {name}. Drop that, or drop shape."
        )


def _moved_by(nodes: tuple[Node, ...]) -> set[str]:
    """Return the columns whose values, and not only their presence, these factors read."""
    moving = (node for node in nodes if not node.is_only_doubt)
    return {
        name for node in moving for name in node.columns_outside(lambda part: part.is_null_flag)
    }


@dataclass(frozen=True)
class _Curve:
    """One monotone curve, and the places of its rises among those of all the curves."""

    term: Smooth
    name: str
    places: Indices  # from the lowest x to the highest
    line: int | None  # that of its straight part's slope, where that is a rise of its own


@dataclass(frozen=True)
class Shapes:
    """The rises of a design's monotone curves, and those that have been tied to zero so far.

    On even knots, a rise is the gap between two neighbouring B-splines' coefficients, plus what the
    straight part gains from knot to knot. Where the knots follow the ranks, that gain differs along
    the curve, so the straight part and the B-splines are each made monotone.
    """

    design: Design
    curves: list[_Curve]
    rises: Matrix  # (rises, [intercept, slopes]), with the sign that must not be negative
    steps: Matrix  # its right inverse
    tied: Mask
    contradicted: Mask  # the rises along which the rows plainly go the other way

    @staticmethod
    def of(design: Design) -> Shapes:
        """Return the shapes of a design, with nothing tied."""
        size = design.layout.n_slopes + 1
        starts = {piece.owner: piece.start for piece in design.coding.pieces}
        curves: list[_Curve] = []
        rises, steps = np.zeros((0, size)), np.zeros((size, 0))
        for term in monotone_smooths(design):
            if term.extent.low == term.extent.high:
                continue
            parts, n_gaps = term.smooths(starts.get((term,), 0)), max(term.k - 1, 0)
            for level, part in enumerate(parts):
                gaps = len(rises) + level * n_gaps + np.arange(n_gaps)
                line = len(rises) + len(parts) * n_gaps + level
                if term.k:
                    curves.append(_Curve(term, part.name, gaps, line if term.rank else None))
                else:
                    curves.append(_Curve(term, part.name, np.array([line]), None))
            of_term, to_term = _rises_and_steps(design, term, parts)
            rises = np.vstack([rises, term.direction * of_term])
            steps = np.hstack([steps, term.direction * to_term])
        return Shapes(design, curves, rises, steps, *np.zeros((2, len(rises)), dtype=bool))

    @property
    def layout(self) -> Layout:
        """The design's layout, whose prior holds the tied rises at zero."""
        from linbayes.core.priors.ties import TiedColumns

        layout = self.design.layout
        if not self.tied.any():
            return layout
        smooths = list(layout.smooths)
        place = [smooth.name for smooth in smooths].index(self.curves[0].name)
        rises, steps = self.rises[self.tied], self.steps[:, self.tied]
        smooths[place] = TiedColumns(**vars(smooths[place]), rises=rises, steps=steps)
        return replace(layout, smooths=tuple(smooths))

    def flattened(self, fit: Fit, refit: Callable[[Layout], Fit]) -> tuple[Shapes, Fit]:
        """Tie the stretches that the rows plainly contradict, and fit again, until none is left."""
        shapes = self
        for _ in range(_MOST_REFITS if self.curves else 0):
            if (flatter := shapes._with_more_ties(linear(fit))) is None:
                break
            shapes, fit = flatter, refit(flatter.layout)
        return shapes, fit

    def _in_fit(self, fit: RegressionFit) -> Matrix:
        """Return the rises as weights on all a fit's plain coefficients."""
        width = fit.posterior.structure.n_columns
        return np.pad(self.rises, ((0, 0), (0, width)))[:, :width]

    def _metric(self, fit: RegressionFit) -> Matrix:
        layout = fit.stacking.whole(self.design.layout)
        return unsmoothed_root(fit.posterior, layout, {curve.name for curve in self.curves})

    def _flat_in(self, fit: RegressionFit, metric: Matrix) -> Mask:
        """Mark the rises that are zero in the monotone curves that are nearest a fit's mean."""
        is_flat = self.tied.copy()
        if len(rises := self._in_fit(fit)[~self.tied]):
            mean = rises @ fit.responses[0].centred
            is_flat[~self.tied] = nearest_rises(mean[None], rises @ metric)[0] == 0
        return is_flat

    def _with_more_ties(self, fit: RegressionFit) -> Shapes | None:
        """Return the shapes with the further ties that a fit calls for, or None if it has none."""
        free = ~self.tied
        if not free.any():
            return None
        rises = self._in_fit(fit) * free[:, None]
        mean = rises @ fit.responses[0].centred
        if (mean >= 0).all():
            return None
        loadings = root_of_rises(fit.posterior, rises)
        parts = np.zeros(len(mean))
        parts[free] = misfits(mean[free], loadings[free])
        if parts.clip(0).sum() <= (_FURTHER_MISFIT if self.tied.any() else _PLAIN_MISFIT):
            return None
        is_flat = self._flat_in(fit, self._metric(fit))
        tied, contradicted = self.tied.copy(), self.contradicted.copy()
        for curve in self.curves:
            if curve.line is not None and free[curve.line]:
                # A curve can be flat only without its straight part, so that goes first.
                tied[curve.line] = parts[[*curve.places, curve.line]].sum() > _PLAIN_MISFIT
                continue
            for run in _runs(curve.places, is_flat | (mean < 0) | (parts != 0)):
                is_begun = self.tied[run].any()
                if parts[run].sum() <= (_FURTHER_MISFIT if is_begun else _PLAIN_MISFIT):
                    continue
                # How far a flat stretch reaches is known well only from a fit that is near it.
                tied[run] |= is_flat[run] & (is_begun | (mean[run] < 0))
                contradicted[run] |= _falls_plainly(curve, run, mean, loadings)
        if (tied == self.tied).all():
            return None
        return replace(self, tied=tied, contradicted=contradicted & tied)

    def imposed(self, fit: Fit) -> Fit:
        """Project a fit that has these ties on the monotone curves, and name its flat stretches."""
        if not self.curves:
            return fit
        regression = linear(fit)
        (response,) = regression.responses
        free, rises = regression.posterior, self._in_fit(regression)
        metric = self._metric(regression)
        posterior = projected(free, response.centred, rises[~self.tied], rises[self.tied], metric)
        centred = response.centred + (posterior.mean - free.mean).plain(rises.shape[1])[0]
        raw = regression.stacking.whole(self.design.layout).raw(centred, regression.centre)
        response = replace(response, centred=centred, coefficients=raw, posterior=posterior)
        notices = (*fit.notices, *self._notices(self._flat_in(regression, metric)))
        assert regression.scales is not None
        flat = {curve.name: 0.0 for curve in self.curves if self.tied[curve.places].all()}
        scales = replace(regression.scales, edf=regression.scales.edf | flat)
        return cast(Fit, replace(regression, responses=(response,), notices=notices, scales=scales))

    def _notices(self, is_flat: Mask) -> Iterator[Notice]:
        for curve in self.curves:
            runs = [run for run in _runs(curve.places, is_flat) if self.contradicted[run].any()]
            if not runs:
                continue
            term = curve.term
            stretches = listing(self._stretch(curve, run - curve.places[0]) for run in runs)
            yield Notice(
                "data",
                f"The rows plainly go against the shape of {curve.name}, so its curve is flat for "
                f"{term.argument().name} {stretches}. Check the direction, or drop shape.",
            )

    def _stretch(self, curve: _Curve, run: Indices) -> str:
        """Say where a run of rises makes a curve flat. An interval between knots takes three."""
        term = curve.term
        if len(run) == len(curve.places):
            return "throughout"
        grid = term.grid(400)
        shares = np.sort([run[0], run[-1] - 1]) / (term.k - 3)
        ends = np.interp(shares, term.share(grid), grid)
        argument = term.argument()
        if argument.is_column and self.design.kinds[argument.name] == "date":
            start, stop = map(str, np.floor(ends).astype("datetime64[D]"))
        else:
            digits = 1 - int(np.floor(np.log10(np.ptp(ends) or np.ptp(grid))))
            start, stop = (f"{round(end, digits) + 0.0:,.12g}" for end in ends.tolist())
        return f"near {start}" if start == stop else f"from about {start} to {stop}"


def _rises_and_steps(
    design: Design, term: Smooth, parts: list[SmoothColumns]
) -> tuple[Matrix, Matrix]:
    """Return a term's rises as weights on the coefficients, and a right inverse of that matrix.

    The gaps of each level come first, and then any straight parts that are rises of their own.
    """
    size, n_plain, k = design.layout.n_slopes + 1, design.layout.n_plain, term.k
    lines = np.zeros((len(parts), size))
    for level, line in enumerate(lines):
        low, high = design.smooth_columns(term, term.grid(2), level)
        line[1 : 1 + n_plain] = (high - low)[:n_plain] / max(k - 3, 1)
    to_lines = np.asarray(np.linalg.pinv(lines), np.float64)
    if not k:
        return lines, to_lines
    splines = slice(1 + parts[0].columns.start, 1 + parts[-1].columns.stop)
    differences = np.diff(np.eye(k), axis=0)
    gaps = np.zeros((len(parts) * (k - 1), size))
    gaps[:, splines] = block_diag(*[differences] * len(parts))
    to_gaps = np.zeros(gaps.T.shape)
    to_gaps[splines] = block_diag(*[np.linalg.pinv(differences)] * len(parts))
    if term.rank is not None:
        return np.vstack([gaps, lines]), np.hstack([to_gaps, to_lines])
    if term.by is None:
        # A step's own slope goes to the straight part, which so keeps its meaning under ties.
        knots = np.arange(k) - (k - 1) / 2
        slopes = knots @ to_gaps[splines] / (knots @ knots)
        to_gaps[splines] -= np.outer(knots, slopes)
        to_gaps += to_lines * slopes
    return gaps + np.repeat(lines, k - 1, axis=0), to_gaps


def _runs(places: Indices, chosen: Mask) -> list[Indices]:
    """Split the chosen ones among some consecutive places into unbroken runs."""
    kept = places[chosen[places]]
    return np.split(kept, np.flatnonzero(np.diff(kept) > 1) + 1) if len(kept) else []


def _falls_plainly(curve: _Curve, run: Indices, mean: Vector, loadings: Matrix) -> bool:
    """Say whether a curve falls within a run by more than chance, or than it dips beside a step."""
    heights = np.append(0.0, mean[run].cumsum())
    errors = np.pad(loadings[run].cumsum(axis=0), ((1, 0), (0, 0)))
    covariance = errors @ errors.T
    earlier, later = np.triu_indices(len(heights), 1)
    falls = heights[earlier] - heights[later]
    variances = covariance.diagonal()[[earlier, later]].sum(axis=0) - 2 * covariance[earlier, later]
    is_plain = falls > _PLAIN_FALL * np.sqrt(np.maximum(variances, 0.0))
    # A step's dip is about as long as the step is blurred, and lies against it.
    length = int((later - earlier)[falls.argmax()])
    reach = min(2 * length + 2, max(len(curve.places) // 4, 1))
    before = np.arange(max(run[0] - reach, curve.places[0]), run[0])
    after = np.arange(run[-1] + 1, min(run[-1] + reach, curve.places[-1]) + 1)
    step = max(mean[before].sum(), mean[after].sum(), 0.0)
    return bool((is_plain & (falls > _RINGING * step)).any())
