"""This package holds the parts of the data and spreads work over them. It knows no statistics."""
