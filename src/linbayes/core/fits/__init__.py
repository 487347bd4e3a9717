"""Fitted models, behind the `Fit` protocol."""
