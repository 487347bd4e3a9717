"""The fit of a curve: a regression on its tangent design, reported by its own parameters."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, ClassVar, cast

import numpy as np

from linbayes.common import checks
from linbayes.common.arrays import Array, Indices, Mask, Matrix, Vector, runs
from linbayes.core.decision.loss import prior_shifts, reweight
from linbayes.core.families.curves.tangent import CurveBlock, CurveLayout
from linbayes.core.families.links import Link
from linbayes.core.fits.fit import Columns, drawn
from linbayes.core.fits.regression import RegressionFit, ResponseFit
from linbayes.core.integration.mixture import Mixture
from linbayes.core.integration.points import quantiles_over_points
from linbayes.core.integration.rules import hermite
from linbayes.core.integration.several import lower_roots
from linbayes.core.posterior.curves import CurvePredictor, CurveSample, as_curved
from linbayes.core.posterior.posterior import estimate_table
from linbayes.core.predictive.protocol import Predictive
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.layout import Layout

_ROWS_AT_ONCE = 64  # whose draws then take 2 MB for each parameter


def _of_draws(values: Matrix, level: float) -> Columns:
    """Tabulate the posterior mean, sd and interval of each row of draws."""
    tail = (1 - checks.interval_level(level)) / 2
    lower, upper = quantiles_over_points(values, [tail, 1 - tail])
    estimate, error = values.mean(axis=1), values.std(axis=1)
    return {"estimate": estimate, "std_error": error, "lower": lower, "upper": upper}


def _rows(table: Columns, chosen: Indices | slice) -> Columns:
    return {name: column[chosen] for name, column in table.items()}


@dataclass(frozen=True, kw_only=True)
class CurveFit(RegressionFit):
    """A fit whose estimates are the point at which its design touches the curve.

    A Bayesian one may have a sample of its exact posterior, which then gives every estimate and
    prediction. The tangent design's Gaussian posterior is left to say what new rows would tell.
    """

    drawn: CurveSample | None = None
    prior_moments: Matrix | None = None  # the mean and the sd of each coefficient, on its scale

    estimates: ClassVar[str] = "Parameters"

    @staticmethod
    def of(fit: RegressionFit, **more: Any) -> CurveFit:
        """Return a tangent design's fit as a curve's, with these further or changed fields."""
        return CurveFit(**{f.name: getattr(fit, f.name) for f in fields(RegressionFit)} | more)

    @property
    def curve(self) -> CurveFit:
        return self

    def _predictor(self, response: ResponseFit) -> CurvePredictor:
        return as_curved(super()._predictor(response), self.drawn)

    def predictors(self) -> list[CurvePredictor]:  # type: ignore[override]
        return list(map(self._predictor, self.responses))

    @cached_property
    def drawn_offsets(self) -> Matrix:
        """The sample's draws, by column, as offsets from the tangent's point."""
        assert self.drawn is not None
        return np.ascontiguousarray((self.drawn.coefficients - self.predictors()[0].mean).T)

    @property
    def width(self) -> int:
        return super().width if self.drawn is None else 2048

    def _is_curved(self, rows: Block) -> Mask:
        """Mark the rows that the tangent can't predict."""
        is_new = np.any([np.zeros(len(rows), bool), *cast(CurveBlock, rows).new_rows()], axis=0)
        return np.asarray(is_new | (self.drawn is not None))

    def _in_parts(self, rows: Block) -> Iterator[tuple[Indices, CurveBlock, bool]]:
        """Yield the places of some rows, those rows, and whether they need the curve itself."""
        is_curved = self._is_curved(rows)
        parts = [(np.flatnonzero(~is_curved), False)]
        parts += ((run, True) for run in runs(np.flatnonzero(is_curved), _ROWS_AT_ONCE))
        for places, needs_curve in parts:
            if len(places):
                yield places, cast(CurveBlock, rows.take(places).piece(slice(None))), needs_curve

    def _by_rows(
        self, rows: Block, on_tangent: Callable[[Block], Array], of_draws: Callable[[Any], Array]
    ) -> Array:
        """Answer each row from the tangent, or else from its `RowDraws`."""
        if not self._is_curved(rows).any():
            return on_tangent(rows)
        from linbayes.core.fits.curve_draws import RowDraws

        places, answers = [], []
        for chosen, part, needs_curve in self._in_parts(rows):
            places.append(chosen)
            answers.append(of_draws(RowDraws.of(self, part)) if needs_curve else on_tangent(part))
        return np.concatenate(answers)[np.argsort(np.concatenate(places))]

    def predictives(self, rows: Block, *, pooled: bool = False) -> list[Predictive]:
        if self.classifies or not self._is_curved(rows).any():
            return super().predictives(rows, pooled=pooled)
        from linbayes.core.fits.curve_draws import DrawnCurve, InParts, RowDraws

        places, parts = [], list[Predictive]()
        for chosen, part, needs_curve in self._in_parts(rows):
            places.append(chosen)
            if needs_curve:
                parts.append(DrawnCurve(self, part, RowDraws.of(self, part)))
            else:
                parts += super().predictives(part, pooled=pooled)
        return [InParts.of(parts, places)]

    def predict(self, rows: Block) -> Matrix:
        def of_draws(draws: Any) -> Matrix:
            if not self.classifies:
                return np.asarray(draws.mean[:, None])
            return np.column_stack([np.log1p(-draws.mean), np.log(draws.mean)])

        return self._by_rows(rows, super().predict, of_draws)

    def log_proba(self, rows: Block, priors: Vector | None = None) -> Matrix:
        weights, logs = self.classes.training_weights(self), self.predict(rows)
        return logs if priors is None else reweight(logs, priors, weights)

    def proba_interval(self, rows: Block, level: float, priors: Vector | None = None) -> Array:
        factors = np.exp(prior_shifts(priors, self.classes.training_weights(self)))

        def of_draws(draws: Any) -> Array:
            ends = draws.interval(level).T
            shares = np.stack([1 - ends, ends], axis=2) * factors
            shares /= shares.sum(axis=2, keepdims=True)
            return np.stack([shares[:, ::-1, 0], shares[:, :, 1]], axis=1)

        on_tangent = super().proba_interval
        return self._by_rows(rows, lambda part: on_tangent(part, level, priors), of_draws)

    def curves(self, rows: Block, response: int, n: int, rng: np.random.Generator) -> Matrix:
        if self.classical or self.no_intervals:
            return np.zeros((len(rows), 0))
        predictor = self.predictors()[0].for_rows(rows)
        return self.family.link.inverse(predictor.eta_at(rows, predictor.draws(n, rng)[0])[0])

    def on_scales(self, layout: Layout) -> tuple[Matrix, Vector]:
        """Return W and w, such that the coefficients on their scales are W @ flat vector + w."""
        layout = cast(CurveLayout, layout)
        matrix, constant = layout.curve.to_raw(layout.fitted_point)
        return self.predictors()[0].padded(np.pad(matrix, ((0, 0), (1, 0)))), constant

    def _estimates(self, layout: CurveLayout, level: float) -> Columns:
        """Tabulate each plain coefficient. One that has no formula is in its parameter's own units.

        Such an estimate is the inverse of that on its scale, as the ends of its interval are.
        """
        (predictor,), (weights, constant) = self.predictors(), self.on_scales(layout)
        values = errors = None
        if self.drawn is not None:
            values = weights @ self.drawn.coefficients.T + constant[:, None]
            table = _of_draws(values, level)
        else:
            errors = predictor.error_distribution(weights)
            test = ""
            if self.outcome.has_tests(self):
                plugs_in = self.family.dispersion_parameter and self.dispersion_root is None
                test = "t" if plugs_in or np.isfinite(errors.dof).any() else "z"
            table = estimate_table(weights @ predictor.mean + constant, errors, level, test=test)
        table = {name: np.array(column) for name, column in table.items()}
        for at, scale in enumerate(layout.curve.reported_scales):
            if scale.linear:
                continue
            estimate = table["estimate"][at]
            if values is not None:
                table["std_error"][at] = scale.inverse(values[at]).std()
            elif errors is not None and not self.classical:
                table["std_error"][at] = _posterior_sd(scale, estimate, errors.take(np.array([at])))
            else:
                table["std_error"][at] *= scale.derivatives(estimate)[0]
            for name in table.keys() - {"std_error", "df"}:
                # It can't be 0, so there is nothing to test.
                is_test = name.endswith("_value")
                table[name][at] = np.nan if is_test else scale.inverse(table[name][at])
        return table

    def typical_parameter(self, rows: CurveBlock, number: int, level: float) -> list[float]:
        """Return one parameter in the first row, without its groups' effects, and its interval."""
        (predictor,), curve, point = self.predictors(), rows.curve, rows.fitted_point
        own = (rows.own_x[0] - point.shift) * (curve.owners == number)
        weights = predictor.padded(np.append(0.0, own)[None])
        if self.drawn is not None:
            table = _of_draws(weights @ self.drawn.coefficients.T, level)
        else:
            errors = predictor.error_distribution(weights)
            table = estimate_table(weights @ predictor.mean, errors, level, test="")
        values = np.array([table[name][0] for name in ("estimate", "lower", "upper")])
        return list(curve.function.scales[number].inverse(values + point.origin[number]))

    def coefficients(self, layout: Layout, level: float) -> Columns:
        """Return a row for each parameter that has no formula."""
        layout = cast(CurveLayout, layout)
        constant = [p for p in layout.curve.parameters if p.layout is None]
        places = np.array([parameter.plain.start for parameter in constant], np.intp)
        return {"term": [p.name for p in constant]} | _rows(self._estimates(layout, level), places)

    def every_coefficient(self, layout: Layout, level: float) -> Columns:
        return {"term": list(layout.terms)} | self._estimates(cast(CurveLayout, layout), level)

    def parts(self, layout: Layout, level: float) -> dict[str, Columns]:
        """Return the coefficients of each parameter's formula, and those of the noise's."""
        layout, tables = cast(CurveLayout, layout), super().parts(layout, level)
        if self.drawn is not None and layout.noise is not None:
            tables["noise"] |= _of_draws(self._drawn_raw(layout)[self.stacking.places[1]], level)
        estimates = self._estimates(layout, level)
        for parameter, scale in zip(
            layout.curve.parameters, layout.curve.function.scales, strict=True
        ):
            if parameter.layout is not None:
                table = {"term": list(parameter.layout.terms)} | _rows(estimates, parameter.plain)
                tables[parameter.name] = with_ratios(table, scale)
        return tables

    def _drawn_raw(self, layout: Layout) -> Matrix:
        """Return the sample's dense coefficients, by column, in the tangent design's columns."""
        assert self.drawn is not None
        whole = self.stacking.whole(layout)
        return whole.raw(self.drawn.coefficients[:, : whole.n_slopes + 1].T, self.centre)

    def statistics(self, layout: Layout) -> list[dict[str, Any]]:
        (stats,) = super().statistics(layout)
        if self.drawn is not None:
            stats["method"] = "importance sampling"
            if layout.noise is not None:
                means = self._drawn_raw(layout)[self.stacking.places[1]].mean(axis=1)
                stats["noise"] = dict(zip(layout.noise.terms, means.tolist(), strict=True))
        return [stats]

    def tables(self, layout: Layout, level: float) -> dict[str, Columns]:
        layout, tables = cast(CurveLayout, layout), super().tables(layout, level)
        # Groups move the curve by more in some rows than in others, so they have no one share.
        tables.get("Groups", {}).pop("share of variance", None)
        parts, curve = self.parts(layout, level), layout.curve
        for parameter, scale in zip(curve.parameters, curve.function.scales, strict=True):
            if parameter.layout is not None:
                name = parameter.name if scale.linear else f"the {scale.scale} of {parameter.name}"
                title = f"Coefficients of {name}, with {100 * level:.6g}% intervals"
                table = parts[parameter.name]
                tables[title] = {k: table[k] for k in table if k not in ("t_value", "z_value")}
        if self.prior_moments is not None:
            mean, sd = self.prior_moments
            tables["Gaussian priors"] = {"term": layout.names_on_scales, "mean": mean, "sd": sd}
        return tables

    def coefficient_priors(self, layout: Layout) -> Columns | None:
        return None

    def group_effects(self, layout: Layout, level: float) -> Columns:
        table = super().group_effects(layout, level)
        if self.drawn is None:
            return table
        by_name = self._drawn_effects(layout, self.drawn.coefficients)
        keys = zip(table["term"], table["group"], table["level"], strict=True)
        return table | _of_draws(np.array([by_name[key] for key in keys]), level)

    def _drawn_effects(self, layout: Layout, flat: Matrix) -> dict[tuple[str, str, str], Vector]:
        """Return the draws of each effect, by its term, its grouping and its level."""
        by_name: dict[tuple[str, str, str], Vector] = {}
        for group, effects in zip(layout.groups, self.predictors()[0].split(flat)[1:], strict=True):
            for term, by_level in zip(
                group.terms, (group.to_raw @ effects).transpose(1, 2, 0), strict=True
            ):
                keys = ((term, group.name, level) for level in group.levels)
                by_name |= dict(zip(keys, by_level, strict=True))
        return by_name

    def sample(self, layout: Layout, n: int, rng: np.random.Generator) -> Columns:
        """Tabulate draws of the coefficients as they are reported, and of everything else."""
        layout = cast(CurveLayout, layout)
        table = (
            super().sample(layout, n, rng) if self.drawn is None else self._sampled(layout, n, rng)
        )
        return table | layout.reported_values(np.array([table[term] for term in layout.terms]))

    def _sampled(self, layout: CurveLayout, n: int, rng: np.random.Generator) -> Columns:
        """Return the table that a tangent design's fit would, from the sample."""
        from linbayes.core.posterior.hyperparameters import reported_hyperparameters, scale_values

        (predictor,), whole = self.predictors(), self.stacking.whole(layout)
        offsets, components = predictor.draws(n, rng)
        flat = offsets.T + predictor.mean
        raw = whole.raw(flat[:, : whole.n_slopes + 1].T, self.centre).T
        columns = self.outcome.further_draws(self, whole, raw, components.dispersions, rng)
        titles = (named.title for named in reported_hyperparameters(layout))
        values = scale_values(layout, list(map(lower_roots, components.groups)), {})
        columns |= zip(titles, values, strict=True)
        for (term, group, level), effects in self._drawn_effects(layout, flat).items():
            columns[f"{term} | {group}[{level}]"] = effects
        return drawn(layout.terms, raw[:, None, layout.reported], "", (), **columns)


def with_ratios(table: Columns, scale: Link) -> Columns:
    """Add the exponentials of some estimates and their intervals, if their scale gives a ratio."""
    if not scale.ratio:
        return table
    with np.errstate(over="ignore"):
        ends = {f"{scale.ratio}_{end}": np.exp(table[end]) for end in ("lower", "upper")}
        return table | {scale.ratio: np.exp(table["estimate"]), **ends}


def _posterior_sd(scale: Link, mean: float, errors: Mixture) -> float:
    """Return the sd of the inverse of one quantity, with each component taken as a Gaussian."""
    nodes, weights = hermite(15)
    spread = errors.std()[0] / np.sqrt((errors.squares + errors.offsets**2)[0] @ errors.weights)
    values = scale.inverse(
        mean + errors.offsets + spread * nodes[:, None] * np.sqrt(errors.squares)
    )
    gaps = values - weights @ values @ errors.weights
    return float(np.sqrt(weights @ gaps**2 @ errors.weights))
