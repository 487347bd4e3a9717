"""Formulas whose right side is a curve with parameters of its own."""
