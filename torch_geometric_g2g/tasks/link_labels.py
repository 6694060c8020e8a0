"""Reads labelled pairs in the forms that ``RandomLinkSplit`` gives, and hides them."""

import copy
from itertools import product
from typing import Any

import torch
from torch import Tensor

from ..data.edge_attributes import find_edge_attributes, reindex_edge_attribute
from ..data.from_pyg import check_index, format_attribute_name
from ..data.input_graph import InputGraph
from ..data.objective import Kind

_FORMS = ('edge_label', 'pos_edge_label', 'neg_edge_label')
_MIN_NEGATIVE_SHARE = 0.05


def has_link_labels(data: Any) -> bool:
    return any(f'{form}_index' in data for form in _FORMS)


def read_links(data: Any) -> tuple[int, Tensor, Tensor]:
    """Returns the index of the labelled relation, its pairs, and their labels
    ``[n, T]``. Positive pairs come before negative ones that are stored apart.
    """
    found = [n for n, store in enumerate(data.edge_stores) if has_link_labels(store)]
    if not found:
        raise ValueError(
            "'data.edge_label_index' is missing. Set it to the pairs to predict"
        )
    if len(found) > 1:
        keys = ', '.join(repr(data.edge_stores[n]._key) for n in found)
        raise ValueError(
            f"The edge types {keys} all have 'edge_label_index'. Keep it on one"
        )
    store, pairs, labels = data.edge_stores[found[0]], [], []
    for form in _FORMS:
        if (index := store.get(f'{form}_index')) is None:
            continue
        check_index(data, store, f'{form}_index')
        y = store.get(form, torch.full_like(index[0], form != 'neg_edge_label'))
        if len(y) != index.size(1):
            raise ValueError(
                f'{format_attribute_name(store, form)} has {len(y)} labels for '
                f'{index.size(1)} pairs'
            )
        pairs.append(index.long())
        labels.append(y.reshape(len(y), y.shape[1:].numel()))
    return found[0], torch.cat(pairs, 1), torch.cat(labels)


def merge_link_labels(y: Tensor, val_y: Tensor | None, kind: Kind | None) -> Tensor:
    """Concatenates training and validation labels, with 0 for a negative pair."""
    if val_y is not None and len(val_y) == 0:
        raise ValueError(
            "'val' has no labelled pair. Split with num_val > 0, or omit 'val'"
        )
    if val_y is not None and len(y) and not val_y.is_floating_point():
        top, val_top = int(y.nan_to_num().max()), int(val_y.max())
        if val_top == top + 1 and (val_y == 0).all(1).any():
            raise ValueError(
                f"'edge_label' is at most {top} in 'data', but {val_top} in 'val'. "
                'RandomLinkSplit adds 1 to the labels of each split that gets negative '
                'pairs: use add_negative_train_samples=True, or neg_sampling_ratio=0'
            )
    y = y if val_y is None else torch.cat([y, val_y])
    values = y[~y.isnan()]
    if kind == 'regression' or not y.dtype.is_signed or not (values.abs() == 1).all():
        return y
    negative_count = int((values < 0).sum())
    if 0 < negative_count < _MIN_NEGATIVE_SHARE * len(values):
        raise ValueError(
            f"'edge_label' is 1 apart from {negative_count} value(s) of -1, which may "
            'mean negative or unknown. Use 0 for negative and NaN for unknown'
        )
    return y.clamp_min(0)


def select_links(data: Any, mask: Tensor) -> Any:
    """Keeps the pairs that ``mask`` marks, in the order of :func:`read_links`."""
    out = copy.copy(data)
    for store, form in product(out.edge_stores, _FORMS):
        if (index := store.get(f'{form}_index')) is not None:
            rows, mask = mask.tensor_split([index.size(1)])
            store[f'{form}_index'] = index[:, rows]
            if form in store:
                store[form] = store[form][rows]
    return out


def remove_link_labels(data: Any) -> Any:
    out = copy.copy(data)
    for store in out.edge_stores:
        for form in _FORMS:
            store.pop(form, None), store.pop(f'{form}_index', None)
    return out


class PairEncoder:
    """Encodes each pair as an integer. Where both ends have one type and the graph has
    no direction, a pair is the same as its reverse.
    """

    def __init__(self, data: Any, store: int, directed: bool) -> None:
        key = data.edge_stores[store]._key
        self.store, self.is_symmetric = (
            store,
            not directed and (key is None or key[0] == key[2]),
        )

    def __call__(self, pairs: Tensor) -> Tensor:
        i, j = pairs.long()
        return (
            (i.minimum(j) << 31) + i.maximum(j) if self.is_symmetric else (i << 31) + j
        )

    def remove_pairs(self, data: Any, graph: InputGraph, pairs: Tensor) -> Any:
        """A copy of ``data`` whose labelled relation, and its mirror, lack
        ``pairs``.
        """
        out, hidden, flips = copy.copy(data), self(pairs), {self.store: False}
        for relation_group in graph.relation_groups:
            if relation_group.mirror is not None:
                both = {
                    graph.relations[n].store
                    for n in (relation_group.relation, relation_group.mirror)
                }
                flips.update(
                    dict.fromkeys(
                        both - {self.store} if self.store in both else (), True
                    )
                )
        for number, flip in flips.items():
            old, store = data.edge_stores[number], out.edge_stores[number]
            keys = self(old.edge_index.flip(0) if flip else old.edge_index)
            kept = (~torch.isin(keys, hidden)).nonzero()[:, 0]
            for name in {
                *find_edge_attributes(data, old),
                *{'edge_weight'} & set(old.keys()),
            }:
                store[name] = reindex_edge_attribute(
                    name, old[name], kept, data.__cat_dim__(name, old[name], old)
                )
            store.edge_index = old.edge_index[:, kept]
        return out
