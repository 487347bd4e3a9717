"""The HTML report tells a fitted model in plain words, with its scores, checks and pictures."""
