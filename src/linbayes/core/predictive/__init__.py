"""Predictive distributions: a family's distribution of a new response, averaged over a fit."""
