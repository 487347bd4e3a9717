"""The record of how a latent Gaussian model is approximated, and why.

`core.latent.strategy` chooses it, the solvers follow it, and the fit keeps it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from enum import StrEnum

_NO_LIMIT = 2**31


class Approximation(StrEnum):
    """A way to find the coefficients' posterior, given the hyperparameters."""

    EXACT = "exact"  # for a Gaussian response
    LAPLACE = "laplace"
    CORRECTED = "corrected"  # Laplace's covariance, about a mean that is corrected for skew
    EP = "ep"  # expectation propagation
    QUADRATURE = "quadrature"  # adaptive Gauss-Hermite, over each innermost level's effects
    VARIATIONAL = "variational"  # the Gaussian q of least KL(q, posterior)
    MODE = "mode"  # with no covariance


class Reason(StrEnum):
    """Why an approximation was taken."""

    # These are known before the fit.
    ASKED = "asked"
    GAUSSIAN_RESPONSE = "gaussian_response"
    SMALL_MODEL = "small_model"
    SMALL_GROUPS = "small_groups"
    FEW_ROWS_FOR_EACH = "few_rows_for_each"
    LINK_HAS_EDGE = "link_has_edge"
    MANY_ROWS = "many_rows"
    MANY_COEFFICIENTS = "many_coefficients"
    NO_EP = "no_ep"
    TOO_WIDE = "too_wide"
    # These are found by it.
    EP_FAILED = "ep_failed"
    DISCOUNTED_ROWS = "discounted_rows"
    SEPARATED_CLASSES = "separated_classes"
    THIN_LEVELS = "thin_levels"
    # A model file need not say.
    UNRECORDED = "unrecorded"


class Refinement(StrEnum):
    """A last step, which replaces each node's Gaussian by a mixture."""

    NONE = "none"
    SKEW = "skew"  # which matches the third cumulants
    IMPORTANCE = "importance"  # which is fitted to an importance sample


@dataclass(frozen=True, kw_only=True)
class Strategy:
    """Every choice of method that may change a latent model's answers.

    A node is one value of the hyperparameters, and a site is the Gaussian that stands in for one
    row's likelihood. The defaults are those of a fit that takes no short cut and no further step.
    """

    approximation: Approximation
    reason: Reason
    factor: str = ""  # the kind that holds the posterior precision, by its key in the registry

    # The coefficients, given the hyperparameters.
    starts_on_sample: bool = False  # whether Newton's method may start on a sample of the rows
    mends_overshoot: bool = False  # whether a correction that is too long is replaced at its node
    longest_correction: float = math.inf  # its squared length in posterior sds, before it is so
    tolerated_bias: float = math.inf  # in a grouping's sd, before quadrature takes over
    averages_others: bool = False  # whether quadrature averages over the other coefficients
    refinement: Refinement = Refinement.NONE
    importance_points: int = 0  # that it takes, if it is by importance sampling

    # The search for the hyperparameters, and the integral over them.
    free_noise_level: bool = False  # whether log σ is a coefficient, and so has no nodes
    takes_mode: bool = False  # whether their mode stands for their whole posterior
    holds_sites: bool = False  # whether the sites at the mode serve for every node
    sharp_scale: float = 0.0  # a log sd's posterior sd, under which quadrature's sites are held too
    cheap_factors: bool = True  # whether a search may try a point for each coordinate at each step
    stops_early: bool = False  # whether REML may stop on the average information
    most_nodes: float = math.inf  # that can be afforded where only the factor is made again
    most_refits: float = math.inf  # and where the rows are fitted again at each
    most_kept_nodes: int = _NO_LIMIT  # that the fit keeps, to answer with
    most_informations: int = _NO_LIMIT  # that those nodes have between them
    copula_from: int = _NO_LIMIT  # the number of uncertain hyperparameters that get that proposal

    # The evidence of more than two classes, which is otherwise Laplace's.
    evidence_series: bool = False  # whether it takes the next term of Laplace's series
    samples_large_series: bool = False  # whether importance sampling replaces a large term
    samples_variational: bool = False  # and whether it replaces the variational bound

    def using(self, approximation: Approximation, reason: Reason | None = None) -> Strategy:
        """Return the strategy with another approximation. A passing step needs no new reason."""
        return replace(self, approximation=approximation, reason=reason or self.reason)
