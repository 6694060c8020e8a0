"""Nearest neighbours of unit vectors within each graph of a batch, or in an index."""

from collections.abc import Iterable
from functools import cache

import torch
from torch import Tensor
from torch_geometric.utils import to_dense_batch

from .approximate_search import (
    CLUSTER_SIZE,
    PROBE_COUNT,
    find_nearest_centroids,
    fit_centroids,
    group_by_cluster,
    search_approximate,
)
from .exact_search import BLOCK_SIZE, break_ties, search_exact
from .groups import count_in_groups
from .hashing import hash_integers
from .sparse import SparseMatrix

_MAX_PADDED = 256  # Graphs up to this size are searched together.


def find_nearest_neighbors(
    z: Tensor,
    sources: Tensor,
    targets: Tensor,
    batch: Tensor,
    graph_count: int,
    k: int,
    max_exact: int,
    color: Tensor,
    rank: Tensor | None = None,
    wide: SparseMatrix | None = None,
) -> Tensor:
    """Returns edges ``[2, E]`` from each source to the ``k`` targets of its own
    graph that are nearest, itself apart. ``color`` orders identical rows, and of
    equally near targets those with the lowest ``rank`` are taken.

    ``wide`` are the unit vectors of which ``z`` is a projection. They are compared
    too, except in small graphs and in an approximate search.
    """
    found = [sources.new_empty(2, 0)]
    if k == 0 or len(sources) == 0 or len(targets) == 0:
        return found[0]
    rings, redundant = _connect_identical_rows(z, targets, batch, k, color)
    if len(redundant):
        is_source = torch.zeros_like(batch, dtype=torch.bool).index_fill_(0, sources, 1)
        found.append(rings[:, is_source[rings[0]]])
        sources = is_source.index_fill_(0, rings[0], 0).nonzero()[:, 0]
        targets = targets[~torch.isin(targets, redundant)]

    parts: Iterable[tuple[Tensor, Tensor]] = [(sources, targets)]
    if graph_count > 1:
        sizes = count_in_groups(batch, graph_count)
        ends = [ids[batch[ids].argsort(stable=True)] for ids in (sources, targets)]
        small = [ids[(sizes <= _MAX_PADDED)[batch[ids]]] for ids in ends]
        if all(map(len, small)):
            tables = (
                to_dense_batch(ids, batch[ids], -1, batch_size=graph_count)[0]
                for ids in small
            )
            found += _search_padded(z, next(tables), next(tables), k, rank)
        large = (ids[(sizes > _MAX_PADDED)[batch[ids]]] for ids in ends)
        parts = zip(
            *(
                ids.split(count_in_groups(batch[ids], graph_count).tolist())
                for ids in large
            ),
            strict=True,
        )
    elif rank is not None and len(batch) <= _MAX_PADDED:
        found, parts = (
            found + _search_padded(z, sources[None], targets[None], k, rank),
            [],
        )
    for queries, keys in parts:
        if len(queries) and len(keys) > max_exact:
            if rank is not None:
                queries, keys = (ids[rank[ids].argsort()] for ids in (queries, keys))
            found.append(_as_edges(queries, search_approximate(z, queries, keys, k)))
        elif len(queries) and len(keys):
            full_width = wide if len(keys) > _MAX_PADDED else None
            found.append(
                _as_edges(queries, search_exact(z, queries, keys, k, full_width, rank))
            )
    return torch.cat(found, 1)


def _as_edges(queries: Tensor, found: Tensor) -> Tensor:
    sources = queries[:, None].expand_as(found)
    is_edge = (sources.minimum(found) >= 0) & (found != sources)
    index = is_edge.flatten().nonzero()[:, 0]
    return torch.stack(
        [end.flatten().index_select(0, index) for end in (sources, found)]
    )


@cache
def _get_odd_multipliers(count: int) -> Tensor:
    with torch.inference_mode(False):
        return hash_integers(torch.arange(count, device='cpu')) | 1


