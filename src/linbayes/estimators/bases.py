"""Basis functions as transformers. Each column is expanded by itself."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from linbayes.common import checks
from linbayes.common.arrays import Matrix, Vector
from linbayes.core.linalg import doubled
from linbayes.core.linalg.bumps import MAX_DEGREE, Shape, bumps, place_bumps
from linbayes.estimators import inputs
from linbayes.estimators.inputs import Input


class Basis(TransformerMixin, BaseEstimator, ABC):
    """A transformer that replaces each column by several functions of it."""

    def _checked(self, X: Input, *, reset: bool) -> Matrix:
        """Return X as floats. With `reset`, note its columns, and otherwise check them."""
        with inputs.as_input_errors():
            x: Matrix = validate_data(
                self, inputs.with_decimals_as_floats(X), reset=reset, dtype=np.float64
            )
        return x

    @abstractmethod
    def _expand(self, column: Vector, at: int) -> Matrix:
        """Return the basis functions of the column that is at this place in X."""

    @abstractmethod
    def _names(self, name: str) -> list[str]:
        """Name the basis functions of the column that has this name."""

    def transform(self, X: Input) -> Matrix:
        """Return every basis function of the first column, then of the second, and so on."""
        check_is_fitted(self)
        x = self._checked(X, reset=False)
        return np.hstack([self._expand(column, at) for at, column in enumerate(x.T)])

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> inputs.Labels:
        """Return the names of the columns that `transform` gives."""
        columns = OneToOneFeatureMixin.get_feature_names_out(self, input_features)
        return np.array([name for column in columns for name in self._names(column)], dtype=object)


class PolynomialBasis(Basis):
    """The raw powers x, x², ... up to `degree`, with no constant and no cross terms.

    Parameters
    ----------
    degree : int
        Degree 0 gives one column of ones, so that a search over degrees can start from the mean.

    Examples
    --------
    >>> PolynomialBasis(degree=3).fit_transform([[2]])
    array([[2., 4., 8.]])
    """

    def __init__(self, degree: int = 2) -> None:
        self.degree = degree

    def fit(self, X: Input, y: Input = None) -> Self:
        """Note the columns."""
        checks.whole_number("degree", self.degree, low=0, high=MAX_DEGREE)
        self._checked(X, reset=True)
        return self

    def _expand(self, column: Vector, at: int) -> Matrix:
        if self.degree == 0:
            return np.ones((len(column), 1 if at == 0 else 0))
        return doubled.powers(column, np.zeros_like(column), self.degree)[0]

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> inputs.Labels:
        """Return the names of the columns that `transform` gives."""
        names = super().get_feature_names_out(input_features)
        return np.array(["1"], dtype=object) if self.degree == 0 else names

    def _names(self, name: str) -> list[str]:
        return [name, *(f"{name}^{power}" for power in range(2, self.degree + 1))]


class BumpBasis(Basis):
    """A basis of copies of one shape, which share a width and differ in their centres."""

    _shape: ClassVar[Shape]

    def __init__(
        self, n_basis: int = 10, *, centres: ArrayLike | None = None, width: float | None = None
    ) -> None:
        self.n_basis = n_basis
        self.centres = centres
        self.width = width

    def fit(self, X: Input, y: Input = None) -> Self:
        """Fix `centres_`, of shape (columns, functions), and `width_`, one for each column."""
        placed = [
            place_bumps(column.min(), column.max(), self.n_basis, self.centres, self.width)
            for column in self._checked(X, reset=True).T
        ]
        self.centres_ = np.array([centres for centres, _ in placed])
        self.width_ = np.array([width for _, width in placed])
        return self

    def _expand(self, column: Vector, at: int) -> Matrix:
        return bumps(self._shape, column, self.centres_[at], self.width_[at])

    def _names(self, name: str) -> list[str]:
        return [f"{self._shape}({name})[{at + 1}]" for at in range(self.centres_.shape[1])]


class GaussianBasis(BumpBasis):
    """The bumps ``exp(-(x - centre)² / (2 width²))``.

    Parameters
    ----------
    n_basis : int
        How many centres to spread evenly over the training range.
    centres : sequence of float or None
        Your own centres, in place of those.
    width : float or None
        By default, the mean spacing of the centres.

    Examples
    --------
    >>> GaussianBasis(n_basis=3).fit([[0], [2]]).transform([[1]]).round(3)
    array([[0.607, 1.   , 0.607]])
    """

    _shape = "gauss"


class SigmoidBasis(BumpBasis):
    """The steps ``1 / (1 + exp(-(x - centre) / width))``.

    Parameters
    ----------
    n_basis, centres, width
        As in `GaussianBasis`.

    Examples
    --------
    >>> SigmoidBasis(centres=[0, 1], width=0.5).fit_transform([[1]]).round(3)
    array([[0.881, 0.5  ]])
    """

    _shape = "sigmoid"
