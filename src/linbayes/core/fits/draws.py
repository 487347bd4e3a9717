"""Random draws from a regression fit's posterior: of its parameters, and of rows' means."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from linbayes.common.arrays import Array, Indices, Mask, Matrix, affine
from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.factors.kept_levels import KeptLevels, levels_in
from linbayes.core.fits.fit import Columns, drawn
from linbayes.core.posterior.gaussian_mixture import GaussianMixture
from linbayes.core.posterior.scale_errors import for_new_rows
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.layout import Layout
from linbayes.core.summaries.timeline import NewPoints

if TYPE_CHECKING:
    from linbayes.core.fits.regression import RegressionFit


def curves(
    fit: RegressionFit, rows: Block, response: int, n: int, rng: np.random.Generator
) -> Matrix:
    """Return draws, by column, of each row's mean. A classical fit has none."""
    posterior = fit.responses[response].posterior
    if fit.classical or posterior is None or len(fit.class_weights) > 2:
        return np.zeros((len(rows), 0))
    if fit.scales is None or fit.levels:  # the dense coefficients are then all that there is
        offsets = affine(rows.x, fit.centre, posterior.draw(n, rng)[0])
        return fit.family.link.inverse(fit.linear_predictor(rows, response)[:, None] + offsets)
    new_levels = [group.new for group in rows.groups]
    if kept := KeptLevels.of(fit.posterior.structure, levels_in(rows), new_levels, n):
        fit = fit.of_levels(kept)
        rows = kept.renumbered(rows)
    effects, nodes = fit.posterior.draw_all(n, rng)
    eta = fit.joint.eta_at(rows, effects)
    seed = int(rng.integers(2**63))
    for number, is_new, effect in _new_effects(fit.posterior, rows, effects, nodes, seed):
        z = fit.stacking.tiled(rows.groups[number].z[is_new])
        for term, predictor in enumerate(fit.stacking.of_terms[number]):
            eta[predictor, is_new] += z[:, term, None] * effect[:, term].T
    dispersions = fit.posterior.dispersions[nodes]
    return fit.outcome.typical_values(
        fit, rows, eta, effects.plain(fit.posterior.structure.n_columns), dispersions
    )


def _new_effects(
    posterior: GaussianMixture, rows: Block, effects: Coefficients, nodes: Indices, seed: int
) -> Iterator[tuple[int, Mask, Array]]:
    """Yield, for new levels: their grouping, their rows, and offsets by draw, term and row."""
    for number, group in enumerate(rows.groups):
        roots = posterior.group_roots[number][nodes]
        places = group.codes - posterior.structure.n_levels[number]
        if isinstance(group.new, NewPoints):
            rng = np.random.default_rng([seed, number])
            at_points = posterior.drawn_at(number, group.new, effects, nodes, rng)
            yield number, places >= 0, at_points[:, :, places[places >= 0]]
            continue
        for place in np.unique(places[places >= 0]):
            # Seeded by its label, a new group has the same effect in every block.
            label = group.new[place].encode(errors="replace")
            z = np.random.default_rng([seed, number, *label]).standard_normal(roots.shape[:2])
            yield number, places == place, np.einsum("nij,nj->ni", roots, z)[:, :, None]


def coefficient_draws(
    fit: RegressionFit, layout: Layout, n: int, rng: np.random.Generator
) -> tuple[Array, Matrix]:
    """Return raw coefficients of shape (n, responses, terms), and the dispersion of each."""
    coefficients, dispersions = [], []
    for response, posterior in zip(fit.responses, fit.require_posteriors(), strict=True):
        offsets, dispersion = posterior.draw(n, rng)
        raw_offsets = fit.raw_offsets(layout, posterior, offsets).T
        coefficients.append(response.coefficients[layout.reported] + raw_offsets)
        dispersions.append(dispersion)
    return np.stack(coefficients, axis=1), np.column_stack(dispersions)


def named_dispersions(fit: RegressionFit, dispersions: Array) -> Columns:
    """Return draws of the dispersion as the parameter that users know, if the family has one."""
    parameter = fit.family.dispersion_parameter
    if parameter is None or fit.known_errors:
        return {}
    return {parameter.name: parameter.value(fit.weight_unit * dispersions.ravel())}


def sample(fit: RegressionFit, layout: Layout, n: int, rng: np.random.Generator) -> Columns:
    """Tabulate draws of the coefficients, the hyperparameters and the groups' effects."""
    from linbayes.core.posterior.hyperparameters import reported_hyperparameters, scale_values

    if fit.scales is None or not len(fit.scales.values):  # as in Cox's model, which draws no scale
        coefficients, dispersions = coefficient_draws(fit, layout, n, rng)
        named = named_dispersions(fit, dispersions)
        return drawn(layout.terms, coefficients, "response", layout.outcomes, **named)
    if fit.levels:  # among so many rows, the dispersion is all but independent of the rest
        named = named_dispersions(fit, fit.scales.quantiles(-1, rng.random(n)))
        return drawn(layout.terms, coefficient_draws(fit, layout, n, rng)[0], "", (), **named)
    has_only_groups = layout.plain_groups and not layout.paths
    posterior = for_new_rows(fit.posterior) if has_only_groups else fit.posterior
    posterior = _without_series(posterior, layout, n)
    effects, nodes = posterior.draw_all(n, rng)
    estimates = fit.responses[0].coefficients
    offsets = (effects.plain(layout.n_slopes + 1) - posterior.mean.plain(layout.n_slopes + 1)).T
    reported = fit.raw_offsets(layout, posterior, offsets).T + estimates[layout.reported]
    weights = posterior.weights
    by_node = scale_values(layout, posterior.group_roots, posterior.nodes.series)
    *hyperparameters, dispersions = (
        fit.scales.smoothed(number, values[: len(weights)], weights, nodes, rng.random(n))
        for number, values in enumerate([*by_node, posterior.dispersions])
    )
    every = layout.raw(offsets, fit.centre).T + estimates
    columns = fit.outcome.further_draws(fit, layout, every, dispersions, rng)
    titles = (named.title for named in reported_hyperparameters(layout))
    columns |= zip(titles, hyperparameters, strict=True)
    for group, by_term in zip(layout.groups, posterior.by_grouping(effects), strict=True):
        if group.timeline:
            continue
        raw_effects = (group.to_raw @ by_term).transpose(1, 2, 0)
        for term, by_level in zip(group.terms, raw_effects, strict=True):
            names = (f"{term} | {group.name}[{level}]" for level in group.levels)
            columns |= zip(names, by_level, strict=True)
    return drawn(layout.terms, reported[:, None], "response", layout.outcomes[:1], **columns)


def _without_series(posterior: GaussianMixture, layout: Layout, n_draws: int) -> GaussianMixture:
    """Leave out the points of any series where that saves work, as the table doesn't hold them."""
    if not layout.paths or posterior.marginal_of is not None:
        return posterior
    levels = [np.arange(0 if group.timeline else group.n_levels) for group in layout.groups]
    kept = KeptLevels.of(posterior.structure, levels, [()] * len(levels), n_draws)
    return posterior.of_levels(kept) if kept else posterior
