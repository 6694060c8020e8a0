"""Pair statistics that are comparable between graphs.

No number depends on the width of the features or on the order of the nodes.
Cosines are quantiles among random pairs, and an observed edge is left out of the
smoothing that scores it.
"""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.pairs import Pairs
from ..ops.groups import (
    build_quantile_table,
    compute_group_mean,
    count_in_groups,
    look_up_quantiles,
)
from ..ops.hashing import hash_integers
from ..ops.smoothing import Smoother
from ..ops.sparse import Pattern, SparseMatrix, dot_rows
from .node_embeddings import NodeEmbeddings, isin_sorted

#: The rows of :func:`compute_pair_statistics`.
NAMES = (
    'observed',
    'weight',
    'nearest',
    'nearest when smoothed',
    'quantile',
    'cosine over crowding',
    'smoothed quantile',
    'smoothed cosine over crowding',
    'neighborhood quantile',
    'left-out quantile',
    'structural quantile',
    'structural cosine',
    'common neighbors',
    'lower degree',
    'higher degree',
)
NUM_DESCRIPTORS = 17
MIN_NODES = 100  # A smaller graph has too few pairs for its statistics.
FOLD_COUNT = 4
_CHUNK = 2**20
_PREFIXES = {'projected': '', 'smoothed': 'smoothed ', 'neighborhood': 'neighborhood '}
_MAX_TILED_NODES = 1024
_MAX_NULL_PAIRS = 2**13
_MAX_NEIGHBORS_READ = 24
_MAX_SINGLE_PRECISION_PAIRS = 2**22


def draw_null_pairs(embeddings: NodeEmbeddings) -> tuple[list[Tensor], list[Tensor]]:
    """For each fold, pairs of nodes that are far apart in the order of their
    colours, and the group of each.
    """
    graph, count = embeddings.graph, len(embeddings.graph.relation_groups)
    ends: list[list[Tensor]] = [[] for _ in range(FOLD_COUNT)]
    groups = []
    for relation_group in range(count):
        sources, targets = (
            ids[embeddings.color[ids].argsort(stable=True)]
            for ids in graph.get_endpoint_nodes(relation_group)
        )
        sources, targets = (
            ids[graph.batch[ids].argsort(stable=True)] for ids in (sources, targets)
        )
        source_graph, other = graph.batch[sources], graph.batch[targets]
        rank = torch.arange(
            len(source_graph), device=graph.device
        ) - torch.searchsorted(source_graph, source_graph)
        start = torch.searchsorted(other, source_graph)
        size = torch.searchsorted(other, source_graph, right=True) - start
        used = ((size > 0) & (rank < _MAX_NULL_PAIRS)).nonzero()[:, 0]
        sources, rank, start, size = (
            part[used] for part in (sources, rank, start, size)
        )
        for fold in range(FOLD_COUNT):
            offset = 1 + size * (2 * fold + 1) // (4 * FOLD_COUNT)
            ends[fold].append(
                torch.stack([sources, targets[start + (rank + offset) % size]])
            )
        groups.append(source_graph[used] * count + relation_group)
    return [torch.cat(parts, 1) for parts in ends], groups


def assign_folds(embeddings: NodeEmbeddings, pairs: Pairs) -> Tensor:
    color, ends = embeddings.color, (pairs.pattern.row, pairs.pattern.col)
    chunks = zip(*(end.split(_CHUNK) for end in ends), strict=True)
    codes = (hash_integers(color[i] + color[j]) for i, j in chunks)
    return torch.cat([(code % FOLD_COUNT).to(torch.uint8) for code in codes])


