"""Means that are not linear in their parameters, and the designs that are tangent to them."""
