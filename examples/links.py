"""Predicts links from a graph in which most edges are random."""

import torch
from torch_geometric.nn import GCN
from torch_geometric.transforms import RandomLinkSplit

from torch_geometric_g2g import BilevelTrainer, G2GTransform
from torch_geometric_g2g.datasets import add_random_edges, noisy_communities

torch.manual_seed(0)
data = noisy_communities(500, num_classes=10, noise=0, degree=6)
train, val, test = RandomLinkSplit(is_undirected=True)(data)
train.edge_index = val.edge_index = test.edge_index = add_random_edges(
    data.update({'edge_index': train.edge_index}), ratio=2
).edge_index

trainer = BilevelTrainer(G2GTransform(), GCN(-1, 32, 2, 16), seed=0)
result = trainer.fit(train, val=val)
scores = trainer.predict(test)  # One for each column of edge_label_index.
print(
    f'Validation AUROC: {result.learned.metric:.1%}; control: {result.given.metric:.1%}'
)
