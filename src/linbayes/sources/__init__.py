"""Frames, files and Dask, each read as typed columns in chunks."""
