"""Statistics of values that belong to numbered groups."""

import torch
from torch import Tensor

_BINS = 128
_TIE_TOLERANCE = 2e-5


def sort_in_groups(group: Tensor, value: Tensor) -> Tensor:
    """The order by group, and then by descending value."""
    # One integer sort does it: a float's bits are in the order of its size.
    bits = value.detach().float().view(torch.int32).long()
    bits = torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    return ((group.long() << 32) - bits).argsort(stable=True)


def rank_in_groups(
    group: Tensor, score: Tensor, priority: Tensor | None = None
) -> Tensor:
    """Each score's rank in its group, from 0 for the highest. Scores that differ by
    rounding alone go by ``priority``, in ``[0, 2**31)``.
    """
    order = sort_in_groups(group, score)
    group = group.index_select(0, order)
    starts_group = torch.ones_like(order, dtype=torch.bool)
    starts_group[1:] = group[1:] != group[:-1]
    if priority is not None:
        starts_run = starts_group.clone()
        starts_run[1:] |= score.index_select(0, order).diff() < -_TIE_TOLERANCE
        key = starts_run.cumsum(0) << 31 | priority.index_select(0, order)
        order = order.index_select(0, key.argsort(stable=True))
    position = torch.arange(len(order), device=order.device)
    rank = position - (position * starts_group).cummax(0).values
    return torch.empty_like(rank).index_copy_(0, order, rank)


def select_top_k_in_groups(group: Tensor, score: Tensor, k: int) -> Tensor:
    """Returns the positions of the ``k`` highest scores of each group, in order."""
    order = sort_in_groups(group, score)
    group = group.index_select(0, order)
    is_best = torch.ones_like(group, dtype=torch.bool)
    is_best[k:] = group[k:] != group[: max(len(group) - k, 0)]
    return order[is_best]


def compute_group_median(group: Tensor, value: Tensor, size: int) -> Tensor:
    """The lower median of each group, or 0 for an empty one."""
    if len(value) == 0:
        return value.new_zeros(size)
    if size == 1:
        return value.median()[None]
    count = count_in_groups(group, size)
    middle = (count.cumsum(0) - count + count // 2).clamp_max(len(value) - 1)
    return value[sort_in_groups(group, value)[middle]] * (count > 0)


def compute_group_mean(group: Tensor, values: Tensor, size: int) -> Tensor:
    """The means ``[k, size]`` of ``values`` ``[k, n]``."""
    total = values.new_zeros(len(values) + 1, size)
    total.index_add_(1, group, torch.cat([values, torch.ones_like(values[:1])]))
    return total[:-1] / total[-1].clamp_min(1)


def _assign_bins(group: Tensor, cosine: Tensor) -> tuple[Tensor, Tensor]:
    entry_index = (cosine.clamp(-1, 1) + 1) * ((_BINS - 1.001) / 2)
    return group * _BINS + entry_index.long(), entry_index.frac()


def build_quantile_table(null_group: Tensor, null: Tensor, size: int) -> Tensor:
    """The distribution of each group's ``null`` cosines. It is a linear histogram, so
    that rounding cannot make a quantile jump.
    """
    low, share = _assign_bins(null_group, null)
    mass = null.new_zeros(size * _BINS).index_add_(0, low, 1 - share)
    mass = mass.index_add_(0, low + 1, share).view(size, _BINS)
    below = mass.cumsum(1)
    return ((below - mass / 2 + 0.5) / (below[:, -1:] + 1)).flatten()


def look_up_quantiles(table: Tensor, group: Tensor, cosine: Tensor) -> Tensor:
    low, share = _assign_bins(group, cosine)
    return table.index_select(0, low).lerp_(table.index_select(0, low + 1), share)


def count_in_groups(group: Tensor, size: int, mask: Tensor | None = None) -> Tensor:
    """``bincount`` of the entries in ``mask``, without waiting for the device."""
    counts = (
        group.new_ones(()).expand_as(group) if mask is None else mask.to(group.dtype)
    )
    return group.new_zeros(size).scatter_add_(0, group, counts)
