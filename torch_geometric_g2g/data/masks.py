"""Decides which labels train the inner model, train the graph, and select."""

import copy
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from ..ops.sampling import shuffle_items


def as_mask(name: str, value: Any, size: int, device: torch.device) -> Tensor:
    """Reads booleans, zeros and ones, or node ids as ``[N, splits]``."""
    if isinstance(value, dict):
        raise TypeError(
            f"'{name}' is a dictionary, but 'data' has no node labels by type"
        )
    value = torch.as_tensor(value, device=device)
    flags = value.dtype == torch.bool or (
        value.dim() > 0
        and len(value) == size > 2
        and bool(((value == 0) | (value == 1)).all())
    )
    if flags and value.dim() in (1, 2) and len(value) == size:
        return value.bool().reshape(size, -1)
    if (
        flags
        or value.squeeze().dim() > 1
        or (value.is_floating_point() and value.numel())
    ):
        raise ValueError(
            f"'{name}' is a {value.dtype} tensor of shape "
            f'{list(value.shape)}. Use {size} booleans, or node ids'
        )
    ids = value.flatten().long()
    if ((ids < 0) | (ids >= size)).any():
        raise ValueError(
            f"'{name}' has node ids out of range. Use ids from 0 to {size - 1}"
        )
    return torch.zeros(size, 1, dtype=torch.bool, device=device).index_fill(
        0, ids, True
    )


def read_mask(
    name: str, value: Any, size: int, split: int | None, device: torch.device
) -> Tensor:
    mask = as_mask(name, value, size, device)
    count = mask.size(1)
    if count > 1 and (split is None or not 0 <= split < count):
        raise ValueError(
            f"'{name}' holds {count} splits. Choose one, from "
            f'split=0 to split={count - 1}'
        )
    return mask[:, split if count > 1 else 0]


def select_node_type(data: Any, masks: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Resolves masks of the form ``{node_type: index}`` or ``(node_type, index)``.
    Returns a copy of ``data`` in which only that type has ``y``, and the indices.
    """
    masks, node_types = dict(masks), set()
    for name, value in masks.items():
        if isinstance(value, tuple) and value and isinstance(value[0], str):
            value = dict([value])
        if isinstance(value, dict):
            node_types |= set(value)
            masks[name] = next(iter(value.values()), [])
    if not node_types:
        return data, masks
    labelled = {store._key for store in data.node_stores if 'y' in store}
    if len(node_types) > 1 or not node_types <= labelled:
        raise ValueError(
            f'The masks name the node types {sorted(node_types)}. Name exactly one '
            f"of those with 'y': {sorted(labelled - {None})}"
        )
    data = copy.copy(data)
    for store in data.node_stores:
        if store._key not in node_types:
            store.pop('y', None)
    return data, masks


def check_disjoint(masks: dict[str, Tensor]) -> None:
    for (a, first), (b, second) in combinations(masks.items(), 2):
        if shared := int((first & second).sum()):
            raise ValueError(
                f"'{a}' and '{b}' overlap in {shared} node(s), which "
                'would leak labels. Make them disjoint'
            )


def read_masks(
    data: Any, given: dict[str, Any], split: int | None, device: torch.device
) -> dict[str, Tensor]:
    """Returns the given masks, and those of ``data`` that fill the gaps,
    under their public names. With an ``inner_mask`` the user
    has a split of their own, in which the data's masks may be test nodes.
    """
    size = data.num_nodes or 0

    def read(name: str, value: Any) -> Tensor:
        mask = read_mask(name, value, size, split, device)
        if not mask.any():
            raise ValueError(f"'{name}' is empty. Put labelled nodes in it")
        return mask

    masks = {
        name: read(name, value) for name, value in given.items() if value is not None
    }
    check_disjoint(masks)
    data_masks = {}
    if 'inner_mask' not in masks:
        if 'train_mask' in data:
            data_masks['data.train_mask'] = read('data.train_mask', data.train_mask)
        elif 'batch' in data and data.batch.any():
            data_masks['data.train_mask'] = torch.ones(
                size, dtype=torch.bool, device=device
            )
            for key in {'val_mask', 'test_mask'} & set(data.keys()):
                data_masks['data.train_mask'] &= ~read_mask(
                    key, data[key], size, split, device
                )
        else:
            raise ValueError(
                "'data.train_mask' is missing. Set it to the nodes "
                "whose labels may be used, or pass 'inner_mask'"
            )
    if 'val_mask' in data and not {'inner_mask', 'val_mask'} & set(masks):
        data_masks['data.val_mask'] = read('data.val_mask', data.val_mask)
    check_disjoint(data_masks)
    for mask in masks.values():
        data_masks = {name: value & ~mask for name, value in data_masks.items()}
    if data_masks and 'test_mask' in data:
        test = as_mask('data.test_mask', data.test_mask, size, device)
        test = test[:, split or 0] if test.size(1) > (split or 0) else test[:, 0]
        check_disjoint({**data_masks, 'data.test_mask': test})
    return {**masks, **data_masks}


def split_stratified(nodes: Tensor, y: Tensor, parts: int) -> list[Tensor]:
    """Splits ``nodes`` at random into parts with the same mix of labels."""
    nodes = shuffle_items(nodes)
    nodes = nodes[y[nodes].view(len(nodes), -1)[:, 0].argsort(stable=True)]
    return [nodes[start::parts] for start in range(parts)]


def assign_roles(
    masks: dict[str, Tensor], y: Tensor, usable: Tensor, split_validation: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the inner, the outer and the validation nodes. With
    ``split_validation``, as in the paper, half of ``data.val_mask`` is the outer set.
    """
    nodes = {name: (mask & usable).nonzero()[:, 0] for name, mask in masks.items()}
    stored = nodes.pop('data.val_mask', usable[:0].long())
    for name, ids in nodes.items():
        if len(ids) == 0:
            raise ValueError(
                f"'{name}' has no node with a known label that is not "
                'in another mask. Put labelled nodes in it'
            )
    inner = nodes['inner_mask' if 'inner_mask' in nodes else 'data.train_mask']
    missing = [name for name in ('outer_mask', 'val_mask') if name not in nodes]
    if split_validation and len(missing) == 2 and len(stored) >= 2:
        nodes.update(zip(missing, split_stratified(stored, y, 2), strict=True))
    elif len(stored):
        nodes['val_mask'] = stored
    if missing := [name for name in missing if name not in nodes]:
        if len(inner) < 2 * len(missing):
            raise ValueError(
                f"'train_mask' has {len(inner)} label(s), too few to "
                f'split off {" and ".join(missing)}. Add labels'
            )
        # The only member of a class stays with the inner nodes.
        is_singleton = torch.zeros_like(inner, dtype=torch.bool)
        if not y.is_floating_point():
            order = y[inner].argsort(stable=True)
            counts = y[inner][order].unique_consecutive(return_counts=True)[1]
            is_singleton[order[counts.cumsum(0) - 1][counts == 1]] = (
                len(counts) < len(inner) - 2
            )
        quarters = split_stratified(inner[~is_singleton], y, 4)
        nodes.update(zip(missing, quarters, strict=False))
        inner = torch.cat([inner[is_singleton], *quarters[len(missing) :]])
    return inner.sort()[0], nodes['outer_mask'].sort()[0], nodes['val_mask'].sort()[0]
