"""A weighted edge list, with whatever layers derive from it computed once."""

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.utils import add_self_loops, remove_self_loops, to_undirected

from .segments import Segments
from .sparse import Pattern, SparseMatrix

T = TypeVar('T')


class Graph:
    """Edges from ``edge_index[0]`` to ``edge_index[1]``.

    ``shape`` is (targets, sources). Derived values keep the autograd history
    of their first use, so a graph whose weights require gradients serves one
    backward pass.
    """

    #: Whether every edge has a reverse of the same weight, if that is known.
    is_symmetric = False
    #: Whether it is known to be square, with no self-loop and no weight of 0.
    is_simple = False

    def __init__(
        self, edge_index: Tensor, weight: Tensor, shape: int | tuple[int, int]
    ) -> None:
        self.edge_index = edge_index
        self.weight = weight
        self.shape = (shape, shape) if isinstance(shape, int) else shape
        self._derived: dict[Hashable, Any] = {}

    @classmethod
    def from_matrix(cls, matrix: SparseMatrix, is_simple: bool = False) -> 'Graph':
        """The graph with the weights ``matrix[target, source]``."""
        pattern = matrix.pattern
        out = cls(torch.stack([pattern.col, pattern.row]), matrix.value, pattern.shape)
        pattern.col, pattern.row = out.edge_index  # One copy serves both.
        out.by_target, out.adjacency, out.is_simple = (pattern, None), matrix, is_simple
        if matrix.symmetric:
            out.symmetric_adjacency, out.is_symmetric = matrix, True
        return out

    @classmethod
    def union(cls, graphs: list['Graph']) -> 'Graph':
        """All edges of some graphs on the same nodes."""
        if len(graphs) == 1:
            return graphs[0]
        edge_index = torch.cat([graph.edge_index for graph in graphs], 1)
        return cls(edge_index, torch.cat([g.weight for g in graphs]), graphs[0].shape)

    def derive(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._derived:
            self._derived[key] = make()
        return self._derived[key]

    def derive_from(self, name: str, other: Tensor, make: Callable[[], T]) -> T:
        """Caches the value for the latest ``other`` alone."""
        if other.requires_grad or other.is_inference():
            return make()
        stored = self._derived.get(name)
        if stored is None or stored[0] is not other or stored[1] != other._version:
            stored = self._derived[name] = other, other._version, make()
        return stored[2]

    def resize(self, targets: int | None, sources: int | None = None) -> 'Graph':
        """A layer may have more nodes than its edges show."""
        shape = (targets or self.shape[0], sources or self.shape[1])
        if shape == self.shape:
            return self
        return self.derive(shape, lambda: Graph(self.edge_index, self.weight, shape))

    def detach(self) -> 'Graph':
        out = Graph(self.edge_index, self.weight.detach(), self.shape)
        out.by_target, out.is_simple = self.by_target, self.is_simple
        out.is_symmetric = self.is_symmetric
        return out

    @cached_property
    def by_target(self) -> tuple[Pattern, Tensor | None]:
        """The edges sorted, and their order, unless that is their own."""
        return Pattern.sort(self.edge_index[1], self.edge_index[0], self.shape)

    def sort_by_target(self, value: Tensor) -> Tensor:
        """Puts a value for each edge in the order of :attr:`by_target`."""
        order = self.by_target[1]
        return value if order is None else value.index_select(0, order)

    def to_matrix(self, value: Tensor) -> SparseMatrix:
        """Places one value per edge at ``[target, source]``."""
        return SparseMatrix(self.by_target[0], self.sort_by_target(value))

    @cached_property
    def adjacency(self) -> SparseMatrix:
        return self.to_matrix(self.weight)

    @cached_property
    def symmetric_adjacency(self) -> SparseMatrix:
        """The mean of the adjacency matrix and its transpose."""
        (source, target), matrix = self.edge_index, self.adjacency
        if (
            not self.weight.requires_grad
            and matrix.pattern.row.equal(source)
            and matrix.pattern.col.equal(target)
            and matrix.value.equal(self.weight)
        ):
            return matrix
        both = torch.cat([self.edge_index, self.edge_index.flip(0)], 1)
        return Graph(both, self.weight.repeat(2) / 2, self.shape).adjacency

    @cached_property
    def targets(self) -> Segments:
        (pattern, order), index = self.by_target, self.edge_index[1]
        if order is None:
            order = torch.arange(len(index), device=index.device)
        return Segments(index, order, pattern.ptr)

    @cached_property
    def sources(self) -> Segments:
        pattern, order = self.by_target[0].transposed
        order = self.targets.order.index_select(0, order)
        return Segments(self.edge_index[0], order, pattern.ptr)

    def sum_at_targets(self, value: Tensor) -> Tensor:
        out = value.new_zeros(self.shape[0], *value.shape[1:])
        return out.index_add(0, self.edge_index[1], value)

    def gather_targets(self, value: Tensor) -> Tensor:
        return value.index_select(0, self.edge_index[1])

    @cached_property
    def degree(self) -> Tensor:
        return self.sum_at_targets(self.weight)

    @cached_property
    def absence(self) -> Tensor:
        """The product of ``1 - w`` over each node's incoming edges: the
        chance that it has none, if weights are probabilities.
        """
        tiny = torch.finfo(self.weight.dtype).eps ** 2
        logs = (1 - self.weight).clamp_min(tiny).log()
        return self.sum_at_targets(logs).exp()

    @cached_property
    def mean_weight(self) -> Tensor:
        return self.weight / self.gather_targets(self.degree + self.absence)

    @cached_property
    def reversed(self) -> 'Graph':
        return Graph(self.edge_index.flip(0), self.weight, self.shape[::-1])

    @cached_property
    def present(self) -> Tensor:
        return self.weight.nonzero()[:, 0]

    @property
    def without_zeros(self) -> 'Graph':
        if self.is_simple or len(present := self.present) == len(self.weight):
            return self
        return self.derive(
            'without zeros',
            lambda: Graph(
                self.edge_index[:, present], self.weight[present], self.shape
            ),
        )

    @cached_property
    def with_unit_loops(self) -> 'Graph':
        if self.is_simple:
            out = self.with_appended_loops
            out.by_target = self.by_target[0].add_diagonal()
            return out
        edges = remove_self_loops(self.edge_index, self.weight)
        edge_index, weight = add_self_loops(*edges, 1.0, min(self.shape))
        return Graph(edge_index, weight, self.shape)

    @cached_property
    def with_appended_loops(self) -> 'Graph':
        edges = add_self_loops(self.edge_index, self.weight, 1.0, self.shape[0])
        return Graph(edges[0], edges[1], self.shape)

    def normalize_symmetric(self, loop_weight: float) -> 'Graph':
        """GCN's normalisation of a simple graph, which leaves it sorted."""
        scale = (self.degree + loop_weight).rsqrt()
        pattern, order = self.by_target[0].add_diagonal()
        weight = F.pad(self.weight, (0, len(scale)), value=loop_weight)
        looped = SparseMatrix(pattern, weight.index_select(0, order), self.is_symmetric)
        del weight, order
        return self.from_matrix(looped.scale(scale, scale))

    @cached_property
    def undirected(self) -> 'Graph':
        """Each pair in both directions, with its largest weight."""
        edges = to_undirected(self.edge_index, self.weight, max(self.shape), 'max')
        return Graph(edges[0], edges[1], self.shape)

    def crop(self, targets: Tensor) -> tuple['Graph', Tensor]:
        """Returns the edges into ``targets``, renumbered, and the nodes that
        they come from. Those start with ``targets``, which are distinct.
        """
        pattern = self.adjacency.pattern
        target, entry = pattern.get_row_entries(targets)
        source = pattern.col.index_select(0, entry)
        is_new = targets.new_zeros(self.shape[1], dtype=torch.bool)
        is_new[source] = True
        is_new[targets] = False
        nodes = torch.cat([targets, is_new.nonzero()[:, 0]])
        position = targets.new_empty(self.shape[1])
        position[nodes] = torch.arange(len(nodes), device=nodes.device)
        block = Pattern(
            target, position.index_select(0, source), (len(targets), len(nodes))
        )
        weight = self.adjacency.value.index_select(0, entry)
        return self.from_matrix(SparseMatrix(block, weight)), nodes

    def transfer_weights(self, edge_index: Tensor) -> 'Graph':
        """Weights an edge list that a model derived from this one."""
        if edge_index is self.edge_index:
            return self
        if edge_index.equal(self.edge_index):
            return Graph(edge_index, self.weight, self.shape)
        if edge_index.equal(self.reversed.edge_index):
            return self.reversed
        if edge_index.numel() == 0:
            return Graph(edge_index, self.weight[:0], self.shape)
        nodes = int(edge_index.max()) + 1
        size = max(*self.shape, nodes)
        given_keys, own_order = self.derive(
            ('keys', size),
            lambda: (self.edge_index[0] * size + self.edge_index[1]).sort(stable=True),
        )
        keys, order = (edge_index[0] * size + edge_index[1]).sort(stable=True)

        # The k-th copy of a repeated edge takes the k-th copy's weight.
        entry_index = torch.arange(len(keys), device=keys.device)
        first = torch.searchsorted(given_keys, keys)
        last = torch.searchsorted(given_keys, keys, right=True) - 1
        found = (first + entry_index - torch.searchsorted(keys, keys)).minimum(last)
        given = first <= last

        # If every node has a loop, the model has added them.
        is_last = entry_index == torch.searchsorted(keys, keys, right=True) - 1
        loop = is_last & (keys % (size + 1) == 0)
        given &= ~(loop & (loop.sum() == nodes))

        weight = self.weight.new_ones(len(keys)).index_put(
            (order[given],), self.weight[own_order[found[given]]]
        )
        return Graph(edge_index, weight, self.shape)
