"""Pseudo-random numbers that depend on a graph, and not on its numbering."""

import torch
from torch import Tensor

from .sparse import Pattern


def hash_integers(value: Tensor) -> Tensor:
    """SplitMix64's mixing function, on integers that wrap around."""
    value = value - 0x61C8864680B583EB
    value = (value ^ (value >> 30 & 2**34 - 1)) * -0x40A7B892E31B1A47
    value = (value ^ (value >> 27 & 2**37 - 1)) * -0x6B2FB644ECCEEE15
    return value ^ (value >> 31 & 2**33 - 1)


def refine_colors(color: Tensor, neighbors: Pattern, rounds: int = 3) -> Tensor:
    """Weisfeiler-Leman: hashes each node's colour with those of its neighbours."""
    for _ in range(rounds):
        aggregated = hash_integers(color).index_select(0, neighbors.col)
        color = hash_integers(color.index_add(0, neighbors.row, aggregated))
    return color


def build_sign_vectors(color: Tensor, dtype: torch.dtype) -> Tensor:
    """A unit vector ``[64]`` for each colour."""
    shifts = torch.arange(8, dtype=torch.uint8, device=color.device)
    bits = hash_integers(color).contiguous().view(torch.uint8)[:, None] >> shifts & 1
    return bits.view(-1, 64).to(dtype).sub_(0.5).div_(4)


def rank_in_graphs(color: Tensor, batch: Tensor) -> Tensor:
    """Numbers the nodes of each graph from 0, by colour. Equal colours go by a hash
    of the position in the graph, because node ids often follow the labels.
    """
    graph, nodes = batch.sort(stable=True)
    position = torch.arange(len(batch), device=batch.device)
    position -= torch.searchsorted(graph, graph)
    order = nodes[hash_integers(position).argsort()]
    for key in (color, batch):
        order = order[key[order].argsort(stable=True)]
    return torch.empty_like(position).index_copy_(0, order, position)
