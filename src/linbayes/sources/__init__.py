"""Frames, files and Dask, each read as typed columns in chunks.

A file goes from bytes (`archives`, `text`) to a grid (`delimited`, `workbook`), to the table under
its `header`, to the `kinds` of its columns, to the columns themselves (`convert`). A typed file
(`columnar`, `stat_files`, `r_files`, `json_lines`) is a table already.
"""
