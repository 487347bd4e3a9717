"""A table becomes the complete rows that a model uses, or a sample of those."""
