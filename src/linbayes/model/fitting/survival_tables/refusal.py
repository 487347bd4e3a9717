"""One refusal that names all of a survival formula's faults, and the formula that has none."""

from __future__ import annotations

from dataclasses import replace

from linbayes.errors import InputError, visible
from linbayes.model.data.complete_rows import UsableRows
from linbayes.model.fitting.binding import BoundFormula, bind
from linbayes.model.fitting.survival_tables import predictors, times
from linbayes.model.fitting.survival_tables.lengths import require_lengths
from linbayes.model.fitting.survival_tables.reading import SurvivalTable

_CHECKS = (
    times.status_is_a_date,
    times.status_is_empty,
    times.end_is_empty,
    times.times_are_dates,
    predictors.response_is_a_predictor,
    predictors.filled_by_outcome,
    predictors.copies_the_response,
)
_MOST_FAULTS = 10


def require_sound_survival(bound: BoundFormula, rows: UsableRows) -> None:
    """Refuse a `Surv` formula that misreads its table.

    Faults are mended one at a time, as the mended formula may use other rows and show the next.
    """
    if not bound.response.is_survival:
        return
    reasons: list[str] = []
    for _ in range(_MOST_FAULTS):
        table = SurvivalTable(bound, rows)
        if (fault := next(filter(None, (check(table) for check in _CHECKS)), None)) is None:
            break
        reasons.append(fault.reason)
        if fault.formula is None:
            raise InputError(" ".join(reasons))
        try:
            bound = bind(replace(bound.spec, formula=fault.formula), bound.table)
        except InputError as error:  # as when too little is left for a formula
            raise InputError(" ".join(reasons)) from error
        rows = bound.rows([name for name in rows.optional if name in bound.needed])
    if reasons:
        raise InputError(f"{' '.join(reasons)} Write: {visible(bound.text)}")
    require_lengths(bound.response, rows)
