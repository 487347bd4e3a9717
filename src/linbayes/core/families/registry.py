"""The links of a probability by name, which the binomial, ordinal and beta families accept.

The command line builds its help from the names, so a link is imported only when it is used.
"""

from __future__ import annotations

from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from linbayes.core.families.probability_link import ProbabilityLink

PROBABILITY_LINKS = {
    "logit": "linbayes.core.families.links.LOGIT",
    "probit": "linbayes.core.families.probit.PROBIT",
    "cloglog": "linbayes.core.families.cloglog.CLOGLOG",
    "log": "linbayes.core.families.risks.LOG_RISK",
    "identity": "linbayes.core.families.risks.IDENTITY_RISK",
}
"""Where each link is defined. The first is the default."""


@cache
def _imported(path: str) -> ProbabilityLink:
    module, _, name = path.rpartition(".")
    link: ProbabilityLink = getattr(import_module(module), name)
    return link


def probability_link(name: str) -> ProbabilityLink:
    return _imported(PROBABILITY_LINKS[name])


def probability_links() -> tuple[ProbabilityLink, ...]:
    return tuple(map(_imported, PROBABILITY_LINKS.values()))
