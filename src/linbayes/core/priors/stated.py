"""This module holds the priors that users state, and matches them to a model's coefficients."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from linbayes.common import checks
from linbayes.common.arrays import EPS, Array, Indices, Matrix, Vector, finite_array, or_one
from linbayes.core.linalg.factor import cholesky
from linbayes.core.summaries.layout import Layout
from linbayes.errors import InputError, listing, quoted, suggestion


def symmetric(name: str, values: ArrayLike, size: int) -> Matrix:
    """Check that the argument called `name` is a symmetric matrix of this size, and return it."""
    matrix = finite_array(name, values)
    if matrix.shape != (size, size):
        raise InputError(f"{name} must be {size} by {size}, but its shape is {matrix.shape}.")
    scale = np.sqrt(np.abs(matrix.diagonal()))
    if (np.abs(matrix - matrix.T) > 1e-8 * np.outer(scale, scale)).any():
        raise InputError(f"{name} must be symmetric.")
    return (matrix + matrix.T) / 2


def covariance_factor(name: str, values: ArrayLike, size: int) -> Matrix:
    """Check that a user's covariance is positive definite, and return its upper Cholesky factor."""
    matrix = symmetric(name, values, size)
    factor = cholesky(matrix)
    if factor is None or (factor.diagonal() ** 2 <= 4 * size * EPS * matrix.diagonal()).any():
        raise InputError(
            f"{name} must be positive definite, but it has a zero or negative eigenvalue."
        )
    return factor


@dataclass(frozen=True, eq=False, init=False)
class Prior:
    """A Gaussian prior on named terms, in the data's own units.

    It is not rescaled by the data or by the noise. Terms that it doesn't name get the default.

    Parameters
    ----------
    terms : mapping of str to (float, float)
        The mean and standard deviation for each term. ``Intercept`` is the uncentred one. A whole
        term, such as ``race`` or ``poly(x, 3)``, stands for each of its coefficients.

    Examples
    --------
    >>> Prior({"speed": (3.0, 0.5)})
    Prior({'speed': (3.0, 0.5)})
    """

    terms: tuple[str, ...]
    mean: Vector
    covariance: Matrix

    def __init__(self, terms: Mapping[str, tuple[float, float]]) -> None:
        if not isinstance(terms, Mapping) or not terms:
            raise InputError('Prior takes a mean and sd by term: Prior({"speed": (3, 0.5)}).')
        pairs = [finite_array(f"The prior on {term}", terms[term]) for term in terms]
        for term, pair in zip(terms, pairs, strict=True):
            if pair.shape != (2,) or not 1e-150 < pair[1] < 1e150:
                raise InputError(f"The prior on {term} must be a mean and a positive sd.")
        mean, sd = np.transpose(pairs)
        self._initialise(list(terms), mean, np.diag(sd**2))

    def _initialise(self, terms: Sequence[str], mean: ArrayLike, covariance: ArrayLike) -> None:
        """Check the fields and set them. Only the two constructors call this."""
        mean = finite_array("The prior mean", mean)
        if mean.shape != (len(terms),) or len(set(terms)) != len(terms):
            raise InputError("A prior needs distinct terms, and one mean for each.")
        covariance_factor("The prior covariance", covariance, len(terms))
        object.__setattr__(self, "terms", tuple(map(str, terms)))
        object.__setattr__(self, "mean", mean)
        object.__setattr__(self, "covariance", np.array(covariance, dtype=np.float64))

    @classmethod
    def from_covariance(cls, terms: Sequence[str], mean: ArrayLike, covariance: ArrayLike) -> Prior:
        """Make a prior whose terms are correlated.

        Examples
        --------
        >>> Prior.from_covariance(["a", "b"], [0, 1], [[1, 0.5], [0.5, 1]]).terms
        ('a', 'b')
        """
        prior = cls.__new__(cls)
        prior._initialise(list(terms), mean, covariance)
        return prior

    def __repr__(self) -> str:
        mean, variances = self.mean.tolist(), self.covariance.diagonal()
        if np.count_nonzero(self.covariance) > len(mean):
            return f"Prior.from_covariance({list(self.terms)}, {mean}, {self.covariance.tolist()})"
        pairs = zip(mean, np.sqrt(variances).tolist(), strict=True)
        return f"Prior({dict(zip(self.terms, pairs, strict=True))})"


def term_place(term: object, layout: Layout, who: str) -> int:
    """Return a named coefficient's place in a coefficient vector, where the intercept is 0.

    If no name matches exactly, case and spaces are ignored. `who` starts the error message.
    """
    matches = [name for name in layout.terms if name == term]
    if not matches:
        matches = [name for name in layout.terms if _normalised(name) == _normalised(str(term))]
    if len(matches) != 1:
        raise InputError(
            f"{who} names {quoted(term)}, which is not a term of the model. "
            + suggestion(str(term), layout.terms)
        )
    return int(np.arange(layout.n_slopes + 1)[layout.reported][layout.terms.index(matches[0])])


