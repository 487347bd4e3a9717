"""The one rule for the kind of frame that a call returns."""

from __future__ import annotations

from importlib.util import find_spec

import polars as pl

from linbayes.io.interop import Data, Frame, is_pandas, to_pandas
from linbayes.model.state import State


def answered(frame: pl.DataFrame, state: State, data: Data = None) -> Frame:
    """Return a table in the kind of the call's own data or, without any, of the training data."""
    if data is not None:
        return to_pandas(frame) if is_pandas(data) else frame
    return to_pandas(frame) if state.fitted_on_pandas and find_spec("pandas") else frame
