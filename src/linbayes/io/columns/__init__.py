"""The kind of each column is inferred, and its cells are converted to that kind."""
