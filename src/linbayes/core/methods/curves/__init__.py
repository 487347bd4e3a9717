"""Fitting a curve: its start, its search, its prior and its posterior."""
