"""Choosing an iterative factor's preconditioner, from how the rows link the levels.

It is chosen once for a fit, so that the log determinant's estimate is smooth in all else. It is
judged under a prior that is far looser than most, since effects are then hardest to tell apart.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from linbayes.common.arrays import Indices, Mask, Rows, Vector, or_one
from linbayes.core.factors.iterative.levels import CrossedLevels, NodeProducts
from linbayes.core.factors.iterative.products import CrossedProducts
from linbayes.core.factors.iterative.schur import LINKED, OtherLevels
from linbayes.core.factors.iterative.sparse_blocks import diagonal_matrix, multiplied, off_diagonal
from linbayes.core.factors.protocol import Information
from linbayes.core.factors.structure import Crossing, Structure
from linbayes.core.linalg.stacks import by_level
from linbayes.core.priors.roots import LevelRoot
from linbayes.core.summaries.layout import Layout

_PRIOR_ROWS = 0.25  # the prior's precision, in rows: an effect's sd is twice the noise's
_LEAST_SHARE = 0.21  # of a child's information that a parent has, so that it has at most four
# The error that is wanted in a log determinant, which is twice that in a log evidence. Random
# designs need only the fewest probes for it. The last limit is on probes times links.
_WANTED_ERROR = 0.4
_MOST_PROBES, _MOST_PROBED_LINKS = 64, 2**23
_MOST_LEVELS = 64  # in a cluster
_MOST_LINKS = 256  # of an innermost level, past which it binds no few levels together
_LEAST_GAIN = 0.03  # the share by which a cluster must raise its members' variances
_STRONG = 0.2  # a partial correlation with a neighbour, for which a good cluster goes on growing
_MOST_ROUNDS = 8


@dataclass(frozen=True)
class Links:
    """The crossed effects' information, with the loose prior."""

    products: NodeProducts
    priors: list[LevelRoot]
    by_level: Crossing  # in which each level is a cluster, and none has a parent
    width: int  # of the dense block
    term_names: list[tuple[str, ...]]  # of each grouping but the innermost

    @staticmethod
    def of(structure: Structure, layout: Layout, information: Information, n: float) -> Links:
        """Take the first node of an information that `n` rows gave."""
        assert isinstance(information, CrossedProducts) and structure.crossing is not None
        products, priors = information.by_node[0], []
        for within in products.withins:
            of_a_row = np.einsum("iil->i", within) / n
            sds = or_one(_PRIOR_ROWS * of_a_row) ** -0.5
            priors.append(LevelRoot(np.diag(sds)[None], within.shape[2]))
        names = [layout.groups[grouping].terms for grouping in structure.eliminated[1:]]
        return Links(products, priors, structure.crossing, structure.width, names)

    def elimination_is_quicker(self, width: int) -> bool:
        """Compare the time of one iterative factor with that of a dense one of this width.

        The constants are rough seconds, of which only the ratios matter.
        """
        counts = np.diff(self.products.links.indptr).astype(float)
        dense = width**3 / 4e10 + 3e-8 * width**2 + 5e-9 * counts @ counts
        n_links = counts.sum() + self.products.among.nnz
        return bool(dense < 0.02 + 2e-8 * n_links * (self.width + 12))

    def crossing(self) -> Crossing:
        """Return the preconditioner, with as many probes as it needs and can afford."""
        children, parents = self._children_and_parents()
        crossing = replace(self.by_level, children=children, parents=parents)
        others = self._others(crossing)
        if (is_linked := others.off_diagonal_squares() > LINKED).any():
            clusters = _clusters(others, crossing.clusters, is_linked)
            if clusters.max() < crossing.clusters.max():
                crossing = replace(crossing, clusters=clusters)
                others = self._others(crossing)
        fewest = crossing.n_probes
        most = min(_MOST_PROBED_LINKS / (others.links.nnz + others.among.nnz), _MOST_PROBES)
        if most < 2 * fewest:
            return crossing
        needed = others.probes.log_determinants.var(ddof=1) / _WANTED_ERROR**2
        return replace(crossing, n_probes=fewest * max(int(min(needed, most) / fewest), 1))

    def _others(self, crossing: Crossing) -> OtherLevels:
        return CrossedLevels.of(self.products, self.priors, crossing).others

    def _children_and_parents(self) -> tuple[Indices, Indices]:
        """Pair each effect with the same term's, in smaller groupings, that share its rows."""
        names = [name for of_grouping in self.term_names for name in of_grouping]
        counts = [prior.n_levels for prior in self.priors[1:] for _ in prior.values[0]]
        terms = np.repeat(np.unique(names, return_inverse=True)[1], counts)
        groupings = np.repeat(
            np.arange(len(self.term_names)), [p.shape[0] for p in self.priors[1:]]
        )
        among = self.products.among
        entries = among.tocoo()
        children, parents = entries.row.astype(np.intp), entries.col.astype(np.intp)
        is_pair = (groupings[children] < groupings[parents]) & (terms[children] == terms[parents])
        is_pair &= entries.data > _LEAST_SHARE * among.diagonal()[children]
        return children[is_pair], parents[is_pair]


