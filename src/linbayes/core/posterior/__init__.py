"""The posterior distribution of the coefficients is here, behind the `Posterior` protocol."""
