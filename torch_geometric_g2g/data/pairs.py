"""Pairs of nodes, and the edges that they stand for."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from ..ops.graph import Graph
from ..ops.sparse import Pattern, SparseMatrix
from .input_graph import InputGraph, RelationGroup


def encode_pairs(graph: InputGraph, edge_index: Tensor, relation_group: int) -> Tensor:
    """One integer for the pair of each edge, by which pairs are sorted."""
    i, j = edge_index
    if not graph.relation_groups[relation_group].ordered:
        i, j = i.minimum(j), i.maximum(j)
    return (
        (i * graph.size).add_(j).mul_(len(graph.relation_groups)).add_(relation_group)
    )


def collect_observed_pairs(
    graph: InputGraph, edges: list[Graph]
) -> tuple[Tensor, Tensor]:
    """The sorted keys of some edges by relation, and their largest weights."""
    keys, weights = [], []
    for number, relation_group in enumerate(graph.relation_groups):
        parts = [edges[relation_group.relation]]
        parts += (
            []
            if relation_group.mirror is None
            else [edges[relation_group.mirror].reversed]
        )
        keys += [encode_pairs(graph, part.edge_index, number) for part in parts]
        weights += [part.weight for part in parts]
    unique, pair = torch.cat(keys).unique(return_inverse=True)
    weight = torch.cat(weights)
    return unique, weight.new_zeros(len(unique)).scatter_reduce(0, pair, weight, 'amax')


@dataclass
class Pairs:
    """Sorted, distinct pairs. ``relation_group`` numbers the :class:`RelationGroup` of
    each, and ``observed`` is its weight in the given graph, or 0.
    """

    pattern: Pattern
    relation_group: Tensor
    observed: Tensor
    relation_groups: tuple[RelationGroup, ...]

    @classmethod
    def from_keys(
        cls,
        graph: InputGraph,
        keys: Tensor,
        observed: tuple[Tensor, Tensor] | None = None,
    ) -> 'Pairs':
        """``keys`` are sorted and distinct, and include the ``observed`` ones."""
        weight = torch.zeros_like(keys, dtype=graph.dtype)
        if observed is not None:
            weight[torch.searchsorted(keys, observed[0])] = observed[1]
        count, size = len(graph.relation_groups), graph.size
        both = keys.div(count, rounding_mode='trunc') if count > 1 else keys
        row = both.div(size, rounding_mode='trunc')
        pattern = Pattern(row, both.sub(row, alpha=size), (size, size))
        # A single relation group takes no memory.
        group = (
            keys.sub(both, alpha=count).int()
            if count > 1
            else keys.new_zeros((), dtype=torch.int).expand_as(keys)
        )
        return cls(pattern, group, weight, graph.relation_groups)

    def __len__(self) -> int:
        return len(self.observed)

    def __getitem__(self, index: Tensor | slice) -> 'Pairs':
        old = self.pattern
        return self.replace_pattern(
            Pattern(old.row[index], old.col[index], old.shape), index
        )

    def replace_pattern(self, pattern: Pattern, index: Tensor | slice) -> 'Pairs':
        return replace(
            self,
            pattern=pattern,
            relation_group=self.relation_group[index],
            observed=self.observed[index],
        )

    def add_pairs(self, keys: Tensor, entry_index: Tensor) -> 'Pairs':
        """More pairs of its one relation group, among whose ``keys`` these are at
        ``entry_index``.
        """
        row = keys.div(self.size, rounding_mode='trunc')
        return replace(
            self,
            pattern=Pattern(row, keys.sub(row, alpha=self.size), self.pattern.shape),
            relation_group=self.relation_group.new_zeros(len(keys)),
            observed=self.observed.new_zeros(len(keys)).index_copy_(
                0, entry_index, self.observed
            ),
        )

    @property
    def size(self) -> int:
        return self.pattern.shape[0]

    @property
    def edge_index(self) -> Tensor:
        return torch.stack([self.pattern.row, self.pattern.col])

    @property
    def keys(self) -> Tensor:
        both = self.pattern.row * self.size + self.pattern.col
        return both.mul_(len(self.relation_groups)).add_(self.relation_group)

    @cached_property
    def both_ways(self) -> tuple[Pattern, Tensor]:
        """Each pair in both directions, sorted, and the pair of each entry."""
        row, col = self.pattern.row, self.pattern.col
        pattern, order = Pattern.sort(
            torch.cat([col, row]), torch.cat([row, col]), self.pattern.shape
        )
        return pattern, order.remainder_(max(len(row), 1))

    def to_symmetric_matrix(self, weight: Tensor) -> SparseMatrix:
        """The undirected graph of all relation groups together."""
        pattern, pair = self.both_ways
        return SparseMatrix(pattern, weight.index_select(0, pair), symmetric=True)

    @cached_property
    def by_relation_group(self) -> list[tuple['Pairs', Tensor]]:
        """The pairs of each relation group, and their positions."""
        if len(self.relation_groups) == 1:
            return [
                (replace(self), torch.arange(len(self), device=self.observed.device))
            ]
        entry_indices = self.relation_group.argsort(stable=True).split(
            self.relation_group.bincount(minlength=len(self.relation_groups)).tolist()
        )
        return [(self[entry_index], entry_index) for entry_index in entry_indices]

    def to_graphs(self, weight: Tensor) -> list[Graph]:
        """The graph of each relation, with a positive ``weight`` for each pair."""
        graphs = {}
        for number, relation_group in enumerate(self.relation_groups):
            pairs, group_weight = self, weight
            if len(self.relation_groups) > 1:
                pairs, entry_index = self.by_relation_group[number]
                group_weight = weight.index_select(0, entry_index)
            if not relation_group.ordered:
                graphs[relation_group.relation] = Graph.from_matrix(
                    pairs.to_symmetric_matrix(group_weight), True
                )
                continue
            matrix = SparseMatrix(pairs.pattern, group_weight)
            graphs[relation_group.relation] = Graph.from_matrix(matrix.t(), True)
            if relation_group.mirror is not None:
                graphs[relation_group.mirror] = Graph.from_matrix(matrix, True)
        return [graphs[number] for number in range(len(graphs))]
