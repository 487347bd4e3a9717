"""A fitted model's mean, as a tree of arithmetic on one row."""
