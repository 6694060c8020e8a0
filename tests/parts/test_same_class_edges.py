import copy

import pytest
import torch
from helpers import (
    assert_same_graph,
    build_graph,
    build_quick_trainer,
    fit_quick_trainer,
    replace_attributes,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torch_geometric.data import Batch, Data
from torch_geometric.nn import GCN
from torch_geometric.utils import to_dense_adj

from torch_geometric_g2g import BilevelTrainer, G2GTransform
from torch_geometric_g2g.datasets import noisy_communities
from torch_geometric_g2g.parts.same_class_edges import _connect_same_class_nodes


@pytest.fixture(scope='module')
def same_class_transform():
    g2g = fit_quick_trainer(build_graph(label_share=0.8)).transform
    g2g.model.same_class.set(0.6)
    return g2g


def get_same_class_edges(out):
    return out.edge_index[:, (out.edge_weight - 0.598).abs() < 0.0021]


def test_same_class_edges_share_their_label_and_survive_a_save(
    same_class_transform, tmp_path
):
    data = build_graph(400)
    i, j = get_same_class_edges(out := same_class_transform(data))
    assert 2 * 400 < len(i) <= 6 * 400 and (data.y[i] == data.y[j]).float().mean() > 0.6
    same_class_transform.save(tmp_path / 'g2g.pt')
    assert_same_graph(G2GTransform.load(tmp_path / 'g2g.pt')(data), out)
    assert 2 * same_class_transform.scored_pairs(data).kept.sum() == out.num_edges


@settings(max_examples=3)
@given(st.integers(0, 10**6))
def test_same_class_edges_depend_on_neither_order_nor_batch(same_class_transform, seed):
    torch.manual_seed(seed)
    data, order = build_graph(150, seed=seed), torch.randperm(150)
    data = Data(data.x, data.edge_index)
    moved = Data(data.x[order], order.argsort()[data.edge_index])
    graphs = same_class_transform(Batch.from_data_list([moved, data])).to_data_list()
    a, b, alone = (
        to_dense_adj(g.edge_index, None, g.edge_weight, 150)[0]
        for g in (*graphs, same_class_transform(data))
    )
    assert_close(b, alone, atol=1e-4, rtol=0)
    assert_close(a, alone[order][:, order], atol=2e-3, rtol=0)


def test_identical_nodes_are_not_joined_by_their_ids():
    """Ids often follow the labels."""
    same = torch.zeros(400, dtype=torch.long)
    i, j = _connect_same_class_nodes(torch.ones(400, 2), same, same, (1, 2, 3))
    assert 0.4 < ((i < 200) == (j < 200)).float().mean() < 0.6


@pytest.mark.parametrize('options', [{}, dict(candidates=[]), dict(num_neighbors=0)])
def test_a_fit_adds_same_class_edges_only_beside_nearest_neighbors(options):
    data, g2g = build_graph(300, label_share=0.1), G2GTransform(**options)
    trainer = build_quick_trainer('GCN', g2g, fallback=True, epochs=40)
    result = trainer.fit(data)
    assert len(g2g.model.same_class.logit) == (not options)
    expected = result.learned if result.uses_learned else result.given
    actual = copy.deepcopy(trainer).predict(replace_attributes(data, y=None))
    assert_close(actual, expected.out, atol=1e-4, rtol=1e-4)


def test_inaccurate_predictors_add_no_same_class_edges():
    """Ridge regressions fail on 40 classes with 12 labels each."""
    data = noisy_communities(
        5000, num_classes=40, num_features=8, noise=0.7, separation=3.0, label_share=0.1
    )
    data.x = (data.x @ torch.randn(8, 32) / 6).tanh()
    trainer = BilevelTrainer(G2GTransform(), GCN(32, 64, 2, 40), seed=0, epochs=60)
    result = trainer.fit(data)
    assert result.learned.metric > result.given.metric + 0.1
