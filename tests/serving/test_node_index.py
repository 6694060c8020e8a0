import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import build_graph, fit_quick_trainer, replace_attributes
from torch.testing import assert_close
from torch_geometric.utils import is_undirected

from torch_geometric_g2g import G2GTransform
from torch_geometric_g2g.datasets import noisy_relations
from torch_geometric_g2g.ops.neighbors import NeighborIndex

DATA = build_graph(600, noise=0.6, separation=3)
OLD, X = DATA.subgraph(torch.arange(500)), DATA.x[500:]
EDGES = DATA.edge_index[:, DATA.edge_index.amax(0) >= 500]


def compute_homophily(edge_index):
    return float((DATA.y[edge_index].diff(dim=0) == 0).float().mean())


@pytest.fixture(scope='module')
def index():
    return fit_quick_trainer(OLD).transform.build_index(OLD)


@pytest.mark.parametrize('is_fitted', [False, True])
def test_new_edges_are_nearly_as_homophilous_as_those_of_a_full_transform(is_fitted):
    g2g = fit_quick_trainer(OLD).transform if is_fitted else G2GTransform.pretrained()
    edge_index, weight = g2g.build_index(OLD).connect_nodes(X, EDGES)
    assert is_undirected(edge_index, weight) and (edge_index.amax(0) >= 500).all()
    full = g2g(DATA).edge_index
    full = full[:, full.amax(0) >= 500]
    assert compute_homophily(edge_index) > compute_homophily(full) - 0.1
    assert compute_homophily(edge_index) > compute_homophily(EDGES) + 0.05
    assert edge_index.size(1) == pytest.approx(full.size(1), rel=0.3)


def test_rows_of_a_table_are_connected_without_edges():
    table = replace_attributes(OLD, edge_index=None)
    edge_index, _ = (
        fit_quick_trainer(table).transform.build_index(table).connect_nodes(X)
    )
    assert len(edge_index[0, edge_index[0] >= 500].unique()) > 90
    assert compute_homophily(edge_index) > 0.85


def test_a_transform_that_keeps_the_given_graph_returns_the_given_edges(g2g, data):
    g2g.keeps_given.fill_(True)
    edges = torch.tensor([[120, 4], [3, 120]])
    edge_index, weight = g2g.build_index(data).connect_nodes(data.x[:1], edges)
    assert edge_index.equal(edges) and weight.tolist() == [1, 1]


def test_threads_and_pickles_give_the_same_edges(index):
    expected = index.connect_nodes(X, EDGES)
    with ThreadPoolExecutor(4) as pool:
        for actual in pool.map(lambda _: index.connect_nodes(X, EDGES), range(8)):
            assert_close(actual, expected)
    assert_close(
        pickle.loads(pickle.dumps(index)).connect_nodes(X.double(), EDGES), expected
    )
    assert index.connect_nodes(X[:0])[0].shape == (2, 0)
    with pytest.raises(AttributeError):
        index.num_nodes = 3


@pytest.mark.parametrize(
    ('x', 'edges', 'message'),
    [
        (X[:1, 1:], None, "'x' must have the shape"),
        (X[:1] * torch.nan, None, "'x' has NaN"),
        (X[:1], [[501], [0]], "'edge_index' has ids out of the range"),
        (X[:1], [[1], [0]], "'edge_index' has an edge without a new node"),
        (X[:1], [500, 0], "'edge_index' must hold integers"),
    ],
)
def test_invalid_requests_name_their_argument(index, x, edges, message):
    with pytest.raises(ValueError, match=message):
        index.connect_nodes(x, edges)


def test_a_graph_with_types_is_rejected():
    with pytest.raises(ValueError, match='without node or edge types'):
        G2GTransform.pretrained().build_index(noisy_relations(120))


def test_the_clustered_search_finds_the_nearest_vectors():
    z = torch.nn.functional.normalize(torch.randn(6000, 4))
    found = NeighborIndex(z).search(z[:50], 5)[1].view(50, 5)
    assert found.sort()[0].equal((z[:50] @ z.t()).topk(5).indices.sort()[0])