def _connect_identical_rows(
    z: Tensor, nodes: Tensor, batch: Tensor, k: int, color: Tensor
) -> tuple[Tensor, Tensor]:
    """More than ``k + 1`` identical rows have no ``k`` nearest, and would all pick
    the same few. So they form a ring. Returns its edges, and the rows that the
    search can do without.
    """
    key, odd = batch[nodes], _get_odd_multipliers(z.size(1)).to(z.device)
    for part, ids in zip(key.split(2**16), nodes.split(2**16), strict=True):
        rounded = z.index_select(0, ids).mul_(2**14).round_().long()
        part += rounded.mul_(odd).sum(1)
    _, group, count = key.unique(return_inverse=True, return_counts=True)
    is_duplicate = (count > k + 1)[group].nonzero()[:, 0]
    nodes, group = nodes[is_duplicate], group[is_duplicate]
    if len(nodes) == 0:
        return nodes.new_empty(2, 0), nodes
    # Not by node id, which often follows the labels.
    first = nodes.new_full((len(count),), len(z)).scatter_reduce(
        0, group, nodes, 'amin'
    )
    order = hash_integers(nodes - first[group]).argsort()
    for by in (color[nodes], group):
        order = order[by[order].argsort(stable=True)]
    nodes, group = nodes[order], group[order]
    start = torch.searchsorted(group, group)
    rank = torch.arange(len(nodes), device=z.device) - start
    steps = torch.arange(1, (k + 1) // 2 + 1, device=z.device)
    successors = (rank[:, None] + steps) % count[group, None]
    return _as_edges(nodes, nodes[start[:, None] + successors]), nodes[rank > k]


def _search_padded(
    z: Tensor,
    sources: Tensor,
    targets: Tensor,
    k: int,
    rank: Tensor | None,
) -> list[Tensor]:
    """``sources`` and ``targets`` have a row for each graph, padded with -1."""
    if sources.numel() == 0 or targets.numel() == 0:
        return []
    if rank is not None:
        z = z.double()  # Rounding must not depend on the shape of the batch.
    step, found = max(BLOCK_SIZE // (sources.size(1) * targets.size(1)), 1), []
    for queries, keys in zip(sources.split(step), targets.split(step), strict=True):
        similarity = z[queries] @ z[keys].mT
        is_excluded = (keys < 0)[:, None] | (queries[:, :, None] == keys[:, None])
        values, best = similarity.masked_fill_(is_excluded, -2).topk(
            min(k, keys.size(1))
        )
        if rank is not None:
            best = break_ties(similarity, values[..., -1:], rank[keys][:, None], k)
        nearest = keys.gather(1, best.flatten(1)).view(-1, best.size(2))
        found.append(_as_edges(queries.flatten(), nearest))
    return found


class NeighborIndex:
    """Searches fixed unit vectors, in time that hardly grows with their number."""

    def __init__(self, z: Tensor) -> None:
        nodes = torch.arange(len(z), device=z.device)
        count = len(z) // CLUSTER_SIZE if len(z) > CLUSTER_SIZE * PROBE_COUNT else 1
        self.centroids = fit_centroids(z, nodes, count)
        clusters = find_nearest_centroids(z, self.centroids, 1)
        self.members = [part.clone() for part in group_by_cluster(clusters, count)]
        self.vectors = [z[part] for part in self.members]

    def search(self, queries: Tensor, k: int) -> Tensor:
        """Returns edges ``[2, E]`` from the queries' rows to their nearest vectors."""
        probes = find_nearest_centroids(
            queries, self.centroids, min(PROBE_COUNT, len(self.members))
        )
        values = queries.new_full((*probes.shape, k), -2)
        ids = torch.full_like(values, -1, dtype=torch.long)
        for cluster in probes.unique().tolist():
            rows, slots = (probes == cluster).nonzero(as_tuple=True)
            similarity = queries[rows] @ self.vectors[cluster].t()
            best, columns = similarity.topk(count := min(k, similarity.size(1)))
            values[rows, slots, :count] = best
            ids[rows, slots, :count] = self.members[cluster][columns]
        found = ids.flatten(1).gather(1, values.flatten(1).topk(k).indices)
        rows, columns = (found >= 0).nonzero(as_tuple=True)
        return torch.stack([rows, found[rows, columns]])
