"""Quadrature rules, fixed points and mixtures of Student t laws."""
