"""Restricted maximum likelihood for groups and smooths, with Satterthwaite's degrees of freedom."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from linbayes.core.common.notices import dependent_columns
from linbayes.core.fits.regression import RegressionFit, ResponseFit
from linbayes.core.fits.scaled import ScaledFit
from linbayes.core.integration.lattice import Nodes, Proposal, weigh
from linbayes.core.integration.mixture import Satterthwaite
from linbayes.core.integration.peak import Peak, maximise
from linbayes.core.linalg.arrays import row_squares
from linbayes.core.methods.method import LinearMethod, Method, scale_sentences
from linbayes.core.methods.multilevel import GaussianModel, sums_for
from linbayes.core.posterior.factored import Estimated, Gaussians
from linbayes.core.posterior.scales import Scales
from linbayes.core.priors.learned import DensePrior
from linbayes.core.solvers.gaussian_scales import GaussianRows, RestrictedScales
from linbayes.core.solvers.integrated import AtNodes
from linbayes.core.solvers.problem import Problem, undetermined
from linbayes.core.summaries.blocks import Source
from linbayes.core.summaries.layout import Layout
from linbayes.errors import InputError

_SPACING = 5e-3
_ZERO = 2e-3  # of the least scale that the rows could show
_NUDGE = 1e-5  # in standard errors of the scales, for the derivatives of a variance


@dataclass(frozen=True)
class Reml(LinearMethod):
    def takes_scales(self) -> bool:
        return True

    def centres_powers(self, layout: Layout) -> bool:
        return True

    def has_leave_one_out(self) -> bool:
        return False

    def leave_one_out(self, fit: RegressionFit, source: Source) -> RegressionFit:
        return Method.leave_one_out(self, fit, source)

    def describe(self, fit: RegressionFit, layout: Layout) -> list[str]:
        return [
            *scale_sentences(layout, "maximise the restricted likelihood"),
            "Tests and intervals take Satterthwaite's degrees of freedom.",
            *super().describe(fit, layout),
        ]

    def fit(self, source: Source, previous: RegressionFit | None = None) -> RegressionFit:
        layout, sums = source.layout, sums_for(source, previous, self.precisions)
        design = Problem(sums.outline.moments, layout.plain, self.precisions)
        root = design.with_intercept(design.span.basis) * math.sqrt(design.moments.weight)
        rank = root.shape[1]
        if design.n - rank < 1:
            raise InputError(design.too_few_rows(rank).text)
        model = GaussianModel(layout, sums.outline, self.precisions)
        flat = DensePrior(np.zeros(len(root)), root, np.zeros(rank), (None,) * rank)
        prior, mean = model.prior(flat, sums.shift)
        problem = RestrictedScales(**model.settings(prior, GaussianRows.of_sums(sums, mean)))
        # The last step bounds the error of the degrees of freedom, and its square the rest.
        length = 2e-4 if design.n < 20_000 else _SPACING
        peak = maximise(problem.profile, problem.start(), _SPACING, 1e-10, length)
        theta = np.where(np.abs(peak.point) < _ZERO, 0.0, peak.point)
        axes = Proposal.around(peak, prior.is_sd).axes

        # The estimate, and then each independent move of the scales, with σ following it.
        solved = [
            problem.rows.solve(prior.free_roots(at[None]))
            for at in (theta, *(theta + _NUDGE * axes.T))
        ]
        factor, whitened, _ = solved[0]
        sigmas = np.sqrt(np.array([misfit[0] for _, _, misfit in solved]) / problem.dof)
        # The last move is σ's own.
        sigmas, solved = (
            np.append(sigmas, sigmas[0] * (1 + _NUDGE / math.sqrt(2 * problem.dof))),
            [*solved, solved[0]],
        )
        noise_changes = ((sigmas[1:] / sigmas[0]) ** 2 - 1) / _NUDGE
        shift = sums.shift[:-1]
        squares = (
            sigmas**2
            * np.array([row_squares(layout.raw(f.dense_root()[0], shift)) for f, _, _ in solved]).T
        )
        degrees = Satterthwaite.of(
            squares[:, 0], (squares[:, 1:] - squares[:, :1]) / _NUDGE, noise_changes
        ).dof
        notices = []
        if design.span.directions is not None:
            degrees[undetermined(design)] = np.nan
            notices.append(dependent_columns(np.array(layout.plain.names)[design.span.dependent]))
        kept = (
            solved
            if problem.most_nodes > 2 * len(solved)
            or np.nanmin(degrees[layout.reported], initial=np.inf) < 200
            else solved[:1]
        )
        gaussians = Gaussians.joined([f.gaussians(f.point(w)) for f, w, _ in kept]).widened(
            sigmas[: len(kept)]
        )
        posterior = Estimated(
            problem.arrangement,
            np.ones(1),
            sigmas[:1] ** 2,
            gaussians,
            _NUDGE,
            noise_changes,
            degrees,
            np.pad(axes[: len(prior.scale_names)], ((0, 0), (0, 1))),
        )

        point = np.append(math.log(sigmas[0] / problem.unit), theta)
        moves = np.vstack([noise_changes / 2, np.pad(axes, ((0, 0), (0, 1)))])
        joint = Peak(point, np.linalg.inv(moves @ moves.T), peak.converged)
        problem.last = [AtNodes(factor, factor.point(whitened), sigmas[:1], np.zeros(1))]
        scales = _scales(problem, joint)
        centred = prior.dense.mean + posterior.mean.border[0, : len(mean)]
        fit = factor.log_determinant[0] + problem.dof * (1 + math.log(math.tau * sigmas[0] ** 2))
        # The criterion is in the measure of the raw coefficients, as R has it.
        raw = layout.plain.raw(root, design.centre)[layout.reported]
        volume = np.linalg.slogdet(raw)[1] if len(raw) == rank else math.nan
        stats = {
            "sigma": float(sigmas[0]),
            "reml_log_likelihood": float(problem.log_jacobian - fit / 2 + volume),
        }
        return ScaledFit(
            shift,
            (ResponseFit(centred, layout.raw(centred, shift), stats, posterior),),
            None,
            method="restricted maximum likelihood",
            scales=scales,
            sums=sums,
            unseen=design.unseen,
            n_rows=design.moments.n_rows,
            weight=design.moments.weight,
            notices=(*notices, *problem.doubts(joint)),
            no_evidence=(
                "A restricted likelihood is no evidence. To compare models, use bayes-linear."
            ),
            classical=True,
            precisions=self.precisions,
        )


def _scales(problem: RestrictedScales, peak: Peak) -> Scales:
    """Intervals come from the restricted likelihood itself, taken as a density in θ."""
    edf, best = problem.edf(np.ones(1)), Nodes(peak.point[None], np.ones(1), 0.0)
    ranks = problem.by_smooth(problem.last[0].factor.test_shares()[0])
    estimates, shares = problem.sample(best)
    proposal = Proposal.around(peak, problem.signs)
    if proposal.n_free and problem.prior.layout.groups:
        problem.orthant = np.copysign(problem.prior.is_sd, peak.point[1:])
        size = proposal.size(problem.most_nodes)
        best = problem.survey(proposal) or weigh(problem.log_density, proposal, size)
    else:
        proposal = replace(proposal, n_free=0)
    fine = proposal.filled_in(best)
    return Scales(estimates[:, 0], problem.sample(fine)[0], fine.weights, edf, shares, ranks)
