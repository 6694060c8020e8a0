"""Reads the labels that a fit may use, and infers the task."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import HeteroData

from .edge_attributes import get_unknown_label
from .from_pyg import format_attribute_name
from .input_graph import InputGraph
from .masks import as_mask, read_mask
from .objective import Kind, Objective

_MAX_FLOAT_CLASS = 100


def find_labelled_store(data: Any) -> Any:
    """The storage of the one node type that has ``y``."""
    found = [store for store in data.node_stores if store.get('y') is not None]
    if len(found) > 1:
        raise ValueError(
            f'The node types {", ".join(repr(store._key) for store in found)} all '
            "have 'y'. Keep it on the one whose labels are to be predicted"
        )
    if not found and isinstance(data, HeteroData):
        raise ValueError(
            f'None of the node types {", ".join(map(repr, data.node_types))} has '
            "'y'. Set it on the one whose labels are to be predicted"
        )
    if not found:
        raise ValueError("'data.y' is missing. Set it to one label for each node")
    return found[0]


def get_label_matrix(store: Any) -> Tensor:
    """Returns ``y`` as ``[N, T]``."""
    y = (
        store.y
        if isinstance(store.y, Tensor)
        else torch.as_tensor(store.y, device='cpu')
    )
    if y.dim() == 0 or len(y) != store.num_nodes:
        raise ValueError(
            f'{format_attribute_name(store, "y")} has the shape {list(y.shape)} for '
            f'{store.num_nodes} nodes. Give each node a label, with -1 or NaN where it '
            'is unknown. Graph-level labels need a dataset of several graphs'
        )
    return y.detach().reshape(len(y), -1)


def _infer_kind(y: Tensor, is_float: bool, width: int | None) -> Kind:
    """Each row of ``y`` has an entry that is not NaN. ``width`` is the model's."""
    values = y[~y.isnan()]
    if (values != values.round()).any():
        return 'regression'
    binary = bool((values.abs() <= 1).all())
    if y.size(1) > 1:
        is_known = y >= 0
        is_complete, positives = is_known.all(1), (y == 1).sum(1)
        one_hot = (
            binary
            and 2 * is_complete.sum() > is_known.any(1).sum()
            and (positives[is_complete] == 1).all()
            and (positives <= 1).all()
        )
        return 'classification' if one_hot else 'multilabel' if binary else 'regression'
    if width == 1:
        return (
            'multilabel' if binary else 'regression' if is_float else 'classification'
        )
    if width is not None or not is_float:
        return 'classification'
    # Whole numbers stored as floats, as NaN for unknown labels requires.
    few = len(y.unique()) <= max(len(y) // 2, 2)
    classes = (
        few and y.min() >= -1 and y.max() < min(_MAX_FLOAT_CLASS, 2 * len(y.unique()))
    )
    return 'classification' if classes else 'regression'


def read_labels(
    y: Tensor,
    allowed: Tensor,
    kind: Kind | None,
    width: int | None,
    name: str = 'data.y',
) -> tuple[Objective, Tensor, Tensor]:
    """Returns the objective, the labels, and the mask of the allowed rows with a
    known label. Unknown entries of those rows are NaN, and all other rows are 0.
    ``name`` is the attribute that holds ``y``.
    """
    # Not every device has double precision, and few labels need it.
    values = y[allowed].to(torch.promote_types(y.dtype, torch.float32))
    known = ~values.isnan().all(1)
    if values.isinf().any():
        raise ValueError(f"'{name}' has infinite labels. Use NaN for unknown ones")
    if not known.any():
        raise ValueError(
            f"'{name}' is NaN for every example in the masks. Select labelled ones"
        )
    kind = kind or _infer_kind(values[known], y.is_floating_point(), width)
    if kind != 'regression':
        values = values.where(values >= 0, torch.nan)
        known = ~values.isnan().all(1)
        if values.nan_to_num().frac().any():
            raise ValueError(
                f"'task' is {kind!r}, but '{name}' has fractions. Use task='regression'"
            )
    if kind == 'classification':
        values = values.nan_to_num()
        if values.size(1) > 1:
            known &= values.any(1)
        values = values.argmax(1) if values.size(1) > 1 else values[:, 0].long()
        columns = values[known].unique()
    else:
        columns = torch.arange(values.size(1), device=y.device)
    values = values[known]
    if kind != 'regression' and len(values[~values.isnan()].unique()) < 2:
        raise ValueError(
            f"'{name}' has fewer than two classes in the masks. "
            'Negative labels count as unknown: number classes from 0'
        )
    _check_width(name, kind, int(columns[-1]) + 1, width)

    usable = allowed.masked_scatter(allowed, known)
    labels = values.new_zeros(len(y), *values.shape[1:])
    labels[usable] = values
    objective = Objective(kind, columns, has_missing=bool(values.isnan().any()))
    return objective, labels, usable


def _check_width(name: str, kind: Kind, required: int, width: int | None) -> None:
    if (
        width is None
        or width == required
        or (width > required and kind == 'classification')
    ):
        return
    reason = (
        f"'{name}' has the class {required - 1}, and output column c is class c"
        if kind == 'classification'
        else f"'{name}' has {required} column(s) for {kind}"
    )
    hint = (
        ", or pass task='regression'" if width == 1 and kind == 'classification' else ''
    )
    raise ValueError(
        f"The output of 'inner' has {width} column(s), but {reason}. "
        f'Build the model with out_channels={required}{hint}'
    )


def mask_labels(data: Any, visible: dict[Any, Tensor] | None = None) -> Any:
    """Returns a shallow copy whose ``y`` is -1 or NaN, except in the rows that
    ``visible`` marks for a node type. By default those are ``train_mask``.
    """
    out = copy.copy(data)
    for store in out.stores:
        if not isinstance(y := store.get('y'), Tensor):
            store.pop('y', None)
            continue
        mask = store.get('train_mask') if visible is None else visible.get(store._key)
        store.y = torch.full_like(y, get_unknown_label(y.dtype))
        if mask is not None and y.dim() > 0 and len(y) == store.num_nodes:
            # Of several splits, only the labels that train in all are visible.
            rows = as_mask('train_mask', mask, len(y), y.device).all(1)
            store.y[rows] = y[rows]
    return out


def read_training_labels(
    data: Any, graph: InputGraph
) -> tuple[Tensor, Tensor, bool] | None:
    """The nodes of ``train_mask`` and their targets, and whether those are classes."""
    for store, kind in zip(data.node_stores, graph.node_types, strict=True):
        if 'y' in store and 'train_mask' in store:
            mask = read_mask(
                'data.train_mask', store.train_mask, store.num_nodes, None, graph.device
            )
            objective, y, usable = read_labels(
                get_label_matrix(store).to(graph.device), mask, None, None
            )
            nodes = usable.nonzero()[:, 0] + kind.start
            return (
                nodes,
                objective.to_targets(y[usable]),
                objective.kind == 'classification',
            )
    return None
