"""Decides which scored pairs become edges."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.input_graph import InputGraph
from ..ops.groups import (
    compute_group_median,
    count_in_groups,
    rank_in_groups,
    select_top_k_in_groups,
)
from .candidates import Candidates

_CHUNK = 2**22
MIN_WEIGHT = 0.03
_MIN_EDGELESS_RATIO = 0.01  # Without given edges, the budget decides.
_MAX_EDGE_RATIO, _MAX_MEAN_DEGREE = 2, 8
# A node chooses added edges until it has this many. Without same-class edges it chooses
# at least one.
_TARGET_DEGREE, _EDGELESS_DEGREE = 4, 8


def _get_node_groups(
    candidates: Candidates, nodes: Tensor, pair: Tensor | slice
) -> Tensor:
    """Numbers each combination of a node and a relation group."""
    pairs = candidates.pairs
    return nodes * len(pairs.relation_groups) + pairs.relation_group[pair]


def _rank_at_endpoints(candidates: Candidates, score: Tensor) -> Tensor:
    """The rank ``[2, P]`` of each pair among those of each of its nodes."""
    pairs, priority = candidates.pairs, candidates.priority
    ranks = score.new_empty(2, len(score), dtype=torch.int32)
    row, col = pairs.pattern.row, pairs.pattern.col
    step = -(-pairs.size // (1 + len(score) // _CHUNK))
    for start in range(0, pairs.size, step):
        first, second = (
            ((end >= start) & (end < start + step)).nonzero()[:, 0]
            if step < pairs.size
            else torch.arange(len(end), device=end.device)
            for end in (row, col)
        )
        pair, nodes = torch.cat([first, second]), torch.cat([row[first], col[second]])
        rank = rank_in_groups(
            _get_node_groups(candidates, nodes - start, pair),
            score[pair],
            None if priority is None else priority[pair],
        )
        ranks[0, first], ranks[1, second] = rank.int().split([len(first), len(second)])
    return ranks


def _select_top_k_per_node(candidates: Candidates, score: Tensor, k: int) -> Tensor:
    return _rank_at_endpoints(candidates, score).amin(0) < k


def compute_pair_budget(graph: InputGraph) -> Tensor:
    """The most pairs that :func:`retain_sparse` keeps, by graph and relation group."""
    count, budgets = graph.num_graphs, []
    by_degree = _MAX_MEAN_DEGREE * count_in_groups(graph.batch, count)
    for group in graph.relation_groups:
        relations = [group.relation, *([] if group.mirror is None else [group.mirror])]
        sources = torch.cat([graph.edges[i].edge_index[0] for i in relations])
        by_edges = _MAX_EDGE_RATIO * count_in_groups(graph.batch[sources], count)
        edges = by_edges.maximum(by_degree // len(graph.relation_groups))
        budgets.append(edges // (len(relations) if group.ordered else 2))
    return torch.stack(budgets, 1).flatten()


def compute_reference_weight(candidates: Candidates, weight: Tensor) -> Tensor:
    """For each graph, the median over its nodes of their heaviest pair."""
    pattern, batch = candidates.pairs.pattern, candidates.get_node_table('batch')
    heaviest = weight.new_zeros(len(batch))
    for end in (pattern.row, pattern.col):
        heaviest.scatter_reduce_(0, end, weight, 'amax')
    count = len(candidates.whole['budget']) // len(candidates.pairs.relation_groups)
    if count == 1:
        return heaviest.where(heaviest > 0, torch.nan).nanmedian().nan_to_num()[None]
    return compute_group_median(batch[heaviest > 0], heaviest[heaviest > 0], count)


def retain_sparse(
    candidates: Candidates,
    logits: Tensor,
    keep_ratio: float,
    add_ratio: float,
    is_absolute: bool = False,
) -> Tensor:
    """The pairs that are useful at full weight.

    A given edge needs ``keep_ratio`` times the reference weight of its graph, and an
    added edge ``add_ratio`` times. Each node then chooses a few added edges, fewer the
    more edges it has kept, and no node accepts many. The reference is 1 if the
    rule ``is_absolute``.
    """
    pairs, group, weight = candidates.pairs, candidates.group, logits.sigmoid()
    if not is_absolute:
        reference = compute_reference_weight(candidates, weight)
        weight = weight / reference[group // len(pairs.relation_groups)]
    is_edgeless = candidates.whole['is edgeless'][group]
    is_given = (pairs.observed > 0) & ~is_edgeless
    keep = is_given & (weight > keep_ratio)
    if (is_same_class := candidates.columns.get('is same class')) is not None:
        keep |= is_same_class
    is_eligible = (weight > add_ratio) | (is_edgeless & (weight > _MIN_EDGELESS_RATIO))
    added = (is_eligible & ~keep & ~is_given).nonzero()[:, 0]

    degree = sum(
        count_in_groups(
            _get_node_groups(candidates, end, slice(None)),
            pairs.size * len(pairs.relation_groups),
            keep,
        )
        for end in (pairs.pattern.row, pairs.pattern.col)
    )
    assert isinstance(degree, Tensor)
    ends = torch.stack([pairs.pattern.row[added], pairs.pattern.col[added]])
    target = torch.where(is_edgeless[added], _EDGELESS_DEGREE, _TARGET_DEGREE)
    quota = target - degree[_get_node_groups(candidates, ends, added)]
    quota.clamp_min_(int(is_same_class is None))
    del ends
    ranks = _rank_at_endpoints(
        Candidates(pairs[added], candidates.nodes), logits[added]
    )
    keep[added] = (ranks < quota).any(0) & (ranks <= 2 * quota).all(0)

    budget = candidates.whole['budget']
    if (count_in_groups(group, len(budget), keep) > budget).any():
        # Given edges go first, and then each node's first choices.
        score = logits.sigmoid().index_add(
            0, added, -2.0 - 2 * ranks.amin(0).to(logits)
        )
        kept = keep.nonzero()[:, 0]
        priority = Candidates(pairs[kept], candidates.nodes).priority
        rank = rank_in_groups(group[kept], (score + 2 * is_given)[kept], priority)
        keep[kept] = rank < budget[group[kept]]
    return keep


def retain_by_node(candidates: Candidates, logits: Tensor, k: int) -> Tensor:
    """The pairs that are among the ``k`` best of either of their nodes."""
    return _select_top_k_per_node(candidates, logits, k)


def retain_by_graph(candidates: Candidates, logits: Tensor, k: int) -> Tensor:
    """Each graph's observed pairs and its ``k`` best others."""
    keep = candidates.pairs.observed > 0
    added = (~keep).nonzero()[:, 0]
    keep[added[select_top_k_in_groups(candidates.group[added], logits[added], k)]] = (
        True
    )
    return keep


