"""Regression: least squares, penalties and posteriors, all from one summary."""
