"""Applies a trained inner learner to transformed data."""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..bilevel.distributed import resolve_device
from ..data.from_pyg import get_device, normalize_edge_format, read_graph
from ..data.labels import (
    find_labelled_store,
    get_label_matrix,
    mask_labels,
    read_labels,
)
from ..data.masks import read_mask
from ..data.to_pyg import split_weights
from ..learners.laplacian import LaplacianRegInner
from ..learners.laplacian_learner import LaplacianLearner
from ..ops.graph import Graph
from ..tasks.link_labels import has_link_labels, read_links, remove_link_labels
from ..weighting.edge_weighted import build_model_inputs, build_plan
from ..weighting.fast import receptive_field
from ..weighting.inputs import Inputs, cast_for_model, get_model_device
from ..weighting.probe import build_runnable_sample, find_stack
from ..weighting.readout import Readout, find_output_tensors
from ..weighting.replica import clone_model
from ..weighting.runner import Plan, Runner
from ..weighting.signature import SignatureCaller
from .settings import Settings, build_inner_schedule


def propagate_labels(
    settings: Settings, laplacian: LaplacianRegInner, data: Any, mask: Any
) -> Tensor:
    transform, data = settings.transform, normalize_edge_format(data)
    graph = read_graph(
        data,
        transform.model.strength.to(resolve_device(settings.device)),
        sort_types=transform.model.metadata.is_canonical,
    )
    names, schema, readout = (
        [t.name for t in graph.node_types],
        transform.model.schema,
        transform.model.metadata.readout,
    )
    name = (
        readout.key or schema.node_types[readout.store][0]
        if schema and readout
        else None
    )
    number = names.index(name if name in names else find_labelled_store(data)._key)
    kind = graph.node_types[number]
    if mask is None:
        objective, nodes, y = laplacian.get_cached_labels(graph, number)
    else:
        allowed = read_mask('mask', mask, kind.stop - kind.start, None, graph.device)
        labels = get_label_matrix(find_labelled_store(data)).to(graph.device)
        objective, y, usable = read_labels(
            labels, allowed, laplacian.kind or settings.task, None
        )
        objective.columns = torch.cat(
            [objective.columns, laplacian.columns.to(graph.device)]
        ).unique()
        nodes, y = usable.nonzero()[:, 0] + kind.start, y[usable]
    learner = LaplacianLearner(laplacian, build_inner_schedule(settings))
    edges, is_centered = Graph.union(graph.edges), laplacian.is_centered
    out = learner.propagate(objective, edges, nodes, y, is_centered=is_centered)
    return out[kind.start : kind.stop]


def run_model(
    settings: Settings, model: nn.Module, data: Any, mask: Any, plans: dict[Any, Plan]
) -> Tensor:
    """``plans`` keeps what the probe found from call to call."""
    readout, device = (
        settings.transform.model.metadata.readout,
        get_model_device(model, get_device(data)),
    )
    listed, weights = split_weights(copy.copy(data).to(device))
    visible = None if mask is None else {find_labelled_store(listed)._key: mask}
    listed, pairs = mask_labels(listed, visible), None
    if (readout.level == 'link') if readout else has_link_labels(listed):
        store, pairs, _ = read_links(listed)
        listed = remove_link_labels(listed)
        listed.edge_stores[store].edge_label_index = pairs
        readout = readout and _match_edge_type(readout, listed, store)
    forward = settings.forward or SignatureCaller(model, set(listed.keys()))
    inputs = build_model_inputs(model, listed, weights)
    key = (id(model), id(settings.forward), *sorted(listed.keys()))
    if key not in plans:
        plans[key] = build_plan(model, forward, inputs)
    if (
        settings.transform.keeps_given
        and 'adj_t' in data
        and any(w is not None and (w != 1).any() for w in weights)
    ):
        bare = mask_labels(data, visible).to(device)
        bare.apply(lambda x: cast_for_model(model, 'x', x), 'x')
        inputs = Inputs(bare, [])
    if (
        pairs is None
        and sum(len(g.weight) for g in inputs.graphs) > receptive_field.MAX_EDGES
    ):
        # The search for a stack moves running statistics, so it gets a copy.
        runner = Runner(clone_model(model), plans[key])
        sample = build_runnable_sample(model, forward, inputs.data, device)
        inputs = inputs.split_by_layer(find_stack(runner, forward, sample))
    out = Runner(model, plans[key])(forward, inputs, training=False)
    readout = readout or _infer_readout(out, listed, pairs)
    rows = readout.get_rows(out, pairs)
    return (
        rows.reshape(-1, readout.width)
        if readout.width and not readout.is_flat
        else rows
    )


def _match_edge_type(readout: Readout, data: Any, store: int) -> Readout:
    """The pairs may be stored under another edge type than in the fit."""
    key, node_types = data.edge_stores[store]._key, {s._key for s in data.node_stores}
    if key is None:
        return readout
    if readout.target_path is None:
        if readout.key is not None and tuple(readout.key) != key:
            raise ValueError(
                f"'edge_label_index' is stored under {key!r}, but the model was fitted "
                f'to score {tuple(readout.key)!r}. Store the pairs there'
            )
        return readout
    source, target = (
        [node_type if step in node_types else step for step in path]
        for path, node_type in zip(
            (readout.path, readout.target_path), key[::2], strict=True
        )
    )
    return replace(readout, path=source, target_path=target)


def _infer_readout(out: Any, data: Any, pairs: Tensor | None) -> Readout:
    """For a model that was not fitted with this transform."""
    found = find_output_tensors(out)
    if pairs is not None and len(found[0][1]) != pairs.size(1):
        key = data.edge_stores[read_links(data)[0]]._key
        ends = [[kind] for kind in key[::2]] if key else [found[0][0]] * 2
        return Readout('link', ends[0], target_path=ends[1])
    if isinstance(out, dict) and len(data.node_stores) > 1:
        return Readout(path=[find_labelled_store(data)._key])
    return Readout(path=found[0][0])
