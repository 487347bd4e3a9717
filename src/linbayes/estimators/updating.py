"""`partial_fit` where the posterior becomes the next prior, which is only approximate."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from scipy import sparse

from linbayes.common.arrays import is_sparse
from linbayes.core.fits.fit import Fit
from linbayes.core.inference.drift import Drift, measure_step
from linbayes.core.methods.method import Method
from linbayes.core.summaries.blocks import Block, Source
from linbayes.parallel.parts import LocalParts

F = TypeVar("F", bound=Fit)

_MOST_CELLS = 2**18  # 2 MB
_REFIT_ERROR = 0.1  # in posterior sds


@dataclass(frozen=True)
class Stream:
    """What `partial_fit` keeps: the drift so far, and a copy of the rows while they are few.

    A stream's first batches often have one class or separated classes. With their rows at hand,
    an update that would go wrong is replaced by a fit to them all.
    """

    rows: Block | None = None
    drift: Drift | None = None

    @staticmethod
    def of(source: Source) -> Stream:
        """Start a stream, with a copy of the source's rows if they are local and few."""
        if not isinstance(source.parts, LocalParts):
            return Stream()
        return Stream(_copied(list(source.parts)))

    def continued(
        self, method: Method[F], before: F, source: Source, **how: Any
    ) -> tuple[F, Stream]:
        """Return the fit that has also seen these rows, and the stream that goes with it."""
        after = method.run(source, before, **how)
        step = measure_step(self.drift, before, after, source)
        if self.rows is None or not isinstance(source.parts, LocalParts):
            step.require_right()
            return after, Stream(None, step.drift)
        blocks = [_like(self.rows, source), *source.parts]
        if step.error <= _REFIT_ERROR:
            return after, Stream(_copied(blocks), step.drift)
        whole = replace(source, parts=LocalParts.of(blocks))
        return method.run(whole, **how), Stream(_copied(blocks))


def _like(rows: Block, source: Source) -> Block:
    """Return the rows sparse or dense, as those of the source are."""
    if is_sparse(rows.x) == source.sparse:
        return rows
    return replace(rows, x=rows.x.toarray() if is_sparse(rows.x) else sparse.csr_array(rows.x))


def _copied(blocks: list[Block]) -> Block | None:
    """Join the blocks in arrays of their own, unless they are too large."""
    if sum(len(block) * (block.x.shape[1] + 2) for block in blocks) > _MOST_CELLS:
        return None
    columns = [block.read() for block in blocks]
    x = sparse.vstack(columns, format="csr") if is_sparse(columns[0]) else np.vstack(columns)
    weights = [block.weighted(np.ones(len(block))) for block in blocks]
    return Block(x, np.concatenate([block.y for block in blocks]), np.concatenate(weights))
