"""This package holds blocks of rows, and the mergeable summaries that a pass over them gives."""
