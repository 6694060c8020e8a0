"""Graph labels, and one graph for many samples."""

import copy
import weakref

import pytest
import torch
from helpers import (
    assert_same_graph,
    assert_same_state,
    build_quick_trainer,
    replace_attributes,
)
from sklearn.metrics import roc_auc_score
from task_models import Forecaster, Pooled, split_links
from torch import nn
from torch.testing import assert_close
from torch_geometric import nn as gnn
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DataLoader
from torch_geometric.utils import to_dense_adj

from torch_geometric_g2g import BilevelTrainer, G2GTransform
from torch_geometric_g2g.datasets import hidden_graph_series, noisy_groups

FEW = dict(outer_steps=2, epochs=2, batch_size=8)


def test_edges_hidden_among_noise_are_found():
    graphs, model = noisy_groups(260, noise=1), Pooled()
    model.gin = gnn.GIN(6, 16, 2, norm='batch_norm')
    trainer = build_quick_trainer(model, outer_steps=40, epochs=10, batch_size=32)
    assert trainer.fit(graphs[:200], val=graphs[200:]).learned.metric > 0.85
    batch = Batch.from_data_list(graphs[200:])
    (i, j), weight, observed, _ = trainer.transform.scored_pairs(batch)
    is_alike = batch.x[i].argmax(1) == batch.x[j].argmax(1)
    assert roc_auc_score(is_alike[observed], weight[observed]) > 0.9