def _merged(graph: Rows, labels: Indices) -> Rows:
    """Add up a graph's weights between each two labels, and within each on the diagonal."""
    members = csr_array((np.ones(len(labels)), (np.arange(len(labels)), labels)))
    return csr_array(members.T.tocsr() @ graph @ members)


def _clusters(others: OtherLevels, levels: Indices, is_linked: Mask) -> Indices:
    """Return each effect's cluster, given its level, by aggregation as in algebraic multigrid.

    In each round an aggregate joins the neighbour that it is most strongly coupled to. If all its
    levels move alike, their precision is the share 1 - c of what the diagonal says, where c is the
    coupling within it. That raises each one's variance by c² / (1 - c) over their number. An
    aggregate becomes a cluster if that gain is worth having.
    """
    chosen = np.flatnonzero(np.isin(levels, levels[is_linked]))
    weights = np.abs(others.constant_z[chosen]).sum(axis=1)
    scaling = diagonal_matrix(weights)
    couplings = abs(off_diagonal(others.entries(chosen, _MOST_LINKS)))
    graph = multiplied(multiplied(scaling, couplings), scaling)
    labels = np.unique(levels[chosen], return_inverse=True)[1]
    graph, volumes = _merged(graph, labels), by_level(labels, labels.max() + 1, weights**2)
    sizes, is_cluster = np.ones(len(volumes)), np.zeros(len(volumes), dtype=bool)
    clusters = levels.copy()
    for _ in range(_MOST_ROUNDS):
        precisions = np.maximum(volumes - graph.diagonal(), 0.02 * volumes)
        joined = _joined(graph, precisions, sizes, is_cluster)
        if joined.max() + 1 == len(joined):
            break
        graph, labels = _merged(graph, joined), joined[labels]
        volumes, sizes = by_level(joined, joined.max() + 1, np.array([volumes, sizes]))
        coupling = np.minimum(graph.diagonal() / volumes, 0.98)
        is_cluster = coupling**2 / (1 - coupling) > _LEAST_GAIN * sizes
        is_member = is_cluster[labels]
        clusters[chosen[is_member]] = clusters.max() + 1 + labels[is_member]
    _, first, numbers = np.unique(clusters, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[numbers]


def _joined(graph: Rows, precisions: Vector, sizes: Vector, is_cluster: Mask) -> Indices:
    """Return the new aggregate of each one. Where that is too large, only mutual choices stand."""
    entries, count = graph.tocoo(), len(sizes)
    rows, columns = entries.row, entries.col
    # In single precision, so that rounding in the sums over the rows breaks no tie.
    strengths = (entries.data / np.sqrt(precisions[rows] * precisions[columns])).astype(np.float32)
    is_allowed = (rows != columns) & (sizes[rows] + sizes[columns] <= _MOST_LEVELS)
    is_allowed &= strengths > np.where(is_cluster[rows], _STRONG, 0.0)
    rows, columns, strengths = rows[is_allowed], columns[is_allowed], strengths[is_allowed]
    greatest = np.zeros(count, np.float32)
    np.maximum.at(greatest, rows, strengths)
    is_best, everyone = strengths == greatest[rows], np.arange(count)
    choices = np.where(greatest > 0, count, everyone)
    np.minimum.at(choices, rows[is_best], columns[is_best])

    def components(targets: Indices) -> Indices:
        pointers = csr_array((np.ones(count), (everyone, targets)), shape=(count, count))
        return np.asarray(connected_components(pointers, directed=False)[1], np.intp)

    joined = components(choices)
    is_kept = (np.bincount(joined, sizes) <= _MOST_LEVELS)[joined] | (choices[choices] == everyone)
    return components(np.where(is_kept, choices, everyone))
