"""Blocks of rows, and the mergeable summaries that a fold over them gives."""
