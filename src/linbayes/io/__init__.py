"""Frames, files and Dask are each read here as typed columns, in chunks.

`open` turns whatever a user passed into one of the `tables`. A file goes from bytes to a grid of
cells (`csv`, `formats.workbook`), to the table under its `header`, and then to typed `columns`. The
other `formats` hold a typed table already.
"""
