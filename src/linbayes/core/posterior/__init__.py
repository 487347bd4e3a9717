"""The law of the coefficients, behind the `Posterior` protocol."""
