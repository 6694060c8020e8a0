import pytest
import torch
import torch_geometric.transforms as T
from helpers import build_graph, build_quick_trainer, replace_attributes
from sklearn.metrics import roc_auc_score
from task_models import build_hetero_sage, split_links
from torch import nn
from torch.testing import assert_close
from torch_geometric.data import Data
from torch_geometric.nn import GCN, LightGCN
from torch_geometric.utils import erdos_renyi_graph

from torch_geometric_g2g import BilevelTrainer, G2GTransform
from torch_geometric_g2g.datasets import add_random_edges, noisy_relations
from torch_geometric_g2g.learners.model import ModelLearner


class Decoded(nn.Module):
    def __init__(self):
        super().__init__()
        self.gcn = GCN(6, 16, 2, 8)

    def forward(self, x, edge_index, edge_label_index):
        return self.gcn(x, edge_index)[edge_label_index].prod(0).sum(1)


def pairs(edge_index):
    return {*map(frozenset, edge_index.t().tolist())}


@pytest.mark.parametrize(
    'model', [lambda: GCN(6, 16, 2, 8), Decoded, lambda: LightGCN(150, 8, 2)]
)
@pytest.mark.parametrize(
    'form',
    [
        {},
        dict(split_labels=True),
        dict(add_negative_train_samples=False, disjoint_train_ratio=0.3),
    ],
)
def test_link_formats_fit_with_each_model(model, form, tmp_path):
    train, val, test = split_links(build_graph(150, noise=0.1, separation=3), **form)
    trainer = build_quick_trainer(model(), epochs=30, outer_steps=2)
    result = trainer.fit(train, val=val)
    assert result.metric == 'auroc' and result.learned.metric > 0.65
    assert_close(trainer.predict(train), result.learned.out, atol=1e-4, rtol=1e-4)
    trainer.transform.save(tmp_path / 'g2g.pt')
    out = BilevelTrainer(G2GTransform.load(tmp_path / 'g2g.pt'), trainer.inner).predict(
        test
    )
    assert (
        out.dim() == 1
        and roc_auc_score(torch.arange(len(out)) < len(out) / 2, out) > 0.65
    )


@pytest.mark.parametrize('is_undirected', [True, False])
def test_held_out_links_of_a_random_graph_stay_at_chance(is_undirected, monkeypatch):
    data = Data(torch.randn(300, 6), erdos_renyi_graph(300, 0.05))
    train, val, _ = split_links(data, is_undirected=is_undirected)
    solve, checks = ModelLearner.solve, []

    def spy(self, objective, inner, state):
        predict, state = solve(self, objective, inner, state)
        own = inner.instance.candidates.pairs
        seen = pairs(inner.instance.data.edge_index) | pairs(
            own[own.observed > 0].edge_index
        )
        seen |= pairs(inner.index[:, inner.y[:, 0] == 1])

        def checked(query):
            held_out = pairs(query.index[:, query.y[:, 0] == 1])
            checks.append(
                seen.isdisjoint(
                    held_out | pairs(val.edge_label_index[:, val.edge_label == 1])
                )
            )
            return predict(query)

        return checked, state

    monkeypatch.setattr(ModelLearner, 'solve', spy)
    result = build_quick_trainer(GCN(6, 16, 2, 16), epochs=30).fit(train, val=val)
    assert checks and all(checks)
    assert result.learned.metric < 0.6 and result.given.metric < 0.6


@pytest.mark.parametrize('with_val', [True, False])
def test_bipartite_links_are_hidden_from_the_mirror_too(with_val):
    data, key = noisy_relations(240), ('paper', 'by', 'author')
    split = T.RandomLinkSplit(
        0.2, 0, edge_types=key, rev_edge_types=('author', 'rev_by', 'paper')
    )
    train, val, _ = split(data)
    trainer = build_quick_trainer(build_hetero_sage(data, 8), epochs=20, outer_steps=2)
    with trainer._prepare_fit(
        None, train, val if with_val else None, {'val_mask': None}, None
    ) as fit:
        fit.task.start(fit.model)
    reduced = fit.task.reduced.data
    assert (
        reduced['rev_by'].num_edges == reduced['by'].num_edges < train['by'].num_edges
    )
    result = trainer.fit(train, val=val if with_val else None)
    assert_close(trainer.predict(train), result.learned.out, atol=1e-4, rtol=1e-4)
    assert len(trainer.predict(val)) == len(val[key].edge_label)


