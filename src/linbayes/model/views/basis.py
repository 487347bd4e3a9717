"""The functions of a basis term, or of a fitted transformer."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from linbayes.common.arrays import Matrix, Vector, dense
from linbayes.errors import InputError
from linbayes.formula.terms.basis import Basis
from linbayes.model.fitted import Fitted, state_of

_STEPS = 200


@dataclass(frozen=True)
class BasisFunctions:
    """A basis along the column that it expands."""

    column: str
    grid: Vector
    values: Matrix  # (grid, functions)


def basis_functions(model: object, x: ArrayLike | None) -> BasisFunctions:
    """Return the first basis over the range of `x`, or else of the training data or centres."""
    if isinstance(model, Fitted):
        terms = state_of(model).design.factors.values()
        term = next((term for term in terms if isinstance(term, Basis)), None)
        if term is None:
            raise InputError("The formula has no poly(), gauss() or sigmoid() term.")
        grid = _grid_over([term.extent.low, term.extent.high] if x is None else x)
        return BasisFunctions(term.node.children[0].name, grid, dense(term.functions(grid)))
    if not (hasattr(model, "_expand") and hasattr(model, "n_features_in_")):
        raise InputError(
            "This plot needs a model with a basis term, or a fitted basis transformer."
        )
    ends = [-1.0, 1.0]
    if hasattr(model, "centres_") and hasattr(model, "width_"):
        centres, width = model.centres_[0], model.width_[0]
        ends = [centres.min() - width, centres.max() + width]
    grid = _grid_over(ends if x is None else x)
    column = getattr(model, "feature_names_in_", ["x"])[0]
    return BasisFunctions(column, grid, dense(model._expand(grid, 0)))


def _grid_over(values: ArrayLike) -> Vector:
    numbers = np.asarray(values, dtype=np.float64)
    return np.linspace(numbers.min(), numbers.max(), _STEPS)