def retain_by_weight(candidates: Candidates, logits: Tensor, k: int) -> Tensor:
    """The observed pairs and each node's ``k`` best others, unless their weight
    is negligible.
    """
    keep = logits > math.log(MIN_WEIGHT / (1 - MIN_WEIGHT))
    return _limit_added_pairs(candidates, logits, k, keep)


def retain_by_relative_weight(candidates: Candidates, logits: Tensor, k: int) -> Tensor:
    """Like :func:`retain_by_weight`, for weights whose scale means nothing. A weight is
    negligible beside the heaviest of both its nodes, so no node is cut off.
    """
    pattern, size = candidates.pairs.pattern, F.logsigmoid(logits)
    heaviest = size.new_full((pattern.shape[0],), -torch.inf)
    for end in (pattern.row, pattern.col):
        heaviest.scatter_reduce_(0, end, size, 'amax')
    threshold = heaviest[pattern.row].minimum(heaviest[pattern.col]) + math.log(
        MIN_WEIGHT
    )
    return _limit_added_pairs(candidates, logits, k, size > threshold)


def _limit_added_pairs(
    candidates: Candidates, logits: Tensor, k: int, keep: Tensor
) -> Tensor:
    added = (keep & (candidates.pairs.observed == 0)).nonzero()[:, 0]
    keep[added] = _select_top_k_per_node(
        Candidates(candidates.pairs[added], candidates.nodes), logits[added], k
    )
    return keep


RETENTIONS = {
    'weight': retain_by_weight,
    'node': retain_by_node,
    'graph': retain_by_graph,
}
