"""Logistic regression for two classes or more, by likelihood or by posterior."""
