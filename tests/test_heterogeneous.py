"""Types of node and edge, and directions, through every public call."""

import copy

import pytest
import torch
from helpers import assert_same_graph, build_quick_trainer, fit_quick_trainer
from task_models import Typed, build_hetero_sage, fill_missing_features
from torch import nn
from torch.testing import assert_close
from torch_geometric import nn as gnn
from torch_geometric.data import Batch
from torch_geometric.utils import is_undirected, to_dense_adj

from torch_geometric_g2g import EdgeWeighted, G2GTransform
from torch_geometric_g2g.datasets import noisy_relations
from torch_geometric_g2g.parts import PairScorer

BY, SIMILAR = ('paper', 'by', 'author'), ('paper', 'similar', 'paper')
MIRROR = ('author', 'rev_by', 'paper')


def by_relation(make):
    return lambda data: Typed(
        *(gnn.HeteroConv({k: make() for k in data.edge_types}) for _ in 'ab')
    )


MODELS = {
    'to_hetero': build_hetero_sage,
    'HeteroConv': by_relation(lambda: gnn.GraphConv((-1, -1), 4)),
    'bipartite GAT': by_relation(
        lambda: gnn.GATConv((-1, -1), 4, add_self_loops=False)
    ),
    'HGTConv': lambda data: Typed(
        *(gnn.HGTConv(-1, 4, data.metadata(), 2) for _ in 'ab')
    ),
    'HANConv': lambda data: Typed(
        *(gnn.HANConv(-1, 4, data.metadata(), 2) for _ in 'ab')
    ),
}


@pytest.fixture
def typed():
    data = noisy_relations(120)
    data['author'].x = torch.randn(40, 3)
    return data


@pytest.fixture(autouse=True)
def _disable_retry(monkeypatch):
    """After a few epochs, which graph does better is luck."""
    monkeypatch.setattr(PairScorer, 'reset_to_given_graph', lambda self: False)


def assert_mirrored(out):
    a, b = (
        to_dense_adj(out[k].edge_index, None, out[k].edge_weight, 200)[0]
        for k in (BY, MIRROR)
    )
    assert a.equal(b.t()) and out.validate()


@pytest.mark.parametrize('name', MODELS)
def test_invariants_and_gradients_for_each_relation(name):
    data = noisy_relations(24)
    data['paper'].x = data['paper'].x.double()
    model = MODELS[name](data).double().eval()

    def run(key, weight):
        weighted = copy.copy(data)
        weighted[key].edge_weight = weight
        return torch.cat(list(wrapper(weighted).values()))

    wrapper = EdgeWeighted(model)
    for key in data.edge_types:
        keep = torch.rand(data[key].num_edges) < 0.5
        assert_close(
            run(key, torch.ones(len(keep))), torch.cat(list(model(data).values()))
        )
        part = data.edge_subgraph({key: keep})
        assert_close(run(key, keep.double()), torch.cat(list(model(part).values())))
    weight = (0.1 + 0.8 * torch.rand(len(keep))).double().requires_grad_()
    assert torch.autograd.gradgradcheck(lambda w: run(key, w), weight, fast_mode=True)


def test_the_dictionary_form(typed):
    model, x = build_hetero_sage(typed).layers[0], fill_missing_features(typed)
    keep = torch.rand(typed[BY].num_edges) < 0.5
    out = EdgeWeighted(model)(x, typed.edge_index_dict, {BY: keep.float()})
    assert_close(out, model(x, typed.edge_subgraph({BY: keep}).edge_index_dict))


@pytest.mark.parametrize(
    'name', [*MODELS, 'laplacian', 'on subgraphs', 'plain to_hetero']
)
def test_fit_predict_and_save(typed, name, tmp_path):
    typed[SIMILAR].edge_index = torch.empty(2, 0, dtype=torch.long)
    typed[BY].edge_attr = typed[BY].edge_index.t() + 1.0
    model = name if name == 'laplacian' else MODELS.get(name, build_hetero_sage)(typed)
    if name in ('plain to_hetero', 'on subgraphs'):
        typed['tag'].x, model = torch.ones(40, 1), model.layers[0]
    trainer = build_quick_trainer(
        model, outer_steps=3, epochs=3, max_nodes=80 if name == 'on subgraphs' else 999
    )
    result, out = trainer.fit(typed), trainer.transform(typed)
    assert_close(trainer.predict(typed), result.learned.out, atol=1e-4, rtol=1e-4)
    assert out.metadata() == typed.metadata() and out[SIMILAR].num_edges > 0
    assert_mirrored(out)
    for key, (kept, dropped, added, _) in result.relations.items():
        assert (kept + dropped, kept + added) == (
            typed[key].num_edges,
            out[key].num_edges,
        )
    is_kept = out[BY].edge_attr[:, 0] > 0
    assert out[BY].edge_attr[is_kept].equal(out[BY].edge_index.t()[is_kept] + 1.0)
    if name in MODELS:
        trainer.inner.load_state_dict(result.given.state)
        assert_close(
            result.given.out, trainer.inner(typed)['paper'], atol=1e-4, rtol=1e-4
        )
    trainer.transform.save(tmp_path / 'g2g.pt')
    assert_same_graph(G2GTransform.load(tmp_path / 'g2g.pt')(typed)[BY], out[BY], 1e-5)