def by_coefficient(prior: Prior, layout: Layout) -> tuple[Indices, Vector, Matrix]:
    """Return the places of the coefficients that a prior names, their means, and a root.

    The root L is square and lower triangular, and L Lᵀ is their covariance. The prior on a whole
    term goes, independently, to each of its coefficients that has none of its own.
    """
    coefficient_names = set(map(_normalised, layout.terms))
    owners = {_normalised(owner.name): owner for owner in layout.owners}
    # An entry is a position in `prior.terms`. It names either a whole term or a single coefficient.
    whole_terms = {
        entry: owners[name]
        for entry, name in enumerate(map(_normalised, prior.terms))
        if name in owners and name not in coefficient_names
    }
    singles = [entry for entry in range(len(prior.terms)) if entry not in whole_terms]
    places = [term_place(prior.terms[entry], layout, "The prior") for entry in singles]
    if len(set(places)) < len(places) or len(set(whole_terms.values())) < len(whole_terms):
        raise InputError("The prior names one term twice, in different spellings.")
    entries = list(singles)  # the entry that each place takes its prior from
    for entry, owner in whole_terms.items():
        if owner.columns.stop > layout.n_plain:
            raise InputError(f"{owner.name} learns its own scale, so it takes no stated prior.")
        if np.count_nonzero(prior.covariance[entry]) > 1:
            raise InputError(f"To correlate {owner.name} with other terms, name its coefficients.")
        unnamed = sorted({column + 1 for column in owner.columns} - set(places))
        places += unnamed
        entries += [entry] * len(unnamed)
    root = np.diag(np.sqrt(prior.covariance.diagonal()[entries]))
    among_singles = prior.covariance[np.ix_(singles, singles)]
    root[: len(singles), : len(singles)] = np.linalg.cholesky(among_singles)
    return np.array(places, dtype=np.intp), prior.mean[entries], root


def prior_positions(prior: Prior, layout: Layout) -> Indices:
    """Return the places of the coefficients that a prior names."""
    return by_coefficient(prior, layout)[0]


def names_a_power(prior: Prior, layout: Layout) -> bool:
    """Say whether a prior names a raw power that the layout would recode as a centred one."""
    powers = () if layout.recoding is None else layout.recoding.positions[1:]
    return not set(prior_positions(prior, layout)).isdisjoint(powers)


def stated_sentence(prior: Prior) -> str:
    return f"Prior: as stated for {listing(prior.terms)}, and the default for any other term."


def _normalised(name: str) -> str:
    return "".join(name.casefold().split())


@dataclass(frozen=True, eq=False)
class NormalInverseGamma:
    """The conjugate prior: σ² ~ InvGamma(shape, scale) and β | σ² ~ N(mean, σ² precision⁻¹).

    A fit's posterior is one of these too, and can be the next prior.

    Parameters
    ----------
    mean : float or array of shape (n_terms,)
        In the data's units, intercept first.
    precision : float, array of shape (n_terms,) or (n_terms, n_terms)
        A number or a vector is the diagonal. Zero precision is a flat prior.
    shape, scale : float
        Zero for both is the improper p(σ²) ∝ 1/σ².

    Examples
    --------
    >>> NormalInverseGamma(mean=[0, 0], precision=[0, 2], shape=1, scale=1).precision
    array([0., 2.])
    """

    mean: Array
    precision: Array
    shape: float
    scale: float
    # A posterior keeps its factor, because forming the precision squares the condition number.
    _root: Matrix | None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        for name in ("mean", "precision"):
            values = finite_array(f"The prior {name}", getattr(self, name))
            object.__setattr__(self, name, values)
        for name in ("shape", "scale"):
            object.__setattr__(self, name, checks.number(name, getattr(self, name)))
        _precision_rows(self.precision, len(np.atleast_1d(self.precision)))


def conjugate_from_root(
    mean: Vector, root: Matrix, shape: float, scale: float
) -> NormalInverseGamma:
    """Make the distribution whose precision is rootᵀroot, and which keeps that root.

    The precision is set after construction, so that it skips the check of its eigenvalues.
    """
    posterior = NormalInverseGamma(mean, np.zeros(()), shape, scale)
    object.__setattr__(posterior, "precision", root.T @ root)
    object.__setattr__(posterior, "_root", root)
    return posterior


def conjugate_rows(prior: NormalInverseGamma, layout: Layout) -> tuple[Vector, Matrix]:
    """Return the prior mean, and independent rows P whose PᵀP is the precision: (rank, terms).

    Stacked under the data, those rows make the posterior mean a least-squares solution.
    """
    size = len(layout.terms)
    for name, values, most in (("mean", prior.mean, 1), ("precision", prior.precision, 2)):
        if values.ndim > most or (values.ndim and len(values) != size):
            first = ", intercept first" if layout.intercept else ""
            raise InputError(
                f"The prior {name} has shape {values.shape}, but the model has {size} terms{first}."
            )
    rows = _precision_rows(prior.precision, size) if prior._root is None else prior._root
    return np.broadcast_to(prior.mean, size), rows


def _precision_rows(precision: Array, size: int) -> Matrix:
    """Check a precision, and return a root with a row for each positive eigenvalue.

    It is scaled to a unit diagonal first, so that its rank doesn't depend on the columns' units.
    """
    if precision.ndim < 2:
        precision = np.diag(np.broadcast_to(precision, size))
    precision = symmetric("The prior precision", precision, size)
    scale = or_one(np.sqrt(np.abs(precision.diagonal())))
    values, vectors = np.linalg.eigh(precision / np.outer(scale, scale))
    rounding = 4 * size * EPS
    if values.min() < -rounding:
        raise InputError(
            "The prior precision has a negative eigenvalue. It must be positive semidefinite."
        )
    positive = values > rounding
    rows: Matrix = (vectors[:, positive] * np.sqrt(values[positive])).T * scale
    return rows
