"""A regression with learned scales: those of its groups, smooths, noise or dispersion."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self, cast

import numpy as np
from scipy.special import expit

from linbayes.core.common import checks
from linbayes.core.common.labels import sorted_labels
from linbayes.core.decision.loss import prior_shifts, reweight
from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.factors.kept_levels import KeptLevels, levels_in
from linbayes.core.factors.level_sums import LevelSums
from linbayes.core.families.averaged import AveragedLaw
from linbayes.core.families.binomial import Binomial
from linbayes.core.families.family import Law
from linbayes.core.families.gaussian import MOST_VARIANCE, heteroscedastic_law
from linbayes.core.fits.fit import Columns, drawn, with_constant
from linbayes.core.fits.logistic import mixed_log_proba
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.integration.mixture import Mixture, Satterthwaite
from linbayes.core.linalg.arrays import Array, Indices, Mask, Matrix, Vector, affine, capped_exp
from linbayes.core.posterior.conditionals import StoredFactors
from linbayes.core.posterior.factored import Factored
from linbayes.core.posterior.posterior import estimate_table
from linbayes.core.posterior.predictor import Predictor
from linbayes.core.posterior.scales import Scales, scale_names, scale_values
from linbayes.core.posterior.shared_basis import NullSpace
from linbayes.core.summaries.blocks import Block, LevelRows, blank_row, map_rows
from linbayes.core.summaries.layout import Layout
from linbayes.core.summaries.timeline import NewPoints
from linbayes.errors import InputError


@dataclass(frozen=True, kw_only=True)
class ScaledFit(RegressionFit):
    """It has one response."""

    scales: Scales
    sums: LevelSums | None = None  # what the update of a Gaussian response starts from
    noise: ScaledFit | None = None  # of log σ: in reml, and in a posterior of format 2 or 3
    null_space: NullSpace | None = None

    @property
    def posterior(self) -> Factored:
        return cast(Factored, self.responses[0].posterior)

    def before_widening(self) -> Self:
        if not self.is_widened:
            return self
        (response,) = self.responses
        if isinstance(response.posterior, Factored):
            response = replace(response, posterior=replace(response.posterior, stretch=None))
        return replace(self, responses=(response,), row_effects=None)

    def statistics(self, layout: Layout) -> list[dict[str, Any]]:
        (found,) = super().statistics(layout)
        edf = dict(self.scales.edf)
        if self.noise and layout.noise:
            table = self.noise.coefficients(layout.noise, 0.95)
            found["noise"] = dict(zip(table["term"], table["estimate"].tolist(), strict=True))
            edf |= {f"noise: {name}": value for name, value in self.noise.scales.edf.items()}
        if layout.plain_groups:
            found["n_groups"] = {group.name: group.n_levels for group in layout.plain_groups}
        if layout.paths:
            found["time_step"] = {g.name: g.timeline.step for g in layout.groups if g.timeline}
        if layout.groups:
            shares = self.scales.shares.items()  # NaN for a grouping that the mean lacks
            found["variance_share"] = {name: None if np.isnan(v) else v for name, v in shares}
        return [found | ({"edf": edf} if edf else {})]

    def tables(self, layout: Layout, level: float) -> dict[str, Columns]:
        (stats,), tables = self.statistics(layout), {}
        if layout.plain_groups:
            tables["Groups"] = {
                "group": list(stats["n_groups"]),
                "levels": list(stats["n_groups"].values()),
                "share of variance": [self.scales.shares[name] for name in stats["n_groups"]],
            }
        if layout.paths:
            tables["Series"] = {
                "term": [path.name for path in layout.paths],
                "series": [len(path.levels) for path in layout.paths],
                "times": [path.n_levels for path in layout.paths],
                "step": list(stats["time_step"].values()),
                "share of variance": [self.scales.shares[path.name] for path in layout.paths],
            }
        if layout.groups:
            scales, paths = self.group_scales(layout, level), stats.get("time_step", {})
            names = zip(scales["group"], scales["term"], scales.pop("with"), strict=True)
            scales["term"] = [
                a if group in paths else f"cor({a}, {b})" if b else f"sd({a})"
                for group, a, b in names
            ]
            kinds = {"between groups": layout.plain_groups, "in time": layout.paths}
            spread = " and ".join(kind for kind, present in kinds.items() if present)
            tables[f"Spread {spread}, with {100 * level:.6g}% intervals"] = scales
        if edf := stats.get("edf"):
            tables["Smooths"] = {"smooth": list(edf), "degrees of freedom": list(edf.values())}
        if self.noise and layout.noise:
            tables["Log of the noise sd"] = self.noise.coefficients(layout.noise, level)
        return tables

    def parts(self, layout: Layout, level: float) -> dict[str, Columns]:
        if self.noise and layout.noise:
            return {"noise": self.noise.coefficients(layout.noise, level)}
        return {}

    def test_ranks(self) -> dict[str, float]:
        return self.scales.edf | self.scales.test_ranks

    def group_scales(self, layout: Layout, level: float) -> Columns:
        return self.scales.table(layout, level)

    def group_effects(self, layout: Layout, level: float) -> Columns:
        tables = []
        if not layout.plain_groups:
            raise InputError("This model has a series, and no groups. For its path, use explain.")
        for at, group in enumerate(layout.groups):
            if group.timeline:
                continue
            places = {name: place for place, name in enumerate(group.levels)}
            names, size = sorted_labels(group.levels), len(group.terms)
            codes = np.repeat([places[name] for name in names], size)
            own = LevelRows(codes, np.tile(group.to_raw, (len(names), 1)))
            # Rows that hold nothing but one effect of one level.
            blank = blank_row(layout).take(np.zeros(len(codes), np.intp))
            rows = replace(blank, groups=(*blank.groups[:at], own, *blank.groups[at + 1 :]))
            parts = [self._effects(piece, level) for piece in rows.pieces(width=self.width)]
            labels = {
                "group": [group.name] * len(codes),
                "level": [name for name in names for _ in group.terms],
                "term": list(group.terms) * len(names),
            }
            tables.append(
                labels | {key: np.concatenate([p[key] for p in parts]) for key in parts[0]}
            )
        return {key: [value for table in tables for value in table[key]] for key in tables[0]}

    def _effects(self, rows: Block, level: float) -> Columns:
        spread = self.posterior.of_rows(rows, 0 * self.centre, one=0.0)
        table = estimate_table(np.asarray(self.posterior.group_eta(rows)), spread, level)
        if not self.classical:
            return table
        return table | {
            "std_error": np.sqrt(spread.squares[:, 0]),
            "df": np.broadcast_to(spread.dof, len(rows)),
        }

    def predictors(self) -> list[Predictor]:
        return [replace(each, null_space=self.null_space) for each in super().predictors()]

    def _precision(self, rows: Block) -> Any:
        own = super()._precision(rows)
        if self.noise is None or rows.noise is None:
            return own
        return own * capped_exp(-2 * self.noise.linear_predictor(rows.noise, 0))

    def _law(self, rows: Block, eta: Vector, spread: Mixture, dispersion: Array) -> Law:
        if self.noise is None or rows.noise is None:
            law = super()._law(rows, eta, spread, dispersion)
            if isinstance(law, AveragedLaw) and law.plug_in:
                return replace(law, unseen=np.ravel(self.posterior.new_variances(rows)))
            return law
        own, centre = self.noise.posterior, self.noise.centre
        dispersion = (
            dispersion * capped_exp(2 * self.noise.linear_predictor(rows.noise, 0))[:, None]
        )
        if isinstance(spread, Satterthwaite):  # the noise's root holds the same moves of the scales
            changes = 2 * affine(rows.noise.x, centre, own.root(classical=True))
            count = spread.changes.shape[1]  # after imputation, one more than it may have
            spread = replace(spread, noise_changes=np.pad(changes, ((0, 0), (0, 1)))[:, :count])
        if self.classical:
            return super()._law(rows, eta, spread, dispersion)
        # In format 2 the nodes hold a factor that all rows share, and already allow for it.
        logs, weights = np.log(self.posterior.dispersions) / 2, self.posterior.weights
        variance = (
            own.of_rows(rows.noise, centre).std() ** 2 - weights @ (logs - weights @ logs) ** 2
        )
        variance = np.maximum(variance, 0.0)
        joint = not isinstance(self.posterior.nodes, StoredFactors)
        widened = np.exp(2 * np.minimum(variance, MOST_VARIANCE)) if joint else None
        return heteroscedastic_law(eta, spread, dispersion, variance, widened)

    def curves(self, rows: Block, at: int, n: int, rng: np.random.Generator) -> Matrix:
        if self.classical or self.levels:
            return super().curves(rows, at, n, rng)
        new = [group.new for group in rows.groups]
        if kept := KeptLevels.of(self.posterior.structure, levels_in(rows), new, n):
            return self.of_levels(kept)._curves(kept.renumbered(rows), at, n, rng)
        return self._curves(rows, at, n, rng)

    def of_levels(self, kept: KeptLevels) -> Self:
        """Return this fit with the marginal posterior of some levels, to draw from."""
        response = replace(self.responses[0], posterior=self.posterior.of_levels(kept))
        return replace(self, responses=(response,))

    def _curves(self, rows: Block, at: int, n: int, rng: np.random.Generator) -> Matrix:
        effects, nodes = self.posterior.draw_all(n, rng)
        new = self._new_effects(rows, effects, nodes, int(rng.integers(2**63)))
        return self._typical(self._drawn_eta(rows, at, effects, new), rows, effects, nodes)

    def _new_effects(
        self, rows: Block, effects: Coefficients, nodes: Indices, seed: int
    ) -> Iterator[tuple[int, Mask, Matrix]]:
        """For new levels: their grouping's place, their rows, and offsets by draw, term and row."""
        for number, group in enumerate(rows.groups):
            roots = self.posterior.group_roots[number][nodes]
            places = group.codes - self.posterior.structure.n_levels[number]
            if isinstance(group.new, NewPoints):
                rng = np.random.default_rng([seed, number])
                drawn = self.posterior.drawn_at(number, group.new, effects, nodes, rng)
                yield number, places >= 0, drawn[:, :, places[places >= 0]]
                continue
            for place in np.unique(places[places >= 0]):
                # Seeded by its label, a new group has the same effect in every block.
                label = group.new[place].encode(errors="replace")
                z = np.random.default_rng([seed, number, *label]).standard_normal(roots.shape[:2])
                yield number, places == place, np.einsum("nij,nj->ni", roots, z)[:, :, None]

    def _drawn_eta(
        self, rows: Block, at: int, effects: Coefficients, new: Iterable[tuple[int, Mask, Matrix]]
    ) -> Array:
        offsets = effects - self.posterior.mean
        eta = offsets.eta(self.posterior.structure.arranged(rows, self.centre)).T
        for number, chosen, effect in new:
            eta[chosen] += np.einsum("rt,ntr->rn", rows.groups[number].z[chosen], effect)
        return self.linear_predictor(rows, at)[:, None] + eta

    def _typical(self, eta: Matrix, rows: Block, effects: Coefficients, nodes: Indices) -> Array:
        """Each row's mean, at these draws of its η."""
        family = self.family.at(self._row_dispersions(self.posterior.dispersions[nodes], rows))
        return family.link.inverse(eta + family.mean_shift())

    def sample(self, layout: Layout, n: int, rng: np.random.Generator) -> Columns:
        if self.levels:  # among so many rows, the dispersion is all but independent of the rest
            named = self._named(self.scales.quantiles(-1, rng.random(n)))
            return drawn(layout.terms, self.draws(layout, n, rng)[0], "", (), **named)
        posterior = self.posterior
        if layout.paths and posterior.marginal_of is None:  # whose points are not in the table
            levels = [np.arange(0 if g.timeline else g.n_levels) for g in layout.groups]
            if kept := KeptLevels.of(posterior.structure, levels, [()] * len(levels), n):
                posterior = posterior.of_levels(kept)
        effects, nodes = posterior.draw_all(n, rng)
        offsets = effects.plain(layout.n_slopes + 1) - posterior.mean.plain(layout.n_slopes + 1)
        raw = (
            self._raw(layout, posterior, offsets.T).T
            + self.responses[0].coefficients[layout.reported]
        )
        at_nodes = [
            *scale_values(layout, posterior.group_roots, posterior.nodes.dynamics),
            posterior.dispersions,
        ]
        *scales, dispersions = (
            self.scales.smoothed(
                at, values[: len(posterior.weights)], posterior.weights, nodes, rng.random(n)
            )
            for at, values in enumerate(at_nodes)
        )
        every = layout.raw(offsets.T, self.centre).T + self.responses[0].coefficients
        more = self._further_draws(layout, every, dispersions, rng)
        paths = {group.name for group in layout.paths}
        for (name, term, other), values in zip(scale_names(layout), scales, strict=True):
            title = f"cor({term}, {other} | {name})" if other else f"sd({term} | {name})"
            more[f"{term}({name})" if name in paths else title] = values
        for group, own in zip(layout.groups, posterior.by_grouping(effects), strict=True):
            if group.timeline:
                continue
            for term, by_level in zip(
                group.terms, (group.to_raw @ own).transpose(1, 2, 0), strict=True
            ):
                names = (f"{term} | {group.name}[{level}]" for level in group.levels)
                more |= zip(names, by_level, strict=True)
        return drawn(layout.terms, raw[:, None], "response", layout.outcomes[:1], **more)

    def _further_draws(
        self, layout: Layout, raw: Matrix, dispersions: Array, rng: np.random.Generator
    ) -> Columns:
        """Of the parameters that are not the mean's. `raw` has every coefficient."""
        if not (self.noise and layout.noise):
            return self._named(dispersions)
        own = self.noise.draws(layout.noise, len(raw), rng)[0][:, 0]
        return {f"noise: {term}": v for term, v in zip(layout.noise.terms, own.T, strict=True)}


