"""Small matrices, one for each level, and recurrences along a chain of levels.

Blocks have the shape (nodes, rows, columns, levels), and vectors (nodes, rows, levels). A
recurrence is solved by cyclic reduction: it takes every other level out, solves the shorter chain
and fills them back in. So its work is linear, in a few steps on whole arrays.
"""

from __future__ import annotations

import numpy as np

from linbayes.common.arrays import EPS, Array

_LARGE_PRODUCT = (
    256  # multiplications in one level's, from which BLAS beats a loop along the levels
)


def times(blocks: Array, vectors: Array) -> Array:
    """Multiply each level's vector by its block."""
    return np.einsum("njil,nil->njl", blocks, vectors)


def transposed_times(blocks: Array, vectors: Array) -> Array:
    """Multiply each level's vector by the transpose of its block."""
    return np.einsum("njil,njl->nil", blocks, vectors)


def product(left: Array, right: Array) -> Array:
    """Multiply two blocks at each level."""
    if left.shape[2] == 1:
        return left * right
    if left.shape[1] * left.shape[2] * right.shape[2] < _LARGE_PRODUCT:
        return np.einsum("njal,nail->njil", left, right)
    first, second = (np.ascontiguousarray(np.moveaxis(part, 3, 1)) for part in (left, right))
    return np.moveaxis(first @ second, 1, 3)


def transposed(blocks: Array) -> Array:
    return blocks.swapaxes(1, 2)


def congruent(outer: Array, inner: Array) -> Array:
    """Return outerᵀ @ inner @ outer at each level."""
    return product(product(transposed(outer), inner), outer)


def identity(size: int) -> Array:
    return np.eye(size)[None, :, :, None]


def inverse_factors(precision: Array) -> Array:
    """Return R⁻¹ at each level, for the upper Cholesky factor R of a precision I + LᵀHL.

    It runs Gram-Schmidt on all levels at once, as LAPACK's time on tiny matrices is all overhead. A
    pivot under 1 comes from rounding or from negative curvature, and is raised to 1.
    """
    inverses = np.zeros_like(precision)
    for term in range(precision.shape[1]):
        column, earlier = inverses[:, :, term], inverses[:, :, :term]
        pivot = precision[:, term, term]
        if term:
            overlaps = transposed_times(earlier, precision[:, :, term])
            column -= times(earlier, overlaps)
            pivot = pivot - (overlaps**2).sum(axis=1)
        column[:, term] = 1.0
        column /= np.sqrt(np.maximum(pivot, 1.0))[:, None]
    return inverses


def square_roots(covariances: Array) -> Array:
    """Return a root with orthogonal columns of each level's covariance, which may be singular."""
    if covariances.shape[1] == 1:
        return np.sqrt(np.maximum(covariances, 0.0))
    values, axes = np.linalg.eigh(np.moveaxis(covariances, 3, 1))
    return np.moveaxis(axes * np.sqrt(np.maximum(values, 0.0))[..., None, :], 1, 3)


def roots_and_inverses(
    covariances: Array, least: float = 16 * EPS, sds: Array | None = None
) -> tuple[Array, Array]:
    """Return a root of each block and its pseudo-inverse, since a scale may be zero.

    Variances count as 0 under `least`, once the variables are divided by their sds or by `sds`.
    """
    if sds is None:
        sds = np.sqrt(np.maximum(np.einsum("niil->nil", covariances), 0.0))
    sds = np.where(sds > 0, sds, 1.0)
    axes = square_roots(covariances / sds[:, :, None] / sds[:, None])  # with orthogonal columns
    variances = (axes**2).sum(axis=1, keepdims=True)
    inverse = transposed(axes / np.where(variances > least, variances, np.inf))
    return sds[:, :, None] * axes, inverse / sds[:, None]


def lagged(values: Array) -> Array:
    """Give each level the value of the one before it, and the first 0."""
    return np.concatenate([np.zeros_like(values[..., :1]), values[..., :-1]], axis=-1)


def led(values: Array) -> Array:
    """Give each level the value of the one after it, and the last 0."""
    return lagged(values[..., ::-1])[..., ::-1]


