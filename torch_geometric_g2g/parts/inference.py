"""Applies a G2G model to data, whether it is fitted, pre-trained or shared."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..data.input_graph import InputGraph
from ..data.pairs import Pairs, collect_observed_pairs
from ..ops.graph import Graph
from .candidates import Candidates
from .model import G2GModel
from .node_embeddings import NodeEmbeddings
from .pair_statistics import MIN_NODES
from .proposals import Proposal
from .retention import MIN_WEIGHT
from .scorer import as_weight

_NODES_PER_LOW_WEIGHT_NEIGHBOR = 30  # In a smaller graph, they would span its classes.


class ScoredGraph(NamedTuple):
    """Pairs of the nodes ``ids``, or of all nodes."""

    pairs: Pairs
    weight: Tensor
    kept: Tensor
    ids: Tensor | None = None


def split_independent_graphs(
    model: G2GModel, data: Any, graph: InputGraph
) -> Iterator[tuple[Any, InputGraph, Tensor | None]]:
    """After a fit, the whole input. Before one, each graph is described by itself
    alone, and comes with its nodes.
    """
    if model.schema is not None or graph.num_graphs == 1:
        yield data, graph, None
        return
    needs_data = not all(isinstance(p, Proposal) for p in model.proposals)
    for number, ids in enumerate(graph.graphs):
        if len(ids):
            yield (
                data.get_example(number) if needs_data else None,
                graph.subgraph(ids),
                ids,
            )


def score_candidates(model: G2GModel, candidates: Candidates) -> ScoredGraph:
    candidates, logits = model.score_candidates(candidates)
    weight = model.strength * as_weight(logits)
    return ScoredGraph(candidates.pairs, weight, model.retain_pairs(candidates, logits))


def _score_graph(model: G2GModel, embeddings: NodeEmbeddings, data: Any) -> ScoredGraph:
    found = score_candidates(model, model.build_candidates(embeddings, data))
    k = int(min(model.num_neighbors_beside_edges, model.max_added_per_node))
    if (
        model.schema is None
        and k
        and embeddings.settings.full_width
        and embeddings.build_neighbor_graph()
    ):
        k = min(3 * k, embeddings.graph.size // _NODES_PER_LOW_WEIGHT_NEIGHBOR)
        return _add_low_weight_pairs(
            found, embeddings, embeddings.find_imputed_neighbors(k)
        )
    return found


def _add_low_weight_pairs(
    found: ScoredGraph, embeddings: NodeEmbeddings, low_weight: Tensor
) -> ScoredGraph:
    """Without edges or labels, the scores of neighbours are noisy. Many low-weight
    ones average out the mistakes of the few that the scorer keeps.
    """
    pairs = embeddings.decode_pairs([found.pairs.keys, low_weight])
    keys = pairs.keys
    old, new = (
        torch.searchsorted(keys, part) for part in (found.pairs.keys, low_weight)
    )
    weight = found.weight.new_zeros(len(keys)).index_copy_(0, old, found.weight)
    kept = found.kept.new_zeros(len(keys)).index_copy_(0, old, found.kept)
    weight[new], kept[new] = weight[new].clamp_min(MIN_WEIGHT), True
    return ScoredGraph(pairs, weight, kept)


def _score_as_given(graph: InputGraph) -> ScoredGraph:
    keys, weight = collect_observed_pairs(graph, graph.edges)
    ones = torch.ones_like(weight)
    return ScoredGraph(Pairs.from_keys(graph, keys, (keys, weight)), ones, ones.bool())


def score_graphs(model: G2GModel, data: Any, graph: InputGraph) -> list[ScoredGraph]:
    if model.options.shared:
        graph_data = model.shared
        return [
            ScoredGraph(graph_data.get_pairs(graph), graph_data.weight, graph_data.kept)
        ]
    return [
        (
            _score_as_given(part)
            if model.schema is None and part.size < MIN_NODES
            else _score_graph(model, model.embed_nodes(part), graph_data)
        )._replace(ids=ids)
        for graph_data, part, ids in split_independent_graphs(model, data, graph)
    ]


def predict_edges(model: G2GModel, data: Any, graph: InputGraph) -> list[Graph] | None:
    """The graph of each relation, or ``None`` for the edges as they are given."""
    if model.options.shared:
        return model.shared.build_edges(graph, not model.keeps_given)
    if model.keeps_given:
        return model.build_control_edges(graph)
    if model.schema is not None:
        return model(model.build_candidates(model.embed_nodes(graph), data))

    is_small = graph.batch.bincount() < MIN_NODES
    if is_small.all():
        return None
    found = []
    for edges in graph.edges:
        edge_index = edges.edge_index[:, is_small[graph.batch[edges.edge_index[0]]]]
        found.append(
            [Graph(edge_index, edges.weight.new_ones(edge_index.size(1)), graph.size)]
        )
    for pairs, weight, kept, ids in score_graphs(model, data, graph):
        if pairs.size >= MIN_NODES:
            for parts, edges in zip(
                found, pairs[kept].to_graphs(weight[kept]), strict=True
            ):
                parts.append(
                    edges
                    if ids is None
                    else Graph(ids[edges.edge_index], edges.weight, graph.size)
                )
    return [
        Graph.union([part for part in parts if len(part.weight)] or parts)
        for parts in found
    ]
