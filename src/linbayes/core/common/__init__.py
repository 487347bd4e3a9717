"""Checks on options, notices, labels, typed columns and basis functions."""
