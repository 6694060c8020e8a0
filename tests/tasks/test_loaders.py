"""A loader's selection is honoured, or rejected by name."""

import pytest
import torch
from helpers import (
    assert_same_state,
    build_quick_trainer,
    fit_quick_trainer,
    replace_attributes,
)
from task_models import Pooled
from torch.utils import data as torch_data
from torch_geometric import loader as pyg_loader
from torch_geometric.nn import GCN

from torch_geometric_g2g.datasets import noisy_groups
from torch_geometric_g2g.learners.model import ModelLearner

pytestmark = pytest.mark.filterwarnings('ignore:Using .NeighborSampler')
GRAPHS = noisy_groups(30)


@pytest.fixture
def batches(monkeypatch):
    """The labels of the training batches of the last final model."""
    found, train = [], ModelLearner.train

    def record(self, objective, training):
        found[:] = [query.y for query in training.epoch()]
        return train(self, objective, training)

    monkeypatch.setattr(ModelLearner, 'train', record)
    return found


def fit_graphs(**options):
    trainer = build_quick_trainer(Pooled(), outer_steps=1, epochs=1)
    return trainer.fit(pyg_loader.DataLoader(GRAPHS, **options))


def test_input_nodes_are_the_training_and_validation_nodes(data):
    unmasked = replace_attributes(data, train_mask=None, val_mask=None)
    train, val = (
        pyg_loader.NeighborLoader(unmasked, [5], input_nodes=mask)
        for mask in (data.train_mask, data.val_mask)
    )
    trainer = build_quick_trainer('GCN')
    trainer.fit(train, val=val)
    assert_same_state(trainer.inner, fit_quick_trainer(data, 'GCN').inner)


@pytest.mark.parametrize('ratio', [1, 2])
def test_a_link_loader_gives_its_pairs_and_negative_ratio(data, batches, ratio):
    pairs = data.edge_index[:, data.edge_index[0] < data.edge_index[1]][:, :200]
    loader = pyg_loader.LinkNeighborLoader(
        data, [5], edge_label_index=pairs, neg_sampling_ratio=ratio
    )
    result = build_quick_trainer(GCN(6, 8, 2), outer_steps=1).fit(loader)
    assert result.metric == 'auroc' and sum(result.num_labels) == 200
    assert (batches[0] == 0).sum() == ratio * (batches[0] == 1).sum()


@pytest.mark.parametrize(
    'options',
    [
        dict(time_attr='time'),
        dict(num_neighbors=[5, 0]),
        dict(subgraph_type='bidirectional'),
        dict(transform_sampler_output=lambda out: out),
    ],
)
def test_unsupported_sampling_arguments_raise_named_errors(data, options):
    data.time = torch.arange(120)
    loader = pyg_loader.NeighborLoader(data, **{'num_neighbors': [5], **options})
    with pytest.raises(ValueError, match=f"cannot honour '{next(iter(options))}'"):
        build_quick_trainer('GCN').fit(loader)


@pytest.mark.parametrize(
    ('sampler', 'count'),
    [
        (torch_data.RandomSampler(GRAPHS, replacement=True), 30),
        (torch_data.DistributedSampler(GRAPHS, num_replicas=2, rank=1), 30),
        (torch_data.SubsetRandomSampler(range(5, 25)), 20),
        (torch_data.WeightedRandomSampler([1] * 16 + [0] * 14, 9), 16),
    ],
)
def test_a_sampler_gives_every_graph_that_it_may_draw(sampler, count):
    assert sum(fit_graphs(batch_size=8, sampler=sampler).num_labels) == count


def test_sampler_weights_oversample(batches):
    fit_graphs(batch_size=8, sampler=torch_data.WeightedRandomSampler([1, 3] * 15, 30))
    assert float(torch.cat(batches).float().mean()) == pytest.approx(0.75, abs=0.03)


def test_a_sampler_with_an_unknown_distribution_is_rejected():
    class Sampler(torch_data.Sampler):
        def __iter__(self):
            return iter(torch.randint(30, (9,)).tolist())

    with pytest.raises(ValueError, match="cannot honour 'sampler'"):
        fit_graphs(sampler=Sampler())


@pytest.mark.parametrize(('drop_last', 'size'), [(True, 8), (True, 2), (False, 2)])
def test_no_training_batch_is_incomplete(batches, drop_last, size):
    fit_graphs(batch_size=size, drop_last=drop_last)
    assert min(map(len, batches)) == size


def test_exclude_keys_hides_attributes(data):
    def forward(model, batch):
        assert 'secret' not in batch
        return model(batch.x, batch.edge_index)

    loader = pyg_loader.DataLoader(
        [replace_attributes(data, secret=data.y)], exclude_keys=['secret']
    )
    assert build_quick_trainer('GCN', forward=forward).fit(loader).uses_learned