class WithBonds(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = gnn.GINEConv(nn.Linear(6, 1), edge_dim=2)

    def forward(self, data):
        return gnn.global_add_pool(
            self.conv(data.x, data.edge_index, data.edge_attr), data.batch
        )[:, 0]


@pytest.mark.parametrize('kind', ['classes', 'values with edge features', 'sets'])
def test_graph_labels_in_every_container(kind):
    graphs, model = noisy_groups(24), Pooled()
    if kind == 'sets':
        graphs = [replace_attributes(graph, edge_index=None) for graph in graphs]
    elif kind != 'classes':
        graphs = [
            replace_attributes(g, y=torch.rand(1), edge_attr=torch.rand(g.num_edges, 2))
            for g in graphs
        ]
        model = WithBonds()
    trainers = [build_quick_trainer(copy.deepcopy(model), **FEW) for _ in range(3)]
    forms = (graphs, DataLoader(graphs, 5, shuffle=True), Batch.from_data_list(graphs))
    results = [trainer.fit(form) for trainer, form in zip(trainers, forms, strict=True)]
    for trainer in trainers[1:]:
        assert_same_state(trainer.inner, trainers[0].inner, 1e-3)
    out = trainers[0].predict(graphs)
    assert_close(out, results[0].learned.out, atol=1e-4, rtol=1e-4)
    assert_close(trainers[0].predict(graphs[3]), out[3:4], atol=1e-4, rtol=1e-4)
    if kind == 'sets':
        assert results[0].num_added == 8 * forms[2].num_nodes
    else:
        model.load_state_dict(results[0].given.state)
        batch = forms[2]
        bare = (
            model(batch.x, batch.edge_index, batch.batch)
            if kind == 'classes'
            else model(batch)
        )
        assert_close(results[0].given.out, bare, atol=1e-4, rtol=1e-4)


def test_few_graphs_are_alive_at_a_time(monkeypatch):
    monkeypatch.setattr('torch_geometric_g2g.tasks.sample._MAX_ADAPTATION_GRAPHS', 16)
    alive, most, graphs = weakref.WeakSet(), [], noisy_groups(10)

    class Lazy(torch.utils.data.Dataset):
        def __len__(self):
            return 200

        def __getitem__(self, number):
            alive.add((graph := graphs[number % 10].clone()).x)
            most.append(len(alive))
            return graph

    build_quick_trainer(Pooled(), **FEW).fit(Lazy())
    assert max(most) < 30


def test_ambiguous_and_wrong_levels_raise_named_errors():
    points = [Data(torch.randn(1, 6), y=torch.tensor([n % 2])) for n in range(12)]
    with pytest.raises(ValueError, match="level='node' or level='graph'"):
        build_quick_trainer(Pooled()).fit(points)
    assert (
        len(build_quick_trainer(Pooled(), level='graph', **FEW).fit(points).learned.out)
        == 12
    )
    with pytest.raises(ValueError, match='one row for each graph'):
        build_quick_trainer(gnn.GCN(6, 4, 2, 2)).fit(noisy_groups(12))


@pytest.mark.parametrize('name', ['graphs', 'shared', 'links'])
def test_a_resumed_fit_ends_like_an_uninterrupted_one(name, data, tmp_path):
    def make(**options):
        torch.manual_seed(0)
        model = {
            'graphs': Pooled,
            'shared': Forecaster,
            'links': lambda: gnn.GCN(6, 8, 2, 4),
        }[name]()
        return build_quick_trainer(
            model,
            G2GTransform(shared=name == 'shared'),
            **{**FEW, 'outer_steps': 4, 'batch_size': 200},
            **options,
        )

    data = {
        'graphs': noisy_groups(16),
        'shared': hidden_graph_series(30)[0],
        'links': split_links(data)[0],
    }[name]
    with pytest.raises(ZeroDivisionError):
        make(callback=lambda step: 1 / (step.step - 1)).fit(
            data, checkpoint=tmp_path / 'run.pt'
        )
    assert (
        make()
        .fit(data, checkpoint=tmp_path / 'run.pt')
        .learned.out.equal(make().fit(data).learned.out)
    )


def test_a_shared_graph_recovers_the_hidden_one_and_is_saved(tmp_path):
    windows, true = hidden_graph_series(400)
    windows = [replace_attributes(window, x=window.x[:, None]) for window in windows]
    trainer = build_quick_trainer(
        Forecaster(), G2GTransform(shared=True), outer_steps=8, epochs=4, batch_size=32
    )
    result = trainer.fit(windows[:320], val=windows[320:])
    assert result.learned.loss < result.given.loss
    assert result.outer_mask.equal(torch.arange(320) >= 240)
    assert_close(
        trainer.predict(windows[:320]), result.learned.out, atol=1e-4, rtol=1e-4
    )

    trainer.transform.save(tmp_path / 'g2g.pt')
    g2g = G2GTransform.load(tmp_path / 'g2g.pt')
    graph = g2g(windows[0])
    for other in g2g(Batch.from_data_list(windows[-2:])).to_data_list():
        assert_same_graph(other, graph)
    learned = to_dense_adj(graph.edge_index, None, graph.edge_weight, 30)
    assert roc_auc_score(to_dense_adj(true).flatten(), learned.flatten()) > 0.9
    assert BilevelTrainer(g2g, trainer.inner).predict(windows[0]).shape == (30, 1)
    with pytest.raises(ValueError, match='shared graph has 30'):
        g2g(windows[0].subgraph(torch.arange(20)))


def test_validation_samples_do_not_reach_a_shared_scorer():
    windows = hidden_graph_series(60)[0]
    other = [*windows[:50], *hidden_graph_series(10, seed=1)[0]]
    states = []
    for series in (windows, other):
        torch.manual_seed(0)
        trainer = build_quick_trainer(Forecaster(), G2GTransform(shared=True), **FEW)
        assert trainer.fit(series).val_mask.equal(torch.arange(60) >= 50)
        states.append(trainer.transform)
    assert_same_state(*states)


def test_one_label_a_sample_on_a_given_shared_graph():
    windows, edges = hidden_graph_series(40)
    weight = 5 * torch.rand(edges.size(1))
    samples = [
        Data(w.x, edges, y=(w.y.sum() > 0).long()[None], edge_weight=weight)
        for w in windows
    ]
    trainer = build_quick_trainer(Pooled(features=4), G2GTransform(shared=True), **FEW)
    result = trainer.fit(samples)
    assert_close(trainer.predict(samples), result.learned.out, atol=1e-4, rtol=1e-4)
    samples[5] = replace_attributes(samples[5], edge_index=edges.flip(1))
    with pytest.raises(ValueError, match='samples differ'):
        trainer.fit(samples)


def test_top_k_applies_to_a_fitted_shared_graph():
    samples, g2g = hidden_graph_series(30)[0], G2GTransform(shared=True)
    build_quick_trainer(Forecaster(), g2g, **FEW).fit(samples)
    before = g2g(samples[0])
    g2g.top_k = 1
    fewer = g2g(samples[0]).num_edges
    g2g.top_k = 10
    assert fewer < g2g(samples[0]).num_edges
    g2g.top_k = 'auto'
    assert_same_graph(g2g(samples[0]), before)


@pytest.mark.parametrize('index', [1, 119])
def test_a_checkpoint_rejects_any_changed_graph(index, tmp_path):
    graphs, path = noisy_groups(120, noise=0), tmp_path / 'run.pt'
    trainer = build_quick_trainer(Pooled(), outer_steps=1, epochs=1)
    trainer.fit(graphs[:110], val=graphs[110:], checkpoint=path)
    graphs[index].x += 1
    with pytest.raises(ValueError, match='other data'):
        trainer.fit(graphs[:110], val=graphs[110:], checkpoint=path)
