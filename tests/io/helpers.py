"""What the tests of reading share."""

import polars as pl

from linbayes.common.columns import Categories
from linbayes.io.open import open_table
from linbayes.io.options import Reading


def saved(folder, content, name="rows.csv"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


def read(data, name, kind=None, **options):
    """One column as a model gets it: labels, or numbers with None for a hole."""
    table = open_table(data, Reading(**options))
    cells = []
    for chunk in table.chunks({name: kind or table.schema.kinds[name]}):
        values = chunk.columns[name]
        if isinstance(values, Categories):
            cells += [values.labels[code] if code >= 0 else None for code in values.codes]
        else:
            cells += pl.Series(values).fill_nan(None).to_list()
    return cells


def days(*dates):
    """Days since 1970 of dates in ISO's form."""
    return pl.Series(dates, dtype=pl.String).str.to_date().to_physical().to_list()


def terms(model):
    return model.coefficients()["term"].to_list()
