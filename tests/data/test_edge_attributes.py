"""The transform leaves all but the edges and their attributes as they are."""

import copy

import pytest
import torch
import torch_geometric.transforms as T
from helpers import (
    build_graph,
    build_quick_trainer,
    fit_quick_trainer,
    replace_attributes,
)
from torch.testing import assert_close
from torch_geometric.data import Batch
from torch_geometric.utils import add_self_loops, to_dense_adj


def test_link_labels_are_untouched(data, g2g):
    for options in (
        {},
        dict(split_labels=True),
        dict(add_negative_train_samples=False),
    ):
        split = T.RandomLinkSplit(**options)(data)[0]
        out = g2g(split)
        assert all(out[key].equal(split[key]) for key in split.keys() if 'label' in key)  # noqa: SIM118


def test_added_edges_have_no_id_and_no_features(data, g2g):
    data.e_id, data.bond = (
        torch.arange(data.num_edges),
        torch.ones(data.num_edges).long(),
    )
    out = g2g(data)
    is_kept = out.e_id >= 0
    assert data.edge_index[:, out.e_id[is_kept]].equal(out.edge_index[:, is_kept])
    assert not is_kept.all() and out.bond.equal(is_kept.long())


def test_follow_batch_follows(g2g):
    graphs = [build_graph(40, seed=seed) for seed in range(3)]
    graphs = [
        replace_attributes(g, edge_attr=torch.ones(g.num_edges, 2)) for g in graphs
    ]
    out = g2g(Batch.from_data_list(graphs, follow_batch=['edge_attr', 'x']))
    assert out.edge_attr_batch.equal(
        out.batch[out.edge_index[0]]
    ) and out.x_batch.equal(out.batch)
    assert out.edge_attr_ptr.diff().equal(out.edge_attr_batch.bincount())


def test_weights_are_multiplied_and_self_loops_stay(data):
    weight = 10.0 + data.edge_index.sum(0) % 3
    data.edge_index, data.edge_weight = add_self_loops(data.edge_index, weight, 99.0)
    data.e_id = torch.arange(data.num_edges)
    trainer = fit_quick_trainer(data, 'GAT')
    out = trainer.transform(data)
    given = data.edge_weight[out.e_id].where(out.e_id >= 0, data.edge_weight.median())
    assert_close(out.edge_weight, given * out.g2g_edge_factor)
    assert (
        out.edge_weight[out.edge_index[0] == out.edge_index[1]].tolist() == [99] * 120
    )
    sparse = T.ToSparseTensor(layout=torch.sparse_csr)(out)
    assert_close(trainer.predict(sparse), trainer.predict(data))


def test_parallel_edges_keep_their_attributes(data):
    data.edge_index = data.edge_index.repeat(1, 3)
    data.e_id = torch.arange(data.num_edges)
    trainer = build_quick_trainer('GIN')
    result, out = trainer.fit(data), trainer.transform(data)
    keys, out_keys = (g.edge_index[0] * 120 + g.edge_index[1] for g in (data, out))
    assert (
        out.e_id[out.e_id >= 0].sort()[0].equal(data.e_id[torch.isin(keys, out_keys)])
    )
    assert result.num_kept + result.num_added == out.num_edges
    assert result.num_kept + result.num_dropped == data.num_edges
    assert_close(trainer.predict(data), result.learned.out)


def test_a_mirrored_edge_has_the_attributes_of_its_original(data, g2g):
    data = data.edge_subgraph(data.edge_index[0] < data.edge_index[1])
    data.edge_weight = 1 + 9 * torch.rand(data.num_edges)
    data.edge_time = torch.randint(2000, 2020, (data.num_edges,))
    out = g2g(data)
    for value in (out.edge_weight, out.edge_time):
        matrix = to_dense_adj(out.edge_index, edge_attr=value)[0]
        assert matrix.equal(matrix.t())
    assert out.edge_time.max() == 2019


def test_edge_labels_are_reindexed_and_unknown_on_added_edges(data, g2g):
    data.y = data.e_id = torch.arange(data.num_edges)
    out = g2g(data)
    assert out.y.equal(out.e_id) and out.y.min() == -1


@pytest.mark.parametrize('is_weight', [False, True])
def test_added_edges_get_the_median_of_attributes_that_are_weights(data, is_weight):
    def forward(model, data):
        weight = data.edge_attr[:, 0] if is_weight else None
        return model(data.x, data.edge_index, weight)

    data.e_id, data.strength = torch.arange(data.num_edges), torch.rand(data.num_edges)
    data.edge_attr = torch.stack([data.strength + 1, data.strength - 0.5], 1)
    trainer = build_quick_trainer('GCN', forward=forward)
    result, out = trainer.fit(data), copy.deepcopy(trainer.transform)(data)
    median, is_added = data.strength.median(), out.e_id < 0
    assert out.strength[is_added].unique().tolist() == [median]
    assert out.edge_attr[is_added].unique(dim=0).tolist() == [
        [is_weight * (median + 1), 0]
    ]
    assert_close(trainer.predict(data), result.learned.out)


def test_nodes_appended_to_an_output_are_rejected(data, g2g):
    out = g2g(data)
    out.x = out.x.repeat(2, 1)
    with pytest.raises(ValueError, match='120 entries for 240 nodes'):
        g2g(out)
