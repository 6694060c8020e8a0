"""Which labels a fit reads, and what it makes of a model's output."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import (
    assert_same_state,
    build_graph,
    build_quick_trainer,
    fit_quick_trainer,
    replace_attributes,
)
from models import IN, MODELS, OUT
from sklearn import metrics
from torch import nn
from torch.testing import assert_close
from torch_geometric.loader import RandomNodeLoader
from torch_geometric.nn import GCN, GraphSAGE

from torch_geometric_g2g import G2GTransform
from torch_geometric_g2g.ops.graph import Graph
from torch_geometric_g2g.parts import Evidence

A, B, C = torch.randperm(120, generator=torch.Generator().manual_seed(0)).split(
    [40, 30, 50]
)


@pytest.mark.parametrize('masks', [dict(val_mask=B), dict(outer_mask=B), {}])
def test_with_an_inner_mask_no_other_label_is_read(data, masks):
    hidden = torch.cat([C, B[:0] if masks else B])
    a, b = build_quick_trainer('GCN'), build_quick_trainer('GCN')
    a.fit(data, inner_mask=A, **masks)
    result = b.fit(
        replace_attributes(data, y=data.y.index_fill(0, hidden, 99)),
        inner_mask=A,
        **masks,
    )
    assert not (result.inner_mask | result.outer_mask | result.val_mask)[hidden].any()
    assert_same_state(a.inner, b.inner)


def test_with_a_val_mask_that_of_the_data_is_not_read(data):
    result = build_quick_trainer().fit(data, val_mask=data.test_mask)
    assert (result.inner_mask ^ result.outer_mask).equal(data.train_mask)


def test_val_may_be_the_same_graph_or_another(data):
    by_mask = build_quick_trainer('GCN').fit(data, val_mask=data.val_mask)
    assert build_quick_trainer('GCN').fit(data, val=data).history == by_mask.history
    with pytest.raises(ValueError, match='include training nodes'):
        build_quick_trainer('GCN').fit(
            data, val=replace_attributes(data, val_mask=None)
        )

    trainer, other = (
        build_quick_trainer('GCN'),
        replace_attributes(build_graph(90, seed=1), val_mask=None, test_mask=None),
    )
    result = trainer.fit(data, val=other)
    assert result.num_labels[2] == 90 and result.learned.out.shape == (120, OUT)
    assert result.learned.metric == pytest.approx(
        float((trainer.predict(other).argmax(1) == other.y).float().mean())
    )


def test_a_second_fit_starts_where_the_first_did(data):
    trainer = build_quick_trainer('GCN: lazy sizes')
    first = trainer.fit(data)
    trainer.fit(data, inner_mask=C)
    assert trainer.fit(data).given.out.equal(first.given.out)
    trainer.inner.convs[0].bias.data += 1  # Unless the user has changed the model.
    fresh = build_quick_trainer(copy.deepcopy(trainer.inner))
    assert trainer.fit(data).given.out.equal(fresh.fit(data).given.out)


def test_one_heavy_edge_leaves_the_other_weights_alone(data):
    weight = torch.ones(data.num_edges)
    g2g = fit_quick_trainer(replace_attributes(data, edge_weight=weight)).transform
    plain, heavy = (
        g2g.scored_pairs(replace_attributes(data, edge_weight=w))
        for w in (weight, weight.index_fill(0, A[:1], 1e6))
    )
    assert_close(plain.weight, heavy.weight)


@pytest.mark.parametrize('loss', [None, nn.BCELoss()])
def test_a_model_that_ends_in_a_sigmoid_is_scored_as_such(data, loss):
    data.y = data.x[:, :OUT] > 0
    forward = lambda model, d: model(d.x, d.edge_index).sigmoid()  # noqa: E731
    result = build_quick_trainer('GCN', loss=loss, forward=forward).fit(data)
    predicted, y = result.learned.out[result.val_mask] > 0.5, data.y[result.val_mask]
    assert result.learned.metric == pytest.approx(
        metrics.f1_score(y, predicted, average='micro')
    )
    if loss is None:
        assert_close(
            result.given.out,
            build_quick_trainer('GCN').fit(data).given.out.sigmoid(),
            atol=1e-3,
            rtol=0,
        )


@pytest.mark.parametrize(
    ('metric', 'expected'),
    [
        ('auroc', lambda y, out: metrics.roc_auc_score(y, out[:, 1] - out[:, 0])),
        (
            'ap',
            lambda y, out: metrics.average_precision_score(y, out[:, 1] - out[:, 0]),
        ),
        ('f1', lambda y, out: metrics.f1_score(y, out.argmax(1))),
        (lambda out, y: out[:, 0].mean(), lambda y, out: out[:, 0].mean()),
    ],
)
def test_a_named_metric_is_reported_and_picks_epoch_and_graph(data, metric, expected):
    data.y = (data.y == 0).long()
    model = GCN(IN, 8, 2, 2)
    results = [
        build_quick_trainer(
            copy.deepcopy(model), metric=metric, epochs=n, fallback=True
        ).fit(data)
        for n in (3, 10)
    ]
    for result in results:
        mask = result.val_mask
        assert result.given.metric == pytest.approx(
            float(expected(data.y[mask], result.given.out[mask]))
        )
        if (gain := result.learned.metric - result.given.metric) != 0:
            assert result.uses_learned == (gain >= result.margin)
    assert results[1].given.metric >= results[0].given.metric


def test_the_standard_error_is_that_of_the_paired_difference():
    data = build_graph(600, label_share=0.9)
    result = build_quick_trainer('GCN').fit(data)
    hits = [
        (s.out.argmax(1) == data.y)[result.val_mask].float()
        for s in (result.learned, result.given)
    ]
    exact = float((hits[0] - hits[1]).std() / len(hits[0]) ** 0.5)
    assert result.standard_error == pytest.approx(exact, rel=0.4) and '±' in str(result)


@pytest.mark.parametrize('options', [{}, dict(jk='cat')])
def test_mini_batches_of_a_large_graph_match_full_batches(options, monkeypatch):
    data = build_graph(3000, noise=0.5, degree=4, label_share=0.8)

    def accuracy(**sizes):
        torch.manual_seed(0)
        out = (
            build_quick_trainer(
                GraphSAGE(IN, 16, 2, OUT, **options), epochs=60, **sizes
            )
            .baseline(data)
            .out
        )
        return float((out.argmax(1) == data.y)[data.test_mask].float().mean())

    whole = accuracy()
    assert accuracy(max_nodes=2000) == whole
    monkeypatch.setattr(
        'torch_geometric_g2g.weighting.fast.receptive_field.MAX_EDGES', 200
    )
    assert accuracy(max_nodes=2000, batch_size=150) == pytest.approx(whole, abs=0.02)


def test_a_rejected_surrogate_is_replaced_by_the_given_graph(monkeypatch):
    data = build_graph(300, noise=0, separation=0.3)
    invert_prior = lambda self, features, graphs, group: 20 * (1 - 2 * features[0])  # noqa: E731
    monkeypatch.setattr(
        'torch_geometric_g2g.parts.prior.PairNetwork.forward', invert_prior
    )
    result = build_quick_trainer('GCN', epochs=60).fit(data)
    assert result.num_dropped == result.num_added == 0 and result.uses_learned
    assert result.learned.metric >= result.given.metric - 0.04


@pytest.mark.parametrize(
    'mode', [torch.inference_mode, lambda: torch.autocast('cpu', torch.bfloat16)]
)
def test_modes_of_torch_change_no_fit(data, mode):
    expected = fit_quick_trainer(data, 'GCN')
    with mode():
        trainer = build_quick_trainer('GCN')
        trainer.fit(data.clone())
        graph = trainer.transform(build_graph(seed=1))
        assert trainer.predict(graph).isfinite().all()
    assert_same_state(trainer.transform, expected.transform)
    assert_close(graph.edge_weight, expected.transform(build_graph(seed=1)).edge_weight)


def test_a_fitted_model_keeps_no_cache_of_the_old_graph(data):
    model = MODELS['GCN: cached']()
    model(data.x, data.edge_index)
    trainer = fit_quick_trainer(data, model)
    out = trainer.transform(data)
    assert_close(model(out.x, out.edge_index, out.edge_weight), trainer.predict(data))


def test_one_step_learns_and_frozen_parameters_stay(data):
    g2g = G2GTransform()
    before = copy.deepcopy(g2g.scorer.encoder.requires_grad_(False))
    fit_quick_trainer(data, transform=g2g, outer_steps=1)
    assert g2g.scorer.regressor.output.weight.any()
    assert g2g.scorer.encoder.input.weight.equal(before.input.weight)


def test_other_containers_work_or_raise_named_errors(data):
    assert_same_state(
        fit_quick_trainer(RandomNodeLoader(data, 3)).transform,
        fit_quick_trainer(data).transform,
    )
    for table in (pd.DataFrame(data.x.numpy()), np.ones((3, 3)), {'x': data.x}):
        with pytest.raises(TypeError, match=type(table).__name__):
            build_quick_trainer().fit(table)


@pytest.mark.parametrize('name', ['GCN', 'GAT', 'GIN', 'GraphSAGE: max'])
@pytest.mark.parametrize('sparse', [False, True])
def test_a_large_graph_is_predicted_a_chunk_at_a_time(data, name, sparse, monkeypatch):
    data.x = data.x * (data.x > 1.5) if sparse else data.x
    trainer, sizes, crop = (
        fit_quick_trainer(data, name, outer_steps=1, epochs=2),
        [],
        Graph.crop,
    )
    expected = trainer.predict(data)

    def watched(graph, targets):
        sizes.append(len(targets))
        return crop(graph, targets)

    monkeypatch.setattr(
        'torch_geometric_g2g.weighting.fast.receptive_field.MAX_EDGES', 400
    )
    monkeypatch.setattr(Graph, 'crop', watched)
    assert_close(trainer.predict(data), expected)
    assert max(sizes) <= 60 and sum(sizes) >= 2 * 120
    sizes.clear()
    given = trainer.baseline(data).out
    monkeypatch.undo()
    assert_close(given, trainer.baseline(data).out)


def test_reusing_the_work_on_a_fold_changes_no_fit(data, monkeypatch):
    expected = fit_quick_trainer(data, 'GCN', outer_steps=12)
    monkeypatch.setattr(Evidence, 'precompute_features', lambda self, candidates: None)
    assert_same_state(
        fit_quick_trainer(data, 'GCN', outer_steps=12).transform, expected.transform
    )


def test_weight_decay_shrinks_with_a_rare_class():
    data = build_graph(400, label_share=1.0)
    data.y = (data.x[:, 0] > 1.5 + data.x[:, 0].mean()).long() * (data.y == 0)
    share = float(data.y[data.train_mask].float().mean())
    with build_quick_trainer(GCN(IN, 4, 2, 2))._prepare_fit(
        None, data, None, {}, None
    ) as fit:
        assert 0 < share < 0.1 and fit.task.weight_decay == pytest.approx(1e-3 * share)
