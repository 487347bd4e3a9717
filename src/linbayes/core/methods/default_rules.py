"""What the default priors of all Bayesian models share, whichever route fits them."""

from __future__ import annotations

from linbayes.core.summaries.layout import Layout

WIDENING = "prior_widening"  # the statistic that holds the largest factor on a slope's prior sd
FLAT_NOISE = "a 1/σ² prior on the noise"  # among the improper parts of a prior

# A linear or logistic model that has no other hyperparameters learns its basis terms' scales in up
# to this many columns. Each node has a factor of its own, which costs the cube of the columns.
WIDEST_WITH_BASES = 500


def n_basis_columns(layout: Layout) -> int:
    """Count the plain columns of basis terms, such as `poly`, whose scale the default learns."""
    plain_terms = (term for term in layout.owners if term.columns.start < layout.n_plain)
    return sum(len(term.columns) for term in plain_terms if term.basis)
