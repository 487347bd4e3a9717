"""A formula's expressions and terms, as trees of arithmetic on one row."""
