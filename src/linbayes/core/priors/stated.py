"""Priors that users state."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from linbayes.core.common import checks
from linbayes.core.linalg.arrays import EPS, Array, Indices, Matrix, Vector, finite_array, or_one
from linbayes.core.linalg.factor import cholesky
from linbayes.core.summaries.layout import Layout
from linbayes.errors import InputError, listing, quoted, suggestion


def symmetric(name: str, values: Any, size: int) -> Matrix:
    matrix = finite_array(name, values)
    if matrix.shape != (size, size):
        raise InputError(f"{name} must be {size} by {size}, but its shape is {matrix.shape}.")
    scale = np.sqrt(np.abs(matrix.diagonal()))
    if (np.abs(matrix - matrix.T) > 1e-8 * np.outer(scale, scale)).any():
        raise InputError(f"{name} must be symmetric.")
    return (matrix + matrix.T) / 2


def covariance_factor(name: str, values: Any, size: int) -> Matrix:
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
        self._set(list(terms), mean, np.diag(sd**2))

    def _set(self, terms: Sequence[str], mean: Any, covariance: Any) -> None:
        mean = finite_array("The prior mean", mean)
        if mean.shape != (len(terms),) or len(set(terms)) != len(terms):
            raise InputError("A prior needs distinct terms, and one mean for each.")
        covariance_factor("The prior covariance", covariance, len(terms))
        object.__setattr__(self, "terms", tuple(map(str, terms)))
        object.__setattr__(self, "mean", mean)
        object.__setattr__(self, "covariance", np.array(covariance, dtype=np.float64))

    @classmethod
    def from_covariance(cls, terms: Sequence[str], mean: Any, covariance: Any) -> Prior:
        """A prior whose terms are correlated.

        Examples
        --------
        >>> Prior.from_covariance(["a", "b"], [0, 1], [[1, 0.5], [0.5, 1]]).terms
        ('a', 'b')
        """
        prior = cls.__new__(cls)
        prior._set(list(terms), mean, covariance)
        return prior

    def __repr__(self) -> str:
        mean, variances = self.mean.tolist(), self.covariance.diagonal()
        if np.count_nonzero(self.covariance) > len(mean):
            return f"Prior.from_covariance({list(self.terms)}, {mean}, {self.covariance.tolist()})"
        pairs = zip(mean, np.sqrt(variances).tolist(), strict=True)
        return f"Prior({dict(zip(self.terms, pairs, strict=True))})"


def term_place(term: object, layout: Layout, who: str) -> int:
    """Where a named coefficient stands in a coefficient vector."""
    fits = [name for name in layout.terms if name == term] or [
        name for name in layout.terms if _loosely(name) == _loosely(str(term))
    ]
    if len(fits) != 1:
        raise InputError(
            f"{who} names {quoted(term)}, which is not a term of the model. "
            + suggestion(str(term), layout.terms)
        )
    return int(np.arange(layout.n_slopes + 1)[layout.reported][layout.terms.index(fits[0])])


def by_coefficient(prior: Prior, layout: Layout) -> tuple[Indices, Vector, Matrix]:
    """The places that it names, their means, and a root of their covariance.

    A whole term's prior goes to each of its coefficients that has none of its own.
    """
    single = set(map(_loosely, layout.terms))
    owners = {_loosely(owner.name): owner for owner in layout.owners}
    whole = {
        at: owners[name]
        for at, name in enumerate(map(_loosely, prior.terms))
        if name in owners and name not in single
    }
    alone = [at for at in range(len(prior.terms)) if at not in whole]
    places = [term_place(prior.terms[at], layout, "The prior") for at in alone]
    if len(set(places)) < len(places) or len(set(whole.values())) < len(whole):
        raise InputError("The prior names one term twice, in different spellings.")
    sources = list(alone)
    for at, owner in whole.items():
        if owner.columns.stop > layout.n_plain:
            raise InputError(f"{owner.name} learns its own scale, so it takes no stated prior.")
        if np.count_nonzero(prior.covariance[at]) > 1:
            raise InputError(f"To correlate {owner.name} with other terms, name its coefficients.")
        own = sorted({column + 1 for column in owner.columns} - set(places))
        places, sources = places + own, sources + [at] * len(own)
    root = np.diag(np.sqrt(prior.covariance.diagonal()[sources]))
    root[: len(alone), : len(alone)] = np.linalg.cholesky(prior.covariance[np.ix_(alone, alone)])
    return np.array(places, dtype=np.intp), prior.mean[sources], root


def prior_positions(prior: Prior, layout: Layout) -> Indices:
    return by_coefficient(prior, layout)[0]


def names_a_power(prior: Prior, layout: Layout) -> bool:
    powers = () if layout.recoding is None else layout.recoding.positions[1:]
    return not set(prior_positions(prior, layout)).isdisjoint(powers)


def stated_sentence(prior: Prior) -> str:
    return f"Prior: as stated for {listing(prior.terms)}, and the default for any other term."


def _loosely(name: str) -> str:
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
    posterior = NormalInverseGamma(mean, np.zeros(()), shape, scale)
    object.__setattr__(posterior, "precision", root.T @ root)
    object.__setattr__(posterior, "_root", root)
    return posterior


def conjugate_rows(prior: NormalInverseGamma, layout: Layout) -> tuple[Vector, Matrix]:
    """The prior mean, and independent rows P with P.T @ P equal to the precision."""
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
    kept = values > rounding
    rows: Matrix = (vectors[:, kept] * np.sqrt(values[kept])).T * scale
    return rows
