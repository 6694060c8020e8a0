"""The learned edges with gradients, for a user's own training loop."""

from typing import Any

import torch

from .data.labels import read_training_labels
from .data.to_pyg import build_output_edges, replace_edges
from .output_cache import OutputCache
from .parts.metadata import Metadata
from .parts.model import G2GModel
from .utils.digest import compute_digest
from .utils.module_state import compute_state_digest


def compute_learned_edges(
    model: G2GModel, cache: OutputCache, data: Any
) -> tuple[Any, Any]:
    """``data`` has edge lists. The first call adapts a model that has had no fit."""
    if model.options.shared:
        raise ValueError(
            'A shared graph is learned from all samples. Use BilevelTrainer.fit'
        )
    is_new = model.schema is None
    with torch.autocast(model.strength.device.type, enabled=False):
        if is_new:
            model.metadata = Metadata()
            labels = read_training_labels(data, graph := model.read(data, refit=True))
            model.adapt(graph, 0, 0 if labels is None else len(labels[0]), redraw=False)
        key = cache.compute_key(
            model,
            data,
            compute_digest(
                'candidates',
                compute_state_digest(model.spaces),
                compute_state_digest(model.sampler),
            ),
        )
        if is_new or (stored := cache.get(key)) is None:
            graph = model.read(data)
            stored = graph, model.build_candidates(model.embed_nodes(graph), data)
            cache.put(key, stored, len(stored[1]))
        graph, candidates = stored
        if is_new:
            if labels is not None:
                model.scoring.fit_predictors(candidates, labels)
            model.scoring.calibrate(candidates)
        out, factors = replace_edges(
            data,
            build_output_edges(
                data, graph, model(candidates), loops=model.metadata.is_relative
            ),
        )
    found = {
        s._key: (
            s.edge_index,
            factor * s.get('edge_weight', 1) if model.metadata.is_relative else factor,
        )
        for s, factor in zip(out.edge_stores, factors, strict=True)
    }
    if None in found:
        return found[None]
    return {k: v[0] for k, v in found.items()}, {k: v[1] for k, v in found.items()}
