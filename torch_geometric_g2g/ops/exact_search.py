"""Exact nearest neighbours, a block of similarities at a time."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from .sparse import SparseMatrix

BLOCK_SIZE = 2**21  # Similarities held at a time.
GROUP_SIZE = 16
_TIE_TOLERANCE = 1e-5
_PROJECTION_WEIGHT = 0.1  # How much a projection counts beside the features themselves.


def break_ties(similarity: Tensor, limit: Tensor, rank: Tensor, k: int) -> Tensor:
    """The columns of the ``k`` largest similarities, of which ``limit`` is the least.
    Values within rounding of it go by ``rank``.
    """
    score = rank.where(similarity >= limit - _TIE_TOLERANCE, 2**40)
    score = score.masked_fill_(similarity > limit + _TIE_TOLERANCE, -1)
    return score.topk(min(k, score.size(-1)), largest=False, sorted=False).indices


def select_top_k(similarity: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """``topk`` by rows. Selecting is the slow part. The k best lie in the k
    groups with the largest maxima, so only those are searched.
    """
    rows, width = similarity.shape
    if width % GROUP_SIZE or width <= 2 * k * GROUP_SIZE:
        return similarity.topk(min(k, width), sorted=False)
    groups = width // GROUP_SIZE
    best = (
        similarity.view(rows, GROUP_SIZE, groups).amax(1).topk(k, sorted=False).indices
    )
    members = torch.arange(0, width, groups, device=similarity.device)
    ids = (best[:, :, None] + members).flatten(1)
    values, top = similarity.gather(1, ids).topk(k, sorted=False)
    return values, ids.gather(1, top)


def iterate_similarities(
    z: Tensor, queries: Tensor, keys: Tensor, wide: SparseMatrix | None = None
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yields some queries, the keys padded with -1, and their similarities."""
    size = len(keys)
    keys = F.pad(keys, (0, -size % GROUP_SIZE), value=-1)
    columns, width = z[keys].t(), len(keys)
    if wide is not None:
        of_keys, width = wide[keys.clamp_min(0)], max(width, wide.shape[1])
    # Small blocks stay in the cache, and no N x N matrix is ever held.
    rows = max((BLOCK_SIZE if z.device.type == 'cpu' else 32 * BLOCK_SIZE) // width, 64)
    block = z.new_empty(min(rows, len(queries)), len(keys))
    for part in queries.split(rows):
        similarity = torch.mm(z.index_select(0, part), columns, out=block[: len(part)])
        if wide is not None:
            cosine = of_keys @ wide[part].to_dense().t()
            similarity.lerp_(cosine.t(), 1 - _PROJECTION_WEIGHT)
        similarity[:, size:] = -2
        yield part, keys, similarity


def search_exact(
    z: Tensor,
    queries: Tensor,
    keys: Tensor,
    k: int,
    wide: SparseMatrix | None = None,
    rank: Tensor | None = None,
) -> Tensor:
    """Returns the ids ``[len(queries), k]`` of the keys nearest each query. Where
    there are too few others, the id is -1 or the query's own.
    """
    found = []
    for part, padded, similarity in iterate_similarities(z, queries, keys, wide):
        values, columns = select_top_k(similarity, k + 2)
        values = values.masked_fill(padded[columns] == part[:, None], -3)
        values, order = values.sort(descending=True)
        columns = columns.gather(1, order[:, :k])
        if rank is not None and values.size(1) > k:
            rows = (values[:, k - 1] - values[:, k] <= _TIE_TOLERANCE).nonzero()[:, 0]
            tied = similarity[rows].masked_fill_(padded == part[rows, None], -3)
            columns[rows] = break_ties(tied, values[rows, k - 1 : k], rank[padded], k)
        found.append(padded[columns])
    return torch.cat(found)
