"""Approximate nearest neighbours, from the nearest few clusters."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .exact_search import BLOCK_SIZE, GROUP_SIZE, iterate_similarities, select_top_k
from .groups import select_top_k_in_groups

CLUSTER_SIZE, PROBE_COUNT = 384, 10


def _build_sort_direction(z: Tensor) -> Tensor:
    """A fixed vector that is orthogonal to nothing in particular."""
    return torch.arange(1, z.size(1) + 1, device=z.device).to(z.dtype).square().sin()


def _search_keys(
    z: Tensor, queries: Tensor, keys: Tensor, k: int
) -> tuple[Tensor, Tensor]:
    """The similarities and ids of the ``k`` nearest keys, the query among them."""
    found = []
    for _, padded, similarity in iterate_similarities(z, queries, keys):
        values, columns = select_top_k(similarity, k)
        found.append((values, padded[columns]))
    values, ids = map(torch.cat, zip(*found, strict=True))
    return values, ids


def _exclude_queries(queries: Tensor, values: Tensor, ids: Tensor, k: int) -> Tensor:
    values = values.masked_fill(ids == queries[:, None], -3)
    return ids.gather(1, values.topk(min(k, ids.size(1)), sorted=False).indices)


def fit_centroids(z: Tensor, keys: Tensor, count: int) -> Tensor:
    """Spherical k-means, on a sample that does not depend on the rows' order."""
    order = (z @ _build_sort_direction(z))[keys].argsort(stable=True)
    sample = z[keys[order[:: max(len(keys) // (40 * count), 1)]]]
    centroids = sample[:: len(sample) // count][:count]
    for _ in range(6):
        nearest = find_nearest_centroids(sample, centroids, 1)[:, 0]
        centroids = F.normalize((1e-3 * centroids).index_add_(0, nearest, sample))
    return centroids


def find_nearest_centroids(z: Tensor, centroids: Tensor, k: int) -> Tensor:
    """The ``k`` nearest centroids of each row, in order."""
    # Filling one tensor keeps the heap from fragmenting.
    out = z.new_empty(len(z), k, dtype=torch.long)
    rows = BLOCK_SIZE // len(centroids) + 1
    for part, out_rows in zip(z.split(rows), out.split(rows), strict=True):
        values, ids = select_top_k(part @ centroids.t(), k)
        torch.gather(ids, 1, values.argsort(1, descending=True), out=out_rows)
    return out


def search_approximate(z: Tensor, queries: Tensor, keys: Tensor, k: int) -> Tensor:
    """Like :func:`search_exact`, but searches the nearest few clusters alone."""
    count = -(-len(keys) // (CLUSTER_SIZE * GROUP_SIZE)) * GROUP_SIZE
    centroids = fit_centroids(z, keys, count)
    probes = find_nearest_centroids(z, centroids, PROBE_COUNT)
    members = group_by_cluster(probes[keys, :1], count)
    probes = probes[queries]

    values = z.new_full((len(queries), k + 1), -2)
    ids = queries.new_full((len(queries), k + 1), -1)
    for cluster, rows in zip(
        members, group_by_cluster(probes[:, :1], count), strict=True
    ):
        if len(cluster) and len(rows):
            best, found = _search_keys(z, queries[rows], keys[cluster], k + 1)
            values[rows, : best.size(1)], ids[rows, : best.size(1)] = best, found

    # In the other clusters, few keys beat those found. Comparing is cheaper than
    # selecting, so those are collected, and merged now and then.
    threshold, better, waiting = values.amin(1), [], 0
    for cluster, probing in zip(
        members, group_by_cluster(probes[:, 1:], count), strict=True
    ):
        cluster_keys = keys[cluster]
        columns = z.index_select(0, cluster_keys).t()
        for rows in (
            probing.split(BLOCK_SIZE // max(len(cluster_keys), 1) + 1)
            if len(cluster_keys)
            else ()
        ):
            similarity = z.index_select(0, queries[rows]) @ columns
            near = (similarity.amax(1) > threshold[rows]).nonzero()[:, 0]
            rows, similarity = rows[near], similarity.index_select(0, near)
            i, j = (similarity > threshold[rows, None]).nonzero(as_tuple=True)
            better.append((rows[i], similarity[i, j], cluster_keys[j]))
            if (waiting := waiting + len(i)) > 2 * BLOCK_SIZE:
                _merge_top_k(values, ids, better)
                threshold, better, waiting = values.amin(1), [], 0
    _merge_top_k(values, ids, better)
    return _exclude_queries(queries, values, ids, k)


def group_by_cluster(clusters: Tensor, count: int) -> tuple[Tensor, ...]:
    """For each cluster, the rows of ``clusters`` that name it."""
    rows = clusters.flatten().argsort().div_(clusters.size(1), rounding_mode='floor')
    return rows.split(clusters.flatten().bincount(minlength=count).tolist())


def _merge_top_k(
    values: Tensor, ids: Tensor, others: list[tuple[Tensor, Tensor, Tensor]]
) -> None:
    """Keeps the best of each row's own entries and of its ``others``."""
    if not others:
        return
    rows, new_values, new_ids = map(torch.cat, zip(*others, strict=True))
    touched, k = rows.unique(), values.size(1)
    new_values = torch.cat([values[touched].flatten(), new_values])
    best = select_top_k_in_groups(
        torch.cat([touched.repeat_interleave(k), rows]), new_values, k
    )
    values[touched] = new_values[best].view(-1, k)
    ids[touched] = torch.cat([ids[touched].flatten(), new_ids])[best].view(-1, k)