def test_bad_links_raise_named_errors(data):
    train = split_links(data)[0]
    with pytest.raises(ValueError, match='Laplacian spreads the node labels'):
        build_quick_trainer().fit(train)
    train.edge_label_index[0, 0] = 500
    with pytest.raises(ValueError, match="'edge_label_index' names node 500"):
        build_quick_trainer('GCN').fit(train)


def test_negative_pairs_stay_within_their_graph():
    def forward(model, data):
        assert data.batch[data.edge_label_index].diff(dim=0).count_nonzero() == 0
        return model(data.x, data.edge_index, data.edge_label_index)

    options = dict(add_negative_train_samples=False)
    graphs = [
        split_links(build_graph(40, seed=seed), **options)[0] for seed in range(4)
    ]
    result = build_quick_trainer(Decoded(), forward=forward, outer_steps=1).fit(graphs)
    assert result.metric == 'auroc'


def test_label_encodings_give_the_same_fit(data):
    train, val, _ = split_links(data)
    signed = [
        replace_attributes(d, edge_label=2 * d.edge_label - 1) for d in (train, val)
    ]
    a, b = (
        build_quick_trainer('GCN').fit(one, val=other)
        for one, other in ((train, val), signed)
    )
    assert a.history == b.history and a.given.metric == b.given.metric


def test_an_unknown_label_leaves_negative_sampling_on(data):
    train, val, _ = split_links(data, add_negative_train_samples=False)
    train.edge_label[0] = torch.nan
    with build_quick_trainer('GCN')._prepare_fit(
        None, train, val, {'val_mask': None}, None
    ) as fit:
        assert fit.task.negative_ratios == [1, 0]


def test_inconsistent_labels_raise_named_errors(data):
    train, val, _ = split_links(data)
    shifted = replace_attributes(val, edge_label=2 * val.edge_label.long())
    empty = replace_attributes(
        val, edge_label=val.edge_label[:0], edge_label_index=val.edge_index[:, :0]
    )
    ratings = replace_attributes(
        train, edge_label=torch.arange(len(train.edge_label)) % 5 + 1
    )
    for graph, other, message in [
        (train, shifted, "'edge_label' is at most 1 in 'data', but 2"),
        (train, empty, "'val' has no labelled pair"),
        (ratings, None, "'edge_label' has the class 5"),
    ]:
        with pytest.raises(ValueError, match=message):
            build_quick_trainer('GCN').fit(graph, val=other)


def test_predict_uses_the_node_types_of_the_labelled_relation():
    forward, reverse = ('paper', 'by', 'author'), ('author', 'rev_by', 'paper')
    split = T.RandomLinkSplit(edge_types=forward, rev_edge_types=reverse)
    train, _, test = split(noisy_relations(120))
    trainer = build_quick_trainer(build_hetero_sage(train, 8), outer_steps=1, epochs=2)
    trainer.fit(train)
    del test[forward].edge_label
    expected = trainer.predict(test)
    test[reverse].edge_label_index = test[forward].pop('edge_label_index').flip(0)
    assert_close(trainer.predict(test), expected)


def test_without_features_paths_separate_links_from_noise():
    clean = build_graph(300, noise=0, degree=14)
    data = Data(edge_index=add_random_edges(clean, 0.5).edge_index, num_nodes=300)
    data.edge_label_index = data.edge_index[:, data.edge_index[0] < data.edge_index[1]]

    def compute_ranking_loss(out, y):
        return torch.nn.functional.softplus(out.view(2, -1).diff(dim=0)).mean()

    trainer = build_quick_trainer(
        LightGCN(300, 8, 2), loss=compute_ranking_loss, outer_steps=0, fallback=True
    )
    trainer.fit(data)
    (i, j), weight, observed, _ = trainer.transform.scored_pairs(data)
    assert roc_auc_score((clean.y[i] == clean.y[j])[observed], weight[observed]) > 0.85


def test_weights_of_very_different_magnitude_pass_the_probe():
    data = Data(edge_index=build_graph().edge_index, num_nodes=120)
    data.edge_label_index = data.edge_index[:, data.edge_index[0] < data.edge_index[1]]
    data.edge_weight = 10.0 ** -(data.edge_index.sum(0) % 5 * 9.0)
    trainer = build_quick_trainer(
        LightGCN(120, 8, 2), loss=lambda out, y: (out - y).square().mean()
    )
    assert trainer.baseline(data).out.isfinite().all()
