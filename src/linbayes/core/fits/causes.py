"""The fit of competing risks, which is a hazard model for each cause of an event.

The likelihood is the product of the causes' own, in each of which the other causes censor a row.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from linbayes.common.arrays import Matrix, Vector
from linbayes.common.notices import Notice
from linbayes.core.fits.fit import NOT_CLASSES, Columns, Fit
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.layout import Layout
from linbayes.errors import InputError, listing, quoted

_SHARED = ("n_subjects", "n_spans", "n_clusters", "n_strata")  # statistics of the rows alone
_SUMMED = ("n_events", "log_likelihood", "log_evidence", "aic", "bic")
_WIDTH = 256  # about how many cells of time a cause's incidence takes


def by_cause(names: Sequence[str], tables: Sequence[Columns]) -> Columns:
    """Put each cause's table under the last, with a column that tells them apart."""
    joined = {key: [value for table in tables for value in table[key]] for key in tables[0]}
    sizes = (len(next(iter(table.values()))) for table in tables)
    labels = [name for name, size in zip(names, sizes, strict=True) for _ in range(size)]
    for key, values in tables[0].items():
        if isinstance(values, np.ndarray):
            joined[key] = np.array(joined[key], values.dtype)  # type: ignore[assignment]
    return joined | {"cause_" if "cause" in joined else "cause": labels}


def about(cause: str, text: str) -> str:
    """Return a sentence that holds for one cause alone, with that cause's name before it."""
    return f"For {quoted(cause)}: {text}"


def said_once(names: Sequence[str], texts: Sequence[Iterable[str]]) -> list[str]:
    """Return the causes' sentences: once those that all have, and the others by name."""
    lists = [list(of_cause) for of_cause in texts]
    shared = [text for text in lists[0] if all(text in others for others in lists)]
    pairs = zip(names, lists, strict=True)
    return [*shared, *(about(name, t) for name, own in pairs for t in own if t not in shared)]


def notices_once(names: Sequence[str], notices: Sequence[Sequence[Notice]]) -> tuple[Notice, ...]:
    """Return the causes' warnings in the same way."""
    return tuple(
        Notice(kind, text)
        for kind in dict.fromkeys(notice.kind for own in notices for notice in own)
        for text in said_once(names, [(n.text for n in own if n.kind == kind) for own in notices])
    )


@dataclass(frozen=True, kw_only=True)
class CompetingFit(Fit):
    """A hazard for each cause. Its rows have a block for each in `Block.further`."""

    names: tuple[str, ...]
    fits: tuple[RegressionFit, ...]
    layouts: tuple[Layout, ...]  # which differ in their baselines' pieces and their smooths' sizes
    coupling: Matrix | None = None  # of the causes' errors, within clusters; see `cause_coupling`

    @staticmethod
    def of(
        names: Sequence[str],
        fits: Sequence[RegressionFit],
        layouts: Sequence[Layout],
        coupling: Matrix | None,
    ) -> CompetingFit:
        """Gather the fits of the causes, which are all to the same rows."""
        first = fits[0]
        return CompetingFit(
            names=tuple(names),
            fits=tuple(fits),
            layouts=tuple(layouts),
            coupling=coupling,
            n_rows=first.n_rows,
            weight=first.weight,
            notices=notices_once(names, [fit.notices for fit in fits]),
            no_evidence=first.no_evidence,
            improper=first.improper,
            classical=first.classical,
            new_rows=first.new_rows,
        )

    @property
    def competing(self) -> CompetingFit:
        return self

    @property
    def why_not_linear(self) -> str:
        return (
            f"This model has a hazard for each of {listing(map(quoted, self.names))}, and that "
            "can be asked only of one. For each cause's incidence, use predict, means or effects. "
            f"For one hazard, ask model.cause({quoted(self.names[0])}), or fit again with the "
            "other causes in censored (--censored): its chances are those of a world without them."
        )

    @property
    def classifies(self) -> bool:
        return False

    @property
    def class_weights(self) -> Vector:
        return np.zeros(0)

    @property
    def of_times(self) -> bool:
        return True

    @property
    def last_times(self) -> Vector | None:
        return self.fits[0].last_times

    @property
    def width(self) -> int:
        return max(_WIDTH, *(fit.width for fit in self.fits))

    def _each(self) -> Iterable[tuple[RegressionFit, Layout]]:
        return zip(self.fits, self.layouts, strict=True)

    def statistics(self, layout: Layout) -> list[dict[str, Any]]:
        """Return the statistics of the rows, and the sums of the causes' likelihoods."""
        each = [fit.statistics(own)[0] for fit, own in self._each()]
        stats = {name: each[0][name] for name in _SHARED if name in each[0]}
        stats |= {name: sum(own[name] for own in each) for name in _SUMMED if name in each[0]}
        return [stats | {"converged": all(own["converged"] for own in each)}]

    def with_statistics(self, added: Sequence[dict[str, float]]) -> Self:
        return replace(self, fits=tuple(fit.with_statistics(added) for fit in self.fits))

    def coefficients(self, layout: Layout, level: float) -> Columns:
        return by_cause(self.names, [fit.coefficients(own, level) for fit, own in self._each()])

    def parts(self, layout: Layout, level: float) -> dict[str, Columns]:
        tables = (fit.coefficients(own, level) for fit, own in self._each())
        return dict(zip(self.names, tables, strict=True))

    def sample(self, layout: Layout, n: int, rng: np.random.Generator) -> Columns:
        """Draw each cause's coefficients, but for those that the others lack."""
        tables = [fit.sample(own, n, rng) for fit, own in self._each()]
        shared = [name for name in tables[0] if all(name in table for table in tables)]
        return by_cause(self.names, [{name: table[name] for name in shared} for table in tables])

    def predict(self, rows: Block) -> Matrix:
        """Return each cause's linear predictor, by column."""
        pairs = zip(self.fits, rows.further, strict=True)
        return np.hstack([fit.predict(block) for fit, block in pairs])

    def log_proba(self, rows: Block, priors: Vector | None = None) -> Matrix:
        raise InputError(NOT_CLASSES)