def test_a_useless_relation_decays():
    data = noisy_relations(600)
    relations = (
        build_quick_trainer(build_hetero_sage(data), outer_steps=20).fit(data).relations
    )
    assert relations['paper', 'has', 'tag'].mean_weight < relations[BY].mean_weight / 3


@pytest.mark.parametrize('is_fitted', [True, False])
def test_batches_new_nodes_and_audit(is_fitted):
    graphs = [noisy_relations(120), noisy_relations(156, seed=1)]
    g2g = (
        fit_quick_trainer(graphs[0]).transform
        if is_fitted
        else G2GTransform.pretrained()
    )
    for part, graph in zip(
        g2g(Batch.from_data_list(graphs)).to_data_list(), graphs, strict=True
    ):
        assert_mirrored(part)
        assert_same_graph(part[BY], g2g(graph)[BY], 1e-4)
        edge_index, suspicion = g2g.audit(graph)[BY]
        assert (
            edge_index.unique(dim=1).equal(graph[BY].edge_index)
            and (suspicion.diff() <= 0).all()
        )


def test_edge_types_of_a_plain_graph_are_relations(typed):
    for kind in ('author', 'tag'):
        typed[kind].x = torch.zeros(40, 16)
    data, layer = typed.to_homogeneous(), gnn.RGCNConv(16, 4, 4)
    trainer = build_quick_trainer(layer, G2GTransform(top_k=10))
    result, out = trainer.fit(data), trainer.transform(data)
    assert set(result.relations) == {0, 1, 2, 3} and result.num_added > 0
    ends = torch.tensor([[0, 1, 0, 2], [1, 0, 2, 0]])
    assert out.node_type[out.edge_index].equal(ends[:, out.edge_type])
    assert_close(trainer.predict(data), result.learned.out)


def test_each_direction_has_its_own_weight(data):
    data.edge_index = data.edge_index[:, data.edge_index[0] < data.edge_index[1]]
    g2g = fit_quick_trainer(data, 'GraphSAGE', G2GTransform(directed=True)).transform
    out, (pairs, _, observed, _) = g2g(data), g2g.scored_pairs(data)
    assert pairs[:, observed].equal(data.edge_index)
    assert {*map(tuple, data.edge_index.flip(0).t().tolist())} < {
        *map(tuple, pairs.t().tolist())
    }
    assert not is_undirected(out.edge_index, out.edge_weight)


def corrupt(data, key, **values):
    data = data.clone()
    data[key].update(values)
    return data


@pytest.mark.parametrize(
    ('change', 'message'),
    [
        (
            lambda d: corrupt(d, 'paper', y=None),
            "None of the node types 'paper', 'author'",
        ),
        (lambda d: corrupt(d, 'tag', y=torch.zeros(40)), "'paper', 'tag' all have 'y'"),
        (
            lambda d: corrupt(d, BY, edge_index=torch.tensor([[0], [40]])),
            "'by'.*node 40.*type 'author'",
        ),
        (
            lambda d: corrupt(
                d, ('paper', 'in', 'venue'), edge_index=torch.zeros(2, 1).long()
            ),
            "'venue', whose size",
        ),
    ],
)
def test_bad_data_names_its_type(typed, change, message):
    with pytest.raises(ValueError, match=message):
        build_quick_trainer().fit(change(typed))


def test_what_the_fit_did_not_see_raises_a_named_error(typed, data):
    g2g = fit_quick_trainer(typed).transform
    for other, message in [
        (
            corrupt(typed, 'author', x=torch.ones(40, 5)),
            "'x' of 'author' has 5 features",
        ),
        (
            corrupt(typed, SIMILAR, edge_index=torch.zeros(2, 1).long()),
            "edge type .*'similar'",
        ),
        (data, 'no node types'),
    ]:
        with pytest.raises(ValueError, match=message):
            g2g(other)


def test_a_sampled_batch_may_lack_a_type_or_one_direction(typed):
    g2g = fit_quick_trainer(typed).transform
    batch = typed.subgraph({'author': torch.arange(0), 'paper': torch.arange(30)})
    batch['rev_has'].edge_index = batch['rev_has'].edge_index[:, :5]
    batch['has'].e_id = torch.arange(batch['has'].num_edges)
    out = g2g(batch)
    assert out.validate() and out[BY].num_edges == 0
    assert out['has'].num_edges == out['rev_has'].num_edges == len(out['has'].e_id)


def test_embedding_tables_get_the_whole_graph():
    class Tables(nn.Module):
        def __init__(self):
            super().__init__()
            self.tables = nn.ModuleDict(
                {k: nn.Embedding(40, 8) for k in ('author', 'tag')}
            )
            self.sage = build_hetero_sage(data).layers[0]

        def forward(self, x_dict, edge_index_dict):
            own = {kind: table.weight for kind, table in self.tables.items()}
            return self.sage(x_dict | own, edge_index_dict)['paper']

    data = noisy_relations(120)
    trainer = build_quick_trainer(Tables(), outer_steps=2, epochs=2, max_nodes=50)
    assert_close(
        trainer.fit(data).learned.out, trainer.predict(data), atol=1e-4, rtol=1e-4
    )