def _compute_held_out_cosines(
    embeddings: NodeEmbeddings, pairs: Pairs, null: list[Tensor]
) -> tuple[Tensor, Tensor]:
    """Cosines ``[2, P]`` of smoothed features and of smoothed random vectors, for
    the pairs and for the random ones, each without the edges of its own fold.
    """
    observed, fold = embeddings.observed, assign_folds(embeddings, pairs)
    # Half precision holds the random signs exactly.
    hidden, random = assign_folds(embeddings, observed), embeddings.random.half()
    out, nulls = observed.observed.new_zeros(2, len(pairs)), []
    # The folds of a small graph are smoothed side by side, in fewer operations.
    size, (both_ways, pair) = pairs.size, observed.both_ways
    count = FOLD_COUNT if size <= _MAX_TILED_NODES else 1
    tiled, numbers = both_ways.tile(count), torch.arange(FOLD_COUNT, device=fold.device)
    lengths = count_in_groups((fold // count).long(), FOLD_COUNT // count).tolist()
    parts = fold.argsort(stable=True).split(lengths)
    for first, entry_index in zip(range(0, FOLD_COUNT, count), parts, strict=True):
        is_visible = hidden != numbers[first : first + count, None]
        weight = (embeddings.relative_weight * is_visible).index_select(1, pair)
        smooth = Smoother(SparseMatrix(tiled, weight.flatten(), symmetric=True))
        del weight
        shift = (fold[entry_index].long() - first) * size
        row, col = (
            end[entry_index] + shift for end in (pairs.pattern.row, pairs.pattern.col)
        )
        ends = torch.cat([null[first + n] + n * size for n in range(count)], 1)
        pattern, found = Pattern(row, col, tiled.shape), []
        for k, z in enumerate(_smooth_without_fold(embeddings, random, smooth, count)):
            out[k, entry_index] = pattern.dot(z, z)
            found.append(dot_rows(z, z, ends))
        nulls.append(torch.stack(found))
    return out, torch.cat(nulls, 1)


def _smooth_without_fold(
    embeddings: NodeEmbeddings, random: Tensor, smooth: Smoother, count: int
) -> Iterator[Tensor]:
    projected, random = (
        z.expand(count, -1, -1).flatten(0, 1) for z in (embeddings.projected, random)
    )
    yield embeddings.smooth_embedding(projected, smooth, 2)
    # Blocks of columns need less memory.
    z = torch.empty_like(random, dtype=projected.dtype)
    width = z.size(1) if len(z) <= _CHUNK // 8 else 16
    for block, out in zip(random.split(width, 1), z.split(width, 1), strict=True):
        out.copy_(smooth(block.to(z.dtype), 4))
    yield F.normalize(z, out=z)


def count_common_neighbors(embeddings: NodeEmbeddings) -> Tensor:
    """For each observed pair, from a sample of the neighbours where both nodes
    have many.
    """
    pairs, pattern = embeddings.observed, embeddings.observed.both_ways[0]
    keys = (pattern.row * pairs.size + pattern.col).sort()[0]
    rank = embeddings.color.argsort(stable=True).argsort()
    neighbors = pattern.col[(pattern.row * pairs.size + rank[pattern.col]).argsort()]
    degree, out = pattern.ptr.diff(), []
    for i, j in pairs.edge_index.split(2**18, 1):
        low, high = (
            i.where(
                swap := (degree[i] < degree[j])
                | ((degree[i] == degree[j]) & (rank[i] < rank[j])),
                j,
            ),
            j.where(swap, i),
        )
        count = degree[low].clamp_max(_MAX_NEIGHBORS_READ)
        owner = torch.repeat_interleave(count)
        shift = pattern.ptr[low] + count - count.cumsum(0)
        read = neighbors[shift[owner] + torch.arange(len(owner), device=i.device)]
        hits = isin_sorted(keys, high[owner] * pairs.size + read).to(
            embeddings.graph.dtype
        )
        out.append(
            hits.new_zeros(len(i)).index_add_(0, owner, hits) * degree[low] / count
        )
    return torch.cat(out)


def compute_pair_statistics(embeddings: NodeEmbeddings, pairs: Pairs) -> Tensor:
    """Returns ``[len(NAMES), P]``, in half precision for very many pairs."""
    null, null_groups = draw_null_pairs(embeddings)
    # This needs the most memory, so it comes before anything else is held.
    left_out, of_random = _compute_held_out_cosines(embeddings, pairs, null)
    null_group, all_null = torch.cat(null_groups).repeat(FOLD_COUNT), torch.cat(null, 1)
    null_cosines = {'left-out ': of_random[0], 'structural ': of_random[1]}
    for view, prefix in _PREFIXES.items():
        z = getattr(embeddings, view)
        null_cosines[prefix] = dot_rows(z, z, all_null)
    tables = {
        prefix: build_quantile_table(null_group, cosine, embeddings.num_groups)
        for prefix, cosine in null_cosines.items()
    }
    densities = {
        view: embeddings.compute_local_density(view)
        for view in ('projected', 'smoothed')
    }
    common = count_common_neighbors(embeddings) if len(embeddings.observed) else None

    is_huge = len(pairs) > _MAX_SINGLE_PRECISION_PAIRS
    out = pairs.observed.new_zeros(
        len(NAMES), len(pairs), dtype=torch.half if is_huge else None
    )
    for start in range(0, len(pairs), _CHUNK):
        chunk = slice(start, start + _CHUNK)
        for name, values in _iterate_statistics(
            embeddings, pairs[chunk], left_out[:, chunk], tables, densities
        ):
            out[NAMES.index(name), chunk] = values
    if common is not None:
        row = out[NAMES.index('common neighbors')]
        row[pairs.observed > 0] = common.log1p_().to(out.dtype)
    return out


def _iterate_statistics(
    embeddings: NodeEmbeddings,
    pairs: Pairs,
    left_out: Tensor,
    tables: dict[str, Tensor],
    densities: dict[str, Tensor],
) -> Iterator[tuple[str, Tensor]]:
    """Yields the rows that can be computed for a part of the pairs."""
    pattern, group = pairs.pattern, embeddings.get_group_index(pairs)
    flags = list(map(embeddings.is_comparable, range(len(pairs.relation_groups))))
    comparable = pairs.observed.new_tensor(flags)[pairs.relation_group]

    def compute_quantile(prefix: str, cosine: Tensor) -> Tensor:
        """From -1 to 1, with more resolution near the ends."""
        return look_up_quantiles(tables[prefix], group, cosine).logit_(0.002).div_(4)

    def gather_endpoints(value: Tensor) -> tuple[Tensor, Tensor]:
        return value.index_select(0, pattern.row), value.index_select(0, pattern.col)

    yield 'left-out quantile', compute_quantile('left-out ', left_out[0])
    yield 'structural quantile', compute_quantile('structural ', left_out[1])
    yield 'structural cosine', 2 * left_out[1]
    yield 'observed', (is_observed := pairs.observed > 0)
    yield 'weight', (embeddings.get_relative_weights(pairs) - 1) * is_observed
    yield 'nearest', embeddings.is_nearest_pair('projected', pairs)
    yield 'nearest when smoothed', embeddings.is_nearest_pair('smoothed', pairs)
    for view, prefix in _PREFIXES.items():
        z, mask = getattr(embeddings, view), 1 if view == 'smoothed' else comparable
        cosine = pattern.dot(z, z)
        yield f'{prefix}quantile', mask * compute_quantile(prefix, cosine)
        if view in densities:
            # How many times further apart the nodes are than their nearest.
            distance = 1.02 - torch.add(*gather_endpoints(densities[view])) / 2
            ratio = (distance / (1.02 - cosine)).log_().clamp_(-3, 2)
            yield f'{prefix}cosine over crowding', mask * ratio
    first, second = gather_endpoints(embeddings.degree.log1p() / 2 - 1)
    yield 'lower degree', first.minimum(second)
    yield 'higher degree', first.maximum(second)


def compute_graph_descriptors(
    embeddings: NodeEmbeddings, pairs: Pairs, evidence: Tensor
) -> Tensor:
    """Returns ``[NUM_DESCRIPTORS, groups]``: what is typical of the observed pairs
    of each graph and relation group, and of its pairs of nearest neighbours.
    """
    graph, size = embeddings.graph, embeddings.num_groups

    def select_rows(name: str) -> tuple[Callable[[str], Tensor], Tensor]:
        entry_index = evidence[NAMES.index(name)].nonzero()[:, 0]
        entry_index = entry_index[:: 1 + len(entry_index) // 2**21].contiguous()
        return (
            lambda row: (
                evidence[NAMES.index(row)].index_select(0, entry_index).to(graph.dtype)
            ),
            embeddings.get_group_index(pairs[entry_index]),
        )

    get_row, observed_group = select_rows('observed')
    quantiles = torch.stack(
        [
            get_row(name)
            for name in ('quantile', 'left-out quantile', 'structural quantile')
        ]
    )
    typical = [
        *(2 * (-20 * quantiles).sigmoid()),  # Below the median of random pairs.
        *(2 * (20 * (quantiles - 0.7)).sigmoid() - 1),  # Above nearly all of them.
        2 * (-20 * quantiles.mean(0)).sigmoid(),
        2 * get_row('common neighbors').clamp_max(0.5),
        2 * get_row('nearest'),
        get_row('lower degree'),
        get_row('higher degree'),
    ]
    get_row, near = select_rows('nearest')
    of_nearest = torch.stack(
        [
            get_row('structural quantile'),
            get_row('left-out quantile'),
            2 * get_row('observed'),
        ]
    )
    relation_groups = range(len(graph.relation_groups))
    flags = [
        [embeddings.is_comparable(f) for f in relation_groups],
        [any(embeddings.has_features) for _ in relation_groups],
    ]
    return torch.cat(
        [
            compute_group_mean(observed_group, torch.stack(typical), size),
            compute_group_mean(near, of_nearest, size),
            of_nearest.new_tensor(flags).repeat(1, graph.num_graphs),
            embeddings.is_edgeless[None],
        ]
    )
