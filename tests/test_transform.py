import copy
import pickle

import pytest
import torch
from helpers import (
    assert_same_graph,
    build_graph,
    build_quick_trainer,
    fit_quick_trainer,
    replace_attributes,
)
from hypothesis import given
from hypothesis import strategies as st
from models import IN
from torch.testing import assert_close
from torch_geometric.data import Batch, Data
from torch_geometric.utils import degree, is_undirected, to_dense_adj

from torch_geometric_g2g import G2GTransform

PAPER = dict(
    pair_features=False, num_neighbors=0, num_samples=40, retain='graph', top_k=60
)
CONFIGS = [{}, PAPER, dict(num_samples=30, top_k=3), dict(complete=True, top_k=None)]
every_config = pytest.mark.parametrize('config', CONFIGS)


def trained(data, **config):
    return fit_quick_trainer(data, transform=G2GTransform(**config)).transform


def dense(data):
    return to_dense_adj(data.edge_index, None, data.edge_weight, data.num_nodes)[0]


def test_before_training_it_returns_the_observed_edges():
    data = Data(
        edge_index=torch.tensor([[1, 0, 1, 2, 2], [0, 1, 0, 2, 0]]),
        edge_weight=torch.tensor([2, 8, 4, 1, 0]),
        edge_attr=torch.arange(5),
        num_nodes=3,
    )
    out = G2GTransform()(data)
    for key in ('edge_index', 'edge_weight', 'edge_attr'):
        assert out[key].equal(data[key])


@every_config
@pytest.mark.parametrize('edges', ['undirected', 'directed', 'none'])
def test_output_is_canonical(data, config, edges):
    one_way = data.edge_index[:, data.edge_index[0] < data.edge_index[1]]
    data.edge_index = {
        'undirected': data.edge_index,
        'directed': one_way,
        'none': None,
    }[edges]
    out = trained(data, **config)(data)
    assert out.validate() and out.is_coalesced() and not out.has_self_loops()
    assert is_undirected(out.edge_index, out.edge_weight)
    assert 0 < out.edge_weight.min() < out.edge_weight.max() <= 1
    assert not out.edge_weight.requires_grad


@pytest.mark.parametrize(
    'config', [{}, dict(pair_features=False, complete=True, retain='node')]
)
def test_permutation_equivariance(data, config):
    g2g = trained(data, **config)
    if config:
        # After so few steps, scores are close enough to tie in single precision.
        g2g.scorer.encoder.gain.mul_(10)
    expected = dense(g2g(data))

    @given(st.permutations(range(data.num_nodes)))
    def check(order):
        order = torch.tensor(order)
        moved = Data(data.x[order], order.argsort()[data.edge_index])
        assert_close(dense(g2g(moved)), expected[order][:, order])

    check()


def test_retention_per_node(data):
    g2g = trained(data, top_k=3, retain='node')
    pairs = g2g.scored_pairs(data)
    scores = to_dense_adj(pairs.edge_index, None, pairs.weight, 120)[0]
    scores = scores + scores.t()
    best = scores >= scores.topk(3).values[:, -1:]
    assert_close(dense(g2g(data)), scores * (best | best.t()))
    assert pairs.kept.equal((best | best.t())[tuple(pairs.edge_index)])
    assert pairs.observed.sum() == data.num_edges // 2


def test_retention_per_graph(data):
    g2g = trained(data, retain='graph', top_k=25)
    _, weight, observed, kept = g2g.scored_pairs(data)
    assert kept[observed].all() and g2g(data).num_edges == data.num_edges + 50
    assert weight[kept & ~observed].min() >= weight[~kept].max()


def test_kept_edges_keep_their_attributes(data, g2g):
    data.edge_attr = data.edge_index.t() + 1.0
    out = g2g(data)
    observed = to_dense_adj(data.edge_index)[0][tuple(out.edge_index)]
    assert 0 < observed.mean() < 1
    assert out.edge_attr.equal((out.edge_index.t() + 1) * observed[:, None])


@every_config
def test_is_a_pure_function(data, config):
    g2g = trained(data, **config)
    before, state = data.clone(), torch.get_rng_state()
    out = copy.deepcopy(g2g)(Data(data.x, data.edge_index))
    assert_same_graph(out, g2g(data))
    assert torch.get_rng_state().equal(state)
    assert_close(data.to_dict(), before.to_dict(), rtol=0, atol=0)


