"""``train_fn`` replaces the built-in loop for the final model and the control."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same_graph, build_quick_trainer
from task_models import Forecaster, Pooled, split_links
from torch.testing import assert_close
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GCN

from torch_geometric_g2g import EdgeWeighted, G2GTransform
from torch_geometric_g2g.datasets import hidden_graph_series, noisy_groups


def train(model, compute_loss):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    for _ in range(5):
        optimizer.zero_grad()
        compute_loss().backward()
        optimizer.step()


def train_on_nodes(model, data, forward=lambda model, data: model(data)):
    mask = data.train_mask
    train(model, lambda: F.cross_entropy(forward(model, data)[mask], data.y[mask]))


@pytest.mark.parametrize('name', ['GCN', 'GAT'])
def test_both_final_models_come_from_train_fn(data, name):
    calls = []

    def train_fn(model, graph):
        assert isinstance(model, EdgeWeighted) and (graph.y >= 0).equal(~data.test_mask)
        calls.append(graph)
        train_on_nodes(model, graph)

    trainer = build_quick_trainer(name, train_fn=train_fn)
    control, learned = (
        copy.deepcopy(trainer.inner),
        EdgeWeighted(copy.deepcopy(trainer.inner)),
    )
    result = trainer.fit(data)
    assert 2 <= len(calls) <= 3 and calls[0].edge_index.equal(data.edge_index)
    train_on_nodes(control, data, lambda model, data: model(data.x, data.edge_index))
    assert_close(result.given.out, control(data.x, data.edge_index), atol=1e-4, rtol=0)
    train_on_nodes(learned, graph := trainer.transform(data))
    assert_close(trainer.predict(data), learned(graph), atol=1e-4, rtol=0)
    assert_close(trainer.predict(data), result.learned.out, atol=1e-4, rtol=0)


def test_train_fn_gets_no_validation_link(data):
    calls, graph = [], split_links(data)[0]
    trainer = build_quick_trainer(
        GCN(6, 8, 2), train_fn=lambda model, data: calls.append(data)
    )
    result = trainer.fit(graph)
    assert calls[0].edge_label_index.equal(graph.edge_label_index[:, ~result.val_mask])
    assert calls[0].edge_label.equal(graph.edge_label[~result.val_mask])
    held_out = graph.edge_label_index[:, result.val_mask]
    keys = (ends[0] * 120 + ends[1] for ends in (held_out, calls[0].edge_index))
    assert not torch.isin(*keys).any()


@pytest.mark.parametrize('shared', [False, True])
def test_train_fn_gets_a_loader_of_the_transformed_training_samples(shared):
    calls = []
    graphs = hidden_graph_series(24)[0] if shared else noisy_groups(24)
    trainer = build_quick_trainer(
        Forecaster() if shared else Pooled(),
        G2GTransform(shared=shared),
        outer_steps=1,
        train_fn=lambda model, data: calls.append(data),
    )
    trainer.fit(DataLoader(graphs[:18], 6), val=graphs[18:])
    assert len(calls) <= 3 and calls[1].batch_size == 6 and len(calls[1].dataset) == 18
    assert calls[1].dataset[3].y.equal(graphs[3].y)
    if len(calls) == 2:
        assert_same_graph(calls[1].dataset[3], trainer.transform(graphs[3]), 1e-4)
