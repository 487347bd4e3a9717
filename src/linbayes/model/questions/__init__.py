"""A fitted model answers questions here: means, effects, tests and explanations."""
