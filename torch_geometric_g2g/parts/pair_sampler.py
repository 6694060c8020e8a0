"""Draws random pairs, and stores those that a fit retained."""

import torch
from torch import Tensor

from ..data.input_graph import InputGraph
from ..data.pairs import Pairs, encode_pairs
from ..ops.sparse import SparseMatrix
from ..utils.digest import compute_digest
from ..utils.module_state import ResizableModule
from .proposals import split_endpoints_by_graph


class Sampler(ResizableModule):
    """A column of ``carried`` is the fingerprint of a graph, two nodes in that
    graph's own numbering, and their relation group.
    """

    seed: Tensor
    carried: Tensor
    fitted_graphs: Tensor

    def __init__(self, num_samples: int) -> None:
        super().__init__()
        self.num_samples = num_samples
        self.register_buffer('seed', torch.tensor(0))
        self.register_buffer('carried', torch.empty(4, 0, dtype=torch.long))
        self.register_buffer('fitted_graphs', torch.empty(0, dtype=torch.long))

    def reset(self, seed: int) -> None:
        self.seed.fill_(seed)
        self.carried, self.fitted_graphs = self.carried[:, :0], self.fitted_graphs[:0]

    def draw(self, graph: InputGraph, seed: int) -> Tensor:
        """The keys of ``num_samples`` random pairs in each graph and relation group."""
        keys = [graph.batch[:0]]
        for relation_group in range(len(graph.relation_groups)):
            for sources, targets in split_endpoints_by_graph(graph, relation_group):
                same = sources.equal(targets)
                if len(sources) == 0 or len(targets) <= same:
                    continue
                generator = torch.Generator().manual_seed(seed)
                count = min(self.num_samples, 4 * len(sources) * len(targets))
                i, step = (
                    torch.randint(
                        bound, (count,), generator=generator, device='cpu'
                    ).to(graph.device)
                    for bound in (len(sources), len(targets) - same)
                )
                ends = torch.stack([sources[i], targets[(i + 1 + step) % len(targets)]])
                keys.append(
                    encode_pairs(graph, ends[:, ends[0] != ends[1]], relation_group)
                )
        return torch.cat(keys)

    def get_sampled_pairs(self, graph: InputGraph) -> Tensor:
        """The pairs that a fit retained for a graph, or else a seeded draw."""
        if not self.num_samples:
            return graph.batch[:0]
        keys = self.draw(graph, int(self.seed))
        names = keys.new_tensor(_compute_graph_digests(graph))
        is_fitted = torch.isin(names, self.fitted_graphs)
        parts = [
            keys[~is_fitted[graph.batch[Pairs.from_keys(graph, keys).pattern.row]]]
        ]
        for number in is_fitted.nonzero()[:, 0].tolist():
            graph_pairs = self.carried[:, self.carried[0] == names[number]]
            for relation_group in range(len(graph.relation_groups)):
                ends = graph.graphs[number][
                    graph_pairs[1:3, graph_pairs[3] == relation_group]
                ]
                parts.append(encode_pairs(graph, ends, relation_group))
        return torch.cat(parts)

    def store_pairs(self, graph: InputGraph, keys: Tensor) -> None:
        self.fitted_graphs = keys.new_tensor(_compute_graph_digests(graph))
        pairs = Pairs.from_keys(graph, keys)
        names = self.fitted_graphs[graph.batch[pairs.pattern.row]]
        ends = _get_local_ids(graph)[pairs.edge_index]
        self.carried = torch.stack([names, *ends, pairs.relation_group.long()])


def _get_local_ids(graph: InputGraph) -> Tensor:
    out = torch.empty_like(graph.batch)
    for ids in graph.graphs:
        out[ids] = torch.arange(len(ids), device=ids.device)
    return out


def _compute_graph_digests(graph: InputGraph) -> list[int]:
    """One hash for each graph, the same alone and in a batch."""
    edge_index = torch.cat([edges.edge_index for edges in graph.edges], 1)
    number, order = graph.batch[edge_index[0]].sort(stable=True)
    counts = number.bincount(minlength=graph.num_graphs).tolist()
    edges = _get_local_ids(graph)[edge_index[:, order]].split(counts, 1)
    return [
        compute_digest(compute_feature_digest(graph, ids), part)
        for ids, part in zip(graph.graphs, edges, strict=True)
    ]


def compute_feature_digest(graph: InputGraph, ids: Tensor) -> int:
    """A hash of some nodes' features, whatever their layout and precision."""
    blocks = []
    for kind in map(graph.node_types.__getitem__, graph.type_order):
        if kind.x is not None:
            x = kind.x[ids[(ids >= kind.start) & (ids < kind.stop)] - kind.start]
            x = SparseMatrix.from_tensor(x) if isinstance(x, Tensor) else x
            blocks.append(SparseMatrix(x.pattern, x.value.float()))
    return compute_digest(*blocks)
