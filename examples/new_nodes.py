"""Fits on part of a graph, then predicts nodes that arrive later."""

import torch
from torch_geometric.nn import GCN

from torch_geometric_g2g import BilevelTrainer, G2GTransform
from torch_geometric_g2g.datasets import noisy_communities

torch.manual_seed(0)
tomorrow = noisy_communities(1200)
today = tomorrow.subgraph(torch.arange(1000))

trainer = BilevelTrainer(G2GTransform(), GCN(-1, 32, 2, 4), seed=0)
trainer.fit(today)

predicted = trainer.predict(tomorrow).argmax(1)
print(
    f'Accuracy on the new nodes: {(predicted == tomorrow.y)[1000:].float().mean():.1%}'
)
