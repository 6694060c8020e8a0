import pytest
import torch
from helpers import Graphs as InMemoryGraphs
from helpers import build_quick_trainer
from stored_cases import build_graph_classifier

from torch_geometric_g2g import G2GTransform
from torch_geometric_g2g.datasets import noisy_groups
from torch_geometric_g2g.tasks.collate import Graphs


def add_noise(graph):
    return graph.update({'x': graph.x + torch.randn_like(graph.x)})


def add_noise_in_place(graph):
    graph.x += torch.randn_like(graph.x)
    return graph


@pytest.mark.parametrize(
    ('transform', 'expected'),
    [
        (None, True),
        (G2GTransform(), True),
        (add_noise, False),
        (add_noise_in_place, False),
    ],
)
def test_a_dataset_with_a_random_transform_is_not_static(transform, expected):
    assert Graphs(InMemoryGraphs(noisy_groups(4), transform)).is_static() == expected


def test_cached_minibatches_give_the_same_fit(monkeypatch):
    def fit():
        torch.manual_seed(0)
        trainer = build_quick_trainer(build_graph_classifier(), batch_size=8, epochs=3)
        return trainer.fit(noisy_groups(24, noise=1)).learned.out

    expected = fit()
    monkeypatch.setattr(Graphs, 'is_static', lambda self: False)
    torch.testing.assert_close(fit(), expected)
