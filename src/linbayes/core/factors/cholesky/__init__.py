"""The blocked Cholesky factor. Only `core.factors` and its record in the model file import it."""