def forwards(steps: Array, inputs: Array) -> Array:
    """Return the x for which x[i] = steps[i] @ x[i - 1] + inputs[i], with x[0] = inputs[0]."""
    n = inputs.shape[3]
    if n <= 1:
        return np.broadcast_to(inputs, (max(len(steps), len(inputs)), *inputs.shape[1:]))
    odd, even = steps[..., 1::2], slice(0, n - 1, 2)
    at_odd = forwards(
        product(odd, steps[..., even]), product(odd, inputs[..., even]) + inputs[..., 1::2]
    )
    states = np.empty((*at_odd.shape[:3], n))
    states[..., 0], states[..., 1::2] = inputs[..., 0], at_odd
    states[..., 2::2] = product(steps[..., 2::2], at_odd[..., : (n - 1) // 2]) + inputs[..., 2::2]
    return states


def backwards(steps: Array, inputs: Array) -> Array:
    """Apply the transpose of `forwards`: x[i] = steps[i + 1]ᵀ @ x[i + 1] + inputs[i]."""
    return forwards(lagged(transposed(steps)[..., ::-1]), inputs[..., ::-1])[..., ::-1]


def carried_covariances(steps: Array, added: Array) -> Array:
    """Return the covariances of x in `forwards`, for independent inputs of covariances `added`.

    They follow P[i] = steps[i] P[i - 1] steps[i]ᵀ + added[i].
    """
    n = added.shape[3]
    if added.shape[1] == 1 or n <= 1:
        return forwards(steps**2, added)
    odd, even = steps[..., 1::2], slice(0, n - 1, 2)
    at_odd = carried_covariances(
        product(odd, steps[..., even]),
        congruent(transposed(odd), added[..., even]) + added[..., 1::2],
    )
    states = np.empty((*at_odd.shape[:3], n))
    states[..., 0], states[..., 1::2] = added[..., 0], at_odd
    onward = congruent(transposed(steps[..., 2::2]), at_odd[..., : (n - 1) // 2])
    states[..., 2::2] = onward + added[..., 2::2]
    return states


def _damping(covariances: Array, information: Array) -> Array:
    """Return (I + covariance @ information)⁻¹ at each level."""
    blocks = product(covariances, information) + identity(covariances.shape[1])
    if blocks.shape[1] == 1:
        return 1 / blocks
    return np.moveaxis(np.asarray(np.linalg.inv(np.moveaxis(blocks, 3, 1)), float), 1, 3)


def later_information(steps: Array, added: Array, observed: Array) -> Array:
    """Return the information Λ that each level's rows, and all later ones, give about its x.

    With T for `steps`, V for `added`, and primes for the next level:

        Λ = observed + T'ᵀ Λ' (I + V'Λ')⁻¹ T'

    This is the backward information filter. Unlike the Cholesky factor of the banded precision, it
    subtracts nothing, so it keeps its digits however close two levels are.
    """
    n = observed.shape[3]
    if n == 1:
        return np.broadcast_to(observed, added.shape)
    pairs, inner = n // 2, (n - 1) // 2  # odd levels, and those of them that another follows
    damping = _damping(added[..., 1::2], observed[..., 1::2])
    step, noise = product(damping, steps[..., 1::2]), product(damping, added[..., 1::2])
    at_even = np.array(np.broadcast_to(observed, added.shape)[..., ::2])
    at_even[..., :pairs] += product(
        transposed(steps[..., 1::2]), product(observed[..., 1::2], step)
    )
    onward, over, gathered = steps[..., 2::2], np.array(steps[..., ::2]), np.array(added[..., ::2])
    over[..., 1:] = product(onward, step[..., :inner])
    gathered[..., 1:] += product(product(onward, noise[..., :inner]), transposed(onward))
    information = np.array(np.broadcast_to(observed, added.shape))
    information[..., ::2] = later_information(over, gathered, at_even)
    later = product(information[..., 2::2], _damping(added[..., 2::2], information[..., 2::2]))
    information[..., 1 : 2 * inner : 2] += product(transposed(onward), product(later, onward))
    return information
