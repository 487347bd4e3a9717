"""Choosing the terms of a model by their evidence, on rows that are held in memory."""
