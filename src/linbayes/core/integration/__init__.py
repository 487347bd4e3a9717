"""Quadrature rules, quasi-Monte Carlo points, and mixtures of Student t distributions."""
