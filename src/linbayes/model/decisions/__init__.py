"""A fitted model says which option is best, and what is worth measuring next."""
