"""Keeps the other attributes of a ``Data`` in step with new edges."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..ops.groups import compute_group_median

_NOT_PER_EDGE = {'edge_weight', 'adj_t', 'ptr', 'batch', 'n_id', 'input_id'}
_LABELS = ('y', 'edge_label')


def is_collated(data: Any) -> bool:
    """Whether it is a ``Batch`` that can be taken apart."""
    return '_slice_dict' in vars(data.stores[0])


def _get_batch_table(data: Any, store: Any, name: str) -> dict[str, Any]:
    """Where a ``Batch`` notes how to take itself apart. PyG has no public way."""
    table = getattr(data, name) if is_collated(data) else {}
    return table if store._key is None else table.get(store._key, {})


def find_edge_attributes(data: Any, store: Any) -> list[str]:
    """The names of the attributes with a value for each edge."""
    count, slices = (
        store.edge_index.size(1),
        _get_batch_table(data, store, '_slice_dict'),
    )
    has_pairs = any(name.endswith('label_index') for name in store)
    found = []
    for name, value in store.items():
        if (
            name in _NOT_PER_EDGE
            or 'index' in name
            or name.endswith(('_batch', '_ptr'))
            or name.startswith('num_')
            or (has_pairs and 'label' in name)
            or not isinstance(value, (Tensor, np.ndarray, list, tuple))
            or getattr(value, 'ndim', 1) == 0
        ):
            continue
        dim = data.__cat_dim__(name, value, store)
        shape = getattr(value, 'shape', None)
        if not isinstance(dim, int) or (shape[dim] if shape else len(value)) != count:
            continue
        if 'edge_index' in slices and name in slices:
            # Values for whole graphs may by chance be as many as the edges.
            bounds = slices[name]
            if not (isinstance(bounds, Tensor) and bounds.equal(slices['edge_index'])):
                continue
        if name == 'y' and store._key is None and count <= 1:
            continue  # It labels the graph.
        is_ambiguous = store._key is None and count == store.num_nodes
        if not is_ambiguous or 'edge' in name or name == 'e_id':
            found.append(name)
    return found


def get_unknown_label(dtype: torch.dtype) -> float:
    return torch.nan if dtype.is_floating_point else -1 if dtype.is_signed else 0


def reindex_edge_attribute(name: str, value: Any, origin: Tensor, dim: int) -> Any:
    """Kept edges keep their values. Added edges get 0, -1 for an id, or an unknown
    label.
    """
    if not isinstance(value, Tensor):
        rows = [value[i] if i >= 0 else None for i in origin.tolist()]
        return np.array(rows, object) if isinstance(value, np.ndarray) else rows
    is_id = name.split('_')[-1] in ('id', 'ids', 'idx') and value.dtype.is_signed
    fill = get_unknown_label(value.dtype) if name in _LABELS else -is_id
    value = value.movedim(dim, 0)
    padded = torch.cat([value, value.new_full((1, *value.shape[1:]), fill)])
    return padded[origin.to(value.device)].movedim(0, dim)


def may_hold_weights(name: str, value: Any) -> bool:
    """Whether the attribute is a scalar by which a model could scale its messages."""
    if not isinstance(value, Tensor) or name in _LABELS or 'time' in name:
        return False
    is_named = name == 'edge_attr' or 'weight' in name
    is_number = value.is_floating_point() or (is_named and value.dtype != torch.bool)
    return is_number and value.numel() == len(value)


def compute_default_weights(value: Tensor, graph: Tensor, graph_count: int) -> Tensor:
    """The values ``[graph_count, ...]`` for added edges. A column gets the median of
    its positive values in a graph, or 0 if it has negative ones there.
    """
    columns, medians = value.detach().reshape(len(value), value.shape[1:].numel()), []
    for column in columns.t():
        is_weight = graph[column < 0].bincount(minlength=graph_count) == 0
        is_used = (column > 0) & is_weight[graph]
        medians.append(
            compute_group_median(graph[is_used], column[is_used], graph_count)
        )
    return torch.stack(medians, 1).view(graph_count, *value.shape[1:])


def update_batch_slices(
    data: Any, per_edge: list[list[str]], per_node: list[str], graph_of: list[Tensor]
) -> None:
    """Updates the slices of a ``Batch`` for the named attributes of each edge
    storage. ``graph_of`` numbers the graph of each of their edges.
    """
    if not is_collated(data):
        return
    tables = {}
    for name in ('_slice_dict', '_inc_dict'):
        old = getattr(data, name)
        new = tables[name] = {
            k: dict(v) if type(v) is dict else v for k, v in old.items()
        }
        setattr(data, name, new)

    def get_tables(store: Any) -> list[dict[str, Any]]:
        key = store._key
        return [t if key is None else t.setdefault(key, {}) for t in tables.values()]

    for store in data.node_stores:
        if 'ptr' in store:
            slices, increments = get_tables(store)
            slices.update(dict.fromkeys(per_node, store.ptr.cpu()))
            increments.update(dict.fromkeys(per_node))
    for store, names, graph in zip(data.edge_stores, per_edge, graph_of, strict=True):
        key, (slices, increments) = store._key, get_tables(store)
        ends = [data] if key is None else [data[kind] for kind in key[::2]]
        if any('ptr' not in end for end in ends):
            continue
        bounds = torch.bincount(graph + 1, minlength=len(ends[0].ptr)).cumsum(0)
        for name in names:
            slices[name] = bounds.cpu()
            increments.setdefault(name, None)
            if f'{name}_batch' in store:
                store[f'{name}_batch'], store[f'{name}_ptr'] = graph, bounds
        if 'edge_index' in names:
            starts = torch.stack([end.ptr[:-1].cpu() for end in ends], 1)
            increments['edge_index'] = (
                starts[:, 0] if key is None else starts[:, :, None]
            )
