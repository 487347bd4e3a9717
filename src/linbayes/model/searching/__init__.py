"""Finding a formula from a raw table."""
