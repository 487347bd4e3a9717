"""A series at times that were not seen, given its effects at those that were.

Its process is Markov, so a new point's mean comes from the two seen points around it. The process
gives the matrices, and this module applies them to every class's copy of its states.

Arrays have the nodes, or draws, first and the points last.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from linbayes.common.arrays import Array, Indices, Matrix
from linbayes.core.linalg.chains import backwards, forwards, product, transposed
from linbayes.core.linalg.stacks import by_level
from linbayes.core.priors.groups import Parameters
from linbayes.core.priors.series import Bridges, Chain, Process
from linbayes.core.summaries.timeline import NewPoints


@dataclass(frozen=True)
class Forecast:
    """The distribution of one series term at some new points, given its effects at the seen ones.

    Deviations from the mean are in units of the term's typical sd, so the caller multiplies them by
    the grouping's root.
    """

    new: NewPoints
    process: Process
    parameters: Parameters
    nodes: Indices | None = None  # the node of each answer, unless there is one for each

    def take(self, nodes: Indices) -> Forecast:
        """Return the forecast for effects that are at these nodes, which may repeat."""
        distinct, places = np.unique(nodes, return_inverse=True)
        parameters = tuple(by_node[distinct] for by_node in self.parameters)
        return replace(self, parameters=parameters, nodes=places)

    def _bridges(self, chosen: Indices | slice) -> Bridges:
        return self.process.bridges(self.parameters, self.new, chosen)

    @cached_property
    def _chain(self) -> Chain:
        return self.process.chain(self.parameters, self.new)

    def _by_node(self, work: Callable[[slice, Array], Array], effects: Array) -> Array:
        """Apply a linear map of the states to some effects, each at its own node.

        `work` takes the nodes and the states. All that share a node go to it as one matrix.
        """
        states = self._by_state(effects)
        if self.nodes is None:
            return _by_term(work(slice(None), states))
        nodes, results = np.broadcast_to(self.nodes, len(states)), np.empty(states.shape)
        for node in range(len(self.parameters[0])):
            chosen = states[nodes == node].swapaxes(0, 1)
            matrix = chosen.reshape(1, len(chosen), -1, chosen.shape[3])
            moved = work(slice(node, node + 1), matrix)
            results[nodes == node] = moved.reshape(chosen.shape).swapaxes(0, 1)
        return _by_term(results)

    def _multiplied(self, blocks: Array, effects: Array) -> Array:
        return self._by_node(lambda nodes, states: product(blocks[nodes], states), effects)

    def _by_state(self, effects: Array) -> Array:
        """Reshape (any, terms, points) to (any, states, classes, points)."""
        count, n_terms, n_points = effects.shape
        n_states = len(self.process.states)
        return effects.reshape(count, n_terms // n_states, n_states, n_points).swapaxes(1, 2)

    def row_weights(self, places: Indices, z: Matrix) -> Array:
        """Return how rows load on the seen points before and after them: (2, nodes, terms, rows).

        The rows are at these new points, and have the columns z, of shape (rows, terms).
        """
        columns = self._by_state(z.T[None])
        weights = self._bridges(places).weights
        return np.array([_by_term(product(transposed(side), columns)) for side in weights])

    def row_loadings(self, places: Indices, z: Matrix) -> Array:
        """Return how such rows load on what the seen points leave open: (nodes, rows, terms)."""
        loadings = product(transposed(self._bridges(places).roots), self._by_state(z.T[None]))
        return _by_term(loadings).swapaxes(1, 2)

    def means(self, known: Array) -> Array:
        """Return the new points' means, given seen effects of shape (nodes, terms, levels)."""
        sides = zip(self._bridges(slice(None)).weights, self.new.neighbours, strict=True)
        before, after = (self._multiplied(w, known[:, :, levels]) for w, levels in sides)
        return before + after

    def onto_known(self, weights: Array, n_levels: int) -> Array:
        """Apply the transpose of `means` at one node, to weights of shape (sums, terms, points)."""
        sides = zip(self._bridges(slice(None)).weights, self.new.neighbours, strict=True)
        before, after = (
            by_level(levels, n_levels, self._multiplied(transposed(w), weights))
            for w, levels in sides
        )
        return before + after

    def deviations(self, z: Array) -> Array:
        """Return the new points' deviations from their `means`, given independent innovations z."""
        steps, roots, order = self._chain
        in_order = self._by_node(lambda at, part: forwards(steps[at], product(roots[at], part)), z)
        return in_order[..., np.argsort(order)]

    def transposed_deviations(self, weights: Array) -> Array:
        """Apply the transpose of `deviations`."""
        steps, roots, order = self._chain
        gathered = self._by_node(lambda at, part: backwards(steps[at], part), weights[..., order])
        return self._multiplied(transposed(roots), gathered)


def _by_term(states: Array) -> Array:
    """Reshape (any, states, classes, points) to (any, terms, points)."""
    count, n_states, n_classes, n_points = states.shape
    return states.swapaxes(1, 2).reshape(count, n_classes * n_states, n_points)
