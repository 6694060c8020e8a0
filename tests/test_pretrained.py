from pathlib import Path

import pytest
import torch
from helpers import (
    assert_same_graph,
    build_graph,
    fit_quick_trainer,
    replace_attributes,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score
from torch.testing import assert_close
from torch_geometric.data import Batch, Data
from torch_geometric.utils import to_dense_adj

from torch_geometric_g2g import G2GTransform, parts
from torch_geometric_g2g.datasets import (
    add_misleading_edges,
    add_random_edges,
    noisy_communities,
)

FORMS = {
    'table': lambda d: d,
    'words': lambda d: replace_attributes(
        d, x=torch.poisson(0.03 + 0.1 * (torch.arange(400) % 3 == d.y[:, None]))
    ),
    'no features': lambda d: replace_attributes(d, x=None, num_nodes=d.num_nodes),
    'no edges': lambda d: replace_attributes(d, edge_index=None),
}


def compute_homophily(data):
    (i, j), weight = data.edge_index, data.edge_weight
    return float(weight[data.y[i] == data.y[j]].sum() / weight.sum())


@pytest.mark.parametrize('form', FORMS)
def test_any_graph_gains_homophily(form):
    data = build_graph(300, noise=0.5, degree=14)
    out = G2GTransform.pretrained()(FORMS[form](data))
    assert compute_homophily(out) > compute_homophily(G2GTransform()(data)) + 0.1 * (
        form != 'no features'
    )


@pytest.mark.parametrize('form', FORMS)
@settings(max_examples=2)
@given(st.integers(0, 10**6))
def test_the_order_of_the_nodes_does_not_matter(form, seed):
    torch.manual_seed(seed)
    data, order = FORMS[form](build_graph(200, seed=seed)), torch.randperm(200)
    moved = Data(None if data.x is None else data.x[order], num_nodes=200)
    moved.edge_index = (
        None if data.edge_index is None else order.argsort()[data.edge_index]
    )
    a, b = (G2GTransform.pretrained()(graph) for graph in (data, moved))
    a, b = (to_dense_adj(g.edge_index, None, g.edge_weight, 200)[0] for g in (a, b))
    assert_close(a[order][:, order], b, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ('size', 'options', 'k'),
    [(1000, dict(top_k=10), 30), (600, dict(top_k=10), 20), (1000, dict(top_k=5), 15)],
)
def test_without_edges_each_node_gets_low_weight_neighbors(size, options, k):
    data, g2g = (
        replace_attributes(build_graph(size), edge_index=None),
        G2GTransform.pretrained(**options),
    )
    out, pairs = g2g(data), g2g.scored_pairs(data)
    degree = out.edge_index[0].bincount()
    assert k <= degree.min() < k + 5 and out.edge_weight.min() == pytest.approx(0.03)
    assert_close(2 * pairs.weight[pairs.kept].sum(), out.edge_weight.sum())
    assert not pairs.observed.any() and out.is_coalesced() and out.is_undirected()
    with_edges = build_graph(size, seed=1)
    data.edge_index = with_edges.edge_index[:, :0]
    both = g2g(Batch.from_data_list([with_edges, data])).to_data_list()
    assert_same_graph(both[0], g2g(with_edges), 1e-5)
    assert_same_graph(both[1], out, 1e-5)


def test_retention_by_node_gets_no_low_weight_neighbors():
    data = replace_attributes(build_graph(600), edge_index=None)
    assert G2GTransform.pretrained(retain='node', top_k=3)(data).num_edges <= 6 * 600


def test_a_batch_is_its_graphs_and_a_small_one_is_unchanged(tmp_path):
    G2GTransform.pretrained(top_k=5).save(tmp_path / 'g2g.pt')
    g2g = G2GTransform.load(tmp_path / 'g2g.pt')
    graphs = [
        build_graph(150),
        build_graph(30),
        replace_attributes(
            build_graph(120, seed=1), x=1e3 * build_graph(120, seed=1).x
        ),
    ]
    for part, graph in zip(
        g2g(Batch.from_data_list(graphs)).to_data_list(), graphs, strict=True
    ):
        assert_same_graph(part, G2GTransform.pretrained(top_k=5)(graph), 1e-5)
    assert_same_graph(g2g(graphs[1]), G2GTransform()(graphs[1]))


@pytest.mark.parametrize('alike', [False, True])
def test_the_audit_finds_injected_edges(alike):
    clean = noisy_communities(600, noise=0, separation=1.5)
    data = add_misleading_edges(clean, 0.05, alike=alike)

    def auc(g2g):
        edge_index, suspicion = g2g.audit(data)
        assert 2 * len(suspicion) == data.num_edges and (suspicion.diff() <= 0).all()
        return roc_auc_score(data.y[edge_index[0]] != data.y[edge_index[1]], suspicion)

    assert (
        auc(G2GTransform.pretrained()) > 0.85
        and auc(fit_quick_trainer(data).transform) > 0.9
    )


def test_pre_training_on_own_graphs():
    graphs = [build_graph(150, noise=0, seed=seed) for seed in range(2)]
    g2g = G2GTransform.pretrain(graphs, steps=60, top_k=10)
    noisy = add_random_edges(noisy_communities(300, noise=0, seed=5))
    assert (
        compute_homophily(g2g(noisy)) > compute_homophily(G2GTransform()(noisy)) + 0.03
    )
    prior = g2g.scorer.features.prior.output.weight.clone()
    assert not prior.equal(G2GTransform().scorer.features.prior.output.weight)
    assert fit_quick_trainer(
        noisy, transform=g2g
    ).transform.scorer.features.prior.output.weight.equal(prior)
    with pytest.raises(ValueError, match='at least 100'):
        G2GTransform.pretrain([build_graph(30)])


def test_the_weights_are_small():
    assert Path(parts.__file__).with_name('pretrained.pt').stat().st_size < 200_000
