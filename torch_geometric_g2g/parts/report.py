"""The scores of pairs, in the numbering and by the relations of the user's data."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..data.input_graph import InputGraph
from ..data.pairs import Pairs, collect_observed_pairs
from .inference import score_graphs, split_independent_graphs
from .model import G2GModel
from .node_embeddings import isin_sorted
from .prior import Evidence
from .scorer import PairScorer


class ScoredPairs(NamedTuple):
    """Every pair that the transform considered, once. Without a direction, the
    lower node id is first.
    """

    #: The pairs :obj:`[2, P]`.
    edge_index: Tensor
    #: Their learned weights :obj:`[P]`, as factors on any given ones.
    weight: Tensor
    #: Whether the input joins the pair.
    observed: Tensor
    #: Whether the transform's output does.
    kept: Tensor


class Audit(NamedTuple):
    """The observed pairs, once each, most suspicious first."""

    #: The pairs :obj:`[2, P]`.
    edge_index: Tensor
    #: From 0 to 1, for each. It ranks pairs, and is no calibrated probability.
    suspicion: Tensor


_Part = tuple[Pairs, Tensor | None, list[Tensor]]


def _group_by_relation(
    graph: InputGraph,
    parts: list[_Part],
    make: Callable[..., Any],
    device: torch.device,
) -> Any:
    """One result for a plain graph, and else one for each relation."""
    ends = torch.cat(
        [p.edge_index if ids is None else ids[p.edge_index] for p, ids, _ in parts], 1
    )
    relation_group = torch.cat([pairs.relation_group for pairs, _, _ in parts])
    columns = [
        torch.cat(column)
        for column in zip(*(values for _, _, values in parts), strict=True)
    ]
    out = {}
    for number, group in enumerate(graph.relation_groups):
        for entry_index, index in (
            (group.relation, ends),
            (group.mirror, ends.flip(0)),
        ):
            if entry_index is not None:
                relation, mask = graph.relations[entry_index], relation_group == number
                starts = ends.new_tensor(
                    [[graph.node_types[end].start] for end in relation.ends]
                )
                values = [
                    index[:, mask] - starts,
                    *(column[mask] for column in columns),
                ]
                out[relation.key] = make(*(value.to(device) for value in values))
    return out[None] if graph.is_plain else out


def _is_observed(graph: InputGraph, pairs: Pairs) -> Tensor:
    """Unlike ``pairs.observed``, without imputed neighbours."""
    return isin_sorted(collect_observed_pairs(graph, graph.edges)[0], pairs.keys)


def _get_scored_graph(
    graph: InputGraph, pairs: Pairs, ids: Tensor | None
) -> InputGraph:
    if ids is None and pairs.size == graph.size:
        return graph
    return graph.subgraph(graph.graphs[0] if ids is None else ids)


def build_scored_pairs(
    model: G2GModel, data: Any, graph: InputGraph, device: torch.device
) -> Any:
    parts: list[_Part] = []
    for pairs, weight, kept, ids in score_graphs(model, data, graph):
        observed = _is_observed(_get_scored_graph(graph, pairs, ids), pairs)
        if model.keeps_given:
            kept = (
                pairs.observed > 0
                if graph.is_plain and not model.metadata.has_given_edges
                else observed
            )
        parts.append((pairs, ids, [weight, observed, kept]))
    return _group_by_relation(graph, parts, ScoredPairs, device)


def build_audit(
    model: G2GModel, data: Any, graph: InputGraph, device: torch.device
) -> Any:
    scorer, parts = model.scorer, []
    if isinstance(scorer, PairScorer) and isinstance(
        features := scorer.features, Evidence
    ):
        for part_data, part, ids in split_independent_graphs(model, data, graph):
            candidates = model.build_candidates(model.embed_nodes(part), part_data)
            observed = candidates[_is_observed(part, candidates.pairs)]
            logits = features.audit(observed, features.embed(candidates))
            parts.append((observed.pairs, ids, [logits]))
    else:
        for pairs, weight, _, ids in score_graphs(model, data, graph):
            mask = _is_observed(_get_scored_graph(graph, pairs, ids), pairs)
            parts.append((pairs[mask], ids, [-weight[mask].logit(1e-7)]))

    def rank_edges(edge_index: Tensor, logits: Tensor) -> Audit:
        logits, order = logits.sort(descending=True, stable=True)
        return Audit(edge_index[:, order], logits.sigmoid())

    return _group_by_relation(graph, parts, rank_edges, device)
