import pytest
import torch
from helpers import assert_same_graph, build_quick_trainer, replace_attributes
from torch_geometric.data import Data

from torch_geometric_g2g import G2GTransform


def build_table(kind, size=700):
    """Only the distance from the origin in 2 of 16 columns matters."""
    x, rows = torch.randn(size, 16), torch.arange(size)
    radius = x[:, :2].norm(dim=1)
    y = {
        'classification': (radius > 1.18).long(),
        'regression': radius,
        'multilabel': torch.stack([radius > 0.9, radius > 1.4], 1),
    }[kind]
    return Data(x, y=y, train_mask=rows < 400, val_mask=(rows >= 400) & (rows < 550))


@pytest.mark.parametrize('kind', ['classification', 'regression', 'multilabel'])
def test_the_metric_finds_the_informative_columns(kind):
    trainer = build_quick_trainer(outer_steps=8)
    result = trainer.fit(build_table(kind))
    assert result.uses_learned_metric and result.learned.metric > 0.85
    assert result.learned.metric > result.given.metric + 0.1
    scales = trainer.transform.model.metric.log_scale
    assert set(scales.topk(2).indices.tolist()) == {0, 1}


def test_the_metric_is_saved_and_serves_new_rows_of_skewed_columns(tmp_path):
    data = build_table('classification')
    data.x = (2 * data.x).exp() * torch.logspace(-3, 3, 16)
    trainer = build_quick_trainer(outer_steps=8)
    trainer.fit(data.subgraph(torch.arange(550)))
    assert (trainer.predict(data).argmax(1) == data.y)[550:].float().mean() > 0.85
    trainer.transform.save(tmp_path / 'g2g.pt')
    assert_same_graph(
        G2GTransform.load(tmp_path / 'g2g.pt')(data), trainer.transform(data)
    )


def test_the_control_stays_in_the_fixed_space():
    data = build_table('classification')
    trainers = build_quick_trainer(outer_steps=8), build_quick_trainer(outer_steps=0)
    learned, frozen = (trainer.fit(data) for trainer in trainers)
    assert learned.given.out.equal(frozen.given.out) and not frozen.uses_learned_metric
    for trainer in trainers:
        trainer.transform.keeps_given.fill_(True)
    assert_same_graph(*(trainer.transform(data) for trainer in trainers))


def test_validation_rejects_a_metric_that_overfits():
    data = build_table('classification')
    x = torch.randn(700, 100)
    data = replace_attributes(
        data, x=x, y=(x.sum(1) > 0).long(), train_mask=torch.arange(150)
    )
    assert not build_quick_trainer(outer_steps=8).fit(data).uses_learned_metric


def test_a_resumed_fit_has_the_metric_of_its_checkpoint(tmp_path, monkeypatch):
    data, path = build_table('classification'), tmp_path / 'checkpoint.pt'
    first, second = (build_quick_trainer(outer_steps=8) for _ in range(2))
    assert first.fit(data, checkpoint=path).uses_learned_metric
    monkeypatch.delattr('torch_geometric_g2g.tasks.node.fit_metric')
    second.fit(data, checkpoint=path)
    assert_same_graph(first.transform(data), second.transform(data), 1e-6)
