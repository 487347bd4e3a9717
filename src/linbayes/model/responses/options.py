"""The options of a prediction as a user gave them, and the checks that several kinds share."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from numpy.typing import ArrayLike

from linbayes.core.decision import loss as losses
from linbayes.core.decision.amounts import UnitLoss
from linbayes.core.decision.loss import ClassPriors, Loss
from linbayes.errors import InputError
from linbayes.io.options import Reading
from linbayes.model.state import State

LossTable = Loss | Mapping[Any, Mapping[Any, losses.Cost]] | str | os.PathLike[str]


class Options(NamedTuple):
    """The options whose meaning depends on the kind of response. None is one that wasn't given."""

    loss: LossTable | UnitLoss | None = None
    priors: ClassPriors | None = None
    threshold: float | None = None
    units: str | None = None
    times: ArrayLike | None = None
    cuts: ArrayLike | None = None
    labels: Sequence[object] | None = None
    quantiles: ArrayLike | None = None
    since: object = None
    reading: Reading | None = None  # how to read a file that holds the loss

    def given_besides(self, *accepted: str) -> list[str]:
        """List the options that were given, other than those that a kind accepts."""
        given = (name for name, value in self._asdict().items() if value is not None)
        return [name for name in given if name not in (*accepted, "reading")]


def loss_over(
    outcomes: Sequence[str], loss: LossTable | None, reading: Reading | None
) -> Loss | None:
    """Return a table of losses, read from its file if need be, that covers these outcomes."""
    if loss is None:
        return None
    table, is_file = as_loss_table(loss, reading), isinstance(loss, str | os.PathLike)
    what = "The first column of the loss table" if is_file else "The loss"
    losses.match_classes(what, table.classes, outcomes)
    return table


def as_loss_table(loss: LossTable, reading: Reading | None) -> Loss:
    """Return a table of losses, read from its file if need be."""
    if isinstance(loss, str | os.PathLike):
        from linbayes.io.loss_file import read_loss

        return losses.as_loss(read_loss(loss, reading or Reading()))
    return losses.as_loss(loss)


def require_times(state: State, option: str) -> None:
    """Refuse an option about survival, unless the family is a distribution of lifetimes."""
    if not state.method.response_family.of_times:
        raise InputError(
            f"{option} is for a model of times: bayes-hazard, cox, weibull or lognormal. This is "
            f"{state.name}."
        )
