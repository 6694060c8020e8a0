"""A fit leaves the transform its outputs for the graphs that it has seen."""

import copy

import pytest
import torch
from helpers import (
    Graphs,
    assert_same_graph,
    build_graph,
    build_quick_trainer,
    fit_quick_trainer,
    replace_attributes,
)
from task_models import Pooled
from torch_geometric.utils import add_self_loops, dropout_edge

from torch_geometric_g2g.datasets import noisy_groups


def add_edge_attributes(graph):
    edge_index = add_self_loops(graph.edge_index.flip(1), num_nodes=3)[0]
    count = edge_index.size(1)
    return replace_attributes(
        graph,
        edge_index=edge_index,
        edge_attr=torch.rand(count, 2),
        edge_weight=torch.rand(count) + 0.1,
    )


def graph_labels(change=lambda graph: graph):
    graphs, trainer = (
        list(map(change, noisy_groups(20))),
        build_quick_trainer(Pooled(), epochs=2),
    )
    trainer.batch_size = 6
    trainer.fit(graphs[:16], val=graphs[16:])
    return trainer, graphs


def node_labels():
    graphs = [build_graph(40, seed=seed) for seed in range(3)]
    return fit_quick_trainer(graphs), graphs


@pytest.mark.parametrize(
    'make', [graph_labels, lambda: graph_labels(add_edge_attributes), node_labels]
)
def test_cached_outputs_equal_recomputed_ones(make, monkeypatch):
    trainer, graphs = make()
    expected = list(map(copy.deepcopy(trainer.transform), graphs))
    monkeypatch.delattr('torch_geometric_g2g.transform.predict_edges')
    for graph, fresh in zip(graphs, expected, strict=True):
        out = trainer.transform(graph)
        assert_same_graph(out, fresh, 1e-4)
        assert 'edge_attr' not in graph or out.edge_attr.equal(fresh.edge_attr)


def test_a_dataset_that_drops_edges_at_random_gets_no_stale_graph():
    def thinned(graph):
        edge_index, kept = dropout_edge(graph.edge_index, 0.3)
        return replace_attributes(
            graph, edge_index=edge_index, edge_attr=graph.edge_attr[kept]
        )

    class Checked(Pooled):
        def forward(self, x, edge_index, edge_attr, batch):
            if len(x) > 100:  # Not the probe's graph.
                gap = -(edge_index[0] - edge_index[1]).abs().float()
                assert edge_attr[:, 0].equal(gap * (edge_attr[:, 0] != 0))
            return super().forward(x, edge_index, batch)

    graphs = noisy_groups(30)
    for graph in graphs:
        graph.edge_attr = -graph.edge_index.diff(dim=0).abs().t().float()
    assert (
        build_quick_trainer(Checked(), epochs=3)
        .fit(Graphs(graphs, thinned))
        .uses_learned
    )
