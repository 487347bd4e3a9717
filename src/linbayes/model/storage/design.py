"""The records of a model's formula, and of what its terms learned from the training rows."""

from typing import Literal

from linbayes.common.columns import Kind
from linbayes.core.summaries.event_spread import EventSpread
from linbayes.core.summaries.margin import Margin
from linbayes.core.summaries.timeline import Timeline
from linbayes.formula.design import Design
from linbayes.formula.evaluate import Extent
from linbayes.formula.holiday_calendar import HolidayCalendar
from linbayes.formula.responses.censoring import Statuses
from linbayes.io.options import ParsingOptions
from linbayes.model.storage.records import Floats, Integers, Record


class ExtentRecord(Record):
    """What a transform learned of its argument. Distinct values are counted up to 200."""

    holds = Extent
    attributes = {"n_distinct": "distinct"}

    mean: float
    sd: float
    low: float
    high: float
    n_distinct: int = 0
    quantiles: tuple[float, ...] = ()


class TimelineRecord(Record):
    """The points of a series term, in order, which are its levels.

    A step that is a multiple of half the mean month (30.436875 days) counts calendar months. The
    model of one series of a forecaster has an `end`, and refuses any later time.
    """

    holds = Timeline

    series: Integers
    times: Floats
    step: float
    end: float | None = None


class StatusesRecord(Record):
    """The labels of a `Surv` status that mean censored, and those that have meant the event.

    An empty label is an empty cell. With a `cause`, this is the hazard of that one of the events,
    for which the others count as censoring.
    """

    holds = Statuses

    column: str
    censored: tuple[str, ...]
    events: tuple[str, ...]
    cause: str | None = None


class HolidayCalendarRecord(Record):
    """The holidays of a `holiday` term, by name, as days from 1970-01-01.

    Its columns are the holidays, their observed days and any working weekends. Then come the days
    around each holiday that are no holiday, by offset, and last the other bridge days.
    """

    holds = HolidayCalendar

    place: str
    first_year: int
    last_year: int
    holidays: dict[str, tuple[int, ...]]
    observed: dict[str, tuple[int, ...]]
    bridges: tuple[int, ...]
    working_weekends: tuple[int, ...]


class MarginRecord(Record):
    """What `flex` and `fixed` learned of one input: a number's knots, or a category's labels.

    `shares` has the share of the rows at each knot, or at each label and then any other label, and
    last the share that is empty. `positions` places the knots on the scale that curves bend on.
    The labels at the places in `rare` get no effect of their own from `flex`.
    """

    holds = Margin

    shares: tuple[float, ...]
    knots: tuple[float, ...] = ()
    positions: tuple[float, ...] = ()
    labels: tuple[str, ...] = ()
    rare: tuple[int, ...] = ()


class EventSpreadRecord(Record):
    """Times of events, and how many each stands for, which set the time scale of `tv` terms."""

    holds = EventSpread

    times: tuple[float, ...]
    counts: tuple[float, ...]


class DesignRecord(Record):
    """The formula, and what it learned from the training rows.

    The levels of a grouping g stand under a bar, a space and g. With `centred_powers`, a `poly`
    term outside any interaction is fitted in (x - mean) / 2^e, where 2^e is the largest power of
    two within the range. A factor in `origins` is fitted less that number, in every formula whose
    model this leaves unchanged. With `intercept_replaced`, a baseline hazard or cut points take
    the intercept's place. A baseline's pieces are columns that follow all the others.

    A smooth in `basis_sizes` has that many B-splines, and a prior sd of 3 tau on their second
    differences. One in `rough_smooths` has the rough prior instead, with a cycle of that many turns
    unless it is 0. Unless it has a period, a grown smooth's B-splines are followed by the columns
    that continue it. `continuations` gives the stretch of their trend and the size of its error,
    at the lower end and then at the upper.

    A flex term of a number that was never empty has a last column, which is its entry in
    `hole_sizes` in a row that lacks the number. So has one with k=0, in a row with a new level too.

    `nesting` has the groupings that the rows nest, though the formula doesn't. Under the inner one
    and then the outer, it gives the outer level that each inner level lies in.
    """

    holds = Design
    attributes = {
        "formula": "text",
        "column_kinds": "kinds",
        "centred_powers": "centre_powers",
        "further_formulas": "further",
        "response_is_proportion": "proportion",
        "aliased_groupings": "redundant",
        "intercept_replaced": "relative",
        "baseline_breaks": "breaks",
    }

    formula: str
    columns: tuple[str, ...]
    not_in_dot: tuple[str, ...]
    column_kinds: dict[str, Kind]
    levels: dict[str, tuple[str, ...]]
    extents: dict[str, ExtentRecord]
    classes: tuple[str, ...]
    centred_powers: bool
    origins: dict[str, float] = {}
    further_formulas: dict[str, str] = {}
    response_is_proportion: bool = False
    aliased_groupings: tuple[str, ...] = ()
    intercept_replaced: bool = False
    timelines: dict[str, TimelineRecord] = {}
    baseline_breaks: tuple[float, ...] | None = None
    events: EventSpreadRecord | None = None
    basis_sizes: dict[str, int] = {}
    rough_smooths: dict[str, float] = {}
    continuations: dict[str, list[float]] = {}
    statuses: StatusesRecord | None = None
    calendars: dict[str, HolidayCalendarRecord] = {}
    margins: dict[str, MarginRecord] = {}
    hole_sizes: dict[str, float] = {}
    nesting: dict[str, dict[str, Integers]] = {}


class ParsingRecord(Record):
    """How the training data was written, for new files that are ambiguous alone.

    The columns in `spelled_codes` have codes, such as 2.1 and 2.10, that go by their spelling.
    """

    holds = ParsingOptions
    attributes = {"spelled_codes": "spelled"}

    decimal: Literal[".", ","] | None = None
    date_formats: dict[str, str] = {}
    missing: tuple[str, ...] = ()
    spelled_codes: tuple[str, ...] = ()
