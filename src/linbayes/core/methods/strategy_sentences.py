"""What a summary says of how a posterior was approximated, and why."""

from __future__ import annotations

from linbayes.core.fits.strategy import Approximation, Reason, Refinement, Strategy

_WAYS = {
    Approximation.EXACT: "its closed form at each value of the scales",
    Approximation.LAPLACE: "the Laplace approximation",
    Approximation.CORRECTED: "the Laplace approximation with a corrected mean",
    Approximation.EP: "expectation propagation",
    Approximation.QUADRATURE: "quadrature over each level's effects",
    Approximation.VARIATIONAL: "the closest Gaussian",
    Approximation.MODE: "its mode alone",
}
_REASONS = {
    Reason.ASKED: ", as asked",
    Reason.GAUSSIAN_RESPONSE: ", since the noise is Gaussian",
    Reason.SMALL_MODEL: ", since the model is small enough to afford it",
    Reason.SMALL_GROUPS: ", since the groups have few rows each",
    Reason.FEW_ROWS_FOR_EACH: ", since the rows are few for so many coefficients",
    Reason.LINK_HAS_EDGE: ", since rows near the edge of the link's range skew it",
    Reason.MANY_ROWS: ", since the rows are many",
    Reason.MANY_COEFFICIENTS: ", since the coefficients are many",
    Reason.NO_EP: ", since expectation propagation doesn't apply to this model",
    Reason.TOO_WIDE: ", since its covariance would be too large",
    Reason.EP_FAILED: ", since expectation propagation did not settle",
    Reason.DISCOUNTED_ROWS: ", since the rows are discounted",
    Reason.SEPARATED_CLASSES: ", since the classes are nearly separated",
    Reason.THIN_LEVELS: ", since the levels have little data",
    Reason.UNRECORDED: "",
}
_REFINEMENTS = {
    Refinement.SKEW: "It is skewed, so it is split into a few Gaussians.",
    Refinement.IMPORTANCE: "The rows are few, so importance sampling then mends it.",
}
_HELD = "To save time, the likelihood is approximated once, at the likeliest scales."
_AT_MODE = "The scales are held at their posterior mode."
_ITERATIVE = (
    "The crossed groupings are solved by conjugate gradients. Their levels' sds are estimates, "
    "which exact solves check to within 5%."
)


def factor_sentences(strategy: Strategy | None) -> list[str]:
    """Return a line about the factor, if that is not exact."""
    return [_ITERATIVE] if strategy is not None and strategy.factor == "iterative" else []


def strategy_sentences(strategy: Strategy | None) -> list[str]:
    """Return a line of one or two sentences, or nothing for a fit that has no strategy."""
    if strategy is None:
        return []
    text = f"The posterior is given by {_WAYS[strategy.approximation]}{_REASONS[strategy.reason]}."
    if strategy.takes_mode:
        return [f"{text} {_AT_MODE}"]
    if strategy.refinement is not Refinement.NONE:
        return [f"{text} {_REFINEMENTS[strategy.refinement]}"]
    return [f"{text} {_HELD}" if strategy.holds_sites else text]
