"""Reads the labels and masks of one sample."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import HeteroData

from ..data.from_pyg import normalize_edge_format
from ..data.labels import find_labelled_store
from ..data.masks import check_disjoint, read_mask
from .collate import MASKS


def find_label_store(data: Any) -> Any:
    is_global = isinstance(data, HeteroData) and 'y' in data._global_store
    return data._global_store if is_global else find_labelled_store(data)


def read_sample(sample: Any, level: str) -> tuple[Tensor, Tensor, int]:
    """Returns the labels ``[n, T]``, the rows ``[2, n]`` that the sample's masks
    allow in training and in validation, and the number of edges.
    """
    sample = normalize_edge_format(sample)
    store = find_label_store(sample)
    y = torch.as_tensor(store.y, device='cpu').detach()
    y = y.reshape(1 if level == 'graph' else store.num_nodes, -1)
    masks = {
        key: read_mask(
            f'data.{key}',
            torch.atleast_1d(torch.as_tensor(store[key], device='cpu')),
            len(y),
            None,
            y.device,
        )
        for key in MASKS
        if key in store
        and (level != 'graph' or torch.as_tensor(store[key]).numel() == 1)
    }
    check_disjoint(masks)
    none = torch.zeros(len(y), dtype=torch.bool, device='cpu')
    is_test = masks.get('test_mask', none)
    may_train = masks.get('train_mask', ~(masks.get('val_mask', none) | is_test))
    edge_count = sum(edge_store.edge_index.size(1) for edge_store in sample.edge_stores)
    return y, torch.stack([may_train, masks.get('val_mask', ~is_test)]), edge_count
