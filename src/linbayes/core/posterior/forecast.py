"""A series at times that were not seen, given its effects at those that were.

Its process is Markov, so a new point's mean comes from the two seen points around it. The process
gives the matrices, and this module applies them to every class's copy of its states.

Arrays have the nodes, or draws, first and the points last.
"""

from __future__ import annotations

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
        """Return the forecast at these nodes, which may repeat."""
        distinct, places = np.unique(nodes, return_inverse=True)
        parameters = tuple(by_node[distinct] for by_node in self.parameters)
        return replace(self, parameters=parameters, nodes=places)

    def _at_nodes(self, by_node: Array, axis: int = 0) -> Array:
        return by_node if self.nodes is None else by_node.take(self.nodes, axis)

    def _bridges(self, chosen: Indices | slice) -> Bridges:
        weights, roots = self.process.bridges(self.parameters, self.new, chosen)
        return Bridges(self._at_nodes(weights, axis=1), self._at_nodes(roots))

    @cached_property
    def _chain(self) -> Chain:
        steps, roots, order = self.process.chain(self.parameters, self.new)
        return Chain(self._at_nodes(steps), self._at_nodes(roots), order)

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
        before, after = (product(w, self._by_state(known[:, :, levels])) for w, levels in sides)
        return _by_term(before + after)

    def onto_known(self, weights: Array, n_levels: int) -> Array:
        """Apply the transpose of `means` at one node, to weights of shape (sums, terms, points)."""
        sides = zip(self._bridges(slice(None)).weights, self.new.neighbours, strict=True)
        before, after = (
            by_level(levels, n_levels, _by_term(product(transposed(w), self._by_state(weights))))
            for w, levels in sides
        )
        return before + after

    def deviations(self, z: Array) -> Array:
        """Return the new points' deviations from their `means`, given independent innovations z."""
        steps, roots, order = self._chain
        in_order = forwards(steps, product(roots, self._by_state(z)))
        return _by_term(in_order)[..., np.argsort(order)]

    def transposed_deviations(self, weights: Array) -> Array:
        """Apply the transpose of `deviations`."""
        steps, roots, order = self._chain
        gathered = backwards(steps, self._by_state(weights[..., order]))
        return _by_term(product(transposed(roots), gathered))


def _by_term(states: Array) -> Array:
    """Reshape (any, states, classes, points) to (any, terms, points)."""
    count, n_states, n_classes, n_points = states.shape
    return states.swapaxes(1, 2).reshape(count, n_classes * n_states, n_points)
