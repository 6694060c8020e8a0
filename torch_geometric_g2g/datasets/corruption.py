"""Corrupts a graph on purpose, to measure how much a transform recovers."""

import copy

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.utils import to_undirected


def add_random_edges(data: Data, ratio: float = 1.0, *, seed: int = 0) -> Data:
    r"""Returns an undirected, unweighted copy of :obj:`data` with uniformly
    random edges added.

    Args:
        data (Data): One graph.
        ratio (float): Edges to add, as a multiple of the edges it has. A
            graph with fewer free pairs becomes complete. (default: :obj:`1.0`)
        seed (int): Fixes the choice. (default: :obj:`0`)
    """
    size = data.num_nodes
    pairs = get_undirected_pairs(data)
    taken = pairs[0] * size + pairs[1]
    total = min(round((1 + ratio) * len(taken)), size * (size - 1) // 2)
    generator = torch.Generator().manual_seed(seed)
    while missing := total - len(taken):
        i, j = torch.randint(size, (2, missing), generator=generator, device='cpu').to(
            taken.device
        )
        drawn = (i.minimum(j) * size + i.maximum(j))[i != j]
        taken = torch.cat([taken, drawn]).unique()
    return replace_pairs(data, torch.stack([taken // size, taken % size]))


def remove_random_edges(data: Data, share: float, *, seed: int = 0) -> Data:
    r"""Returns an undirected, unweighted copy of :obj:`data` without a random
    share of its edges.

    Args:
        data (Data): One graph.
        share (float): The share to remove, from 0 to 1.
        seed (int): Fixes the choice. (default: :obj:`0`)
    """
    pairs = get_undirected_pairs(data)
    order = torch.randperm(
        pairs.size(1), device='cpu', generator=torch.Generator().manual_seed(seed)
    )
    return replace_pairs(data, pairs[:, order[round(share * len(order)) :]])


def get_undirected_pairs(data: Data) -> Tensor:
    edge_index = to_undirected(data.edge_index, num_nodes=data.num_nodes)
    return edge_index[:, edge_index[0] < edge_index[1]]


def replace_pairs(data: Data, pairs: Tensor) -> Data:
    out = copy.copy(data)
    for key in data.edge_attrs():
        del out[key]
    out.edge_index = to_undirected(pairs, num_nodes=data.num_nodes)
    return out
