"""Reads what a loader selects. An argument that selects examples, or that bounds
what may be seen, is honoured or rejected by name.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils import data as torch_data
from torch_geometric import loader as pyg_loader
from torch_geometric.data import Data, HeteroData
from torch_geometric.utils import index_to_mask

from ..data.marker import disable_transform
from ..data.masks import as_mask
from ..utils.rng import fork_rng
from .link_labels import remove_link_labels

_MAX_OVERSAMPLING = 4  # Of a sampler's weights, as a multiple of the examples.


@dataclass
class Selection:
    """The graphs ``indices`` of ``source``, and how a loader draws from them."""

    source: Any
    indices: Sequence[int]
    batch_size: int | None = None
    drop_last: bool = False
    exclude_keys: Sequence[str] = ()
    #: How often an epoch has each graph, if a sampler weights them.
    repeats: list[int] = field(default_factory=list)
    #: The negative pairs that are drawn for each link.
    negative_ratio: float | None = None


def unwrap_loader(loader: Any) -> Any:
    while isinstance(loader, (pyg_loader.PrefetchLoader, pyg_loader.CachedLoader)):
        if getattr(loader, 'transform', None) is not None:
            raise _build_error(loader, 'transform', "Set it as 'dataset.transform'")
        loader = loader.loader
    return loader


def read_loader(loader: Any, mask_name: str) -> Selection:
    """A loader of seed nodes sets the attribute ``mask_name`` of its graph."""
    if isinstance(getattr(loader, 'data', None), (Data, HeteroData)):
        return _read_subgraph_loader(loader, mask_name)
    indices, repeats = _read_sampler(loader)
    with disable_transform():
        if indices and not isinstance(loader.dataset[indices[0]], (Data, HeteroData)):
            raise TypeError(
                f"'data' is a {type(loader).__name__}, whose graph cannot be "
                'reached. Pass the graph itself'
            )
    batches = loader.batch_sampler
    return Selection(
        loader.dataset,
        indices,
        getattr(batches, 'batch_size', None),
        getattr(batches, 'drop_last', False),
        getattr(loader, 'exclude_keys', None) or (),
        repeats,
    )


def count_seed_nodes(batch: Any) -> int:
    return next(s.batch_size for s in batch.node_stores if 'batch_size' in s)


def _build_error(loader: Any, argument: str, advice: str) -> ValueError:
    return ValueError(
        f"fit cannot honour '{argument}' of the {type(loader).__name__}. {advice}"
    )


def _read_sampler(loader: Any) -> tuple[list[int], list[int]]:
    """Returns every index that an epoch may draw, and ``Selection.repeats``."""
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    if type(sampler) is torch_data.BatchSampler:
        sampler = sampler.sampler
    if isinstance(sampler, torch_data.WeightedRandomSampler):
        weights = sampler.weights.cpu()
        indices, weights = weights.nonzero()[:, 0].tolist(), weights[weights > 0]
        unit = weights.min().maximum(weights.mean() / _MAX_OVERSAMPLING)
        repeats = (weights / unit).round().clamp_min(1).long()
        return indices, repeats.tolist() if (repeats > 1).any() else []
    if isinstance(sampler, torch_data.RandomSampler):
        return list(range(len(sampler.data_source))), []  # type: ignore[arg-type]
    if isinstance(sampler, torch_data.DistributedSampler):
        # The processes of a fit share its work, so each needs all examples.
        return list(range(len(sampler.dataset))), []  # type: ignore[arg-type]

    def draw_epoch(seed: int) -> set[int]:
        with fork_rng(torch.device('cpu'), seed), disable_transform():
            items = list(sampler)
        return {
            int(i)
            for item in items
            for i in torch.as_tensor(item, device='cpu').view(-1)
        }

    if (drawn := draw_epoch(0)) != draw_epoch(1):
        argument = 'batch_sampler' if sampler is loader.batch_sampler else 'sampler'
        advice = 'It draws other examples in each epoch: pass those that it may draw'
        raise _build_error(loader, argument, advice)
    return sorted(drawn), []


def _read_subgraph_loader(loader: Any, mask_name: str) -> Selection:
    """A fit samples subgraphs by itself, so it needs the seeds and the whole graph."""
    _check_neighbor_sampling(loader)
    data, ratio = copy.copy(loader.data), None
    if isinstance(loader, pyg_loader.LinkLoader):
        seeds, rows = loader.input_data, _get_seed_rows(loader)
        data = remove_link_labels(data)
        store = data if seeds.input_type is None else data[seeds.input_type]
        store.edge_label_index = torch.stack([seeds.row, seeds.col])[:, rows]
        if seeds.label is not None:
            store.edge_label = seeds.label[rows]
        ratio = loader.neg_sampling and float(loader.neg_sampling.amount)
    elif isinstance(loader, pyg_loader.NodeLoader):
        seeds = loader.input_data
        nodes = seeds.node[_get_seed_rows(loader)]
        _set_seed_nodes(data, seeds.input_type, nodes, mask_name)
    elif isinstance(loader, pyg_loader.ShaDowKHopSampler):
        _set_seed_nodes(data, None, loader.node_idx[_get_seed_rows(loader)], mask_name)
    transform: Callable = getattr(loader, 'transform', None) or (lambda data: data)
    with disable_transform():
        return Selection([transform(data)], [0], negative_ratio=ratio)


def _get_seed_rows(loader: Any) -> list[int]:
    rows, repeats = _read_sampler(loader)
    if repeats:
        raise _build_error(loader, 'sampler', "Weight the classes in 'loss' instead")
    return rows


def _set_seed_nodes(data: Any, node_type: str | None, nodes: Any, name: str) -> None:
    store = next(other for other in data.node_stores if other._key == node_type)
    mask = index_to_mask(nodes, store.num_nodes)
    for other in data.node_stores:
        if other is not store:
            other.pop('y', None)
    if not mask.all():
        store[name] = mask
    elif name not in store:
        # A loader of all nodes selects nothing, so the masks of the data hold.
        for key in {'train_mask', 'val_mask', 'test_mask'} & set(store.keys()):
            mask &= ~as_mask(key, store[key], len(mask), mask.device).any(1)
        store[name] = mask


def _check_neighbor_sampling(loader: Any) -> None:
    sampler = getattr(loader, 'node_sampler', getattr(loader, 'link_sampler', None))
    negatives = getattr(loader, 'neg_sampling', None)
    counts = getattr(getattr(sampler, 'num_neighbors', None), 'values', None) or []
    hops = counts.values() if isinstance(counts, dict) else [counts]
    is_set = {
        'time_attr': getattr(sampler, 'is_temporal', False),
        'weight_attr': getattr(sampler, 'edge_weight', None) is not None,
        'num_neighbors': any(0 in hop_counts for hop_counts in hops),
        'subgraph_type': 'bidirectional' in str(getattr(sampler, 'subgraph_type', '')),
        'transform_sampler_output': getattr(loader, 'transform_sampler_output', None),
        'neg_sampling': negatives is not None
        and (negatives.src_weight is not None or negatives.dst_weight is not None),
    }
    for argument, value in is_set.items():
        if value:
            advice = 'Pass a graph with exactly the nodes, edges and pairs to use'
            raise _build_error(loader, argument, advice)
