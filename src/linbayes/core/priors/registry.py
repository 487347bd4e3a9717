"""The kinds of grouping. A process that is listed here is a term of the formulas too."""

from __future__ import annotations

from linbayes.core.priors.ar1 import Autoregression
from linbayes.core.priors.groups import GroupKind
from linbayes.core.priors.season import Season
from linbayes.core.priors.series import Process
from linbayes.core.priors.trend import Trend
from linbayes.core.summaries.layout import Grouping

PROCESSES: dict[str, type[Process]] = {
    Autoregression.name: Autoregression,
    Trend.name: Trend,
    Season.name: Season,
}


def process_of(series: Grouping) -> Process:
    return PROCESSES[series.process](**series.options)


def kind_of(grouping: Grouping) -> GroupKind:
    from linbayes.core.priors.exchangeable import Exchangeable

    return process_of(grouping) if grouping.process else Exchangeable()
