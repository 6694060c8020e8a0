"""The output is a function of the graph."""

import copy

import pytest
import torch
from helpers import (
    assert_same_graph,
    build_graph,
    build_quick_trainer,
    replace_attributes,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from task_models import Pooled
from torch.testing import assert_close
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.utils import to_dense_adj

from torch_geometric_g2g import G2GTransform
from torch_geometric_g2g.datasets import noisy_groups, noisy_relations

seeds = given(st.integers(0, 10**6))


def to_matrix(data):
    return to_dense_adj(data.edge_index, None, data.edge_weight, data.num_nodes)[0]


@settings(max_examples=3)
@seeds
def test_node_order_does_not_matter_with_tied_similarities(seed):
    torch.manual_seed(seed)
    data = Data((torch.rand(200, 12) < 0.15).float(), build_graph(200).edge_index)
    order, g2g = torch.randperm(200), G2GTransform.pretrained()
    permuted = Data(data.x[order], order.argsort()[data.edge_index])
    expected = to_matrix(g2g(data))[order][:, order]
    assert_close(to_matrix(g2g(permuted)), expected, atol=1e-3, rtol=0)


@settings(max_examples=2)
@seeds
def test_batch_and_cache_do_not_matter_with_identical_nodes(seed):
    torch.manual_seed(seed)
    graphs = [
        Data(torch.eye(6)[torch.randint(5, (12 + n,))], y=torch.tensor([n % 2]))
        for n in range(24)
    ]
    trainer = build_quick_trainer(Pooled(), outer_steps=2, epochs=2)
    trainer.fit(graphs)
    uncached = copy.deepcopy(trainer.transform)
    batch = uncached(Batch.from_data_list(graphs)).to_data_list()
    for graph, in_batch in zip(graphs, batch, strict=True):
        assert_same_graph(trainer.transform(graph), uncached(graph), 1e-3)
        assert_same_graph(in_batch, uncached(graph), 1e-3)


@pytest.mark.parametrize('is_fitted', [False, True])
@pytest.mark.parametrize('dtype', [torch.float64, torch.int64])
def test_a_large_offset_does_not_matter(data, is_fitted, dtype, tmp_path):
    def transform(offset):
        graph = replace_attributes(data, x=(100 * data.x).to(dtype) + offset)
        g2g = G2GTransform.pretrained()
        if is_fitted:
            build_quick_trainer(transform=g2g).fit(graph)
        g2g.save(tmp_path / 'g2g.pt')
        return to_matrix(G2GTransform.load(tmp_path / 'g2g.pt')(graph))

    assert_close(transform(1_700_000_000), transform(0), atol=1e-2, rtol=0)


def test_the_order_of_node_and_edge_types_does_not_matter():
    data, reordered = noisy_relations(120), HeteroData()
    data['author'].x = torch.randn(data['author'].num_nodes, 5)
    for key, store in [*data.node_items()[::-1], *data.edge_items()[::-1]]:
        reordered[key].update(store.to_dict())
    trainers = [build_quick_trainer(), build_quick_trainer()]
    trainers[0].fit(data), trainers[1].fit(reordered)
    pretrained = G2GTransform.pretrained()
    for expected, actual in [
        (pretrained(data), pretrained(reordered)),
        (trainers[0].transform(data), trainers[0].transform(reordered)),
        (trainers[0].transform(data), trainers[1].transform(reordered)),
    ]:
        for key in data.edge_types:
            assert_same_graph(actual[key], expected[key], 1e-3)
    assert_close(
        trainers[1].predict(data), trainers[0].predict(data), atol=1e-3, rtol=0
    )


def test_edgeless_graphs_among_others_stay_edgeless_in_the_control():
    graphs = noisy_groups(20)
    graphs[::2] = [
        replace_attributes(g, edge_index=g.edge_index[:, :0]) for g in graphs[::2]
    ]
    trainer = build_quick_trainer(Pooled(), outer_steps=1, epochs=3)
    assert trainer.baseline(graphs).out.equal(trainer.fit(graphs).given.out)
    trainer.transform.keeps_given.fill_(True)
    assert trainer.transform(graphs[0]).num_edges == 0
