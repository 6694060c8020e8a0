"""Infers the level of the labels, and builds that task."""

import copy
from typing import Any

import torch
from torch_geometric.data import Batch

from ..data.from_pyg import normalize_edge_format
from ..data.labels import find_labelled_store, get_label_matrix
from ..data.masks import check_disjoint, read_mask, read_masks, select_node_type
from ..parts.model import G2GModel
from ..utils.digest import compute_digest
from .base import Task
from .collate import MASKS, Graphs, as_graphs, collate_graphs, merge_graphs
from .context import Context
from .link import LinkTask
from .link_labels import has_link_labels
from .node import NodeTask
from .sample import SampleTask
from .sample_labels import find_label_store
from .shared import SharedTask

LEVELS = ('node', 'link', 'graph')
_MAX_INSPECTED_GRAPHS = 20


def _infer_level(graphs: Graphs, has_masks: bool) -> str:
    first = graphs[0]
    if has_link_labels(first) and not has_masks:
        return 'link'
    if 'y' not in first:
        return 'node'
    store = find_label_store(first)
    if not any(store is node_store for node_store in first.node_stores):
        return 'graph'
    some = [
        graphs[i]
        for i in range(0, len(graphs), 1 + len(graphs) // _MAX_INSPECTED_GRAPHS)
    ]
    stores = list(map(find_label_store, some))
    rows = [len(torch.atleast_1d(torch.as_tensor(s.y, device='cpu'))) for s in stores]
    per_node = rows == [store.num_nodes for store in stores]
    if len(graphs) == 1:
        per_graph = isinstance(first, Batch) and rows[0] == first.num_graphs
        per_node |= not per_graph
    else:
        per_graph = not per_node or set(rows) == {1}
    if per_node and per_graph:
        raise ValueError(
            "'data' has as many graphs as nodes, so 'y' may label either. Pass "
            "level='node' or level='graph' to BilevelTrainer"
        )
    return 'node' if per_node else 'graph'


def build_task(
    context: Context,
    model: G2GModel,
    level: str | None,
    data: Any,
    val: Any,
    masks: dict[str, Any],
    split: int | None,
) -> Task:
    graphs, val_part = as_graphs(data), None if val is None else as_graphs(val, 'val')
    has_masks = any(mask is not None for mask in masks.values())
    if val_part is not None and masks.get('val_mask') is not None:
        raise ValueError(
            "'val' and 'val_mask' both name the labels that select. Pass one"
        )
    if any(isinstance(mask, (dict, tuple)) for mask in masks.values()):
        selected = [select_node_type(graph, masks) for graph in graphs]
        graphs, masks = Graphs([graph for graph, _ in selected]), selected[0][1]
    level = level or _infer_level(graphs, has_masks)
    is_sampled = level == 'graph' or model.options.shared
    if context.model is None and (level != 'node' or is_sampled):
        raise ValueError(
            'The Laplacian spreads the node labels of one graph. For links, graph '
            "labels or 'shared=True', pass a model as 'inner'"
        )
    if level == 'link':
        if graphs.selection.repeats:
            raise ValueError(
                "fit cannot honour the weights of 'sampler' for links. Use 'loss'"
            )
        if has_masks or model.options.shared:
            raise ValueError(
                "Links take neither masks nor 'shared=True'. Pass the validation "
                "links as 'val'"
            )
        ratios = [
            part.selection.negative_ratio for part in (graphs, val_part or graphs)
        ]
        return LinkTask(
            context,
            model,
            merge_graphs(graphs),
            val_part and merge_graphs(val_part),
            ratios,
        )

    if is_sampled:
        graphs, val_part = (
            _unbatch_graphs(graphs),
            val_part and _unbatch_graphs(val_part),
        )
    elif context.batch_size and context.model is not None and len(graphs) > 1:
        is_sampled = not has_masks and not set(MASKS) & set(graphs[0].keys())
    if is_sampled:
        context.batch_size = context.batch_size or graphs.selection.batch_size
        kind = SharedTask if model.options.shared else SampleTask
        return kind(context, model, level, graphs, val_part, masks)
    if graphs.selection.repeats:
        raise ValueError(
            "fit cannot honour the weights of 'sampler' on all graphs at "
            "once. Pass 'batch_size' to BilevelTrainer and no masks, or weight 'loss'"
        )
    if val_part is None:
        task = NodeTask(context, model, merge_graphs(graphs), masks, split)
    else:
        task = _build_task_with_validation(
            context, model, graphs, val_part, masks, split
        )
    task.is_union = len(graphs) > 1
    return task


def _unbatch_graphs(graphs: Graphs) -> Graphs:
    is_batch = len(graphs) == 1 and isinstance(graphs[0], Batch)
    return Graphs(graphs[0].to_data_list()) if is_batch else graphs


def _compute_structure_digest(data: Any) -> int:
    data = normalize_edge_format(data)
    return compute_digest(
        [s.get('x') for s in data.node_stores], [s.edge_index for s in data.edge_stores]
    )


def _build_task_with_validation(
    context: Context,
    model: G2GModel,
    graphs: Graphs,
    val_part: Graphs,
    masks: dict[str, Any],
    split: int | None,
) -> NodeTask:
    """The labels of ``val`` are those in its ``val_mask``, or else all that are not
    in its ``test_mask``.
    """
    data, val, cpu = merge_graphs(graphs), merge_graphs(val_part), torch.device('cpu')
    store, other = find_labelled_store(data), find_labelled_store(val)
    y, other_y = get_label_matrix(store).cpu(), get_label_matrix(other).cpu()
    selects = torch.ones(len(other_y), dtype=torch.bool, device=cpu)
    if 'val_mask' in other:
        selects = read_mask('val.val_mask', other.val_mask, len(other_y), split, cpu)
    if 'test_mask' in other:
        test = read_mask('val.test_mask', other.test_mask, len(other_y), split, cpu)
        if 'val_mask' in other:
            check_disjoint({'val.val_mask': selects, 'val.test_mask': test})
        selects = selects & ~test
    unmasked = copy.copy(store)
    unmasked.pop('val_mask', None)
    if masks['inner_mask'] is None and not set(MASKS) & set(store.keys()):
        unmasked.train_mask = torch.ones(len(y), dtype=torch.bool, device=cpu)
    found = read_masks(unmasked, masks, split, cpu)
    if 'data.train_mask' in found:
        found['inner_mask'] = found.pop('data.train_mask')

    if _compute_structure_digest(data) == _compute_structure_digest(val):
        trains = torch.stack(list(found.values())).any(0)
        if (selects & trains).any():
            raise ValueError(
                "'val' is the graph of 'data', and its labels include training nodes. "
                "Give it a 'val_mask' without them"
            )
        store.y = other_y.where(selects[:, None], y)
        return NodeTask(context, model, data, {**found, 'val_mask': selects}, None)
    if context.model is None:
        raise ValueError(
            "The Laplacian cannot spread labels to another graph. Pass 'val_mask' "
            "in place of 'val'"
        )
    parts = [
        copy.copy(graph)
        for graph in (*_unbatch_graphs(graphs), *_unbatch_graphs(val_part))
    ]
    for store in (store for part in parts for store in part.node_stores):
        for key in MASKS:
            store.pop(key, None)
    found = {name: torch.cat([mask, selects & False]) for name, mask in found.items()}
    found['val_mask'] = torch.cat([selects.new_zeros(len(y)), selects])
    return NodeTask(context, model, collate_graphs(parts), found, None, len(y))
