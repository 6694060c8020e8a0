"""A researcher's own scorer and candidates."""

import copy
import pickle

import pytest
import torch
from helpers import (
    assert_same_graph,
    assert_same_state,
    build_graph,
    build_quick_trainer,
    fit_quick_trainer,
    replace_attributes,
)
from torch import nn
from torch_geometric.data import Batch

from torch_geometric_g2g import G2GTransform
from torch_geometric_g2g.parts import NearestNeighbors


class Distance(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.bias = (
            nn.Parameter(torch.full((6,), 0.1)),
            nn.Parameter(torch.zeros(())),
        )

    def forward(self, x, edge_index, edge_weight):
        self.saw = x, edge_weight
        return self.bias - (x[edge_index[0]] - x[edge_index[1]]).square() @ self.scale


def next_node(data):
    nodes = torch.arange(data.num_nodes)
    return torch.stack([nodes, nodes.roll(3)])


@pytest.mark.parametrize('inner', ['laplacian', 'GCN'])
def test_a_scorer_trains_saves_and_loads(data, inner, tmp_path):
    data.edge_weight, scorer = torch.full((data.num_edges,), 7.0), Distance()
    trainer = fit_quick_trainer(
        data,
        inner,
        G2GTransform(scorer=scorer, candidates=[next_node, NearestNeighbors(2)]),
    )
    g2g = trainer.transform
    assert g2g.scorer is scorer and not scorer.scale.equal(Distance().scale)
    g2g.scored_pairs(data)
    assert scorer.saw[0].equal(data.x) and scorer.saw[1].unique().tolist() == [0, 7]

    g2g.save(path := tmp_path / 'g2g.pt')
    for duplicate in (
        G2GTransform.load(path, scorer=Distance(), candidates=next_node),
        pickle.loads(pickle.dumps(g2g)),
    ):
        assert_same_graph(duplicate(data), g2g(data))
    with pytest.raises(ValueError, match='scorer=MyScorer'):
        G2GTransform.load(path)
    with pytest.raises(ValueError, match='1 candidate function'):
        G2GTransform.load(path, scorer=Distance())

    first = copy.deepcopy(g2g)
    trainer.fit(data)
    assert_same_state(g2g, first)


def test_candidates_are_the_observed_edges_and_the_functions(data):
    g2g = fit_quick_trainer(
        data, transform=G2GTransform(candidates=next_node)
    ).transform
    expected = torch.cat([data.edge_index, next_node(data)], 1).sort(0)[0].unique(dim=1)
    assert g2g.scored_pairs(data).edge_index.equal(expected)
    other = build_graph(50, seed=1)
    assert_same_graph(g2g(Batch.from_data_list([data, other]))[1], g2g(other), 1e-5)


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        (dict(candidates=lambda data: torch.tensor([[0], [120]])), 'out of range'),
        (dict(candidates=lambda data: torch.ones(5, 2).long()), r'shape \[5, 2\]'),
        (
            dict(scorer=type('Wide', (Distance,), {'forward': lambda s, x, e, w: x})()),
            'one logit a pair',
        ),
    ],
)
def test_wrong_parts_raise_named_errors(data, options, message):
    with pytest.raises(ValueError, match=message):
        build_quick_trainer(transform=G2GTransform(**options)).fit(data)


def test_an_own_loop_fits_the_predictors_and_searches_once(data, monkeypatch):
    g2g, unlabelled = G2GTransform(), G2GTransform()
    first = g2g.learned_edges(data)
    unlabelled.learned_edges(replace_attributes(data, y=None))
    assert (
        g2g.scorer.features.predictors.is_fitted
        > unlabelled.scorer.features.predictors.is_fitted
    )
    monkeypatch.setattr(
        'torch_geometric_g2g.parts.node_embeddings.find_nearest_neighbors', pytest.fail
    )
    assert g2g.learned_edges(data)[1].equal(first[1])
