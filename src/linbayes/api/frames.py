"""The one rule for the kind of frame that a call returns.

The estimators follow it too, so this file must not load the `model` package.
"""

from __future__ import annotations

from importlib.util import find_spec

import polars as pl

from linbayes.io.interop import Data, Frame, is_pandas, to_pandas


def answered(frame: pl.DataFrame, data: Data = None, *, fitted_on_pandas: bool = False) -> Frame:
    """Return a table in the kind of the call's own data or, without any, of the training data."""
    if data is not None:
        return to_pandas(frame) if is_pandas(data) else frame
    # A saved model may be opened where pandas isn't installed.
    return to_pandas(frame) if fitted_on_pandas and find_spec("pandas") else frame
