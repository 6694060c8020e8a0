"""Samples the surroundings of some nodes."""

import torch
from torch import Tensor

from .sparse import Pattern

_MAX_HOPS = 4


def shuffle_items(items: Tensor) -> Tensor:
    """Draws on the CPU, so that every device gets the same order."""
    return items[torch.randperm(len(items), device='cpu').to(items.device)]


def sample_neighborhood(
    patterns: list[Pattern], seeds: Tensor, max_nodes: int, preferred: Tensor
) -> Tensor:
    """Returns at most ``max_nodes`` ascending ids: the seeds, as many whole
    hops around them as fit, and a random part of the next hop.

    A hop leads from a row of any pattern to its columns. Nodes marked in
    ``preferred`` go first.
    """
    taken = torch.zeros_like(preferred)
    taken[seeds] = True
    frontier, capacity = seeds, max_nodes - len(seeds)
    for _ in range(_MAX_HOPS):
        reached = torch.zeros_like(taken)
        for pattern in patterns:
            reached[
                pattern.col.index_select(0, pattern.get_row_entries(frontier)[1])
            ] = True
        frontier = (reached & ~taken).nonzero()[:, 0]
        if len(frontier) >= capacity:
            frontier = shuffle_items(frontier)
            first = preferred[frontier]
            taken[
                torch.cat([frontier[first], frontier[~first]])[: max(capacity, 0)]
            ] = True
            break
        taken[frontier] = True
        capacity -= len(frontier)
    return taken.nonzero()[:, 0]
