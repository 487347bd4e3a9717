"""This module holds the result of checking an approximate posterior by importance sampling."""

from __future__ import annotations

from dataclasses import dataclass

CHECK_DRAWS = 8000  # the default number of importance draws
MOST_PARETO_K = 0.7  # the usual limit in Pareto-smoothed importance sampling (Vehtari and others)
_MOST_EFFECTS = 500  # past which the weights degenerate even where each effect is nearly Gaussian


@dataclass(frozen=True)
class PosteriorCheck:
    """What importance sampling says about an approximate posterior.

    Attributes
    ----------
    pareto_k : float
        The tail shape of the importance weights. Above 0.7, the approximation is too far from
        the posterior for the other figures to mean anything.
    effective_draws : float
        The effective sample size of the weighted draws.
    log_evidence : float
        The sampled estimate, to set beside the model's.
    mean_shift : float
        The largest error in a coefficient's mean, in posterior sds.
    sd_error : float
        The largest relative error in a coefficient's sd.
    reliable : bool
        Whether `pareto_k` is at most 0.7 and both errors are at most 0.2.
    n_effects : int
        The number of group effects that were drawn. With hundreds, `pareto_k` can be high
        however good the approximation is for each.
    """

    pareto_k: float
    effective_draws: float
    log_evidence: float
    mean_shift: float
    sd_error: float
    reliable: bool
    n_effects: int = 0

    def __str__(self) -> str:
        """Say whether to trust the approximation, with the figures behind the verdict."""
        if self.pareto_k > MOST_PARETO_K and self.n_effects > _MOST_EFFECTS:
            return (
                f"Importance sampling can't judge this fit: over {self.n_effects:,} group effects, "
                f"even slight errors add up (Pareto k is {self.pareto_k:.2f}). That says nothing "
                "against it. Check a fit to the rows of a hundred groups or so."
            )
        if self.pareto_k > MOST_PARETO_K:
            return (
                f"Don't trust the approximation: Pareto k is {self.pareto_k:.2f}, above "
                f"{MOST_PARETO_K}. The posterior is far from Gaussian. Use a tighter prior, "
                "fewer terms or MCMC."
            )
        verdict = (
            "The approximation can be trusted" if self.reliable else "Don't trust the approximation"
        )
        return (
            f"{verdict}: means are within {self.mean_shift:.3f} sd and sds within "
            f"{self.sd_error:.0%} of importance sampling (Pareto k {self.pareto_k:.2f}, "
            f"{self.effective_draws:,.0f} effective draws)."
        )
