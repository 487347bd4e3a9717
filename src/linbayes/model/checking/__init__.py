"""How good a model is: its scores, in and out of sample, comparisons and diagnosis."""
