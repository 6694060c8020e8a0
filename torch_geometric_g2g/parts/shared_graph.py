"""The one graph that all samples get with ``shared=True``."""

import torch
from torch import Tensor

from ..data.input_graph import InputGraph, RelationGroup
from ..data.pairs import Pairs
from ..ops.graph import Graph
from ..ops.sparse import Pattern
from ..utils.module_state import ResizableModule
from .candidates import Candidates


def tile_graph(edges: Graph, size: int) -> Graph:
    """Copies of a graph side by side, on ``size`` nodes in all."""
    index, step = edges.edge_index, edges.shape[0]
    starts = torch.arange(0, size, step, device=index.device)
    out = Graph(
        (index[:, None] + starts[:, None]).flatten(1),
        edges.weight.repeat(len(starts)),
        size,
    )
    out.is_symmetric = edges.is_symmetric
    return out


class SharedGraph(ResizableModule):
    """The scored pairs of a fit. ``observed`` includes the nearest neighbours that
    replace a missing graph.
    """

    size: Tensor
    keys: Tensor
    observed: Tensor
    weight: Tensor
    kept: Tensor
    budget: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer('size', torch.tensor(0))
        self.register_buffer('keys', torch.empty(0, dtype=torch.long))
        self.register_buffer('observed', torch.empty(0))
        self.register_buffer('weight', torch.empty(0))
        self.register_buffer('kept', torch.empty(0, dtype=torch.bool))
        self.register_buffer('budget', torch.empty(0, dtype=torch.long))

    def store(self, pairs: Pairs, weight: Tensor, kept: Tensor, budget: Tensor) -> None:
        self.budget = budget
        self.size.fill_(pairs.size)
        self.keys, self.observed = pairs.keys, pairs.observed
        self.weight, self.kept = weight, kept

    def get_candidates(self, directed: bool, has_given_edges: bool) -> Candidates:
        """The stored pairs, with the tables that retention reads."""
        size = int(self.size)
        pattern = Pattern(self.keys // size, self.keys % size, (size, size))
        relation_group, relation_groups = (
            torch.zeros_like(self.keys),
            (RelationGroup(0, None, directed),),
        )
        pairs = Pairs(pattern, relation_group, self.observed, relation_groups)
        whole = {
            'budget': self.budget,
            'is edgeless': self.kept.new_tensor([not has_given_edges]),
        }
        return Candidates(pairs, {'batch': self.keys.new_zeros(size)}, whole=whole)

    def get_pairs(self, graph: InputGraph) -> Pairs:
        """The pairs of one sample of ``graph``."""
        size, sizes = int(self.size), graph.batch.bincount()
        if (sizes != size).any():
            raise ValueError(
                f"'data' has a sample of {int(sizes[sizes != size][0])} nodes, but the "
                f'shared graph has {size}. Give all samples the same nodes'
            )
        first = graph if graph.num_graphs == 1 else graph.subgraph(graph.graphs[0])
        return Pairs.from_keys(first, self.keys, (self.keys, self.observed))

    def build_edges(self, graph: InputGraph, learned: bool) -> list[Graph] | None:
        """For all samples of ``graph``, or ``None`` for their edges as given."""
        pairs = self.get_pairs(graph)
        if not learned and len(graph.relations[0].origin):
            return None
        kept = self.kept if learned else pairs.observed > 0
        (edges,) = pairs[kept].to_graphs(
            (self.weight if learned else pairs.observed)[kept]
        )
        return [tile_graph(edges, graph.size)]