@every_config
def test_each_graph_of_a_batch_gets_what_it_would_alone(data, config):
    g2g = trained(data, **config)
    graphs = [
        build_graph(40, seed=1),
        data,
        build_graph(9, seed=2),
        build_graph(1),
        build_graph(25, degree=0),
    ]
    for scale, graph in enumerate(graphs, 1):
        graph.edge_weight = torch.full((graph.num_edges,), float(scale))
        graph.edge_attr = graph.edge_index.t() + 1.0
    parts = g2g(Batch.from_data_list(graphs)).to_data_list()
    for part, graph in zip(parts, graphs, strict=True):
        assert_same_graph(part, g2g(graph), 1e-5)
        assert part.edge_attr.equal(g2g(graph).edge_attr)
        assert_same_graph(g2g(part), part)


def test_retained_samples_serve_only_their_own_graph(data):
    g2g = trained(data, **PAPER)
    assert g2g(data).num_edges == data.num_edges + 2 * 60  # More than one draw holds.
    other = replace_attributes(data, x=data.x + 1)
    assert data.num_edges < g2g(other).num_edges <= data.num_edges + 2 * 40


def test_the_transform_is_idempotent(data, g2g):
    out = g2g(data)
    for marked in (
        out,
        out.subgraph(torch.arange(50)),
        Batch.from_data_list([out, out]),
    ):
        assert_same_graph(g2g(marked), marked)
        for use in (
            build_quick_trainer().fit,
            G2GTransform(),
            fit_quick_trainer(data, seed=1).transform,
        ):
            with pytest.raises(ValueError, match='never learned twice'):
                use(marked)


@pytest.mark.parametrize(
    'change',
    [
        lambda data, g2g: data.x.numpy().__imul__(-1),
        lambda data, g2g: data.edge_index.numpy()[1].sort(),
        lambda data, g2g: data.update({'edge_weight': torch.rand(data.num_edges)}),
        lambda data, g2g: g2g.scorer.regressor.output.bias.data.add_(1),
        lambda data, g2g: setattr(g2g, 'top_k', 2),
    ],
)
def test_no_stale_graph(data, g2g, change):
    before = dense(g2g(data))
    g2g(data).edge_weight.zero_()
    assert dense(g2g(data)).equal(before)
    change(data, g2g)
    assert not dense(g2g(data)).equal(before)
    assert_same_graph(g2g(data), pickle.loads(pickle.dumps(g2g))(data))


@pytest.mark.parametrize(('capacity', 'computed'), [(10**6, 3), (0, 6)])
def test_a_second_pass_is_cached_within_a_limit(g2g, monkeypatch, capacity, computed):
    monkeypatch.setattr('torch_geometric_g2g.utils.cache.MAX_EDGES', capacity)
    calls, read = [], g2g.model.read
    monkeypatch.setattr(g2g.model, 'read', lambda data: calls.append(1) or read(data))
    graphs = [build_graph(30, seed=seed) for seed in (1, 2, 3)]
    for graph, first in zip(graphs, [g2g(graph) for graph in graphs], strict=True):
        assert_same_graph(g2g(graph), first)
    g2g(graphs[-1])
    assert len(calls) == computed


@pytest.mark.parametrize('config', [{}, PAPER])
def test_own_training_loop(data, config):
    g2g = G2GTransform(**config)
    optimizer = torch.optim.Adam(g2g.parameters(), lr=0.03)
    losses = []
    for _ in range(25):
        (i, j), weight = g2g.learned_edges(data)
        loss = (weight - (data.y[i] == data.y[j]).float()).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(float(loss.detach()))
    assert losses[-1] < 0.75 * losses[0]
    assert_close(g2g(data).edge_weight, g2g.learned_edges(data)[1])


def test_chunks_give_the_same_graph(data, g2g, monkeypatch):
    expected = g2g(data)
    monkeypatch.setattr('torch_geometric_g2g.parts.candidates._CPU_CHUNK', 100)
    monkeypatch.setattr('torch_geometric_g2g.parts.retention._CHUNK', 100)
    assert_same_graph(copy.deepcopy(g2g)(data), expected, 1e-6)


def test_without_edges_the_given_graph_has_ten_neighbors(data):
    del data.edge_index
    g2g = fit_quick_trainer(data).transform
    g2g.keeps_given.fill_(True)
    out = g2g(data)
    assert degree(out.edge_index[0]).min() == 10 and (out.edge_weight == 1).all()


def test_a_complete_graph_that_cannot_fit_is_rejected():
    data = Data(x=torch.ones(10**6, IN))
    with pytest.raises(ValueError, match=r'499,999,500,000 candidate pairs.* GB'):
        build_quick_trainer(transform=G2GTransform(complete=True)).fit(data)
