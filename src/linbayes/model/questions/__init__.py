"""Questions to a fitted model: means, effects, tests and explanations."""
