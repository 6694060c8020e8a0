"""What is known about the nodes of one graph before any pair is scored."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.input_graph import InputGraph
from ..data.pairs import Pairs, collect_observed_pairs, encode_pairs
from ..ops.graph import Graph
from ..ops.groups import compute_group_median, count_in_groups
from ..ops.hashing import (
    build_sign_vectors,
    hash_integers,
    rank_in_graphs,
    refine_colors,
)
from ..ops.neighbors import find_nearest_neighbors
from ..ops.smoothing import Smoother
from ..ops.sparse import Features, SparseMatrix, as_dense, build_block_diagonal
from .feature_space import FeatureSpace
from .learned_metric import MAX_METRIC_COLUMNS, LearnedMetric

CONTROL_NEIGHBORS = 10
_MAX_RELATIVE_WEIGHT = 10  # A weight further above the median is an outlier.


@dataclass(frozen=True)
class EmbeddingSettings:
    """The width of the projection; the rounds and the teleport probability of
    smoothing; the most nodes among which the neighbour search is exact; and
    whether the neighbours that replace missing edges use all the features.
    """

    channels: int = 128
    padded: bool = False
    rounds: int = 6
    teleport: float = 0.08
    max_exact: int = 12_000
    full_width: bool = False


class NodeEmbeddings:
    """Unit vectors ``[N, C]`` and neighbours, each computed when it is first needed.

    ``spaces`` has one for each node type, ``k`` is the number of neighbours that
    describe a node, and ``robust`` keeps outliers from scaling the weights.
    """

    def __init__(
        self,
        graph: InputGraph,
        spaces: Sequence[FeatureSpace],
        settings: EmbeddingSettings,
        k: int,
        robust: bool = True,
        breaks_ties: bool = True,
        metric: LearnedMetric | None = None,
    ) -> None:
        self.metric = metric
        self.graph, self.spaces, self.settings = graph, spaces, settings
        self.k, self.robust, self.breaks_ties = k, robust, breaks_ties
        self.features: list[Any] = [
            None if kind.x is None else space.shift(kind)
            for kind, space in zip(graph.node_types, spaces, strict=True)
        ]
        self.has_features = [
            kind.x is not None and not space.is_empty
            for kind, space in zip(graph.node_types, spaces, strict=True)
        ]
        self._nearest: dict[tuple[str, int, int, bool], Tensor] = {}

    def _concatenate_types(self, normalize: bool) -> Features:
        blocks: list[Features] = []
        for i in self.graph.type_order:
            kind, space = self.graph.node_types[i], self.spaces[i]
            if kind.x is None:
                size = (kind.stop - kind.start, max(len(space.scale), 1))
                blocks.append(self.graph.batch.new_ones(size, dtype=self.graph.dtype))
            else:
                blocks.append(
                    space.normalize(self.features[i]) if normalize else kind.x
                )
        return build_block_diagonal(blocks)

    @cached_property
    def x(self) -> Features:
        """The features as given, with columns of their own for each node type."""
        return self._concatenate_types(False)

    @cached_property
    def normalized(self) -> Features:
        return self._concatenate_types(True)

    @cached_property
    def _blocks(self) -> list[int]:
        if self.metric is not None:
            return [self.projected.size(1)]
        spaces = (self.spaces[i] for i in self.graph.type_order)
        return [0 if s.is_empty else s.projection.size(1) + 1 for s in spaces]

    @cached_property
    def metric_input(self) -> Tensor:
        """The raw columns of the one node type, or its projection if they are many."""
        (x,) = self.features
        return (
            as_dense(x) if x.shape[1] <= MAX_METRIC_COLUMNS else self._fixed_projection
        )

    @cached_property
    def projected(self) -> Tensor:
        if self.metric is not None:
            return self.metric(self.metric_input)
        return self._fixed_projection

    @cached_property
    def _fixed_projection(self) -> Tensor:
        """The features of each type in channels of their own. Without any, nodes
        get random vectors, which smoothing turns into an embedding of the structure.
        """
        if not any(self.has_features):
            return self.random
        if len(self.spaces) == 1:
            return self.spaces[0](self.features[0])
        shape = (self.graph.size, sum(self._blocks))
        out = self.graph.batch.new_zeros(shape, dtype=self.graph.dtype)
        for i, block in zip(
            self.graph.type_order, out.split(self._blocks, 1), strict=True
        ):
            if self.has_features[i]:
                kind = self.graph.node_types[i]
                block[kind.start : kind.stop] = self.spaces[i](self.features[i])
        return out

    @cached_property
    def _feature_color(self) -> Tensor:
        color = torch.zeros_like(self.graph.batch)
        for number, i in enumerate(self.graph.type_order):
            kind = self.graph.node_types[i]
            code = (
                self.spaces[i].hash_rows(self.features[i])
                if self.has_features[i]
                else 0
            )
            color[kind.start : kind.stop] = code + number
        return refine_colors(hash_integers(color), self._own.both_ways[0])

    @cached_property
    def rank(self) -> Tensor | None:
        """Each node's position within its graph, in the order of the colours. It
        breaks ties in the same way for any numbering and in any batch.
        """
        if not self.breaks_ties:
            return None
        return rank_in_graphs(self._feature_color, self.graph.batch)

    @cached_property
    def color(self) -> Tensor:
        """A hash of each node's features and surroundings."""
        if self.observed is self._own:
            return self._feature_color
        # In a batch, the graphs that have edges get what they would alone.
        refined = refine_colors(self._feature_color, self.observed.both_ways[0])
        has_edgeless = self.is_edgeless.view(self.graph.num_graphs, -1).any(1)
        return refined.where(has_edgeless[self.graph.batch], self._feature_color)

    @property
    def random(self) -> Tensor:
        return build_sign_vectors(self.color, self.graph.dtype)

    def smooth_embedding(
        self, z: Tensor, smooth: Smoother, rounds: int, teleport: float = 0
    ) -> Tensor:
        out = smooth(z, rounds, teleport)
        stop = 0
        for width in self._blocks if any(self.has_features) else ():
            # After smoothing, the constant coordinate would dominate.
            out[:, (stop := stop + width) - 1] = 0
        return F.normalize(out, out=out)

    @cached_property
    def smoothed(self) -> Tensor:
        """The projection, smoothed over the given graph."""
        matrix = self.observed.to_symmetric_matrix(self.relative_weight)
        settings = self.settings
        return self.smooth_embedding(
            self.projected, Smoother(matrix), settings.rounds, settings.teleport
        )

    @cached_property
    def neighborhood(self) -> Tensor:
        """The projection, smoothed over the neighbour graph."""
        pairs = Pairs.from_keys(
            self.graph, self.find_nearest_pairs('projected', self.k)
        )
        matrix = pairs.to_symmetric_matrix(torch.ones_like(pairs.observed))
        return self.smooth_embedding(self.projected, Smoother(matrix), 2)

    def is_comparable(self, relation_group: int) -> bool:
        """Whether both ends of a relation group's pairs have the same features."""
        a, b = self.graph.relations[
            self.graph.relation_groups[relation_group].relation
        ].ends
        return a == b and self.has_features[a]

    @cached_property
    def _wide(self) -> SparseMatrix | None:
        """Counts of more words than the projection holds. It loses the rare ones."""
        (space, *others), x = self.spaces, self.features[0]
        if (
            others
            or x is None
            or self.metric
            or not (self.settings.full_width and space.is_counts)
        ):
            return None
        if space.scale.count_nonzero() < self.settings.channels:
            return None
        x = space.normalize(x)
        return x if isinstance(x, SparseMatrix) else SparseMatrix.from_tensor(x)

    def _search(
        self, view: str, k: int, relation_group: int, wide: SparseMatrix | None = None
    ) -> Tensor:
        """Keys of each node's nearest, in both directions if pairs are ordered."""
        graph, key = self.graph, (view, k, relation_group, wide is None)
        if (view == 'projected' and not self.is_comparable(relation_group)) or k == 0:
            return graph.batch[:0]
        if key not in self._nearest:
            sources, targets = graph.get_endpoint_nodes(relation_group)
            options = (
                graph.batch,
                graph.num_graphs,
                k,
                self.settings.max_exact,
                self._feature_color,
                self.rank,
            )
            z = getattr(self, view)
            found = find_nearest_neighbors(z, sources, targets, *options, wide)
            if not (sources is targets or sources.equal(targets)):
                # The other way round, a rare type would give each node all of it.
                if len(sources) > len(targets):
                    found = found[:, :0]
                if len(sources) >= len(targets):
                    found = torch.cat(
                        [
                            found,
                            find_nearest_neighbors(z, targets, sources, *options).flip(
                                0
                            ),
                        ],
                        1,
                    )
            elif graph.relation_groups[relation_group].ordered:
                found = torch.cat([found, found.flip(0)], 1)
            self._nearest[key] = encode_pairs(graph, found, relation_group).unique()
        return self._nearest[key]

    def find_nearest_pairs(self, view: str, k: int) -> Tensor:
        """The sorted keys of the pairs of nearest neighbours in an embedding."""
        keys = [
            self._search(view, k, f) for f in range(len(self.graph.relation_groups))
        ]
        return keys[0] if len(keys) == 1 else torch.cat(keys).sort()[0]

    def find_imputed_neighbors(self, k: int, relation_group: int = 0) -> Tensor:
        """The sorted keys of the nearest neighbours that replace missing edges."""
        return self._search('projected', k, relation_group, self._wide)

    def get_group_index(self, pairs: Pairs) -> Tensor:
        """Numbers the graph and the relation group of each pair."""
        graph = self.graph.batch.index_select(0, pairs.pattern.row)
        return graph.mul_(len(pairs.relation_groups)).add_(pairs.relation_group)

    @property
    def num_groups(self) -> int:
        return self.graph.num_graphs * len(self.graph.relation_groups)

    @cached_property
    def _own(self) -> Pairs:
        keys, weight = collect_observed_pairs(self.graph, self.graph.edges)
        return Pairs.from_keys(self.graph, keys, (keys, weight))

    @cached_property
    def is_edgeless(self) -> Tensor:
        """Which groups have no edges."""
        return count_in_groups(self.get_group_index(self._own), self.num_groups) == 0

    @cached_property
    def filled(self) -> Pairs:
        """The observed pairs, and nearest neighbours where there are none."""
        graph, given = self.graph, self._own
        bare = (
            self.is_edgeless.view(graph.num_graphs, -1).any(0).nonzero()[:, 0].tolist()
        )
        if not bare:
            return given
        keys = torch.cat(
            [self.find_imputed_neighbors(CONTROL_NEIGHBORS, f) for f in bare]
        )
        keys = keys[
            self.is_edgeless[self.get_group_index(Pairs.from_keys(graph, keys))]
        ]
        if len(keys) == 0:
            return given
        weight = F.pad(given.observed, (0, len(keys)), value=1)
        keys = torch.cat([given.keys, keys])
        return Pairs.from_keys(graph, keys.sort()[0], (keys, weight))

    @property
    def observed(self) -> Pairs:
        """The pairs that the scorer takes for the given graph."""
        return self.filled if self.k else self._own

    def decode_pairs(self, keys: list[Tensor]) -> Pairs:
        """The distinct pairs of ``keys``, which include the observed ones."""
        observed = self.observed.keys, self.observed.observed
        return Pairs.from_keys(self.graph, torch.cat(keys).unique(), observed)

    def build_neighbor_graph(self) -> list[Graph] | None:
        """``None`` if the data has edges, and else its neighbour graph."""
        if not self.graph.is_plain or self.filled is self._own:
            return None
        added = self.filled[self.is_edgeless[self.get_group_index(self.filled)]]
        given = self.graph.edges[0]
        given = Graph(given.edge_index, torch.ones_like(given.weight), given.shape)
        return [Graph.union([given, *added.to_graphs(added.observed)])]

    @cached_property
    def weight_scale(self) -> Tensor:
        """Each group's largest weight that is no outlier."""
        group, weight = self.get_group_index(self.observed), self.observed.observed
        if self.robust:
            median = compute_group_median(group, weight, self.num_groups)[group]
            weight = weight.where(weight <= _MAX_RELATIVE_WEIGHT * median, median)
        scale = weight.new_ones(self.num_groups)
        return scale.scatter_reduce(0, group, weight, 'amax', include_self=False)

    def get_relative_weights(self, pairs: Pairs) -> Tensor:
        """The observed weights in [0, 1]."""
        return (
            pairs.observed / self.weight_scale[self.get_group_index(pairs)]
        ).clamp_max_(1)

    @cached_property
    def relative_weight(self) -> Tensor:
        return self.get_relative_weights(self.observed)

    @cached_property
    def degree(self) -> Tensor:
        ends = self.observed.edge_index.flatten()
        return count_in_groups(ends, self.graph.size).to(self.graph.dtype)

    def compute_local_density(self, view: str) -> Tensor:
        """Each node's mean similarity to its nearest neighbours. A high similarity
        means less where nodes are close together.
        """
        pairs, z = (
            Pairs.from_keys(self.graph, self.find_nearest_pairs(view, self.k)),
            getattr(self, view),
        )
        ends, similarity = pairs.edge_index.flatten(), pairs.pattern.dot(z, z)
        total = z.new_zeros(len(z)).index_add(0, ends, similarity.repeat(2))
        return total / count_in_groups(ends, len(z)).clamp_min(1)

    def is_nearest_pair(self, view: str, pairs: Pairs) -> Tensor:
        return isin_sorted(self.find_nearest_pairs(view, self.k), pairs.keys).to(
            self.graph.dtype
        )


def isin_sorted(keys: Tensor, requested: Tensor) -> Tensor:
    """``torch.isin`` for sorted ``keys``, without its sort."""
    if len(keys) == 0:
        return torch.zeros_like(requested, dtype=torch.bool)
    return (
        keys[torch.searchsorted(keys, requested).clamp_max_(len(keys) - 1)] == requested
    )
