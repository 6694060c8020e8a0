"""Held-out labels are unreachable, and unknown entries are ignored."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    assert_same_state,
    build_graph,
    build_quick_trainer,
    replace_attributes,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics
from task_models import split_links
from torch import nn
from torch.testing import assert_close
from torch_geometric.nn import GCN, global_mean_pool

from torch_geometric_g2g import G2GTransform, LaplacianRegInner
from torch_geometric_g2g.datasets import (
    hidden_graph_series,
    noisy_groups,
    noisy_relations,
)


class LabelReader(nn.Module):
    """Adds every label that it gets to its input."""

    def __init__(self, width, pools=False):
        super().__init__()
        self.gcn, self.pools = GCN(-1, 8, 2, width), pools

    def forward(self, data):
        out = self.gcn(data.x + data.y.float().nan_to_num().mean(), data.edge_index)
        return global_mean_pool(out, data.batch) if self.pools else out


def relabel(data, offset):
    return replace_attributes(
        data, y=data.y + offset * data.test_mask.view(-1, *[1] * (data.y.dim() - 1))
    )


def build_node_case(offset):
    return LabelReader(3), relabel(build_graph(), offset), {}


def build_validation_graph_case(offset):
    val = relabel(replace_attributes(build_graph(60, seed=1), val_mask=None), offset)
    return LabelReader(3), relabel(build_graph(), offset), dict(val=val)


def build_heterogeneous_case(offset):
    data = noisy_relations(72)
    data['paper'].y += offset * data['paper'].test_mask
    masks = {'inner_mask': {'paper': data['paper'].train_mask.nonzero()[:, 0]}}
    return LaplacianRegInner(), data, masks


def build_link_case(offset):
    data = relabel(build_graph(), offset)
    train = split_links(data)[0].update({'y': data.y, 'train_mask': data.train_mask})
    return LabelReader(4), train, {}


def build_graph_case(offset):
    graphs = noisy_groups(24)
    for index, graph in enumerate(graphs):
        graph.test_mask = torch.tensor([index >= 18])
    return LabelReader(2, pools=True), [relabel(g, offset) for g in graphs], {}


def build_shared_case(offset):
    samples = hidden_graph_series(24, num_nodes=12)[0]
    samples = [replace_attributes(s, test_mask=torch.arange(12) >= 8) for s in samples]
    return LabelReader(1), [relabel(sample, offset) for sample in samples], {}


@pytest.mark.parametrize(
    'build_case',
    [
        build_node_case,
        build_validation_graph_case,
        build_heterogeneous_case,
        build_link_case,
        build_graph_case,
        build_shared_case,
    ],
)
@settings(max_examples=2)
@given(st.integers(1, 50))
def test_test_labels_change_no_bit_of_a_fit(build_case, offset):
    def fit(offset):
        torch.manual_seed(0), random.seed(0)
        model, data, options = build_case(offset)
        transform = G2GTransform(shared=build_case is build_shared_case)
        trainer = build_quick_trainer(model, transform, outer_steps=2, epochs=2)
        return trainer, trainer.fit(data, **options), trainer.predict(data)

    (a, first, out), (b, second, other) = fit(0), fit(offset)
    assert_same_state(a.transform, b.transform)
    assert_same_state(a.inner, b.inner)
    assert first.history == second.history and first.given.loss == second.given.loss
    assert out.equal(other)


def test_only_train_mask_trains_and_a_model_sees_only_its_labels(data):
    def forward(model, batch):
        if 'y' in batch and batch.num_nodes == data.num_nodes:
            assert (batch.y >= 0).equal(data.train_mask)
        return model(batch.x, batch.edge_index)

    result = build_quick_trainer('GCN', forward=forward).fit(data)
    assert (result.inner_mask ^ result.outer_mask).equal(data.train_mask)
    assert result.val_mask.equal(data.val_mask)


def test_a_mask_that_overlaps_test_mask_is_rejected(data):
    with pytest.raises(ValueError, match=r"'data\.val_mask' and 'data\.test_mask'"):
        build_quick_trainer().fit(replace_attributes(data, test_mask=~data.train_mask))


def hide_entries(y):
    """Every row gets one unknown entry."""
    return y.float().scatter(1, torch.arange(len(y))[:, None] % y.size(1), torch.nan)


@pytest.mark.parametrize('loss', [None, F.mse_loss])
def test_regression_ignores_unknown_entries(data, loss):
    data.y = hide_entries(data.x[:, :3] * torch.tensor([1, 2, 3]))
    result = build_quick_trainer('GCN', loss=loss).fit(data)
    out, y = result.given.out[data.val_mask], data.y[data.val_mask]
    errors = (out - y).square()
    assert sum(result.num_labels) == int((~data.test_mask).sum())
    assert result.given.loss == pytest.approx(float(errors.nanmean()), rel=1e-5)
    r2 = 1 - errors.nansum() / (y - y.nanmean(0)).square().nansum()
    assert result.given.metric == pytest.approx(float(r2), abs=1e-5)


def test_multilabel_training_and_metrics_ignore_unknown_entries(data):
    data.y = hide_entries(data.x[:, :3] > 0)
    trainer = build_quick_trainer('GCN', metric='auroc', epochs=1)
    model = copy.deepcopy(trainer.inner)
    result = trainer.fit(data)
    optimizer = torch.optim.Adam(model.parameters(), 0.01, weight_decay=5e-4)
    is_known = ~data.y.isnan() & data.train_mask[:, None]
    out = model(data.x, data.edge_index)
    F.binary_cross_entropy_with_logits(out[is_known], data.y[is_known]).backward()
    optimizer.step()
    assert_close(result.given.out, model(data.x, data.edge_index), atol=1e-4, rtol=0)
    scores = [
        metrics.roc_auc_score(y[rows], out[rows])
        for y, out in zip(data.y.t(), result.given.out.t(), strict=True)
        for rows in [data.val_mask & ~y.isnan()]
    ]
    assert result.given.metric == pytest.approx(sum(scores) / 3)


def test_the_laplacian_solves_each_column_with_its_known_labels(data):
    y, laplacian = hide_entries(data.x[:, :3]), LaplacianRegInner()
    expected = [
        laplacian(column, data.edge_index, data.train_mask & ~column.isnan())
        for column in y.t()
    ]
    assert_close(laplacian(y, data.edge_index, data.train_mask), torch.cat(expected, 1))


def test_shared_samples_sorted_by_class_keep_every_class_in_each_role():
    samples = hidden_graph_series(36, num_nodes=12)[0]
    labels = torch.arange(36) // 12
    samples = [
        replace_attributes(s, y=y[None]) for s, y in zip(samples, labels, strict=True)
    ]
    trainer = build_quick_trainer(
        LabelReader(3, pools=True), G2GTransform(shared=True), epochs=1
    )
    result = trainer.fit(samples)
    for mask in (result.inner_mask, result.outer_mask, result.val_mask):
        assert labels[mask].unique().tolist() == [0, 1, 2]
    samples[35].x[0, 0] = torch.nan
    with pytest.raises(ValueError, match='NaN or infinite in sample 35'):
        trainer.fit(samples)
