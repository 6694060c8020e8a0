"""Small graphs and quick fits that several test files share."""

import torch
from models import IN, MODELS, OUT
from torch_geometric.data import InMemoryDataset

from torch_geometric_g2g import BilevelTrainer, G2GTransform, LaplacianRegInner
from torch_geometric_g2g.datasets import noisy_communities

TRAINING_DEVICE = 'cpu'  # The option `--device` sets it.


class Graphs(InMemoryDataset):
    def __init__(self, graphs, transform=None):
        super().__init__(transform=transform)
        self.data, self.slices = self.collate(graphs)


def build_graph(size=120, **options):
    return noisy_communities(size, num_classes=OUT, num_features=IN, **options)


def build_quick_trainer(inner='laplacian', transform=None, **options):
    """A trainer that takes a few steps and always keeps the learned graph."""
    if isinstance(inner, str):
        torch.manual_seed(0)
        inner = LaplacianRegInner() if inner == 'laplacian' else MODELS[inner]()
    defaults = dict(
        outer_steps=6, epochs=10, seed=0, fallback=False, device=TRAINING_DEVICE
    )
    return BilevelTrainer(transform or G2GTransform(), inner, **{**defaults, **options})


def fit_quick_trainer(data, *args, **options):
    trainer = build_quick_trainer(*args, **options)
    trainer.fit(data)
    return trainer


def replace_attributes(data, **values):
    """A copy of ``data`` with other attributes. ``None`` removes one."""
    data = data.clone()
    for key, value in values.items():
        data[key] = value
    return data


def assert_same_graph(a, b, atol=0.0):
    assert a.edge_index.equal(b.edge_index)
    torch.testing.assert_close(a.edge_weight, b.edge_weight, rtol=0, atol=atol)


def assert_same_state(a, b, atol=0.0):
    torch.testing.assert_close(a.state_dict(), b.state_dict(), rtol=0, atol=atol)
