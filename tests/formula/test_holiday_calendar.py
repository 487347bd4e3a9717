"""The calendar's parts and its holidays, against dates that are known by other means."""

from datetime import date, datetime, timedelta

import numpy as np
import pytest

from linbayes.errors import InputError
from linbayes.formula import calendar_parts, holiday_calendar
from linbayes.formula.holiday_calendar import HolidayColumns


def days(*dates):
    return np.array(dates, "datetime64[D]").astype(float)


def marked(place, *dates, **options):
    columns = HolidayColumns(holiday_calendar.holiday_calendar(place, days(*dates)), **options)
    return [set(np.array(columns.names)[row > 0]) for row in columns.at(days(*dates))]


def test_the_parts_of_a_date_are_those_of_the_standard_library():
    hours = np.random.default_rng(0).integers(-900_000, 900_000, 3000)
    moments = [datetime(1970, 1, 1) + timedelta(hours=int(count)) for count in hours]
    found = [part.value(hours * 3600e6 / 86_400e6) for part in calendar_parts.PARTS.values()]
    expected = [(at.year, at.month, at.isoweekday(), at.hour) for at in moments]
    np.testing.assert_array_equal(np.transpose(found), expected)


def test_holidays_observed_days_and_the_days_around_them():
    assert marked("US", "2021-07-04", "2021-07-05", "2021-11-26", "2023-12-24", "2023-08-15") == [
        {"Independence Day"},
        {"Independence Day (observed)", "Independence Day +1"},
        {"Thanksgiving Day +1"},
        {"Christmas Day -1"},
        set(),
    ]
    assert marked("US", "2023-07-03") == [{"Independence Day -1", "Bridge day"}]
    assert marked("US", "2023-12-24", before=0, after=0) == [set()]


def test_a_subdivision_has_its_own_holidays():
    assert marked("de-by", "2024-01-06") == [{"Epiphany"}]
    assert marked("DE", "2024-01-06") == [set()]


def test_a_row_may_cover_the_week_that_starts_or_ends_at_its_date():
    only_days = {"before": 0, "after": 0}
    weeks = "2023-06-27", "2023-06-28", "2023-07-04", "2023-07-10", "2023-07-11"
    assert list(map(len, marked("US", *weeks, span=7, **only_days))) == [0, 1, 1, 0, 0]
    assert list(map(len, marked("US", *weeks, span=-7, **only_days))) == [0, 0, 1, 1, 0]


def test_an_estimated_date_is_the_same_holiday():
    calendar = holiday_calendar.holiday_calendar("IN", days("2020-01-01"))
    epoch = date(1970, 1, 1)
    years = {(epoch + timedelta(day)).year for day in calendar.holidays["Eid al-Fitr"]}
    assert years == set(range(calendar.first_year, calendar.last_year + 1))
    assert len(calendar.holidays["Diwali"]) >= len(years)  # it stops where the lunar tables do


def test_names_do_not_follow_the_locale(monkeypatch):
    monkeypatch.setenv("LANGUAGE", "uk")
    holiday_calendar._calendar.cache_clear()
    assert marked("DE", "2024-10-03") == [{"German Unity Day"}]


@pytest.mark.parametrize(
    ("place", "day", "message"),
    [
        ("Narnia", "2020-01-01", "two-letter ISO code"),
        ("utils", "2020-01-01", "two-letter ISO code"),
        ("", "2020-01-01", "two-letter ISO code"),
        ("DE-XX", "2020-01-01", 'DE has no subdivision "XX". It has BB'),
        ("BV", "2020-01-01", "has no public holidays"),
        ("DE", "1950-01-01", "not known for 1950"),
    ],
)
def test_what_is_unknown_is_refused(place, day, message):
    with pytest.raises(InputError, match=message):
        marked(place, day)
