"""The frames that are made for pandas."""

import pandas as pd
import polars as pl
import pytest

from linbayes.io.interop import to_pandas


@pytest.mark.parametrize("first", [[1.0, None], ["a", "b"]])
def test_frames_share_nothing_that_a_user_may_change(first):
    frame = pl.DataFrame({"x": first, "y": [3.0, 4.0]})
    changed = to_pandas(frame)
    changed.columns.name = "mine"
    changed.loc[0, "y"] = 9.0
    expected = pd.DataFrame({"x": first, "y": [3.0, 4.0]}, index=[7, 5])
    pd.testing.assert_frame_equal(to_pandas(frame, pd.Index([7, 5])), expected)