@dataclass(frozen=True, kw_only=True)
class EventFit(ScaledFit):
    """Of two classes."""

    predictive: str
    class_weights: Vector
    family: Any = field(default_factory=Binomial)

    def statistics(self, layout: Layout) -> list[dict[str, Any]]:
        return [stats | {"event": layout.outcomes[1]} for stats in super().statistics(layout)]

    def with_trials(self, doubled: int, log_ways: float) -> Self:
        response = replace(
            self.responses[0], stats=with_constant(self.responses[0].stats, log_ways)
        )
        return replace(self, n_rows=self.n_rows - doubled, responses=(response,))

    def predict(self, rows: Block) -> Matrix:
        def of_piece(piece: Block) -> Matrix:
            spread = self.posterior.of_rows(piece, self.centre)
            offsets = (
                np.zeros_like(spread.offsets) if self.predictive == "plugin" else spread.offsets
            )
            means = self.linear_predictor(piece, 0)[:, None] + offsets
            squares = spread.squares
            if self.classical:  # at the estimates, but a new group has its spread
                squares = 0 * squares + np.reshape(self.posterior.new_variances(piece), (-1, 1))
            return mixed_log_proba(means, squares, spread.weights, self.predictive)

        return map_rows(of_piece, rows, width=self.width)

    def log_proba(self, rows: Block, priors: Vector | None = None) -> Matrix:
        found = self.predict(rows)
        return found if priors is None else reweight(found, priors, self.class_weights)

    def proba_interval(self, rows: Block, level: float, priors: Vector | None = None) -> Array:
        if self.over_scales is not None:
            return self.over_scales.proba_interval(rows, level, priors)
        shift = np.diff(prior_shifts(priors, self.class_weights))

        def of_piece(piece: Block) -> Array:
            spread = self.posterior.of_rows(piece, self.centre)
            ends = np.column_stack(
                spread.interval(checks.interval_level(level), self.linear_predictor(piece, 0))
            )
            return np.stack([expit(-shift - ends[:, ::-1]), expit(shift + ends)], axis=1)

        return map_rows(of_piece, rows, width=self.width)
