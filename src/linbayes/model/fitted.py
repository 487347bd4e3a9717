"""What the plots and the report know of a `Model`, which is defined above them."""

from __future__ import annotations

from linbayes.errors import InputError
from linbayes.model.state import State, contiguous


class Fitted:
    """The base of `Model`. It keeps the state out of the public interface."""

    def __init__(self, state: State) -> None:
        self._state = contiguous(state)


def state_of(model: object) -> State:
    """Return a model's state, for the plots, the report and the command line."""
    if not isinstance(model, Fitted):
        raise InputError("This needs a model from linbayes.fit or linbayes.load.")
    return model._state
