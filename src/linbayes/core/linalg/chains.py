"""Small matrices, one for each level, and recurrences along a chain of levels.

Blocks have shape (nodes, rows, columns, levels). A recurrence takes every other level out, solves
the shorter chain and fills them back in. So its work is linear, in a few steps on whole arrays.
"""

from __future__ import annotations

import numpy as np

from linbayes.core.linalg.arrays import Array


def times(blocks: Array, vectors: Array) -> Array:
    return np.einsum("njil,nil->njl", blocks, vectors)


def transposed_times(blocks: Array, vectors: Array) -> Array:
    return np.einsum("njil,njl->nil", blocks, vectors)


def product(left: Array, right: Array) -> Array:
    return left * right if left.shape[2] == 1 else np.einsum("njal,nail->njil", left, right)


def transposed(blocks: Array) -> Array:
    return blocks.swapaxes(1, 2)


def identity(size: int) -> Array:
    return np.eye(size)[None, :, :, None]


def inverse_factors(precision: Array) -> Array:
    """Gram-Schmidt for all levels at once, as LAPACK's time on tiny matrices is overhead."""
    inverses = np.zeros_like(precision)
    for at in range(precision.shape[1]):
        column, earlier = inverses[:, :, at], inverses[:, :, :at]
        pivot = precision[:, at, at]
        if at:
            overlaps = transposed_times(earlier, precision[:, :, at])
            column -= times(earlier, overlaps)
            pivot = pivot - (overlaps**2).sum(axis=1)
        column[:, at] = 1.0
        column /= np.sqrt(np.maximum(pivot, 1.0))[:, None]
    return inverses


def square_roots(covariances: Array) -> Array:
    """They may be singular."""
    if covariances.shape[1] == 1:
        return np.sqrt(covariances)
    values, axes = np.linalg.eigh(np.moveaxis(covariances, 3, 1))
    return np.moveaxis(axes * np.sqrt(np.maximum(values, 0.0))[..., None, :], 1, 3)


def lagged(values: Array) -> Array:
    """Each level has the value of the one before it, and the first has 0."""
    return np.concatenate([np.zeros_like(values[..., :1]), values[..., :-1]], axis=-1)


def led(values: Array) -> Array:
    return lagged(values[..., ::-1])[..., ::-1]


def forwards(steps: Array, inputs: Array) -> Array:
    """The x for which x[i] = steps[i] @ x[i - 1] + inputs[i]."""
    n = inputs.shape[3]
    if n <= 1:
        return np.broadcast_to(inputs, (max(len(steps), len(inputs)), *inputs.shape[1:]))
    odd, even = steps[..., 1::2], slice(0, n - 1, 2)
    later = forwards(
        product(odd, steps[..., even]), product(odd, inputs[..., even]) + inputs[..., 1::2]
    )
    found = np.empty((*later.shape[:3], n))
    found[..., 0], found[..., 1::2] = inputs[..., 0], later
    found[..., 2::2] = product(steps[..., 2::2], later[..., : (n - 1) // 2]) + inputs[..., 2::2]
    return found


def backwards(steps: Array, inputs: Array) -> Array:
    """The transpose of that: x[i] = steps[i + 1].T @ x[i + 1] + inputs[i]."""
    return forwards(lagged(transposed(steps)[..., ::-1]), inputs[..., ::-1])[..., ::-1]


def carried_covariances(steps: Array, added: Array) -> Array:
    """Of x in `forwards`, where the inputs are independent and have these covariances."""
    size, n = steps.shape[2:]
    both = steps[:, :, None, :, None] * steps[:, None, :, None, :]
    found = forwards(both.reshape(-1, size**2, size**2, n), added.reshape(-1, size**2, 1, n))
    return found.reshape(-1, size, size, n)


def _damping(covariances: Array, information: Array) -> Array:
    """The inverse of I + covariance @ information."""
    blocks = product(covariances, information) + identity(covariances.shape[1])
    if blocks.shape[1] == 1:
        return 1 / blocks
    return np.moveaxis(np.asarray(np.linalg.inv(np.moveaxis(blocks, 3, 1)), float), 1, 3)


def later_information(steps: Array, added: Array, own: Array) -> Array:
    """What each level's rows, and those of all later levels, say of its x.

    This is the backward information filter. Unlike the Cholesky factor of the banded precision,
    it subtracts nothing, so it keeps its digits however close two levels are.
    """
    n = own.shape[3]
    if n == 1:
        return np.broadcast_to(own, added.shape)
    pairs, inner = n // 2, (n - 1) // 2  # odd levels, and those of them that another follows
    damping = _damping(added[..., 1::2], own[..., 1::2])
    step, noise = product(damping, steps[..., 1::2]), product(damping, added[..., 1::2])
    kept = np.array(np.broadcast_to(own, added.shape)[..., ::2])
    kept[..., :pairs] += product(transposed(steps[..., 1::2]), product(own[..., 1::2], step))
    onward, over, gathered = steps[..., 2::2], np.array(steps[..., ::2]), np.array(added[..., ::2])
    over[..., 1:] = product(onward, step[..., :inner])
    gathered[..., 1:] += product(product(onward, noise[..., :inner]), transposed(onward))
    found = np.array(np.broadcast_to(own, added.shape))
    found[..., ::2] = later_information(over, gathered, kept)
    later = product(found[..., 2::2], _damping(added[..., 2::2], found[..., 2::2]))
    found[..., 1 : 2 * inner : 2] += product(transposed(onward), product(later, onward))
    return found
