"""Solvers for least squares, penalised and plain likelihoods, and Gaussian classifiers."""
