"""The design of competing risks, which encodes the rows for each cause's hazard."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

from linbayes.common.columns import Chunk
from linbayes.core.summaries.blocks import Block
from linbayes.formula.design import Design


@dataclass(frozen=True)
class CompetingDesign(Design):
    """The first cause's design, in which an event is one of any cause, with each cause's own."""

    by_cause: tuple[Design, ...] = ()

    @staticmethod
    def of(designs: Sequence[Design]) -> CompetingDesign:
        first = designs[0]
        assert first.statuses is not None
        shared = {field.name: getattr(first, field.name) for field in fields(Design)}
        shared["statuses"] = replace(first.statuses, cause=None)
        return CompetingDesign(**shared, by_cause=tuple(designs))

    def encode(self, chunk: Chunk, weights: str | None = None, *, labelled: bool = False) -> Block:
        """Encode the rows, with a further block for each cause."""
        further = (design.encode(chunk, weights, labelled=labelled) for design in self.by_cause)
        return replace(super().encode(chunk, weights, labelled=labelled), further=tuple(further))
