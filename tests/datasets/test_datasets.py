import math

import pytest
import torch
from torch.testing import assert_close

from torch_geometric_g2g import LaplacianRegInner
from torch_geometric_g2g.datasets import (
    LatentGraph,
    add_random_edges,
    noisy_communities,
    remove_random_edges,
)


def edges(data):
    return {*map(tuple, data.edge_index.t().tolist())}


@pytest.mark.parametrize(
    ('n', 'p', 'features'), [(256, 2, 'f0'), (101, 3, 'f1'), (60, 1, 'f2')]
)
def test_latent_graph(n, p, features):
    data = LatentGraph(n, p, features)[0]
    assert data.x.shape == (n, p) and data.is_undirected()
    assert float(data.true_adj.sum()) == pytest.approx(n * math.log(n), rel=1e-3)
    assert data.num_edges == pytest.approx(n * math.log(n), rel=0.15)
    masks = torch.stack(
        [data.train_mask, data.outer_mask, data.val_mask, data.test_mask]
    )
    assert (masks.sum(0) == 1).all() and masks.sum(1).min() == n // 4

    complete = (1 - torch.eye(n)).nonzero().t()
    solver = LaplacianRegInner(1.0, ridge=0, normalize=False)
    out = solver(data.y, complete, data.train_mask, data.true_adj[tuple(complete)])[
        :, 0
    ]
    assert_close(out[~data.train_mask], data.y[~data.train_mask], atol=2e-3, rtol=0)


def test_the_maps_are_the_papers():
    a, b = LatentGraph(20)[0].pos.t()
    assert_close(LatentGraph(20, 2, 'f1')[0].x.t(), torch.stack([a + b, a - b]))
    expected = torch.stack([math.pi * a, math.pi / 2 * (a + b)]).cos()
    assert_close(LatentGraph(20, 2, 'f2')[0].x.t(), expected)


def test_corruptions_change_the_requested_edge_count(data):
    noisy, thin = add_random_edges(data), remove_random_edges(data, 0.75)
    assert edges(thin) < edges(data) < edges(noisy)
    assert noisy.num_edges == 2 * data.num_edges and noisy.is_undirected()
    assert (
        thin.num_edges == pytest.approx(data.num_edges / 4, abs=2)
        and thin.is_undirected()
    )
    assert (
        edges(add_random_edges(data))
        == edges(noisy)
        != edges(add_random_edges(data, seed=1))
    )
    assert add_random_edges(noisy_communities(5), 100).num_edges == 20


def test_communities():
    data = noisy_communities(2001, degree=20, noise=0.5)
    within = (data.y[data.edge_index[0]] == data.y[data.edge_index[1]]).float().mean()
    assert float(within) == pytest.approx(0.5 + 0.5 / 4, abs=0.02)
    assert data.num_edges / 2001 == pytest.approx(20, rel=0.03)
