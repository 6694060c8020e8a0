from functools import partial

import pytest
import torch
from helpers import build_graph, build_quick_trainer, replace_attributes
from torch.testing import assert_close
from torch_geometric.data import Data
from torch_geometric.utils import to_dense_adj

from torch_geometric_g2g import G2GTransform, LaplacianRegInner, paper
from torch_geometric_g2g.datasets import LatentGraph


def test_the_gcn_is_appendix_a(data):
    model, adj, h = (
        paper.GCN(6, 3),
        to_dense_adj(data.edge_index, max_num_nodes=120)[0],
        data.x,
    )
    for conv, act in ((model.conv1, torch.relu), (model.conv2, torch.clone)):
        h = act(conv.lin_root(h) + conv.lin_rel(adj @ h))
    assert_close(model(data.x, data.edge_index), h, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize('inner', ['gcn', 'laplacian'])
def test_the_preset_only_adds_edges_and_reads_no_test_label(inner):
    data = build_graph(150)
    options = dict(
        outer_steps=12, inner_steps=30, epochs=30, num_samples=50, top_k=200, seed=0
    )
    results = [
        paper.trainer(graph, inner, **options).fit(graph)
        for graph in (
            data,
            replace_attributes(data, y=data.y.masked_fill(data.test_mask, 9)),
        )
    ]
    assert results[0].history == results[1].history
    assert not results[0].learned.out.equal(results[0].given.out)
    assert results[0].num_dropped == 0 < results[0].num_added <= 400


def test_the_papers_scorer_finds_the_true_graph():
    data = LatentGraph(96)[0]
    options = dict(
        hidden_channels=32, embedding_channels=32, num_neighbors=0, top_k=None
    )
    g2g, withheld = (
        G2GTransform(complete=True, pair_features=False, **options),
        Data(data.x, y=data.y),
    )
    trainer = build_quick_trainer(
        LaplacianRegInner(ridge=0, normalize=False),
        g2g,
        outer_steps=150,
        reshuffle=False,
        outer_optimizer=partial(torch.optim.Adam, lr=0.01),
        patience=None,
    )
    trainer.fit(
        withheld,
        inner_mask=data.train_mask,
        outer_mask=data.outer_mask,
        val_mask=data.val_mask,
    )
    out = g2g(withheld)
    both = torch.stack([out.edge_weight, data.true_adj[tuple(out.edge_index)]])
    assert both.corrcoef()[0, 1] > 0.85
