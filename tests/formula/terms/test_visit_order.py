"""The order in time that the names of visits imply."""

import pytest

from linbayes.formula.terms.visit_order import in_order_of_time, tell_their_order


@pytest.mark.parametrize(
    "names",
    [
        ["-1", "0.5", "2", "10"],
        ["Week 2", "Week 4", "Week 12"],
        ["week-2", "week-12"],
        ["V1", "V2", "V10"],
        ["2m", "8m", "12m"],
        ["Screening", "Day -7", "Baseline", "Day 0", "Day 10", "Week 2", "Month 3", "1 year"],
        ["1 week", "10 days", "2 weeks"],
        ["baseline", "visit 1", "visit 11"],
        ["Cycle 1 Day 8", "Cycle 1 Day 15", "Cycle 2 Day 1"],
        ["2023-12-01", "2024-01-05"],
        ["第2周", "第12周"],
    ],
)
def test_names_that_tell_their_time_are_sorted_by_it(names):
    assert tell_their_order(names)
    assert in_order_of_time(names[::-1]) == in_order_of_time(sorted(names)) == names


@pytest.mark.parametrize(
    "names",
    [
        ["pre", "post"],
        ["Week 2", "Week 12", "End of treatment"],
        ["Week 4", "Follow-up 1"],
        ["03/01/2024", "01/02/2024"],
    ],
)
def test_other_names_tell_no_order(names):
    assert not tell_their_order(names)
