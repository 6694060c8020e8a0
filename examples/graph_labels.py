"""Classifies graphs whose true edges are hidden among random ones."""

import torch
from torch import Tensor
from torch_geometric.nn import GIN, global_mean_pool

from torch_geometric_g2g import BilevelTrainer, G2GTransform
from torch_geometric_g2g.datasets import noisy_groups


class Classifier(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gnn = GIN(6, 32, 2, norm='batch_norm')
        self.head = torch.nn.Linear(32, 2)

    def forward(self, x: Tensor, edge_index: Tensor, batch: Tensor) -> Tensor:
        return self.head(global_mean_pool(self.gnn(x, edge_index), batch))


torch.manual_seed(0)
graphs, model = noisy_groups(500), Classifier()
trainer = BilevelTrainer(
    G2GTransform(), model, outer_steps=40, epochs=15, batch_size=32, seed=0
)
result = trainer.fit(graphs[:350], val=graphs[350:])
print(
    f'Validation accuracy: {result.learned.metric:.1%}; control: '
    f'{result.given.metric:.1%}'
)
