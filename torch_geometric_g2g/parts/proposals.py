"""Proposes pairs beside the observed ones."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Batch

from ..data.input_graph import InputGraph
from ..data.pairs import encode_pairs
from ..utils.validation import check_counts
from .node_embeddings import NodeEmbeddings


class Proposal(ABC):
    r"""A built-in source of candidates, for :obj:`G2GTransform(candidates=...)`."""

    @abstractmethod
    def propose_keys(self, embeddings: NodeEmbeddings) -> list[Tensor]: ...

    @abstractmethod
    def estimate_pair_count(self, sizes: Tensor) -> Tensor:
        """About how many pairs it proposes in graphs of these sizes."""


@dataclass(frozen=True)
class NearestNeighbors(Proposal):
    r"""Each node's :obj:`k` nearest by its features, and its :obj:`k` nearest by
    features that are smoothed over the given graph. Beside them, a fit may add
    :doc:`peers <method>`.
    """

    k: int = 10

    def __post_init__(self) -> None:
        check_counts(0, k=self.k)

    def propose_keys(self, embeddings: NodeEmbeddings) -> list[Tensor]:
        return [
            embeddings.find_nearest_pairs(view, self.k)
            for view in ('projected', 'smoothed')
        ]

    def estimate_pair_count(self, sizes: Tensor) -> Tensor:
        return (sizes * sizes / 2).minimum(2 * self.k * sizes)


@dataclass(frozen=True)
class AllPairs(Proposal):
    r"""The complete graph, in quadratic time and memory."""

    def propose_keys(self, embeddings: NodeEmbeddings) -> list[Tensor]:
        graph, keys = embeddings.graph, []
        for number, relation_group in enumerate(graph.relation_groups):
            for sources, targets in split_endpoints_by_graph(graph, number):
                both = torch.cartesian_prod(sources, targets).view(-1, 2).t()
                requested = (
                    both[0] != both[1] if relation_group.ordered else both[0] < both[1]
                )
                keys.append(encode_pairs(graph, both[:, requested], number))
        return keys

    def estimate_pair_count(self, sizes: Tensor) -> Tensor:
        return sizes * (sizes - 1) / 2


@dataclass(frozen=True)
class RandomPairs(Proposal):
    r""":obj:`num_samples` random pairs in each graph. A fit draws them anew at
    each outer step, and carries the retained ones on.
    """

    num_samples: int = 1000

    def __post_init__(self) -> None:
        check_counts(0, num_samples=self.num_samples)

    def propose_keys(self, embeddings: NodeEmbeddings) -> list[Tensor]:
        return []  # They depend on a seed: see `Sampler`.

    def estimate_pair_count(self, sizes: Tensor) -> Tensor:
        return (sizes * sizes / 2).clamp_max(self.num_samples)


def split_endpoints_by_graph(
    graph: InputGraph, relation_group: int
) -> list[tuple[Tensor, Tensor]]:
    """The sources and the targets of a relation group in each graph."""

    def split(ids: Tensor) -> tuple[Tensor, ...]:
        batch = graph.batch[ids]
        counts = batch.bincount(minlength=graph.num_graphs)
        return ids[batch.argsort(stable=True)].split(counts.tolist())

    return list(zip(*map(split, graph.get_endpoint_nodes(relation_group)), strict=True))


def encode_reverse_pairs(embeddings: NodeEmbeddings) -> list[Tensor]:
    """Where direction counts, the reverse of each observed edge."""
    graph = embeddings.graph
    return [
        encode_pairs(
            graph, graph.edges[relation_group.relation].edge_index.flip(0), number
        )
        for number, relation_group in enumerate(graph.relation_groups)
        if relation_group.ordered
        and len(set(graph.relations[relation_group.relation].ends)) == 1
    ]


def encode_user_candidates(
    propose: Callable, data: Any, graph: InputGraph
) -> list[Tensor]:
    """Calls a user's function on each graph of ``data``, and checks its pairs."""
    several = isinstance(data, Batch) and graph.num_graphs > 1
    keys = []
    for number, part in enumerate(data.to_data_list() if several else [data]):
        found = propose(part)
        if not isinstance(found, dict):
            if len(graph.node_types) > 1:
                raise TypeError(
                    "'candidates' returned no dictionary for a HeteroData. "
                    'Return an edge_index for each edge type that gets candidates'
                )
            found = {relation.key: found for relation in graph.relations}
        for relation_group, group in enumerate(graph.relation_groups):
            for entry_index, flip in ((group.relation, False), (group.mirror, True)):
                relation = None if entry_index is None else graph.relations[entry_index]
                if relation is not None and relation.key in found:
                    ends = [graph.node_types[end] for end in relation.ends]
                    nodes = [
                        torch.arange(t.start, t.stop, device=graph.device) for t in ends
                    ]
                    if several:
                        nodes = [ids[graph.batch[ids] == number] for ids in nodes]
                    edges = _read_user_candidates(found[relation.key], nodes, graph)
                    keys.append(
                        encode_pairs(
                            graph, edges.flip(0) if flip else edges, relation_group
                        )
                    )
    return keys


def _read_user_candidates(found: Any, nodes: list[Tensor], graph: InputGraph) -> Tensor:
    edges = torch.as_tensor(found, device=graph.device)
    if edges.dim() != 2 or len(edges) != 2 or edges.is_floating_point():
        raise ValueError(
            f"'candidates' returned a {edges.dtype} tensor of shape "
            f'{list(edges.shape)}. Return integers of shape [2, P]'
        )
    for end, ids in zip(edges, nodes, strict=True):
        if ((end < 0) | (end >= len(ids))).any():
            raise ValueError(
                f"'candidates' returned a node that is out of range for {len(ids)} "
                'nodes'
            )
    i, j = (ids[end] for end, ids in zip(edges.long(), nodes, strict=True))
    return torch.stack([i, j])[:, (i != j) & (graph.batch[i] == graph.batch[j])]
