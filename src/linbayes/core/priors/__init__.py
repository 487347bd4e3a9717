"""Gaussian priors on coefficients: the default ones, and those that users state."""
