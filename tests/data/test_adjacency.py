"""``adj_t`` in and out. ``make test-sparse`` runs these with torch-sparse."""

import pytest
import torch
import torch_geometric.transforms as T
from helpers import (
    assert_same_graph,
    assert_same_state,
    build_quick_trainer,
    fit_quick_trainer,
    replace_attributes,
)
from torch.testing import assert_close
from torch_geometric.data import Batch, Data
from torch_geometric.loader import NeighborLoader
from torch_geometric.typing import WITH_TORCH_SPARSE

from torch_geometric_g2g import EdgeWeighted, G2GTransform

needs_sparse = pytest.mark.skipif(not WITH_TORCH_SPARSE, reason='needs torch-sparse')
layouts = pytest.mark.parametrize(
    'layout',
    [torch.sparse_coo, torch.sparse_csr, pytest.param(None, marks=needs_sparse)],
)


@pytest.fixture
def directed(data):
    edge_index = data.edge_index[:, torch.rand(data.num_edges) < 0.7]
    weight = torch.rand(edge_index.size(1))
    return replace_attributes(
        data, edge_index=edge_index, edge_weight=weight, edge_attr=edge_index.t() + 1
    )


@layouts
@pytest.mark.parametrize('state', ['untrained', 'learned', 'given'])
def test_commutes_with_to_sparse_tensor(directed, layout, state):
    g2g = (
        G2GTransform()
        if state == 'untrained'
        else fit_quick_trainer(directed).transform
    )
    g2g.keeps_given.fill_(state == 'given')
    to_sparse = T.ToSparseTensor(layout=layout)
    before, after = g2g(to_sparse(directed)), to_sparse(g2g(directed))
    assert type(before.adj_t) is type(after.adj_t) and 'edge_index' not in before
    assert layout is None or before.adj_t.layout == layout
    assert before.adj_t.to_dense().equal(after.adj_t.to_dense())
    assert before.edge_attr.equal(after.edge_attr)
    assert g2g(after).adj_t.to_dense().equal(after.adj_t.to_dense())


@layouts
def test_fit_and_predict(directed, layout):
    sparse = T.ToSparseTensor(layout=layout)(directed)
    a, b = fit_quick_trainer(sparse, 'GCN'), fit_quick_trainer(directed, 'GCN')
    assert_same_state(a.transform, b.transform, 1e-4)
    assert_close(a.predict(sparse), b.predict(directed))
    assert_close(
        EdgeWeighted(a.inner)(sparse.x, a.transform(sparse).adj_t), b.predict(directed)
    )


@needs_sparse
def test_batch_of_sparse_tensors(data, g2g):
    graphs = [
        T.ToSparseTensor()(data.subgraph(ids)) for ids in torch.arange(120).split(50)
    ]
    for part, graph in zip(
        g2g(Batch.from_data_list(graphs)).to_data_list(), graphs, strict=True
    ):
        assert_close(part.adj_t.to_dense(), g2g(graph).adj_t.to_dense())


@needs_sparse
def test_neighbor_loader(data, g2g):
    options = dict(num_neighbors=[3, 3], batch_size=8)
    for batch in NeighborLoader(data, transform=g2g, **options):
        assert batch.validate() and len(batch.e_id) == batch.num_edges
        assert batch.x.equal(data.x[batch.n_id]) and batch.is_undirected()
    raw = next(iter(NeighborLoader(data, **options)))
    assert_same_graph(g2g(raw), g2g(Data(raw.x, raw.edge_index)))
    learned = next(iter(NeighborLoader(g2g(data), **options)))
    assert_same_graph(g2g(learned), learned)
    assert_same_state(fit_quick_trainer(NeighborLoader(data, **options)).transform, g2g)


def test_the_control_of_a_weighted_adj_t_is_the_unwrapped_model(directed):
    sparse = T.ToSparseTensor(layout=torch.sparse_csr)(
        replace_attributes(directed, edge_attr=None)
    )
    trainer = build_quick_trainer('GraphSAGE', outer_steps=2, epochs=2)
    control = trainer.fit(sparse).given
    trainer.inner.load_state_dict(control.state)
    trainer.transform.keeps_given.fill_(True)
    assert_close(control.out, trainer.inner(sparse.x, sparse.adj_t))
    assert_close(control.out, trainer.predict(sparse))
