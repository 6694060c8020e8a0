"""Turns whatever ``fit`` was given into a sequence of graphs."""

import copy
from collections.abc import Iterable, Sequence
from itertools import product
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset
from torch_geometric.data import Batch, Data, HeteroData

from ..data.from_pyg import check_data, format_attribute_name, normalize_edge_format
from ..data.marker import check_untransformed, disable_transform
from ..data.masks import as_mask
from .loaders import Selection, read_loader, unwrap_loader

MASKS = ('train_mask', 'val_mask', 'test_mask')


class Graphs(Sequence):
    """The raw graphs of a dataset, each read when it is needed."""

    def __init__(self, source: Any) -> None:
        is_selection = isinstance(source, Selection)
        self.selection = (
            source if is_selection else Selection(source, range(len(source)))
        )

    def __len__(self) -> int:
        return len(self.selection.indices)

    def __getitem__(self, number: Any) -> Any:
        selection = self.selection
        with disable_transform():
            graph = selection.source[selection.indices[number]]
        if selection.exclude_keys:
            graph = copy.copy(graph)
            for store, key in product(graph.stores, selection.exclude_keys):
                store.pop(key, None)
        check_untransformed(graph)
        return graph

    def is_static(self) -> bool:
        """Whether a second read of each graph returns the tensors of the first."""
        for number in range(len(self)):
            first = self[number]  # While it is alive, its addresses are not reused.
            if _get_tensor_identities(first) != _get_tensor_identities(self[number]):
                return False
        return True


def _get_tensor_identities(graph: Any) -> list[Any]:
    def get_identity(value: Any) -> Any:
        if type(value) is not torch.Tensor or value.layout != torch.strided:
            return value if isinstance(value, (int, float, str)) else id(value)
        version = value.is_inference() or value._version
        return value.data_ptr(), value.shape, value.stride(), version

    return [get_identity(value) for store in graph.stores for value in store.values()]


def as_graphs(data: Any, name: str = 'data') -> Graphs:
    data = unwrap_loader(data)
    if isinstance(data, DataLoader) and isinstance(data.dataset, IterableDataset):
        data = data.dataset
    if isinstance(data, DataLoader):
        graphs = Graphs(
            read_loader(data, 'val_mask' if name == 'val' else 'train_mask')
        )
    elif isinstance(data, (Data, HeteroData)):
        graphs = Graphs([data])
    elif isinstance(data, (list, tuple, Dataset)) and not isinstance(
        data, IterableDataset
    ):
        graphs = Graphs(data)
    elif (
        isinstance(data, Iterable)
        and not hasattr(data, 'shape')
        and not isinstance(data, (str, dict))
    ):
        with disable_transform():
            graphs = Graphs(list(data))
    else:
        check_data(data)
    if len(graphs) == 0:
        raise ValueError(
            f"'{name}' holds no graph. Pass a Data, or a dataset or loader with at "
            'least one'
        )
    if len(graphs) > 1 and isinstance(graphs[0], Batch):
        return Graphs([graph for batch in graphs for graph in batch.to_data_list()])
    return graphs


def collate_graphs(graphs: Sequence[Any]) -> Any:
    """One ``Batch``, whatever form the edges and masks of each graph have."""
    parts = list(map(normalize_edge_format, graphs))
    weighted = {
        s._key for part in parts for s in part.edge_stores if 'edge_weight' in s
    }
    first_stores = {store._key: store for store in parts[0].node_stores}
    for number, part in enumerate(parts):
        for store in part.edge_stores:
            store.pop('adj_t', None)
            store.edge_index = store.edge_index.long()
            if store._key in weighted:
                weight = store.get('edge_weight', torch.ones_like(store.edge_index[0]))
                store.edge_weight = weight.flatten() * 1.0
        for store in part.node_stores:
            _align_attributes(store, first_stores.get(store._key, store), number)
    shared = set.intersection(*(set(part.keys()) for part in parts))
    extra = {key for part in parts for key in part.keys()} - shared  # noqa: SIM118
    return Batch.from_data_list(parts, exclude_keys=list(extra))


def _align_attributes(store: Any, first: Any, number: int) -> None:
    if 'x' in store and 'x' in first:
        store.x = store.x.to_dense()
        if store.x.shape[1:] != first.x.shape[1:]:
            raise ValueError(
                f'{format_attribute_name(store, "x")} has {store.x.shape[1:].numel()} '
                'features in '
                f'graph {number}, '
                f'but {first.x.shape[1:].numel()} in the first. Give all graphs the '
                'same columns'
            )
    for key in {*store.keys()} ^ {*first.keys()}:
        if key in (*MASKS, 'x', 'y', 'edge_attr', 'edge_type', 'pos'):
            raise ValueError(
                f"Graph {number} and the first differ in having '{key}'. Set it on "
                'all graphs or on none'
            )
    for key in set(MASKS) & set(store.keys()):
        if (
            len(mask := torch.atleast_1d(torch.as_tensor(store[key]))) == 1
            and mask.dtype == torch.bool
        ):
            continue  # It selects the whole graph.
        mask = as_mask(
            key, store[key], store.num_nodes, store.get('y', store.get('x')).device
        )
        store[key] = mask.squeeze(1)


def merge_graphs(graphs: Sequence[Any]) -> Any:
    """Several graphs become one, side by side, with a ``batch`` vector."""
    return copy.copy(graphs[0]) if len(graphs) == 1 else collate_graphs(graphs)
